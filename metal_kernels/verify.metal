// Sample with a draft: see accepts_draft in shared/sampling.h. The kernels of sample.metal have
// found the cuts and the span masses of the target's rows, and of the draft's if it has logits.
//
//   1. weigh_residual  in a row whose draft token is rejected, the residual's mass in each span
//   2. verify_tokens   writes the draft token, or draws from those masses
//
// Both start by deciding the row's fate, since no threadgroup can wait for another.
#include "token_masses.h"

using namespace mi;
using namespace operand::sample;

// A Source that weighs each token by what the target gives it beyond the draft, in the target's
// units.
struct Residual {
  Row row;
  Masses target;
  Masses draft;
  float ratio;    // of the two total masses, or 0 for a draft chosen without chance
  uint rejected;  // has no weight
};

inline ulong mass_at(thread const Masses& masses, uint token) {
  if (token >= masses.row.args->length) return 0;
  return weight(masses, key_at<uint>(masses.row, token), token);
}

inline ulong weight(thread const Residual& residual, uint key, uint position) {
  ulong mass = position == residual.rejected ? 0 : weight(residual.target, key, position);
  if (mass == 0 || residual.ratio == 0.0f) return mass;
  float excess = float(mass) - float(mass_at(residual.draft, position)) * residual.ratio;
  return excess > 0.0f ? ulong(excess) : 0;
}

// One model's row.
struct Model {
  Masses kept;
  ulong span_mass;  // thread t holds that of span t
  ulong total;      // 0 if the row cannot be sampled
};

inline Model model_at(const device char* logits, const device char* allowed, constant RowArgs& args,
                      const device RowState* states, constant SampleArgs& sample,
                      const device ulong* span_masses, threadgroup ulong* sums,
                      threadgroup RowState* shared_state, long row, uint tid) {
  RowState state = read_once(states + row, shared_state, tid);
  ulong mine = 0;
  if (is_valid(state) && tid < args.spans) mine = span_masses[row * args.spans + tid];
  return {kept_masses(row_at(logits, allowed, args, row), state, sample), mine,
          group_total(mine, sums, tid)};
}

inline float probability(thread const Model& model, uint token) {
  return model.total == 0 ? 0.0f : float(mass_at(model.kept, token)) / float(model.total);
}

struct Verdict {
  bool has_failed;
  bool is_accepted;
  Residual residual;  // its `rejected` is the draft token in any case, or kNoToken for padding
};

inline Verdict judge(thread const Model& target, thread const Model& draft,
                     const device char* draft_tokens, constant SampleArgs& sample, long row,
                     ulong random) {
  constant RowArgs* args = target.kept.row.args;
  long token = load<long>(draft_tokens + location_of(args->walk, kDraftTokens, row),
                          sample.draft_token_type);
  bool is_token = is_inside(token, max(args->length, draft.kept.row.args->length));
  Verdict verdict = {target.total == 0 || !(is_token || is_padding(token, sample.draft_token_type)),
                     false,
                     {target.kept.row, target.kept, draft.kept, 0.0f, kNoToken}};
  if (!is_token) return verdict;
  verdict.residual.rejected = uint(token);
  // A token that the draft's logits cannot have given counts as chosen without chance.
  float q = sample.present[kDraftLogits] != 0 ? probability(draft, uint(token)) : 0.0f;
  if (q > 0.0f) verdict.residual.ratio = float(target.total) / float(draft.total);
  verdict.is_accepted =
      accepts_draft(probability(target, uint(token)), q > 0.0f ? q : 1.0f, random);
  return verdict;
}

kernel void weigh_residual(
    device ulong* residuals [[buffer(0)]], const device char* logits [[buffer(1)]],
    constant RowArgs& args [[buffer(2)]], const device RowState* states [[buffer(3)]],
    constant SampleArgs& sample [[buffer(4)]], const device char* allowed [[buffer(5)]],
    const device ulong* span_masses [[buffer(6)]], const device char* random_keys [[buffer(7)]],
    const device char* draft_tokens [[buffer(8)]], const device char* draft_logits [[buffer(9)]],
    constant RowArgs& draft_args [[buffer(10)]], const device RowState* draft_states [[buffer(11)]],
    constant SampleArgs& draft_sample [[buffer(12)]],
    const device ulong* draft_masses [[buffer(13)]], uint2 group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup ulong sums[kSimdgroups];
  threadgroup RowState shared_state;
  long row = group.y;
  Model target =
      model_at(logits, allowed, args, states, sample, span_masses, sums, &shared_state, row, tid);
  Model draft = model_at(draft_logits, allowed, draft_args, draft_states, draft_sample,
                         draft_masses, sums, &shared_state, row, tid);
  Verdict verdict = judge(target, draft, draft_tokens, sample, row,
                          random_for_row(random_keys, args, sample, row));
  if (verdict.has_failed || verdict.is_accepted) return;
  ulong mass = weigh_own_span(verdict.residual, no_floor(), sums, group.x, tid);
  if (tid == 0) residuals[row * args.spans + group.x] = mass;
}

kernel void verify_tokens(
    device uint* tokens [[buffer(0)]], const device char* logits [[buffer(1)]],
    constant RowArgs& args [[buffer(2)]], const device RowState* states [[buffer(3)]],
    constant SampleArgs& sample [[buffer(4)]], const device char* allowed [[buffer(5)]],
    const device ulong* span_masses [[buffer(6)]], const device char* random_keys [[buffer(7)]],
    const device char* draft_tokens [[buffer(8)]], const device char* draft_logits [[buffer(9)]],
    constant RowArgs& draft_args [[buffer(10)]], const device RowState* draft_states [[buffer(11)]],
    constant SampleArgs& draft_sample [[buffer(12)]],
    const device ulong* draft_masses [[buffer(13)]], const device ulong* residuals [[buffer(14)]],
    device atomic_uint* flag [[buffer(15)]], uint2 group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup ulong sums[kSimdgroups];
  threadgroup RowState shared_state;
  threadgroup Progress chosen;
  long row = group.y;
  ulong random = random_for_row(random_keys, args, sample, row);
  Model target =
      model_at(logits, allowed, args, states, sample, span_masses, sums, &shared_state, row, tid);
  Model draft = model_at(draft_logits, allowed, draft_args, draft_states, draft_sample,
                         draft_masses, sums, &shared_state, row, tid);
  Verdict verdict = judge(target, draft, draft_tokens, sample, row, random);
  if (verdict.has_failed) raise_flag(flag);
  if (verdict.has_failed || verdict.is_accepted) {
    if (tid == 0)
      tokens[row] = verdict.has_failed ? sample.options.fill : verdict.residual.rejected;
    return;
  }
  ulong mine = tid < args.spans ? residuals[row * args.spans + tid] : 0;
  ulong total = group_total(mine, sums, tid);
  if (total == 0) {
    // The two distributions differ only by rounding, so the target's own stands in.
    verdict.residual.ratio = 0.0f;
    verdict.residual.rejected = kNoToken;
    mine = target.span_mass;
    total = target.total;
  }
  uint token = find_crossing<uint>(verdict.residual, args, mine, random_share(total, random), sums,
                                   &chosen, tid);
  if (token != kNoToken) tokens[row] = token;
}
