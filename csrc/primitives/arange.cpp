#include "primitives/composition.h"

namespace mi {

namespace {

// The shape is `shape` or, given an operand, that operand's with size 1 outside `dims`.
struct ArangeParams {
  uint64_t start, step;
  Dims shape;
  DimSet dims = 0;
  bool operator==(const ArangeParams&) const = default;
};

Dims restricted(Dims shape, DimSet dims) {
  for (size_t d = 0; d < shape.size(); ++d) {
    if (!(dims >> d & 1)) shape[d] = 1;
  }
  return shape;
}

class Arange : public NodeWith<ArangeParams> {
 public:
  using NodeWith::NodeWith;
  const char* name() const override { return "mlx_indexing.Arange"; }

  // The result depends on the operand's shape alone, so it is the same for the whole batch.
  std::pair<Arrays, std::vector<int>> vmap(const Arrays& inputs,
                                           const std::vector<int>& axes) override {
    Arrays outputs = Node::vmap(inputs, axes).first;
    return {{axes[0] < 0 ? outputs[0] : mx::squeeze(outputs[0], 0, call_)}, {-1}};
  }

 protected:
  std::vector<Dims> shapes(const Tensors& in) const override {
    return {in.empty() ? params_.shape : restricted(in[0].shape, params_.dims)};
  }

  Job job(const Tensors&, const Tensors& out) const override {
    return ArangeJob{out[0], params_.start, params_.step};
  }

  Arrays vmap_rule(const Operands& in) const override {
    return {iota(*in[0], params_.dims << 1, int64_t(params_.start), call_)};
  }
};

}  // namespace

array arange(uint64_t start, uint64_t step, int64_t size, mx::Dtype dtype, const Call& call) {
  return make<Arange>(ArangeParams{start, step, {size}}, {}, {dtype}, call)[0];
}

array iota(const array& like, DimSet dims, int64_t start, const Call& call) {
  Dims shape = restricted(Dims(like.shape().begin(), like.shape().end()), dims);
  // An operand has to be evaluated, so there is one only where its shape may change.
  Operands operands;
  if (is_tracing_shapeless()) operands = {mx::stop_gradient(like, call)};
  return make<Arange>(ArangeParams{uint64_t(start), 1, shape, dims}, operands,
                      {product(shape) > INT32_MAX ? mx::int64 : mx::int32}, call)[0];
}

}  // namespace mi
