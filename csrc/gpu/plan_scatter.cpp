// Scatter. Assignments use gather.metal, and folds scatter.metal.
#include "gpu/plan_gather.h"
#include "gpu/plan_pyramid.h"
#include "gpu/plan_sort.h"

namespace mi::gpu {

namespace {

using namespace operand::indexing;

// Updates that may meet are numbered in 31 bits, and the slots that they land in in 32. Only the
// last dimension is sure to form rows: whether others join it depends on strides.
void require_countable(const ScatterJob& job) {
  const Indexing& at = job.at;
  int64_t row = 1;
  int last = at.dense.rank() - 1;
  while (last >= 0 && at.dense.shape[last] == 1) --last;
  if (last >= 0 && at.addressed.strides[last] == 1 &&
      std::none_of(at.indices.begin(), at.indices.end(),
                   [&](const Tensor& index) { return index.strides[last] != 0; })) {
    row = at.dense.shape[last];
  }
  if (at.dense.size() / row > INT32_MAX || job.out.size() / row >= kNoSlot)
    throw Unsupported("a GPU scatter takes fewer than 2^31 rows of updates, into fewer than 2^32");
}

// A copy is a gather with no indices.
void add_copy(Planner& planner, const Tensor& from, const Tensor& to) {
  add_move(planner, {.dense = to, .addressed = from, .bounds = {.mode = Mode::fill}}, Move::gather);
}

// Whether along some dimension only the indices can tell the updates' slots apart.
bool updates_may_meet(const IndexedRows& rows) {
  return std::any_of(rows.positions.begin(), rows.positions.end(),
                     [](const Dim& dim) { return dim.size > 1 && dim.step[kAddressed] == 0; });
}

// The rows of updates, each with the slot that it lands in.
struct PlacedUpdates {
  UpdateArgs args;
  Buffer slots;
  int64_t slot_count;
};

PlacedUpdates add_slots(Planner& planner, const ScatterJob& job, IndexedRows rows) {
  IndexArgs args = index_args(job.at, rows.positions, rows.unit);
  args.slot_bytes = rows.row.size * rows.unit;
  int64_t positions = args.total;
  int64_t slot_count = job.out.size() * job.at.dense.width() / args.slot_bytes;
  Buffer slots = planner.scratch_of<uint32_t>(positions);
  Launch launch = planner.per_quad("gather", "find_slots", positions)
                      .output(0, slots)
                      .output(1, planner.fault_flag())
                      .constants(2, args);
  bind_indices(launch, 3, kMaxIndexedAxes, job.at);

  // From here on only the updates are walked, so more of their dimensions may collapse.
  for (Dim& dim : rows.positions) dim.step = {dim.step[kDense]};
  return {.args = {.walk = walk_of(rows.positions),
                   .positions = positions,
                   .columns = rows.row.size,
                   .column_step = rows.row.step[kDense],
                   .unit = rows.unit,
                   .type = job.at.dense.type,
                   .out_unit = rows.unit / job.at.dense.width() * job.out.width(),
                   .out_type = job.out.type,
                   .include_self = job.include_self,
                   .slots = slot_count < positions ? slot_count : 0},
          .slots = slots,
          .slot_count = slot_count};
}

// An integer atomic maximum picks the last update of each slot, which is then copied.
void add_last_updates(Planner& planner, const ScatterJob& job, const PlacedUpdates& updates) {
  const UpdateArgs& args = updates.args;
  int64_t fewer_rows = std::min(updates.slot_count, args.positions);
  Buffer winners = planner.scratch_of<uint32_t>(updates.slot_count);
  planner.per_thread("gather", "clear_winners", fewer_rows)
      .input(0, updates.slots)
      .output(1, winners)
      .constants(2, args);
  planner.per_thread("gather", "claim_slots", args.positions)
      .input(0, updates.slots)
      .output(1, winners)
      .constants(2, args);
  planner.per_thread("gather", "write_winners", fewer_rows * args.columns)
      .input(0, updates.slots)
      .input(1, winners)
      .constants(2, args)
      .input(3, job.at.dense)
      .output(4, job.out);
}

void add_assignment(Planner& planner, const ScatterJob& job) {
  if (job.unique) return add_move(planner, job.at, Move::scatter);
  require_countable(job);
  IndexedRows rows = rows_of(job.at, kVectorBytes);
  if (!updates_may_meet(rows)) return add_move(planner, job.at, Move::scatter);
  add_last_updates(planner, job, add_slots(planner, job, std::move(rows)));
}

// A stable sort by slot, then a fold of each slot's group of updates in a fixed order.
void add_sorted_fold(Planner& planner, ScatterJob job) {
  require_countable(job);
  // Rows and slots are measured in the updates' type, which may be narrower than the output's.
  job.at.addressed.type = job.at.dense.type;
  int width = job.at.dense.width();
  bool has_quads = folds_quads(job.fold, job.out.type) &&
                   rows_of(job.at, kVectorBytes).unit >= kQuad * width &&
                   job.out.address() % (kQuad * job.out.width()) == 0;
  FoldKernels fold = fold_kernels("scatter", job.fold, job.out.type, has_quads);
  PlacedUpdates updates = add_slots(planner, job, rows_of(job.at, fold.columns * width));
  const UpdateArgs& args = updates.args;

  Buffer order = planner.scratch_of<uint32_t>(args.positions);
  Buffer sorted_slots = add_sort_of_ids(planner, updates.slots, updates.slot_count, order,
                                        /*rows=*/1, args.positions);

  Pyramid pyramid = pyramid_of(planner, args.columns, args.positions, fold.value_bytes);
  auto bind_sorted_updates = [&](Launch launch) {
    return launch.input(1, job.at.dense)
        .input(2, sorted_slots)
        .input(3, order)
        .constants(4, args)
        .constants(5, pyramid.shape);
  };
  if (pyramid.partials) {
    bind_sorted_updates(planner.per_thread(fold.library, "fold_update_tiles", pyramid.base_size()))
        .output(0, pyramid.partials);
    add_upper_levels(planner, fold.library, pyramid);
  }
  int64_t threads = ceil_div(args.positions, kRun) * args.columns;
  bind_sorted_updates(planner.per_thread(fold.library, "fold_updates", threads))
      .output(0, job.out)
      .input(6, pyramid.partials);
}

}  // namespace

void add(Planner& planner, const ScatterJob& job) {
  require_supported(job.at.dense);
  if (job.base && job.out.size() > 0) add_copy(planner, job.base, job.out);

  if (job.out.size() == 0 || job.at.dense.size() == 0) {
    if (raises(job.at.bounds.mode)) planner.suspect_fault();
  } else if (job.fold == Fold::assign) {
    add_assignment(planner, job);
  } else {
    add_sorted_fold(planner, job);
  }
}

}  // namespace mi::gpu
