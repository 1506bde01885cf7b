#include "primitives/indexing.h"

namespace mi {

namespace {

enum Operand { kArray, kUpdates, kIndices };

// The iteration dimension of each axis of the array, or -1 for an indexed axis.
std::vector<int> dims_of_axes(const IndexMap& map, int rank) {
  std::vector<int> dims;
  dims.reserve(rank);
  DimSet left = map.array_dims;
  for (int axis = 0; axis < rank; ++axis) {
    bool indexed = map.indexed_axes >> axis & 1;
    dims.push_back(indexed ? -1 : std::countr_zero(left));
    if (!indexed) left &= left - 1;
  }
  return dims;
}

// The array's `shape`, broadcast to that of the `updates` where it may grow.
Dims grown(Dims shape, const Dims& updates, const ScatterParams& params) {
  std::vector<int> dims = dims_of_axes(params.map, int(shape.size()));
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (dims[axis] >= 0 && (params.growing >> dims[axis] & 1)) shape[axis] = updates[dims[axis]];
  }
  return shape;
}

ScatterParams batched(ScatterParams params) {
  params.map = params.map.batched();
  params.growing = params.growing << 1 | 1;
  return params;
}

// What the output starts from, or nothing if it has taken over the array's buffer.
Tensor base_for(const Tensor& a, const Tensor& out) {
  return out.data && out.data == a.data ? Tensor{} : a.broadcast_to(out.shape);
}

// The array with zeros at the indices, and what each index took out of it. Among duplicates the
// last gets the element, and the others 0. That is both gradients of an assignment.
Arrays withdraw(const array& a, const Arrays& indices, const ScatterParams& params,
                const Call& call);

class Withdraw : public IndexingNode<ScatterParams> {
 public:
  Withdraw(const Call& call, const ScatterParams& params) : IndexingNode(call, params, 1) {}
  const char* name() const override { return "mlx_indexing.Withdraw"; }

 protected:
  std::vector<Dims> shapes(const Tensors& in) const override {
    Dims entries = iteration_shape(in);
    return {grown(in[kArray].shape, entries, params_), entries};
  }

  void allocate(const Arrays& inputs, Arrays& outputs) const override {
    if (!take_over(inputs[kArray], outputs[0])) allocate_new(outputs[0]);
    allocate_new(outputs[1]);
  }

  Job job(const Tensors& in, const Tensors& out) const override {
    return WithdrawJob{.at = layout(out[0], in).indexing(out[1], params_.bounds),
                       .base = base_for(in[kArray], out[0]),
                       .out = out[0]};
  }

  Operands vjp_rule(const Operands& in, const Arrays& cotangents, const Arrays&) const override {
    return {scatter(cotangents[0], indices_of(in), cotangents[1], params_, call_)};
  }

  Operands jvp_rule(const Operands& in, const Operands& tangents) const override {
    Arrays results = withdraw(*tangents[kArray], indices_of(in), params_, call_);
    return {results[0], results[1]};
  }

  Arrays vmap_rule(const Operands& in) const override {
    return withdraw(*in[kArray], indices_of(in), batched(params_), call_);
  }
};

Arrays withdraw(const array& a, const Arrays& indices, const ScatterParams& params,
                const Call& call) {
  Operands operands = {a};
  operands.insert(operands.end(), indices.begin(), indices.end());
  return make<Withdraw>(params, operands, {a.dtype(), a.dtype()}, call);
}

class Scatter : public IndexingNode<ScatterParams> {
 public:
  Scatter(const Call& call, const ScatterParams& params) : IndexingNode(call, params, kIndices) {}
  const char* name() const override { return "mlx_indexing.Scatter"; }

 protected:
  Dims update_shape(const Tensors& in) const {
    Dims gathered = iteration_shape(in), shape = gathered;
    merge_shape(shape, in[kUpdates].shape, in);
    bool fits = shape.size() == gathered.size();
    for (size_t d = 0; fits && d < shape.size(); ++d) {
      fits = shape[d] == gathered[d] || (params_.growing >> d & 1);
    }
    if (fits) return shape;
    throw error<std::invalid_argument>(call_.op, "values of shape ", text_of(in[kUpdates].shape),
                                       " do not broadcast to ", text_of(gathered));
  }

  std::vector<Dims> shapes(const Tensors& in) const override {
    return {grown(in[kArray].shape, update_shape(in), params_)};
  }

  void allocate(const Arrays& inputs, Arrays& outputs) const override {
    if (!take_over(inputs[kArray], outputs[0])) allocate_new(outputs[0]);
  }

