// The two ways to find a row's best entries, which TopK and Sample share. See shortlist.h and
// threshold.h.
#pragma once

#include "gpu/planner.h"

namespace mi::gpu {

// Scratch for the maximum of each bucket. See maxima.h.
inline Buffer maxima_scratch(Planner& planner, const RowArgs& args) {
  int key_width = width_of(key_type(args.data.type));
  return planner.scratch(args.rows * maxima_per_row(args.length) * key_width);
}

// The scratch of a threshold search, and buffers 0 to 6, which its kernels take. Several searches
// may use it in turn. An earlier dispatch must clear the histograms.
class ThresholdSearch {
 public:
  // One that never runs has no passes, and next to no scratch.
  ThresholdSearch(Planner& planner, const Tensor& data, const RowArgs& args, Buffer maxima,
                  bool runs = true)
      : data_(data), args_(args), passes_(runs ? args.key_bits / kDigitBits : 0), maxima_(maxima) {
    auto for_each_row = [&](int64_t items) { return runs ? args.rows * items : 1; };
    histograms_ = planner.scratch_of<uint64_t>(for_each_row(passes_ * kBins));
    span_bins_ = planner.scratch_of<uint32_t>(for_each_row(args.spans * kBins));
    progress_ = planner.scratch_of<Progress>(for_each_row(2));
  }

  uint32_t passes() const { return passes_; }
  Buffer progress() const { return progress_; }

  // What clear_histograms needs, as two buffers from `index` on.
  Launch bind_for_clearing(Launch launch, int index) const {
    return launch.output(index, histograms_).constants(index + 1, passes_);
  }

  Launch bind(Launch launch, const CutArgs& cut) const {
    return launch.output(0, histograms_)
        .output(1, progress_)
        .input(2, data_)
        .constants(3, args_)
        .constants(4, cut)
        .output(5, span_bins_)
        .output(6, maxima_);
  }

 private:
  const Tensor& data_;
  const RowArgs& args_;
  uint32_t passes_;
  Buffer maxima_, histograms_, span_bins_, progress_;
};

}  // namespace mi::gpu
