#include "cpu/levels.h"
#include "primitives/composition.h"

namespace mi {

namespace {

using namespace operand::sample;

class Sample : public NodeWith<SampleParams> {
 public:
  using NodeWith::NodeWith;
  const char* name() const override { return "mlx_indexing.Sample"; }

 protected:
  Dims row_shape(const Tensors& in) const {
    Dims shape = without_last(in[kLogits].shape);
    for (int i : {kTemperature, kTopK, kTopP, kMinP}) merge_shape(shape, in[i].shape, in);
    if (in[kKey]) merge_shape(shape, without_last(in[kKey].shape), in);
    return shape;
  }

  std::vector<Dims> shapes(const Tensors& in) const override {
    if (in[kLogits].length() == 0)
      throw error<std::invalid_argument>(call_.op, "the vocabulary is empty");
    Dims rows = row_shape(in);
    if (in[kKey]) return {rows, rows};
    return {followed_by(rows, in[kLogits].length())};
  }

  SampleJob inputs_of(const Tensors& in) const {
    Dims rows = row_shape(in);
    auto per_row = [&](int i) { return in[i].broadcast_to(rows); };
    auto lines = [&](int i) { return in[i].broadcast_to(followed_by(rows, in[i].length())); };
    return {.logits = lines(kLogits),
            .temperature = per_row(kTemperature),
            .top_k = per_row(kTopK),
            .top_p = per_row(kTopP),
            .min_p = per_row(kMinP),
            .key = lines(kKey),
            .min_tokens = params_.min_tokens,
            .order = params_.order,
            .known_top_k = params_.known_top_k};
  }

  Job job(const Tensors& in, const Tensors& out) const override {
    SampleJob work = inputs_of(in);
    (in[kKey] ? work.tokens : work.removed) = out[0];
    if (in[kKey]) work.logprobs = out[1];
    return work;
  }

  std::vector<int> suspects() const override {
    std::vector<int> operands;
    for (int i = kLogits; i < kKey; ++i) {
      if (has(i)) operands.push_back(i);
    }
    return operands;
  }

  Fault diagnose(const Tensors& in) const override {
    SampleJob work = inputs_of(in);
    int64_t row = cpu::kernels().first_bad_row(work);
    if (row < 0) return nullptr;
    return fault<std::invalid_argument>(
        call_.op, "row ", row,
        " cannot be sampled: its logits hold NaN or nothing above -inf, or its settings are "
        "outside 0 <= temperature < inf, 0 <= top_k, 0 <= top_p <= 1, 0 <= min_p <= 1");
  }

  Operands vjp_rule(const Operands& in, const Arrays& cotangents, const Arrays&) const override {
    if (in[kLogits]->size() == 0) return {};
    return vjp_through([this](const Operands& x) { return logprobs(x); }, in, cotangents[1]);
  }

  Operands jvp_rule(const Operands& in, const Operands& tangents) const override {
    if (in[kLogits]->size() == 0) return {};
    return {std::nullopt,
            jvp_through([this](const Operands& x) { return logprobs(x); }, in, tangents)};
  }

  int aligned_rank(int i, const Dims& ranks) const override {
    return int(ranks[kLogits]) - (i != kLogits && i != kKey);
  }

  Arrays vmap_rule(const Operands& in) const override { return sample(in, params_, call_); }

 private:
  array at_tokens(const array& rows, const array& tokens) const {
    int rank = int(rows.ndim());
    return gather(rows, {tokens}, {IndexMap::along(rank, rank - 1), kDrop}, call_);
  }

  array logprobs(const Operands& in) const {
    // Which tokens are kept and drawn has no derivative.
    Operands fixed = without_gradients(in, call_);
    array tokens = mx::expand_dims(sample(fixed, params_, call_)[0], -1, call_);
    fixed[kKey].reset();
    array removed = sample(fixed, params_, call_)[0];
    // Relative to the largest logit, nothing overflows at a low temperature.
    array likeliest = top_k(*fixed[kLogits], {.k = 1, .largest = true}, call_);
    array scaled =
        mx::subtract(widen(*in[kLogits], call_), at_tokens(*fixed[kLogits], likeliest), call_);
    if (const Maybe& temperature = in[kTemperature]) {
      array divisor = select(*temperature, *temperature, array(1.0f), call_);
      // A removed logit may be -inf, which would spoil the temperature's derivative.
      scaled = select(removed, array(0.0f), scaled, call_);
      scaled = mx::divide(scaled, mx::expand_dims(divisor, -1, call_), call_);
    }
    scaled = select(removed, array(-INFINITY), scaled, call_);
    array chosen = at_tokens(scaled, tokens);
    return mx::squeeze(mx::subtract(chosen, mx::logsumexp(scaled, -1, true, call_), call_), -1,
                       call_);
  }
};

}  // namespace

Arrays sample(const Operands& operands, const SampleParams& params, const Call& call) {
  if (!operands[kKey]) return make<Sample>(params, operands, {mx::bool_}, call);
  return make<Sample>(params, operands, {mx::uint32, mx::float32}, call);
}

}  // namespace mi
