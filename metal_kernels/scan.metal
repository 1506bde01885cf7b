// Reduce, then scan: a first dispatch folds each span, and the second starts each span from the
// fold of those before it. No threadgroup waits for another. MI_VARIANT is the operator.
#include "elements.h"
#include "group.h"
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

struct Inputs {
  const device char* x;
  const device char* coefficients;
  const device char* initial;
  const device char* resets;
};

inline State seed_at(thread const Inputs& in, constant ScanArgs& args, long offset) {
  if (args.on.strand[kScanInitial].present == 0) return identity<Op>();
  return Op::lift(load<Value>(in.initial + offset, args.on.strand[kScanInitial].type),
                  Number<Value>::of(1));
}

// Consecutive elements of one line, ready to fold.
struct Steps {
  Link links[kQuad];
  State seed;
  bool starts_line;
};

inline Steps load_steps(thread const Inputs& in, constant ScanArgs& args,
                        thread const Piece<5>& piece) {
  constant Strand* strands = args.on.strand;
  Quad x = load_quad(in.x, strands[kScanX], piece.at.of[kScanX], piece.count);
  Quad coefficients = load_quad(in.coefficients, strands[kScanCoefficients],
                                piece.at.of[kScanCoefficients], piece.count);
  Quad resets = load_quad(in.resets, strands[kScanResets], piece.at.of[kScanResets], piece.count);
  Steps steps;
  for (int j = 0; j < kQuad; ++j) {
    State state = Op::lift(Codec<Value>::decode(x.bits[j], strands[kScanX].type),
                           Codec<Value>::decode(coefficients.bits[j], strands[kScanX].type));
    steps.links[j] = {state, uint(is_true(resets.bits[j], strands[kScanResets].type))};
  }
  steps.starts_line = piece.first == 0 && piece.count > 0 && steps.links[0].second == 0;
  steps.seed = identity<Op>();
  if (steps.starts_line) {
    steps.seed = seed_at(in, args, piece.at.of[kScanInitial]);
    steps.links[0] = {Op::combine(steps.seed, steps.links[0].first), 1};
  }
  return steps;
}

// Steps beyond a line's end fold junk, which the next line's start discards.
inline Link fold_steps(thread const Steps& steps) {
  Link link = steps.links[0];
  for (int j = 1; j < kQuad; ++j) link = Restarting::combine(link, steps.links[j]);
  return link;
}

inline void store_steps(device char* out, constant ScanArgs& args, thread const Piece<5>& piece,
                        thread const Steps& steps, Link link) {
  Quad results;
  for (int j = 0; j < kQuad; ++j) {
    State shown = link.first;
    if (steps.links[j].second != 0) shown = j == 0 ? steps.seed : identity<Op>();
    link = Restarting::combine(link, steps.links[j]);
    if (args.inclusive != 0) shown = link.first;
    results.bits[j] = Codec<Value>::encode(Op::lower(shown), args.on.strand[kScanOut].type);
  }
  store_quad(out, args.on.strand[kScanOut], piece.at.of[kScanOut], piece.count, results);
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
  long end = min((span + 1) * args.span, args.on.count * args.on.quads);
  for (long tile = span * args.span; tile < end; tile += kThreads) {
    Piece<5> piece = {};
    if (tile + tid < end) piece = piece_of(args.on, tile + tid);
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
  for (uint first = 0; args.has_totals != 0 && first < group.x; first += kThreads) {
    Link link = link_of(empty_chain());
    if (first + tid < group.x) link = span_totals[first + tid];
    chain = extended(chain, group_scan<Restarting>(link, link, totals, tid).total);
  }
  Inputs in = {x, coefficients, initial, resets};
  scan_span<true>(in, out, args, chain, totals, group.x, tid);
}

// Where the axis is not the last, a thread walks a span of one line, and its neighbours the next
// lines.
template <bool kWrites>
inline Chain walk_span(thread const Inputs& in, device char* out, constant ScanArgs& args,
                       Chain chain, Split item) {
  Offsets<5> line = locate<5>(args.on.lines, item.remainder);
  long end = min((item.quotient + 1) * args.span, args.on.length);
  for (long first = item.quotient * args.span; first < end; first += kQuad) {
    Piece<5> piece = {line, first, end - first < kQuad ? int(end - first) : kQuad};
    for (int i = 0; i < 5; ++i) piece.at.of[i] += first * args.on.strand[i].step;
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
