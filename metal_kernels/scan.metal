// Reduce, then scan: a first dispatch folds each span, and the second starts each span from the
// fold of those before it. No threadgroup waits for another. MI_VARIANT is the operator.
#include "group.h"
#include "runs.h"
#include "scaled.h"

using namespace mi;

using Op = MI_VARIANT;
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
};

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
  return load_values<Value>(data, args.on.strand[operand], offset_of(args.on, operand, piece),
                            piece.wanted);
}

inline Steps load_steps(thread const Inputs& in, constant ScanArgs& args, Piece piece) {
  constant Strand* strands = args.on.strand;
  Run<Value, kRun> x = load_operand(in.x, args, kScanX, piece);
  Run<Value, kRun> coefficients = {};
  if (is_present(strands[kScanCoefficients]))
    coefficients = load_operand(in.coefficients, args, kScanCoefficients, piece);
  Steps steps;
  MI_UNROLL for (int j = 0; j < kRun; ++j) steps.states[j] = Op::lift(x.of[j], coefficients.of[j]);
  steps.seed = identity<Op>();
  steps.restarts = 0;
  if (is_present(strands[kScanResets])) {
    steps.restarts = load_flags<kRun>(in.resets, strands[kScanResets],
                                      offset_of(args.on, kScanResets, piece), piece.wanted);
  }
  if (piece.first == 0 && is_present(strands[kScanInitial]) && !has_bit(steps.restarts, 0)) {
    Value initial =
        load<Value>(in.initial + offset_of(args.on, kScanInitial, piece), strands[kScanInitial], 0);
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

inline void store_steps(device char* out, constant ScanArgs& args, Piece piece,
                        thread const Steps& steps, Link link) {
  Run<Value, kRun> results;
  MI_UNROLL for (int j = 0; j < kRun; ++j) {
    State shown = link.first;
    State start = identity<Op>();
    if (j == 0) start = steps.seed;
    if (has_bit(steps.restarts, j)) shown = start;
    link = Restarting::combine(link, link_at(steps, j));
    if (args.inclusive != 0) shown = link.first;
    results.of[j] = Op::lower(shown);
  }
  store_values(out, args.on.strand[kScanOut], offset_of(args.on, kScanOut, piece), piece.wanted,
               results);
}

// A fold over many links. Its sums are compensated.
struct Chain {
  Running<Op>::Carry carry;
  uint restarts;
};

inline Chain empty_chain() { return {{identity<Op>(), Value{}}, 0}; }
inline Link link_of(Chain chain) { return {chain.carry.first, chain.restarts}; }
inline Chain extended(Chain chain, Link link) {
  if (link.second != 0) return {{link.first, Value{}}, 1};
  return {Running<Op>::push(chain.carry, link.first), chain.restarts};
}

// Folds the threadgroup's span onto `chain`, a tile at a time, and with kWrites stores the results.
template <bool kWrites>
inline Chain scan_span(thread const Inputs& in, device char* out, constant ScanArgs& args,
                       Chain chain, threadgroup Link* totals, uint span, uint tid) {
  long end = min((span + 1) * args.span, args.on.count * args.on.pieces);
  for (long tile = span * args.span; tile < end; tile += kThreads) {
    Piece piece = {0, 0, 0};
    if (tile + tid < end) piece = piece_of<kRun>(args.on, tile + tid);
    Steps steps = load_steps(in, args, piece);
    Prefix<Link> prefix = group_scan<Restarting>(fold_steps(steps), link_of(chain), totals, tid);
    if (kWrites) store_steps(out, args, piece, steps, prefix.before);
    chain = extended(chain, prefix.total);
  }
  return chain;
}

kernel void fold_spans(device Link* span_totals [[buffer(0)]], const device char* x [[buffer(1)]],
                       const device char* coefficients [[buffer(2)]],
                       const device char* initial [[buffer(3)]],
                       const device char* resets [[buffer(4)]],
                       constant ScanArgs& args [[buffer(5)]],
                       uint2 group [[threadgroup_position_in_grid]],
                       uint tid [[thread_index_in_threadgroup]]) {
  threadgroup Link totals[kSimdgroups];
  Inputs in = {x, coefficients, initial, resets};
  Link link = link_of(scan_span<false>(in, nullptr, args, empty_chain(), totals, group.x, tid));
  if (tid == 0) span_totals[group.x] = link;
}

kernel void scan_spans(device char* out [[buffer(0)]], const device char* x [[buffer(1)]],
                       const device char* coefficients [[buffer(2)]],
                       const device char* initial [[buffer(3)]],
                       const device char* resets [[buffer(4)]],
                       constant ScanArgs& args [[buffer(5)]],
                       const device Link* span_totals [[buffer(6)]],
                       uint2 group [[threadgroup_position_in_grid]],
                       uint tid [[thread_index_in_threadgroup]]) {
  threadgroup Link totals[kSimdgroups];
  Chain chain = empty_chain();
  if (args.has_totals != 0) {
    uint share = (group.x + kThreads - 1) / kThreads;
    for (uint span = tid * share; span < min((tid + 1) * share, group.x); ++span) {
      Link link = span_totals[span];
      chain = extended(chain, link);
    }
    Link before = link_of(chain);
    chain = extended(empty_chain(), group_scan<Restarting>(before, before, totals, tid).total);
  }
  Inputs in = {x, coefficients, initial, resets};
  scan_span<true>(in, out, args, chain, totals, group.x, tid);
}

// Where the axis is not the last, a thread walks a span of one line, and its neighbours the next
// lines.
template <bool kWrites>
inline Chain walk_span(thread const Inputs& in, device char* out, constant ScanArgs& args,
                       Chain chain, Split item) {
  long end = min((item.quotient + 1) * args.span, args.on.length);
  for (long first = item.quotient * args.span; first < end; first += kRun) {
    Piece piece = {item.remainder, first, within<kRun>(end - first)};
    Steps steps = load_steps(in, args, piece);
    if (kWrites) store_steps(out, args, piece, steps, link_of(chain));
    chain = extended(chain, fold_steps(steps));
  }
  return chain;
}

kernel void fold_columns(device Link* span_totals [[buffer(0)]], const device char* x [[buffer(1)]],
                         const device char* coefficients [[buffer(2)]],
                         const device char* initial [[buffer(3)]],
                         const device char* resets [[buffer(4)]],
                         constant ScanArgs& args [[buffer(5)]],
                         uint2 group [[threadgroup_position_in_grid]],
                         uint tid [[thread_index_in_threadgroup]]) {
  long number = thread_number(group, tid);
  Split item = split(number, args.on.count);
  // The last span has no reader.
  if ((item.quotient + 1) * args.span >= args.on.length) return;
  Inputs in = {x, coefficients, initial, resets};
  span_totals[number] = link_of(walk_span<false>(in, nullptr, args, empty_chain(), item));
}

kernel void scan_columns(device char* out [[buffer(0)]], const device char* x [[buffer(1)]],
                         const device char* coefficients [[buffer(2)]],
                         const device char* initial [[buffer(3)]],
                         const device char* resets [[buffer(4)]],
                         constant ScanArgs& args [[buffer(5)]],
                         const device Link* span_totals [[buffer(6)]],
                         uint2 group [[threadgroup_position_in_grid]],
                         uint tid [[thread_index_in_threadgroup]]) {
  Split item = split(thread_number(group, tid), args.on.count);
  if (item.quotient * args.span >= args.on.length) return;
  Chain chain = empty_chain();
  for (long span = 0; span < item.quotient; ++span) {
    Link link = span_totals[span * args.on.count + item.remainder];
    chain = extended(chain, link);
  }
  Inputs in = {x, coefficients, initial, resets};
  walk_span<true>(in, out, args, chain, item);
}
