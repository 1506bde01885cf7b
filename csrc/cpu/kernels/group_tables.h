// Folds entries in any order into a table with a row for each group, for Peak.
//
// A line's entries are cut into shares, whose number depends only on shapes. Each is folded in
// order into a table of its own, and the tables are then merged. Threads beyond the shares divide
// the groups: each reads all of a share's ids, and takes the entries of its own range. So no result
// depends on the number of threads.
#pragma once

#include <bit>
#include <optional>

#include "cpu/kernels/indices.h"
#include "cpu/kernels/offsets.h"
#include "cpu/kernels/prefetch.h"
#include "cpu/kernels/row_copy.h"

namespace mi::cpu::MI_LEVEL {

using tuning::kPeakBlock;

template <typename T>
using PeakBuffer = Buffer<T, kPeakBlock>;

// A table's rows are folded this many columns at a time, or in one smaller power of two.
inline constexpr int kTableLanes = 8;

// Entries side by side, each as a row of columns.
struct EntryBlock {
  int64_t first, count;
  const int32_t* groups;  // of each entry
  const int32_t* picks;   // how far each lies after `first`, or null if none was left out
  Line elements, tangents;
  // The next block's ids, elements and tangents, each spread over this one's entries.
  Upcoming next[3] = {};
};

// Some neighbouring elements of a row.
template <typename T, int kCount>
using Columns = std::conditional_t<kCount == 1, T, Pack<T, kCount>>;

template <typename A, int kCount, typename T>
MI_FUNC Columns<A, kCount> load_columns(const T* from) {
  Columns<T, kCount> loaded;
  std::memcpy(&loaded, from, sizeof loaded);
  if constexpr (kCount == 1 || std::is_same_v<T, A>) {
    return loaded;
  } else if constexpr (kCount == kLanes<A>) {
    return widen<A, T>(loaded);
  } else {
    return __builtin_convertvector(loaded, Pack<A, kCount>);
  }
}

// Combines each row of `items`, which are `columns` apart, into its group's row of `table`. Whole
// vectors overshoot into the next item, and into the padding of the table's rows.
template <int kCount, typename A, typename Item, typename Combine>
void fold_block(const EntryBlock& block, const Item* items, int64_t columns, A* table,
                int64_t pitch, Combine combine) {
  using V = Columns<A, kCount>;
  auto load_as = [](const auto* from) MI_INLINE { return load_columns<A, kCount>(from); };
  const int32_t* groups = block.groups;
  int64_t count = block.count;
  if constexpr (kCount == 1) columns = pitch = 1;

  // An entry would wait for the store of the one before if they share a group, so where the first
  // few mostly do, each run of them is folded in a register. The order stays the same.
  int64_t sampled = std::min<int64_t>(count - 1, kFloatLanes), repeats = 0;
  for (int64_t i = 0; i < sampled; ++i) repeats += groups[i] == groups[i + 1];
  if (2 * repeats > sampled && pitch <= kTableLanes) {
    for (int64_t c = 0; c < columns; c += kCount) {
      for (int64_t i = 0; i < count;) {
        int32_t group = groups[i];
        V total = load_as(table + group * pitch + c);
        do {
          total = combine(total, load_as(items + i * columns + c));
        } while (++i < count && groups[i] == group);
        std::memcpy(table + group * pitch + c, &total, sizeof total);
      }
    }
    return;
  }
  auto fold_rows = [=](int64_t padded_columns) MI_INLINE {
    for_each_prefetching(
        count,
        [=](int64_t i) MI_INLINE {
          A* row = table + groups[i] * padded_columns;
          for (int64_t c = 0; c < padded_columns; c += kCount) {
            V total = combine(load_as(row + c), load_as(items + i * columns + c));
            std::memcpy(row + c, &total, sizeof total);
          }
        },
        [&](int64_t i) MI_INLINE {
          for (const Upcoming& next : block.next) next.fetch_rows(i);
        });
  };
  pitch == kCount ? fold_rows(kCount) : fold_rows(pitch);
}

// One line of a job or, where lines lie side by side, up to kMaxPeakColumns of them.
class GroupedLine {
 public:
  GroupedLine(const PeakJob& job, const Steps& at, const Dim& row, int64_t shares, bool threaded,
              std::atomic<bool>& faulted)
      : job(job),
        columns(row.size),
        pitch(pitch_for(columns)),
        entries(job.data.length()),
        block_entries(kPeakBlock / columns),
        cost(threaded ? tuning::kPeakCost * (entries + job.groups) * columns : 0),
        at_(at),
        row_(row),
        shares_(shares),
        data_(rows_of(job.data, operand::peak::kData)),
        tangent_(job.tangent ? rows_of(job.tangent, operand::peak::kTangent) : Tensor{}),
        reader_(data_),
        faulted_(faulted) {
    if (job.tangent) tangent_reader_.emplace(tangent_);
  }

