// Describes a job's tensors to the kernels, in the structs of shared/arguments.h.
#pragma once

#include <algorithm>
#include <bit>

#include "core/jobs.h"
#include "gpu/tuning.h"
#include "shared/arguments.h"

namespace mi::gpu {

// Turns steps in elements into steps in bytes.
inline Space in_bytes(Space space, const OperandList& operands) {
  for (Dim& dim : space) {
    for (size_t i = 0; i < operands.size(); ++i) dim.step[i] *= operands[i]->width();
  }
  return space;
}

// The factor is 2^(32 + shift) / size, rounded up, without its leading bit.
inline Reciprocal reciprocal_of(uint32_t size) {
  uint32_t shift = std::bit_width(size - 1);
  return {.factor = uint32_t((uint64_t(1) << (32 + shift)) / size + 1), .shift = shift};
}

// Whether 32 bits hold every position of the space, and its location in every operand.
inline bool is_narrow(const Space& steps_in_bytes) {
  Steps reach = {};
  for (const Dim& dim : steps_in_bytes) {
    for (size_t i = 0; i < reach.size(); ++i) reach[i] += std::abs(dim.step[i]) * (dim.size - 1);
  }
  int64_t positions = size_of(steps_in_bytes);
  return positions > 0 && std::max(positions, std::ranges::max(reach)) <= INT32_MAX;
}

inline Walk walk_of(const Space& steps_in_bytes) {
  Space space = collapse(steps_in_bytes);
  Walk walk{.is_narrow = is_narrow(space)};
  for (const Dim& dim : space) {
    if (walk.is_narrow && walk.rank > 0)
      walk.reciprocal[walk.rank] = reciprocal_of(uint32_t(dim.size));
    walk.size[walk.rank] = dim.size;
    std::copy_n(dim.step.begin(), kMaxOperands, walk.step[walk.rank++]);
  }
  return walk;
}

// `step` counts elements.
inline Strand strand_of(const Tensor& tensor, int64_t step) {
  return {.type = tensor.type,
          .width = tensor ? tensor.width() : 0,
          .step = step * tensor.width(),
          .first_address = tensor.address()};
}

// Lines that start at each position of `lines` and go along `along`, in pieces of one run.
template <int kOperands>
LineArgs<kOperands> line_args(const OperandList& operands, const Space& lines, const Dim& along) {
  LineArgs<kOperands> args{.walk = walk_of(in_bytes(lines, operands)),
                           .count = size_of(lines),
                           .length = along.size,
                           .pieces = ceil_div(along.size, kRun)};
  for (int i = 0; i < kOperands; ++i) args.strand[i] = strand_of(*operands[i], along.step[i]);
  return args;
}

// The same along the operands' last dimension, with as many elements as the first operand has.
template <int kOperands>
LineArgs<kOperands> line_args(const OperandList& operands, const Space& lines) {
  Dim along{.size = operands[0]->length()};
  for (int i = 0; i < kOperands; ++i) along.step[i] = operands[i]->step();
  return line_args<kOperands>(operands, lines, along);
}

// For an elementwise op: all elements, in the memory order of the first operand, as lines that are
// as long as the strides allow.
template <int kOperands>
LineArgs<kOperands> elementwise_args(const OperandList& operands) {
  Space lines = in_memory_order(space_of(operands, 0, operands[0]->rank()));
  Dim along = take_dim(lines, lines.size() - 1);
  return line_args<kOperands>(operands, lines, along);
}

// A row is `count` spans of `size` entries. The last may be shorter.
struct Spans {
  int64_t size, count;
};

// Cuts each of `rows` rows into at most `most` spans of whole tiles.
inline Spans spans_of(int64_t rows, int64_t length, int64_t tile, int64_t most) {
  int64_t wanted = std::clamp<int64_t>(kSpansPerJob / std::max<int64_t>(rows, 1), 1, most);
  int64_t size = round_up(std::max<int64_t>(1, ceil_div(length, wanted)), tile);
  return {.size = size, .count = std::max<int64_t>(1, ceil_div(length, size))};
}

// How many leading bits of a key order elements of `type`, in whole digits. A float16's key is that
// of its float32, where it fills 19 bits.
inline int key_bits(Type type) { return type == Type::f16 ? 3 * kDigitBits : 8 * width_of(type); }

// The rows of the first operand, read as keys. They order it from low to high, unless `flips`.
inline RowArgs row_args(const OperandList& operands, bool flips = false) {
  const Tensor& data = *operands[0];
  Space rows = lines_of(operands);
  Spans spans = spans_of(size_of(rows), data.length(), kShortestSearchSpan, kMostSearchSpans);
  return {.walk = walk_of(in_bytes(rows, operands)),
          .data = strand_of(data, data.step()),
          .rows = size_of(rows),
          .length = uint32_t(data.length()),
          .span = uint32_t(spans.size),
          .spans = uint32_t(spans.count),
          .key_bits = uint32_t(key_bits(data.type)),
          .flip = flips ? -1 : 0};
}

}  // namespace mi::gpu
