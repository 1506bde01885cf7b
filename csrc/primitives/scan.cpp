// One rule differentiates every scan. For y[t] = f(y[t-1], x[t]), tangents follow the affine scan
// with coefficients df/dy, and cotangents follow it backwards. Neither divides.
#include "primitives/composition.h"

namespace mi {

namespace {

enum Operand { kX, kCoefficients, kInitial, kResets };

class Scan : public NodeWith<ScanParams> {
 public:
  using NodeWith::NodeWith;
  const char* name() const override { return "mlx_indexing.Scan"; }

 protected:
  std::vector<Dims> shapes(const Tensors& in) const override { return {common_shape(in)}; }

  void allocate(const Arrays& inputs, Arrays& outputs) const override {
    if (!take_over(inputs[kX], outputs[0])) allocate_like(inputs[kX], outputs[0]);
  }

  Job job(const Tensors& in, const Tensors& out) const override {
    auto view = [&](const Tensor& tensor) {
      return tensor.broadcast_to(out[0].shape).with_last(params_.axis);
    };
    return ScanJob{
        view(in[kX]), view(in[kCoefficients]), view(in[kInitial]), view(in[kResets]), view(out[0]),
        params_.fold, params_.reverse,         params_.inclusive};
  }

  Operands pull_back(const Operands& in, const Arrays& cotangents, const Arrays&) const override {
    Slopes slopes = slopes_at(in);
    bool has_slopes = slopes.carry || in[kInitial];
    array cotangent = has_slopes ? widen(cotangents[0], call_) : cotangents[0];
    array zero(0, cotangent.dtype());
    auto unless_reset = [&](const array& value) {
      return in[kResets] ? select(*in[kResets], zero, value, call_) : value;
    };
    array positions = iota(cotangent, DimSet(1) << params_.axis, params_.reverse ? -1 : 1, call_);
    auto next = [&](const Maybe& value, Mode mode) {
      return value ? Maybe(along_axis(*value, positions, {mode, false})) : value;
    };
    auto first = [&](const array& value) {
      array index({params_.reverse ? -1 : 0}, mx::Shape(value.ndim(), 1));
      return along_axis(value, index, {Mode::fill, true});
    };

    array direct = zero;
    if (!params_.inclusive) {
      cotangent = unless_reset(cotangent);
      direct = first(cotangent);
      cotangent = *next(cotangent, Mode::fill);
    }
    Maybe carry = conjugate(slopes.carry);
    array adjoint = linear_scan(cotangent, next(carry, Mode::clip), {},
                                next(in[kResets], Mode::clip), !params_.reverse, true);
    return {times(adjoint, conjugate(slopes.input)),
            in[kCoefficients] ? Maybe(unless_reset(times(adjoint, conjugate(slopes.coefficient))))
                              : std::nullopt,
            in[kInitial] ? Maybe(mx::add(direct, first(unless_reset(times(adjoint, carry))), call_))
                         : std::nullopt};
  }

  Operands push_forward(const Operands& in, const Operands& tangents) const override {
    Slopes slopes = slopes_at(in);
    array terms = times(widen(*tangents[kX], call_), slopes.input);
    if (in[kCoefficients]) {
      terms =
          mx::add(terms, times(widen(*tangents[kCoefficients], call_), slopes.coefficient), call_);
    }
    return {linear_scan(terms, slopes.carry, widen(tangents[kInitial], call_), in[kResets],
                        params_.reverse, params_.inclusive)};
  }

  Arrays batched(const Operands& in) const override {
    ScanParams params = params_;
    ++params.axis;
    return {scan(*in[kX], in[kCoefficients], in[kInitial], in[kResets], params, call_)};
  }

 private:
  // The derivatives of y[t] by y[t-1], by x[t] and by the coefficient. A missing one is 1.
  struct Slopes {
    Maybe carry, input, coefficient;
  };

  Slopes slopes_at(const Operands& in) const {
    if (params_.fold == Fold::sum) return {};
    array x = widen(*in[kX], call_);
    Maybe coefficients = widen(in[kCoefficients], call_);
    auto forward = [&](bool inclusive) {
      return scan(x, coefficients, widen(in[kInitial], call_), in[kResets],
                  {params_.fold, params_.axis, params_.reverse, inclusive}, call_);
    };
    if (params_.fold == Fold::logaddexp) {
      array y = forward(true), zero(0, x.dtype());
      y = select(mx::equal(y, array(-INFINITY, x.dtype()), call_), zero, y, call_);
      array share = exp_nonpositive(mx::subtract(x, y, call_), call_);
      return {mx::subtract(array(1, x.dtype()), share, call_), share};
    }
    array previous = forward(false);
    if (params_.fold == Fold::affine) return {coefficients, {}, previous};
    if (params_.fold == Fold::prod) return {x, previous};
    array holds =
        params_.fold == Fold::max ? mx::greater(previous, x, call_) : mx::less(previous, x, call_);
    return {mx::astype(holds, x.dtype(), call_),
            mx::astype(mx::logical_not(holds, call_), x.dtype(), call_)};
  }

  array linear_scan(const array& terms, const Maybe& coefficients, const Maybe& initial,
                    const Maybe& resets, bool reverse, bool inclusive) const {
    return scan(terms, coefficients, initial, resets,
                {coefficients ? Fold::affine : Fold::sum, params_.axis, reverse, inclusive}, call_);
  }

  array along_axis(const array& value, const array& positions, Bounds bounds) const {
    return gather(value, {positions}, {IndexMap::along(int(value.ndim()), params_.axis), bounds},
                  call_);
  }

  array times(const array& value, const Maybe& slope) const {
    return slope ? mx::multiply(value, *slope, call_) : value;
  }

  Maybe conjugate(const Maybe& slope) const {
    return slope ? Maybe(mx::conjugate(*slope, call_)) : slope;
  }
};

}  // namespace

array scan(const array& x, const Maybe& coefficients, const Maybe& initial, const Maybe& resets,
           const ScanParams& params, const Call& call) {
  mx::Dtype dtype = x.dtype() == mx::bool_ && params.fold == Fold::sum ? mx::int32 : x.dtype();
  return make<Scan>(params, {x, coefficients, initial, resets}, {dtype}, call)[0];
}

}  // namespace mi
