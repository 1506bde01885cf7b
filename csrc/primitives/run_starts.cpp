// RunStarts, along the last axis. Flags have no derivatives.
#include "primitives/ops.h"

namespace mi {

namespace {

class RunStarts : public NodeWith<std::monostate> {
 public:
  using NodeWith::NodeWith;
  const char* name() const override { return "mlx_indexing.RunStarts"; }

 protected:
  std::vector<Dims> shapes(const Tensors& in) const override { return {in[0].shape}; }

  Job job(const Tensors& in, const Tensors& out) const override {
    return RunStartsJob{in[0], out[0]};
  }

  Arrays vmap_rule(const Operands& in) const override { return {run_starts(*in[0], call_)}; }
};

}  // namespace

array run_starts(const array& x, const Call& call) {
  return make<RunStarts>(std::monostate{}, {x}, {mx::bool_}, call)[0];
}

}  // namespace mi
