// The index resolver: the one place that decides where an index points.
#pragma once

#include "shared/types.h"

namespace mi {

MI_CONSTANT int kMaxIndexedAxes = 8;

// `truncate` drops an index beyond the end, and raises for a negative one.
enum class Mode : int32_t { raise, fill, clip, wrap, truncate };

MI_FUNC bool moves_indices(Mode mode) { return mode == Mode::clip || mode == Mode::wrap; }
MI_FUNC bool raises(Mode mode) { return mode == Mode::raise || mode == Mode::truncate; }

struct Bounds {
  Mode mode;
  int32_t wrap_negative;
};

// A u64 index travels as an int64_t, where a negative value means "2^63 or more".
MI_FUNC bool counts_from_end(Bounds bounds, Type type) {
  return bounds.wrap_negative != 0 && type != Type::u64;
}

MI_FUNC int64_t from_start(int64_t index, int64_t end) { return index + (index < 0 ? end : 0); }

MI_FUNC bool is_inside(int64_t position, int64_t size) {
  return uint64_t(position) < uint64_t(size);
}

// The position in [0, size) that `index` stands for, or -1 if there is none.
MI_FUNC int64_t resolve(int64_t index, Type type, int64_t size, Bounds bounds) {
  int64_t position = from_start(index, counts_from_end(bounds, type) ? size : 0);
  if (is_inside(position, size)) return position;
  if (size == 0 || !moves_indices(bounds.mode)) return -1;
  bool below = index < 0 && type != Type::u64;
  if (bounds.mode == Mode::clip) return below ? 0 : size - 1;
  uint64_t remainder = uint64_t(below ? ~index : index) % uint64_t(size);
  return below ? size - 1 - int64_t(remainder) : int64_t(remainder);
}

// Segment offsets may neither fall nor pass `limit`. The first one's predecessor is 0.
MI_FUNC bool is_valid_offset(int64_t previous, int64_t offset, int64_t limit) {
  return offset >= previous && offset <= limit;
}

}  // namespace mi
