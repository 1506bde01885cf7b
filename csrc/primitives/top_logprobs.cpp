#include "primitives/indexing.h"

namespace mi {

namespace {

using namespace operand::top_logprobs;

constexpr Bounds kStrict = {.mode = Mode::raise, .wrap_negative = false};

// Its parameter is the number of likeliest tokens. Its outputs are the ids and their logprobs.
class TopLogprobs : public NodeWith<int64_t> {
 public:
  using NodeWith::NodeWith;
  const char* name() const override { return "mlx_indexing.TopLogprobs"; }

 protected:
  std::vector<Dims> shapes(const Tensors& in) const override {
    int64_t vocabulary = in[kLogits].length();
    if (vocabulary == 0) throw error<std::invalid_argument>(call_.op, "the vocabulary is empty");
    if (params_ > vocabulary) {
      throw error<std::invalid_argument>(call_.op, "n=", params_, " exceeds the vocabulary of ",
                                         vocabulary);
    }
    Dims shape = without_last(in[kLogits].shape);
    merge_shape(shape, in[kTokens].shape, in);
    shape.push_back(params_ + has(kTokens));
    return {shape, shape};
  }

  Job job(const Tensors& in, const Tensors& out) const override {
    Dims rows = without_last(out[0].shape);
    return TopLogprobsJob{
        .logits = in[kLogits].broadcast_to(followed_by(rows, in[kLogits].length())),
        .tokens = in[kTokens].broadcast_to(rows),
        .ids = out[0],
        .logprobs = out[1]};
  }

  std::vector<int> suspects() const override {
    return index_suspects(kStrict, kTokens, has(kTokens));
  }

  Fault diagnose(const Tensors& in) const override {
    return first_index_fault(call_.op, {in[kTokens]}, {in[kLogits].length()},
                             {in[kLogits].rank() - 1}, kStrict);
  }

  // The derivative of a logprob is its own logit's, less the probabilities' mean of all.
  Operands vjp_rule(const Operands& in, const Arrays& cotangents, const Arrays&) const override {
    Parts parts = parts_of(in);
    int last = int(parts.ids.ndim()) - 1;
    array total = sum_over(cotangents[1], {last}, call_);
    array spread = mx::multiply(parts.probabilities, mx::negative(total, call_), call_);
    return {scatter(spread, {parts.ids}, cotangents[1], {parts.map, kStrict, Fold::sum}, call_)};
  }

  Operands jvp_rule(const Operands& in, const Operands& tangents) const override {
    Parts parts = parts_of(in);
    int rank = int(parts.ids.ndim());
    array tangent = pad_rank(widen(*tangents[kLogits], call_), rank, 0, call_);
    array mean = sum_over(mx::multiply(parts.probabilities, tangent, call_), {rank - 1}, call_);
    array own = gather(tangent, {parts.ids}, {parts.map, kStrict}, call_);
    return {std::nullopt, mx::subtract(own, mean, call_)};
  }

  int aligned_rank(int i, const Dims& ranks) const override {
    return int(ranks[kLogits]) - (i == kTokens);
  }

  Arrays vmap_rule(const Operands& in) const override {
    return top_logprobs(*in[kLogits], in[kTokens], params_, call_);
  }

 private:
  struct Parts {
    array ids, probabilities;
    IndexMap map;
  };

  Parts parts_of(const Operands& in) const {
    Operands fixed = without_gradients(in, call_);
    array ids = top_logprobs(*fixed[kLogits], fixed[kTokens], params_, call_)[0];
    int rank = int(ids.ndim());
    array probabilities = mx::softmax(widen(*in[kLogits], call_), -1, true, call_);
    if (has(kTokens)) {
      // Under vmap the tokens may have more rows than the logits.
      array rows = mx::expand_dims(*fixed[kTokens], -1, call_);
      probabilities = mx::broadcast_arrays({probabilities, rows}, call_)[0];
    }
    return {ids, probabilities, IndexMap::along(rank, rank - 1)};
  }
};

}  // namespace

Arrays top_logprobs(const array& logits, const Maybe& tokens, int64_t likeliest, const Call& call) {
  return make<TopLogprobs>(likeliest, {logits, tokens}, {mx::int32, mx::float32}, call);
}

}  // namespace mi
