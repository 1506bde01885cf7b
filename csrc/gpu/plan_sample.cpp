// Sample. See sample.metal and verify.metal.
#include <bit>
#include <cmath>

#include "gpu/plan_cuts.h"

namespace mi::gpu {

namespace {

using namespace operand::sample;

// The integer that stands for the likeliest token's probability. A row's masses add up to less than
// 2^62, and no one mass exceeds 2^48.
float top_mass(uint32_t vocabulary) {
  int row_bits = 62, token_bits = 48;
  return std::ldexp(1.0f, std::min(token_bits, row_bits - int(std::bit_width(vocabulary))));
}

SampleArgs sample_args(const SampleJob& job) {
  SampleArgs args{.removed = strand_of(job.removed, 1),
                  .key_step = job.key.step() * job.key.width(),
                  .options = job.options,
                  .top_mass = top_mass(uint32_t(job.logits.length())),
                  .draft_token_type = job.draft.tokens.type};
  OperandList operands = job.operands();
  for (int i = kLogits; i < kKey; ++i) args.present[i] = bool(*operands[i]);
  return args;
}

RowArgs masked_row_args(const SampleJob& job) {
  RowArgs args = row_args(job.operands());
  args.allowed = strand_of(job.allowed, job.allowed.step());
  args.masked = job.masked_tokens();
  return args;
}

// Whether every row is known to have a shortlist, so that dispatches for the others can be left
// out.
bool all_rows_listed(const SampleJob& job) {
  Filters known{.temperature = 1,  // any but 0
                .top_k = job.options.known_top_k,
                .min_tokens = job.options.min_tokens,
                .order = job.options.order};
  return shortlist_size(known, uint32_t(job.logits.length())) != 0;
}

bool shields_tokens(const SampleJob& job) {
  return job.options.min_tokens > 1 && (job.min_p || job.top_p);
}

// The steps of sample.metal, and the scratch that they hand on.
class Sampler {
 public:
  Sampler(Planner& planner, const SampleJob& job)
      : planner_(planner),
        job_(job),
        args_(masked_row_args(job)),
        sample_(sample_args(job)),
        all_listed_(all_rows_listed(job)),
        maxima_(maxima_scratch(planner, args_)),
        search_(planner, job.logits, args_, maxima_,
                /*runs=*/!all_listed_ && (job.top_k || job.top_p || shields_tokens(job))) {
    static_assert(sizeof(Candidate<uint32_t>) == sizeof(uint64_t));
    span_tops_ = span_masses_ = planner.scratch_of<uint64_t>(args_.rows * args_.spans);
    states_ = planner.scratch_of<RowState>(args_.rows);
    int64_t longest_list = job.top_k ? std::min(args_.length, kLongestShortlist) : 0;
    lists_ = planner.scratch_of<uint32_t>(args_.rows * longest_list);
  }

  // A row that cannot be sampled sets `flag`.
  void add_row_states(Buffer flag) {
    per_span("find_span_tops")
        .output(0, span_tops_)
        .input(1, job_.logits)
        .constants(2, args_)
        .output(3, maxima_)
        .input(4, job_.allowed);
    search_.bind_for_clearing(per_row("init_row_states"), 11)
        .output(0, states_)
        .input(1, span_tops_)
        .constants(2, args_)
        .constants(3, sample_)
        .input(4, job_.temperature)
        .input(5, job_.top_k)
        .input(6, job_.top_p)
        .input(7, job_.min_p)
        .output(8, flag)
        .input(9, job_.logits)
        .input(10, job_.allowed);
  }

  void add_cuts() {
    if (job_.top_k) add_cut(kTopKSearch);
    if (shields_tokens(job_)) add_cut(kMinTokensSearch);
    if (job_.top_p) add_cut(kTopPSearch);
  }

  void add_removed_flags() { bind_kept_tokens(per_span("flag_removed")).output(0, job_.removed); }

