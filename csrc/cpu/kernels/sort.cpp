#include <atomic>

#include "cpu/kernels/addressing.h"
#include "cpu/kernels/keys.h"

namespace mi::cpu::MI_LEVEL {

namespace {

// Ids that belong to no group sort after all the others.
template <typename Key>
bool read_groups(const SortJob& job, Line ids, int64_t count, Key* keys) {
  Buffer<int64_t> groups;
  bool complete = true;
  Key outside = Key(job.groups());
  for (int64_t first = 0; first < count; first += kBlock) {
    int64_t size = std::min(kBlock, count - first);
    complete &= resolve_line(ids.from(first), size, job.groups(), 1, job.bounds, groups);
    for (int64_t i = 0; i < size; ++i) {
      keys[first + i] = groups.items[i] == kNowhere ? outside : Key(groups.items[i]);
    }
  }
  return complete;
}

template <typename Key>
void write_offsets(const Key* sorted, int64_t count, int64_t groups, int32_t* offsets) {
  if (count > 32 * groups) {
    for (int64_t g = 0; g <= groups; ++g) {
      offsets[g] = int32_t(std::lower_bound(sorted, sorted + count, Key(g)) - sorted);
    }
    return;
  }
  std::fill_n(offsets, groups + 1, 0);
  for (int64_t i = 0; i < count && sorted[i] < Key(groups); ++i)
    offsets[sorted[i] + 1] = int32_t(i + 1);
  for (int64_t g = 0; g < groups; ++g) offsets[g + 1] = std::max(offsets[g], offsets[g + 1]);
}

template <typename Key>
void write_firsts(const Key* sorted, int64_t count, bool has_nans, uint8_t* firsts) {
  if (count > 0) firsts[0] = 1;
  for (int64_t i = 1; i < count; ++i) {
    firsts[i] = (sorted[i] != sorted[i - 1]) | (has_nans & (sorted[i] == ~Key(0)));
  }
}

}  // namespace

bool run(const SortJob& job) {
  Space lines = lines_of({&job.x, &job.order, &job.firsts, &job.offsets});
  int64_t count = job.x.length(), line_count = size_of(lines);
  std::atomic<bool> faulted = false;
  with_key_type(job.offsets ? Type::u32 : job.x.type, [&]<typename Key>(Key) {
    parallel_ranges(line_count, 32 * job.x.size(), [&](int64_t begin, int64_t end) {
      Tagged<Key> items, spare;
      items.reserve(count);
      Cursor line(lines, begin);
      for (int64_t i = begin; i < end; ++i, line.next()) {
        Line x = line_at(job.x, line[0]);
        if (!job.offsets) {
          read_keys<Key>(x, count, 0, items.keys);
        } else if (!read_groups<Key>(job, x, count, items.keys)) {
          faulted = true;
        }
        std::iota(&items.positions[0], &items.positions[count], 0u);
        sort_tagged(items, spare, count, line_count == 1);
        convert_to<uint32_t>(line_at(job.order, line[1]), count, items.positions);
        if (job.offsets) {
          write_offsets<Key>(items.keys, count, job.groups(),
                             reinterpret_cast<int32_t*>(job.offsets.at(line[3])));
        } else {
          write_firsts<Key>(items.keys, count, is_inexact(x.type),
                            reinterpret_cast<uint8_t*>(job.firsts.at(line[2])));
        }
      }
    });
  });
  return faulted;
}

}  // namespace mi::cpu::MI_LEVEL
