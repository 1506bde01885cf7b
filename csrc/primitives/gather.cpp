#include "primitives/indexing.h"

namespace mi {

namespace {

class Gather : public IndexingNode<GatherParams> {
 public:
  Gather(const Call& call, const GatherParams& params) : IndexingNode(call, params, 1) {}
  const char* name() const override { return "mlx_indexing.Gather"; }

 protected:
  std::vector<Dims> shapes(const Tensors& in) const override { return {iteration_shape(in)}; }

  Job job(const Tensors& in, const Tensors& out) const override {
    return GatherJob{layout(in[0], in).indexing(out[0], params_.bounds), params_.fill};
  }

  Operands vjp_rule(const Operands& in, const Arrays& cotangents, const Arrays&) const override {
    return {scatter(zeros_like(*in[0], call_), indices_of(in), cotangents[0],
                    {params_.map, params_.bounds, Fold::sum}, call_)};
  }

  Operands jvp_rule(const Operands& in, const Operands& tangents) const override {
    return {gather(*tangents[0], indices_of(in), {params_.map, params_.bounds}, call_)};
  }

  Arrays vmap_rule(const Operands& in) const override {
    return {gather(*in[0], indices_of(in), {params_.map.batched(), params_.bounds, params_.fill},
                   call_)};
  }
};

}  // namespace

array gather(const array& a, const Arrays& indices, const GatherParams& params, const Call& call) {
  bool needs_row_major = params.map.flat && std::popcount(params.map.indexed_axes) > 1;
  Operands operands = {needs_row_major ? mx::contiguous(a, false, call) : a};
  operands.insert(operands.end(), indices.begin(), indices.end());
  return make<Gather>(params, operands, {a.dtype()}, call)[0];
}

}  // namespace mi
