#include "cpu/kernels/addressing.h"

namespace mi::cpu::MI_LEVEL {

namespace {

template <typename F>
MI_FUNC auto with_indices(Line line, int64_t count, int64_t* buffer, F f) {
  if (line.step == 1 && line.type == Type::i32) return f(reinterpret_cast<int32_t*>(line.data));
  if (line.step == 1 && line.type == Type::u32) return f(reinterpret_cast<uint32_t*>(line.data));
  return f(read(line, count, buffer));
}

// Whether all indices lie in [-end, size), which leaves `resolve` only the negative ones to move.
template <typename Index>
MI_FUNC bool all_inside(const Index* indices, int64_t count, int64_t size, int64_t end) {
  Index lowest = 0, highest = 0;
  for (int64_t i = 0; i < count; ++i) {
    Index index = indices[i];
    lowest = index < lowest ? index : lowest;
    highest = index > highest ? index : highest;
  }
  return is_inside(from_start(lowest, end), size) && is_inside(from_start(highest, end), size);
}

}  // namespace

bool resolve_line(Line line, int64_t count, int64_t size, int64_t stride, Bounds bounds,
                  int64_t* offsets) {
  int64_t end = counts_from_end(bounds, line.type) ? size : 0;
  return with_indices(line, count, offsets, [=](const auto* indices) MI_INLINE {
    if (all_inside(indices, count, size, end)) {
      if (stride == 1) {
        for (int64_t i = 0; i < count; ++i) offsets[i] = from_start(indices[i], end);
      } else {
        for (int64_t i = 0; i < count; ++i) offsets[i] = from_start(indices[i], end) * stride;
      }
      return true;
    }
    if (!moves_indices(bounds.mode) || size == 0) {
      for (int64_t i = 0; i < count; ++i) {
        int64_t position = from_start(indices[i], end);
        int64_t offset = int64_t(uint64_t(position) * uint64_t(stride));
        offsets[i] = is_inside(position, size) ? offset : kNowhere;
      }
      return false;
    }
    for (int64_t i = 0; i < count; ++i) {
      offsets[i] = resolve(indices[i], line.type, size, bounds) * stride;
    }
    return true;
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
  return find_first(ceil_div(total, kBlock), total * indices.width(), [&](int64_t number) {
    Buffer<int64_t> rows, wide;
    int64_t first = number * kBlock, count = std::min(kBlock, total - first);
    return with_indices(reader.line(first, count, rows), count, wide,
                        [&](const auto* block) -> int64_t {
                          if (all_inside(block, count, size, end)) return -1;
                          int64_t bad = std::find_if_not(block, block + count, is_fine) - block;
                          return bad < count ? first + bad : -1;
                        });
  });
}

Tiling::Tiling(const Indexing& at, bool ordered) : tiles(at.space()) {
  const Dim& last = tiles.back();
  int64_t dense_step = last.step[Indexing::kDense];
  bool has_rows = !Indexing::moves_index(last) && last.step[Indexing::kAddressed] == 1 &&
                  (dense_step == 0 || dense_step == 1);
  if (has_rows) row = take_dim(tiles, tiles.size() - 1);
  if (tiles.empty()) tiles.emplace_back();

  // The line is the last dimension that is long enough to pay for a tile, or else the longest.
  constexpr int64_t kShortLine = 24;
  size_t chosen = tiles.size() - 1;
  bool passed_collisions = false;
  for (size_t d = tiles.size(); d-- > 0;) {
    bool collides = ordered && tiles[d].step[Indexing::kAddressed] == 0;
    bool allowed = !(collides && passed_collisions);
    passed_collisions |= collides;
    if (allowed && tiles[chosen].size * row.size < kShortLine &&
        tiles[d].size > tiles[chosen].size) {
      chosen = d;
    }
  }
  line = tiles[chosen];
  // Tiles side by side share cache lines, so those must be few enough to stay.
  bool interleaved = chosen + 1 < tiles.size();
  block = interleaved ? 256 : std::clamp<int64_t>(16 * kLongestLine / row.size, 1, kLongestLine);
  tiles[chosen] = in_pieces(line, block, kEntry);
  if (row.size > kLongestPiece) tiles.push_back(in_pieces(row, kLongestPiece, kColumn));
}

bool TileOffsets::move_to(const Cursor& tile) {
  int64_t entries = tiling_.entries(tile);
  bool same = entries == count;
  count = entries;
  base = tile[Indexing::kAddressed];
  for (size_t k = 0; k < at_.indices.size(); ++k) {
    int operand = Indexing::kFirstIndex + int(k);
    if (tiling_.line.step[operand] != 0) {
      same &= std::exchange(resolved_at_[operand], tile[operand]) == tile[operand];
    } else if (base != kNowhere) {
      const Tensor& index = at_.indices[k];
      int64_t position = resolve(read_one<int64_t>({index.at(tile[operand]), index.type, 1}),
                                 index.type, at_.axis_size(k), at_.bounds);
      base = position < 0 ? kNowhere : base + position * at_.axis_stride(k);
    }
  }
  if (!same) resolve_entries(tile);
  return !same;
}

void TileOffsets::resolve_entries(const Cursor& tile) {
  int64_t* sums = offsets;
  int64_t entries = count;
  auto add = [=](auto term) MI_INLINE {
    for (int64_t i = 0; i < entries; ++i) {
      int64_t part = term(i);
      int64_t sum = int64_t(uint64_t(sums[i]) + uint64_t(part));
      sums[i] = (sums[i] == kNowhere) | (part == kNowhere) ? kNowhere : sum;
    }
  };
  Buffer<int64_t, Tiling::kLongestLine> further;
  bool started = false;
  complete = true;
  for (size_t k = 0; k < at_.indices.size(); ++k) {
    int operand = Indexing::kFirstIndex + int(k);
    const Tensor& index = at_.indices[k];
    Line line{index.at(tile[operand]), index.type, tiling_.line.step[operand]};
    if (line.step == 0) continue;
    complete &= resolve_line(line, entries, at_.axis_size(k), at_.axis_stride(k), at_.bounds,
                             started ? further.items : sums);
    if (std::exchange(started, true)) add([&](int64_t i) { return further.items[i]; });
  }
  if (!started) std::fill_n(sums, entries, 0);
  if (int64_t step = tiling_.line.step[Indexing::kAddressed]) {
    add([=](int64_t i) { return i * step; });
  }
}

}  // namespace mi::cpu::MI_LEVEL
