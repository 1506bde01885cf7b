// An iteration space: dimensions, each with the step that it takes in several operands.
#pragma once

#include <array>
#include <cstdlib>

#include "core/tensor.h"
#include "shared/bounds.h"

namespace mi {

using Steps = std::array<int64_t, kMaxIndexedAxes + 4>;

struct Dim {
  int64_t size = 1;
  Steps step = {};
};

using Space = std::vector<Dim>;

// Dimensions [first, last) of `operands`, which agree on their sizes. Missing operands step by 0.
inline Space space_of(const std::vector<const Tensor*>& operands, int first, int last) {
  Space space(last - first);
  for (size_t operand = 0; operand < operands.size(); ++operand) {
    if (!*operands[operand]) continue;
    for (int d = first; d < last; ++d) {
      space[d - first].size = operands[operand]->shape[d];
      space[d - first].step[operand] = operands[operand]->strides[d];
    }
  }
  return space;
}

inline int64_t size_of(const Space& space) {
  int64_t size = 1;
  for (const Dim& dim : space) size *= dim.size;
  return size;
}

// The same walk over as few dimensions as possible, but at least one.
inline Space collapse(const Space& space) {
  Space merged;
  merged.reserve(space.size() + 2);
  for (const Dim& dim : space) {
    if (dim.size == 1) continue;
    bool continues = !merged.empty();
    for (size_t i = 0; continues && i < dim.step.size(); ++i) {
      continues = merged.back().step[i] == dim.step[i] * dim.size;
    }
    if (continues) {
      merged.back() = {merged.back().size * dim.size, dim.step};
    } else {
      merged.push_back(dim);
    }
  }
  if (merged.empty()) merged.emplace_back();
  return merged;
}

// Reorders the dimensions so that operand 0 is visited in memory order.
inline Space in_memory_order(Space space) {
  std::sort(space.begin(), space.end(),
            [](const Dim& a, const Dim& b) { return a.step[0] > b.step[0]; });
  return collapse(space);
}

// Every dimension but the last: one entry per line of the operands.
inline Space lines_of(const std::vector<const Tensor*>& operands) {
  return collapse(space_of(operands, 0, operands[0]->rank() - 1));
}

inline Dim take_dim(Space& space, size_t index) {
  Dim dim = space[index];
  space.erase(space.begin() + index);
  return dim;
}

// The dimension that steps from one piece of `dim` to the next. Operand `counter`, which must be
// otherwise unused, counts the entries before a piece.
inline Dim in_pieces(const Dim& dim, int64_t piece, int counter) {
  Dim pieces{ceil_div(dim.size, piece), dim.step};
  pieces.step[counter] = 1;
  for (int64_t& step : pieces.step) step *= piece;
  return pieces;
}

// Walks a non-empty space in row-major order.
class Cursor {
 public:
  Cursor(const Space& space, int64_t position) : space_(space) {
    for (size_t d = space.size(); d-- > 0;) {
      index_[d] = position % space[d].size;
      position /= space[d].size;
      move(space[d], index_[d]);
    }
  }

  int64_t operator[](int operand) const { return locations_[operand]; }
  const Steps& locations() const { return locations_; }
  // The entries of the last dimension from this one on.
  int64_t left_in_last() const { return space_.back().size - index_[space_.size() - 1]; }

  void next() {
    for (size_t d = space_.size(); d-- > 0;) {
      if (++index_[d] < space_[d].size) return move(space_[d], 1);
      move(space_[d], 1 - index_[d]);
      index_[d] = 0;
    }
  }

  // Moves on by 1 to left_in_last() entries.
  void skip_in_last(int64_t count) {
    index_[space_.size() - 1] += count - 1;
    move(space_.back(), count - 1);
    next();
  }

  void previous() {
    for (size_t d = space_.size(); d-- > 0;) {
      if (--index_[d] >= 0) return move(space_[d], -1);
      index_[d] = space_[d].size - 1;
      move(space_[d], index_[d]);
    }
  }

 private:
  void move(const Dim& dim, int64_t count) {
    for (size_t i = 0; i < locations_.size(); ++i) locations_[i] += dim.step[i] * count;
  }

  const Space& space_;
  Steps locations_ = {};
  int64_t index_[64];  // collapsed dimensions hold two or more, so no space has this many
};

}  // namespace mi
