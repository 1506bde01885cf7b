// A softmax, a log-sum-exp, or a minimum or maximum with its position, for each group.
#include "primitives/segments.h"

namespace mi {

namespace {

enum Operand { kData, kIds, kOffsets, kMask, kInitial, kTangent, kScales };

PeakOperands named(const Operands& in) {
  return {*in[kData], in[kIds], in[kOffsets], in[kMask], in[kInitial], in[kTangent], in[kScales]};
}

bool has_positions(PeakOutput output) {
  return output == PeakOutput::min || output == PeakOutput::max;
}

class Peak : public NodeWith<PeakParams> {
 public:
  using NodeWith::NodeWith;
  const char* name() const override { return "mlx_indexing.Peak"; }

 protected:
  int64_t entries(const Tensors& in) const { return in[kData].shape[params_.axis]; }
  int64_t groups(const Tensors& in) const {
    return in[kIds] ? params_.groups : in[kOffsets].length() - 1;
  }

  std::vector<Dims> shapes(const Tensors& in) const override {
    Dims shape = in[kData].shape;
    reject_empty_axis(call_.op, in[kIds], params_.groups, 0, params_.bounds);
    for (int i : {kIds, kOffsets, kMask}) {
      DimSet dims = side_dims(in[i].rank(), int(shape.size()), params_.axis, params_.batch_dims);
      for (int64_t size : in[i].shape) {
        int d = std::countr_zero(std::exchange(dims, dims & (dims - 1)));
        if (d != params_.axis || i != kOffsets) merge_size(shape[d], size, in);
      }
    }
    if (groups(in) < 0 || shape[params_.axis] != entries(in)) {
      throw error<std::invalid_argument>(
          call_.op, "needs at least one offset, or one id or mask entry for each of the ",
          entries(in), " entries");
    }
    if (params_.output != PeakOutput::softmax && !has(kTangent)) shape[params_.axis] = groups(in);
    for (int i : {kInitial, kTangent}) merge_shape(shape, in[i].shape, in);
    for (int d = 0; d < in[kScales].rank(); ++d) {
      if (d != params_.axis) merge_size(shape[d], in[kScales].shape[d], in);
    }
    return std::vector<Dims>(1 + has_positions(params_.output), shape);
  }

  Job job(const Tensors& in, const Tensors& out) const override {
    auto view = [&](const Tensor& tensor, int64_t length) {
      return side_view(tensor, out[0].shape, length, params_.axis, params_.batch_dims);
    };
    PeakJob peaks{.data = view(in[kData], entries(in)),
                  .ids = view(in[kIds], entries(in)),
                  .offsets = view(in[kOffsets], in[kOffsets].length()),
                  .mask = view(in[kMask], entries(in)),
                  .initial = in[kInitial].broadcast_to(out[0].shape).with_last(params_.axis),
                  .tangent = view(in[kTangent], entries(in)),
                  .out = out.back().with_last(params_.axis),
                  .positions = out.size() > 1 ? out[0].with_last(params_.axis) : Tensor{},
                  .output = params_.output,
                  .groups = groups(in),
                  .bounds = params_.bounds};
    if (in[kScales]) return ScaledSoftmaxJob{peaks, view(in[kScales], groups(in))};
    return peaks;
  }

  std::vector<int> suspects() const override {
    return has(kIds) ? index_suspects(params_.bounds, kIds, 1) : std::vector<int>{kOffsets};
  }

  Fault diagnose(const Tensors& in) const override {
    if (!in[kIds]) return offsets_fault(call_.op, in[kOffsets], entries(in));
    return first_index_fault(call_.op, {in[kIds]}, {params_.groups}, {0}, params_.bounds);
  }

  Operands vjp_rule(const Operands& in, const Arrays& cotangents,
                    const Arrays& outputs) const override {
    const array& cotangent = cotangents.back();
    if (is_plain_softmax()) return {jacobian_times(in, outputs[0], cotangent)};
    if (params_.output != PeakOutput::logsumexp)
      return vjp_through([this](const Operands& x) { return unfused(x); }, in, cotangent);
    array per_group = widen(cotangent, call_);
    Operands gradients(kInitial + 1);
    if (in[kInitial]) {
      Shares shares = shares_of(in);
      gradients[kInitial] = times(per_group, shares.of_initial);
      per_group = times(per_group, shares.of_entries);
    }
    gradients[kData] =
        in[kIds] ? shares_within_groups(in, per_group) : scaled_shares(in, per_group);
    return gradients;
  }

  Operands jvp_rule(const Operands& in, const Operands& tangents) const override {
    if (is_plain_softmax())
      return {jacobian_times(in, from_peaks(named(in), params_, call_)[0], *tangents[kData])};
    if (params_.output != PeakOutput::logsumexp) {
      Operands results(has_positions(params_.output));
      results.push_back(
          jvp_through([this](const Operands& x) { return unfused(x); }, in, tangents));
      return results;
    }
    array tangent = sum_by_group(times(*tangents[kData], shares_within_groups(in)), in);
    if (!in[kInitial]) return {tangent};
    Shares shares = shares_of(in);
    return {mx::add(times(tangent, shares.of_entries),
                    times(*tangents[kInitial], shares.of_initial), call_)};
  }

  int aligned_rank(int i, const Dims& ranks) const override {
    return int(ranks[i == kInitial ? kData : i]);
  }

  Arrays vmap_rule(const Operands& in) const override {
    PeakParams params = params_;
    ++params.axis, ++params.batch_dims;
    return from_peaks(named(in), params, call_);
  }

