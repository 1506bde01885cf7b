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

// Float32 scratch that is laid out as `model` is, but whose lines have `length` elements.
Tensor scratch_like(Planner& planner, const Tensor& model, int64_t length) {
  Tensor layout = model;
  layout.shape.back() = length;
  for (int d = 0; d + 1 < layout.rank(); ++d) {
    bool steps_over_lines = layout.strides[d] >= model.step() * model.length();
    if (steps_over_lines) layout.strides[d] = layout.strides[d] / model.length() * length;
  }
  return view_of(planner.scratch_of<float>(layout.size()), Type::f32, layout);
}

// Half of a softmax: folds each segment of `job.data` into `job.out`, and then lets `kernel` write
// to `out` what follows from each entry and its segment's fold.
void add_softmax_step(Planner& planner, const SegmentJob& job, const char* kernel,
                      const Tensor& out) {
  add(planner, job);
  const Tensor& folded = job.out;
  OperandList operands = {&out, &job.data, &job.offsets, &folded};
  SoftmaxArgs args{
      .lines = line_args<operand::segment_softmax::kOperandCount>(operands, lines_of(operands)),
      .segments = folded.length(),
      .side_by_side = out.step()};
  planner.per_thread("segment_softmax", kernel, args.lines.count * args.lines.pieces)
      .output(0, out)
      .input(1, job.data)
      .input(2, job.offsets)
      .input(3, folded)
      .constants(4, args);
}

}  // namespace

void add(Planner& planner, const SegmentJob& job) {
  require_supported(job.out);
  if (job.out.size() == 0) return planner.suspect_fault();
  Space lines = job.lines();
  bool has_quads = folds_quads(job.fold, job.out.type) && lines_form_quads(job, lines);
  FoldKernels fold = fold_kernels("reduce", job.fold, job.out.type, has_quads);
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
  bool is_plain = !job.rows && !job.weights && !job.mask;
  if (pyramid.partials) {
    const char* kernel = is_plain ? "fold_plain_tiles" : "fold_segment_tiles";
    bind_entries(planner.per_thread(fold.library, kernel, pyramid.base_size()))
        .output(0, pyramid.partials);
    add_upper_levels(planner, fold.library, pyramid);
  }
  const char* kernel = is_plain ? "fold_plain_segments" : "fold_segments";
  bind_entries(planner.per_thread(fold.library, kernel, job.out.size() / fold.columns))
      .output(0, job.out)
      .input(8, pyramid.partials)
      .input(9, job.initial)
      .output(10, planner.fault_flag());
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
  Tensor folded = scratch_like(planner, job.out, job.offsets.length() - 1);
  Tensor weights = scratch_like(planner, job.out, job.out.length());
  auto fold_of = [&](Fold fold, const Tensor& data) {
    return SegmentJob{.data = data,
                      .offsets = job.offsets,
                      .out = folded,
                      .fold = fold,
                      .bounds = {.mode = Mode::fill}};
  };
  add_softmax_step(planner, fold_of(Fold::max, job.data), "weigh_entries", weights);
  add_softmax_step(planner, fold_of(Fold::sum, weights), "normalize_entries", job.out);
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
