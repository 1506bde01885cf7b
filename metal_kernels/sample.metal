// Sample. Each filter becomes a Cut, which says of any token whether it is kept, so nothing is
// sorted. The kernels hand on one RowState for each row.
//
//   1. find_span_tops   each span's largest key, and each bucket's (see maxima.h)
//   2. init_row_states  reads and checks a row's settings, finds its largest key, and clears its
//                       histograms
//   3. weigh_tokens     one pass of a threshold search for a filter's cut (see threshold.h)
//      finish_cut       ends that search, and stores the cut in the row's state
//   4. weigh_kept       the mass of the kept tokens in each span
//   5. draw_tokens      finds the token at which the masses reach a random share of their total
//
// Step 3 runs for top-k and top-p if the job has them, and for a min_tokens_to_keep above 1 if it
// has min-p or top-p. Min-p needs no search. A job that only filters ends with flag_removed, in
// place of steps 4 and 5. One with a draft goes on in verify.metal after step 4.
//
// Steps that read a whole row give a threadgroup to each of its spans, and the others one to the
// row. If a row's top-k is small, its finish_cut makes a shortlist (see shortlist.h). Later steps
// then read only the listed tokens, and weigh_tokens and weigh_kept have next to nothing to do.
#include "candidates.h"
#include "shortlist.h"
#include "token_masses.h"

using namespace mi;
using namespace operand::sample;

// The tokens among which top-p looks for its share.
inline Masses nucleus_masses(Row row, thread const RowState& state, constant SampleArgs& sample) {
  Cut<uint> candidates = finite_cut();
  if (sample.options.order == FilterOrder::transformers)
    candidates = stricter(candidates, state.cuts[kTopKSearch]);
  return masses_of(row, state, candidates, filter_scale(state.filters), sample);
}

// A job runs a search if any of its rows may need it. This says whether one row does.
inline bool needs_search(thread const RowState& state, uint search, uint vocabulary) {
  if (!is_valid(state) || state.filters.temperature == 0.0f) return false;
  if (search == kTopKSearch)
    return state.listed != 0 || top_k_count(state.filters, vocabulary) < vocabulary;
  return search == kMinTokensSearch || state.filters.top_p < 1.0f;
}

inline Target target_of(Filters filters, uint search, uint vocabulary) {
  // top_p in units of 2^-32, which must fit 32 bits: 0.99999994 is the last float below 1.
  if (search == kTopPSearch)
    return {ulong(clamp(filters.top_p, 0.0f, 0.99999994f) * 4294967296.0f), true};
  if (search == kTopKSearch) return {top_k_count(filters, vocabulary), false};
  return {min(uint(filters.min_tokens), vocabulary), false};
}

// Finds each span's largest key. Its `position` is the start of the first run that holds that key,
// and init_row_states finds the exact token.
kernel void find_span_tops(device Candidate<uint>* tops [[buffer(0)]],
                           const device char* logits [[buffer(1)]],
                           constant RowArgs& args [[buffer(2)]], device uint* maxima [[buffer(3)]],
                           const device char* allowed [[buffer(4)]],
                           uint2 group [[threadgroup_position_in_grid]],
                           uint tid [[thread_index_in_threadgroup]]) {
  threadgroup Candidate<uint> totals[kSimdgroups];
  Row row = row_at(logits, allowed, args, group.y);
  Candidate<uint> top = Best<uint>::none();
  maxima += maxima_before(args, group.y);
  for (uint tile = group.x * args.span; tile < span_end(args, group.x); tile += kTile) {
    uint first = tile + tid * kRun;
    Candidate<uint> mine = {store_maxima<uint>(keys_at<uint, kRun>(row, first), maxima, first),
                            first};
    top = Best<uint>::combine(top, mine);
  }
  top = group_fold<Best<uint>>(top, totals, tid);
  if (tid == 0) tops[long(group.y) * args.spans + group.x] = top;
}

