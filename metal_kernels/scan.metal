// Reduce, then scan: a first dispatch folds each span, and the second starts each span from the
// fold of those before it. No threadgroup waits for another. MI_VARIANT is the operator.
//
// A sum of non-negative floats never falls, and no sum moves at a zero. The sums at the ends of
// runs are nested as a + (b + (c + x)), where each part is the very last result of the stretch that
// it stands for, and rounded addition keeps order. The sums inside a run are held between those.
#include "float_operators.h"
#include "group.h"
#include "runs.h"

using namespace mi;
using namespace operand::scan;

using Op = OnGpu<MI_VARIANT>::Operator;
using Value = Op::Value;
using State = Op::State;

// A state, and whether a fold starts inside it. The start of a line counts, so that all lines are
// scanned as one sequence whatever their length.
struct Restarting {
  using State = Pair<Op::State, uint>;
  static inline State combine(State a, State b) {
    if (b.second != 0) return b;
    return {Op::combine(a.first, b.first), a.second};
  }
};
using Link = Restarting::State;
static_assert(sizeof(Link) <= kLinkBytes, "the plans give a link too little scratch");

struct Inputs {
  const device char* x;
  const device char* coefficients;
  const device char* initial;
  const device char* resets;
  const device char* paired;
};

// What a PairedScanJob needs of a state. Only products are ever paired.
template <typename AnyState>
inline void keep(device char*, AnyState) {}
template <typename V>
inline void keep(device char* to, Scaled<V> product) {
  store_as(to, product);
}
template <typename V>
inline void keep(device char* to, Pair<Scaled<V>, Scaled<V>> map) {
  store_as(to, map.second);
}

template <typename AnyState>
inline AnyState times_kept(AnyState state, const device char*) {
  return state;
}
template <typename V>
inline Pair<Scaled<V>, Scaled<V>> times_kept(Pair<Scaled<V>, Scaled<V>> map,
                                             const device char* kept) {
  return {map.first, times(map.second, load_as<Scaled<V>>(kept))};
}

inline long paired_location(constant ScanArgs& args, Piece piece, int j) {
  return location_of(args.lines, kPaired, piece) + j * args.lines.strand[kPaired].step;
}

// Consecutive elements of one line, ready to fold. Bit j of `restarts` goes with state j.
struct Steps {
  State states[kRun];
  State seed;
  uint restarts;
};

inline Link link_at(thread const Steps& steps, int j) {
  return {steps.states[j], steps.restarts >> j & 1};
}

inline Run<Value, kRun> load_operand(const device char* data, constant ScanArgs& args, int operand,
                                     Piece piece) {
  return load_values<Value>(data, args.lines.strand[operand],
                            location_of(args.lines, operand, piece), piece.wanted);
}

inline Steps load_steps(thread const Inputs& in, constant ScanArgs& args, Piece piece) {
  constant Strand* strands = args.lines.strand;
  Run<Value, kRun> x = load_operand(in.x, args, kX, piece);
  Run<Value, kRun> coefficients = {};
  if (is_present(strands[kCoefficients]))
    coefficients = load_operand(in.coefficients, args, kCoefficients, piece);
  Steps steps;
  MI_UNROLL for (int j = 0; j < kRun; ++j) steps.states[j] = Op::lift(x.of[j], coefficients.of[j]);
  if (args.pairing == Pairing::scales_terms) {
    MI_UNROLL for (int j = 0; j < kRun; ++j) {
      if (has_bit(piece.wanted, j))
        steps.states[j] = times_kept(steps.states[j], in.paired + paired_location(args, piece, j));
    }
  }
  steps.seed = identity<Op>();
  steps.restarts = 0;
  if (is_present(strands[kResets])) {
    steps.restarts = load_flags<kRun>(in.resets, strands[kResets],
                                      location_of(args.lines, kResets, piece), piece.wanted);
  }
  if (piece.first == 0 && is_present(strands[kInitial]) && !has_bit(steps.restarts, 0)) {
    Value initial =
        load<Value>(in.initial + location_of(args.lines, kInitial, piece), strands[kInitial], 0);
    steps.seed = Op::lift(initial, Number<Value>::of(1));
    steps.states[0] = Op::combine(steps.seed, steps.states[0]);
  }
  steps.restarts |= uint(piece.first == 0);
  if (args.period != 0) {
    long j = args.period - 1 - split(piece.first + args.period - 1, args.period).remainder;
    for (; j < kRun; j += args.period) steps.restarts |= 1U << uint(j);
  }
  return steps;
}

// Steps beyond a line's end fold junk, which the next line's start discards.
inline Link fold_steps(thread const Steps& steps) {
  Link link = link_at(steps, 0);
  MI_UNROLL for (int j = 1; j < kRun; ++j) link = Restarting::combine(link, link_at(steps, j));
  return link;
}