  Job job(const Tensors& in, const Tensors& out) const override {
    // A sum of booleans is their maximum.
    Fold fold = params_.fold == Fold::sum && out[0].type == Type::bool_ ? Fold::max : params_.fold;
    return ScatterJob{
        .at = layout(out[0], in)
                  .indexing(in[kUpdates].broadcast_to(update_shape(in)), params_.bounds),
        .base = base_for(in[kArray], out[0]),
        .out = out[0],
        .fold = fold,
        .include_self = params_.include_self || params_.from_identity,
        .unique = params_.unique};
  }

  Operands vjp_rule(const Operands& in, const Arrays& cotangents,
                    const Arrays& outputs) const override {
    const array& cotangent = cotangents[0];
    if (params_.fold == Fold::assign) return vjp_of_assignment(in, cotangent);
    array of_array = params_.include_self ? cotangent : without_touched(cotangent, in);
    if (params_.fold == Fold::sum) return {of_array, at_updates(cotangent, in)};
    if (params_.fold == Fold::prod) {
      auto [array_slope, update_slope] = product_slopes(in, outputs[0]);
      return {times(of_array, mx::conjugate(array_slope, call_)),
              times(at_updates(cotangent, in), mx::conjugate(update_slope, call_))};
    }
    Ties ties = ties_for(in, outputs[0]);
    return {only_at(ties.of_array, times(of_array, ties.share)),
            only_at(ties.of_updates, at_updates(times(cotangent, ties.share), in))};
  }

  Operands jvp_rule(const Operands& in, const Operands& tangents) const override {
    const array &of_array = *tangents[kArray], &of_updates = *tangents[kUpdates];
    if (params_.fold == Fold::assign || params_.fold == Fold::sum)
      return {into(of_array, of_updates, params_.fold, in)};
    array result = into(*in[kArray], *in[kUpdates], params_.fold, in);
    if (params_.fold == Fold::prod) {
      auto [array_slope, update_slope] = product_slopes(in, result);
      return {into(times(of_array, array_slope), times(of_updates, update_slope), Fold::sum, in)};
    }
    Ties ties = ties_for(in, result);
    Maybe update_share = ties.share ? Maybe(at_updates(*ties.share, in)) : std::nullopt;
    return {into(only_at(ties.of_array, times(of_array, ties.share)),
                 only_at(ties.of_updates, times(of_updates, update_share)), Fold::sum, in)};
  }

  Arrays vmap_rule(const Operands& in) const override {
    return {scatter(*in[kArray], indices_of(in), *in[kUpdates], batched(params_), call_)};
  }

 private:
  // Another scatter at the same indices, with this one's `include_self`. An assignment ignores
  // that.
  array into(const array& base, const array& updates, Fold fold, const Operands& in) const {
    ScatterParams params = params_;
    params.fold = fold;
    params.from_identity = false;
    if (fold == Fold::assign) params.include_self = true;
    return scatter(base, indices_of(in), updates, params, call_);
  }

  // For each update, the entry of `slots` where it lands, or 0 if it is dropped.
  array at_updates(const array& slots, const Operands& in) const {
    return spread_like(gather(slots, indices_of(in), {params_.map, params_.bounds}, call_),
                       *in[kUpdates], call_);
  }

  array without_touched(const array& slots, const Operands& in) const {
    return into(slots, array(0, slots.dtype()), Fold::assign, in);
  }

  array times(const array& value, const Maybe& slope) const {
    return slope ? mx::multiply(widen(value, call_), *slope, call_) : widen(value, call_);
  }

  // The others get nothing, even of an infinite derivative.
  array only_at(const array& flags, const array& derivative) const {
    return select(flags, derivative, array(0, derivative.dtype()), call_);
  }

  Operands vjp_of_assignment(const Operands& in, const array& cotangent) const {
    array of_updates = at_updates(cotangent, in);
    if (params_.unique) return {without_touched(cotangent, in), of_updates};
    // Indices of slices need only a small table to find their survivors. Withdraw has one entry for
    // each index, so it does not serve where the updates broadcast the indices.
    bool addresses_elements = params_.map.index_dims == dims_below(params_.map.rank);
    if (addresses_elements && !is_tracing_shapeless()) {
      Arrays both = withdraw(cotangent, indices_of(in), params_, call_);
      if (both[1].shape() == of_updates.shape()) return {both[0], both[1]};
    }
    return {without_touched(cotangent, in),
            only_at(survivors(cotangent, of_updates, in), of_updates)};
  }

