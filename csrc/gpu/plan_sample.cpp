// Sample. See sample.metal.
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
                  .min_tokens = job.min_tokens,
                  .order = job.order,
                  .top_mass = top_mass(uint32_t(job.logits.length()))};
  OperandList operands = job.operands();
  for (int i = kLogits; i < kKey; ++i) args.present[i] = bool(*operands[i]);
  return args;
}

// Whether every row is known to have a shortlist, so that dispatches for the others can be left
// out.
bool all_rows_listed(const SampleJob& job) {
  Filters known{.temperature = 1,  // any but 0
                .top_k = job.known_top_k,
                .min_tokens = job.min_tokens,
                .order = job.order};
  return shortlist_size(known, uint32_t(job.logits.length())) != 0;
}

// The steps of sample.metal, and the scratch that they hand on.
class Sampler {
 public:
  Sampler(Planner& planner, const SampleJob& job)
      : planner_(planner),
        job_(job),
        args_(row_args(job.operands())),
        sample_(sample_args(job)),
        all_listed_(all_rows_listed(job)) {
    static_assert(sizeof(Candidate<uint32_t>) == sizeof(uint64_t));
    span_tops_ = span_masses_ = planner.scratch_of<uint64_t>(args_.rows * args_.spans);
    states_ = planner.scratch_of<RowState>(args_.rows);
    maxima_ = maxima_scratch(planner, args_);
    int64_t longest_list = job.top_k ? std::min(args_.length, kLongestShortlist) : 0;
    lists_ = planner.scratch_of<uint32_t>(args_.rows * longest_list);
  }

  void add_row_states() {
    per_span("find_span_tops")
        .output(0, span_tops_)
        .input(1, job_.logits)
        .constants(2, args_)
        .output(3, maxima_);
    per_row("init_row_states")
        .output(0, states_)
        .input(1, span_tops_)
        .constants(2, args_)
        .constants(3, sample_)
        .input(4, job_.temperature)
        .input(5, job_.top_k)
        .input(6, job_.top_p)
        .input(7, job_.min_p)
        .output(8, planner_.fault_flag())
        .input(9, job_.logits);
  }

  void add_cuts() {
    bool shields_tokens = job_.min_tokens > 1 && (job_.min_p || job_.top_p);
    if (!job_.top_k && !shields_tokens && !job_.top_p) return;
    ThresholdSearch search(planner_, job_.logits, args_);
    if (job_.top_k) add_cut(search, kTopKSearch);
    if (shields_tokens) add_cut(search, kMinTokensSearch);
    if (job_.top_p) add_cut(search, kTopPSearch);
  }

  void add_removed_flags() { bind_kept_tokens(per_span("flag_removed")).output(0, job_.removed); }

  void add_draw() {
    if (!all_listed_) bind_kept_tokens(per_span("weigh_kept")).output(0, span_masses_);
    bind_kept_tokens(per_row("draw_tokens"))
        .output(0, job_.tokens)
        .input(5, span_masses_)
        .input(6, job_.key)
        .output(7, job_.logprobs)
        .input(8, lists_);
  }

 private:
  void add_cut(const ThresholdSearch& search, CutSearch which) {
    // A shortlist needs no passes, except that top-p in mlx-lm's order must weigh the whole row.
    bool weighs_whole_row = which == kTopPSearch && job_.order == FilterOrder::mlx_lm;
    uint32_t passes = !all_listed_ ? search.passes() : weighs_whole_row ? 1 : 0;
    CutArgs cut{.search = which};
    for (; cut.pass < passes; ++cut.pass) {
      search.bind(per_span("weigh_tokens"), cut)
          .input(5, states_)
          .constants(6, sample_)
          .output(7, span_masses_);
    }
    search.bind(per_row("finish_cut"), cut)
        .output(5, states_)
        .constants(6, sample_)
        .input(7, span_masses_)
        .input(8, maxima_)
        .output(9, lists_);
  }

  Launch bind_kept_tokens(Launch launch) const {
    return launch.input(1, job_.logits).constants(2, args_).input(3, states_).constants(4, sample_);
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
  Buffer span_tops_, span_masses_;  // the same memory: the tops are read before a mass is written
  Buffer states_, maxima_, lists_;
};

}  // namespace

void add(Planner& planner, const SampleJob& job) {
  require_supported(job.logits);
  Sampler sampler(planner, job);
  sampler.add_row_states();
  sampler.add_cuts();
  if (job.removed) {
    sampler.add_removed_flags();
  } else {
    sampler.add_draw();
  }
}

}  // namespace mi::gpu
