// Turns index arrays into locations, a block at a time, for Gather and Scatter.
#pragma once

#include "cpu/kernels/indices.h"
#include "cpu/kernels/prefetch.h"

namespace mi::cpu::MI_LEVEL {

// Cuts an iteration space into tiles. A tile is a run along one dimension, its line, where each
// entry addresses either one element or a piece of a contiguous row.
class Tiling {
 public:
  // Two more operands of `tiles`, which count the entries and the columns before a tile.
  enum { kEntry = Indexing::kFirstIndex + kMaxIndexedAxes, kColumn };

  static constexpr int64_t kLongestLine = kLongestIndexLine;
  static constexpr int64_t kLongestPiece = 16384;

  // With `ordered`, entries that can address the same element keep their row-major order.
  Tiling(const Indexing& at, bool ordered);

  int64_t entries(const Cursor& tile) const { return std::min(block, line.size - tile[kEntry]); }
  int64_t columns(const Cursor& tile) const {
    return std::min(kLongestPiece, row.size - tile[kColumn]);
  }

  Space tiles;
  Dim line, row;
  int64_t block;
  // Where each entry of a tile points before its indices are added, unless all are 0.
  std::vector<int64_t> starts;
  std::vector<int32_t> near_starts;  // the same, where `is_near`
  int64_t reach = 0;                 // no entry points further than this from its tile's base
  bool is_near;                      // entries are single elements, at locations that fit 32 bits

 private:
  bool join_short_lines();
  void choose_line(bool ordered);
};

// Stretches of consecutive locations, as slices, shifts and halos make them, which move as whole
// rows.
struct Runs {
  static constexpr int kMost = 8;
  int count = 0;
  int64_t starts[kMost + 1];

  template <typename Location>
  void find(const Location* locations, int64_t size);
};

// Locations in 64 bits or, where those would only waste time, in 32. Near ones are never kNowhere.
struct Locations {
  const int64_t* wide = nullptr;
  const int32_t* near = nullptr;

  int64_t operator[](int64_t i) const { return near ? near[i] : wide[i]; }
  template <typename F>
  MI_FUNC auto visit(F f) const {
    return near ? f(near) : f(wide);
  }
};

// The locations of a tile's entries, relative to `base`. Consecutive tiles often share them.
class TileLocations {
 public:
  TileLocations(const Indexing& at, const Tiling& tiling) : at_(at), tiling_(tiling) {}

  void move_to(const Cursor& tile);

  int64_t base = 0;  // kNowhere if an index that is constant along the line is out of bounds
  int64_t count = 0;
  bool complete = true;  // no location is kNowhere
  Locations locations;
  Upcoming next_indices;
  Runs runs;  // none unless the entries are contiguous elements

 private:
  Line index_line(const Cursor& tile, size_t k) const;
  const int32_t* resolve_near_entries(const Cursor& tile);
  const int64_t* resolve_entries(const Cursor& tile);

  const Indexing& at_;
  const Tiling& tiling_;
  Steps resolved_at_ = {};
  Buffer<int64_t, Tiling::kLongestLine> buffer_;
};

}  // namespace mi::cpu::MI_LEVEL
