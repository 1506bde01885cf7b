#include "primitives/segments.h"

namespace mi {

namespace {

enum Operand { kData, kOffsets, kRows, kWeights, kMask, kInitial };

SegmentOperands named(const Operands& in) {
  return {*in[kData], *in[kOffsets], in[kRows], in[kWeights], in[kMask], in[kInitial]};
}

class SegmentReduce : public NodeWith<SegmentParams> {
 public:
  using NodeWith::NodeWith;
  const char* name() const override { return "mlx_indexing.SegmentReduce"; }

 protected:
  int64_t entries(const Tensors& in) const {
    return in[kRows] ? in[kRows].length() : in[kData].shape[params_.axis];
  }

  std::vector<Dims> shapes(const Tensors& in) const override {
    Dims shape = in[kData].shape;
    reject_empty_axis(call_.op, in[kRows], shape[params_.axis], 0, params_.bounds);
    shape[params_.axis] = entries(in);
    for (int i : {kOffsets, kRows, kWeights, kMask}) {
      DimSet dims = side_dims(in[i].rank(), int(shape.size()), params_.axis, params_.batch_dims);
      for (int64_t size : in[i].shape) {
        int d = std::countr_zero(std::exchange(dims, dims & (dims - 1)));
        if (d != params_.axis || i != kOffsets) merge_size(shape[d], size, in);
      }
    }
    if (in[kOffsets].length() == 0 || shape[params_.axis] != entries(in)) {
      throw error<std::invalid_argument>(
          call_.op, "needs at least one offset, and one weight or mask entry for each of the ",
          entries(in), " entries");
    }
    shape[params_.axis] = in[kOffsets].length() - 1;
    merge_shape(shape, in[kInitial].shape, in);
    return {shape};
  }

  Job job(const Tensors& in, const Tensors& out) const override {
    auto view = [&](const Tensor& tensor, int64_t length) {
      return side_view(tensor, out[0].shape, length, params_.axis, params_.batch_dims);
    };
    return SegmentJob{.data = view(in[kData], in[kData].shape[params_.axis]),
                      .offsets = view(in[kOffsets], in[kOffsets].length()),
                      .rows = view(in[kRows], entries(in)),
                      .weights = view(in[kWeights], entries(in)),
                      .mask = view(in[kMask], entries(in)),
                      .initial = in[kInitial].broadcast_to(out[0].shape).with_last(params_.axis),
                      .out = out[0].with_last(params_.axis),
                      .fold = params_.fold,
                      .mean = params_.mean,
                      .bounds = params_.bounds};
  }

  std::vector<int> suspects() const override {
    std::vector<int> operands = index_suspects(params_.bounds, kRows, has(kRows));
    operands.push_back(kOffsets);
    return operands;
  }

  Fault diagnose(const Tensors& in) const override {
    Fault found = offsets_fault(call_.op, in[kOffsets], entries(in));
    if (found || !in[kRows] || params_.bounds.mode != Mode::raise) return found;
    return first_index_fault(call_.op, {in[kRows]}, {in[kData].shape[params_.axis]}, {0},
                             params_.bounds);
  }

  Operands vjp_rule(const Operands& in, const Arrays& cotangents, const Arrays&) const override {
    if (params_.fold != Fold::sum) {
      return vjp_through([this](const Operands& x) { return unfused(x); }, in, cotangents[0]);
    }
    return vjp_of_sum(in, cotangents[0]);
  }

  Operands jvp_rule(const Operands& in, const Operands& tangents) const override {
    return {jvp_through([this](const Operands& x) { return unfused(x); }, in, tangents)};
  }

  int aligned_rank(int i, const Dims& ranks) const override {
    return int(ranks[i == kInitial ? kData : i]);
  }

  Arrays vmap_rule(const Operands& in) const override {
    SegmentParams params = params_;
    ++params.axis, ++params.batch_dims;
    return {segment_reduce(named(in), params, call_)};
  }

 private:
  array aligned(const array& side, const array& data) const {
    return along_entries(side, data, params_.axis, params_.batch_dims, call_);
  }

  array along_axis(const array& source, const array& positions, Bounds bounds,
                   uint64_t fill = 0) const {
    return gather(source, {positions},
                  {IndexMap::along(int(source.ndim()), params_.axis), bounds, fill}, call_);
  }

  // Each entry's segment. It is out of bounds where the entry is in none, or is masked.
  array unmasked_segments(const Operands& in) const {
    const array& data = *in[kData];
    SegmentIdsParams count{.axis = in[kRows] ? params_.batch_dims : params_.axis};
    array ids = aligned(segment_ids(*in[kOffsets], in[kRows].value_or(data), count, call_), data);
    return in[kMask] ? select(aligned(*in[kMask], data), ids, array(-1), call_) : ids;
  }

  // The same, and also out of bounds where the entry's row does not exist.
  array entry_segments(const Operands& in) const {
    const array& data = *in[kData];
    array ids = unmasked_segments(in);
    if (!in[kRows]) return ids;
    array exists = along_axis(iota(data, DimSet(1) << params_.axis, 1, call_),
                              aligned(*in[kRows], data), params_.bounds);
    return select(exists, ids, array(-1), call_);
  }

  array entry_values(const Operands& in) const {
    const array& data = *in[kData];
    return in[kRows] ? along_axis(data, aligned(*in[kRows], data), params_.bounds) : data;
  }

  // How many entries take part in each segment.
  array sizes(const Operands& in, const array& ids, mx::Dtype dtype) const {
    array counts = segment_reduce(
        {mx::greater_equal(ids, array(0), call_), *in[kOffsets]},
        {.fold = Fold::sum, .axis = params_.axis, .batch_dims = params_.batch_dims}, call_);
    return mx::astype(counts, dtype, call_);
  }

