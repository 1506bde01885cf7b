// One rule differentiates every scan. For y[t] = f(y[t-1], x[t]), tangents follow the affine scan
// with coefficients df/dy, and cotangents follow it backwards.
#include "primitives/scans.h"

namespace mi {

using namespace scan_operands;

ScanJob scan_job(const Tensor* in, const Tensor& out, const ScanParams& params) {
  auto view = [&](const Tensor& tensor) {
    return tensor.broadcast_to(out.shape).with_last(params.axis);
  };
  return {.x = view(in[kX]),
          .coefficients = view(in[kCoefficients]),
          .initial = view(in[kInitial]),
          .resets = view(in[kResets]),
          .out = view(out),
          .fold = params.fold,
          .reverse = params.reverse,
          .inclusive = params.inclusive};
}

namespace {

class Scan : public NodeWith<ScanParams> {
 public:
  using NodeWith::NodeWith;
  const char* name() const override { return "mlx_indexing.Scan"; }

 protected:
  std::vector<Dims> shapes(const Tensors& in) const override { return {common_shape(in)}; }

  void allocate(const Arrays& inputs, Arrays& outputs) const override {
    // Metal assumes that buffers do not overlap, so only a store that needs its own load is sure to
    // come after it.
    bool may_overwrite = params_.inclusive || runs_on_cpu();
    if (!may_overwrite || !take_over(inputs[kX], outputs[0])) allocate_like(inputs[kX], outputs[0]);
  }

  Job job(const Tensors& in, const Tensors& out) const override {
    return scan_job(in.data(), out[0], params_);
  }

  Operands vjp_rule(const Operands& in, const Arrays& cotangents,
                    const Arrays& outputs) const override {
    bool rounds_once = params_.fold == Fold::sum && !in[kInitial];
    array cotangent = rounds_once ? cotangents[0] : widen(cotangents[0], call_);
    // An exclusive scan is the inclusive one a step later, with `initial` in its first place.
    array direct(0, cotangent.dtype());
    Operands wide = widened(in);
    if (!params_.inclusive) {
      if (params_.fold == Fold::prod) wide[kX] = without_unused_factors(wide);
      cotangent = unless(in[kResets], cotangent);
      direct = first(cotangent);
      cotangent = next(cotangent, Mode::fill);
    }
    Gradients gradients =
        inclusive_gradients(wide, cotangent, params_.inclusive ? Maybe(outputs[0]) : Maybe());
    if (!in[kInitial]) return {gradients.x, gradients.coefficients};
    array through_first = first(unless(in[kResets], *gradients.previous));
    return {gradients.x, gradients.coefficients, mx::add(direct, through_first, call_)};
  }

  Operands jvp_rule(const Operands& primals, const Operands& given) const override {
    Operands in = widened(primals), tangents = widened(given);
    auto follow = [&](const array& terms, const Maybe& coefficients) {
      return scan({terms, coefficients, tangents[kInitial], in[kResets]},
                  like_this(linear(coefficients)), call_);
    };
    if (params_.fold == Fold::sum) return {follow(*tangents[kX], {})};
    if (params_.fold == Fold::prod || params_.fold == Fold::affine) {
      int factor = params_.fold == Fold::prod ? kX : kCoefficients;
      array terms = unless(params_.fold == Fold::affine ? in[kResets] : Maybe(), *tangents[factor]);
      array of_factors = paired_scan(scan_operands_at(in.data()),
                                     {terms, in[factor], tangents[kInitial], in[kResets]},
                                     {.inner = exclusive(params_.fold),
                                      .outer = like_this(Fold::affine),
                                      .scales_terms = true},
                                     call_);
      if (params_.fold == Fold::prod) return {of_factors};
      tangents[kInitial].reset();
      return {mx::add(of_factors, follow(*tangents[kX], in[factor]), call_)};
    }
    array tangent = params_.fold == Fold::logaddexp ? logaddexp_tangent(in, tangents)
                                                    : extreme_tangent(in, tangents);
    if (params_.inclusive) return {tangent};
    array start = tangents[kInitial].value_or(array(0, tangent.dtype()));
    array has_previous = previous(spread_like(array(true), tangent, call_));
    return {unless(in[kResets], select(has_previous, previous(tangent), start, call_))};
  }

