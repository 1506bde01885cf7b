// Compacting and expanding are each other's transpose.
#include "cpu/levels.h"
#include "primitives/composition.h"

namespace mi {

namespace {

using enum CompactOutput;

enum Operand { kMask, kValues, kSource };

class Compact : public NodeWith<CompactParams> {
 public:
  using NodeWith::NodeWith;
  const char* name() const override { return "mlx_indexing.Compact"; }

 protected:
  Dims mask_shape(const Tensors& in) const {
    Dims shape = in[kMask].shape;
    merge_shape(shape, in[kValues].shape, in);
    for (int d = 0; d + 1 < in[kSource].rank(); ++d) merge_size(shape[d], in[kSource].shape[d], in);
    return shape;
  }

  Dims batch_shape(const Dims& shape) const {
    return {shape.begin(), shape.begin() + params_.batch_dims};
  }

  std::vector<Dims> shapes(const Tensors& in) const override {
    Dims shape = mask_shape(in), batch = batch_shape(shape);
    if (params_.output == coordinates) batch.push_back(int64_t(shape.size()) - params_.batch_dims);
    if (params_.output != count) batch.push_back(params_.size);
    return {params_.output == expanded ? shape : batch};
  }

  void allocate(const Arrays& inputs, Arrays& outputs) const override {
    if (params_.output != expanded || !take_over(inputs[kValues], outputs[0]))
      allocate_new(outputs[0]);
  }

  Job job(const Tensors& in, const Tensors& out) const override {
    Dims shape = mask_shape(in);
    return CompactJob{
        .mask = in[kMask].broadcast_to(shape),
        .values = in[kValues].broadcast_to(shape),
        .source = in[kSource].broadcast_to(followed_by(batch_shape(shape), in[kSource].length())),
        .out = out[0],
        .output = params_.output,
        .batch_dims = params_.batch_dims,
        .fill = params_.fill,
        .checked = params_.checked};
  }

  std::vector<int> suspects() const override {
    return params_.checked ? std::vector<int>{kMask} : std::vector<int>{};
  }

  Fault diagnose(const Tensors& in) const override {
    Dims shape = mask_shape(in), batch = batch_shape(shape), counts(product(batch));
    Tensor out{.data = reinterpret_cast<char*>(counts.data()),
               .type = Type::i64,
               .shape = batch,
               .strides = Dims(batch.size()),
               .slot = 0};
    for (size_t d = 0; d < batch.size(); ++d) out.strides[d] = product(batch, d + 1);
    cpu::kernels().run(CompactJob{.mask = in[kMask].broadcast_to(shape),
                                  .out = out,
                                  .output = count,
                                  .batch_dims = params_.batch_dims});
    int64_t size = in[kSource] ? in[kSource].length() : params_.size;
    for (int64_t needed : counts) {
      if (needed <= size) continue;
      return fault<std::out_of_range>(call_.op, "a mask with ", needed,
                                      " true entries is out of bounds for a source with size ",
                                      size);
    }
    return nullptr;
  }

  Operands vjp_rule(const Operands& in, const Arrays& cotangents, const Arrays&) const override {
    const array& cotangent = cotangents[0];
    auto expand = [&](const array& values, const array& source) {
      return compact(
          *in[kMask], values, source,
          {.output = expanded, .batch_dims = params_.batch_dims, .checked = params_.checked},
          call_);
    };
    if (params_.output == compacted)
      return {std::nullopt, expand(zeros_like(*in[kValues], call_), cotangent)};
    return {std::nullopt, expand(cotangent, zeros_like(*in[kSource], call_)),
            compact(*in[kMask], cotangent, {},
                    {.output = compacted,
                     .batch_dims = params_.batch_dims,
                     .size = in[kSource]->shape(-1),
                     .checked = params_.checked},
                    call_)};
  }

  Operands jvp_rule(const Operands& in, const Operands& tangents) const override {
    CompactParams params = params_;
    params.fill = 0;
    return {compact(*in[kMask], tangents[kValues], tangents[kSource], params, call_)};
  }

  int aligned_rank(int i, const Dims& ranks) const override {
    return int(i == kSource ? ranks[i] : std::max(ranks[kMask], ranks[kValues]));
  }

  Arrays vmap_rule(const Operands& in) const override {
    CompactParams params = params_;
    ++params.batch_dims;
    return {compact(*in[kMask], in[kValues], in[kSource], params, call_)};
  }
};

}  // namespace

array compact(const array& mask, const Maybe& values, const Maybe& source,
              const CompactParams& params, const Call& call) {
  int64_t length = product(Dims(mask.shape().begin(), mask.shape().end()), params.batch_dims);
  bool is_wide = params.output == count && length > INT32_MAX;
  mx::Dtype dtype = values ? values->dtype() : is_wide ? mx::int64 : mx::int32;
  return make<Compact>(params, {mask, values, source}, {dtype}, call)[0];
}

}  // namespace mi
