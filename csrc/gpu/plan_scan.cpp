// Scan and PairedScan. See scan.metal.
#include <cmath>
#include <utility>

#include "gpu/planner.h"

namespace mi::gpu {

namespace {

using namespace operand::scan;

// How a scan is cut up, and the kernels that take those spans.
struct ScanGrid {
  const char* fold_kernel;
  const char* scan_kernel;
  int64_t spans;
  int64_t folded_spans;  // those whose totals a later span reads
  int64_t threads_per_span;
};

// A thread takes a span of one line. Sets the span in `args`.
ScanGrid cut_strided(ScanArgs& args) {
  int64_t lines = args.lines.count, length = args.lines.length;
  int64_t wanted_spans = std::max<int64_t>(1, kStridedScanThreads / lines);
  // At this length, a thread has no more totals to fold than elements.
  int64_t balanced = int64_t(std::sqrt(length));
  args.span =
      round_up(std::max({ceil_div(length, wanted_spans), balanced, kShortestStridedSpan}), kRun);
  args.has_totals = length > args.span;
  int64_t spans = ceil_div(length, args.span);
  return {.fold_kernel = "fold_strided",
          .scan_kernel = "scan_strided",
          .spans = spans * lines,
          .folded_spans = (spans - 1) * lines,
          .threads_per_span = 1};
}

// Lines that are not whole runs, but follow one another in every operand, are scanned as one line
// that restarts every `period` elements. Its runs are full and aligned.
void join_lines(ScanArgs& args) {
  LineArgs<kOperandCount>& lines = args.lines;
  bool joins = lines.length % kRun != 0 && lines.count > 1 && lines.walk.rank == 1 &&
               lines.strand[kInitial].width == 0;
  for (int i = 0; i < kOperandCount; ++i)
    joins &= lines.walk.step[0][i] == lines.strand[i].step * lines.length;
  if (!joins) return;
  args.period = lines.length;
  lines.length *= std::exchange(lines.count, 1);
  lines.pieces = ceil_div(lines.length, kRun);
}

// A threadgroup takes a span of the pieces of all lines. Spans are far fewer than kGridWidth, so
// their grid has one row. Sets the span in `args`.
ScanGrid cut_contiguous(ScanArgs& args) {
  join_lines(args);
  int64_t pieces = args.lines.count * args.lines.pieces;
  // Joined lines count as one here until a line and a piece start together again.
  int64_t line_pieces =
      args.period ? args.period / std::gcd<int64_t>(args.period, kRun) : args.lines.pieces;
  int64_t lines = pieces / line_pieces;
  if (line_pieces <= kMostPiecesOfShortLine || lines >= kManyLines) {
    int64_t lines_per_tile = kThreads / line_pieces;
    args.span = line_pieces * std::max<int64_t>({1, lines_per_tile, lines / kWholeLineSpans});
  } else {
    args.span = round_up(ceil_div(pieces, kSpanBlock * kMostSpanBlocks), kThreads);
  }
  // Spans of whole lines need nothing from one another.
  args.has_totals = args.span % line_pieces != 0 && pieces > args.span;
  int64_t spans = ceil_div(pieces, args.span);
  return {.fold_kernel = "fold_contiguous",
          .scan_kernel = "scan_contiguous",
          .spans = spans,
          .folded_spans = spans - 1,
          .threads_per_span = kThreads};
}

// The same elements from the other end.
Tensor reversed(Tensor tensor) {
  if (!tensor) return tensor;
  tensor.shift += (tensor.length() - 1) * tensor.step() * tensor.width();
  tensor.strides.back() *= -1;
  return tensor;
}

void add_scan(Planner& planner, const ScanJob& job, Pairing pairing, const Tensor& paired) {
  require_supported(job.out);
  if (job.out.size() == 0) return;
  OperandList operands = job.operands();
  operands.push_back(&paired);
  // The kernels only scan forwards.
  Tensor backwards[kOperandCount];
  for (int i = 0; job.reverse && i < kOperandCount; ++i) {
    backwards[i] = reversed(*operands[i]);
    operands[i] = &backwards[i];
  }

  Space lines = in_memory_order(space_of(operands, 0, job.out.rank() - 1));
  ScanArgs args{.lines = line_args<kOperandCount>(operands, lines),
                .inclusive = job.inclusive,
                .pairing = pairing};
  bool is_strided = job.out.step() != 1 && lines.back().size >= kFewestStridedLines;
  ScanGrid grid = is_strided ? cut_strided(args) : cut_contiguous(args);

  std::string library = fold_library("scan", job.fold, job.out.type);
  bool writes_paired = pairing == Pairing::keeps_results;
  const Tensor none;
  auto bind_inputs = [&](Launch launch) {
    return launch.input(1, *operands[kX])
        .input(2, *operands[kCoefficients])
        .input(3, *operands[kInitial])
        .input(4, *operands[kResets])
        .input(5, writes_paired ? none : *operands[kPaired])
        .constants(6, args);
  };
  Buffer totals;
  if (args.has_totals) {
    totals = planner.scratch(grid.folded_spans * kLinkBytes);
    bind_inputs(
        planner.per_thread(library, grid.fold_kernel, grid.folded_spans * grid.threads_per_span))
        .output(0, totals);
  }
  bind_inputs(planner.per_thread(library, grid.scan_kernel, grid.spans * grid.threads_per_span))
      .output(0, *operands[writes_paired ? kPaired : kOut])
      .input(7, totals);
}

// Scratch for a Scaled number in place of each element of `out`. One takes a 64-bit word, or two if
// it is complex.
Tensor scaled_scratch(Planner& planner, const Tensor& out) {
  int words = out.type == Type::c64 ? 2 : 1;
  Tensor scratch = view_of(planner.scratch_of<uint64_t>(out.size() * words), Type::u64, out);
  for (int64_t& stride : scratch.strides) stride *= words;
  return scratch;
}

}  // namespace

void add(Planner& planner, const ScanJob& job) { add_scan(planner, job, Pairing::none, {}); }

void add(Planner& planner, const PairedScanJob& job) {
  Tensor paired = scaled_scratch(planner, job.outer.out);
  add_scan(planner, job.inner, Pairing::keeps_results, paired);
  add_scan(planner, job.outer, job.scales_terms ? Pairing::scales_terms : Pairing::scales_results,
           paired);
}

}  // namespace mi::gpu
