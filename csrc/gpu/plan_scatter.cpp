// Scatter. It takes the first of these methods that serves:
//
//   method       for                                                           kernels
//   direct       an assignment in which no two updates meet                    gather.metal
//   short lines  any job in which few updates can meet                         short_lines.h
//   tallies      assignments, minima, maxima, integer sums, narrow float sums scatter_tallies.metal
//   sorting      products, complex numbers, and float sums of wide rows        scatter.metal
#include <functional>

#include "gpu/plan_gather.h"
#include "gpu/plan_pyramid.h"
#include "gpu/plan_sort.h"

namespace mi::gpu {

namespace {

using namespace operand::indexing;

// Whether only their indices tell the updates along `dim` apart.
bool may_meet_along(const Dim& dim) { return dim.step[kAddressed] == 0; }

int64_t updates_per_line(const ScatterJob& job, const Space& space) {
  int64_t count = 1;
  for (const Dim& dim : space) count *= may_meet_along(dim) ? dim.size : 1;
  return job.unique ? 1 : count;
}

// Tallies and sorts number the rows of updates in 31 bits, and the slots that they land in in 32.
bool is_countable(const ScatterJob& job, int64_t row) {
  return job.at.dense.size() / row <= INT32_MAX && job.out.size() / row < kNoSlot;
}

// Only the last dimension is sure to form rows: whether others join it depends on strides.
int64_t surest_row(const Indexing& at) {
  int last = at.dense.rank() - 1;
  while (last >= 0 && at.dense.shape[last] == 1) --last;
  bool is_row = last >= 0 && at.addressed.strides[last] == 1 &&
                std::none_of(at.indices.begin(), at.indices.end(),
                             [&](const Tensor& index) { return index.strides[last] != 0; });
  return is_row ? at.dense.shape[last] : 1;
}

class ScatterPlan {
 public:
  ScatterPlan(Planner& planner, const ScatterJob& job)
      : planner_(planner), job_(job), at_(job.at), width_(job.at.dense.width()) {
    // Rows are measured in the updates' type, which may be narrower than the output's.
    at_.addressed.type = at_.dense.type;
  }

  void add_base() {
    IndexArgs copy = copy_args();
    bind_copy(planner_.per_quad("gather", "copy_base", copy.total), copy);
  }

  void add_all() {
    IndexedRows elements = rows_of(at_, width_);
    int64_t line = updates_per_line(job_, elements.positions);
    bool is_assignment = job_.fold == Fold::assign;
    if (is_assignment && line == 1) {
      add_base();
      return add_move(planner_, at_, Move::scatter);
    }
    if (line > kLongestLineOfManyRows && !is_countable(job_, surest_row(at_)))
      throw Unsupported(
          "a GPU scatter takes fewer than 2^31 rows of updates, into fewer than 2^32");

    bool has_many_rows = elements.row.size > 1 && at_.dense.size() > kQuad * kFullGridThreads;
    if (line <= (has_many_rows ? kLongestLineOfManyRows : kThreads)) return add_short_lines(line);
    if (is_assignment) return add_last_updates();
    bool is_wide_float_sum = is_float_sum() && elements.row.size > kWidestTalliedFloatRow;
    bool has_tallies = job_.fold != Fold::prod && job_.out.type != Type::c64 &&
                       !is_wide_float_sum && is_countable(job_, 1);
    has_tallies ? add_tallied_fold(elements) : add_sorted_fold();
  }

 private:
  bool is_float_sum() const { return job_.fold == Fold::sum && is_inexact(job_.out.type); }

  // The bytes of the output that stand for these bytes of updates.
  int64_t widened(int64_t bytes) const { return bytes / width_ * job_.out.width(); }

  FoldArgs fold_args(int unit) const {
    return {.operation = job_.fold,
            .type = at_.dense.type,
            .out_type = job_.out.type,
            .out_unit = int32_t(widened(unit)),
            .include_self = job_.include_self};
  }

  FoldKernels ordered_fold() const {
    bool has_quads = folds_quads(job_.fold, job_.out.type) &&
                     rows_of(at_, kVectorBytes).unit >= kQuad * width_ &&
                     job_.out.address() % (kQuad * job_.out.width()) == 0;
    return fold_kernels("scatter", job_.fold, job_.out.type, has_quads);
  }

  // The copy of the base, which is empty where the output has taken over its buffer.
  IndexArgs copy_args() const {
    if (!job_.base || job_.out.size() == 0) return {};
    const Dims& strides = job_.base.strides;
    // A gradient starts from a broadcast zero, which can then be written as vectors.
    bool is_scalar = std::count(strides.begin(), strides.end(), 0) == job_.base.rank();
    Indexing copy{.dense = job_.out, .addressed = is_scalar ? job_.out : job_.base};
    IndexedRows rows = rows_of(copy, kVectorBytes);
    IndexArgs args = index_args(copy, rows.units(), rows.unit);
    args.scalar_width = is_scalar ? job_.out.width() : 0;
    return args;
  }

