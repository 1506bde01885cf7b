// A token's mass is its probability relative to the likeliest token's, times `top_mass`. Masses are
// integers, so that their sums do not depend on the order of addition.
#pragma once

#include "threshold.h"

namespace mi {

inline bool is_valid(thread const RowState& state) {
  return are_valid(state.filters) && can_be_sampled(state.top);
}

// A Source that weighs each token that `cut` keeps by its mass.
struct Masses {
  Row row;
  Cut<uint> cut;
  float top;    // the largest logit
  float scale;  // the factor on the logits
  float top_mass;
};

inline ulong weight(thread const Masses& masses, uint key, uint position) {
  if (!keeps(masses.cut, key, position)) return 0;
  return ulong(math::exp(relative_logit(float_of(key), masses.top, masses.scale)) *
               masses.top_mass);
}

inline Masses masses_of(Row row, thread const RowState& state, Cut<uint> cut, float scale,
                        constant SampleArgs& sample) {
  return {row, cut, float_of(state.top), scale, sample.top_mass};
}

// The tokens that pass all filters, as a draw weighs them.
inline Masses kept_masses(Row row, thread const RowState& state, constant SampleArgs& sample) {
  Cut<uint> cut = final_cut(state.filters, float_of(state.top), state.cuts[kTopKSearch],
                            state.cuts[kTopPSearch], state.cuts[kMinTokensSearch]);
  return masses_of(row, state, cut, draw_scale(state.filters), sample);
}

// `source` gives no weight to a key below the floor.
template <typename Source>
inline ulong weigh_own_span(thread const Source& source, Floor<uint> lowest,
                            threadgroup ulong* sums, uint span, uint tid) {
  constant RowArgs& args = *source.row.args;
  ulong mass = 0;
  for (uint tile = span * args.span; tile < span_end(args, span); tile += kTile) {
    uint first = tile + tid * kRun;
    mass += weigh_run<uint>(source, keys_from(lowest, source.row, first), first);
  }
  return group_total(mass, sums, tid);
}

inline Floor<uint> no_floor() { return {nullptr, 0}; }

inline ulong random_for_row(const device char* random_keys, constant RowArgs& args,
                            constant SampleArgs& sample, long row) {
  const device char* key = random_keys + location_of(args.walk, operand::sample::kKey, row);
  return random_bits(load_as<uint>(key), load_as<uint>(key + sample.key_step));
}

// total * random / 2^64, counted from 1.
inline ulong random_share(ulong total, ulong random) {
  return share_of(total, uint(random >> 32)) + (share_of(total, uint(random)) >> 32) + 1;
}

}  // namespace mi
