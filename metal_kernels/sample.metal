// Sample. A row spreads over many threadgroups in every dispatch that reads all of it.
#include "threshold.h"

using namespace mi;

enum Operand { kLogits, kTemperature, kTopK, kTopP, kMinP, kKey };

// What is known of a row so far.
struct RowState {
  Filters filters;
  uint top;
  Cut<uint> cuts[kSearches];
};

inline bool is_valid(thread const RowState& state) {
  return are_valid(state.filters) && can_be_sampled(state.top);
}

// Weighs each token that `cut` keeps by its probability.
struct Masses {
  Row row;
  Cut<uint> cut;
  float top;
  float scale;
  float unit;
};

inline ulong weight(thread const Masses& masses, uint key, uint position) {
  if (!keeps(masses.cut, key, position)) return 0;
  return ulong(precise::exp(relative_logit(float_of(key), masses.top, masses.scale)) * masses.unit);
}

// A row that cannot be sampled has no mass.
inline Masses masses_of(Row row, thread const RowState& state, constant SampleArgs& sample,
                        Cut<uint> cut, float scale) {
  if (!is_valid(state)) cut = {kNanKey, 0};
  return {row, cut, float_of(state.top), scale, sample.mass_scale};
}

inline Masses kept_masses(Row row, thread const RowState& state, constant SampleArgs& sample) {
  Cut<uint> cut = final_cut(state.filters, float_of(state.top), state.cuts[kTopKSearch],
                            state.cuts[kTopPSearch], state.cuts[kLeastSearch]);
  return masses_of(row, state, sample, cut, draw_scale(state.filters));
}

inline Target target_of(Filters filters, uint search, uint vocabulary) {
  if (search == kTopPSearch)
    return {ulong(clamp(filters.top_p, 0.0f, 0.99999994f) * 4294967296.0f), true};
  return {search == kTopKSearch ? top_k_count(filters, vocabulary) : uint(filters.min_tokens),
          false};
}

// Each span's largest key, and the first position that holds it.
struct Largest {
  using State = Pair<uint, uint>;
  static inline State combine(State a, State b) {
    return b.first > a.first || (b.first == a.first && b.second < a.second) ? b : a;
  }
};

kernel void find_span_tops(device Largest::State* tops [[buffer(0)]],
                           const device char* logits [[buffer(1)]],
                           constant RowArgs& args [[buffer(2)]],
                           uint2 group [[threadgroup_position_in_grid]],
                           uint tid [[thread_index_in_threadgroup]]) {
  threadgroup Largest::State totals[kSimdgroups];
  Row row = row_at(logits, args, group.y);
  Largest::State top = {0, 0};
  for (uint i = group.x * args.span + tid; i < span_end(args, group.x); i += kThreads) {
    top = Largest::combine(top, {load_key<uint>(row.data, args.data, i), i});
  }
  top = group_scan<Largest>(top, top, totals, tid).total;
  if (tid == 0) tops[long(group.y) * args.spans + group.x] = top;
}

kernel void open_rows(
    device RowState* states [[buffer(0)]], const device Largest::State* tops [[buffer(1)]],
    constant RowArgs& args [[buffer(2)]], constant SampleArgs& sample [[buffer(3)]],
    const device char* temperature [[buffer(4)]], const device char* top_k [[buffer(5)]],
    const device char* top_p [[buffer(6)]], const device char* min_p [[buffer(7)]],
    device atomic_uint* flag [[buffer(8)]], uint2 group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  long row = thread_number(group, tid);
  if (row >= args.count) return;
  Offsets<5> at = locate<5>(args.rows, row);
  Filters filters = {1.0f, 0, 1.0f, 0.0f, sample.min_tokens, sample.order};
  if (sample.present[kTemperature] != 0)
    filters.temperature = load_as<float>(temperature + at.of[kTemperature]);
  if (sample.present[kTopK] != 0) filters.top_k = load_as<int>(top_k + at.of[kTopK]);
  if (sample.present[kTopP] != 0) filters.top_p = load_as<float>(top_p + at.of[kTopP]);
  if (sample.present[kMinP] != 0) filters.min_p = load_as<float>(min_p + at.of[kMinP]);
  Largest::State top = {0, 0};
  for (uint span = 0; span < args.spans; ++span) {
    Largest::State next = tops[row * args.spans + span];
    top = Largest::combine(top, next);
  }
  // A temperature of 0 needs no search.
  RowState state = {filters, top.first, {finite_cut(), {top.first, kAllTies}, finite_cut()}};
  if (filters.temperature == 0.0f) state.cuts[kTopKSearch] = {top.first, top.second};
  states[row] = state;
  if (!is_valid(state)) raise_flag(flag);
}

