// The two ways to find a row's best entries, which TopK and Sample share. See shortlist.h and
// threshold.h.
#pragma once

#include "gpu/planner.h"

namespace mi::gpu {

// Scratch for the maximum of each bucket, from which a shortlist is made.
inline Buffer maxima_scratch(Planner& planner, const RowArgs& args) {
  int key_width = width_of(key_type(args.data.type));
  return planner.scratch(args.rows * maxima_per_row(args.length) * key_width);
}

// The scratch of a threshold search, and buffers 0 to 4, which all of its kernels take. Several
// searches may use it in turn.
class ThresholdSearch {
 public:
  // Passes alternate between two halves of each row's scratch.
  ThresholdSearch(Planner& planner, const Tensor& data, const RowArgs& args)
      : data_(data),
        args_(args),
        histograms_(planner.scratch_of<uint64_t>(2 * args.rows * args.spans * kBins)),
        progress_(planner.scratch_of<Progress>(2 * args.rows)) {}

  uint32_t passes() const { return args_.key_bits / kDigitBits; }

  Launch bind(Launch launch, const CutArgs& cut) const {
    return launch.output(0, histograms_)
        .output(1, progress_)
        .input(2, data_)
        .constants(3, args_)
        .constants(4, cut);
  }

 private:
  const Tensor& data_;
  const RowArgs& args_;
  Buffer histograms_, progress_;
};

}  // namespace mi::gpu
