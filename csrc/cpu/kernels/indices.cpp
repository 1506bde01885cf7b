#include "cpu/kernels/indices.h"

namespace mi::cpu::MI_LEVEL {

namespace {

// Calls f(indices) with an array of uint32_t, int32_t or int64_t, converting only where it must.
template <typename F>
MI_FUNC auto with_indices(Line line, int64_t count, int64_t* buffer, F f) {
  if (line.step == 1 && line.type == Type::u32) return f(reinterpret_cast<uint32_t*>(line.data));
  if (line.type == Type::i32) return f(read(line, count, reinterpret_cast<int32_t*>(buffer)));
  return f(read(line, count, buffer));
}

// The top bit is set unless `position` lies in [0, size). `size` must not have that bit. Unlike a
// comparison of 64-bit lanes, this is quick at every vector level.
template <typename V, typename Unsigned>
MI_FUNC V top_bit_if_outside(V position, Unsigned size) {
  return position | (size - 1 - position);
}

// Folds lift(vector) over the indices and some zeros. There are several running results, so that no
// step waits for the one before.
template <typename T, typename Lift, typename Combine>
MI_FUNC Vector<T> fold_indices(const T* indices, int64_t count, Lift lift, Combine combine) {
  constexpr int kChains = 4;
  Vector<T> chains[kChains] = {}, total = {};
  for (; count >= kChains * kLanes<T>; count -= kChains * kLanes<T>) {
    for (Vector<T>& chain : chains) {
      chain = combine(chain, lift(load<T>(indices)));
      indices += kLanes<T>;
    }
  }
  for (Vector<T> chain : chains) total = combine(total, chain);
  for_vectors<T>(count, [&](int64_t i, int64_t n)
                            MI_INLINE { total = combine(total, lift(load<T>(indices + i, n))); });
  return total;
}

// Whether all indices lie in [-end, size). `end` is `size` if negative indices count from the end,
// and otherwise 0.
template <typename Index>
MI_FUNC bool all_inside(const Index* indices, int64_t count, int64_t size, int64_t end) {
  if constexpr (sizeof(Index) == 8) {
    using V = Vector<uint64_t>;
    V outside = fold_indices(
        reinterpret_cast<const uint64_t*>(indices), count,
        [=](V some)
            MI_INLINE { return top_bit_if_outside(some + uint64_t(end), uint64_t(size + end)); },
        [](V a, V b) MI_INLINE { return a | b; });
    return !any(Vector<int64_t>(outside) < 0);
  }
  // Negative indices are rare, and look too large here.
  if (are_all_below(reinterpret_cast<const uint32_t*>(indices), count,
                    std::min<int64_t>(size, INT32_MAX)))
    return true;
  Index lowest = 0, highest = 0;
  for (int64_t i = 0; i < count; ++i) {
    Index index = indices[i];
    lowest = index < lowest ? index : lowest;
    highest = index > highest ? index : highest;
  }
  return is_inside(from_start(lowest, end), size) && is_inside(from_start(highest, end), size);
}

}  // namespace

bool resolve_line_int32(Line line, int64_t count, int64_t size, int64_t stride, Bounds bounds,
                        int32_t* locations, const int32_t* starts) {
  Buffer<int64_t, tuning::kMaxTileEntries> staged;
  return with_indices(line, count, staged, [=]<typename Index>(const Index* indices) MI_INLINE {
    using Unsigned = std::make_unsigned_t<Index>;
    Unsigned end = counts_from_end(bounds, line.type) ? Unsigned(size) : 0, outside = 0;
    auto fill = [&](auto start_of) MI_INLINE {
      for (int64_t i = 0; i < count; ++i) {
        Unsigned position = Unsigned(indices[i]) + (indices[i] < 0 ? end : 0);
        outside |= top_bit_if_outside(position, Unsigned(size));
        locations[i] = int32_t(uint32_t(position) * uint32_t(stride) + uint32_t(start_of(i)));
      }
    };
    starts ? fill([=](int64_t i) { return starts[i]; }) : fill([](int64_t) { return 0; });
    return std::make_signed_t<Index>(outside) >= 0;
  });
}

bool are_all_below(const uint32_t* indices, int64_t count, int64_t size) {
  Words highest = fold_indices(
      indices, count, [](Words some) MI_INLINE { return some; },
      [](Words a, Words b) MI_INLINE { return Max<Words>::combine(a, b); });
  return fold_lanes<Max, uint32_t>(highest) < size;
}

bool resolve_line(Line line, int64_t count, int64_t size, int64_t stride, Bounds bounds,
                  int64_t* locations, const int64_t* starts) {
  int64_t end = counts_from_end(bounds, line.type) ? size : 0;
  Buffer<int64_t, tuning::kMaxTileEntries> staged;
  return with_indices(line, count, staged, [=](const auto* indices) MI_INLINE {
    // Unsigned arithmetic, because the product of a bad index may overflow before it is discarded.
    auto fill = [=](auto position_of, bool may_be_outside, uint64_t step) MI_INLINE {
      auto location_of = [=](int64_t i, uint64_t start) MI_INLINE {
        int64_t position = position_of(indices[i]);
        int64_t location = int64_t(uint64_t(position) * step + start);
        return may_be_outside && !is_inside(position, size) ? kNowhere : location;
      };
      if (starts) {
        for (int64_t i = 0; i < count; ++i) locations[i] = location_of(i, starts[i]);
      } else {
        for (int64_t i = 0; i < count; ++i) locations[i] = location_of(i, 0);
      }
      return !may_be_outside;
    };
    auto as_given = [=](int64_t index) { return from_start(index, end); };
    if (all_inside(indices, count, size, end)) {
      // Only AVX-512 multiplies lanes of 64 bits.
      if (!starts && stride >= 0 && size * stride <= INT32_MAX) {
        for (int64_t i = 0; i < count; ++i) {
          uint32_t position = uint32_t(indices[i]) + (indices[i] < 0 ? uint32_t(end) : 0);
          locations[i] = position * uint32_t(stride);
        }
        return true;
      }
      // A constant stride saves the multiplication.
      return stride == 1 ? fill(as_given, /*may_be_outside=*/false, 1)
                         : fill(as_given, /*may_be_outside=*/false, stride);
    }
    if (!moves_indices(bounds.mode) || size == 0)
      return fill(as_given, /*may_be_outside=*/true, stride);
    auto clipped_or_wrapped = [=](int64_t index) {
      return resolve(index, line.type, size, bounds);
    };
    return fill(clipped_or_wrapped, /*may_be_outside=*/false, stride);
  });
}

int64_t first_bad_index(const Tensor& indices, int64_t size, Bounds bounds) {
  int64_t total = indices.size();
  if (total == 0) return -1;
  int64_t end = counts_from_end(bounds, indices.type) ? size : 0;
  auto is_fine = [&](int64_t index) {
    if (bounds.mode != Mode::truncate) return is_inside(from_start(index, end), size);
    return from_start(index, end) >= 0 || indices.type == Type::u64;
  };
  Reader reader(indices);
  return find_first(ceil_div(total, kBlock), total * indices.width(), [&](int64_t block_number) {
    Buffer<int64_t> assembled, converted;
    int64_t first = block_number * kBlock, count = std::min(kBlock, total - first);
    return with_indices(reader.line(first, count, assembled), count, converted,
                        [&](const auto* block) -> int64_t {
                          if (all_inside(block, count, size, end)) return -1;
                          int64_t bad = std::find_if_not(block, block + count, is_fine) - block;
                          return bad < count ? first + bad : -1;
                        });
  });
}

}  // namespace mi::cpu::MI_LEVEL