kernel void weigh_tokens(device ulong* histograms [[buffer(0)]],
                         device Progress* progress [[buffer(1)]],
                         const device char* data [[buffer(2)]],
                         constant RowArgs& args [[buffer(3)]], constant CutArgs& cut [[buffer(4)]],
                         const device RowState* states [[buffer(5)]],
                         constant SampleArgs& sample [[buffer(6)]],
                         uint2 group [[threadgroup_position_in_grid]],
                         uint tid [[thread_index_in_threadgroup]]) {
  threadgroup atomic_uint bins[2 * kBins];
  threadgroup ulong sums[kSimdgroups];
  threadgroup Progress chosen;
  SearchMemory memory = for_row({histograms, progress, sums, &chosen}, args, group.y);
  RowState state = states[group.y];
  Counting tokens = {row_at(data, args, group.y)};
  Target target = target_of(state.filters, cut.search, args.length);
  if (cut.search != kTopPSearch) {
    weigh_span<uint>(tokens, memory, args, cut.pass, target, bins, group.x, tid);
    return;
  }
  Cut<uint> candidates = finite_cut();
  if (sample.order == FilterOrder::transformers)
    candidates = stricter(candidates, state.cuts[kTopKSearch]);
  Masses masses = masses_of(tokens.row, state, sample, candidates, filter_scale(state.filters));
  weigh_span<uint>(masses, memory, args, cut.pass, target, bins, group.x, tid);
}

kernel void finish_cut(device ulong* histograms [[buffer(0)]],
                       device Progress* progress [[buffer(1)]],
                       const device char* data [[buffer(2)]], constant RowArgs& args [[buffer(3)]],
                       constant CutArgs& cut [[buffer(4)]], device RowState* states [[buffer(5)]],
                       uint2 group [[threadgroup_position_in_grid]],
                       uint tid [[thread_index_in_threadgroup]]) {
  threadgroup ulong sums[kSimdgroups];
  threadgroup Progress chosen;
  Filters filters = states[group.y].filters;
  if (cut.search == kTopPSearch && filters.top_p == 1.0f) return;
  finish_search<uint>(
      row_at(data, args, group.y), for_row({histograms, progress, sums, &chosen}, args, group.y),
      args, target_of(filters, cut.search, args.length), states[group.y].cuts + cut.search, tid);
}

kernel void flag_removed(device uchar* removed [[buffer(0)]],
                         const device char* logits [[buffer(1)]],
                         constant RowArgs& args [[buffer(2)]],
                         const device RowState* states [[buffer(3)]],
                         constant SampleArgs& sample [[buffer(4)]],
                         uint2 group [[threadgroup_position_in_grid]],
                         uint tid [[thread_index_in_threadgroup]]) {
  RowState state = states[group.y];
  Masses kept = kept_masses(row_at(logits, args, group.y), state, sample);
  for (uint i = group.x * args.span + tid; i < span_end(args, group.x); i += kThreads) {
    removed[long(group.y) * args.length + i] =
        uchar(is_valid(state) && !keeps(kept.cut, key_at<uint>(kept.row, i), i));
  }
}

kernel void weigh_kept(device ulong* span_masses [[buffer(0)]],
                       const device char* logits [[buffer(1)]],
                       constant RowArgs& args [[buffer(2)]],
                       const device RowState* states [[buffer(3)]],
                       constant SampleArgs& sample [[buffer(4)]],
                       uint2 group [[threadgroup_position_in_grid]],
                       uint tid [[thread_index_in_threadgroup]]) {
  threadgroup ulong sums[kSimdgroups];
  RowState state = states[group.y];
  Masses kept = kept_masses(row_at(logits, args, group.y), state, sample);
  ulong mass = 0;
  for (uint i = group.x * args.span + tid; i < span_end(args, group.x); i += kThreads) {
    mass += weight(kept, key_at<uint>(kept.row, i), i);
  }
  mass = group_sum(mass, sums, tid).total;
  if (tid == 0) span_masses[long(group.y) * args.spans + group.x] = mass;
}

kernel void draw_tokens(device uint* tokens [[buffer(0)]], const device char* logits [[buffer(1)]],
                        constant RowArgs& args [[buffer(2)]],
                        const device RowState* states [[buffer(3)]],
                        constant SampleArgs& sample [[buffer(4)]],
                        const device ulong* span_masses [[buffer(5)]],
                        const device char* keys [[buffer(6)]], device float* logprobs [[buffer(7)]],
                        uint2 group [[threadgroup_position_in_grid]],
                        uint tid [[thread_index_in_threadgroup]]) {
  threadgroup ulong sums[kSimdgroups];
  RowState state = states[group.y];
  if (!is_valid(state)) {
    tokens[group.y] = 0;
    logprobs[group.y] = as_type<float>(uint(fault_bits(Type::f32)));
    return;
  }
  Masses kept = kept_masses(row_at(logits, args, group.y), state, sample);
  span_masses += long(group.y) * args.spans;
  ulong total = sum_of(span_masses, args.spans, sums, tid);
  const device char* key = keys + locate<6>(args.rows, group.y).of[kKey];
  ulong random = random_bits(load_as<uint>(key), load_as<uint>(key + sample.key_step));
  ulong wanted = share_of(total, uint(random >> 32)) + (share_of(total, uint(random)) >> 32) + 1;
  uint token = find_crossing<uint>(kept, args, span_masses, 1, wanted, sums, tid);
  if (token == kAllTies) return;
  tokens[group.y] = token;
  logprobs[group.y] =
      relative_logit(float_of(key_at<uint>(kept.row, token)), kept.top, kept.scale) -
      precise::log(float(total) / kept.unit);
}
