// Select, Arange, Scan and Compact.
#include <bit>
#include <cmath>
#include <utility>

#include "gpu/planner.h"

namespace mi::gpu {

namespace {

// The same elements from the other end.
Tensor reversed(Tensor tensor) {
  if (!tensor) return tensor;
  tensor.shift += (tensor.length() - 1) * tensor.step() * tensor.width();
  tensor.strides.back() *= -1;
  return tensor;
}

// Each thread also folds the totals of the spans before its own, so spans are few and long.
int64_t cut_columns(ScanArgs& args) {
  int64_t length = args.on.length;
  int64_t wanted = std::max<int64_t>(1, kFullGrid * kThreads / 2 / args.on.count);
  args.span =
      round_up(std::max({ceil_div(length, wanted), int64_t(std::sqrt(length)), int64_t(32)}), kRun);
  args.has_totals = length > args.span;
  return ceil_div(length, args.span);
}

// Lines that follow one another are scanned as one, whose runs are full and aligned.
void join_lines(ScanArgs& args) {
  LineArgs<operand::scan::kOperandCount>& on = args.on;
  bool joins = on.length % kRun != 0 && on.count > 1 && on.lines.rank == 1 &&
               on.strand[operand::scan::kInitial].width == 0;
  for (int i = 0; i < operand::scan::kOperandCount; ++i)
    joins &= on.lines.step[0][i] == on.strand[i].step * on.length;
  if (!joins) return;
  args.period = on.length;
  on.length *= std::exchange(on.count, 1);
  on.pieces = ceil_div(on.length, kRun);
}

// Spans of whole lines need no first dispatch.
int64_t cut_lines(ScanArgs& args) {
  join_lines(args);
  int64_t pieces = args.on.count * args.on.pieces;
  int64_t whole = args.period ? args.period / std::gcd<int64_t>(args.period, kRun) : args.on.pieces;
  int64_t wholes = pieces / whole;
  args.span = whole <= 4 * kThreads || wholes >= kFullGrid / 4
                  ? whole * std::max<int64_t>({1, kThreads / whole, wholes / (8 * kFullGrid)})
                  : round_up(ceil_div(pieces, kSpanBlock * kMostSpanBlocks), kThreads);
  args.has_totals = args.span % whole != 0 && pieces > args.span;
  return ceil_div(pieces, args.span);
}

void add_scan(Planner& planner, const ScanJob& job, Pairing pairing, const Tensor& paired) {
  require_supported(job.out);
  if (job.out.size() == 0) return;
  std::vector<Tensor> tensors = {job.out, job.x, job.coefficients, job.initial, job.resets, paired};
  OperandList operands;
  for (Tensor& tensor : tensors) {
    if (job.reverse) tensor = reversed(tensor);
    operands.push_back(&tensor);
  }
  Space lines = in_memory_order(space_of(operands, 0, job.out.rank() - 1));
  ScanArgs args{
      line_args<operand::scan::kOperandCount>(operands, lines), 0, 0, 0, job.inclusive, pairing};
  int64_t count = args.on.count;

  bool by_columns = job.out.step() != 1 && lines.back().size >= 8;
  int64_t spans = by_columns ? cut_columns(args) : cut_lines(args);

  std::string library = fold_library("scan", job.fold, job.out.type);
  std::vector<Binding> bindings = {unused()};
  for (int i = operand::scan::kX; i <= operand::scan::kResets; ++i)
    bindings.push_back(input(tensors[i]));
  bool keeps = pairing == Pairing::keeps_results;
  bindings.push_back(keeps ? unused() : input(tensors[operand::scan::kPaired]));
  bindings.push_back(constants(args));
  if (args.has_totals) {
    bindings[0] = planner.scratch((spans - 1) * (by_columns ? count : 1) * kLinkBytes);
    by_columns ? planner.per_thread(library, "fold_columns", (spans - 1) * count, bindings)
               : planner.per_span(library, "fold_spans", spans - 1, 1, bindings);
  }
  bindings.push_back(input(bindings[0]));
  bindings[0] = output(tensors[keeps ? operand::scan::kPaired : operand::scan::kOut]);
  by_columns ? planner.per_thread(library, "scan_columns", spans * count, bindings)
             : planner.per_span(library, "scan_spans", spans, 1, bindings);
}

}  // namespace

void add(Planner& planner, const SelectJob& job) {
  require_supported(job.out);
  if (job.out.size() == 0) return;
  OperandList operands = job.operands();
  Space lines = in_memory_order(space_of(operands, 0, job.out.rank()));
  Dim along = take_dim(lines, lines.size() - 1);
  SelectArgs args = line_args<4>(operands, lines, along);
  args.pieces = ceil_div(args.length, kVectorBytes / job.out.width());
  planner.per_thread(
      "select", "select_pieces", args.count * args.pieces,
      {output(job.out), input(job.condition), input(job.x), input(job.y), constants(args)});
}

void add(Planner& planner, const ArangeJob& job) {
  require_supported(job.out);
  auto narrowed = [&](uint64_t bits) {
    return is_inexact(job.out.type) ? std::bit_cast<uint32_t>(float(std::bit_cast<double>(bits)))
                                    : bits;
  };
  ArangeArgs args{job.out.size(), narrowed(job.start), narrowed(job.step), job.out.type, 0};
  planner.per_quad("elementwise", "count_up", args.size, {output(job.out), constants(args)});
}

void add(Planner& planner, const ScanJob& job) { add_scan(planner, job, Pairing::none, {}); }

void add(Planner& planner, const PairedScanJob& job) {
  // A Scaled number takes one 64-bit word, or two if it is complex.
  Tensor paired = job.outer.out;
  int words = paired.type == Type::c64 ? 2 : 1;
  paired.type = Type::u64;
  paired.origin = paired.shift = 0;
  for (int64_t& stride : paired.strides) stride *= words;
  paired.slot = planner.scratch(paired.size() * words * paired.width()).slot;
  add_scan(planner, job.inner, Pairing::keeps_results, paired);
  add_scan(planner, job.outer, job.scales_terms ? Pairing::scales_terms : Pairing::scales_results,
           paired);
}

void add(Planner& planner, const CompactJob& job) {
  using enum CompactJob::Output;
  require_supported(job.mask);
  if (job.out.size() == 0) {
    if (job.checked) planner.suspect_fault();
    return;
  }
  Tensor none;
  Space batches = job.batches();
  Space entries =
      collapse(space_of({&none, &job.mask, &job.values}, job.batch_dims, job.mask.rank()));
  OperandList operands = job.operands();
  int64_t rows = size_of(batches);
  Spans spans(rows, job.length(), 2 * kTile, kFullGrid);

  CompactArgs args{};
  args.batches = walk_of(in_bytes(batches, operands));
  args.entries = walk_of(in_bytes(entries, operands));
  args.mask = strand_of(job.mask, entries.back().step[operand::compact::kMask]);
  args.values = strand_of(job.values, entries.back().step[operand::compact::kValues]);
  args.length = job.length();
  args.span = spans.size;
  args.spans = spans.count;
  args.capacity = job.capacity();
  args.source_step = job.source.step() * job.source.width();
  std::copy(job.mask.shape.begin() + job.batch_dims, job.mask.shape.end(), args.shape);
  args.fill = job.fill;
  args.rank = job.mask.rank() - job.batch_dims;
  args.width = job.out.width();
  args.output = job.output;
  args.checked = job.checked;

  Binding counts = planner.scratch(8 * rows * spans.count);
  planner.per_span("compact", "count_spans", spans.count, rows,
                   {counts, input(job.mask), constants(args)});
  planner.per_span("compact", "write_spans", job.output == count ? 1 : spans.count, rows,
                   {output(job.out), input(job.mask), constants(args), input(counts),
                    input(job.values), input(job.source), planner.flag()});
}

}  // namespace mi::gpu
