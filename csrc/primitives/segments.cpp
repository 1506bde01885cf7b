#include "primitives/segments.h"

#include "cpu/levels.h"

namespace mi {

Fault offsets_fault(const std::string& op, const Tensor& offsets, int64_t limit) {
  int64_t position = cpu::kernels().first_bad_offset(offsets, limit);
  if (position < 0) return nullptr;
  int64_t offset = cpu::kernels().integer_at(offsets, position);
  std::string text =
      offsets.type == Type::u64 ? std::to_string(uint64_t(offset)) : std::to_string(offset);
  return fault<std::out_of_range>(
      op, "offset ", text, " (at position ", position,
      ") is out of bounds: offsets start from 0 or more, never fall",
      limit == INT64_MAX ? "" : ", and stay within size " + std::to_string(limit));
}

DimSet side_dims(int side_rank, int rank, int axis, int batch_dims) {
  return side_rank == rank ? dims_below(rank) : dims_below(batch_dims) | DimSet(1) << axis;
}

Tensor side_view(const Tensor& side, Dims shape, int64_t length, int axis, int batch_dims) {
  if (!side) return side;
  shape[axis] = length;
  DimSet dims = side_dims(side.rank(), int(shape.size()), axis, batch_dims);
  return IndexLayout::place(side, dims, shape).with_last(axis);
}

array along_entries(const array& side, const array& data, int axis, int batch_dims,
                    const Call& call) {
  if (side.ndim() == data.ndim()) return side;
  return pad_rank(pad_rank(side, axis + 1, batch_dims, call), int(data.ndim()), axis + 1, call);
}

namespace {

class SegmentIds : public NodeWith<SegmentIdsParams> {
 public:
  using NodeWith::NodeWith;
  const char* name() const override { return "mlx_indexing.SegmentIds"; }

 protected:
  int64_t entries(const Tensors& in) const {
    return in[1] ? in[1].shape[params_.axis] : params_.entries;
  }
  int64_t limit(const Tensors& in) const { return params_.bounded ? entries(in) : INT64_MAX; }

  std::vector<Dims> shapes(const Tensors& in) const override {
    Dims shape = followed_by(without_last(in[0].shape), entries(in));
    // Under vmap, `like` may be the only operand with a batch.
    if (shape.size() > 1 && in[1]) merge_size(shape[0], in[1].shape[0], in);
    return {shape};
  }

  Job job(const Tensors& in, const Tensors& out) const override {
    return SegmentIdsJob{
        in[0].broadcast_to(followed_by(without_last(out[0].shape), in[0].length())), out[0],
        limit(in)};
  }

  std::vector<int> suspects() const override { return {0}; }
  Fault diagnose(const Tensors& in) const override {
    return offsets_fault(call_.op, in[0], limit(in));
  }

  Arrays vmap_rule(const Operands& in) const override {
    return {
        segment_ids(*in[0], in[1], {params_.entries, params_.axis + 1, params_.bounded}, call_)};
  }
};

}  // namespace

array segment_ids(const array& offsets, const Maybe& like, const SegmentIdsParams& params,
                  const Call& call) {
  // An operand has to be evaluated, so `like` is one only where its shape may change.
  SegmentIdsParams fixed = params;
  if (like) fixed.entries = like->shape(params.axis);
  Maybe operand =
      like && is_tracing_shapeless() ? Maybe(mx::stop_gradient(*like, call)) : std::nullopt;
  return make<SegmentIds>(fixed, {offsets, operand}, {mx::int32}, call)[0];
}

}  // namespace mi
