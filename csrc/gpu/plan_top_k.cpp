// TopK and TopLogprobs. See top_k.metal and top_logprobs.metal.
#include "gpu/plan_cuts.h"
#include "gpu/plan_sort.h"

namespace mi::gpu {

namespace {

// Keys by which the best entry is the largest.
RowArgs args_with_best_as_largest(const TopKJob& job) {
  return row_args({&job.x}, /*flips=*/!job.largest);
}

CutArgs cut_args(const TopKJob& job) { return {.k = uint32_t(job.k), .partition = job.partition}; }

// A simdgroup holds a row, and takes its best remaining entry k times.
void add_picks(Planner& planner, const TopKJob& job) {
  RowArgs args = args_with_best_as_largest(job);
  planner.per_thread(key_library("top_k", job.x.type), "pick_winners", args.rows * kSimdWidth)
      .output(0, job.out)
      .input(1, job.x)
      .constants(2, args)
      .constants(3, cut_args(job));
}

// Sorts whole rows, by keys of which the best is the smallest.
void add_whole_sort(Planner& planner, const TopKJob& job) {
  RowArgs args = row_args({&job.x}, /*flips=*/job.largest);
  Buffer keys = add_keys(planner, job.x, args);
  add_sort_of_keys(planner, job.x.type, keys, {}, job.out, args.rows, args.length);
}

// A threadgroup lists a row's winners and ranks them.
void add_shortlist(Planner& planner, const TopKJob& job, Buffer maxima) {
  std::string library = key_library("top_k", job.x.type);
  RowArgs args = args_with_best_as_largest(job);
  if (!maxima && args.length > kLongestThreadgroupRow) {
    maxima = maxima_scratch(planner, args);
    planner.per_span(library, "find_maxima", ceil_div(args.length, kTile), args.rows)
        .output(0, maxima)
        .input(1, job.x)
        .constants(2, args);
  }
  planner.per_row(library, "list_winners", args.rows)
      .output(0, job.out)
      .input(1, job.x)
      .constants(2, args)
      .constants(3, cut_args(job))
      .input(4, maxima);
}

// Finds the cut at each row's k-th best entry, compacts the entries that it keeps, and sorts those
// unless a partition is enough.
void add_threshold_search(Planner& planner, const TopKJob& job) {
  std::string library = key_library("top_k", job.x.type);
  RowArgs args = args_with_best_as_largest(job);
  // This has room for the cuts of keys of either width.
  Buffer cuts = planner.scratch_of<Cut<uint64_t>>(args.rows);
  Buffer counts = planner.scratch_of<uint32_t>(args.rows * args.spans);

  ThresholdSearch search(planner, job.x, args);
  CutArgs cut = cut_args(job);
  for (; cut.pass < search.passes(); ++cut.pass)
    search.bind(planner.per_span(library, "count_keys", args.spans, args.rows), cut);
  search.bind(planner.per_row(library, "finish_cut", args.rows), cut).output(5, cuts);

  planner.per_span(library, "count_winners", args.spans, args.rows)
      .output(0, counts)
      .input(1, job.x)
      .constants(2, args)
      .input(3, cuts);
  int64_t to_sort = job.partition ? 0 : job.out.size();
  Buffer keys = planner.scratch(to_sort * width_of(key_type(job.x.type)));
  Buffer winners = job.partition ? buffer_of(job.out) : planner.scratch_of<uint32_t>(to_sort);
  planner.per_span(library, "write_winners", args.spans, args.rows)
      .output(0, winners)
      .input(1, job.x)
      .constants(2, args)
      .input(3, cuts)
      .input(4, counts)
      .constants(5, cut_args(job))
      .output(6, keys);
  if (!job.partition)
    add_sort_of_keys(planner, job.x.type, keys, winners, job.out, args.rows, job.k);
}

// `maxima` holds those of the rows' buckets, if an earlier dispatch has found them.
void add_winners(Planner& planner, const TopKJob& job, Buffer maxima) {
  if (job.out.size() == 0) return;
  int64_t length = job.x.length();
  // Picks and shortlists give only the winners, and a partition needs the other entries too.
  if (!job.partition && length <= kLongestSimdgroupRow && job.k <= kSimdWidth) {
    add_picks(planner, job);
  } else if (length <= kLongestRankedRow) {
    add_whole_sort(planner, job);
  } else if (!job.partition && fits_shortlist(uint32_t(job.k), uint32_t(length))) {
    add_shortlist(planner, job, maxima);
  } else {
    add_threshold_search(planner, job);
  }
}

}  // namespace

void add(Planner& planner, const TopKJob& job) {
  require_supported(job.x);
  add_winners(planner, job, /*maxima=*/{});
}

void add(Planner& planner, const TopLogprobsJob& job) {
  require_supported(job.logits);
  if (job.ids.size() == 0) return;
  RowArgs args = row_args(job.operands());
  TopLogprobsArgs top{.likeliest = uint32_t(job.likeliest()),
                      .has_tokens = bool(job.tokens),
                      .token_type = job.tokens.type,
                      .tiles = uint32_t(ceil_div(args.length, kTile))};
  Buffer maxima = maxima_scratch(planner, args);
  Buffer tile_masses = planner.scratch_of<TileMass>(args.rows * top.tiles);
  planner.per_span("top_logprobs", "weigh_tiles", top.tiles, args.rows)
      .output(0, tile_masses)
      .input(1, job.logits)
      .constants(2, args)
      .constants(3, top)
      .output(4, maxima);

  Buffer winners = planner.scratch_of<uint32_t>(args.rows * top.likeliest);
  Tensor layout{.shape = {args.rows, job.likeliest()}, .strides = {job.likeliest(), 1}};
  TopKJob search{.x = job.logits,
                 .out = view_of(winners, Type::u32, layout),
                 .k = job.likeliest(),
                 .largest = true};
  add_winners(planner, search, maxima);

  planner.per_row("top_logprobs", "write_logprobs", args.rows)
      .output(0, job.logprobs)
      .input(1, job.logits)
      .constants(2, args)
      .constants(3, top)
      .input(4, tile_masses)
      .input(5, winners)
      .input(6, job.tokens)
      .output(7, job.ids)
      .output(8, planner.fault_flag());
}

}  // namespace mi::gpu