 private:
  bool is_plain_softmax() const { return params_.output == PeakOutput::softmax && !has(kScales); }

  // Each entry's group, at the rank of the data. It is out of bounds where the entry takes no part.
  array entry_groups(const Operands& in) const {
    const array& data = *in[kData];
    auto aligned = [&](const array& side) {
      return along_entries(side, data, params_.axis, params_.batch_dims, call_);
    };
    if (in[kIds]) return aligned(*in[kIds]);
    array ids = aligned(segment_ids(*in[kOffsets], data, {.axis = params_.axis}, call_));
    return in[kMask] ? select(aligned(*in[kMask]), ids, array(-1), call_) : ids;
  }

  IndexMap map_of(const Operands& in) const {
    return IndexMap::along(int(in[kData]->ndim()), params_.axis);
  }
  Bounds bounds() const { return has(kIds) ? params_.bounds : kDrop; }

  array at_entries(const array& per_group, const Operands& in) const {
    return gather(per_group, {entry_groups(in)}, {map_of(in), bounds()}, call_);
  }

  array fold_by_group(const array& values, const Operands& in, Fold fold,
                      const Maybe& initial) const {
    if (!in[kIds]) {
      return segment_reduce(
          {.data = values, .offsets = *in[kOffsets], .mask = in[kMask], .initial = initial},
          {.fold = fold, .axis = params_.axis, .batch_dims = params_.batch_dims}, call_);
    }
    // The scatter gives it the other dimensions of the values.
    int rank = int(values.ndim());
    mx::Shape shape(rank, 1);
    shape[params_.axis] = int(params_.groups);
    array start = initial.value_or(array(0, values.dtype()));
    array base = select(mx::broadcast_to(array(true), shape, call_), start, start, call_);
    return scatter(base, {entry_groups(in)}, values,
                   {.map = map_of(in),
                    .bounds = bounds(),
                    .fold = fold,
                    .include_self = initial || fold == Fold::sum,
                    .growing = dims_below(rank)},
                   call_);
  }

  array sum_by_group(const array& values, const Operands& in) const {
    return fold_by_group(values, in, Fold::sum, std::nullopt);
  }

  // A softmax's derivative, a scaled softmax, or a minimum or maximum. The ties of those share a
  // derivative equally, whether or not the positions are asked for.
  array unfused(const Operands& in) const {
    if (in[kScales]) return scaled_shares(in, *in[kScales]);
    if (has_positions(params_.output)) {
      Fold fold = params_.output == PeakOutput::min ? Fold::min : Fold::max;
      return fold_by_group(*in[kData], in, fold, in[kInitial]);
    }
    array y = widen(*in[kData], call_), v = widen(*in[kTangent], call_);
    array expected = at_entries(sum_by_group(mx::multiply(y, v, call_), in), in);
    return mx::astype(mx::multiply(y, mx::subtract(v, expected, call_), call_), in[kData]->dtype(),
                      call_);
  }

  // What has no share gets nothing, even of an infinite derivative.
  array times(const array& derivative, const array& share) const {
    array product = mx::multiply(widen(derivative, call_), share, call_);
    return select(share, product, array(0, product.dtype()), call_);
  }

  // The softmax's Jacobian is symmetric, so this serves both directions.
  array jacobian_times(const Operands& in, const array& result, const array& vector) const {
    PeakOperands operands = named(in);
    operands.data = result;
    operands.tangent = mx::astype(vector, result.dtype(), call_);
    PeakParams derivative = params_;
    derivative.output = PeakOutput::softmax_derivative;
    return from_peaks(operands, derivative, call_)[0];
  }

  PeakOperands entries_of(const Operands& in) const {
    return {widen(*in[kData], call_), in[kIds], in[kOffsets], in[kMask]};
  }

  // The slope of a log-sum-exp by each entry, leaving the initial value aside. exp(entry - result)
  // would lose as many digits as the result has before the point. Only ids can have `scales`.
  array shares_within_groups(const Operands& in, const Maybe& scales = {}) const {
    PeakOperands entries = entries_of(in);
    if (scales) entries.scales = mx::astype(*scales, entries.data.dtype(), call_);
    PeakParams softmax = params_;
    softmax.output = PeakOutput::softmax;
    return from_peaks(entries, softmax, call_)[0];
  }

  array scaled_shares(const Operands& in, const array& scales) const {
    return times(at_entries(scales, in), shares_within_groups(in));
  }

  // The slopes of a log-sum-exp by its entries together, and by its initial value.
  struct Shares {
    array of_entries, of_initial;
  };

  Shares shares_of(const Operands& in) const {
    array total = from_peaks(entries_of(in), params_, call_)[0];
    array initial = widen(*in[kInitial], call_);
    array are_equal_infinities =
        mx::logical_and(mx::equal(total, initial, call_), mx::isinf(total, call_), call_);
    array lead = select(are_equal_infinities, array(0, total.dtype()),
                        mx::subtract(total, initial, call_), call_);
    return {mx::sigmoid(lead, call_), mx::sigmoid(mx::negative(lead, call_), call_)};
  }
};

}  // namespace

Arrays from_peaks(const PeakOperands& in, const PeakParams& params, const Call& call) {
  std::vector<mx::Dtype> dtypes = {in.data.dtype()};
  if (has_positions(params.output)) dtypes.insert(dtypes.begin(), mx::int32);
  return make<Peak>(params,
                    {in.data, in.ids, in.offsets, in.mask, in.initial, in.tangent, in.scales},
                    dtypes, call);
}

}  // namespace mi
