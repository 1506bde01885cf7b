// SelectiveScan and its gradient. A thread keeps a run of one channel's state in registers, and
// neighbouring threads take neighbouring channels. Where those are too few to fill the GPU, time is
// cut into spans as well.
//
//   1. fold_spans    what each span makes of a zero state, and how it decays any other
//   2. carry_spans   from those, the state that enters each span
//   3. scan_spans    y and the last state. With one span, this is the only dispatch.
//
// The gradient runs 1 and 2 for the states and again, backwards, for their adjoints. Then:
//
//   3. unwind_spans  recomputes each span's states and carries the adjoint back through them
//   4. sum_parts     adds up the spans' parts of dA and dD, and the threadgroups' of dB and dC
#include "selective_steps.h"

using namespace mi;

struct Place {
  long span;
  Share mine;
};

// In a flat grid with a thread for each run of each channel's state in each of `spans` spans.
inline Place place_of(Inputs in, constant SelectiveScanArgs& args, long spans, uint2 group,
                      uint tid) {
  Split row = split(thread_number(group, tid) >> ctz(args.lanes), args.channels);
  Split span = split(row.quotient, args.sequences);
  return {span.quotient,
          share_of(in, args, span.remainder, row.remainder, span.quotient < spans, tid)};
}

inline long steps_in(constant SelectiveScanArgs& args, long span) {
  long left = args.steps - span * args.span;
  return left < args.span ? left : args.span;
}

struct Folded {
  State h;
  SpanDecay decay;
};

// Takes a state through a span, or an adjoint back through it.
inline Folded fold_span(State h, Share mine, constant SelectiveScanArgs& args, long span) {
  SpanDecay decay = {0.0f, 0U};
  long count = steps_in(args, span);
  jump(span * args.span + (args.backwards != 0 ? count - 1 : 0), mine, args);
  for (long i = 0; i < count; ++i, step_on(args.backwards != 0, mine, args)) {
    Step step = step_at(mine, args);
    if (args.backwards != 0) {
      float dy = load_scalar(mine.in.dy, kDY, mine, args);
      h = decayed(plus_multiple(h, dy, load_state(mine.in.C, kC, mine, args)), mine, step);
    } else {
      h = advanced(h, mine, args, step);
    }
    decay.delta += step.delta;
    decay.resets |= uint(step.resets);
  }
  return {h, decay};
}

// The span that comes at place `i` in the direction of the fold.
inline long span_in_order(constant SelectiveScanArgs& args, long i) {
  return args.backwards != 0 ? args.spans - 1 - i : i;
}

kernel void fold_spans(const device char* x [[buffer(0)]], const device char* delta [[buffer(1)]],
                       const device char* A [[buffer(2)]], const device char* B [[buffer(3)]],
                       const device char* C [[buffer(4)]], const device char* D [[buffer(5)]],
                       const device char* initial [[buffer(6)]],
                       const device char* resets [[buffer(7)]], const device char* dy [[buffer(8)]],
                       const device char* dlast [[buffer(9)]],
                       constant SelectiveScanArgs& args [[buffer(10)]],
                       device float* states [[buffer(11)]], device SpanDecay* decays [[buffer(12)]],
                       uint2 group [[threadgroup_position_in_grid]],
                       uint tid [[thread_index_in_threadgroup]]) {
  Inputs in = {x, delta, A, B, C, D, initial, resets, dy, dlast};
  Place place = place_of(in, args, args.spans - 1, group, tid);
  Share mine = place.mine;
  if (!mine.has_channel) return;
  long span = span_in_order(args, place.span);
  State zeros = {};
  Folded folded = fold_span(zeros, mine, args, span);
  store_row(states, mine, args, span, folded.h);
  if (leads(mine)) decays[row_of(mine, args, span)] = folded.decay;
}

// Replaces each span's fold in `states` by what enters that span.
kernel void carry_spans(const device char* x [[buffer(0)]], const device char* delta [[buffer(1)]],
                        const device char* A [[buffer(2)]], const device char* B [[buffer(3)]],
                        const device char* C [[buffer(4)]], const device char* D [[buffer(5)]],
                        const device char* initial [[buffer(6)]],
                        const device char* resets [[buffer(7)]],
                        const device char* dy [[buffer(8)]], const device char* dlast [[buffer(9)]],
                        constant SelectiveScanArgs& args [[buffer(10)]],
                        device float* states [[buffer(11)]],
                        const device SpanDecay* decays [[buffer(12)]],
                        uint2 group [[threadgroup_position_in_grid]],
                        uint tid [[thread_index_in_threadgroup]]) {
  Inputs in = {x, delta, A, B, C, D, initial, resets, dy, dlast};
  Share mine = place_of(in, args, 1, group, tid).mine;
  if (!mine.has_channel) return;
  State h = load_state(initial, kInitial, mine, args);
  if (args.backwards != 0) h = load_state(dlast, kDLast, mine, args);
  for (long i = 0; i + 1 < args.spans; ++i) {
    long span = span_in_order(args, i);
    State next = load_row(states, mine, args, span);
    store_row(states, mine, args, span, h);
    SpanDecay decay = decays[row_of(mine, args, span)];
    // In two halves, since a span's decay may underflow where the decayed state does not.
    Step halfway = {0.0f, 0.5f * decay.delta, decay.resets != 0};
    next = plus_multiple(next, 1.0f, decayed(decayed(h, mine, halfway), mine, halfway));
    bool is_finite = true;
    MI_UNROLL for (int j = 0; j < kRun; ++j) is_finite &= next.of[j] - next.of[j] == 0.0f;
    // Regrouping can make an infinity or a NaN that the steps in order do not.
    if (!is_finite) next = fold_span(h, mine, args, span).h;
    h = next;
  }
  store_row(states, mine, args, span_in_order(args, args.spans - 1), h);
}

