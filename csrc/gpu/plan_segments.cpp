// SegmentReduce and SegmentIds.
#include "gpu/planner.h"

namespace mi::gpu {

Pyramid::Pyramid(int64_t lines, int64_t entries) {
  // Tiles grow with the job, which keeps the pyramid to a few megabytes.
  int64_t tile =
      round_up(std::max<int64_t>(kFanIn, ceil_div(lines * entries, kFullGrid * kThreads)), kRun);
  shape = {lines, tile, entries / tile, 0, 0};
  for (int64_t tiles = shape.tiles; tiles >= 2; tiles /= kFanIn) ++shape.levels;
}

void Pyramid::build(Planner& planner, const std::string& library, const char* kernel,
                    int value_bytes, std::vector<Binding> bindings) {
  if (shape.levels == 0) return;
  int64_t row_bytes = shape.lines * (value_bytes + kPartialExtraBytes);
  memory = planner.scratch(shape.tiles * kFanIn / (kFanIn - 1) * row_bytes);
  bindings.insert(bindings.begin(), memory);
  planner.per_thread(library, kernel, shape.tiles * shape.lines, bindings);
  for (PyramidArgs level = shape; --level.levels > 0; level.tiles /= kFanIn) {
    planner.per_thread(library, "raise_pyramid", level.tiles / kFanIn * level.lines,
                       {memory, constants(level)});
    level.below += level.tiles;
  }
}

namespace {

// Whether kQuad neighbouring lines make aligned vectors of data and output, and share all else.
bool has_quads(const SegmentJob& job, const Space& lines) {
  Steps side_by_side = {1, 1};
  int64_t elements = lines.back().size | job.out.step() | job.data.step();
  for (const Tensor* tensor : {&job.out, &job.data})
    elements |= tensor->address() / tensor->width();
  for (size_t d = 0; d + 1 < lines.size(); ++d)
    elements |= lines[d].step[operand::segment::kOut] | lines[d].step[operand::segment::kData];
  return lines.back().step == side_by_side && elements % kQuad == 0;
}

}  // namespace

void add(Planner& planner, const SegmentJob& job) {
  require_supported(job.out);
  if (job.out.size() == 0) return planner.suspect_fault();
  OperandList operands = job.operands();
  Space lines = job.lines();
  int columns = folds_quads(job.fold, job.out.type) && has_quads(job, lines) ? kQuad : 1;
  lines.back().size /= columns;
  for (int64_t& step : lines.back().step) step *= columns;
  SegmentArgs args{line_args<7>(operands, lines), job.entries(), job.data.length(),
                   job.out.step() / columns,      job.bounds,    job.mean};
  std::string library =
      columns > 1 ? quad_library("reduce") : fold_library("reduce", job.fold, job.out.type);
  Pyramid pyramid(args.on.count, args.entries);
  std::vector<Binding> bindings = {input(job.data),         input(job.offsets), input(job.rows),
                                   input(job.weights),      input(job.mask),    constants(args),
                                   constants(pyramid.shape)};
  bool is_plain = !job.rows && !job.weights && !job.mask;
  pyramid.build(planner, library, is_plain ? "fold_plain_tiles" : "fold_segment_tiles",
                columns * width_of(accumulator_of(job.fold, job.out.type)), bindings);
  bindings.insert(bindings.begin(), output(job.out));
  bindings.insert(bindings.end(), {input(pyramid.memory), input(job.initial), planner.flag()});
  planner.per_thread(library, is_plain ? "fold_plain_segments" : "fold_segments",
                     job.out.size() / columns, bindings);
}

void add(Planner& planner, const SegmentIdsJob& job) {
  require_supported(job.out);
  if (job.out.size() == 0) return planner.suspect_fault();
  OperandList operands = job.operands();
  SegmentIdsArgs args{line_args<2>(operands, lines_of(operands)), job.offsets.length(), job.limit};
  args.on.pieces = std::max(args.on.pieces, args.offsets);
  planner.per_thread("segment_ids", "find_segments", args.on.count * args.on.pieces,
                     {output(job.out), input(job.offsets), constants(args), planner.flag()});
}

void add(Planner& planner, const SegmentSoftmaxJob& job) {
  require_supported(job.out);
  if (job.out.size() == 0) return planner.suspect_fault();
  // Row-major float32 scratch with the other dimensions of `out`.
  auto scratch = [&](int64_t length) {
    Tensor tensor = job.out;
    tensor.type = Type::f32;
    tensor.origin = tensor.shift = 0;
    tensor.shape.back() = length;
    for (int d = 0; d + 1 < tensor.rank(); ++d) {
      if (tensor.strides[d] >= job.out.step() * job.out.length())
        tensor.strides[d] = tensor.strides[d] / job.out.length() * length;
    }
    tensor.slot = planner.scratch(4 * tensor.size()).slot;
    return tensor;
  };
  Tensor folded = scratch(job.offsets.length() - 1), weights = scratch(job.out.length());
  auto step = [&](Fold fold, const Tensor& from, const char* kernel, const Tensor& to) {
    add(planner,
        SegmentJob{from, job.offsets, {}, {}, {}, {}, folded, fold, false, {Mode::fill, false}});
    OperandList operands = {&to, &from, &job.offsets, &folded};
    SoftmaxArgs args{line_args<4>(operands, lines_of(operands)), folded.length(), job.out.step()};
    planner.per_thread(
        "segment_softmax", kernel, args.on.count * args.on.pieces,
        {output(to), input(from), input(job.offsets), input(folded), constants(args)});
  };
  step(Fold::max, job.data, "weigh_entries", weights);
  step(Fold::sum, weights, "normalize_entries", job.out);
}

}  // namespace mi::gpu
