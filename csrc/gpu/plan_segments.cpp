// SegmentReduce, SegmentIds, SegmentSoftmax and RowDot. See reduce.metal, segment_ids.metal,
// segment_softmax.metal and row_dots.metal.
#include "gpu/plan_pyramid.h"

namespace mi::gpu {

namespace {

// Whether kQuad neighbouring lines make aligned vectors of data and output, and share all else.
bool lines_form_quads(const SegmentJob& job, const Space& lines) {
  using namespace operand::segment;
  Steps side_by_side = {};
  side_by_side[kOut] = side_by_side[kData] = 1;
  // A union of bits is a multiple of kQuad only if every part is.
  int64_t bits = lines.back().size | job.out.step() | job.data.step();
  for (const Tensor* tensor : {&job.out, &job.data}) bits |= tensor->address() / tensor->width();
  for (size_t d = 0; d + 1 < lines.size(); ++d) bits |= lines[d].step[kOut] | lines[d].step[kData];
  return lines.back().step == side_by_side && bits % kQuad == 0;
}

// Scratch of `type` that is laid out as `model` is, but whose lines have `length` elements.
Tensor scratch_like(Planner& planner, const Tensor& model, Type type, int64_t length) {
  Tensor layout = model;
  layout.shape.back() = length;
  for (int d = 0; d + 1 < layout.rank(); ++d) {
    bool steps_over_lines = layout.strides[d] >= model.step() * model.length();
    if (steps_over_lines) layout.strides[d] = layout.strides[d] / model.length() * length;
  }
  return view_of(planner.scratch(layout.size() * width_of(type)), type, layout);
}

bool is_plain(const SegmentJob& job) { return !job.rows && !job.weights && !job.mask; }

// Folds each segment of `job`, whose lines are `lines`, with `kernel` and the pyramid below it.
void add_segment_folds(Planner& planner, const SegmentJob& job, Space lines,
                       const FoldKernels& fold, const char* kernel) {
  // To the kernels, a quad of lines is one line.
  lines.back().size /= fold.columns;
  for (int64_t& step : lines.back().step) step *= fold.columns;
  SegmentArgs args{.lines = line_args<operand::segment::kOperandCount>(job.operands(), lines),
                   .entries = job.entries(),
                   .rows = job.data.length(),
                   .side_by_side = job.out.step() / fold.columns,
                   .bounds = job.bounds,
                   .mean = job.mean};

  Pyramid pyramid = pyramid_of(planner, args.lines.count, args.entries, fold.value_bytes);
  auto bind_entries = [&](Launch launch) {
    return launch.input(1, job.data)
        .input(2, job.offsets)
        .input(3, job.rows)
        .input(4, job.weights)
        .input(5, job.mask)
        .constants(6, args)
        .constants(7, pyramid.shape);
  };
  if (pyramid.partials) {
    const char* of_tiles = is_plain(job) ? "fold_plain_tiles" : "fold_segment_tiles";
    bind_entries(planner.per_thread(fold.library, of_tiles, pyramid.base_size()))
        .output(0, pyramid.partials);
    add_upper_levels(planner, fold.library, pyramid);
  }
  bind_entries(planner.per_thread(fold.library, kernel, job.out.size() / fold.columns))
      .output(0, job.out)
      .input(8, pyramid.partials)
      .input(9, job.initial)
      .output(10, planner.fault_flag());
}

}  // namespace

void add(Planner& planner, const SegmentJob& job) {
  require_supported(job.out);
  if (job.out.size() == 0) return planner.suspect_fault();
  Space lines = job.lines();
  bool has_quads = folds_quads(job.fold, job.out.type) && lines_form_quads(job, lines);
  add_segment_folds(planner, job, std::move(lines),
                    fold_kernels("reduce", job.fold, job.out.type, has_quads),
                    is_plain(job) ? "fold_plain_segments" : "fold_segments");
}

void add(Planner& planner, const SegmentIdsJob& job) {
  require_supported(job.out);
  if (job.out.size() == 0) return planner.suspect_fault();
  OperandList operands = job.operands();
  SegmentIdsArgs args{
      .lines = line_args<operand::segment_ids::kOperandCount>(operands, lines_of(operands)),
      .offsets = job.offsets.length(),
      .limit = job.limit};
  // Each offset needs a thread to check it.
  args.lines.pieces = std::max(args.lines.pieces, args.offsets);
  planner.per_thread("segment_ids", "find_segments", args.lines.count * args.lines.pieces)
      .output(0, job.out)
      .input(1, job.offsets)
      .constants(2, args)
      .output(3, planner.fault_flag());
}

void add(Planner& planner, const SegmentSoftmaxJob& job) {
  require_supported(job.out);
  if (job.out.size() == 0) return planner.suspect_fault();
  // A normalizer is two floats, as a complex number is.
  Tensor normalizers = scratch_like(planner, job.out, Type::c64, job.offsets.length() - 1);
  SegmentJob weighing{.data = job.data, .offsets = job.offsets, .out = normalizers};
  FoldKernels fold{.library = softmax_library(), .columns = 1, .value_bytes = sizeof(float)};
  if (normalizers.size() == 0) {
    planner.suspect_fault();
  } else {
    add_segment_folds(planner, weighing, weighing.lines(), fold, "weigh_segments");
  }

  OperandList operands = {&job.out, &job.data, &normalizers, &job.offsets};
  SoftmaxArgs args{.lines = line_args<kSoftmaxOperands>(operands, lines_of(operands)),
                   .segments = normalizers.length(),
                   .side_by_side = job.out.step()};
  args.lines.pieces = ceil_div(args.lines.length, kSoftmaxPiece);
  planner.per_thread(fold.library, "normalize_entries", args.lines.count * args.lines.pieces)
      .output(0, job.out)
      .input(1, job.data)
      .input(2, job.offsets)
      .input(3, normalizers)
      .constants(4, args);
}

void add(Planner& planner, const RowDotJob& job) {
  require_supported(job.out);
  if (job.out.size() == 0) return planner.suspect_fault();
  OperandList operands = job.operands();
  RowDotArgs args{.lines = line_args<operand::row_dot::kOperandCount>(operands, lines_of(operands)),
                  .a_row = strand_of(job.a, job.a_column_step),
                  .b_row = strand_of(job.b, job.b_column_step),
                  .a_rows = job.a.length(),
                  .b_rows = job.b.length(),
                  .columns = job.columns,
                  .side_by_side = job.out.step(),
                  .bounds = job.bounds};
  // Rows without columns have no memory.
  auto rows = [&](const Tensor& table) { return job.columns > 0 ? table : Tensor{}; };
  planner.per_thread("row_dots", "find_dots", job.out.size())
      .output(0, job.out)
      .input(1, rows(job.a))
      .input(2, job.a_rows)
      .input(3, rows(job.b))
      .input(4, job.b_rows)
      .constants(5, args)
      .output(6, planner.fault_flag());
}

}  // namespace mi::gpu
