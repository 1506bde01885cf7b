// Scatter, with no atomics. `choose_strategy` picks one of four ways to share the work:
//
// - private_copies, for many updates to a small output. Each task folds a share of the updates into
//   its own copy of the output, and the copies are then combined. Assignments and products of
//   floats never go this way, because they must keep their order.
//
// In the other three, each task owns a range of the output. It reads all the indices and applies
// the updates that land in its range, so the result does not depend on how the output was divided.
//
// - in_place, where the output's own type can accumulate.
// - widen_all, where it cannot: half precision needs float32, and products of floats need double.
//   A task converts its range, applies the updates, and converts the range back.
// - widen_touched_rows, for few updates to a large output of that kind. A task converts only the
//   rows that get an update.
//
// Many lines that share their indices go to scatter_panels.cpp instead. Withdraw works in place,
// and takes the updates in reverse.
#include <atomic>
#include <bit>
#include <unordered_map>

#include "cpu/kernels/scatter_panels.h"

namespace mi::cpu::MI_LEVEL {

namespace {

enum class Strategy { private_copies, in_place, widen_all, widen_touched_rows };

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

bool multiplies_floats(const ScatterJob& job) {
  return job.fold == Fold::prod && is_inexact(job.out.type);
}

// Whether the result has the same bits however the updates are grouped, if they keep their order.
bool never_rounds(const ScatterJob& job) {
  if (!is_inexact(job.out.type)) return true;
  return (job.fold == Fold::min || job.fold == Fold::max) && job.out.type != Type::c64;
}

// Whether the accumulators are wider than the output's elements.
bool needs_widening(const ScatterJob& job) {
  if (multiplies_floats(job)) return job.out.type != Type::f64;
  return job.fold != Fold::assign && is_inexact(job.out.type) && job.out.width() == 2;
}

void copy_base(const ScatterJob& job, Range range) {
  if (job.base && range.size() > 0)
    Reader(job.base).copy(range.begin, range.size(), job.out.at(range.begin));
}

// A location that many of a tile's entries seem to share, judging by samples, or kNowhere.
template <typename Location>
int64_t hot_location(const Location* locations, int64_t count) {
  if (count < tuning::kMinEntriesForHotLocation) return kNowhere;
  int64_t spacing = count / (tuning::kHotSamples + 1);
  for (int64_t candidate : {locations[0], locations[count / 2], locations[count - 1]}) {
    int votes = 0;
    for (int i = 1; i <= tuning::kHotSamples; ++i) votes += locations[i * spacing] == candidate;
    if (votes >= tuning::kMinHotVotes) return candidate;
  }
  return kNowhere;
}

// Comparisons are as narrow as the locations, since 64-bit ones are slow in vectors.
void flag_locations_in(Range range, Locations locations, int64_t count, uint8_t* flags) {
  locations.visit([=]<typename T>(const T* all) MI_INLINE {
    using Unsigned = std::make_unsigned_t<T>;
    auto limited = [](int64_t bound) {
      return Unsigned(
          std::clamp<int64_t>(bound, std::numeric_limits<T>::min(), std::numeric_limits<T>::max()));
    };
    Unsigned lowest = limited(range.begin), span = limited(range.end - 1) - lowest;
    for (int64_t i = 0; i < count; ++i) flags[i] = Unsigned(all[i]) - lowest <= span;
  });
}

// Judges by a few samples.
bool seems_sorted(const int32_t* locations, int64_t count) {
  int64_t spacing = (count - 1) / tuning::kOrderSamples;
  bool rises = spacing > 0;
  for (int i = 0; i < tuning::kOrderSamples; ++i)
    rises &= locations[i * spacing] <= locations[(i + 1) * spacing];
  return rises;
}

Range span_of(const int32_t* locations, int64_t count) {
  int32_t lowest = INT32_MAX, highest = 0;
  for (int64_t i = 0; i < count; ++i) {
    int32_t location = locations[i];
    lowest = location < lowest ? location : lowest;
    highest = location > highest ? location : highest;
  }
  return {lowest, int64_t(highest) + 1};
}

// For contiguous float32, float64 or complex64.
bool holds_finite_floats(Line line, int64_t count) {
  if (line.type == Type::f64) return are_finite(reinterpret_cast<const double*>(line.data), count);
  return are_finite(reinterpret_cast<const float*>(line.data),
                    count * width_of(line.type) / sizeof(float));
}

class Scatter {
 public:
  explicit Scatter(const ScatterJob& job, bool withdraws = false)
      : job_(job),
        tiling_(job.at, /*keeps_order=*/true),
        loop_(withdraws ? withdraw_loop(job.out.type) : scatter_loop(job.fold, job.at.dense.type)),
        out_size_(job.out.size()),
        update_size_(job.at.dense.size()),
        entries_(update_size_ / tiling_.row.size),
        cost_(2 * ((job.base ? out_size_ : 0) + update_size_) * job.out.width() +
              tuning::kScatterEntryCost * entries_),
        widens_(needs_widening(job)),
        withdraws_(withdraws) {}

