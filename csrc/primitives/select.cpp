#include "primitives/composition.h"

namespace mi {

namespace {

enum Operand { kCondition, kX, kY };

class Select : public NodeWith<std::monostate> {
 public:
  using NodeWith::NodeWith;
  const char* name() const override { return "mlx_indexing.Select"; }

 protected:
  std::vector<Dims> shapes(const Tensors& in) const override { return {common_shape(in)}; }

  void allocate(const Arrays& inputs, Arrays& outputs) const override {
    if (take_over(inputs[kX], outputs[0]) || take_over(inputs[kY], outputs[0])) return;
    // The result is row-major unless every branch of its size lies otherwise.
    auto is_full = [&](int i) { return inputs[i].shape() == outputs[0].shape(); };
    bool follows_y = !is_full(kX) || (is_full(kY) && inputs[kY].flags().row_contiguous);
    allocate_like(inputs[follows_y ? kY : kX], outputs[0]);
  }

  Job job(const Tensors& in, const Tensors& out) const override {
    const Dims& shape = out[0].shape;
    return SelectJob{in[kCondition].broadcast_to(shape), in[kX].broadcast_to(shape),
                     in[kY].broadcast_to(shape), out[0]};
  }

  Operands vjp_rule(const Operands& in, const Arrays& cotangents, const Arrays&) const override {
    array zero(0, cotangents[0].dtype());
    return {std::nullopt, select(*in[kCondition], cotangents[0], zero, call_),
            select(*in[kCondition], zero, cotangents[0], call_)};
  }

  Operands jvp_rule(const Operands& in, const Operands& tangents) const override {
    return {select(*in[kCondition], *tangents[kX], *tangents[kY], call_)};
  }

  int aligned_rank(int, const Dims& ranks) const override {
    return int(*std::max_element(ranks.begin(), ranks.end()));
  }

  Arrays vmap_rule(const Operands& in) const override {
    return {select(*in[kCondition], *in[kX], *in[kY], call_)};
  }
};

}  // namespace

array select(const array& condition, const array& x, const array& y, const Call& call) {
  mx::Dtype dtype = mx::promote_types(x.dtype(), y.dtype());
  return make<Select>(std::monostate{},
                      {condition, mx::astype(x, dtype, call), mx::astype(y, dtype, call)}, {dtype},
                      call)[0];
}

}  // namespace mi