kernel void init_row_states(
    device RowState* states [[buffer(0)]], const device Candidate<uint>* tops [[buffer(1)]],
    constant RowArgs& args [[buffer(2)]], constant SampleArgs& sample [[buffer(3)]],
    const device char* temperature [[buffer(4)]], const device char* top_k [[buffer(5)]],
    const device char* top_p [[buffer(6)]], const device char* min_p [[buffer(7)]],
    device atomic_uint* flag [[buffer(8)]], const device char* logits [[buffer(9)]],
    const device char* allowed [[buffer(10)]], device atomic_uint* histograms [[buffer(11)]],
    constant uint& passes [[buffer(12)]], uint2 group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup Candidate<uint> totals[kSimdgroups];
  long row = group.y;
  clear_histograms(histograms + row * passes * kHistogramWords, passes, tid);
  Candidate<uint> top = Best<uint>::none();
  if (tid < args.spans) top = tops[row * args.spans + tid];
  top = group_fold<Best<uint>>(top, totals, tid);
  if (tid != 0) return;
  Locations<kOperandCount> at = locate<kOperandCount>(args.walk, row);
  // The settings that are left out change nothing.
  Filters filters = {1.0f, 0, 1.0f, 0.0f, sample.options.min_tokens, sample.options.order};
  if (sample.present[kTemperature] != 0)
    filters.temperature = load_as<float>(temperature + at.of[kTemperature]);
  if (sample.present[kTopK] != 0) filters.top_k = load_as<int>(top_k + at.of[kTopK]);
  if (sample.present[kTopP] != 0) filters.top_p = load_as<float>(top_p + at.of[kTopP]);
  if (sample.present[kMinP] != 0) filters.min_p = load_as<float>(min_p + at.of[kMinP]);

  // Until a search says otherwise, top-k and top-p keep every finite logit, and min_tokens_to_keep
  // shields only the likeliest tokens.
  RowState state = {filters, top.key, 0, {}};
  state.cuts[kTopKSearch] = finite_cut();
  state.cuts[kMinTokensSearch].key = top.key;
  state.cuts[kMinTokensSearch].last = kAllTies;
  state.cuts[kTopPSearch] = finite_cut();
  if (filters.temperature == 0.0f) {
    // A greedy row keeps only its first likeliest token, and needs no search.
    while (key_at<uint>(row_at(logits, allowed, args, row), top.position) != top.key)
      ++top.position;
    state.cuts[kTopKSearch].key = top.key;
    state.cuts[kTopKSearch].last = top.position;
  } else {
    state.listed = shortlist_size(filters, args.length);
  }
  states[row] = state;
  if (!is_valid(state)) raise_flag(flag);
}

kernel void weigh_tokens(
    device atomic_uint* histograms [[buffer(0)]], device Progress* progress [[buffer(1)]],
    const device char* logits [[buffer(2)]], constant RowArgs& args [[buffer(3)]],
    constant CutArgs& cut_args [[buffer(4)]], device uint* span_bins [[buffer(5)]],
    device uint* maxima [[buffer(6)]], const device RowState* states [[buffer(7)]],
    constant SampleArgs& sample [[buffer(8)]], device ulong* span_masses [[buffer(9)]],
    const device char* allowed [[buffer(10)]], uint2 group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup atomic_uint bins[kHistogramWords];
  threadgroup SearchNotes notes;
  threadgroup RowState shared_state;
  RowState state = read_once(states + group.y, &shared_state, tid);
  if (!needs_search(state, cut_args.search, args.length)) return;
  Counting tokens = {row_at(logits, allowed, args, group.y)};
  Masses masses = nucleus_masses(tokens.row, state, sample);
  if (state.listed != 0) {
    // A shortlist needs no histograms. But in mlx-lm's order, top-p takes its share of the whole
    // row's mass, which the first pass finds.
    if (cut_args.search == kTopPSearch && cut_args.pass == 0 &&
        sample.options.order == FilterOrder::mlx_lm) {
      ulong mass = weigh_own_span(masses, no_floor(), notes.sums, group.x, tid);
      if (tid == 0) span_masses[long(group.y) * args.spans + group.x] = mass;
    }
    return;
  }
  SearchMemory memory = {histograms, span_bins, progress, &notes};
  memory = for_row(memory, args, group.y);
  maxima += maxima_before(args, group.y);
  Target target = target_of(state.filters, cut_args.search, args.length);
  if (cut_args.search == kTopPSearch) {
    weigh_span<uint>(masses, memory, maxima, false, cut_args.pass, target, bins, group.x, tid);
  } else {
    weigh_span<uint>(tokens, memory, maxima, false, cut_args.pass, target, bins, group.x, tid);
  }
}

