// Binary does the work of some of MLX's elementwise ops, which take one thread on a CPU and, in the
// case of exp, one element at a time. Its derivatives are theirs.
#include "primitives/composition.h"

namespace mi {

namespace {

array unfused(Binary function, const array& x, const array& y, const Call& call) {
  if (function == Binary::product) return mx::multiply(x, y, call);
  if (function == Binary::quotient) return mx::divide(x, y, call);
  if (function == Binary::not_greater) return mx::logical_not(mx::greater(x, y, call), call);
  // Equal infinities have a ratio of 1.
  auto finite = [&](const array& value) {
    array largest(mx::finfo(value.dtype()).max, value.dtype());
    return mx::clip(value, mx::negative(largest, call), largest, call);
  };
  return mx::exp(mx::subtract(finite(x), finite(y), call), call);
}

class BinaryNode : public NodeWith<Binary> {
 public:
  using NodeWith::NodeWith;
  const char* name() const override { return "mlx_indexing.Binary"; }

 protected:
  std::vector<Dims> shapes(const Tensors& in) const override { return {common_shape(in)}; }

  void allocate(const Arrays& inputs, Arrays& outputs) const override {
    if (!take_over(inputs[0], outputs[0]) && !take_over(inputs[1], outputs[0]))
      allocate_like(inputs[0], outputs[0]);
  }

  Job job(const Tensors& in, const Tensors& out) const override {
    const Dims& shape = out[0].shape;
    return BinaryJob{in[0].broadcast_to(shape), in[1].broadcast_to(shape), out[0], params_};
  }

  Operands vjp_rule(const Operands& in, const Arrays& cotangents, const Arrays&) const override {
    return vjp_through(by_mlx(), in, cotangents[0]);
  }

  Operands jvp_rule(const Operands& in, const Operands& tangents) const override {
    return {jvp_through(by_mlx(), in, tangents)};
  }

  int aligned_rank(int, const Dims& ranks) const override {
    return int(std::max(ranks[0], ranks[1]));
  }

  Arrays vmap_rule(const Operands& in) const override {
    return {binary(params_, *in[0], *in[1], call_)};
  }

 private:
  Unfused by_mlx() const {
    return [this](const Operands& in) { return unfused(params_, *in[0], *in[1], call_); };
  }
};

}  // namespace

array binary(Binary function, const array& x, const array& y, const Call& call) {
  if (mx::promote_types(x.dtype(), y.dtype()) != mx::float32) return unfused(function, x, y, call);
  mx::Dtype dtype = function == Binary::not_greater ? mx::bool_ : mx::float32;
  return make<BinaryNode>(function, {x, y}, {dtype}, call)[0];
}

}  // namespace mi
