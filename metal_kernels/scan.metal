// Scan, by reducing and then scanning, so that no threadgroup waits for another. MI_VARIANT is the
// operator.
//
//   1. fold_contiguous or fold_strided  folds each span but the last into `span_totals`
//   2. scan_contiguous or scan_strided  scans each span, from the fold of the totals before it
//
// Step 1 is left out where spans hold whole lines. In a contiguous scan, a threadgroup takes a span
// of the runs of all lines, one tile at a time. In a strided scan, a thread takes a span of one
// line, and its neighbours take the lines beside it.
//
// A sum of non-negative floats must never fall, and no sum may move at a zero. Rounded addition is
// monotonic, so at the ends of runs it is enough to nest the sums: earlier spans + (earlier tiles +
// (earlier simdgroups + the simdgroup's own)). Each of those parts is exactly the last result of
// the stretch that it stands for. held_in_order sees to the results inside a run.
#include "scan_runs.h"

// A fold of many links, one after another. Its sums are compensated, so that they do not drift.
struct Chain {
  Running<Op>::Carry carry;
  uint restarts;
};

inline Chain empty_chain() { return {{identity<Op>(), Value{}}, 0}; }
inline Link link_of(Chain chain) { return {chain.carry.state, chain.restarts}; }
inline Chain extended(Chain chain, Link link) {
  if (link.restarts != 0) return {{link.state, Value{}}, 1};
  return {Running<Op>::push(chain.carry, link.state), chain.restarts};
}

// All that comes before a span: the whole blocks of spans, and then the earlier spans of its own
// block. A strided scan has only one block.
struct Earlier {
  Link blocks;
  Chain spans;
};

inline Earlier nothing_earlier() { return {empty_link(), empty_chain()}; }
inline Link from_line_start(Earlier earlier, Chain in_span) {
  return Segmented::combine(earlier.blocks, link_of(extended(earlier.spans, link_of(in_span))));
}

// Folds the threadgroup's span, a tile at a time, and with kWrites stores the results.
template <bool kWrites>
inline Link scan_contiguous_span(thread const Inputs& in, device char* out, constant ScanArgs& args,
                                 Earlier earlier, threadgroup Link* totals, uint span, uint tid) {
  Chain chain = empty_chain();
  long end = min((span + 1) * args.span, args.lines.count * args.lines.pieces);
  for (long tile = span * args.span; tile < end; tile += kThreads) {
    Piece piece = {0, 0, 0};
    if (tile + tid < end) piece = piece_of<kRun>(args.lines, tile + tid);
    Terms terms = load_terms(in, args, piece);
    Prefix<Link> prefix = group_scan<Segmented>(fold_terms(terms), empty_link(), totals, tid);
    if (kWrites) {
      Ends ends = {from_line_start(earlier, extended(chain, prefix.before)),
                   from_line_start(earlier, extended(chain, prefix.through))};
      store_results(in, out, args, piece, terms, ends);
    }
    chain = extended(chain, prefix.total);
  }
  return link_of(chain);
}

// The threadgroup folds the totals before span `span`: thread b those of block b.
inline Earlier fold_earlier_spans(const device Link* span_totals, uint span,
                                  threadgroup Link* blocks, uint tid) {
  uint own_block = span / kSpanBlock;
  if (tid <= own_block) {
    Link block = empty_link();
    for (uint i = tid * kSpanBlock; i < min((tid + 1) * kSpanBlock, span); ++i) {
      Link next = span_totals[i];
      block = Segmented::combine(block, next);
    }
    blocks[tid] = block;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  Link before = empty_link();
  for (uint i = 0; i < own_block; ++i) {
    Link next = blocks[i];
    before = Segmented::combine(before, next);
  }
  Link own = blocks[own_block];
  return {before, {{own.state, Value{}}, own.restarts}};
}

kernel void fold_contiguous(
    device Link* span_totals [[buffer(0)]], const device char* x [[buffer(1)]],
    const device char* coefficients [[buffer(2)]], const device char* initial [[buffer(3)]],
    const device char* resets [[buffer(4)]], const device char* paired [[buffer(5)]],
    constant ScanArgs& args [[buffer(6)]], uint2 group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup Link totals[kSimdgroups];
  Inputs in = {x, coefficients, initial, resets, paired};
  Link link =
      scan_contiguous_span<false>(in, nullptr, args, nothing_earlier(), totals, group.x, tid);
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
  scan_contiguous_span<true>(in, out, args, earlier, totals, group.x, tid);
}

// Folds the thread's span, a run at a time, and with kWrites stores the results.
template <bool kWrites>
inline Link scan_strided_span(thread const Inputs& in, device char* out, constant ScanArgs& args,
                              Earlier earlier, long line, long span) {
  Chain chain = empty_chain();
  long end = min((span + 1) * args.span, args.lines.length);
  for (long first = span * args.span; first < end; first += kRun) {
    Piece piece = {line, first, within<kRun>(end - first)};
    Terms terms = load_terms(in, args, piece);
    Chain next = extended(chain, fold_terms(terms));
    Ends ends = {from_line_start(earlier, chain), from_line_start(earlier, next)};
    if (kWrites) store_results(in, out, args, piece, terms, ends);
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
  long span = item.quotient;
  long line = item.remainder;
  // No span needs the total of the last.
  if ((span + 1) * args.span >= args.lines.length) return;
  Inputs in = {x, coefficients, initial, resets, paired};
  span_totals[number] = scan_strided_span<false>(in, nullptr, args, nothing_earlier(), line, span);
}

kernel void scan_strided(
    device char* out [[buffer(0)]], const device char* x [[buffer(1)]],
    const device char* coefficients [[buffer(2)]], const device char* initial [[buffer(3)]],
    const device char* resets [[buffer(4)]], const device char* paired [[buffer(5)]],
    constant ScanArgs& args [[buffer(6)]], const device Link* span_totals [[buffer(7)]],
    uint2 group [[threadgroup_position_in_grid]], uint tid [[thread_index_in_threadgroup]]) {
  long number = thread_number(group, tid);
  Split item = split(number, args.lines.count);
  long span = item.quotient;
  long line = item.remainder;
  if (span * args.span >= args.lines.length) return;
  Earlier earlier = nothing_earlier();
  for (long i = line; i < number; i += args.lines.count) {
    Link link = span_totals[i];
    earlier.spans = extended(earlier.spans, link);
  }
  Inputs in = {x, coefficients, initial, resets, paired};
  scan_strided_span<true>(in, out, args, earlier, line, span);
}
