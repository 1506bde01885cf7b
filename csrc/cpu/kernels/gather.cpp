// Gather. Tasks take ranges of tiles, and copy each tile as rows, as runs or as single elements.
#include <atomic>

#include "cpu/kernels/addressing.h"
#include "cpu/kernels/row_copy.h"

namespace mi::cpu::MI_LEVEL {

namespace {

template <typename Bits>
void gather_elements(const Bits* source, const TileLocations& resolved, Upcoming next_source,
                     const Bits* fill, Bits* out, int64_t step) {
  int64_t count = resolved.count;
  auto fetch = [=, next_indices = resolved.next_indices](int64_t i) MI_INLINE {
    next_indices.fetch(i);
    next_source.fetch(i);
  };
  if (const int32_t* locations32 = resolved.locations.int32; locations32 && step == 1) {
    // A small vector of elements takes one store, and all its loads come before that.
    constexpr int kCount = std::min<int>(kSmallBytes / sizeof(Bits), tuning::kMaxGatheredLanes);
    auto gather_group = [=]<int... kIndex>(int64_t i, std::integer_sequence<int, kIndex...>)
                            MI_INLINE {
                              auto locations = read_locations<kCount>(locations32 + i);
                              Pack<Bits, kCount> elements = {source[locations[kIndex]]...};
                              std::memcpy(out + i, &elements, sizeof elements);
                            };
    Upcoming next_out{reinterpret_cast<const char*>(out) + tuning::kStreamBytesAhead, sizeof(Bits)};
    int64_t done = for_groups_prefetching<kCount>(
        count,
        [=](int64_t i) MI_INLINE { gather_group(i, std::make_integer_sequence<int, kCount>()); },
        [=](int64_t i) MI_INLINE { fetch(i), next_out.fetch(i); });
    for (int64_t i = done; i < count; ++i) out[i] = source[locations32[i]];
  } else if (locations32) {
    for_each_prefetching(
        count, [=](int64_t i) MI_INLINE { out[i * step] = source[locations32[i]]; }, fetch);
  } else {
    const int64_t* locations = resolved.locations.int64;
    for (int64_t i = 0; i < count; ++i) {
      // Choosing the address, not the value, leaves no branch to mispredict.
      uintptr_t missing = -uintptr_t(locations[i] == kNowhere);
      uintptr_t address = uintptr_t(source) + uintptr_t(locations[i]) * sizeof(Bits);
      out[i * step] =
          *reinterpret_cast<const Bits*>((address & ~missing) | (uintptr_t(fill) & missing));
    }
  }
}

template <typename Bits>
void gather_rows(const Bits* source, const int64_t* locations, int64_t count, int64_t columns,
                 Bits fill, Bits* out, int64_t step) {
  int64_t bytes = columns * sizeof(Bits);
  auto move = [=](int64_t i, auto copy) MI_INLINE {
    if (locations[i] == kNowhere) [[unlikely]] {
      fill_line(reinterpret_cast<char*>(out + i * step), sizeof(Bits), fill, columns);
    } else {
      copy(out + i * step, source + locations[i]);
    }
  };
  if (bytes >= tuning::kMinFollowedRowBytes && bytes <= tuning::kMaxFollowedRowBytes) {
    int64_t ahead = ceil_div(tuning::kBytesAhead, bytes);
    for (int64_t i = 0; i < count; ++i) {
      int64_t later = locations[std::min(i + ahead, count - 1)];
      move(i, [=](Bits* to, const Bits* from)
                  MI_INLINE { copy_and_prefetch(to, from, bytes, source, later); });
    }
    return;
  }
  RowPrefetcher prefetcher(bytes);
  with_row_copy(bytes, [=](auto copy) MI_INLINE {
    for (int64_t i = 0; i < count; ++i) {
      if (int64_t ahead = i + prefetcher.rows_ahead; ahead < count)
        prefetcher.fetch(source, locations[ahead]);
      move(i, copy);
    }
  });
}

template <typename Bits>
void gather_runs(const Bits* source, const TileLocations& resolved, Bits fill, Bits* out) {
  for (const int64_t* run = resolved.runs.starts; run[0] < resolved.count; ++run) {
    int64_t location = resolved.locations[run[0]], size = run[1] - run[0];
    if (location == kNowhere) {
      std::fill_n(out + run[0], size, fill);
    } else {
      with_row_copy(size * sizeof(Bits),
                    [=](auto copy) MI_INLINE { copy(out + run[0], source + location); });
    }
  }
}

// Returns whether all indices were in bounds.
template <typename Bits>
bool gather_tiles(const GatherJob& job, const Tiling& tiling, int64_t begin, int64_t end) {
  const Bits fill = Bits(job.fill);
  int64_t step = tiling.line.step[indexing::kDense];
  TileLocations resolved(job.at, tiling);
  bool all_in_bounds = true;
  Cursor tile(tiling.tiles, begin);
  for (int64_t t = begin; t < end; ++t, tile.next()) {
    int64_t columns = tiling.columns(tile);
    resolved.move_to(tile);
    all_in_bounds &= resolved.all_in_bounds && resolved.base != kNowhere;
    Bits* out = reinterpret_cast<Bits*>(job.at.dense.data) + tile[indexing::kDense];
    if (resolved.base == kNowhere) {
      for (int64_t i = 0; i < resolved.count; ++i) std::fill_n(out + i * step, columns, fill);
      continue;
    }
    const Bits* source = reinterpret_cast<const Bits*>(job.at.addressed.data) + resolved.base;
    if (tiling.row.size > 1) {
      gather_rows<Bits>(source, resolved.locations.int64, resolved.count, columns, fill, out, step);
    } else if (resolved.runs.count == 0) {
      // Random reads within one short part of the source after another are a pattern that the
      // hardware does not prefetch.
      Upcoming next_source;
      if (tiling.reach < tuning::kMaxPrefetchedReachPerEntry * resolved.count) {
        next_source = {reinterpret_cast<const char*>(source + tiling.reach), int64_t(sizeof(Bits))};
      }
      gather_elements<Bits>(source, resolved, next_source, &fill, out, step);
    } else {
      gather_runs<Bits>(source, resolved, fill, out);
    }
  }
  return all_in_bounds;
}

// Where the rows of a matrix are strided and most of it is read, making it row-major first reads
// each cache line once instead of once for every element in it.
bool is_worth_transposing(const Indexing& at) {
  if (at.indices.size() != 1 || at.dense.size() < tuning::kMinElementsToTranspose) return false;
  Space space = at.space();
  const Dim& row = space.back();
  bool takes_whole_rows =
      space.size() == 2 && space[0].step[indexing::kAddressed] == 0 && !Indexing::moves_index(row);
  bool is_transposed = std::abs(row.step[indexing::kAddressed]) > 1 && at.axis_stride(0) == 1;
  bool fills_a_panel = row.size >= kPanelRows && at.axis_size(0) >= kPanelRows;
  return takes_whole_rows && is_transposed && fills_a_panel &&
         space[0].size >= at.axis_size(0) / tuning::kMaxTableRowsPerIndex;
}

bool gather_through_transpose(const GatherJob& job) {
  Space space = job.at.space();
  const Dim &entries = space[0], &row = space[1];
  int64_t rows = job.at.axis_size(0), width = job.at.dense.width();
  GatherJob row_major = job;
  auto lay_out = [](Tensor& tensor, Dims shape, Dims strides) {
    tensor.shape = shape, tensor.strides = strides;
  };
  Tensor matrix = job.at.addressed;
  lay_out(matrix, {rows, row.size}, {1, row.step[indexing::kAddressed]});
  Scratch<char> copy;
  row_major.at.addressed.data = copy.reserve(matrix.size() * width);
  int64_t cost = 2 * matrix.size() * width;
  parallel_ranges(ceil_div(rows, kPanelRows), cost, [&](int64_t begin, int64_t end) {
    Reader reader(matrix);
    // The reader looks ahead only within a panel, which leaves out the first columns of each.
    int64_t leading = std::min(row.size, tuning::kPanelColumnsAhead);
    for (int64_t first = begin * kPanelRows; first < end * kPanelRows; first += kPanelRows) {
      for (int64_t c = 0; c < leading; ++c)
        prefetch(matrix.data,
                 (first + tuning::kTransposedRowsAhead + c * matrix.strides[1]) * width);
      int64_t count = std::min(kPanelRows, rows - first);
      reader.copy(first * row.size, count * row.size, copy + first * row.size * width);
    }
  });
  Dims shape = {entries.size, row.size};
  lay_out(row_major.at.dense, shape, {row.size, 1});
  lay_out(row_major.at.indices[0], shape, {entries.step[indexing::kFirstIndex], 0});
  lay_out(row_major.at.addressed, {entries.size, row.size, rows}, {0, 1, row.size});
  return run(row_major);
}

}  // namespace

bool run(const GatherJob& job) {
  int64_t size = job.at.dense.size();
  if (size == 0) return true;
  if (is_worth_transposing(job.at)) return gather_through_transpose(job);
  Tiling tiling(job.at, /*keeps_order=*/false);
  int64_t cost =
      2 * size * job.at.dense.width() + tuning::kGatherEntryCost * (size / tiling.row.size);
  std::atomic<bool> faulted = false;
  with_width(job.at.dense.width(), [&]<typename Bits>(Bits) {
    parallel_ranges(size_of(tiling.tiles), cost, [&](int64_t begin, int64_t end) {
      if (!gather_tiles<Bits>(job, tiling, begin, end)) faulted = true;
    });
  });
  return faulted;
}

}  // namespace mi::cpu::MI_LEVEL
