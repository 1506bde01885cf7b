// What the plans of SegmentReduce and of Scatter's folds share. See pyramid.h.
#pragma once

#include "gpu/planner.h"

namespace mi::gpu {

// The variant of a file that does a fold.
struct FoldKernels {
  std::string library;
  int columns;      // that a thread takes: 1, or kQuad
  int value_bytes;  // of their accumulators together
};

inline FoldKernels fold_kernels(const char* file, Fold fold, Type type, bool has_quads) {
  int columns = has_quads ? kQuad : 1;
  return {.library = has_quads ? quad_library(file) : fold_library(file, fold, type),
          .columns = columns,
          .value_bytes = columns * width_of(accumulator_of(fold, type))};
}

struct Pyramid {
  PyramidArgs shape;
  Buffer partials;  // none where lines are too short to need any

  // The partial results of the lowest level, which a kernel of the op's own folds.
  int64_t base_size() const { return shape.tiles * shape.lines; }
};

// With `has_two_levels`, the tiles grow instead of the pyramid, and it takes at most two
// dispatches.
inline Pyramid pyramid_of(Planner& planner, int64_t lines, int64_t entries, int value_bytes,
                          bool has_two_levels = false) {
  int64_t tile = std::max(kShortestPyramidTile, ceil_div(lines * entries, kMostPyramidTiles));
  if (has_two_levels) tile = std::max(tile, ceil_div(entries, kMostTopTiles * kFanIn));
  tile = round_up(tile, kRun);
  PyramidArgs shape{.lines = lines, .tile = tile, .tiles = entries / tile};
  for (int64_t tiles = shape.tiles; tiles >= 2; tiles /= kFanIn) ++shape.levels;
  if (has_two_levels) shape.levels = std::min<int64_t>(shape.levels, 2);
  if (shape.levels == 0) return {.shape = shape};
  int64_t tiles_of_all_levels = shape.tiles * kFanIn / (kFanIn - 1);
  int64_t partial_bytes = value_bytes + kPartialExtraBytes;
  return {.shape = shape, .partials = planner.scratch(tiles_of_all_levels * lines * partial_bytes)};
}

// Folds each level into the next, once the lowest is there.
inline void add_upper_levels(Planner& planner, const std::string& library, const Pyramid& pyramid) {
  for (PyramidArgs level = pyramid.shape; --level.levels > 0; level.tiles /= kFanIn) {
    planner.per_thread(library, "raise_pyramid", level.tiles / kFanIn * level.lines)
        .output(0, pyramid.partials)
        .constants(1, level);
    level.tiles_below += level.tiles;
  }
}

}  // namespace mi::gpu
