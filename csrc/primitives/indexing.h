// What Gather and Scatter share: laying an array and its indices out as an IndexMap says.
#pragma once

#include <bit>

#include "primitives/composition.h"

namespace mi {

inline std::string text_of_index(int64_t index, Type type) {
  return type == Type::u64 ? std::to_string(uint64_t(index)) : std::to_string(index);
}

// The first index that is out of bounds, among index tensors of one shape.
Fault first_index_fault(const std::string& op, const Tensors& indices, const Dims& sizes,
                        const std::vector<int>& axes, Bounds bounds);

// No index can be clipped or wrapped into an empty axis.
void reject_empty_axis(const std::string& op, const Tensor& indices, int64_t size, int axis,
                       Bounds bounds);

// The index arrays' operands, from `first` on, where a bad index is a fault.
std::vector<int> index_suspects(Bounds bounds, int first, int count);

// The pieces of an indexing op, before they are broadcast.
struct IndexLayout {
  IndexLayout(const IndexMap& map, const Tensor& a, const Tensor* first_index, const Tensor* end);

  // `tensor` over the iteration space `shape`, its axes lying at the last of `dims`.
  static Tensor place(const Tensor& tensor, DimSet dims, const Dims& shape);

  Indexing indexing(const Tensor& dense, Bounds bounds) const;
  Fault diagnose(const std::string& op, Bounds bounds) const;

  const IndexMap& map;
  Tensor unindexed;  // the array without its indexed axes
  Dims axis_sizes, axis_strides;
  std::vector<int> axes;  // as the caller numbers them
  Tensors indices;
};

template <typename Params>
class IndexingNode : public NodeWith<Params> {
 public:
  // Operand 0 is the array, and the indices start at `first_index`.
  IndexingNode(const Call& call, const Params& params, int first_index)
      : NodeWith<Params>(call, params), first_index_(first_index) {}

 protected:
  IndexLayout layout(const Tensor& a, const Tensors& in) const {
    return {this->params_.map, a, in.data() + first_index_, in.data() + in.size()};
  }

  // The shape that gathering gives.
  Dims iteration_shape(const Tensors& in) const {
    const IndexMap& map = this->params_.map;
    IndexLayout parts = layout(in[0], in);
    Dims shape(map.rank, 1);
    auto merge = [&](const Tensor& tensor, DimSet dims) {
      for (int d = map.rank - 1, from = tensor.rank() - 1; from >= 0; --d) {
        if (dims >> d & 1) this->merge_size(shape[d], tensor.shape[from--], in);
      }
    };
    merge(parts.unindexed, map.array_dims);
    for (const Tensor& index : parts.indices) merge(index, map.index_dims);
    for (size_t k = 0; k < parts.axes.size(); ++k) {
      reject_empty_axis(this->call_.op, parts.indices[k], parts.axis_sizes[k], parts.axes[k],
                        this->params_.bounds);
    }
    return shape;
  }

  std::vector<int> suspects() const final {
    const IndexMap& map = this->params_.map;
    return index_suspects(this->params_.bounds, first_index_,
                          map.packed || map.flat ? 1 : std::popcount(map.indexed_axes));
  }

  Fault diagnose(const Tensors& in) const final {
    return layout(in[0], in).diagnose(this->call_.op, this->params_.bounds);
  }

  int aligned_rank(int i, const Dims& ranks) const final {
    const IndexMap& map = this->params_.map;
    if (i >= first_index_) return std::popcount(map.index_dims) + map.packed;
    return i == 0 ? int(ranks[0]) : map.rank;
  }

  Arrays indices_of(const Operands& in) const {
    Arrays indices;
    for (size_t i = first_index_; i < in.size(); ++i) indices.push_back(*in[i]);
    return indices;
  }

 private:
  int first_index_;
};

}  // namespace mi
