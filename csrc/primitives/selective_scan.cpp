// SelectiveScan and its gradient are fused. Every other derivative comes from the unfused
// recurrence, which holds all states.
#include "primitives/composition.h"

namespace mi {

namespace {

using namespace operand::selective_scan;

// An operand's own dimensions are some of these, in this order.
enum Extent { kSteps, kChannels, kGroups, kStates, kExtents };
using Extents = std::vector<Extent>;

const Extents& extents_of(int operand) {
  static const Extents kSignal = {kSteps, kChannels}, kState = {kChannels, kStates},
                       kProjection = {kSteps, kGroups, kStates};
  static const Extents kByOperand[kOperandCount] = {kSignal,     kSignal,     kState, kProjection,
                                                    kProjection, {kChannels}, kState, {kSteps},
                                                    kSignal,     kState};
  return kByOperand[operand];
}

struct Sizes {
  Dims sequences;
  int64_t of[kExtents] = {1, 1, 1, 1};

  // The shape of an operand that is broadcast along nothing.
  Dims like(int operand) const {
    Dims shape = sequences;
    for (Extent extent : extents_of(operand)) shape.push_back(of[extent]);
    return shape;
  }

  // As SelectiveScanInputs wants it.
  Tensor view(const Tensor& tensor, int operand) const {
    if (!tensor) return tensor;
    Tensor full = tensor.broadcast_to(like(operand)), result = full;
    size_t first = sequences.size(), next = first;
    result.shape.resize(first), result.shape.resize(first + 3, 1);
    result.strides.resize(first), result.strides.resize(first + 3, 0);
    for (Extent extent : extents_of(operand)) {
      size_t place = first + (extent == kSteps ? 0 : extent == kStates ? 2 : 1);
      result.shape[place] = full.shape[next];
      result.strides[place] = full.strides[next++];
    }
    return result;
  }
};

mx::Dtype state_dtype(const array& x) {
  return x.dtype() == mx::float64 ? mx::float64 : mx::float32;
}

// B or C with an entry for each channel, or one for all.
array for_each_channel(const array& grouped, const array& x, const Call& call) {
  int groups = grouped.shape(-2);
  if (groups == 1) return grouped;
  return mx::repeat(fix_shape(grouped, {}, call), x.shape(-1) / groups, -2, call);
}

Arrays unfused(const Operands& in, const Call& call) {
  auto wide = [&](int i, const std::vector<int>& new_axes) {
    return mx::expand_dims(widen(*in[i], call), new_axes, call);
  };
  auto projection = [&](int i) { return for_each_channel(widen(*in[i], call), *in[kX], call); };
  // These are all [sequences..., steps, channels, states].
  array x = wide(kX, {-1}), delta = wide(kDelta, {-1}), C = projection(kC);
  array decays = mx::exp(mx::multiply(delta, wide(kA, {-3}), call), call);
  array terms = mx::multiply(mx::multiply(delta, x, call), projection(kB), call);
  Maybe initial, resets, D;
  if (in[kInitial]) initial = wide(kInitial, {-3});
  if (in[kResets]) resets = wide(kResets, {-2, -1});
  if (in[kD]) D = wide(kD, {-3, -1});

  // The states have the shape to which everything broadcasts.
  array zero(0, terms.dtype());
  Arrays all = {terms};
  for (const Maybe& other : {Maybe(decays), Maybe(C), initial, resets, D}) {
    if (other) all.push_back(mx::stop_gradient(*other, call));
  }
  array everywhere =
      mx::broadcast_arrays(Arrays{array(true), mx::broadcast_arrays(all, call)[0]}, call)[0];
  terms = select(everywhere, terms, zero, call);
  int rank = int(terms.ndim()), time = rank - 3;
  auto padded = [&](const Maybe& a) { return a ? Maybe(pad_rank(*a, rank, 0, call)) : a; };
  array states = scan({terms, padded(decays), padded(initial), padded(resets)},
                      {.fold = Fold::affine, .axis = time}, call);

  array y = sum_over(mx::multiply(states, C, call), {rank - 1}, call);
  if (D) y = mx::add(y, mx::multiply(*D, x, call), call);
  array last = gather(states, {array({-1}, mx::Shape(rank, 1))},
                      {IndexMap::along(rank, time), kDropUnlessFromEnd}, call);
  if (initial && states.shape(time) == 0) last = mx::add(last, fix_shape(*initial, {}, call), call);
  return {mx::astype(mx::squeeze(y, -1, call), in[kX]->dtype(), call),
          mx::squeeze(last, time, call)};
}

Arrays gradients(const Operands& in, const Call& call);

// What the two primitives share. Neither has parameters.
class SelectiveNode : public NodeWith<std::monostate> {
 public:
  using NodeWith::NodeWith;

