// Sort. Short rows go through a network, side by side. In the others, group ids and keys in a dense
// range take one counting pass, and the rest a radix sort, or a quicksort if only values are
// wanted.
#include <atomic>
#include <mutex>
#include <optional>

#include "cpu/kernels/counting_sort.h"
#include "cpu/kernels/indices.h"
#include "cpu/kernels/keys.h"
#include "cpu/kernels/quicksort.h"
#include "cpu/kernels/sort_short_rows.h"

namespace mi::cpu::MI_LEVEL {

namespace {

enum Operand { kX, kOrder, kFirsts, kOffsets, kValues };

// Sorts one line after another. With `threaded`, each is shared among the threads.
template <typename Key>
class LineSorter {
 public:
  LineSorter(const SortJob& job, bool threaded)
      : job_(job),
        count_(job.x.length()),
        flip_(job.descending ? ~Key(0) : 0),
        threaded_(threaded) {
    items_.keys.reserve(count_);
  }

  // Ids that belong to no group sort after all the others. Returns true if there are no such ids.
  bool group(const Cursor& line) {
    int64_t groups = job_.groups();
    std::atomic<bool> all_in_bounds = true;
    for_blocks([&](int64_t first, int64_t size) {
      Line ids = line_at(job_.x, line[kX]).from(first);
      Key* keys = items_.keys + first;
      Buffer<int64_t> resolved;
      if (!resolve_line(ids, size, groups, 1, job_.bounds, resolved)) all_in_bounds = false;
      const Key outside = Key(groups);
      for (int64_t i = 0; i < size; ++i)
        keys[i] = resolved.items[i] == kNowhere ? outside : Key(resolved.items[i]);
    });
    uint32_t* offsets = output_at<uint32_t>(job_.offsets, line[kOffsets]);
    offsets[0] = 0;
    std::copy_n(into_bins(0, groups + 1, output_at<uint32_t>(job_.order, line[kOrder])).ends(),
                groups, offsets + 1);
    return all_in_bounds;
  }

  void sort(const Cursor& line) {
    Line x = line_at(job_.x, line[kX]);
    bool is_lossless = read(x);
    if (!job_.values) {
      return find_order(output_at<uint32_t>(job_.order, line[kOrder]),
                        job_.firsts ? output_at<uint8_t>(job_.firsts, line[kFirsts]) : nullptr);
    }
    Line out = line_at(job_.values, line[kValues]);
    if constexpr (sizeof(Key) == 4) {
      if (is_lossless) return sort_values(out);
    }
    uint32_t* order = order_.reserve(count_);
    find_order(order, nullptr);
    for_blocks(
        [&](int64_t first, int64_t size) { take_values(x, order + first, size, out.from(first)); });
  }

 private:
  template <typename T>
  static T* output_at(const Tensor& output, int64_t location) {
    return reinterpret_cast<T*>(output.at(location));
  }

  // Calls task(first, end) on ranges that cover the line.
  template <typename F>
  void for_ranges(F task) {
    parallel_ranges(count_, threaded_ ? tuning::kReadKeyCost * count_ : 0, task);
  }

  // Calls body(first, size) for each block of the line.
  template <typename F>
  void for_blocks(F body) {
    for_ranges([&](int64_t first, int64_t end) {
      for (; first < end; first += kBlock) body(first, std::min(kBlock, end - first));
    });
  }

  // Reads the keys and their range. Returns true if values are wanted, and the keys can give them.
  bool read(Line x) {
    bool is_lossless = job_.values && sizeof(Key) == 4;
    const bool checks_loss = is_lossless;
    std::optional<KeyRange<Key>> whole;
    std::mutex mutex;
    auto include = [](auto& range, KeyRange<Key> more) {
      range ? range->include(more) : void(range = more);
    };
    for_ranges([&](int64_t first, int64_t end) {
      bool lossless = checks_loss;
      std::optional<KeyRange<Key>> part;
      // A block at a time, so that only the first look at it leaves the cache.
      for (int64_t size; (size = std::min(kBlock, end - first)) > 0; first += size) {
        read_keys<Key>(x.from(first), size, flip_, items_.keys + first);
        lossless = lossless && keys_are_lossless(x.from(first), size);
        include(part, range_of<Key>(items_.keys + first, size));
      }
      std::lock_guard lock(mutex);
      is_lossless &= lossless;
      include(whole, *part);
    });
    range_ = *whole;
    return is_lossless;
  }

  // The bins that a counting pass would need, or 0 if they are more than `most`.
  int64_t bins_up_to(int64_t most) const {
    Key span = range_.highest - range_.lowest;
    return span < Key(std::min(most, tuning::kMaxCountingBins)) ? int64_t(span) + 1 : 0;
  }

