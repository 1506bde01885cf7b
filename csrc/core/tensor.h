// A strided view of an array, free of MLX's types.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <numeric>
#include <vector>

#include "shared/types.h"

namespace mi {

using Dims = std::vector<int64_t>;

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

inline int64_t product(const Dims& dims, size_t first = 0) {
  return std::accumulate(dims.begin() + first, dims.end(), int64_t(1), std::multiplies<>());
}

struct Tensor {
  char* data = nullptr;  // the first element
  Type type = Type::bool_;
  Dims shape;
  Dims strides;        // in elements
  int slot = -1;       // which of the op's arrays this views; -1 for an operand that was left out
  int64_t origin = 0;  // the address of that array's first element, or 0 while it has none
  int64_t shift = 0;   // bytes from there to `data`

  explicit operator bool() const { return slot >= 0; }
  // Decides alignment. An array's offset would not do: MLX adopts NumPy's memory wherever it lies.
  int64_t address() const { return origin + shift; }
  int rank() const { return int(shape.size()); }
  int width() const { return width_of(type); }
  int64_t size() const { return product(shape); }
  int64_t length() const { return slot < 0 ? 0 : shape.back(); }
  int64_t step() const { return slot < 0 ? 0 : strides.back(); }
  char* at(int64_t location) const { return data + location * width(); }

  // Aligned at the last dimension, as NumPy does.
  Tensor broadcast_to(const Dims& target) const {
    Tensor result = *this;
    if (slot < 0) return result;
    result.shape = target;
    result.strides.assign(target.size(), 0);
    for (int from = rank() - 1, to = int(target.size()) - 1; from >= 0; --from, --to) {
      if (shape[from] != 1) result.strides[to] = strides[from];
    }
    return result;
  }

  Tensor with_last(int axis) const {
    Tensor result = *this;
    if (slot < 0) return result;
    for (Dims* dims : {&result.shape, &result.strides}) {
      std::rotate(dims->begin() + axis, dims->begin() + axis + 1, dims->end());
    }
    return result;
  }

  // Whether dimensions `first` and later step like a single one; its step; and that view.
  bool can_merge(int first) const {
    for (int64_t d = rank() - 1, step = merged_step(first); d >= first; step *= shape[d--]) {
      if (shape[d] != 1 && strides[d] != step) return false;
    }
    return true;
  }
  int64_t merged_step(int first) const {
    int last = rank() - 1;
    while (last >= first && shape[last] == 1) --last;
    return last < first ? 1 : strides[last];
  }
  Tensor merged(int first) const {
    Tensor result = *this;
    result.shape.resize(first);
    result.strides.resize(first);
    result.shape.push_back(product(shape, first));
    result.strides.push_back(merged_step(first));
    return result;
  }

  // Entry `index` of the last dimension, which is dropped.
  Tensor column(int64_t index) const {
    Tensor result = *this;
    result.data = at(index * step());
    result.shift += index * step() * width();
    result.shape.pop_back();
    result.strides.pop_back();
    return result;
  }
};

}  // namespace mi