  // Returns whether an index was out of bounds.
  bool run() {
    if (!widens_ && !withdraws_ && suits_panels(job_)) return scatter_in_panels(job_);
    bool may_regroup = job_.fold != Fold::assign && !multiplies_floats(job_);
    // Regrouping can overflow where a sum in order does not.
    if (!try_strategy(choose_strategy(may_regroup)))
      try_strategy(choose_strategy(/*may_regroup=*/false));
    if (withdraws_ && faulted_) clear_dropped_entries();
    return faulted_;
  }

 private:
  // The number of threads has no say here, because private copies round in their own way.
  Strategy choose_strategy(bool may_regroup) const {
    bool has_narrow_rows = tiling_.row.size <= tuning::kMaxNarrowRowColumns;
    bool is_small = out_size_ <= (has_narrow_rows ? tuning::kMaxCopyElementsForNarrowRows
                                                  : tuning::kMaxCopyElements);
    // Such tiles each fall into one range of the output, so threads can share them out unaided.
    bool tiles_are_local =
        tuning::kMinOutputPerLocalTile * (tiling_.reach + tiling_.row.size) < out_size_;
    if (may_regroup && is_small && !tiles_are_local && copy_count() > 1)
      return Strategy::private_copies;
    if (!widens_) return Strategy::in_place;
    int64_t touched_work =
        tuning::kTouchedEntryWeight * entries_ + tuning::kTouchedElementWeight * update_size_;
    return touched_work < out_size_ ? Strategy::widen_touched_rows : Strategy::widen_all;
  }

  // Only private copies can fail.
  bool try_strategy(Strategy strategy) {
    int threads = threads_for(cost_);
    switch (strategy) {
      case Strategy::private_copies:
        return try_private_copies(copy_count());
      case Strategy::in_place:
        for_ranges(threads, &Scatter::in_place);
        break;
      case Strategy::widen_all:
        with_wide_type([&]<typename T>(T) {
          for_ranges(round_up(widened_range_count(), threads), &Scatter::widen_all<T>);
        });
        break;
      case Strategy::widen_touched_rows:
        with_wide_type(
            [&]<typename T>(T) { for_ranges(threads, &Scatter::widen_touched_rows<T>); });
        break;
    }
    return true;
  }

  // A power of two, and above 1 or not whatever the number of threads.
  int64_t copy_count() const {
    int64_t affordable = update_size_ / (tuning::kMinUpdatesPerCopiedElement * out_size_);
    if (never_rounds(job_)) {
      int64_t needed = std::bit_ceil<uint64_t>(std::max(2, threads_for(cost_)));
      affordable = std::min(affordable, std::max(needed, affordable / tuning::kSpareCopyFactor));
    }
    return int64_t(std::bit_floor<uint64_t>(
        std::min({affordable, size_of(tiling_.tiles), tuning::kMaxPrivateCopies})));
  }

