// Each task owns a range of the output and applies, in order, the updates that land in it. That
// needs no atomics, and the result does not depend on how the output was divided.
#include <atomic>
#include <bit>
#include <unordered_map>

#include "cpu/kernels/scatter_loops.h"

namespace mi::cpu::MI_LEVEL {

namespace {

constexpr int64_t kCachedElements = 256 << 10;

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// A location that a few samples of the line agree on, or kNowhere.
template <typename Location>
int64_t common_location(const Location* locations, int64_t count) {
  if (count < 128) return kNowhere;
  for (int64_t candidate : {locations[0], locations[count / 2], locations[count - 1]}) {
    int votes = 0;
    for (int i = 1; i <= 16; ++i) votes += locations[i * (count / 17)] == candidate;
    if (votes >= 5) return candidate;
  }
  return kNowhere;
}

bool holds_finite_floats(Line line, int64_t count) {
  if (line.type == Type::f64) return are_finite(reinterpret_cast<const double*>(line.data), count);
  return are_finite(reinterpret_cast<const float*>(line.data),
                    count * width_of(line.type) / sizeof(float));
}

class Scatter {
 public:
  explicit Scatter(const ScatterJob& job)
      : job_(job),
        tiling_(job.at, true),
        loop_(scatter_loop(job.fold, job.out.type)),
        size_(job.out.size()),
        updates_(job.at.dense.size()),
        entries_(updates_ / tiling_.row.size),
        bytes_(((job.base ? 2 * size_ : 0) + 2 * updates_) * job.out.width() + 8 * entries_),
        multiplies_(job.fold == Fold::prod && is_inexact(job.out.type)),
        widens_(multiplies_ ? job.out.type != Type::f64
                            : job.fold != Fold::assign && is_inexact(job.out.type) &&
                                  job.out.width() == 2) {}

  bool run() {
    auto copies = int64_t(std::bit_floor<uint64_t>(
        std::min({updates_ / (3 * size_), size_of(tiling_.tiles), int64_t(8)})));
    // Sharing out the output makes every thread read every index, which narrow rows cannot afford.
    int64_t most = tiling_.row.size <= 4 ? 4 * kCachedElements : kCachedElements;
    // Tiles that each reach a small part of the output divide among its ranges at no cost.
    bool is_local = 16 * (tiling_.reach + tiling_.row.size) < size_;
    bool may_regroup = job_.fold != Fold::assign && !multiplies_;
    if (may_regroup && size_ <= most && copies > 1 && !is_local && through_private_copies(copies))
      return faulted_;
    if (!widens_) {
      for_ranges(threads_for(bytes_), &Scatter::in_place);
    } else if (!multiplies_) {
      widening<float>();
    } else {
      job_.out.type == Type::c64 ? widening<WideComplex>() : widening<double>();
    }
    return faulted_;
  }

  static void copy_base(const ScatterJob& job, Range range) {
    if (job.base && range.size() > 0)
      Reader(job.base).copy(range.begin, range.size(), job.out.at(range.begin));
  }

 private:
  Line out_at(int64_t location) const { return {job_.out.at(location), job_.out.type, 1}; }

  void for_ranges(int64_t count, void (Scatter::*task)(Range)) {
    // No piece of a row may straddle two ranges.
    auto bound = [&](int64_t i) {
      int64_t location = i == count ? size_ : size_ / count * i;
      return location - location % tiling_.row.size % tuning::kMaxTileColumns;
    };
    parallel_for(count, bytes_, [&](int64_t i) {
      if (bound(i) < bound(i + 1)) (this->*task)({bound(i), bound(i + 1)});
    });
  }

