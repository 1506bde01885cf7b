#include "primitives/indexing.h"

namespace mi {

namespace {

enum Operand { kArray, kUpdates, kIndices };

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

  // The iteration dimension of each axis of the array, or -1 for an indexed axis.
  std::vector<int> dims_of_axes(int rank) const {
    std::vector<int> dims;
    dims.reserve(rank);
    DimSet left = params_.map.array_dims;
    for (int axis = 0; axis < rank; ++axis) {
      bool indexed = params_.map.indexed_axes >> axis & 1;
      dims.push_back(indexed ? -1 : std::countr_zero(left));
      if (!indexed) left &= left - 1;
    }
    return dims;
  }

  std::vector<Dims> shapes(const Tensors& in) const override {
    Dims updates = update_shape(in), shape = in[kArray].shape;
    std::vector<int> dims = dims_of_axes(in[kArray].rank());
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (dims[axis] >= 0 && (params_.growing >> dims[axis] & 1)) shape[axis] = updates[dims[axis]];
    }
    return {shape};
  }

  void allocate(const Arrays& inputs, Arrays& outputs) const override {
    if (!take_over(inputs[kArray], outputs[0])) allocate_new(outputs[0]);
  }

  Job job(const Tensors& in, const Tensors& out) const override {
    bool in_place = out[0].data && out[0].data == in[kArray].data;
    // A sum of booleans is their maximum.
    Fold fold = params_.fold == Fold::sum && out[0].type == Type::bool_ ? Fold::max : params_.fold;
    return ScatterJob{
        .at = layout(out[0], in)
                  .indexing(in[kUpdates].broadcast_to(update_shape(in)), params_.bounds),
        .base = in_place ? Tensor{} : in[kArray].broadcast_to(out[0].shape),
        .out = out[0],
        .fold = fold,
        .include_self = params_.include_self || params_.from_identity,
        .unique = params_.unique};
  }

  Operands vjp_rule(const Operands& in, const Arrays& cotangents,
                    const Arrays& outputs) const override {
    const array& cotangent = cotangents[0];
    array of_updates = at_updates(cotangent, in);
    if (params_.fold == Fold::assign) {
      return {without_touched(cotangent, in),
              params_.unique ? of_updates
                             : select(survivors(cotangent, of_updates, in), of_updates,
                                      array(0, cotangent.dtype()), call_)};
    }
    array of_array = params_.include_self ? cotangent : without_touched(cotangent, in);
    if (params_.fold == Fold::sum) return {of_array, of_updates};
    auto [array_slope, update_slope] = slopes(in, outputs[0]);
    return {times(of_array, mx::conjugate(array_slope, call_)),
            times(of_updates, mx::conjugate(update_slope, call_))};
  }

  Operands jvp_rule(const Operands& in, const Operands& tangents) const override {
    if (params_.fold == Fold::assign || params_.fold == Fold::sum) {
      return {into(*tangents[kArray], *tangents[kUpdates], params_.fold, in)};
    }
    auto [array_slope, update_slope] =
        slopes(in, into(*in[kArray], *in[kUpdates], params_.fold, in));
    return {into(times(*tangents[kArray], array_slope), times(*tangents[kUpdates], update_slope),
                 Fold::sum, in)};
  }

  Arrays vmap_rule(const Operands& in) const override {
    ScatterParams params = params_;
    params.map = params.map.batched();
    params.growing = params.growing << 1 | 1;
    return {scatter(*in[kArray], indices_of(in), *in[kUpdates], params, call_)};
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

  array times(const array& value, const array& slope) const {
    array product = mx::multiply(widen(value, call_), slope, call_);
    if (params_.fold == Fold::prod) return product;
    // What lost a minimum or maximum gets nothing, even of an infinite cotangent.
    return select(slope, product, array(0, product.dtype()), call_);
  }

  // Flags the updates that no later one overwrites, by scattering their numbers. Dimensions that
  // only the array spans are left at size 1.
  array survivors(const array& slots, const array& updates, const Operands& in) const {
    const IndexMap& map = params_.map;
    DimSet varying_axes = 0;
    std::vector<int> dims = dims_of_axes(int(slots.ndim()));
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

  // The derivative of each slot by its old value, and by each update that lands in it.
  std::pair<array, array> slopes(const Operands& in, const array& result) const {
    return params_.fold == Fold::prod ? product_slopes(in, result) : shares_of_ties(in, result);
  }

  std::pair<array, array> shares_of_ties(const Operands& in, const array& result) const {
    array best = mx::stop_gradient(widen(result, call_), call_), one(1, best.dtype());
    auto ties_with = [&](const array& value, const array& winner) {
      return mx::astype(mx::equal(widen(value, call_), winner, call_), best.dtype(), call_);
    };
    array a_ties = ties_with(*in[kArray], best);
    array update_ties = ties_with(*in[kUpdates], at_updates(best, in));
    if (!params_.shares_ties) return {a_ties, update_ties};
    array ties = into(a_ties, update_ties, Fold::sum, in);
    array share = mx::divide(one, select(ties, ties, one, call_), call_);
    return {mx::multiply(a_ties, share, call_),
            mx::multiply(update_ties, at_updates(share, in), call_)};
  }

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
