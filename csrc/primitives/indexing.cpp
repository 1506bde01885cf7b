#include "primitives/indexing.h"

#include "cpu/levels.h"

namespace mi {

Fault first_index_fault(const std::string& op, const Tensors& indices, const Dims& sizes,
                        const std::vector<int>& axes, Bounds bounds) {
  int64_t position = -1;
  size_t which = 0;
  for (size_t k = 0; k < indices.size(); ++k) {
    int64_t bad = cpu::kernels().first_bad_index(indices[k], sizes[k], bounds);
    if (bad >= 0 && (position < 0 || bad < position)) position = bad, which = k;
  }
  if (position < 0) return nullptr;
  int64_t index = cpu::kernels().integer_at(indices[which], position);
  return fault<std::out_of_range>(op, "index ", text_of_index(index, indices[which].type),
                                  " (at position ", position, ") is out of bounds for axis ",
                                  axes[which], " with size ", sizes[which]);
}

void reject_empty_axis(const std::string& op, const Tensor& indices, int64_t size, int axis,
                       Bounds bounds) {
  if (size > 0 || !indices || indices.size() == 0 || !moves_indices(bounds.mode)) return;
  throw error<std::out_of_range>(op, "every index is out of bounds for axis ", axis,
                                 " with size 0");
}

std::vector<int> index_suspects(Bounds bounds, int first, int count) {
  std::vector<int> operands(raises(bounds.mode) ? count : 0);
  std::iota(operands.begin(), operands.end(), first);
  return operands;
}

IndexLayout::IndexLayout(const IndexMap& map, const Tensor& a, const Tensor* first_index,
                         const Tensor* end)
    : map(map), unindexed(map.flat ? a.merged(map.batch_dims) : a) {
  DimSet indexed = map.flat ? DimSet(1) << map.batch_dims : map.indexed_axes;
  int kept = 0;
  for (int axis = 0; axis < unindexed.rank(); ++axis) {
    if (indexed >> axis & 1) {
      axis_sizes.push_back(unindexed.shape[axis]);
      axis_strides.push_back(unindexed.strides[axis]);
      axes.push_back(axis - map.batch_dims);
    } else {
      unindexed.shape[kept] = unindexed.shape[axis];
      unindexed.strides[kept++] = unindexed.strides[axis];
    }
  }
  unindexed.shape.resize(kept);
  unindexed.strides.resize(kept);
  if (!map.packed) {
    indices.assign(first_index, end);
  } else if (first_index->length() != int64_t(axes.size())) {
    throw std::invalid_argument("[gather_nd] the number of coordinates changed after compilation");
  } else {
    for (size_t k = 0; k < axes.size(); ++k) indices.push_back(first_index->column(k));
  }
}

Tensor IndexLayout::place(const Tensor& tensor, DimSet dims, const Dims& shape) {
  Tensor result{.data = tensor.data,
                .type = tensor.type,
                .shape = shape,
                .strides = Dims(shape.size()),
                .slot = tensor.slot,
                .origin = tensor.origin,
                .shift = tensor.shift};
  for (int d = int(shape.size()) - 1, from = tensor.rank() - 1; from >= 0; --d) {
    if (!(dims >> d & 1)) continue;
    if (tensor.shape[from] != 1) result.strides[d] = tensor.strides[from];
    --from;
  }
  return result;
}

Indexing IndexLayout::indexing(const Tensor& dense, Bounds bounds) const {
  Indexing at{dense, place(unindexed, map.array_dims, dense.shape), {}, bounds};
  at.addressed.shape.insert(at.addressed.shape.end(), axis_sizes.begin(), axis_sizes.end());
  at.addressed.strides.insert(at.addressed.strides.end(), axis_strides.begin(), axis_strides.end());
  for (const Tensor& index : indices)
    at.indices.push_back(place(index, map.index_dims, dense.shape));
  return at;
}

Fault IndexLayout::diagnose(const std::string& op, Bounds bounds) const {
  // Positions count through the broadcast indices, which is a longer walk than through each one.
  bool is_fine = true;
  for (size_t k = 0; k < indices.size() && is_fine; ++k) {
    is_fine = cpu::kernels().first_bad_index(indices[k], axis_sizes[k], bounds) < 0;
  }
  if (is_fine) return nullptr;
  Dims shape(std::popcount(map.index_dims), 1);
  for (const Tensor& index : indices) {
    for (int d = 1; d <= index.rank(); ++d) {
      if (index.shape.end()[-d] != 1) shape.end()[-d] = index.shape.end()[-d];
    }
  }
  Tensors together;
  for (const Tensor& index : indices) together.push_back(index.broadcast_to(shape));
  return first_index_fault(op, together, axis_sizes, axes, bounds);
}

}  // namespace mi