  // This line's part of an operand, as [length, columns].
  Tensor rows_of(const Tensor& tensor, int operand) const {
    return {.data = tensor.at(at_[operand]),
            .type = tensor.type,
            .shape = {tensor.length(), columns},
            .strides = {tensor.step(), row_.step[operand]},
            .slot = tensor.slot};
  }

  Line elements(int64_t first, int64_t count, void* buffer) const {
    return reader_.line(first * columns, count * columns, buffer);
  }

  Line tangents(int64_t first, int64_t count, void* buffer) const {
    return tangent_reader_->line(first * columns, count * columns, buffer);
  }

  // The group of each of `count` entries, or -1 for one that takes no part. `all_take_part` is set
  // if there is no such entry.
  const int32_t* groups_of(int64_t first, int64_t count, int32_t* buffer,
                           bool& all_take_part) const {
    using namespace operand::peak;
    if (job.ids) {
      Line ids = line_at(job.ids, at_[kIds]).from(first);
      all_take_part = true;
      if (is_contiguous_as<int32_t>(ids) &&
          are_all_below(reinterpret_cast<const uint32_t*>(ids.data), count, job.groups))
        return reinterpret_cast<const int32_t*>(ids.data);
      if (resolve_line_int32(ids, count, job.groups, 1, job.bounds, buffer, nullptr)) return buffer;
      PeakBuffer<int64_t> resolved;
      all_take_part = resolve_line(ids, count, job.groups, 1, job.bounds, resolved);
      if (!all_take_part) faulted_ = true;
      for (int64_t i = 0; i < count; ++i)
        buffer[i] = resolved.items[i] == kNowhere ? -1 : int32_t(resolved.items[i]);
      return buffer;
    }
    find_segments(offsets(), job.groups + 1, first, first + count, buffer);
    all_take_part = !job.mask && buffer[0] >= 0 && buffer[count - 1] < job.groups;
    if (all_take_part) return buffer;
    std::replace(buffer, buffer + count, int32_t(job.groups), -1);
    if (job.mask) {
      PeakBuffer<uint8_t> staged;
      const uint8_t* flags = read_flags(line_at(job.mask, at_[kMask]).from(first), count, staged);
      for (int64_t i = 0; i < count; ++i) buffer[i] = flags[i] ? buffer[i] : -1;
    }
    return buffer;
  }

  // Copies each entry's row of `table`, so that the next step is elementwise.
  template <typename T>
  void spread(const T* table, const int32_t* groups, int64_t count, T* to) const {
    copy_rows<T>(table, pitch, groups, count, to);
  }

  // The elements of a table's row for entries of this many columns.
  static int64_t pitch_for(int64_t columns) {
    return columns < kTableLanes ? std::bit_ceil(uint64_t(columns))
                                 : round_up(columns, kTableLanes);
  }

  // Gives a table of the fold, from `neutral`, of what items_of(block, buffer) makes of the
  // entries. That must be padded memory unless `pitch` equals `columns`, or null to give up.
  template <typename A, typename Item, typename Items, typename Combine>
  A* fold(Scratch<A>& memory, A neutral, Items items_of, Combine combine) const {
    // Tables start on a cache line of their own, so that few rows straddle two.
    constexpr int64_t kGap = kFalseSharingBytes / sizeof(A);
    int64_t size = job.groups * pitch, table_size = round_up(size, kGap);
    A* tables = memory.reserve(shares_ * table_size + kGap);
    tables += -reinterpret_cast<uintptr_t>(tables) % kFalseSharingBytes / sizeof(A);

    auto fold_rows = pitch == 1   ? fold_block<1, A, Item, Combine>
                     : pitch == 2 ? fold_block<2, A, Item, Combine>
                     : pitch == 4 ? fold_block<std::min(4, kLanes<A>), A, Item, Combine>
                                  : fold_block<std::min(kTableLanes, kLanes<A>), A, Item, Combine>;
    int64_t ranges = std::clamp<int64_t>(threads_for(cost) / shares_, 1, job.groups + 1);
    parallel_for(shares_ * ranges, cost, [&](int64_t task) {
      int64_t share = task / ranges, range = task % ranges;
      Range owned{job.groups * range / ranges, job.groups * (range + 1) / ranges};
      A* table = tables + share * table_size;
      std::fill(table + owned.begin * pitch, table + owned.end * pitch, neutral);
      Staging staging;
      PeakBuffer<Item> buffer;
      auto [first, end] = entries_of(share, owned);
      for (; first < end; first += block_entries) {
        EntryBlock block = stage(first, std::min(block_entries, end - first), owned, staging);
        if (block.count == 0) continue;
        const Item* items = items_of(block, buffer.items);
        if (!items) return;
        fold_rows(block, items, columns, table, pitch, combine);
      }
    });
    if (shares_ == 1) return tables;
    parallel_ranges(size, cost > 0 ? shares_ * size * sizeof(A) : 0,
                    [&](int64_t begin, int64_t end) {
                      for (const A* other = tables + table_size;
                           other < tables + shares_ * table_size; other += table_size) {
                        for (int64_t i = begin; i < end; ++i)
                          tables[i] = combine(tables[i], other[i]);
                      }
                    });
    return tables;
  }

