// Gather and Scatter.
#include <bit>

#include "gpu/planner.h"

namespace mi::gpu {

namespace {

using enum Indexing::Operand;

// An iteration space in bytes, as positions that each address one contiguous row.
struct Rows {
  // A row moves in the largest units, up to `widest` bytes, that its size and alignment allow.
  Rows(const Indexing& at, int widest) : unit(at.dense.width()) {
    positions = in_bytes(at.space(), at.operands());
    if (Indexing::moves_index(positions.back()) || positions.back().step[kAddressed] != unit)
      return;
    row = take_dim(positions, positions.size() - 1);
    if (row.step[kDense] != unit) return;

    int64_t bytes = row.size * unit;
    uint64_t locations = widest | bytes | at.dense.address() | at.addressed.address();
    for (const Dim& dim : positions) locations |= dim.step[kDense] | dim.step[kAddressed];
    for (size_t k = 0; k < at.indices.size(); ++k) locations |= at.axis_stride(k) * unit;
    unit = std::max(unit, 1 << std::countr_zero(locations));
    row = {bytes / unit, {unit, unit}};
  }

  Space units() const {
    Space space = positions;
    space.push_back(row);
    return space;
  }

  Space positions;
  Dim row;
  int unit;
};

IndexArgs index_args(const Indexing& at, const Space& space, int unit) {
  IndexArgs args{};
  args.walk = walk_of(space);
  args.total = size_of(space);
  args.bounds = at.bounds;
  args.count = int32_t(at.indices.size());
  args.unit = unit;
  for (int k = 0; k < args.count; ++k) {
    args.size[k] = at.axis_size(k);
    args.stride[k] = at.axis_stride(k) * at.addressed.width();
    args.type[k] = at.indices[k].type;
  }
  return args;
}

std::vector<Binding> with_indices(std::vector<Binding> bindings, const Indexing& at, size_t count) {
  for (size_t k = 0; k < count; ++k)
    bindings.push_back(k < at.indices.size() ? input(at.indices[k]) : unused());
  return bindings;
}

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

void add_move(Planner& planner, const Indexing& at, bool scatters, uint64_t fill) {
  require_supported(at.dense);
  Rows rows(at, kVectorBytes);
  IndexArgs args = index_args(at, rows.units(), rows.unit);
  args.scatters = scatters;
  for (int bits = 8 * at.dense.width(); bits < 64; bits *= 2) fill |= fill << bits;
  args.fill = fill;
  bool single = args.count <= 1;
  planner.per_quad(
      "gather", single ? "move_by_index" : "move_by_coordinates", args.total,
      with_indices({input(scatters ? at.dense : at.addressed),
                    output(scatters ? at.addressed : at.dense), constants(args), planner.flag()},
                   at, single ? 1 : kMaxIndexedAxes));
}

}  // namespace

void add(Planner& planner, const GatherJob& job) {
  if (job.at.dense.size() > 0) return add_move(planner, job.at, false, job.fill);
  if (raises(job.at.bounds.mode)) planner.suspect_fault();
}

void add(Planner& planner, const ScatterJob& job) {
  const Indexing& at = job.at;
  require_supported(at.dense);
  if (job.base && job.out.size() > 0)
    add_move(planner, {job.out, job.base, {}, {Mode::fill, false}}, false, 0);
  if (job.out.size() == 0 || at.dense.size() == 0) {
    if (raises(at.bounds.mode)) planner.suspect_fault();
    return;
  }

  bool assigns = job.fold == Fold::assign;
  if (!assigns || !job.unique) require_countable(job);
  int width = job.out.width();
  bool has_quads =
      folds_quads(job.fold, job.out.type) && Rows(at, kVectorBytes).unit >= kQuad * width;
  int columns = has_quads ? kQuad : 1;
  Rows rows(at, assigns ? kVectorBytes : columns * width);
  bool collides = std::any_of(rows.positions.begin(), rows.positions.end(), [](const Dim& dim) {
    return dim.size > 1 && dim.step[kAddressed] == 0;
  });
  if (assigns && (job.unique || !collides)) return add_move(planner, at, true, 0);

  IndexArgs args = index_args(at, rows.positions, rows.unit);
  args.slot_bytes = rows.row.size * rows.unit;
  int64_t positions = args.total, slot_count = job.out.size() * job.out.width() / args.slot_bytes;
  Binding slots = planner.scratch(4 * positions);
  planner.per_quad("gather", "find_slots", positions,
                   with_indices({slots, planner.flag(), constants(args)}, at, kMaxIndexedAxes));

  for (Dim& dim : rows.positions) dim.step = {dim.step[kDense]};
  Binding updates = constants(UpdateArgs{
      walk_of(rows.positions), positions, rows.row.size, rows.row.step[kDense], rows.unit,
      job.out.type, job.include_self, slot_count < positions ? slot_count : 0});
  if (assigns) {
    int64_t fewer = std::min(slot_count, positions);
    Binding winners = planner.scratch(4 * slot_count);
    planner.per_thread("gather", "clear_winners", fewer, {input(slots), winners, updates});
    planner.per_thread("gather", "claim_slots", positions, {input(slots), winners, updates});
    planner.per_thread("gather", "write_winners", fewer * rows.row.size,
                       {input(slots), input(winners), updates, input(at.dense), output(job.out)});
    return;
  }

  // The low bits of kNoSlot must exceed every slot.
  Binding order = planner.scratch(4 * positions);
  slots = add_sort(planner, {Type::u32, slots, unused(), order, 1, positions, positions, 0,
                             int(std::bit_width(uint64_t(slot_count)))});
  std::string library =
      has_quads ? quad_library("scatter") : fold_library("scatter", job.fold, job.out.type);
  Pyramid pyramid(rows.row.size, positions);
  std::vector<Binding> bindings = {input(at.dense), input(slots), input(order), updates,
                                   constants(pyramid.shape)};
  pyramid.build(planner, library, "fold_update_tiles",
                columns * width_of(accumulator_of(job.fold, job.out.type)), bindings);
  bindings.insert(bindings.begin(), output(job.out));
  bindings.push_back(input(pyramid.memory));
  planner.per_thread(library, "fold_updates", ceil_div(positions, kRun) * rows.row.size, bindings);
}

}  // namespace mi::gpu
