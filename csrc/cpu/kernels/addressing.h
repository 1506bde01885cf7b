// Turns index arrays into locations, a tile at a time, for Gather and Scatter.
//
// An entry is what one set of indices addresses: a single element, or a contiguous row. A tile is a
// batch of entries that follow one another along one dimension of the iteration space, its line.
#pragma once

#include <array>
#include <bit>

#include "cpu/kernels/indices.h"
#include "cpu/kernels/prefetch.h"

namespace mi::cpu::MI_LEVEL {

namespace indexing = operand::indexing;

// The size of a vector that every level has.
inline constexpr int kSmallBytes = 16;

// One value for each entry of a tile.
template <typename T>
using TileBuffer = Buffer<T, tuning::kMaxTileEntries>;

// Cuts an iteration space into tiles.
class Tiling {
 public:
  // Two more operands of `tiles`, which count the entries and the columns before a tile.
  enum { kEntry = indexing::kFirstIndex + kMaxIndexedAxes, kColumn };

  // With `keeps_order`, entries that can address the same element keep their row-major order.
  Tiling(const Indexing& at, bool keeps_order);

  int64_t entries(const Cursor& tile) const {
    return std::min(entries_per_tile, line.size - tile[kEntry]);
  }
  int64_t columns(const Cursor& tile) const {
    return std::min(tuning::kMaxTileColumns, row.size - tile[kColumn]);
  }

  Space tiles;  // from one tile to the next
  Dim line;     // from one entry to the next
  Dim row;      // within an entry; its size is 1 for single elements
  int64_t entries_per_tile;

  // Where each entry of a tile points before its indices are added. Empty if all are 0.
  std::vector<int64_t> starts;
  std::vector<int32_t> starts_int32;  // the same, where `fits_int32`
  int64_t reach = 0;                  // no entry points further than this from its tile's base
  bool fits_int32;                    // entries are single elements, at locations that fit 32 bits

 private:
  bool join_short_lines();
  void choose_line(bool keeps_order);
};

// A tile's runs of consecutive locations, as slices and shifts make them. Each can be copied whole.
struct Runs {
  int count = 0;                         // 0 if they are too many or too short to be of use
  int64_t starts[tuning::kMaxRuns + 1];  // the first entry of each, and then the number of entries

  template <typename Location>
  void find(const Location* locations, int64_t size);
};

// An array of locations in 64 bits or, which is quicker, in 32. Only the former can be kNowhere.
struct Locations {
  const int64_t* int64 = nullptr;
  const int32_t* int32 = nullptr;  // used unless it is null

  int64_t operator[](int64_t i) const { return int32 ? int32[i] : int64[i]; }
  template <typename F>
  MI_FUNC auto visit(F f) const {
    return int32 ? f(int32) : f(int64);
  }
};

// Loads, not arithmetic, limit the loops over single elements. So locations are read two at a time.
template <int kCount>
MI_FUNC std::array<int64_t, kCount> read_locations(const int32_t* from) {
  static_assert(kCount % 2 == 0 && std::endian::native == std::endian::little);
  std::array<int64_t, kCount> locations;
#pragma GCC unroll 8
  for (int i = 0; i < kCount; i += 2) {
    int64_t pair;
    std::memcpy(&pair, from + i, sizeof pair);
    locations[i] = int32_t(pair), locations[i + 1] = pair >> 32;
  }
  return locations;
}

template <int kCount>
MI_FUNC std::array<int64_t, kCount> read_locations(const int64_t* from) {
  std::array<int64_t, kCount> locations;
#pragma GCC unroll 8
  for (int i = 0; i < kCount; ++i) locations[i] = from[i];
  return locations;
}

// The locations of a tile's entries, relative to `base`. Consecutive tiles often have the same
// indices, and then only the base is computed again.
class TileLocations {
 public:
  TileLocations(const Indexing& at, const Tiling& tiling) : at_(at), tiling_(tiling) {}

  void move_to(const Cursor& tile);

  int64_t base = 0;  // kNowhere if an index that is constant along the line is out of bounds
  int64_t count = 0;
  bool all_in_bounds = true;  // none of `locations` is kNowhere
  Locations locations;
  Upcoming next_indices;
  Runs runs;  // none unless the entries are single elements, contiguous in the dense operand

 private:
  Line index_line(const Cursor& tile, size_t k) const;
  // Null if an index is out of bounds.
  const int32_t* resolve_entries_int32(const Cursor& tile);
  const int64_t* resolve_entries(const Cursor& tile);

  const Indexing& at_;
  const Tiling& tiling_;
  Steps resolved_at_ = {};  // where in each index array `locations` came from
  TileBuffer<int64_t> buffer_;
};

}  // namespace mi::cpu::MI_LEVEL
