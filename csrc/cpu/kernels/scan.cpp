// Scan and PairedScan. Each line along the axis is a scan of its own, and `choose_method` picks one
// of five ways to walk them.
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
// - strided: a block holds one step. This also serves many tiny lines that cannot be packed.
// - strided_packed, for a few columns whose steps follow one another without gaps: a block holds
//   many steps.
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/scan_contiguous.h"
#include "cpu/kernels/scan_repair.h"
#include "cpu/kernels/scan_strided.h"

namespace mi::cpu::MI_LEVEL {

namespace {

enum class Method { contiguous, contiguous_packed, contiguous_chunked, strided, strided_packed };

// The number of threads has no say here, because each method rounds in its own way.
Method choose_method(const ScanLayout& scan, bool may_regroup) {
  const ScanJob& job = scan.job;
  const Dim &axis = scan.axis, &columns = scan.lines.back();
  if (axis.step[kOut] == 1) {
    bool can_pack =
        scan.lines.size() == 1 && !job.initial && !job.resets && scan.is_packed(columns, axis);
    if (can_pack && axis.size <= tuning::kMaxPackedScanLength) return Method::contiguous_packed;
    if (axis.size < tuning::kMinContiguousScanLength && columns.size > axis.size)
      return Method::strided;
  } else if (columns.size >= tuning::kMinStridedScanColumns) {
    bool can_pack = !job.resets && scan.is_packed(axis, columns);
    return can_pack && columns.size <= tuning::kMaxPackedScanColumns ? Method::strided_packed
                                                                     : Method::strided;
  }
  bool has_few_long_lines = size_of(scan.lines) <= tuning::kMaxChunkedScanLines &&
                            axis.size >= tuning::kMinChunkedScanLength;
  return has_few_long_lines && may_regroup && !job.resets ? Method::contiguous_chunked
                                                          : Method::contiguous;
}

template <template <typename> class Op, typename T, typename S>
void run_scan(ScanOperands<Op, T, S> operands) {
  using Contiguous = ContiguousScan<Op, T, S>;
  using Strided = StridedScan<Op, T, S>;
  constexpr bool kMayRegroup = !kMultipliesFloats<Op, T>;
  switch (choose_method(operands, kMayRegroup)) {
    case Method::contiguous:
      return Contiguous(std::move(operands)).run();
    case Method::contiguous_packed:
      return Contiguous(std::move(operands)).run_packed();
    case Method::contiguous_chunked:
      if constexpr (kMayRegroup) Contiguous(std::move(operands)).run_chunked();
      return;
    case Method::strided:
      return Strided(std::move(operands)).run();
    case Method::strided_packed:
      return Strided(std::move(operands)).run_packed();
  }
}

// For elements that are stored as Stored. Floats are staged as such, and become doubles only in
// registers.
template <template <typename> class Op, typename Stored, typename T = Accumulator<Op, Stored>>
using OperandsOf = ScanOperands<
    Op, T, std::conditional_t<std::is_same_v<T, double> && sizeof(Stored) < sizeof(T), float, T>>;

template <typename S>
void run_paired(const PairedScanJob& job) {
  Scratch<Accumulator<Affine, S>> paired;
  paired.reserve(job.outer.out.size());
  if (job.inner.fold == Fold::prod) {
    run_scan(OperandsOf<Prod, S>(job.inner, Pairing::keeps_results, paired));
  } else {
    run_scan(OperandsOf<Affine, S>(job.inner, Pairing::keeps_results, paired));
  }
  Pairing pairing = job.scales_terms ? Pairing::scales_terms : Pairing::scales_results;
  run_scan(OperandsOf<Affine, S>(job.outer, pairing, paired));
}

}  // namespace

bool run(const PairedScanJob& job) {
  if (job.outer.out.size() == 0) return false;
  with_stored_type(job.outer.out.type, [&]<typename S>(S) {
    if constexpr (!std::is_integral_v<S>) run_paired<S>(job);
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