  array unfused(const Operands& in) const {
    array values = widen(entry_values(in), call_), ids = entry_segments(in);
    if (in[kWeights]) values = mx::multiply(values, aligned(*in[kWeights], values), call_);
    array zero(0, values.dtype()), one(1, values.dtype());
    array initial = mx::astype(in[kInitial].value_or(zero), values.dtype(), call_);
    // Only its shape is used. Differentiating it would come back here for ever.
    array fused = segment_reduce(named(without_gradients(in, call_)), params_, call_);
    int rank = int(values.ndim());
    array result = scatter(spread_like(initial, fused, call_), {ids}, values,
                           {.map = IndexMap::along(rank, params_.axis),
                            .bounds = kDrop,
                            .fold = params_.fold,
                            .include_self = in[kInitial] && !params_.mean,
                            .growing = dims_below(rank)},
                           call_);
    if (!params_.mean) return result;
    array count = sizes(in, ids, values.dtype());
    return mx::divide(result, select(count, count, one, call_), call_);
  }

  // An entry in no segment has no gradient, even if its row or its weight is infinite.
  array if_taking_part(const array& value, const array& per_segment, const array& ids) const {
    array takes_part =
        along_axis(iota(per_segment, DimSet(1) << params_.axis, 1, call_), ids, kDrop);
    return select(takes_part, value, array(0, value.dtype()), call_);
  }

  // Weights of the data's rank are left to Node, which sums over whatever they were broadcast
  // along.
  array weight_gradient(const Operands& in, const array& per_segment, const array& ids) const {
    const array &data = *in[kData], &weights = *in[kWeights];
    int rank = int(data.ndim());
    bool has_data_rank = int(weights.ndim()) == rank;
    bool sums_columns = params_.axis + 1 < rank && (!has_data_rank || weights.shape(-1) == 1);
    auto products = [&] {
      if (sums_columns && data.dtype() != mx::complex64) {
        array rows =
            in[kRows] ? aligned(*in[kRows], data) : iota(data, DimSet(1) << params_.axis, 0, call_);
        return row_dots(per_segment, unmasked_segments(in), data, rows,
                        {params_.axis, params_.bounds}, call_);
      }
      array values = mx::conjugate(widen(entry_values(in), call_), call_);
      array all = mx::multiply(along_axis(per_segment, ids, kDrop), values, call_);
      return if_taking_part(all, per_segment, ids);
    };
    if (has_data_rank) return products();
    std::vector<int> others;
    for (int d = params_.batch_dims; d < rank; ++d) {
      if (d != params_.axis) others.push_back(d);
    }
    return mx::squeeze(sum_over(products(), others, call_), others, call_);
  }

  Operands vjp_of_sum(const Operands& in, const array& cotangent) const {
    const array& data = *in[kData];
    array ids = entry_segments(in), per_segment = cotangent;
    Operands gradients(kInitial + 1);
    gradients[kInitial] = cotangent;
    if (params_.mean) {
      array count = sizes(in, ids, widen(cotangent, call_).dtype());
      gradients[kInitial] = select(count, array(0, cotangent.dtype()), cotangent, call_);
      per_segment =
          mx::divide(cotangent, select(count, count, array(1, count.dtype()), call_), call_);
    }
    Maybe weights;
    if (in[kWeights]) {
      weights = mx::conjugate(mx::astype(*in[kWeights], per_segment.dtype(), call_), call_);
      gradients[kWeights] = weight_gradient(in, per_segment, ids);
    }
    // Even if it is never evaluated, this is refused where it would not fit in memory.
    auto per_entry = [&] {
      array rows = along_axis(per_segment, ids, kDrop);
      if (!weights) return rows;
      return mx::multiply(rows, if_taking_part(aligned(*weights, data), cotangent, ids), call_);
    };
    if (!in[kRows]) {
      gradients[kData] = per_entry();
    } else if (params_.batch_dims > 0 || is_tracing_shapeless()) {
      // A batch of weights or offsets may share both the table and the rows.
      array updates = per_entry();
      gradients[kData] = scatter(
          spread_like(array(0, updates.dtype()), data, call_),
          {spread_like(aligned(*in[kRows], data), updates, call_)}, updates,
          {IndexMap::along(int(data.ndim()), params_.axis), params_.bounds, Fold::sum}, call_);
    } else {
      // Grouping the entries by row makes this another fused reduction, with no gathered temporary.
      Arrays groups = sort(*in[kRows], {data.shape(params_.axis), params_.bounds}, call_);
      auto regroup = [&](const array& side) {
        int rank = int(side.ndim()), axis = rank == 1 ? 0 : params_.axis;
        array order = along_entries(groups[0], side, axis, 0, call_);
        return gather(side, {order}, {IndexMap::along(rank, axis), kDrop}, call_);
      };
      gradients[kData] = segment_reduce({.data = per_segment,
                                         .offsets = groups[1],
                                         .rows = regroup(mx::flatten(ids, call_)),
                                         .weights = weights ? Maybe(regroup(*weights)) : weights},
                                        {Fold::sum, params_.axis}, call_);
    }
    return gradients;
  }
};

}  // namespace

array segment_reduce(const SegmentOperands& in, const SegmentParams& params, const Call& call) {
  return make<SegmentReduce>(params,
                             {in.data, in.offsets, in.rows, in.weights, in.mask, in.initial},
                             {folded_dtype(params.fold, in.data.dtype())}, call)[0];
}

}  // namespace mi