inline Link empty_link() { return {identity<Op>(), 0}; }

// The folds of the whole line up to a run, and through it.
struct Ends {
  Link before;
  Link through;
};

// Moves the line's sum `sum` to the same side of `through` as its part `local` is of `total`.
template <typename AnyState>
inline AnyState held_in_order(AnyState sum, AnyState, AnyState, AnyState) {
  return sum;
}
inline float held_in_order(float sum, float local, float total, float through) {
  bool is_across = local < total ? sum > through : local > total && sum < through;
  return local == total || is_across ? through : sum;
}

inline Run<State, kRun> scan_steps(thread const Steps& steps, Ends ends) {
  Run<State, kRun> states;
  if (!is_same_v<Op, SumWithHeadroom<float>>) {
    Link link = ends.before;
    MI_UNROLL for (int j = 0; j < kRun; ++j) {
      link = Restarting::combine(link, link_at(steps, j));
      states.of[j] = link.first;
    }
    return states;
  }
  Link total = fold_steps(steps);
  Link local = empty_link();
  MI_UNROLL for (int j = 0; j < kRun; ++j) {
    local = Restarting::combine(local, link_at(steps, j));
    states.of[j] = Restarting::combine(ends.before, local).first;
    if (total.second == 0)
      states.of[j] = held_in_order(states.of[j], local.first, total.first, ends.through.first);
  }
  return states;
}

inline void store_steps(thread const Inputs& in, device char* out, constant ScanArgs& args,
                        Piece piece, thread const Steps& steps, Ends ends) {
  Run<State, kRun> states = scan_steps(steps, ends);
  Run<Value, kRun> results;
  State previous = ends.before.first;
  MI_UNROLL for (int j = 0; j < kRun; ++j) {
    State start = identity<Op>();
    if (j == 0) start = steps.seed;
    State shown = previous;
    if (has_bit(steps.restarts, j)) shown = start;
    previous = states.of[j];
    if (args.inclusive != 0) shown = previous;
    if (args.pairing == Pairing::keeps_results && has_bit(piece.wanted, j))
      keep(out + paired_location(args, piece, j), shown);
    if (args.pairing == Pairing::scales_results && has_bit(piece.wanted, j))
      shown = times_kept(shown, in.paired + paired_location(args, piece, j));
    results.of[j] = Op::lower(shown);
  }
  if (args.pairing == Pairing::keeps_results) return;
  store_values(out, args.lines.strand[kOut], location_of(args.lines, kOut, piece), piece.wanted,
               results);
}

// A fold over many links. Its sums are compensated.
struct Chain {
  Running<Op>::Carry carry;
  uint restarts;
};

inline Chain empty_chain() { return {{identity<Op>(), Value{}}, 0}; }
inline Link link_of(Chain chain) { return {chain.carry.state, chain.restarts}; }
inline Chain extended(Chain chain, Link link) {
  if (link.second != 0) return {{link.first, Value{}}, 1};
  return {Running<Op>::push(chain.carry, link.first), chain.restarts};
}

// All that comes before a span: the blocks of spans before its own, then the spans in that.
struct Earlier {
  Link blocks;
  Chain spans;
};

inline Earlier nothing_earlier() { return {empty_link(), empty_chain()}; }
inline Link in_line(Earlier earlier, Chain in_span) {
  return Restarting::combine(earlier.blocks, link_of(extended(earlier.spans, link_of(in_span))));
}

// Folds the threadgroup's span, a tile at a time, and with kWrites stores the results.
template <bool kWrites>
inline Link scan_span(thread const Inputs& in, device char* out, constant ScanArgs& args,
                      Earlier earlier, threadgroup Link* totals, uint span, uint tid) {
  Chain chain = empty_chain();
  long end = min((span + 1) * args.span, args.lines.count * args.lines.pieces);
  for (long tile = span * args.span; tile < end; tile += kThreads) {
    Piece piece = {0, 0, 0};
    if (tile + tid < end) piece = piece_of<kRun>(args.lines, tile + tid);
    Steps steps = load_steps(in, args, piece);
    Prefix<Link> prefix = group_scan<Restarting>(fold_steps(steps), empty_link(), totals, tid);
    if (kWrites) {
      Ends ends = {in_line(earlier, extended(chain, prefix.before)),
                   in_line(earlier, extended(chain, prefix.through))};
      store_steps(in, out, args, piece, steps, ends);
    }
    chain = extended(chain, prefix.total);
  }
  return link_of(chain);
}