  // Flags the updates that no later one overwrites, by scattering their numbers. Dimensions that
  // only the array spans are left at size 1.
  array survivors(const array& slots, const array& updates, const Operands& in) const {
    const IndexMap& map = params_.map;
    DimSet varying_axes = 0;
    std::vector<int> dims = dims_of_axes(map, int(slots.ndim()));
    for (size_t axis = 0; axis < dims.size(); ++axis) {
      if (dims[axis] < 0 || (map.index_dims >> dims[axis] & 1)) varying_axes |= DimSet(1) << axis;
    }
    array numbers = iota(updates, dims_below(map.rank) & ~map.array_dims, 1, call_);
    array table =
        spread_like(array(0, numbers.dtype()), iota(slots, varying_axes, 0, call_), call_);
    array last = gather(into(table, numbers, Fold::assign, in), indices_of(in),
                        {map, params_.bounds}, call_);
    return mx::equal(last, numbers, call_);
  }

  // Flags the old values and the updates that equal their slot's minimum or maximum. Each has its
  // slot's share of the derivative or, without a share, all of it.
  struct Ties {
    array of_array, of_updates;
    Maybe share;
  };

  Ties ties_for(const Operands& in, const array& result) const {
    array best = mx::stop_gradient(widen(result, call_), call_), one(1, best.dtype());
    Ties ties{mx::equal(widen(*in[kArray], call_), best, call_),
              mx::equal(widen(*in[kUpdates], call_), at_updates(best, in), call_)};
    if (!params_.shares_ties) return ties;
    array count = into(only_at(ties.of_array, one), only_at(ties.of_updates, one), Fold::sum, in);
    ties.share = mx::divide(one, select(count, count, one, call_), call_);
    return ties;
  }

  // The derivative of each slot by its old value, and by each update that lands in it.
  //
  // An update's slope is the product of the other factors in its slot. With the updates sorted by
  // slot, that is the product of those before it times the product of those after it. Dividing the
  // whole product instead would fail at zeros and infinities, and where it is out of range.
  std::pair<array, array> product_slopes(const Operands& in, const array& result) const {
    array a = spread_like(widen(*in[kArray], call_), result, call_);
    array zero(0, a.dtype()), one(1, a.dtype());
    // Slots count from 1, so that dropped updates have 0. They may be NaN, which must go no
    // further.
    array slots = at_updates(iota(result, dims_below(int(result.ndim())), 1, call_), in);
    array factors = select(slots, widen(*in[kUpdates], call_), one, call_);
    array old_values = at_updates(params_.include_self ? a : spread_like(one, a, call_), in);

    Arrays sorted = sort(mx::flatten(slots, call_), SortParams{}, call_);
    const array &order = sorted[0], &is_first = sorted[1];
    array is_last = shifted(is_first, 0, 1, Mode::wrap, call_);
    IndexMap flat = IndexMap::flat_for(int(slots.ndim()), 1);
    auto by_slot = [&](const array& values) {
      return gather(values, {order}, {flat, kDrop}, call_);
    };
    array in_order = by_slot(factors);
    array others = paired_scan({.x = in_order, .resets = is_first},
                               {.x = select(is_last, by_slot(old_values), zero, call_),
                                .coefficients = shifted(in_order, 0, 1, Mode::clip, call_),
                                .resets = is_last},
                               {.inner = {.fold = Fold::prod, .axis = 0, .inclusive = false},
                                .outer = {.fold = Fold::affine, .axis = 0, .reverse = true}},
                               call_);

    ScatterParams unsort{.map = flat, .bounds = kDrop, .fold = Fold::assign, .unique = true};
    array ones = spread_like(one, a, call_);
    return {params_.include_self ? into(ones, factors, Fold::prod, in) : ones,
            scatter(zeros_like(factors, call_), {order}, others, unsort, call_)};
  }
};

}  // namespace

array scatter(const array& a, const Arrays& indices, const array& updates,
              const ScatterParams& params, const Call& call) {
  Operands operands;
  operands.reserve(kIndices + indices.size());
  // The kernels of a sum widen half precision as they read it.
  bool is_half = updates.dtype() == mx::float16 || updates.dtype() == mx::bfloat16;
  bool stays = is_half && a.dtype() == mx::float32 && params.fold == Fold::sum;
  operands.insert(operands.end(), {a, stays ? updates : mx::astype(updates, a.dtype(), call)});
  operands.insert(operands.end(), indices.begin(), indices.end());
  return make<Scatter>(params, operands, {a.dtype()}, call)[0];
}

}  // namespace mi
