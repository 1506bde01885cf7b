#include "cpu/levels.h"
#include "primitives/indexing.h"

namespace mi {

namespace {

using namespace operand::sample;

// Whether an operand has a line for each row, and not one value.
bool has_lines(int operand) {
  return operand == kLogits || operand == kAllowed || operand == kDraftLogits || operand == kKey;
}

class Sample : public NodeWith<SampleParams> {
 public:
  using NodeWith::NodeWith;
  const char* name() const override { return "mlx_indexing.Sample"; }

 protected:
  Dims row_shape(const Tensors& in) const {
    Dims shape = without_last(in[kLogits].shape);
    for (int i = kTemperature; i < kOperandCount; ++i) {
      if (in[i]) merge_shape(shape, has_lines(i) ? without_last(in[i].shape) : in[i].shape, in);
    }
    return shape;
  }

  std::vector<Dims> shapes(const Tensors& in) const override {
    if (in[kLogits].length() == 0 || (in[kDraftLogits] && in[kDraftLogits].length() == 0))
      throw error<std::invalid_argument>(call_.op, "the vocabulary is empty");
    Dims rows = row_shape(in);
    if (in[kDraftTokens]) return {rows};
    if (in[kKey]) return {rows, rows};
    return {followed_by(rows, in[kLogits].length())};
  }

  SampleJob inputs_of(const Tensors& in) const {
    Dims rows = row_shape(in);
    auto spread = [&](int i) {
      return in[i].broadcast_to(has_lines(i) ? followed_by(rows, in[i].length()) : rows);
    };
    return {.logits = spread(kLogits),
            .temperature = spread(kTemperature),
            .top_k = spread(kTopK),
            .top_p = spread(kTopP),
            .min_p = spread(kMinP),
            .allowed = spread(kAllowed),
            .draft = {.tokens = spread(kDraftTokens), .logits = spread(kDraftLogits)},
            .key = spread(kKey),
            .options = params_.options};
  }

  Job job(const Tensors& in, const Tensors& out) const override {
    SampleJob work = inputs_of(in);
    (in[kKey] ? work.tokens : work.removed) = out[0];
    if (out.size() > 1) work.logprobs = out[1];
    return work;
  }

  std::vector<int> suspects() const override {
    std::vector<int> operands;
    for (int i = kLogits; params_.raises && i < kDraftLogits; ++i) {
      if (has(i)) operands.push_back(i);
    }
    return operands;
  }

  Fault diagnose(const Tensors& in) const override {
    SampleJob work = inputs_of(in);
    BadRow bad = cpu::kernels().first_bad_row(work);
    if (bad.row < 0) return nullptr;
    if (bad.has_bad_draft) {
      int64_t token = cpu::kernels().integer_at(work.draft.tokens, bad.row);
      return fault<std::out_of_range>(
          call_.op, "draft token ", text_of_index(token, work.draft.tokens.type), " (at position ",
          bad.row, ") is out of bounds for a vocabulary of ", work.draft_vocabulary());
    }
    return fault<std::invalid_argument>(
        call_.op, "row ", bad.row, " cannot be sampled: its ", work.allowed ? "allowed " : "",
        "logits hold NaN or nothing above -inf, or its settings are outside 0 <= temperature < "
        "inf, 0 <= top_k, 0 <= top_p <= 1, 0 <= min_p <= 1");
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
    return int(ranks[kLogits]) - !has_lines(i);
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
    SampleParams marking = params_;
    marking.options.fill = kNoToken;
    array tokens = mx::expand_dims(sample(fixed, marking, call_)[0], -1, call_);
    // A row that has failed keeps all its tokens, as constants.
    array failed = mx::equal(tokens, array(kNoToken), call_);
    fixed[kKey].reset();
    array removed = sample(fixed, params_, call_)[0];
    // What is removed may be NaN or -inf, which would spoil the temperature's derivative.
    array is_constant = mx::logical_or(removed, failed, call_);
    array logits = select(is_constant, array(-INFINITY), widen(*in[kLogits], call_), call_);
    // Relative to the largest logit, nothing overflows at a low temperature.
    array frozen = mx::stop_gradient(logits, call_);
    array largest = at_tokens(frozen, top_k(frozen, {.k = 1, .largest = true}, call_));
    array scaled = select(is_constant, array(0.0f), mx::subtract(logits, largest, call_), call_);
    if (in[kTemperature]) {
      array temperature = mx::expand_dims(*in[kTemperature], -1, call_);
      array divisor = select(temperature, temperature, array(1.0f), call_);
      scaled = mx::divide(scaled, select(failed, array(1.0f), divisor, call_), call_);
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
  if (operands[kDraftTokens]) return make<Sample>(params, operands, {mx::uint32}, call);
  return make<Sample>(params, operands, {mx::uint32, mx::float32}, call);
}

}  // namespace mi
