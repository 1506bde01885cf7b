#include "primitives/composition.h"

#include "mlx/transforms.h"

namespace mi {

namespace {

class FixShape : public mx::UnaryPrimitive {
 public:
  FixShape(const Call& call, mx::Shape shape)
      : UnaryPrimitive(call.stream), op_(call.op), shape_(std::move(shape)) {}

  void eval_cpu(const Arrays& inputs, array& out) override { out.copy_shared_buffer(inputs[0]); }
  void eval_gpu(const Arrays& inputs, array& out) override { out.copy_shared_buffer(inputs[0]); }

  // Only the first input can carry a derivative. That is checked too, since the compiled function
  // may not need this op's own result.
  Arrays vjp(const Arrays& primals, const Arrays& cotangents, const std::vector<int>&,
             const Arrays&) override {
    return {checked_like(cotangents[0], primals)};
  }
  Arrays jvp(const Arrays& primals, const Arrays& tangents, const std::vector<int>&) override {
    return {checked_like(tangents[0], primals)};
  }
  std::pair<Arrays, std::vector<int>> vmap(const Arrays& inputs,
                                           const std::vector<int>& axes) override {
    return {{fix_shape(inputs[0], {}, {op_, stream()})}, {axes[0]}};
  }

  std::vector<mx::Shape> output_shapes(const Arrays& inputs) override {
    const mx::Shape& expected = inputs.size() > 1 ? inputs[1].shape() : shape_;
    if (inputs[0].shape() == expected) return {expected};
    auto text = [](const mx::Shape& shape) { return text_of({shape.begin(), shape.end()}); };
    throw error<std::invalid_argument>(op_, "a shapeless compiled function has shape ",
                                       text(inputs[0].shape()), " where it needs ", text(expected),
                                       "; compile it without shapeless=True");
  }

  const char* name() const override { return "mlx_indexing.FixShape"; }

 private:
  array checked_like(const array& derivative, Arrays primals) {
    primals[0] = derivative;
    return array(shape_, derivative.dtype(),
                 std::make_shared<FixShape>(Call{op_, stream()}, shape_), primals);
  }

  std::string op_;
  mx::Shape shape_;
};

Arrays present(const Operands& operands) {
  Arrays arrays;
  for (const Maybe& operand : operands) {
    if (operand) arrays.push_back(*operand);
  }
  return arrays;
}

Operands in_places_of(Operands model, const Arrays& arrays) {
  auto next = arrays.begin();
  for (Maybe& operand : model) {
    if (operand) operand = *next++;
  }
  return model;
}

auto on_arrays(const UnfusedOutputs& function, const Operands& model) {
  return [&](const Arrays& arrays) { return function(in_places_of(model, arrays)); };
}

UnfusedOutputs as_outputs(const Unfused& function) {
  return [&](const Operands& in) { return Arrays{function(in)}; };
}

}  // namespace

bool is_tracing_shapeless() {
  // MLX does not export this state, but only then does it broadcast arrays of equal shape.
  array probe(mx::Shape{}, mx::bool_, nullptr, {});
  return mx::broadcast_arrays({probe, probe})[0].id() != probe.id();
}

array fix_shape(const array& x, const Maybe& like, const Call& call) {
  bool may_change = x.is_tracer() || (like && like->is_tracer());
  if (!may_change || !is_tracing_shapeless()) return x;
  Arrays inputs = {x};
  if (like) inputs.push_back(mx::stop_gradient(*like, call));
  return array(x.shape(), x.dtype(), std::make_shared<FixShape>(call, x.shape()), inputs);
}

Operands without_gradients(Operands operands, const Call& call) {
  for (Maybe& operand : operands) {
    if (operand) operand = mx::stop_gradient(*operand, call);
  }
  return operands;
}

array sum_over(array x, const std::vector<int>& axes, const Call& call) {
  if (!is_tracing_shapeless()) return mx::sum(x, axes, true, call);
  array last({-1}, mx::Shape(x.ndim(), 1));
  for (int axis : axes) {
    x = gather(scan({x}, {Fold::sum, axis}, call), {last},
               {IndexMap::along(int(x.ndim()), axis), kDropUnlessFromEnd}, call);
  }
  return x;
}

array spread_like(const array& scalar, const array& like, const Call& call) {
  // The tangent of MLX's broadcast would keep the shape that it was traced with.
  if (is_inexact(type_of(scalar.dtype())) && is_tracing_shapeless())
    return select(spread_like(array(true), like, call), scalar, scalar, call);
  return mx::broadcast_arrays({scalar, like}, call)[0];
}

array zeros_like(const array& like, const Call& call) {
  return mx::broadcast_arrays({array(0, like.dtype()), like}, call)[0];
}

array pad_rank(const array& x, int rank, int where, const Call& call) {
  std::vector<int> axes(std::max(0, rank - int(x.ndim())));
  std::iota(axes.begin(), axes.end(), where);
  return axes.empty() ? x : mx::expand_dims(x, axes, call);
}

array shifted(const array& value, int axis, int steps, Mode past_the_end, const Call& call) {
  return gather(
      value, {iota(value, DimSet(1) << axis, steps, call)},
      {IndexMap::along(int(value.ndim()), axis), {.mode = past_the_end, .wrap_negative = false}},
      call);
}

array widen(const array& x, const Call& call) {
  return x.dtype() == mx::float16 || x.dtype() == mx::bfloat16 ? mx::astype(x, mx::float32, call)
                                                               : x;
}

Maybe widen(const Maybe& x, const Call& call) { return x ? Maybe(widen(*x, call)) : x; }

array sum_to(const array& gradient, const array& primal, const Call& call) {
  array result = gradient;
  if (gradient.shape() != primal.shape()) {
    int missing = int(gradient.ndim() - primal.ndim());
    std::vector<int> summed, leading(missing);
    std::iota(leading.begin(), leading.end(), 0);
    for (int d = 0; d < int(gradient.ndim()); ++d) {
      if (d < missing || gradient.shape(d) != primal.shape(d - missing)) summed.push_back(d);
    }
    result = mx::squeeze(sum_over(widen(gradient, call), summed, call), leading, call);
  }
  return fix_shape(mx::astype(result, primal.dtype(), call), primal, call);
}

Operands vjp_through(const Unfused& function, const Operands& in, const array& cotangent) {
  return vjp_through(as_outputs(function), in, Arrays{cotangent});
}

array jvp_through(const Unfused& function, const Operands& in, const Operands& tangents) {
  return jvp_through(as_outputs(function), in, tangents)[0];
}

Operands vjp_through(const UnfusedOutputs& function, const Operands& in, const Arrays& cotangents) {
  return in_places_of(in, mx::vjp(on_arrays(function, in), present(in), cotangents).second);
}

Arrays jvp_through(const UnfusedOutputs& function, const Operands& in, const Operands& tangents) {
  return mx::jvp(on_arrays(function, in), present(in), present(tangents)).second;
}

}  // namespace mi