  // Calls apply(base, reached, batch) with the updates of `tiles` that land in `owned`. None of
  // them lands at or beyond `reached`.
  template <typename F>
  void for_batches(Range tiles, Range owned, F apply) {
    TileLocations line(job_.at, tiling_);
    TileBuffer<uint8_t> flags;
    TileBuffer<int32_t> picks;
    Cursor tile(tiling_.tiles, tiles.begin);
    for (int64_t t = tiles.begin; t < tiles.end; ++t, tile.next()) {
      int64_t first = tile[Indexing::kAddressed], columns = tiling_.columns(tile);
      int64_t reached = first + tiling_.reach + columns;
      if (reached <= owned.begin || first >= owned.end) continue;
      line.move_to(tile);
      if (!line.all_in_bounds || line.base == kNowhere) faulted_ = true;
      if (line.base == kNowhere) continue;

      const Locations locations = line.locations;
      auto is_owned = [lowest = uint64_t(owned.begin - line.base), size = uint64_t(owned.size())](
                          int64_t location) { return uint64_t(location) - lowest < size; };
      UpdateBatch batch{job_.at.dense.at(tile[Indexing::kDense]),
                        tiling_.line.step[Indexing::kDense],
                        tiling_.row.step[Indexing::kDense],
                        columns,
                        locations,
                        nullptr,
                        line.count};
      batch.next_indices = line.next_indices;
      if (job_.fold != Fold::assign) {
        int64_t hot =
            locations.visit([&](const auto* all) { return common_location(all, line.count); });
        if (is_owned(hot)) batch.hot = hot;
      }
      if (!line.all_in_bounds || first < owned.begin || reached > owned.end) {
        locations.visit([&, n = line.count](const auto* all) MI_INLINE {
          for (int64_t i = 0; i < n; ++i) flags.items[i] = is_owned(all[i]);
        });
        batch.count = find_flags(flags, line.count, picks);
        if (batch.count < line.count) batch.picks = picks;
      }
      reached = std::min(reached, owned.end);
      if (job_.fold == Fold::assign && line.runs.count > 0 && batch.count == line.count) {
        for (const int64_t* run = line.runs.starts; *run < line.count; ++run) {
          int64_t location = locations[*run];
          apply(line.base, reached,
                UpdateBatch{batch.updates + *run * job_.out.width(),
                            0,
                            1,
                            run[1] - *run,
                            {&location},
                            nullptr,
                            1});
        }
      } else if (batch.count > 0) {
        apply(line.base, reached, batch);
      }
    }
  }

  Range all_tiles() const { return {0, size_of(tiling_.tiles)}; }

  void in_place(Range owned) {
    // The base is copied just ahead of the updates, which then find it in cache.
    constexpr int64_t kCopyAhead = 32 << 10;
    int64_t copied = owned.begin;
    for_batches(all_tiles(), owned, [&](int64_t base, int64_t reached, const UpdateBatch& batch) {
      if (reached > copied) {
        int64_t end = std::min(reached + kCopyAhead, owned.end);
        copy_base(job_, {std::exchange(copied, end), end});
      }
      loop_(job_.out.data, base, batch);
    });
    copy_base(job_, {copied, owned.end});
  }

  template <typename T>
  void widening() {
    if (64 * entries_ + 4 * updates_ < size_)
      return for_ranges(threads_for(bytes_), &Scatter::widening_touched_rows<T>);
    // Each further range saves scratch memory and costs a pass over the indices.
    int64_t ranges = std::min(size_ / kCachedElements, std::max<int64_t>(16, tiling_.row.size));
    for_ranges(round_up(ranges + 1, threads_for(bytes_)), &Scatter::widening_all<T>);
  }

  template <typename T>
  void widening_all(Range owned) {
    Scratch<T> sums;
    copy_base(job_, owned);
    convert_from(out_at(owned.begin), owned.size(), sums.reserve(owned.size()));
    for_batches(all_tiles(), owned, [&](int64_t base, int64_t, const UpdateBatch& batch) {
      loop_(reinterpret_cast<char*>(&sums[0]), base - owned.begin, batch);
    });
    convert_to<T>(out_at(owned.begin), owned.size(), sums);
  }

