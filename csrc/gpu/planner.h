// What launch plans are written with. Each kind of job has an `add`, which reads like MLX's own
// Metal host code:
//
//   planner.per_thread("file", "kernel", threads)
//       .output(0, job.out)  // the kernel's [[buffer(0)]]
//       .input(1, job.x)
//       .constants(2, args);
#pragma once

#include "gpu/libraries.h"
#include "gpu/plan.h"
#include "gpu/plan_arguments.h"

namespace mi::gpu {

// Memory that a kernel can be given: scratch, or part of one of the job's arrays. The default is
// none.
struct Buffer {
  int slot = -1;
  int64_t shift = 0;  // in bytes, from the array's first element

  explicit operator bool() const { return slot >= 0; }
};

inline Buffer buffer_of(const Tensor& tensor) { return {tensor.slot, tensor.shift}; }

// Scratch as a tensor of `type`, with the shape and strides of `layout`.
inline Tensor view_of(Buffer scratch, Type type, const Tensor& layout) {
  return {.type = type, .shape = layout.shape, .strides = layout.strides, .slot = scratch.slot};
}

// Binds the arguments of the dispatch that was added last. Every index up to the highest must be
// bound. An input may be missing or empty if the kernel will not read it.
class Launch {
 public:
  // Null stands for a dispatch that was dropped because its grid is empty.
  explicit Launch(Dispatch* dispatch) : dispatch_(dispatch) {}

  Launch input(int index, Buffer buffer) const;
  Launch input(int index, const Tensor& tensor) const;
  // For anything that the kernel writes, even if it also reads it.
  Launch output(int index, Buffer buffer) const;
  Launch output(int index, const Tensor& tensor) const { return output(index, buffer_of(tensor)); }

  template <typename Args>
  Launch constants(int index, const Args& args) const {
    return bind(index, {.bytes = std::string(reinterpret_cast<const char*>(&args), sizeof args)});
  }

 private:
  Launch bind(int index, Binding binding) const;

  Dispatch* dispatch_;
};

class Planner {
 public:
  explicit Planner(int slots) : slots_(slots) {}

  // A flat grid of at least `threads` threads, which call thread_number().
  Launch per_thread(const std::string& library, const char* kernel, int64_t threads);
  // A flat grid whose threads take kQuad items each, from first_item().
  Launch per_quad(const std::string& library, const char* kernel, int64_t items);
  // A grid in which threadgroup (x, y) takes span x of row y.
  Launch per_span(const std::string& library, const char* kernel, int64_t spans, int64_t rows);
  // A grid in which threadgroup (0, y) takes row y.
  Launch per_row(const std::string& library, const char* kernel, int64_t rows) {
    return per_span(library, kernel, 1, rows);
  }

  // Uninitialised memory.
  Buffer scratch(int64_t bytes);
  template <typename T>
  Buffer scratch_of(int64_t count) {
    return scratch(count * int64_t(sizeof(T)));
  }

  // The word that a kernel sets if it may have met a fault.
  Buffer fault_flag() const { return {.slot = slots_ - 1}; }
  // Sets it for a job with no work, whose indices must be checked all the same.
  void suspect_fault() { per_thread("elementwise", "suspect_fault", 1).output(0, fault_flag()); }

  Plan plan;

 private:
  int slots_;
};

// Throws Unsupported for float64, and for a shape that a Walk might not hold, whatever its
// operands' strides.
void require_supported(const Tensor& tensor);

void add(Planner& planner, const GatherJob& job);          // plan_gather.cpp
void add(Planner& planner, const ScatterJob& job);         // plan_scatter.cpp
void add(Planner& planner, const WithdrawJob& job);        // plan_gradients.cpp
void add(Planner& planner, const SelectJob& job);          // plan_elementwise.cpp
void add(Planner& planner, const BinaryJob& job);          // plan_elementwise.cpp
void add(Planner& planner, const ArangeJob& job);          // plan_elementwise.cpp
void add(Planner& planner, const RunStartsJob& job);       // plan_elementwise.cpp
void add(Planner& planner, const ScanJob& job);            // plan_scan.cpp
void add(Planner& planner, const PairedScanJob& job);      // plan_scan.cpp
void add(Planner& planner, const SegmentJob& job);         // plan_segments.cpp
void add(Planner& planner, const SegmentIdsJob& job);      // plan_segments.cpp
void add(Planner& planner, const SegmentSoftmaxJob& job);  // plan_segments.cpp
void add(Planner& planner, const RowDotJob& job);          // plan_segments.cpp
void add(Planner& planner, const PeakJob& job);            // plan_peaks.cpp
void add(Planner& planner, const ScaledSoftmaxJob& job);   // plan_gradients.cpp
void add(Planner& planner, const CompactJob& job);         // plan_compact.cpp
void add(Planner& planner, const SortJob& job);            // plan_sort.cpp
void add(Planner& planner, const SearchJob& job);          // plan_sort.cpp
void add(Planner& planner, const TopKJob& job);            // plan_top_k.cpp
void add(Planner& planner, const SampleJob& job);          // plan_sample.cpp
void add(Planner& planner, const TopLogprobsJob& job);     // plan_top_k.cpp

// plan_selective_scan.cpp
void add(Planner& planner, const SelectiveScanJob& job);
void add(Planner& planner, const SelectiveScanGradientJob& job);

}  // namespace mi::gpu