  Arrays vmap_rule(const Operands& in) const override {
    ScanParams params = params_;
    ++params.axis;
    return {scan(scan_operands_at(in.data()), params, call_)};
  }

 private:
  // `previous` is the gradient of the state before each step. Only its first entry is used.
  struct Gradients {
    Maybe x, coefficients, previous;
  };

  // `results` are those of the inclusive scan, if they are at hand.
  Gradients inclusive_gradients(const Operands& in, const array& cotangent,
                                const Maybe& results) const {
    if (params_.fold == Fold::prod || params_.fold == Fold::affine)
      return product_gradients(in, cotangent);
    if (params_.fold == Fold::logaddexp) return logaddexp_gradients(in, cotangent);
    if (params_.fold == Fold::sum) {
      array sums = adjoint(cotangent, {}, in[kResets]);
      return {sums, {}, sums};
    }
    // Choosing, unlike multiplying by 0, keeps an infinite cotangent from the entries that lost.
    array wins = takes_over(in, results);
    array sums = adjoint(cotangent, {}, wins);
    return {select(wins, sums, array(0, sums.dtype()), call_), {}, unless(wins, sums)};
  }

  // The last factor before a reset or the end reaches no exclusive result. If it were infinite, it
  // would turn that place's zero cotangent into NaN.
  array without_unused_factors(const Operands& in) const {
    array continues = unless(in[kResets], spread_like(array(true), *in[kX], call_));
    return select(next(continues, Mode::fill), *in[kX], array(1, in[kX]->dtype()), call_);
  }

  // A state and its adjoint may each be out of range where their product is not.
  Gradients product_gradients(Operands in, const array& cotangent) const {
    for (int i : {kX, kCoefficients, kInitial}) {
      if (in[i]) in[i] = mx::conjugate(*in[i], call_);
    }
    const array& factors = *in[params_.fold == Fold::prod ? kX : kCoefficients];
    ScanOperands adjoints = adjoint_operands(cotangent, factors, in[kResets]);
    auto times_adjoint = [&](const ScanOperands& inner, const ScanParams& params) {
      return paired_scan(inner, adjoints, {.inner = params, .outer = backward(Fold::affine)},
                         call_);
    };
    array of_factors = times_adjoint(scan_operands_at(in.data()), exclusive(params_.fold));
    Maybe previous;
    if (in[kInitial]) previous = times_adjoint({factors}, forward(Fold::prod));
    if (params_.fold == Fold::prod) return {of_factors, {}, previous};
    return {adjoint(cotangent, factors, in[kResets]), unless(in[kResets], of_factors), previous};
  }

  // Where an entry becomes the running minimum or maximum.
  array takes_over(const Operands& in, Maybe results) const {
    if (!results) results = scan(scan_operands_at(in.data()), forward(params_.fold), call_);
    array x = mx::stop_gradient(*in[kX], call_), y = mx::stop_gradient(*results, call_);
    if (params_.fold == Fold::min) std::swap(x, y);
    return binary(Binary::not_greater, y, x, call_);
  }

  array extreme_tangent(const Operands& in, const Operands& tangents) const {
    array wins = takes_over(in, {});
    array of_winners = select(wins, *tangents[kX], array(0, tangents[kX]->dtype()), call_);
    return scan({.x = of_winners, .initial = tangents[kInitial], .resets = wins},
                forward(Fold::sum), call_);
  }

  // y = top + log(sum), where top is the running maximum and sum[t] = decay[t] * sum[t-1] +
  // weight[t]. A large y itself has no bits left to tell the entries' shares.
  struct Softmax {
    array weights, decays, sums;
    Maybe initial_weight;
  };

  Softmax running_softmax(const Operands& in) const {
    auto top_of = [&](const array& value) {
      return mx::stop_gradient(mx::real(value, call_), call_);
    };
    auto ratio = [&](const array& low, const array& high) {
      return mx::astype(binary(Binary::ratio, low, high, call_), in[kX]->dtype(), call_);
    };
    const array& x = *in[kX];
    Maybe initial_top, initial_weight;
    if (in[kInitial]) {
      initial_top = top_of(*in[kInitial]);
      initial_weight = ratio(*in[kInitial], *initial_top);
    }
    ScanOperands tops = {.x = top_of(x), .initial = initial_top, .resets = in[kResets]};
    array top = scan(tops, forward(Fold::max), call_), weights = ratio(x, top);
    array decays = ratio(scan(tops, exclusive(Fold::max), call_), top);
    array sums = scan({weights, decays, initial_weight, in[kResets]}, forward(Fold::affine), call_);
    return {weights, decays, sums, initial_weight};
  }