  int64_t widened_range_count() const {
    int64_t affordable = std::max(tuning::kMaxWidenedRanges, tiling_.row.size);
    return std::min(out_size_ / tuning::kWidenedRangeElements, affordable) + 1;
  }

  // Calls f(T()) with the type of the widened accumulators.
  template <typename F>
  void with_wide_type(F f) const {
    if (!multiplies_floats(job_)) return f(float());
    job_.out.type == Type::c64 ? f(WideComplex()) : f(double());
  }

  Line out_at(int64_t location) const { return {job_.out.at(location), job_.out.type, 1}; }
  Range all_tiles() const { return {0, size_of(tiling_.tiles)}; }

  // Runs `task` on each of `count` ranges that divide the output.
  void for_ranges(int64_t count, void (Scatter::*task)(Range)) {
    // No entry may straddle two ranges, so each starts where a row, or a piece of a row, does.
    auto start = [&](int64_t i) {
      int64_t location = i == count ? out_size_ : out_size_ / count * i;
      int64_t column = location % tiling_.row.size;
      return location - column % tuning::kMaxTileColumns;
    };
    parallel_for(count, cost_, [&](int64_t i) {
      if (start(i) < start(i + 1)) (this->*task)({start(i), start(i + 1)});
    });
  }

  // Calls apply(shift, limit, batch) with the updates of `tiles` that land in `owned`. The batch's
  // locations count from `shift` in the output, and all its updates land below `limit`.
  template <typename F>
  void for_batches(Range tiles, Range owned, F apply) {
    TileLocations resolved(job_.at, tiling_);
    TileBuffer<uint8_t> flags;
    TileBuffer<int32_t> picks;
    // Memory is quicker forwards, so a withdrawal turns around only if two tiles can meet.
    bool backwards =
        withdraws_ && std::any_of(tiling_.tiles.begin(), tiling_.tiles.end(), [](const Dim& dim) {
          return dim.size > 1 && dim.step[indexing::kAddressed] == 0;
        });
    Cursor tile(tiling_.tiles, backwards ? tiles.end - 1 : tiles.begin);
    for (int64_t left = tiles.size(); left > 0; --left, backwards ? tile.previous() : tile.next()) {
      // Whatever its indices, the tile lands in [first, limit).
      int64_t first = tile[indexing::kAddressed], columns = tiling_.columns(tile);
      int64_t limit = first + tiling_.reach + columns;
      if (limit <= owned.begin || first >= owned.end) continue;
      resolved.move_to(tile);
      if (!resolved.all_in_bounds || resolved.base == kNowhere) faulted_ = true;
      if (resolved.base == kNowhere) continue;

      const Locations locations = resolved.locations;
      Range own{owned.begin - resolved.base, owned.end - resolved.base};
      if (own.begin > tiling_.reach || own.end <= -tiling_.reach) continue;
      UpdateBatch batch{.updates = job_.at.dense.at(tile[indexing::kDense]),
                        .entry_step = tiling_.line.step[indexing::kDense],
                        .column_step = tiling_.row.step[indexing::kDense],
                        .columns = columns,
                        .locations = locations,
                        .count = resolved.count,
                        .next_indices = resolved.next_indices};
      if (job_.fold != Fold::assign) {
        int64_t hot =
            locations.visit([&](const auto* all) { return hot_location(all, resolved.count); });
        if (hot >= own.begin && hot < own.end) batch.hot = hot;
      }
      bool owns_all = resolved.all_in_bounds && first >= owned.begin && limit <= owned.end;
      if (!owns_all && locations.int32 && seems_sorted(locations.int32, resolved.count)) {
        // Such a tile mostly lies wholly inside the range, or wholly outside it.
        Range span = span_of(locations.int32, resolved.count);
        if (span.end <= own.begin || span.begin >= own.end) continue;
        owns_all = span.begin >= own.begin && span.end <= own.end;
      }
      if (!owns_all) {
        flag_locations_in(own, locations, resolved.count, flags);
        batch.count = find_flags(flags, resolved.count, picks);
        if (batch.count < resolved.count) batch.picks = picks;
      }
      limit = std::min(limit, owned.end);
      bool copies = job_.fold == Fold::assign && !withdraws_;
      if (copies && resolved.runs.count > 0 && batch.count == resolved.count) {
        for (const int64_t* run = resolved.runs.starts; run[0] < resolved.count; ++run) {
          int64_t location = locations[run[0]];
          const char* updates = batch.updates + run[0] * job_.out.width();
          apply(resolved.base, limit, single_row(updates, run[1] - run[0], &location));
        }
      } else if (batch.count > 0) {
        apply(resolved.base, limit, batch);
      }
    }
  }