// A token of a shortlist. Threads beyond its end hold one that no cut keeps.
struct Token {
  uint position;
  uint key;
};

inline Token listed_token(Row row, const device uint* list, uint listed, uint tid) {
  if (tid >= listed) return {0, 0};
  return {list[tid], key_at<uint>(row, list[tid])};
}

inline long lists_before(constant RowArgs& args, long row) {
  return row * min(args.length, uint(kLongestShortlist));
}

kernel void finish_cut(
    device atomic_uint* histograms [[buffer(0)]], device Progress* progress [[buffer(1)]],
    const device char* logits [[buffer(2)]], constant RowArgs& args [[buffer(3)]],
    constant CutArgs& cut_args [[buffer(4)]], device uint* span_bins [[buffer(5)]],
    device uint* maxima [[buffer(6)]], device RowState* states [[buffer(7)]],
    constant SampleArgs& sample [[buffer(8)]], const device ulong* span_masses [[buffer(9)]],
    const device char* allowed [[buffer(10)]], device uint* lists [[buffer(11)]],
    uint2 group [[threadgroup_position_in_grid]], uint tid [[thread_index_in_threadgroup]]) {
  threadgroup SearchNotes notes;
  threadgroup uint list[kLongestShortlist];
  threadgroup uint totals[kSimdgroups];
  threadgroup ListEntry<uint, ulong> entries[kThreads];
  threadgroup RowState shared_state;
  RowState state = read_once(states + group.y, &shared_state, tid);
  if (!needs_search(state, cut_args.search, args.length)) return;
  Row row = row_at(logits, allowed, args, group.y);
  Target target = target_of(state.filters, cut_args.search, args.length);
  device Cut<uint>* result = &states[group.y].cuts[cut_args.search];
  if (state.listed == 0) {
    SearchMemory memory = {histograms, span_bins, progress, &notes};
    finish_search<uint>(row, for_row(memory, args, group.y), args, target, result, tid);
    return;
  }

  // Top-k makes the shortlist, and the later searches read it.
  lists += lists_before(args, group.y);
  if (cut_args.search == kTopKSearch) {
    shortlist<uint>(row, maxima + maxima_before(args, group.y), state.listed, list, totals, tid);
    if (tid < state.listed) lists[tid] = list[tid];
  }
  // Each thread weighs one listed token. The cut is at the token where, from the likeliest down,
  // the weights reach the target.
  Token token = listed_token(row, lists, state.listed, tid);
  ulong mine = 1;
  ulong wanted = min(uint(target.amount), state.listed);
  if (target.is_share) {
    Masses masses = nucleus_masses(row, state, sample);
    mine = weight(masses, token.key, token.position);
    ulong total =
        sample.options.order == FilterOrder::mlx_lm
            ? sum_of(span_masses + long(group.y) * args.spans, args.spans, notes.sums, tid)
            : group_total(mine, notes.sums, tid);
    wanted = wanted_weight(target, total);
  }
  if (crosses(weight_ahead<uint, ulong>(token.key, mine, state.listed, entries, tid), mine,
              wanted)) {
    result->key = token.key;
    result->last = target.is_share ? kAllTies : token.position;
  }
}