  void add_span_masses() {
    bind_kept_tokens(per_span("weigh_kept")).output(0, span_masses_).input(6, maxima_);
  }

  void add_draw() {
    if (!all_listed_) add_span_masses();
    bind_kept_tokens(per_row("draw_tokens"))
        .output(0, job_.tokens)
        .input(6, span_masses_)
        .input(7, job_.key)
        .output(8, job_.logprobs)
        .input(9, lists_);
  }

  // The steps of verify.metal, once both samplers have their span masses. Without draft logits,
  // this sampler stands in for the draft's.
  void add_verification(const Sampler& draft) {
    Buffer residuals = planner_.scratch_of<uint64_t>(args_.rows * args_.spans);
    auto bind = [&](Launch launch) {
      return bind_kept_tokens(launch)
          .input(6, span_masses_)
          .input(7, job_.key)
          .input(8, job_.draft.tokens)
          .input(9, draft.job_.logits)
          .constants(10, draft.args_)
          .input(11, draft.states_)
          .constants(12, draft.sample_)
          .input(13, draft.span_masses_);
    };
    bind(planner_.per_span("verify", "weigh_residual", args_.spans, args_.rows))
        .output(0, residuals);
    bind(planner_.per_row("verify", "verify_tokens", args_.rows))
        .output(0, job_.tokens)
        .input(14, residuals)
        .output(15, planner_.fault_flag());
  }

 private:
  void add_cut(CutSearch which) {
    // A shortlist needs no passes, except that top-p in mlx-lm's order must weigh the whole row.
    bool weighs_whole_row = which == kTopPSearch && job_.options.order == FilterOrder::mlx_lm;
    uint32_t passes = !all_listed_ ? search_.passes() : weighs_whole_row ? 1 : 0;
    CutArgs cut{.search = which};
    for (; cut.pass < passes; ++cut.pass) {
      search_.bind(per_span("weigh_tokens"), cut)
          .input(7, states_)
          .constants(8, sample_)
          .output(9, span_masses_)
          .input(10, job_.allowed);
    }
    search_.bind(per_row("finish_cut"), cut)
        .output(7, states_)
        .constants(8, sample_)
        .input(9, span_masses_)
        .input(10, job_.allowed)
        .output(11, lists_);
  }

  Launch bind_kept_tokens(Launch launch) const {
    return launch.input(1, job_.logits)
        .constants(2, args_)
        .input(3, states_)
        .constants(4, sample_)
        .input(5, job_.allowed);
  }

  Launch per_span(const char* kernel) {
    return planner_.per_span("sample", kernel, args_.spans, args_.rows);
  }
  Launch per_row(const char* kernel) { return planner_.per_row("sample", kernel, args_.rows); }

  Planner& planner_;
  const SampleJob& job_;
  RowArgs args_;
  SampleArgs sample_;
  bool all_listed_;
  Buffer maxima_;
  ThresholdSearch search_;
  Buffer span_tops_, span_masses_;  // the same memory: the tops are read before a mass is written
  Buffer states_, lists_;
};

void add_verification(Planner& planner, const SampleJob& job, Sampler& target) {
  target.add_span_masses();
  if (!job.draft.logits) return target.add_verification(target);
  SampleJob draft_job = job.for_draft();
  Sampler draft(planner, draft_job);
  // A draft that cannot be sampled is no fault.
  draft.add_row_states(planner.scratch_of<uint32_t>(1));
  draft.add_cuts();
  draft.add_span_masses();
  target.add_verification(draft);
}

}  // namespace

void add(Planner& planner, const SampleJob& job) {
  require_supported(job.logits);
  Sampler sampler(planner, job);
  sampler.add_row_states(planner.fault_flag());
  sampler.add_cuts();
  if (job.removed) {
    sampler.add_removed_flags();
  } else if (job.draft.tokens) {
    add_verification(planner, job, sampler);
  } else {
    sampler.add_draw();
  }
}

}  // namespace mi::gpu