  void in_place(Range owned) {
    // The base is copied just ahead of the updates, which then find it in cache.
    int64_t copied = owned.begin;
    for_batches(all_tiles(), owned, [&](int64_t shift, int64_t limit, const UpdateBatch& batch) {
      if (limit > copied) {
        int64_t end = std::min(limit + tuning::kBaseCopyAhead, owned.end);
        copy_base(job_, {std::exchange(copied, end), end});
      }
      loop_(job_.out.data, shift, batch);
    });
    copy_base(job_, {copied, owned.end});
  }

  template <typename T>
  void widen_all(Range owned) {
    Scratch<T> totals;
    copy_base(job_, owned);
    convert_from(out_at(owned.begin), owned.size(), totals.reserve(owned.size()));
    for_batches(all_tiles(), owned, [&](int64_t shift, int64_t, const UpdateBatch& batch) {
      loop_(reinterpret_cast<char*>(&totals[0]), shift - owned.begin, batch);
    });
    convert_to<T>(out_at(owned.begin), owned.size(), totals);
  }

  template <typename T>
  void widen_touched_rows(Range owned) {
    // A row is appended to `totals` when it is first touched, and its updates are sent there.
    std::vector<T> totals;
    std::unordered_map<int64_t, Range> touched;  // by the row's location in the output
    TileBuffer<int64_t> redirected;
    copy_base(job_, owned);
    for_batches(all_tiles(), owned, [&](int64_t shift, int64_t, UpdateBatch batch) {
      int64_t hot = batch.hot;
      for (int64_t i = 0; i < batch.count; ++i) {
        int64_t entry = batch.picks ? batch.picks[i] : i, used = int64_t(totals.size());
        int64_t location = shift + batch.locations[entry];
        auto [found, is_new] = touched.try_emplace(location, Range{used, used + batch.columns});
        const Range& row = found->second;
        if (is_new) {
          totals.resize(row.end);
          convert_from(out_at(location), batch.columns, totals.data() + used);
        }
        redirected.items[entry] = row.begin;
        if (batch.locations[entry] == hot) batch.hot = row.begin;
      }
      batch.locations = {.int64 = redirected};
      loop_(reinterpret_cast<char*>(totals.data()), 0, batch);
    });
    for (auto [location, row] : touched)
      convert_to(out_at(location), row.size(), &totals[row.begin]);
  }

  // No range has taken the entries of a withdrawal that are out of bounds.
  void clear_dropped_entries() const {
    const Tensor& dense = job_.at.dense;
    parallel_ranges(all_tiles().end, cost_, [&](int64_t begin, int64_t end) {
      TileLocations resolved(job_.at, tiling_);
      for (Cursor tile(tiling_.tiles, begin); begin < end; ++begin, tile.next()) {
        resolved.move_to(tile);
        for (int64_t i = 0; i < resolved.count; ++i) {
          if (resolved.base != kNowhere && resolved.locations[i] != kNowhere) continue;
          int64_t entry = tile[indexing::kDense] + i * tiling_.line.step[indexing::kDense];
          fill_line(dense.at(entry), dense.width(), /*bits=*/0, tiling_.columns(tile));
        }
      }
    });
  }

