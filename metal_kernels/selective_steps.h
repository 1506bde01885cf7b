// One step of a selective scan, in either direction, for the thread that holds one run of one
// channel's state. The threads of a channel are neighbours in a simdgroup.
#pragma once

#include "runs.h"
#include "shared/selective_scan.h"

namespace mi {

using namespace operand::selective_scan;
using metal::exp2;
using metal::fma;

using State = Run<float, kRun>;

struct Inputs {
  const device char* x;
  const device char* delta;
  const device char* A;
  const device char* B;
  const device char* C;
  const device char* D;
  const device char* initial;
  const device char* resets;
  const device char* dy;
  const device char* dlast;
};

// A thread's share of the state. One without a channel still joins in shuffles and barriers, but
// loads only zeros.
struct Share {
  Inputs in;
  Locations<kOperandCount> at;  // at the step where the thread stands
  long result;                  // that step's place in a result of [sequences, steps, channels]
  long sequence, channel;
  int first;    // its first entry of the state
  uint wanted;  // which entries of its run exist
  bool has_channel;
  State rates;
};

// A thread starts at step 0, jumps to its span, and goes on a step at a time, which takes no 64-bit
// products. Operands without steps stay where they are.
inline void jump(long steps, thread Share& mine, constant SelectiveScanArgs& args) {
  MI_UNROLL for (int i = 0; i < kOperandCount; ++i) mine.at.of[i] += steps * args.time_step[i];
  mine.result += steps * args.channels;
}

inline void step_on(bool backwards, thread Share& mine, constant SelectiveScanArgs& args) {
  MI_UNROLL for (int i = 0; i < kOperandCount; ++i) {
    mine.at.of[i] += backwards ? -args.time_step[i] : args.time_step[i];
  }
  mine.result += backwards ? -args.channels : args.channels;
}

// The thread's run of an operand that lies along the state.
inline State load_state(const device char* data, int operand, thread const Share& mine,
                        constant SelectiveScanArgs& args) {
  return load_values<float>(data, args.strand[operand], mine.at.of[operand],
                            is_present(args.strand[operand]) ? mine.wanted : 0U);
}

inline float load_scalar(const device char* data, int operand, thread const Share& mine,
                         constant SelectiveScanArgs& args) {
  if (!mine.has_channel || !is_present(args.strand[operand])) return 0.0f;
  return load<float>(data + mine.at.of[operand], args.strand[operand]);
}

inline Share share_of(Inputs in, constant SelectiveScanArgs& args, long sequence, long channel,
                      bool has_channel, uint tid) {
  Share mine;
  mine.in = in;
  mine.at = locate<kOperandCount>(args.walk, sequence);
  mine.sequence = sequence;
  mine.channel = channel;
  mine.result = sequence * args.steps * args.channels + channel;
  mine.first = int(tid & (args.lanes - 1)) * kRun;
  mine.wanted = has_channel ? within<kRun>(args.states - mine.first) : 0U;
  mine.has_channel = has_channel;
  long group = has_channel ? split(channel, args.group_channels).quotient : 0;
  MI_UNROLL for (int i = 0; i < kOperandCount; ++i) {
    mine.at.of[i] += (i == kB || i == kC ? group : channel) * args.channel_step[i] +
                     mine.first * args.strand[i].step;
  }
  State a = load_state(in.A, kA, mine, args);
  MI_UNROLL for (int j = 0; j < kRun; ++j) mine.rates.of[j] =
      rate_of(a.of[j], 1.44269504f, 3.40282347e38f);
  return mine;
}

// Counts channels through all sequences, and then through all spans.
inline long row_of(thread const Share& mine, constant SelectiveScanArgs& args, long span) {
  return (span * args.sequences + mine.sequence) * args.channels + mine.channel;
}

// These two take an array of [spans, sequences, channels, states].
inline State load_row(const device float* states, thread const Share& mine,
                      constant SelectiveScanArgs& args, long span) {
  long first = row_of(mine, args, span) * args.states + mine.first;
  State h = {};
  MI_UNROLL for (int j = 0; j < kRun; ++j) {
    if (has_bit(mine.wanted, j)) h.of[j] = states[first + j];
  }
  return h;
}

inline void store_row(device float* states, thread const Share& mine,
                      constant SelectiveScanArgs& args, long span, State h) {
  long first = row_of(mine, args, span) * args.states + mine.first;
  MI_UNROLL for (int j = 0; j < kRun; ++j) {
    if (has_bit(mine.wanted, j)) states[first + j] = h.of[j];
  }
}

// The state before a span. With several spans, carry_spans has left it in `entering`.
inline State state_before(const device float* entering, thread const Share& mine,
                          constant SelectiveScanArgs& args, long span) {
  if (args.spans == 1) return load_state(mine.in.initial, kInitial, mine, args);
  return load_row(entering, mine, args, span);
}

struct Step {
  float x, delta;
  bool resets;
};

inline Step step_at(thread const Share& mine, constant SelectiveScanArgs& args) {
  constant Strand& flags = args.strand[kResets];
  bool resets = mine.has_channel && is_present(flags) &&
                is_true(load_bits(mine.in.resets + mine.at.of[kResets], flags.width), flags.type);
  return {load_scalar(mine.in.x, kX, mine, args), load_scalar(mine.in.delta, kDelta, mine, args),
          resets};
}

// A reset chooses 0, where a product would keep an infinity as NaN.
inline State decayed(State h, thread const Share& mine, Step step) {
  MI_UNROLL for (int j = 0; j < kRun; ++j) {
    h.of[j] = step.resets ? 0.0f : h.of[j] * exp2(step.delta * mine.rates.of[j]);
  }
  return h;
}

inline State plus_multiple(State sum, float factor, State terms) {
  MI_UNROLL for (int j = 0; j < kRun; ++j) sum.of[j] = fma(factor, terms.of[j], sum.of[j]);
  return sum;
}

inline State advanced(State h, thread const Share& mine, constant SelectiveScanArgs& args,
                      Step step) {
  return plus_multiple(decayed(h, mine, step), step.delta * step.x,
                       load_state(mine.in.B, kB, mine, args));
}

// Over the channel's whole state, so all of the simdgroup must call it. Entries that do not exist
// are left out, because they hold NaN once they have met an infinity.
inline float state_dot(State a, State b, thread const Share& mine,
                       constant SelectiveScanArgs& args) {
  float sum = 0.0f;
  MI_UNROLL for (int j = 0; j < kRun; ++j) {
    if (has_bit(mine.wanted, j)) sum = fma(a.of[j], b.of[j], sum);
  }
  for (uint distance = 1; distance < args.lanes; distance *= 2)
    sum += simd_shuffle_xor(sum, ushort(distance));
  return sum;
}

// Whether this thread writes what its channel has only one of.
inline bool leads(thread const Share& mine) { return mine.has_channel && mine.first == 0; }

inline void store_step(device char* out, Type type, thread const Share& mine, float value) {
  if (leads(mine)) store(out + (mine.result << ctz(width_of(type))), type, value);
}

}  // namespace mi
