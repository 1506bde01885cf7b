// A stable sort of items into numbered bins: all of group_by, and one pass of a radix sort.
#pragma once

#include "cpu/kernels/scan_loops.h"

namespace mi::cpu::MI_LEVEL {

class CountingSort {
 public:
  // Each thread takes a part of the items, and has a counter of its own for every bin.
  CountingSort(int64_t count, int64_t bins, bool threaded,
               int64_t min_keys_per_bin = tuning::kMinKeysPerSharedBin)
      : count_(count),
        bins_(bins),
        pitch_(round_up(bins, kGap) + kGap),
        cost_(threaded ? tuning::kCountingPassCost * count : 0),
        parts_(std::clamp<int64_t>(count / bins / min_keys_per_bin, 1, threads_for(cost_))) {
    counters_.reserve(parts_ * pitch_);
  }

  // Finds where each bin starts, given that item i belongs in bin_of(i).
  template <typename Bin>
  void count(Bin bin_of) {
    parallel_for(parts_, cost_, [&](int64_t part) {
      std::fill_n(counters(part), bins_, 0);
      for_items(part, bin_of, [](int64_t, uint32_t& counter) { ++counter; });
    });
    turn_counts_into_starts();
  }

  // Counts, and then calls move(i, rank) with the sorted position of each item i.
  template <typename Bin, typename Move>
  void run(Bin bin_of, Move move) {
    count(bin_of);
    parallel_for(parts_, cost_, [&](int64_t part) {
      for_items(part, bin_of, [move](int64_t i, uint32_t& next) { move(i, next++); });
    });
  }

  // After `count`, where each bin starts. After `run`, where each ends.
  const uint32_t* starts() const { return counters(0); }
  const uint32_t* ends() const { return counters(parts_ - 1); }

 private:
  // Counters between those of one part and the next, so that threads share no cache line.
  static constexpr int64_t kGap = kFalseSharingBytes / sizeof(uint32_t);

  uint32_t* counters(int64_t part) const { return counters_ + part * pitch_; }

  template <typename Bin, typename F>
  void for_items(int64_t part, Bin shared_bin_of, F shared_body) const {
    // Local copies stay in registers.
    auto bin_of = shared_bin_of;
    auto body = shared_body;
    uint32_t* bins = counters(part);
    int64_t end = count_ * (part + 1) / parts_;
#pragma GCC unroll 4
    for (int64_t i = count_ * part / parts_; i < end; ++i) body(i, bins[bin_of(i)]);
  }

  // An exclusive sum over the counters, by bin and then by part.
  void turn_counts_into_starts() {
    uint32_t total = 0;
    for (int64_t bin = 0; bin < bins_; bin += kFloatLanes) {
      int64_t n = bins_ - bin;
      Words sizes = {};
      for (int64_t part = 0; part < parts_; ++part)
        sizes += load<uint32_t>(counters(part) + bin, n);
      Words ends = ScanLoops<Sum, uint32_t>::scan_lanes(sizes) + total, next = ends - sizes;
      total = ends[kFloatLanes - 1];
      for (int64_t part = 0; part < parts_; ++part) {
        Words size = load<uint32_t>(counters(part) + bin, n);
        store<uint32_t>(counters(part) + bin, next);
        next += size;
      }
    }
  }

  const int64_t count_, bins_, pitch_, cost_, parts_;
  Scratch<uint32_t> counters_;
};

}  // namespace mi::cpu::MI_LEVEL