// Thread b folds block b, as far as it comes before `span`.
inline Earlier fold_earlier_spans(const device Link* span_totals, uint span,
                                  threadgroup Link* blocks, uint tid) {
  uint own_block = span / kSpanBlock;
  if (tid <= own_block) {
    Link block = empty_link();
    for (uint i = tid * kSpanBlock; i < min((tid + 1) * kSpanBlock, span); ++i) {
      Link next = span_totals[i];
      block = Restarting::combine(block, next);
    }
    blocks[tid] = block;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  Link before = empty_link();
  for (uint i = 0; i < own_block; ++i) {
    Link next = blocks[i];
    before = Restarting::combine(before, next);
  }
  Link own = blocks[own_block];
  return {before, {{own.first, Value{}}, own.second}};
}

kernel void fold_contiguous(
    device Link* span_totals [[buffer(0)]], const device char* x [[buffer(1)]],
    const device char* coefficients [[buffer(2)]], const device char* initial [[buffer(3)]],
    const device char* resets [[buffer(4)]], const device char* paired [[buffer(5)]],
    constant ScanArgs& args [[buffer(6)]], uint2 group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup Link totals[kSimdgroups];
  Inputs in = {x, coefficients, initial, resets, paired};
  Link link = scan_span<false>(in, nullptr, args, nothing_earlier(), totals, group.x, tid);
  if (tid == 0) span_totals[group.x] = link;
}

kernel void scan_contiguous(
    device char* out [[buffer(0)]], const device char* x [[buffer(1)]],
    const device char* coefficients [[buffer(2)]], const device char* initial [[buffer(3)]],
    const device char* resets [[buffer(4)]], const device char* paired [[buffer(5)]],
    constant ScanArgs& args [[buffer(6)]], const device Link* span_totals [[buffer(7)]],
    uint2 group [[threadgroup_position_in_grid]], uint tid [[thread_index_in_threadgroup]]) {
  threadgroup Link totals[kSimdgroups];
  threadgroup Link blocks[kMostSpanBlocks];
  Earlier earlier = nothing_earlier();
  if (args.has_totals != 0) earlier = fold_earlier_spans(span_totals, group.x, blocks, tid);
  Inputs in = {x, coefficients, initial, resets, paired};
  scan_span<true>(in, out, args, earlier, totals, group.x, tid);
}

// Where the axis is not the last, a thread walks a span of one line, and its neighbours the next
// lines.
template <bool kWrites>
inline Link walk_span(thread const Inputs& in, device char* out, constant ScanArgs& args,
                      Earlier earlier, Split item) {
  Chain chain = empty_chain();
  long end = min((item.quotient + 1) * args.span, args.lines.length);
  for (long first = item.quotient * args.span; first < end; first += kRun) {
    Piece piece = {item.remainder, first, within<kRun>(end - first)};
    Steps steps = load_steps(in, args, piece);
    Chain next = extended(chain, fold_steps(steps));
    Ends ends = {in_line(earlier, chain), in_line(earlier, next)};
    if (kWrites) store_steps(in, out, args, piece, steps, ends);
    chain = next;
  }
  return link_of(chain);
}

kernel void fold_strided(device Link* span_totals [[buffer(0)]], const device char* x [[buffer(1)]],
                         const device char* coefficients [[buffer(2)]],
                         const device char* initial [[buffer(3)]],
                         const device char* resets [[buffer(4)]],
                         const device char* paired [[buffer(5)]],
                         constant ScanArgs& args [[buffer(6)]],
                         uint2 group [[threadgroup_position_in_grid]],
                         uint tid [[thread_index_in_threadgroup]]) {
  long number = thread_number(group, tid);
  Split item = split(number, args.lines.count);
  // The last span has no reader.
  if ((item.quotient + 1) * args.span >= args.lines.length) return;
  Inputs in = {x, coefficients, initial, resets, paired};
  span_totals[number] = walk_span<false>(in, nullptr, args, nothing_earlier(), item);
}

kernel void scan_strided(
    device char* out [[buffer(0)]], const device char* x [[buffer(1)]],
    const device char* coefficients [[buffer(2)]], const device char* initial [[buffer(3)]],
    const device char* resets [[buffer(4)]], const device char* paired [[buffer(5)]],
    constant ScanArgs& args [[buffer(6)]], const device Link* span_totals [[buffer(7)]],
    uint2 group [[threadgroup_position_in_grid]], uint tid [[thread_index_in_threadgroup]]) {
  Split item = split(thread_number(group, tid), args.lines.count);
  if (item.quotient * args.span >= args.lines.length) return;
  Earlier earlier = nothing_earlier();
  for (long span = 0; span < item.quotient; ++span) {
    Link link = span_totals[span * args.lines.count + item.remainder];
    earlier.spans = extended(earlier.spans, link);
  }
  Inputs in = {x, coefficients, initial, resets, paired};
  walk_span<true>(in, out, args, earlier, item);
}
