// Scan and PairedScan. Each line along the axis is a scan of its own, and `choose_method` picks one
// of six ways to walk them.
//
// Where the axis is contiguous, a vector holds consecutive steps of one line (scan_contiguous.h):
//
// - contiguous: a task takes whole lines, a block at a time. Through staging, this also serves a
//   strided axis with too few columns to be worth a vector.
// - contiguous_packed, for short lines that follow one another without gaps: a block holds many.
// - contiguous_chunked, for a few long lines: tasks take chunks of a line and pass the carry on.
//
// Where the axis is strided, a vector holds one step of neighbouring lines, the columns
// (scan_strided.h):
//
// - strided: a task takes a piece of the columns through all the steps. This also serves many tiny
//   lines that cannot be packed.
// - strided_in_parts, for many steps of few columns: tasks take parts of the axis, twice.
// - transposed, for many contiguous lines of an operator that is slow within a vector: a few lines
//   at a time are turned into columns.
//
// The two scans of a PairedScan take turns on a few lines, whose inner results stay in cache.
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/scan_contiguous.h"
#include "cpu/kernels/scan_repair.h"
#include "cpu/kernels/scan_strided.h"

namespace mi::cpu::MI_LEVEL {

namespace {

enum class Method {
  contiguous,
  contiguous_packed,
  contiguous_chunked,
  strided,
  strided_in_parts,
  transposed
};

template <template <typename> class Op>
constexpr int64_t kNarrowestPiece =
    kIsOperator<Op, LogAddExp> ? tuning::kMinLogAddExpPieceColumns : tuning::kMinScanPieceColumns;

// The number of threads has no say here, because each method rounds in its own way.
template <template <typename> class Op, typename T, typename S>
Method choose_method(const ScanOperands<Op, T, S>& scan) {
  const Dim &axis = scan.axis, &columns = scan.lines.back();
  int64_t lines = size_of(scan.lines);
  bool may_regroup = !kMultipliesFloats<Op, T> && scan.lacks(kResets);
  if (axis.step[kOut] == 1) {
    auto is_line = [&](size_t i) { return axis.step[i] == 0 || axis.step[i] == 1; };
    bool can_transpose = std::is_same_v<S, float> && scan.lacks(kResets) &&
                         scan.for_both(kX, is_line) && scan.for_both(kCoefficients, is_line) &&
                         columns.size >= tuning::kMinTransposedScanLines &&
                         axis.size >= tuning::kMaxSquareSide;
    if (can_transpose && (kIsOperator<Op, Affine> || kIsOperator<Op, LogAddExp>))
      return Method::transposed;
    bool can_pack = scan.lines.size() == 1 && scan.lacks(kInitial) && scan.lacks(kResets) &&
                    scan.is_packed(columns, axis);
    if (can_pack && axis.size <= tuning::kMaxPackedScanLength) return Method::contiguous_packed;
    if (axis.size < tuning::kMinContiguousScanLength && columns.size > axis.size)
      return Method::strided;
  } else if (columns.size >= tuning::kMinStridedScanColumns ||
             (columns.size > 1 && scan.lacks(kResets) && scan.is_packed(axis, columns))) {
    bool has_few_long_pieces =
        lines <= tuning::kMaxChunkedScanLines * columns.size &&
        columns.size <= tuning::kMaxPiecesForScanParts * kNarrowestPiece<Op> &&
        axis.size >= tuning::kMinStepsForScanParts &&
        axis.size * columns.size >= tuning::kMinChunkedScanLength;
    return has_few_long_pieces && may_regroup ? Method::strided_in_parts : Method::strided;
  }
  bool has_few_long_lines =
      lines <= tuning::kMaxChunkedScanLines && axis.size >= tuning::kMinChunkedScanLength;
  return has_few_long_lines && may_regroup ? Method::contiguous_chunked : Method::contiguous;
}

// The most columns in a piece: `limit`, or fewer so that each thread gets one.
template <template <typename> class Op, typename T, typename S>
int64_t widest_piece(const ScanOperands<Op, T, S>& scan, Method method, int64_t limit = kBlock) {
  if (method == Method::transposed) return tuning::kTransposedScanLines;
  int64_t columns = scan.lines.back().size;
  int64_t pieces = ceil_div(threads_for(scan.cost()), size_of(scan.lines) / columns);
  return std::clamp(std::min(limit, ceil_div(columns, pieces)), kNarrowestPiece<Op>, kBlock);
}

template <template <typename> class Op, typename T, typename S>
void run_scan(const ScanOperands<Op, T, S>& operands) {
  Method method = choose_method(operands);
  if constexpr (!kMultipliesFloats<Op, T>) {
    if (method == Method::contiguous_chunked) return ContiguousScan(operands).run_chunked();
    if (method == Method::strided_in_parts && StridedScan(operands).run_in_parts()) return;
  }
  auto run_units = [&](const auto& scan) {
    parallel_ranges(scan.units(), operands.cost(),
                    [&](int64_t begin, int64_t end) { scan.run(begin, end, nullptr); });
  };
  if (method >= Method::strided)
    return run_units(StridedScan(operands, widest_piece(operands, method)));
  run_units(ContiguousScan(operands, /*packs=*/method == Method::contiguous_packed));
}

// For elements that are stored as Stored. Floats are staged as such, and become doubles only in
// registers.
template <template <typename> class Op, typename Stored, typename T = Accumulator<Op, Stored>>
using OperandsOf = ScanOperands<
    Op, T, std::conditional_t<std::is_same_v<T, double> && sizeof(Stored) < sizeof(T), float, T>>;

template <template <typename> class InnerOp, typename S>
void run_paired(const PairedScanJob& job) {
  using T = Accumulator<Affine, S>;
  const OperandsOf<InnerOp, S> inner(job.inner, &job.outer, Pairing::keeps_results);
  const OperandsOf<Affine, S> outer(
      job.outer, &job.inner, job.scales_terms ? Pairing::scales_terms : Pairing::scales_results);
  int64_t cost = inner.cost() + outer.cost();
  auto take_turns = [&](const auto& first, const auto& second) {
    int64_t units = ceil_div(tuning::kMinPairedElements, first.unit_size());
    parallel_ranges(first.units(), cost, [&](int64_t begin, int64_t end) {
      Scratch<T> paired;
      paired.reserve(std::min(units, end - begin) * first.unit_size());
      for (; begin < end; begin += units) {
        first.run(begin, std::min(begin + units, end), paired);
        second.run(begin, std::min(begin + units, end), paired);
      }
    });
  };
  Method method = choose_method(outer);
  if (method >= Method::strided) {
    int64_t widest = widest_piece(outer, method, tuning::kMaxPairedElements / outer.axis.size);
    return take_turns(StridedScan(inner, widest), StridedScan(outer, widest));
  }
  bool packs = method == Method::contiguous_packed;
  take_turns(ContiguousScan(inner, packs), ContiguousScan(outer, packs));
}

}  // namespace

bool run(const PairedScanJob& job) {
  if (job.outer.out.size() == 0) return false;
  with_stored_type(job.outer.out.type, [&]<typename S>(S) {
    if constexpr (!std::is_integral_v<S> && !kIsHalf<S>)
      job.inner.fold == Fold::prod ? run_paired<Prod, S>(job) : run_paired<Affine, S>(job);
  });
  repair_overflow(job);
  return false;
}

bool run(const ScanJob& job) {
  if (job.out.size() == 0) return false;
  with_stored_type(job.out.type, [&]<typename S>(S) {
    auto scan = [&]<template <typename> class Op>(Operator<Op>) {
      run_scan(OperandsOf<Op, S>(job));
    };
    if constexpr (!std::is_integral_v<S>) {
      if (job.fold == Fold::logaddexp) return scan(Operator<LogAddExp>());
      if (job.fold == Fold::affine) return scan(Operator<Affine>());
    }
    with_reduction(job.fold, scan);
  });
  return false;
}

}  // namespace mi::cpu::MI_LEVEL
