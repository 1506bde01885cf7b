// Gather. See gather.metal.
#include "gpu/plan_gather.h"

#include <bit>

namespace mi::gpu {

namespace {

using namespace operand::indexing;

// The largest power of two, up to `widest`, that divides the size of every row and its address in
// both operands.
int alignment_of(const Indexing& at, const IndexedRows& rows, int widest) {
  uint64_t bits = widest | rows.row.size * rows.unit | at.dense.address() | at.addressed.address();
  for (const Dim& dim : rows.positions) bits |= dim.step[kDense] | dim.step[kAddressed];
  for (size_t k = 0; k < at.indices.size(); ++k) bits |= at.axis_stride(k) * rows.unit;
  return 1 << std::countr_zero(bits);
}

}  // namespace

IndexedRows rows_of(const Indexing& at, int widest) {
  int width = at.dense.width();
  IndexedRows rows{.positions = in_bytes(at.space(), at.operands()), .unit = width};
  const Dim& last = rows.positions.back();
  if (Indexing::moves_index(last) || last.step[kAddressed] != width) return rows;

  rows.row = take_dim(rows.positions, rows.positions.size() - 1);
  if (rows.row.step[kDense] != width) return rows;

  rows.unit = std::max(width, alignment_of(at, rows, widest));
  rows.row.size = rows.row.size * width / rows.unit;
  rows.row.step[kDense] = rows.row.step[kAddressed] = rows.unit;
  return rows;
}

IndexArgs index_args(const Indexing& at, const Space& steps_in_bytes, int unit) {
  IndexArgs args{.walk = walk_of(steps_in_bytes),
                 .total = size_of(steps_in_bytes),
                 .bounds = at.bounds,
                 .indexed_axes = int32_t(at.indices.size()),
                 .unit = unit};
  for (int k = 0; k < args.indexed_axes; ++k) {
    args.axis_size[k] = at.axis_size(k);
    args.axis_step[k] = at.axis_stride(k) * at.addressed.width();
    args.index_type[k] = at.indices[k].type;
  }
  return args;
}

void bind_indices(Launch launch, int first, int count, const Indexing& at) {
  int given = int(at.indices.size());
  for (int k = 0; k < given; ++k) launch.input(first + k, at.indices[k]);
  for (int k = given; k < count; ++k) launch.input(first + k, Buffer{});
}

void add_move(Planner& planner, const Indexing& at, Move move, uint64_t fill) {
  require_supported(at.dense);
  IndexedRows rows = rows_of(at, kVectorBytes);
  bool scatters = move == Move::scatter;
  IndexArgs args = index_args(at, rows.units(), rows.unit);
  args.fill = repeated_through_64_bits(fill, at.dense.width());
  args.scatters = scatters;

  bool has_coordinates = args.indexed_axes > 1;
  const char* kernel = has_coordinates ? "move_by_coordinates" : "move_by_index";
  Launch launch = planner.per_quad("gather", kernel, args.total)
                      .input(0, scatters ? at.dense : at.addressed)
                      .output(1, scatters ? at.addressed : at.dense)
                      .constants(2, args)
                      .output(3, planner.fault_flag());
  bind_indices(launch, 4, has_coordinates ? kMaxIndexedAxes : 1, at);
}

void add(Planner& planner, const GatherJob& job) {
  if (job.at.dense.size() > 0) return add_move(planner, job.at, Move::gather, job.fill);
  if (raises(job.at.bounds.mode)) planner.suspect_fault();
}

}  // namespace mi::gpu