kernel void scan_spans(const device char* x [[buffer(0)]], const device char* delta [[buffer(1)]],
                       const device char* A [[buffer(2)]], const device char* B [[buffer(3)]],
                       const device char* C [[buffer(4)]], const device char* D [[buffer(5)]],
                       const device char* initial [[buffer(6)]],
                       const device char* resets [[buffer(7)]], const device char* dy [[buffer(8)]],
                       const device char* dlast [[buffer(9)]],
                       constant SelectiveScanArgs& args [[buffer(10)]],
                       const device float* entering [[buffer(11)]], device char* y [[buffer(12)]],
                       device char* last [[buffer(13)]],
                       uint2 group [[threadgroup_position_in_grid]],
                       uint tid [[thread_index_in_threadgroup]]) {
  Inputs in = {x, delta, A, B, C, D, initial, resets, dy, dlast};
  Place place = place_of(in, args, args.spans, group, tid);
  Share mine = place.mine;
  State h = state_before(entering, mine, args, place.span);
  float skip = load_scalar(D, kD, mine, args);
  long count = steps_in(args, place.span);
  jump(place.span * args.span, mine, args);
  // The last span may be shorter, but its threads share a simdgroup with others.
  for (long i = 0; i < args.span; ++i, step_on(false, mine, args)) {
    bool is_step = i < count;
    State c = {};
    float skipped = 0.0f;
    if (is_step) {
      Step step = step_at(mine, args);
      c = load_state(C, kC, mine, args);
      h = advanced(h, mine, args, step);
      if (is_present(args.strand[kD])) skipped = skip * step.x;
    }
    float sum = state_dot(h, c, mine, args);
    if (is_step) store_step(y, args.result_type[0], mine, sum + skipped);
  }
  long location = (row_of(mine, args, 0) * args.states + mine.first) * args.last.step;
  if (place.span == args.spans - 1) store_values(last, args.last, location, mine.wanted, h);
}

// Summing over a threadgroup's channels. Each thread puts entry j of its run into row j of `slots`,
// and after a barrier simdgroup j adds up that row.
static_assert(kRun == kSimdgroups, "each entry of a run has a simdgroup");

inline void offer(threadgroup float* slots, float factor, State terms, uint tid) {
  MI_UNROLL for (int j = 0; j < kRun; ++j) slots[j * kThreads + tid] = factor * terms.of[j];
}

// `sums` has an entry for each of the state's. The same thread takes it in every call.
inline void collect(device float* sums, bool adds, const threadgroup float* slots,
                    constant SelectiveScanArgs& args, uint tid) {
  uint j = tid / kSimdWidth, lane = tid % kSimdWidth;
  float sum = 0.0f;
  MI_UNROLL for (uint i = 0; i < kSimdgroups; ++i) sum +=
      slots[j * kThreads + i * kSimdWidth + lane];
  for (uint distance = args.lanes; distance < kSimdWidth; distance *= 2)
    sum += simd_shuffle_xor(sum, ushort(distance));
  uint n = lane * kRun + j;
  if (n < args.states) sums[n] = adds ? sums[n] + sum : sum;
}

