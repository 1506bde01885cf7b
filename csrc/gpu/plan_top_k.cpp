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
  add_short_sort(planner, job.x, row_args({&job.x}, /*flips=*/job.largest), job.out);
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

// Puts the `winners` of each row into `job.out`, in the order of their `keys`.
void add_sort_of_winners(Planner& planner, const TopKJob& job, Buffer keys, Buffer winners) {
  Tensor rows = view_of(keys, key_type(job.x.type), job.out);
  RowArgs args = row_args({&rows});
  if (job.k <= kTile) {
    add_short_sort(planner, rows, args, job.out, /*gives_values=*/false, winners);
  } else {
    add_sort_of_keys(planner, job.x.type, keys, winners, job.out, args.rows, job.k);
  }
}

// Finds each row's k-th best key, compacts the entries that win, and sorts those unless a partition
// is enough.
void add_threshold_search(Planner& planner, const TopKJob& job) {
  std::string library = key_library("top_k", job.x.type);
  RowArgs args = args_with_best_as_largest(job);
  Buffer maxima = maxima_scratch(planner, args);
  Buffer counts = planner.scratch_of<uint64_t>(args.rows * args.spans);
  auto per_span = [&](const char* kernel) {
    return planner.per_span(library, kernel, args.spans, args.rows);
  };

  ThresholdSearch search(planner, job.x, args, maxima);
  search.bind_for_clearing(planner.per_row(library, "clear_counts", args.rows), 0);
  CutArgs cut = cut_args(job);
  for (; cut.pass < search.passes(); ++cut.pass) search.bind(per_span("count_keys"), cut);
  search.bind(per_span("count_winners"), cut).output(7, counts);

  int64_t to_sort = job.partition ? 0 : job.out.size();
  Buffer keys = planner.scratch(to_sort * width_of(key_type(job.x.type)));
  Buffer winners = job.partition ? buffer_of(job.out) : planner.scratch_of<uint32_t>(to_sort);
  per_span("write_winners")
      .output(0, winners)
      .input(1, search.progress())
      .input(2, job.x)
      .constants(3, args)
      .constants(4, cut)
      .output(5, keys)
      .input(6, maxima)
      .input(7, counts);
  if (!job.partition) add_sort_of_winners(planner, job, keys, winners);
}

// `maxima` holds those of the rows' buckets, if an earlier dispatch has found them.
void add_winners(Planner& planner, const TopKJob& job, Buffer maxima) {
  if (job.out.size() == 0) return;
  int64_t length = job.x.length();
  // Picks and shortlists give only the winners, and a partition needs the other entries too.
  bool fits_simdgroup = length <= kLongestSimdgroupRow;
  if (!job.partition && fits_simdgroup && job.k <= kSimdWidth) {
    add_picks(planner, job);
  } else if (!job.partition && !fits_simdgroup &&
             fits_shortlist(uint32_t(job.k), uint32_t(length))) {
    add_shortlist(planner, job, maxima);
  } else if (length <= kTile) {
    add_whole_sort(planner, job);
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
