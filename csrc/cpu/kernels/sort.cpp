// Sort. Group ids and keys in a dense range take one counting pass, and others a radix sort.
#include <atomic>

#include "cpu/kernels/counting_sort.h"
#include "cpu/kernels/indices.h"
#include "cpu/kernels/keys.h"

namespace mi::cpu::MI_LEVEL {

namespace {

enum Operand { kX, kOrder, kFirsts, kOffsets };

// Sorts one line after another. A lone line is shared among the threads.
template <typename Key>
class LineSorter {
 public:
  LineSorter(const SortJob& job, bool threaded)
      : job_(job), count_(job.x.length()), threaded_(threaded) {
    items_.keys.reserve(count_);
  }

  // Ids that belong to no group sort after all the others. Returns true if there are no such ids.
  bool group(const Cursor& line) {
    int64_t groups = job_.groups();
    std::atomic<bool> all_in_bounds = true;
    for_blocks(line, [&](Line ids, int64_t size, Key* keys) {
      Buffer<int64_t> resolved;
      if (!resolve_line(ids, size, groups, 1, job_.bounds, resolved)) all_in_bounds = false;
      const Key outside = Key(groups);
      for (int64_t i = 0; i < size; ++i)
        keys[i] = resolved.items[i] == kNowhere ? outside : Key(resolved.items[i]);
    });
    uint32_t* offsets = output_at<uint32_t>(job_.offsets, line[kOffsets]);
    offsets[0] = 0;
    std::copy_n(into_bins(line, 0, groups + 1).ends(), groups, offsets + 1);
    return all_in_bounds;
  }

  void sort(const Cursor& line) {
    if (count_ == 0) return;
    for_blocks(line,
               [](Line x, int64_t size, Key* keys) { read_keys<Key>(x, size, /*flip=*/0, keys); });
    KeyRange<Key> range = range_of<Key>(items_.keys, count_);
    uint8_t* firsts = output_at<uint8_t>(job_.firsts, line[kFirsts]);
    // NaNs share a key, but each differs from the one before.
    bool has_nans = is_inexact(job_.x.type) && range.highest == ~Key(0);
    int64_t max_bins = std::min(tuning::kMaxCountingBinsPerKey * count_, tuning::kMaxCountingBins);
    if (range.highest - range.lowest < Key(max_bins) && !has_nans) {
      int64_t bins = int64_t(range.highest - range.lowest) + 1;
      CountingSort sorted = into_bins(line, range.lowest, bins);
      std::fill_n(firsts, count_, 0);
      firsts[0] = 1;
      const uint32_t* ends = sorted.ends();
      for (int64_t bin = 0; bin + 1 < bins; ++bin) firsts[ends[bin]] = 1;
      return;
    }
    uint32_t* positions = items_.positions.reserve(count_);
    std::iota(positions, positions + count_, 0u);
    sort_by_key(items_, spare_, count_, range, threaded_);
    std::copy_n(&items_.positions[0], count_, output_at<uint32_t>(job_.order, line[kOrder]));
    const Key* sorted = items_.keys;
    firsts[0] = 1;
    for (int64_t i = 1, count = count_; i < count; ++i) {
      firsts[i] = (sorted[i] != sorted[i - 1]) | (has_nans & (sorted[i] == ~Key(0)));
    }
  }

 private:
  template <typename T>
  static T* output_at(const Tensor& output, int64_t location) {
    return reinterpret_cast<T*>(output.at(location));
  }

  // Calls fill(input, size, keys) for each block of the line.
  template <typename F>
  void for_blocks(const Cursor& line, F fill) {
    int64_t cost = threaded_ ? tuning::kReadKeyCost * count_ : 0;
    parallel_ranges(count_, cost, [&](int64_t first, int64_t end) {
      for (; first < end; first += kBlock) {
        fill(line_at(job_.x, line[kX]).from(first), std::min(kBlock, end - first),
             items_.keys + first);
      }
    });
  }

  // Writes the order, for keys in [lowest, lowest + bins).
  CountingSort into_bins(const Cursor& line, Key lowest, int64_t bins) {
    CountingSort sorted(count_, bins, threaded_);
    sorted.run([=, keys = &items_.keys[0]](int64_t i) { return keys[i] - lowest; },
               [order = output_at<uint32_t>(job_.order, line[kOrder])](int64_t i, uint32_t rank) {
                 order[rank] = uint32_t(i);
               });
    return sorted;
  }

  const SortJob& job_;
  const int64_t count_;
  const bool threaded_;
  KeyList<Key> items_, spare_;
};

}  // namespace

bool run(const SortJob& job) {
  Space lines = lines_of({&job.x, &job.order, &job.firsts, &job.offsets});
  std::atomic<bool> faulted = false;
  with_key_type(job.offsets ? Type::u32 : job.x.type, [&]<typename Key>(Key) {
    int64_t cost = tuning::kSortCost * job.x.size();
    parallel_ranges(size_of(lines), cost, [&](int64_t begin, int64_t end) {
      LineSorter<Key> sorter(job, /*threaded=*/size_of(lines) == 1);
      for (Cursor line(lines, begin); begin < end; ++begin, line.next()) {
        if (!job.offsets) {
          sorter.sort(line);
        } else if (!sorter.group(line)) {
          faulted = true;
        }
      }
    });
  });
  return faulted;
}

}  // namespace mi::cpu::MI_LEVEL