// A threadgroup takes one span of one part of a group's channels, as many at a time as it has
// threads for. With several spans, `dA` holds the adjoint that enters each, until its part of dA
// takes that place.
kernel void unwind_spans(
    const device char* x [[buffer(0)]], const device char* delta [[buffer(1)]],
    const device char* A [[buffer(2)]], const device char* B [[buffer(3)]],
    const device char* C [[buffer(4)]], const device char* D [[buffer(5)]],
    const device char* initial [[buffer(6)]], const device char* resets [[buffer(7)]],
    const device char* dy [[buffer(8)]], const device char* dlast [[buffer(9)]],
    constant SelectiveScanArgs& args [[buffer(10)]], const device float* entering [[buffer(11)]],
    device char* dx [[buffer(12)]], device char* ddelta [[buffer(13)]],
    device float* dA [[buffer(14)]], device float* dB [[buffer(15)]],
    device float* dC [[buffer(16)]], device float* dD [[buffer(17)]],
    device float* dinitial [[buffer(18)]], uint2 group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup float dB_slots[kRun * kThreads];
  threadgroup float dC_slots[kRun * kThreads];
  Inputs in = {x, delta, A, B, C, D, initial, resets, dy, dlast};
  Split by_part = split(long(group.y), args.parts);
  Split by_group = split(by_part.quotient, args.groups);
  Split by_sequence = split(by_group.quotient, args.sequences);
  long part = by_part.remainder, sequence = by_sequence.remainder, span = by_sequence.quotient;
  long begin = span * args.span;
  int count = int(steps_in(args, span));
  int strides = (count + kStride - 1) / kStride;
  // The parts of dB and dC are [parts, sequences, steps, groups, states].
  long sums_per_step = args.groups * args.states;
  long sums_after_span =
      ((part * args.sequences + sequence) * args.steps + begin + count) * sums_per_step +
      by_group.remainder * args.states;

  for (long done = 0; done < args.part_channels; done += kThreads / args.lanes) {
    long start = part * args.part_channels + done;
    if (done > 0 && start >= args.group_channels) break;
    long in_group = start + tid / args.lanes;
    Share mine = share_of(in, args, sequence, by_group.remainder * args.group_channels + in_group,
                          in_group < args.group_channels, tid);
    State saved[kLongestGradientSpan / kStride];
    State h = state_before(entering, mine, args, span);
    saved[0] = h;
    jump(begin, mine, args);
    for (int i = 0; i < (strides - 1) * kStride; ++i, step_on(false, mine, args)) {
      h = advanced(h, mine, args, step_at(mine, args));
      if ((i + 1) % kStride == 0) saved[(i + 1) / kStride] = h;
    }

    State adjoint = load_state(dlast, kDLast, mine, args);
    if (args.spans > 1) adjoint = load_row(dA, mine, args, span);
    State dA_part = {};
    float dD_part = 0.0f, skip = load_scalar(D, kD, mine, args);
    long sums = sums_after_span;
    for (int stride = strides - 1; stride >= 0; --stride) {
      State history[kStride + 1];
      history[0] = saved[stride];
      MI_UNROLL for (int k = 0; k < kStride; ++k) {
        if (stride * kStride + k < count)
          history[k + 1] = advanced(history[k], mine, args, step_at(mine, args));
        step_on(false, mine, args);
      }
      MI_UNROLL for (int k = kStride - 1; k >= 0; --k) {
        step_on(true, mine, args);
        if (stride * kStride + k >= count) continue;
        Step step = step_at(mine, args);
        float cotangent = load_scalar(dy, kDY, mine, args);
        adjoint = plus_multiple(adjoint, cotangent, load_state(C, kC, mine, args));
        offer(dB_slots, step.delta * step.x, adjoint, tid);
        offer(dC_slots, cotangent, history[k + 1], tid);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        sums -= sums_per_step;
        collect(dB + sums, done > 0, dB_slots, args, tid);
        collect(dC + sums, done > 0, dC_slots, args, tid);
        threadgroup_barrier(mem_flags::mem_threadgroup);

        // The gradients of delta * x, and of delta * A.
        float ddrive = state_dot(adjoint, load_state(B, kB, mine, args), mine, args);
        adjoint = decayed(adjoint, mine, step);
        State dexponent;
        MI_UNROLL for (int j = 0; j < kRun; ++j) dexponent.of[j] = adjoint.of[j] * history[k].of[j];
        float through_decays = 0.693147181f * state_dot(dexponent, mine.rates, mine, args);
        if (step.resets) through_decays = 0.0f;
        if (!step.resets) dA_part = plus_multiple(dA_part, step.delta, dexponent);
        float skipped = is_present(args.strand[kD]) ? skip * cotangent : 0.0f;
        store_step(dx, args.result_type[0], mine, fma(ddrive, step.delta, skipped));
        store_step(ddelta, args.result_type[1], mine, fma(ddrive, step.x, through_decays));
        dD_part = fma(cotangent, step.x, dD_part);
      }
      MI_UNROLL for (int k = 0; k < kStride; ++k) step_on(true, mine, args);
    }
    store_row(dA, mine, args, span, dA_part);
    if (leads(mine)) dD[row_of(mine, args, span)] = dD_part;
    if (span == 0) store_row(dinitial, mine, args, 0, adjoint);
  }
}

kernel void sum_parts(device float* out [[buffer(0)]], const device float* parts [[buffer(1)]],
                      constant PartsArgs& args [[buffer(2)]],
                      uint2 group [[threadgroup_position_in_grid]],
                      uint tid [[thread_index_in_threadgroup]]) {
  long number = thread_number(group, tid);
  if (number >= args.size) return;
  float sum = 0.0f;
  for (long part = 0; part < args.parts; ++part, parts += args.size) sum += parts[number];
  out[number] = sum;
}