  void find_order(uint32_t* order, uint8_t* firsts) {
    // NaNs share a key, but each differs from the one before.
    bool has_nans = is_inexact(job_.x.type) && range_.highest == ~Key(0);
    if (int64_t bins = bins_up_to(tuning::kMaxCountingBinsPerKey * count_); bins && !has_nans) {
      CountingSort sorted = into_bins(range_.lowest, bins, order);
      if (!firsts) return;
      std::fill_n(firsts, count_, 0);
      firsts[0] = 1;
      const uint32_t* ends = sorted.ends();
      for (int64_t bin = 0; bin + 1 < bins; ++bin) firsts[ends[bin]] = 1;
      return;
    }
    uint32_t* positions = items_.positions.reserve(count_);
    for_ranges([=](int64_t first, int64_t end) {
      std::iota(positions + first, positions + end, uint32_t(first));
    });
    sort_by_key(items_, spare_, count_, range_, threaded_);
    for_ranges([&](int64_t first, int64_t end) {
      std::copy(items_.positions + first, items_.positions + end, order + first);
    });
    if (!firsts) return;
    const Key* sorted = items_.keys;
    firsts[0] = 1;
    for (int64_t i = 1, count = count_; i < count; ++i) {
      firsts[i] = (sorted[i] != sorted[i - 1]) | (has_nans & (sorted[i] == ~Key(0)));
    }
  }

  // Sorts the keys without their positions, and turns them back into values.
  void sort_values(Line out) {
    if (int64_t bins = bins_up_to(count_ / tuning::kMinKeysPerFilledBin))
      return fill_bins(bins, out);
    // With fewer bits, a radix sort needs only two passes.
    bool is_wide = range_.high_bit() - range_.low_bit() > 2 * max_digit_bits(count_);
    if (is_wide || job_.only_place >= 0)
      return quicksort_values(items_.keys, count_, job_.only_place, flip_, out, threaded_);
    sort_keys(items_.keys, spare_.keys, count_, range_, threaded_);
    for_ranges([&](int64_t first, int64_t end) {
      write_values(items_.keys + first, end - first, flip_, out.from(first));
    });
  }

  // Counts each key, and writes its value that many times.
  void fill_bins(int64_t bins, Line out) {
    // Threads that only count write to no shared cache line, so they need few keys for each bin.
    CountingSort sorted(count_, bins, threaded_, /*min_keys_per_bin=*/1);
    sorted.count(bin_from(range_.lowest));
    uint32_t* keys = items_.keys;
    std::iota(keys, keys + bins, range_.lowest);
    Line values{reinterpret_cast<char*>(order_.reserve(bins)), out.type, 1};
    write_values(keys, bins, flip_, values);
    const uint32_t* starts = sorted.starts();
    with_width(width_of(out.type), [&]<typename Bits>(Bits) {
      const Bits* of_bin = reinterpret_cast<Bits*>(values.data);
      Bits* to = reinterpret_cast<Bits*>(out.data);
      for_ranges([=](int64_t first, int64_t end) {
        int64_t bin = std::upper_bound(starts, starts + bins, first) - starts - 1;
        for (; first < end; ++bin) {
          int64_t last = bin + 1 < bins ? std::min<int64_t>(starts[bin + 1], end) : end;
          // Whole vectors overshoot into entries that the next bins overwrite.
          Vector<Bits> value = splat(of_bin[bin]);
          do {
            store<Bits>(to + first, value, end - first);
          } while ((first += kLanes<Bits>) < last);
          first = last;
        }
      });
    });
  }

  auto bin_from(Key lowest) const {
    return [=, keys = &items_.keys[0]](int64_t i) { return keys[i] - lowest; };
  }

  // Writes the order, for keys in [lowest, lowest + bins).
  CountingSort into_bins(Key lowest, int64_t bins, uint32_t* order) {
    CountingSort sorted(count_, bins, threaded_);
    sorted.run(bin_from(lowest), [=](int64_t i, uint32_t rank) { order[rank] = uint32_t(i); });
    return sorted;
  }

  const SortJob& job_;
  const int64_t count_;
  const Key flip_;
  const bool threaded_;
  KeyList<Key> items_, spare_;
  KeyRange<Key> range_;
  Scratch<uint32_t> order_;
};

}  // namespace

bool run(const SortJob& job) {
  if (!job.offsets && job.x.size() == 0) return false;
  if (has_short_rows(job)) {
    sort_short_rows(job);
    return false;
  }
  Space lines = lines_of({&job.x, &job.order, &job.firsts, &job.offsets, &job.values});
  std::atomic<bool> faulted = false;
  with_key_type(job.offsets ? Type::u32 : job.x.type, [&]<typename Key>(Key) {
    int64_t cost = tuning::kSortCost * job.x.size();
    // A few long lines would leave most threads idle.
    bool shares_lines = 2 * size_of(lines) <= threads_for(cost);
    parallel_ranges(size_of(lines), shares_lines ? 0 : cost, [&](int64_t begin, int64_t end) {
      LineSorter<Key> sorter(job, /*threaded=*/shares_lines);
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
