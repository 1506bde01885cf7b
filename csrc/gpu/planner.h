// What the planners of the kernel families are written with.
#pragma once

#include <cstring>

#include "gpu/libraries.h"
#include "gpu/plan.h"

namespace mi::gpu {

// Enough threadgroups to fill a large GPU several times over.
inline constexpr int64_t kFullGrid = 1024;

// Refuses an iteration space that a Walk might not hold, whatever its operands' strides.
inline void require_supported(const Tensor& space) {
  if (space.type == Type::f64) throw Unsupported("Metal has no float64");
  if (space.rank() > kMaxRank)
    throw Unsupported("the GPU kernels take at most " + std::to_string(kMaxRank) + " dimensions");
}

class Planner {
 public:
  explicit Planner(int slots) : slots_(slots) {}

  Binding flag() const { return {slots_ - 1, 0, true, {}}; }

  // Uninitialised memory, bound for writing.
  Binding scratch(int64_t bytes) {
    plan.scratch.push_back(std::max<int64_t>(bytes, 1));
    return {slots_ + int(plan.scratch.size()) - 1, 0, true, {}};
  }

  // A grid of threadgroups that each take one span of one row.
  void per_span(const std::string& library, const char* kernel, int64_t spans, int64_t rows,
                std::vector<Binding> bindings) {
    if (spans == 0 || rows == 0) return;
    if (rows > UINT32_MAX) throw Unsupported("a Metal grid has fewer than 2^32 rows");
    plan.dispatches.push_back(
        {library, kernel, {uint32_t(spans), uint32_t(rows)}, std::move(bindings)});
  }

  // A flat grid of at least `threads` threads.
  void per_thread(const std::string& library, const char* kernel, int64_t threads,
                  std::vector<Binding> bindings) {
    int64_t groups = ceil_div(threads, kThreads);
    per_span(library, kernel, std::min<int64_t>(groups, kGridWidth), ceil_div(groups, kGridWidth),
             std::move(bindings));
  }

  // A flat grid whose threads take kQuad items each.
  void per_quad(const std::string& library, const char* kernel, int64_t items,
                std::vector<Binding> bindings) {
    per_thread(library, kernel, ceil_div(items, kQuad * kThreads) * kThreads, std::move(bindings));
  }

  // For a job with no work, whose indices must be checked all the same.
  void suspect_fault() { per_thread("elementwise", "suspect_fault", 1, {flag()}); }

  Plan plan;

 private:
  int slots_;
};

template <typename Args>
Binding constants(const Args& args) {
  return {-1, 0, false, std::string(reinterpret_cast<const char*>(&args), sizeof args)};
}

// Stands in for an input that the kernel will not read. Metal's validation wants room for one
// element, and a scan's link is the largest.
inline Binding unused() { return constants(std::array<char, kLinkBytes>{}); }

inline Binding input(const Tensor& tensor) {
  return tensor && tensor.size() > 0 ? Binding{tensor.slot, tensor.shift, false, {}} : unused();
}

inline Binding input(Binding binding) {
  binding.write = false;
  return binding;
}

inline Binding output(const Tensor& tensor) { return {tensor.slot, tensor.shift, true, {}}; }

// Turns steps in elements into steps in bytes.
inline Space in_bytes(Space space, const OperandList& operands) {
  for (Dim& dim : space) {
    for (size_t i = 0; i < operands.size(); ++i) dim.step[i] *= operands[i]->width();
  }
  return space;
}

inline Walk walk_of(const Space& steps_in_bytes) {
  Walk walk{};
  for (const Dim& dim : collapse(steps_in_bytes)) {
    walk.size[walk.rank] = dim.size;
    std::copy_n(dim.step.begin(), kMaxOperands, walk.step[walk.rank++]);
  }
  return walk;
}

// `step` counts elements.
inline Strand strand_of(const Tensor& tensor, int64_t step) {
  return {tensor.type, tensor ? tensor.width() : 0, step * tensor.width(), tensor.address()};
}

// Lines of `length` elements, along which the operands take the steps of `along`.
template <int kCount>
LineArgs<kCount> line_args(const OperandList& operands, const Space& lines, const Dim& along) {
  LineArgs<kCount> args{walk_of(in_bytes(lines, operands)),
                        {},
                        size_of(lines),
                        along.size,
                        ceil_div(along.size, kRun)};
  for (int i = 0; i < kCount; ++i) args.strand[i] = strand_of(*operands[i], along.step[i]);
  return args;
}

// The same, along the operands' last dimension, with as many elements as the first has.
template <int kCount>
LineArgs<kCount> line_args(const OperandList& operands, const Space& lines) {
  Dim along{operands[0]->length()};
  for (int i = 0; i < kCount; ++i) along.step[i] = operands[i]->step();
  return line_args<kCount>(operands, lines, along);
}

// Cuts each row into at most `most` spans of whole tiles, to fill the GPU.
struct Spans {
  Spans(int64_t rows, int64_t length, int64_t tile, int64_t most) {
    int64_t wanted = std::clamp<int64_t>(2 * kFullGrid / std::max<int64_t>(rows, 1), 1, most);
    size = round_up(std::max<int64_t>(1, ceil_div(length, wanted)), tile);
    count = std::max<int64_t>(1, ceil_div(length, size));
  }
  int64_t size, count;
};

// Sorts rows of keys by their bits [low_bit, high_bit). Positions that are left out count up from
// 0. Returns the sorted keys.
struct SortRequest {
  Type key_type;
  Binding keys, positions, sorted_positions;
  int64_t rows, length, kept;
  int low_bit, high_bit;
};
Binding add_sort(Planner& planner, const SortRequest& request);

void add(Planner& planner, const GatherJob& job);
void add(Planner& planner, const ScatterJob& job);
void add(Planner& planner, const SelectJob& job);
void add(Planner& planner, const ScanJob& job);
void add(Planner& planner, const PairedScanJob& job);
void add(Planner& planner, const ArangeJob& job);
void add(Planner& planner, const SegmentJob& job);
void add(Planner& planner, const SegmentIdsJob& job);
void add(Planner& planner, const SegmentSoftmaxJob& job);
void add(Planner& planner, const CompactJob& job);
void add(Planner& planner, const TopKJob& job);
void add(Planner& planner, const SortJob& job);
void add(Planner& planner, const SearchJob& job);
void add(Planner& planner, const SampleJob& job);

// The partial results of pyramid.h, for `lines` lines of `entries` entries.
class Pyramid {
 public:
  Pyramid(int64_t lines, int64_t entries);

  // `kernel` folds the lowest level. It takes the pyramid, followed by `bindings`.
  void build(Planner& planner, const std::string& library, const char* kernel, int value_bytes,
             std::vector<Binding> bindings);

  PyramidArgs shape;
  Binding memory = unused();
};

}  // namespace mi::gpu