  Launch bind_copy(Launch launch, const IndexArgs& copy) const {
    return launch.output(0, job_.out).input(1, job_.base).constants(2, copy);
  }

  // A walk over the updates, with `rescale` applied to its steps in the output.
  template <typename Rescale>
  IndexArgs update_walk(Space space, int unit, Rescale rescale) const {
    for (Dim& dim : space) dim.step[kAddressed] = rescale(dim.step[kAddressed]);
    IndexArgs walk = index_args(at_, space, unit);
    for (int64_t& step : walk.axis_step) step = rescale(step);
    return walk;
  }

  // One that counts the output in slots of `columns` units.
  IndexArgs slot_walk(const Space& space, int64_t columns, int unit) const {
    return update_walk(space, unit, [&](int64_t step) { return step / (columns * unit); });
  }

  Launch bind_walk(Launch launch, const IndexArgs& walk) const {
    bind_indices(launch, 5, kMaxIndexedAxes, at_);
    return launch.constants(3, walk).output(4, planner_.fault_flag());
  }

  // For the kernels that walk only the updates, in which more dimensions may collapse.
  UpdateArgs update_args(IndexedRows rows) const {
    for (Dim& dim : rows.positions) dim.step = {dim.step[kDense]};
    return {.walk = walk_of(rows.positions),
            .positions = size_of(rows.positions),
            .columns = rows.row.size,
            .column_step = rows.row.step[kDense],
            .fold = fold_args(rows.unit)};
  }

  int64_t slot_count(const IndexedRows& rows) const {
    return job_.out.size() * width_ / (rows.row.size * rows.unit);
  }

  void add_short_lines(int64_t length) {
    add_base();
    bool is_assignment = job_.fold == Fold::assign;
    FoldKernels fold = is_assignment ? FoldKernels{.library = "gather"} : ordered_fold();
    IndexedRows rows = rows_of(at_, is_assignment ? kVectorBytes : fold.columns * width_);
    Space space = collapse(rows.units());
    ShortLineArgs lines{.length = uint32_t(length),
                        .per_group = uint32_t(kThreads / length),
                        .is_interleaved = !may_meet_along(space.back())};
    if (length > 1) std::stable_partition(space.begin(), space.end(), std::not_fn(may_meet_along));
    IndexArgs walk = update_walk(space, rows.unit, [&](int64_t step) { return widened(step); });
    walk.scatters = true;

    const char* kernel = is_assignment ? "assign_short_lines" : "fold_short_lines";
    int64_t groups = ceil_div(walk.total / length, lines.per_group);
    bind_walk(planner_.per_thread(fold.library, kernel, groups * kThreads), walk)
        .output(0, job_.out)
        .input(1, at_.dense)
        .constants(2, lines)
        .constants(13, fold_args(rows.unit));
  }

  struct Tallies {
    IndexArgs walk;
    TallyArgs args;
    Buffer memory;
  };

  // A tally of `words` words for each of `slots`, as yet without memory.
  Tallies tallies_for(const IndexArgs& walk, int64_t slots, uint32_t words) const {
    return {.walk = walk,
            .args = {.fold = fold_args(walk.unit),
                     .span = spans_of(1, walk.total, kQuad * kThreads, kSpansPerJob).size,
                     .count = uint32_t(slots),
                     .words = words}};
  }

  // Gives them zeroed scratch. A hash table keeps that in proportion to the updates, and its keys
  // also say which slots have any.
  void add_clearing(Tallies& tallies, bool needs_keys) {
    TallyArgs& args = tallies.args;
    int64_t most_touched = std::min<int64_t>(tallies.walk.total, args.count);
    int64_t table_size = std::max<int64_t>(2 * most_touched, kProbeStep) + 1;
    args.is_hashed = needs_keys || table_size < args.count;
    if (args.is_hashed) args.count = uint32_t(table_size);
    int64_t vectors = ceil_div(int64_t(args.count) * (args.words + args.is_hashed), kQuad);
    tallies.memory = planner_.scratch(vectors * kVectorBytes);
    IndexArgs copy = copy_args();
    bind_copy(planner_.per_quad(kTallyLibrary, "clear_tallies", std::max(copy.total, vectors)),
              copy)
        .output(3, tallies.memory)
        .constants(4, vectors);
  }