kernel void flag_removed(
    device char* removed [[buffer(0)]], const device char* logits [[buffer(1)]],
    constant RowArgs& args [[buffer(2)]], const device RowState* states [[buffer(3)]],
    constant SampleArgs& sample [[buffer(4)]], const device char* allowed [[buffer(5)]],
    uint2 group [[threadgroup_position_in_grid]], uint tid [[thread_index_in_threadgroup]]) {
  threadgroup RowState shared_state;
  RowState state = read_once(states + group.y, &shared_state, tid);
  Masses kept = kept_masses(row_at(logits, allowed, args, group.y), state, sample);
  for (uint first = group.x * args.span + tid * kRun; first < span_end(args, group.x);
       first += kTile) {
    KeyRun<uint, kRun> keys = keys_at<uint, kRun>(kept.row, first);
    Run<uint, kRun> flags;
    MI_UNROLL for (uint j = 0; j < kRun; ++j) {
      flags.of[j] = uint(is_valid(state) && !keeps(kept.cut, keys.of[j], first + j));
    }
    store_values(removed, sample.removed, long(group.y) * args.length + first, keys.present, flags);
  }
}

kernel void weigh_kept(
    device ulong* span_masses [[buffer(0)]], const device char* logits [[buffer(1)]],
    constant RowArgs& args [[buffer(2)]], const device RowState* states [[buffer(3)]],
    constant SampleArgs& sample [[buffer(4)]], const device char* allowed [[buffer(5)]],
    const device uint* maxima [[buffer(6)]], uint2 group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup ulong sums[kSimdgroups];
  threadgroup RowState shared_state;
  RowState state = read_once(states + group.y, &shared_state, tid);
  // A draw from a shortlist needs no spans.
  if (!is_valid(state) || (state.listed != 0 && sample.present[kDraftTokens] == 0)) return;
  Masses kept = kept_masses(row_at(logits, allowed, args, group.y), state, sample);
  Floor<uint> lowest = {maxima + maxima_before(args, group.y), kept.cut.key};
  // Without a filter, nearly every bucket has to be read.
  if (lowest.key == finite_cut().key) lowest = no_floor();
  ulong mass = weigh_own_span(kept, lowest, sums, group.x, tid);
  if (tid == 0) span_masses[long(group.y) * args.spans + group.x] = mass;
}

kernel void draw_tokens(
    device uint* tokens [[buffer(0)]], const device char* logits [[buffer(1)]],
    constant RowArgs& args [[buffer(2)]], const device RowState* states [[buffer(3)]],
    constant SampleArgs& sample [[buffer(4)]], const device char* allowed [[buffer(5)]],
    const device ulong* span_masses [[buffer(6)]], const device char* random_keys [[buffer(7)]],
    device float* logprobs [[buffer(8)]], const device uint* lists [[buffer(9)]],
    uint2 group [[threadgroup_position_in_grid]], uint tid [[thread_index_in_threadgroup]]) {
  threadgroup ulong sums[kSimdgroups];
  threadgroup Progress chosen;
  threadgroup RowState shared_state;
  RowState state = read_once(states + group.y, &shared_state, tid);
  if (!is_valid(state)) {
    tokens[group.y] = sample.options.fill;
    logprobs[group.y] = 0.0f;
    return;
  }
  Masses kept = kept_masses(row_at(logits, allowed, args, group.y), state, sample);
  // A thread brings the mass of one listed token, or without a shortlist that of one span.
  Token listed = listed_token(kept.row, lists + lists_before(args, group.y), state.listed, tid);
  ulong mine = weight(kept, listed.key, listed.position);
  if (state.listed == 0 && tid < args.spans) mine = span_masses[long(group.y) * args.spans + tid];
  Prefix<ulong> prefix = group_sum(mine, sums, tid);
  ulong total = prefix.total;

  ulong wanted = random_share(total, random_for_row(random_keys, args, sample, group.y));
  uint token = crosses(prefix.before, mine, wanted) ? listed.position : kNoToken;
  if (state.listed == 0) token = find_crossing<uint>(kept, args, mine, wanted, sums, &chosen, tid);
  if (token == kNoToken) return;  // another thread has it
  tokens[group.y] = token;
  logprobs[group.y] =
      relative_logit(float_of(key_at<uint>(kept.row, token)), kept.top, kept.scale) -
      math::log(float(total) / kept.top_mass);
}