  // Returns false, with the base intact, if a sum of floats is not finite.
  bool try_private_copies(int64_t copies) {
    Type type = widens_ ? Type::f32 : job_.out.type;
    int64_t copy_bytes = round_up(out_size_ * width_of(type), kFalseSharingBytes);
    bool may_overflow = job_.fold == Fold::sum && is_inexact(type);
    // The output serves as copy 0, unless it has the wrong type or holds the only base that a
    // second attempt could start from.
    bool uses_output = !widens_ && (job_.base || !may_overflow);
    Scratch<char> memory;
    memory.reserve((copies - uses_output) * copy_bytes);
    auto copy_at = [&](int64_t i, int64_t location) {
      char* copy = i == 0 && uses_output ? job_.out.data : memory + (i - uses_output) * copy_bytes;
      return copy + location * width_of(type);
    };

    // Copy 0 starts from the base and the others from the identity. Each takes a share of the
    // tiles.
    int64_t tiles = size_of(tiling_.tiles);
    parallel_for(copies, cost_, [&](int64_t i) {
      char* copy = copy_at(i, 0);
      if (i > 0) {
        fill_line(copy, width_of(type), identity_bits(job_.fold, type), out_size_);
      } else {
        copy_base(job_, {0, out_size_});
        if (widens_) {
          convert_from(out_at(0), out_size_, reinterpret_cast<float*>(copy));
        } else if (!uses_output) {
          copy_line(out_at(0), {copy, type, 1}, out_size_);
        }
      }
      Range share{tiles * i / copies, tiles * (i + 1) / copies};
      for_batches(share, {0, out_size_}, [&](int64_t shift, int64_t, const UpdateBatch& batch) {
        loop_(copy, shift, batch);
      });
    });

    // The others are folded into copy 0.
    std::atomic<bool> overflowed = false;
    parallel_ranges(out_size_, copies * copy_bytes, [&](int64_t begin, int64_t end) {
      for (int64_t i = 1; i < copies; ++i) {
        scatter_loop(job_.fold, type)(copy_at(0, 0), 0,
                                      single_row(copy_at(i, begin), end - begin, &begin));
      }
      if (may_overflow && !holds_finite_floats({copy_at(0, begin), type, 1}, end - begin))
        overflowed = true;
    });
    if (overflowed) return false;
    if (uses_output) return true;

    parallel_ranges(out_size_, 2 * copy_bytes, [&](int64_t begin, int64_t end) {
      char* totals = copy_at(0, begin);
      widens_ ? convert_to(out_at(begin), end - begin, reinterpret_cast<float*>(totals))
              : copy_line({totals, type, 1}, out_at(begin), end - begin);
    });
    return true;
  }

  const ScatterJob& job_;
  const Tiling tiling_;
  const ScatterLoop loop_;
  const int64_t out_size_, update_size_;  // in elements
  const int64_t entries_, cost_;
  const bool widens_, withdraws_;

  std::atomic<bool> faulted_ = false;
};

}  // namespace

bool run(const WithdrawJob& job) {
  ScatterJob assignment{.at = job.at, .base = job.base, .out = job.out, .fold = Fold::assign};
  const Tensor& dense = job.at.dense;
  if (job.out.size() > 0 && dense.size() > 0) return Scatter(assignment, /*withdraws=*/true).run();
  fill_line(dense.data, dense.width(), /*bits=*/0, dense.size());
  return run(assignment);
}

bool run(const ScatterJob& job) {
  if (job.out.size() == 0 || job.at.dense.size() == 0) {
    copy_base(job, {0, job.out.size()});
    return true;
  }
  if (job.include_self || job.fold == Fold::assign) return Scatter(job).run();

  // To leave the base out of the fold, a first scatter assigns the identity wherever an update
  // lands.
  Buffer<char, sizeof(uint64_t)> identity;
  fill_line(identity, job.out.width(), identity_bits(job.fold, job.out.type), 1);
  ScatterJob clear = job, fold = job;
  clear.fold = Fold::assign;
  clear.at.dense.data = identity;
  clear.at.dense.type = job.out.type;
  clear.at.dense.strides.assign(job.at.dense.rank(), 0);
  fold.base = {};
  Scatter(clear).run();
  return Scatter(fold).run();
}

}  // namespace mi::cpu::MI_LEVEL