  void add_pass(const char* kernel, Tallies& tallies, uint32_t first_word) {
    tallies.args.first_word = first_word;
    int64_t spans = ceil_div(tallies.walk.total, tallies.args.span);
    bind_walk(planner_.per_span(kTallyLibrary, kernel, spans, 1), tallies.walk)
        .output(0, tallies.memory)
        .input(1, at_.dense)
        .constants(2, tallies.args);
  }

  Launch add_writing(const char* kernel, const Tallies& tallies, int64_t columns) {
    return planner_.per_thread(kTallyLibrary, kernel, tallies.args.count * columns)
        .output(0, job_.out)
        .input(1, tallies.memory)
        .constants(2, tallies.args);
  }

  void add_last_updates() {
    IndexedRows rows = rows_of(at_, kVectorBytes);
    Tallies tallies = tallies_for(slot_walk(rows.positions, rows.row.size, rows.unit),
                                  slot_count(rows), /*words=*/1);
    add_clearing(tallies, /*needs_keys=*/false);
    add_pass("raise_tallies", tallies, /*first_word=*/0);
    add_writing("write_winners", tallies, rows.row.size)
        .input(3, at_.dense)
        .constants(4, update_args(rows));
  }

  void add_tallied_fold(const IndexedRows& elements) {
    constexpr int kWordBytes = sizeof(uint32_t);
    uint32_t words = is_float_sum() ? kMostSumWords + 1 : ceil_div(width_, kWordBytes);
    Tallies tallies =
        tallies_for(slot_walk(elements.units(), /*columns=*/1, width_), job_.out.size(), words);
    bool is_integer = !is_inexact(job_.out.type);
    if (job_.fold == Fold::sum && is_integer && width_ >= kWordBytes && job_.include_self) {
      add_base();
      tallies.memory = buffer_of(job_.out);
      return add_pass("add_to_tallies", tallies, /*first_word=*/0);
    }

    // Any tally of integers may be 0, just as one without updates is.
    add_clearing(tallies, /*needs_keys=*/is_integer && !job_.include_self);
    if (job_.fold == Fold::sum) {
      if (!is_integer) add_pass("raise_tallies", tallies, /*first_word=*/kMostSumWords);
      add_pass("add_to_tallies", tallies, /*first_word=*/0);
    } else {
      for (uint32_t word = words; word-- > 0;) add_pass("raise_tallies", tallies, word);
    }
    add_writing("write_tallies", tallies, /*columns=*/1);
  }

  // A stable sort by slot, then a fold of each slot's group of updates in a fixed order.
  void add_sorted_fold() {
    FoldKernels fold = ordered_fold();
    IndexedRows rows = rows_of(at_, fold.columns * width_);
    UpdateArgs args = update_args(rows);
    Buffer slots = planner_.scratch_of<uint32_t>(args.positions);
    IndexArgs copy = copy_args();
    Launch finding =
        planner_.per_quad("gather", "find_slots", std::max(copy.total, args.positions));
    bind_walk(bind_copy(finding, copy), slot_walk(rows.positions, rows.row.size, rows.unit))
        .output(13, slots);

    Buffer order = planner_.scratch_of<uint32_t>(args.positions);
    Buffer sorted_slots = add_sort_of_ids(planner_, slots, slot_count(rows), order, /*rows=*/1,
                                          args.positions, kMostSpansCountedAhead);

    Pyramid pyramid = pyramid_of(planner_, args.columns, args.positions, fold.value_bytes,
                                 /*has_two_levels=*/true);
    auto on_sorted_updates = [&](const char* kernel, int64_t threads) {
      return planner_.per_thread(fold.library, kernel, threads)
          .input(1, at_.dense)
          .input(2, sorted_slots)
          .input(3, order)
          .constants(4, args)
          .constants(5, pyramid.shape);
    };
    if (pyramid.partials) {
      on_sorted_updates("fold_update_tiles", pyramid.base_size()).output(0, pyramid.partials);
      add_upper_levels(planner_, fold.library, pyramid);
    }
    on_sorted_updates("fold_updates", ceil_div(args.positions, kRun) * args.columns)
        .output(0, job_.out)
        .input(6, pyramid.partials);
  }

  static constexpr const char* kTallyLibrary = "scatter_tallies";

  Planner& planner_;
  const ScatterJob& job_;
  Indexing at_;
  const int width_;  // of an update
};

}  // namespace

void add(Planner& planner, const ScatterJob& job) {
  require_supported(job.at.dense);
  require_supported(job.out);
  ScatterPlan plan(planner, job);
  if (job.out.size() > 0 && job.at.dense.size() > 0) return plan.add_all();
  plan.add_base();
  if (raises(job.at.bounds.mode)) planner.suspect_fault();
}

}  // namespace mi::gpu