  template <typename T>
  void widening_touched_rows(Range owned) {
    std::unordered_map<int64_t, Range> touched;  // from the output's locations to those of `sums`
    std::vector<T> sums;
    TileBuffer<int64_t> moved;
    copy_base(job_, owned);
    for_batches(all_tiles(), owned, [&](int64_t base, int64_t, UpdateBatch batch) {
      int64_t hot = batch.hot;
      for (int64_t i = 0; i < batch.count; ++i) {
        int64_t entry = batch.picks ? batch.picks[i] : i, used = int64_t(sums.size());
        int64_t location = base + batch.locations[entry];
        auto [row, is_new] = touched.try_emplace(location, Range{used, used + batch.columns});
        if (is_new) {
          sums.resize(row->second.end);
          convert_from(out_at(location), batch.columns, sums.data() + used);
        }
        moved.items[entry] = row->second.begin;
        if (batch.locations[entry] == hot) batch.hot = row->second.begin;
      }
      batch.locations = {moved};
      loop_(reinterpret_cast<char*>(sums.data()), 0, batch);
    });
    for (auto [location, row] : touched) convert_to(out_at(location), row.size(), &sums[row.begin]);
  }

  // For many updates to a small output: each task takes a share of the updates instead. Returns
  // false, with the base intact, if a sum of floats must be taken again in order.
  bool through_private_copies(int64_t copies) {
    Type type = widens_ ? Type::f32 : job_.out.type;
    int64_t tiles = size_of(tiling_.tiles), stride = round_up(size_ * width_of(type), 128);
    bool may_overflow = job_.fold == Fold::sum && is_inexact(type);
    // The first copy starts from the base, and is the output itself where that does no harm.
    bool uses_output = !widens_ && (job_.base || !may_overflow);
    Scratch<char> memory;
    memory.reserve((copies - uses_output) * stride);
    auto copy_at = [&](int64_t i, int64_t location) {
      return (i == 0 && uses_output ? job_.out.data : memory + (i - uses_output) * stride) +
             location * width_of(type);
    };
    parallel_for(copies, bytes_, [&](int64_t i) {
      char* copy = copy_at(i, 0);
      if (i > 0) {
        fill_line(copy, width_of(type), identity_bits(job_.fold, type), size_);
      } else {
        copy_base(job_, {0, size_});
        if (widens_) {
          convert_from(out_at(0), size_, reinterpret_cast<float*>(copy));
        } else if (!uses_output) {
          copy_line(out_at(0), {copy, type, 1}, size_);
        }
      }
      for_batches(
          {tiles * i / copies, tiles * (i + 1) / copies}, {0, size_},
          [&](int64_t base, int64_t, const UpdateBatch& batch) { loop_(copy, base, batch); });
    });
    std::atomic<bool> overflowed = false;
    parallel_ranges(size_, copies * stride, [&](int64_t begin, int64_t end) {
      for (int64_t i = 1; i < copies; ++i) {
        scatter_loop(job_.fold, type)(copy_at(0, 0), 0,
                                      {copy_at(i, begin), 0, 1, end - begin, {&begin}, nullptr, 1});
      }
      if (may_overflow && !holds_finite_floats({copy_at(0, begin), type, 1}, end - begin))
        overflowed = true;
    });
    if (overflowed || uses_output) return !overflowed;
    parallel_ranges(size_, 2 * stride, [&](int64_t begin, int64_t end) {
      char* sums = copy_at(0, begin);
      widens_ ? convert_to(out_at(begin), end - begin, reinterpret_cast<float*>(sums))
              : copy_line({sums, type, 1}, out_at(begin), end - begin);
    });
    return true;
  }

  const ScatterJob& job_;
  const Tiling tiling_;
  const ScatterLoop loop_;
  const int64_t size_, updates_, entries_, bytes_;
  const bool multiplies_, widens_;

  std::atomic<bool> faulted_ = false;
};

}  // namespace

bool run(const ScatterJob& job) {
  if (job.out.size() == 0 || job.at.dense.size() == 0) {
    Scatter::copy_base(job, {0, job.out.size()});
    return true;
  }
  if (job.include_self || job.fold == Fold::assign) return Scatter(job).run();

  Buffer<char, 8> identity;
  fill_line(identity, job.out.width(), identity_bits(job.fold, job.out.type), 1);
  ScatterJob clear = job, fold = job;
  clear.fold = Fold::assign;
  clear.at.dense.data = identity;
  clear.at.dense.strides.assign(job.at.dense.rank(), 0);
  fold.base = {};
  Scatter(clear).run();
  return Scatter(fold).run();
}

}  // namespace mi::cpu::MI_LEVEL