 protected:
  Sizes sizes_of(const Tensors& in) const {
    Sizes sizes;
    for (size_t i = 0; i < in.size(); ++i) {
      if (!in[i]) continue;
      auto own = in[i].shape.end() - extents_of(i).size();
      merge_shape(sizes.sequences, {in[i].shape.begin(), own}, in);
      for (Extent extent : extents_of(i)) merge_size(sizes.of[extent], *own++, in);
    }
    if (sizes.of[kGroups] == 0 || sizes.of[kChannels] % sizes.of[kGroups] != 0) {
      throw error<std::invalid_argument>(call_.op, sizes.of[kGroups], " groups do not divide ",
                                         sizes.of[kChannels], " channels");
    }
    return sizes;
  }

  SelectiveScanInputs inputs_of(const Tensors& in) const {
    Sizes sizes = sizes_of(in);
    auto view = [&](size_t i) { return i < in.size() ? sizes.view(in[i], i) : Tensor(); };
    return {view(kX), view(kDelta),   view(kA),      view(kB),  view(kC),
            view(kD), view(kInitial), view(kResets), view(kDY), view(kDLast)};
  }

  int aligned_rank(int i, const Dims& ranks) const override {
    int leading = 0;
    for (size_t k = 0; k < ranks.size(); ++k)
      leading = std::max(leading, int(ranks[k]) - int(extents_of(k).size()));
    return leading + int(extents_of(i).size());
  }

  virtual Arrays unfused_outputs(const Operands& in) const = 0;

  Operands jvp_rule(const Operands& in, const Operands& tangents) const override {
    Arrays moved =
        jvp_through([this](const Operands& x) { return unfused_outputs(x); }, in, tangents);
    return {moved.begin(), moved.end()};
  }
};

class SelectiveScan : public SelectiveNode {
 public:
  using SelectiveNode::SelectiveNode;
  const char* name() const override { return "mlx_indexing.SelectiveScan"; }

 protected:
  std::vector<Dims> shapes(const Tensors& in) const override {
    Sizes sizes = sizes_of(in);
    return {sizes.like(kX), sizes.like(kInitial)};
  }

  Job job(const Tensors& in, const Tensors& out) const override {
    return SelectiveScanJob{inputs_of(in), out[0], out[1]};
  }

  Operands vjp_rule(const Operands& in, const Arrays& cotangents, const Arrays&) const override {
    Operands operands = in;
    operands.insert(operands.end(), cotangents.begin(), cotangents.end());
    Arrays result = gradients(operands, call_);
    return {result.begin(), result.end()};
  }

  Arrays vmap_rule(const Operands& in) const override { return selective_scan(in, call_); }

  Arrays unfused_outputs(const Operands& in) const override { return unfused(in, call_); }
};

// Its outputs are the gradients of the operands before kResets, as if all were given and none were
// broadcast.
class SelectiveScanGradient : public SelectiveNode {
 public:
  using SelectiveNode::SelectiveNode;
  const char* name() const override { return "mlx_indexing.SelectiveScanGradient"; }

 protected:
  std::vector<Dims> shapes(const Tensors& in) const override {
    Sizes sizes = sizes_of(in);
    std::vector<Dims> result;
    for (int i = 0; i < kResets; ++i) result.push_back(sizes.like(i));
    return result;
  }

  Job job(const Tensors& in, const Tensors& out) const override {
    return SelectiveScanGradientJob{inputs_of(in), out[kX], out[kDelta], out[kA],
                                    out[kB],       out[kC], out[kD],     out[kInitial]};
  }

  Operands vjp_rule(const Operands& in, const Arrays& cotangents, const Arrays&) const override {
    return vjp_through([this](const Operands& x) { return unfused_outputs(x); }, in, cotangents);
  }

  Arrays vmap_rule(const Operands& in) const override { return gradients(in, call_); }

  Arrays unfused_outputs(const Operands& in) const override {
    Arrays fused = gradients(without_gradients(in, call_), call_);
    Operands whole(in.begin(), in.begin() + kDY);
    for (int i = 0; i < kResets; ++i) {
      // Only the shape and dtype of `fused` are used.
      array zero(0, fused[i].dtype());
      whole[i] = select(spread_like(array(true), fused[i], call_),
                        in[i] ? mx::astype(*in[i], zero.dtype(), call_) : zero, zero, call_);
    }
    Operands result =
        vjp_through([this](const Operands& x) { return unfused(x, call_); }, whole,
                    Arrays{mx::astype(*in[kDY], whole[kX]->dtype(), call_), *in[kDLast]});
    for (int i = 0; i < kResets; ++i) fused[i] = *result[i];
    return fused;
  }
};

Arrays gradients(const Operands& in, const Call& call) {
  std::vector<mx::Dtype> dtypes(kResets, state_dtype(*in[kX]));
  // The large gradients are rounded at once, unless they are still to be summed.
  for (int i : {kX, kDelta}) {
    if (in[i]->shape() == in[kDY]->shape()) dtypes[i] = in[i]->dtype();
  }
  return make<SelectiveScanGradient>(std::monostate(), in, dtypes, call);
}

}  // namespace

Arrays selective_scan(const Operands& operands, const Call& call) {
  const array& x = *operands[kX];
  if (x.dtype() == mx::complex64) return unfused(operands, call);
  return make<SelectiveScan>(std::monostate(), operands, {x.dtype(), state_dtype(x)}, call);
}

}  // namespace mi
