#include "primitives/segments.h"

namespace mi {

namespace {

enum Operand { kData, kOffsets };

// Its parameter is the axis.
class SegmentSoftmax : public NodeWith<int> {
 public:
  using NodeWith::NodeWith;
  const char* name() const override { return "mlx_indexing.SegmentSoftmax"; }

 protected:
  std::vector<Dims> shapes(const Tensors& in) const override {
    Dims shape = in[kData].shape;
    for (int d = 0; d + 1 < in[kOffsets].rank(); ++d)
      merge_size(shape[d], in[kOffsets].shape[d], in);
    if (in[kOffsets].length() == 0) throw error<std::invalid_argument>(call_.op, "needs an offset");
    return {shape};
  }

  Job job(const Tensors& in, const Tensors& out) const override {
    Dims shape = out[0].shape;
    shape[params_] = in[kOffsets].length();
    DimSet dims = dims_below(in[kOffsets].rank() - 1) | DimSet(1) << params_;
    return SegmentSoftmaxJob{in[kData].broadcast_to(out[0].shape).with_last(params_),
                             IndexLayout::place(in[kOffsets], dims, shape).with_last(params_),
                             out[0].with_last(params_)};
  }

  std::vector<int> suspects() const override { return {kOffsets}; }

  Fault diagnose(const Tensors& in) const override {
    return offsets_fault(call_.op, in[kOffsets], in[kData].shape[params_]);
  }

  Operands vjp_rule(const Operands& in, const Arrays& cotangents,
                    const Arrays& outputs) const override {
    return {jacobian_times(in, outputs[0], cotangents[0])};
  }

  Operands jvp_rule(const Operands& in, const Operands& tangents) const override {
    return {jacobian_times(in, segment_softmax(*in[kData], *in[kOffsets], params_, call_),
                           *tangents[kData])};
  }

  Arrays vmap_rule(const Operands& in) const override {
    return {segment_softmax(*in[kData], *in[kOffsets], params_ + 1, call_)};
  }

 private:
  // The Jacobian is symmetric, so this serves both directions: y * (v - sum(y * v)).
  array jacobian_times(const Operands& in, const array& result, const array& vector) const {
    PeakOperands operands{.data = result,
                          .offsets = in[kOffsets],
                          .tangent = mx::astype(vector, result.dtype(), call_)};
    return from_peaks(operands,
                      {.output = PeakOutput::softmax_derivative,
                       .axis = params_,
                       .batch_dims = int(in[kOffsets]->ndim()) - 1},
                      call_)[0];
  }
};

}  // namespace

array segment_softmax(const array& data, const array& offsets, int axis, const Call& call) {
  return make<SegmentSoftmax>(axis, {data, offsets}, {data.dtype()}, call)[0];
}

}  // namespace mi