  Gradients logaddexp_gradients(const Operands& in, const array& cotangent) const {
    auto [weights, decays, sums, initial_weight] = running_softmax(in);
    array of_sums = adjoint(binary(Binary::quotient, cotangent, mx::conjugate(sums, call_), call_),
                            decays, in[kResets]);
    auto times = [&](const array& slope) {
      return binary(Binary::product, of_sums, mx::conjugate(slope, call_), call_);
    };
    if (!initial_weight) return {times(weights)};
    return {times(weights), {}, times(mx::multiply(decays, *initial_weight, call_))};
  }

  array logaddexp_tangent(const Operands& in, const Operands& tangents) const {
    auto [weights, decays, sums, initial] = running_softmax(in);
    if (initial) initial = mx::multiply(*initial, *tangents[kInitial], call_);
    array moved =
        scan({binary(Binary::product, weights, *tangents[kX], call_), decays, initial, in[kResets]},
             forward(Fold::affine), call_);
    return binary(Binary::quotient, moved, sums, call_);
  }

  // The scan that carries cotangents back through steps with these coefficients and resets.
  ScanOperands adjoint_operands(const array& cotangent, const Maybe& coefficients,
                                const Maybe& resets) const {
    auto of_next_step = [&](const Maybe& value) -> Maybe {
      if (!value) return value;
      // The last step has no next one, and an infinity in its place would give NaN. But a value
      // that is broadcast along the axis must stay as it is.
      bool may_broadcast = value->shape(params_.axis) == 1 || is_tracing_shapeless();
      return next(*value, may_broadcast ? Mode::clip : Mode::fill);
    };
    return {
        .x = cotangent, .coefficients = of_next_step(coefficients), .resets = of_next_step(resets)};
  }
  array adjoint(const array& cotangent, const Maybe& coefficients, const Maybe& resets) const {
    return scan(adjoint_operands(cotangent, coefficients, resets), backward(linear(coefficients)),
                call_);
  }

  static Fold linear(const Maybe& coefficients) { return coefficients ? Fold::affine : Fold::sum; }

  // Other scans of this one's axis. Forward is in its direction.
  ScanParams forward(Fold fold) const {
    return {.fold = fold, .axis = params_.axis, .reverse = params_.reverse};
  }
  ScanParams backward(Fold fold) const {
    return {.fold = fold, .axis = params_.axis, .reverse = !params_.reverse};
  }
  ScanParams exclusive(Fold fold) const {
    return {.fold = fold, .axis = params_.axis, .reverse = params_.reverse, .inclusive = false};
  }
  ScanParams like_this(Fold fold) const {
    return params_.inclusive ? forward(fold) : exclusive(fold);
  }

  Operands widened(Operands operands) const {
    for (int i : {kX, kCoefficients, kInitial}) operands[i] = widen(operands[i], call_);
    return operands;
  }

  array unless(const Maybe& flags, const array& value) const {
    return flags ? select(*flags, array(0, value.dtype()), value, call_) : value;
  }

  // These count steps in the direction of the scan.
  array next(const array& value, Mode past_the_end) const {
    return shifted(value, params_.axis, params_.reverse ? -1 : 1, past_the_end, call_);
  }
  array previous(const array& value) const {
    return shifted(value, params_.axis, params_.reverse ? 1 : -1, Mode::fill, call_);
  }
  array first(const array& value) const {
    array index({params_.reverse ? -1 : 0}, mx::Shape(value.ndim(), 1));
    return gather(value, {index},
                  {IndexMap::along(int(value.ndim()), params_.axis), kDropUnlessFromEnd}, call_);
  }
};

}  // namespace

array scan(const ScanOperands& in, const ScanParams& params, const Call& call) {
  return make<Scan>(params, {in.x, in.coefficients, in.initial, in.resets},
                    {folded_dtype(params.fold, in.x.dtype())}, call)[0];
}

}  // namespace mi