  const PeakJob& job;
  const int64_t columns, pitch;  // of an entry, and of a table's row
  const int64_t entries, block_entries;
  const int64_t cost;  // of one pass, or 0 if it must stay on this thread

 private:
  struct Range {
    int64_t begin, end;
  };

  struct RowStaging {
    PeakBuffer<uint64_t> assembled, picked;
  };

  struct Staging {
    PeakBuffer<int32_t> groups, picks, picked_groups;
    RowStaging elements, tangents;
  };

  Line offsets() const { return line_at(job.offsets, at_[operand::peak::kOffsets]); }

  // The entries of a share that may belong to some groups.
  Range entries_of(int64_t share, Range groups) const {
    Range all{entries * share / shares_, entries * (share + 1) / shares_};
    if (job.ids) return all;
    return {std::max(all.begin, read_one<int64_t>(offsets().from(groups.begin))),
            std::min(all.end, read_one<int64_t>(offsets().from(groups.end)))};
  }

  template <typename Bits>
  void copy_rows(const Bits* rows, int64_t step, const int32_t* which, int64_t count,
                 Bits* to) const {
    int64_t width = columns;
    if (width == 1) {
#pragma GCC unroll 8
      for (int64_t i = 0; i < count; ++i) to[i] = rows[which[i]];
      return;
    }
    with_row_copy(width * sizeof(Bits), [=](auto copy) MI_INLINE {
      for (int64_t i = 0; i < count; ++i) copy(to + i * width, rows + which[i] * step);
    });
  }

  // Those of `count` entries that belong to the `owned` groups.
  EntryBlock stage(int64_t first, int64_t count, Range owned, Staging& staging) const {
    bool all_take_part;
    const int32_t* groups = groups_of(first, count, staging.groups, all_take_part);
    int64_t taken = count;
    if (!all_take_part || (job.ids && owned.end - owned.begin < job.groups)) {
      PeakBuffer<uint8_t> flags;
      uint32_t lowest = uint32_t(owned.begin), size = uint32_t(owned.end - owned.begin);
      for (int64_t i = 0; i < count; ++i) flags.items[i] = uint32_t(groups[i]) - lowest < size;
      taken = find_flags(flags, count, staging.picks);
    }
    if (taken == 0) return {.count = 0};
    EntryBlock block{first, taken, groups, nullptr,
                     elements(first, count, staging.elements.assembled)};
    if (job.tangent) block.tangents = tangents(first, count, staging.tangents.assembled);
    auto after = [&](Line line, int64_t size) -> Upcoming {
      if (line.step != 1) return {};
      return {line.from(size).data, ceil_div(size * width_of(line.type), taken)};
    };
    if (job.ids)
      block.next[0] = after(line_at(job.ids, at_[operand::peak::kIds]).from(first), count);
    if (data_.can_merge(0)) block.next[1] = after(block.elements, count * columns);
    if (job.tangent && tangent_.can_merge(0))
      block.next[2] = after(block.tangents, count * columns);
    if (taken == count) return block;

    const int32_t* picks = block.picks = staging.picks;
    for (int64_t i = 0; i < taken; ++i) staging.picked_groups.items[i] = groups[picks[i]];
    block.groups = staging.picked_groups;
    block.elements = picked(block.elements, count, block, staging.elements);
    if (job.tangent) block.tangents = picked(block.tangents, count, block, staging.tangents);
    return block;
  }

  // Those of `count` rows that the block picks.
  Line picked(Line all, int64_t count, const EntryBlock& block, RowStaging& staging) const {
    if (all.step != 1) {
      Line contiguous{reinterpret_cast<char*>(staging.assembled.items), all.type, 1};
      copy_line(std::exchange(all, contiguous), contiguous, count * columns);
    }
    Line result{reinterpret_cast<char*>(staging.picked.items), all.type, 1};
    with_width(width_of(all.type), [&]<typename Bits>(Bits) {
      copy_rows(reinterpret_cast<const Bits*>(all.data), columns, block.picks, block.count,
                reinterpret_cast<Bits*>(result.data));
    });
    return result;
  }

  const Steps at_;
  const Dim row_;
  const int64_t shares_;
  const Tensor data_, tangent_;
  const Reader reader_;
  std::optional<Reader> tangent_reader_;
  std::atomic<bool>& faulted_;
};

}  // namespace mi::cpu::MI_LEVEL
