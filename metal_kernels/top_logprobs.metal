// TopLogprobs. For a few tokens of a row, only the first step reads all of it.
//
//   1. weigh_tiles     each tile's TileMass, and the maxima that a shortlist needs
//   2. top_k.metal     finds the likeliest tokens
//   3. write_logprobs  adds up the tiles, and writes each token with its log-probability
#include "shortlist.h"

using namespace mi;
using namespace operand::top_logprobs;

// The probability of the logit with this key, relative to that of the logit with key `top`.
inline float relative_probability(uint key, uint top) {
  return key == 0 ? 0.0f : math::exp(relative_logit(float_of(key), float_of(top), 1.0f));
}

kernel void weigh_tiles(device TileMass* tiles [[buffer(0)]],
                        const device char* logits [[buffer(1)]],
                        constant RowArgs& args [[buffer(2)]],
                        constant TopLogprobsArgs& top_args [[buffer(3)]],
                        device uint* maxima [[buffer(4)]],
                        uint2 group [[threadgroup_position_in_grid]],
                        uint tid [[thread_index_in_threadgroup]]) {
  threadgroup uint tops[kSimdgroups];
  threadgroup float sums[kSimdgroups];
  uint first = group.x * kTile + tid * kRun;
  KeyRun<uint, kRun> keys = keys_at<uint, kRun>(row_at(logits, args, group.y), first);
  uint mine = store_maxima<uint>(keys, maxima + maxima_before(args, group.y), first);
  TileMass tile = {group_fold<Max<uint>>(mine, tops, tid), 0.0f};
  MI_UNROLL for (int j = 0; j < kRun; ++j) tile.mass += relative_probability(keys.of[j], tile.top);
  tile.mass = group_total(tile.mass, sums, tid);
  if (tid == 0) tiles[long(group.y) * top_args.tiles + group.x] = tile;
}

kernel void write_logprobs(
    device float* logprobs [[buffer(0)]], const device char* logits [[buffer(1)]],
    constant RowArgs& args [[buffer(2)]], constant TopLogprobsArgs& top_args [[buffer(3)]],
    const device TileMass* tiles [[buffer(4)]], const device uint* winners [[buffer(5)]],
    const device char* tokens [[buffer(6)]], device uint* ids [[buffer(7)]],
    device atomic_uint* flag [[buffer(8)]], uint2 group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup uint tops[kSimdgroups];
  threadgroup float sums[kSimdgroups];
  long row = group.y;
  tiles += row * top_args.tiles;
  uint top = 0;
  for (uint i = tid; i < top_args.tiles; i += kThreads) top = max(top, tiles[i].top);
  top = group_fold<Max<uint>>(top, tops, tid);
  float mass = 0.0f;
  for (uint i = tid; i < top_args.tiles; i += kThreads)
    mass += tiles[i].mass * relative_probability(tiles[i].top, top);
  mass = group_total(mass, sums, tid);
  float log_mass = can_be_sampled(top) ? math::log(mass) : float_of(kNanKey);

  uint columns = top_args.has_tokens + top_args.likeliest;
  for (uint column = tid; column < columns; column += kThreads) {
    long token =
        column < top_args.has_tokens
            ? load<long>(tokens + location_of(args.walk, kTokens, row), top_args.token_type)
            : long(winners[row * top_args.likeliest + column - top_args.has_tokens]);
    if (!is_inside(token, args.length)) {
      raise_flag(flag);
      token = 0;
    }
    float logit = float_of(key_at<uint>(row_at(logits, args, row), uint(token)));
    ids[row * columns + column] = uint(token);
    logprobs[row * columns + column] = relative_logit(logit, float_of(top), 1.0f) - log_mass;
  }
}
