#include "cpu/kernels/addressing.h"

namespace mi::cpu::MI_LEVEL {

namespace {

template <typename F>
MI_FUNC auto with_indices(Line line, int64_t count, int64_t* buffer, F f) {
  if (line.step == 1 && line.type == Type::u32) return f(reinterpret_cast<uint32_t*>(line.data));
  if (line.type == Type::i32) return f(read(line, count, reinterpret_cast<int32_t*>(buffer)));
  return f(read(line, count, buffer));
}

// The top bit says whether `position` reaches `size`, which is below that bit. Unlike a comparison
// of 64-bit lanes, this is quick at every vector level.
template <typename Unsigned>
MI_FUNC Unsigned excess(Unsigned position, Unsigned size) {
  return position | (size - 1 - position);
}

// Whether all indices lie in [-end, size), which leaves `resolve` only the negative ones to move.
template <typename Index>
MI_FUNC bool all_inside(const Index* indices, int64_t count, int64_t size, int64_t end) {
  if constexpr (sizeof(Index) == 8) {
    uint64_t found = 0;
    for (int64_t i = 0; i < count; ++i)
      found |= excess<uint64_t>(uint64_t(indices[i]) + end, size + end);
    return int64_t(found) >= 0;
  }
  Index lowest = 0, highest = 0;
  for (int64_t i = 0; i < count; ++i) {
    Index index = indices[i];
    lowest = index < lowest ? index : lowest;
    highest = index > highest ? index : highest;
  }
  return is_inside(from_start(lowest, end), size) && is_inside(from_start(highest, end), size);
}

// resolve_line in 32 bits, which gives up if an index is out of bounds. `starts` may be `offsets`.
bool resolve_near(Line line, int64_t count, int64_t size, int64_t stride, Bounds bounds,
                  int32_t* offsets, const int32_t* starts) {
  Buffer<int64_t, Tiling::kLongestLine> staged;
  return with_indices(line, count, staged, [=]<typename Index>(const Index* indices) MI_INLINE {
    using Unsigned = std::make_unsigned_t<Index>;
    Unsigned end = counts_from_end(bounds, line.type) ? Unsigned(size) : 0, found = 0;
    auto fill = [&](auto start_of) MI_INLINE {
      for (int64_t i = 0; i < count; ++i) {
        Unsigned position = Unsigned(indices[i]) + (indices[i] < 0 ? end : 0);
        found |= excess(position, Unsigned(size));
        offsets[i] = int32_t(uint32_t(position) * uint32_t(stride) + uint32_t(start_of(i)));
      }
    };
    starts ? fill([=](int64_t i) { return starts[i]; }) : fill([](int64_t) { return 0; });
    return std::make_signed_t<Index>(found) >= 0;
  });
}

bool are_positions(const uint32_t* indices, int64_t count, int64_t size) {
  Words highest = {};
  for_vectors<uint32_t>(count, [&](int64_t i, int64_t n) MI_INLINE {
    highest = Max<Words>::combine(highest, load<uint32_t>(indices + i, n));
  });
  return fold_lanes<Max, uint32_t>(highest) < size;
}

}  // namespace

bool resolve_line(Line line, int64_t count, int64_t size, int64_t stride, Bounds bounds,
                  int64_t* offsets, const int64_t* starts) {
  int64_t end = counts_from_end(bounds, line.type) ? size : 0;
  Buffer<int64_t, Tiling::kLongestLine> staged;
  return with_indices(line, count, staged, [=](const auto* indices) MI_INLINE {
    // Unsigned arithmetic, because the product of a bad index may overflow before it is discarded.
    auto fill = [=](auto position_of, bool may_miss, uint64_t step) MI_INLINE {
      auto offset_of = [=](int64_t i, uint64_t start) MI_INLINE {
        int64_t position = position_of(indices[i]);
        int64_t offset = int64_t(uint64_t(position) * step + start);
        return may_miss && !is_inside(position, size) ? kNowhere : offset;
      };
      if (starts) {
        for (int64_t i = 0; i < count; ++i) offsets[i] = offset_of(i, starts[i]);
      } else {
        for (int64_t i = 0; i < count; ++i) offsets[i] = offset_of(i, 0);
      }
      return !may_miss;
    };
    auto plain = [=](int64_t index) { return from_start(index, end); };
    if (all_inside(indices, count, size, end))
      return stride == 1 ? fill(plain, false, 1) : fill(plain, false, stride);
    if (!moves_indices(bounds.mode) || size == 0) return fill(plain, true, stride);
    return fill([=](int64_t index) { return resolve(index, line.type, size, bounds); }, false,
                stride);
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

  if (has_rows || !join_short_lines()) choose_line(ordered);
  if (row.size > kLongestPiece) tiles.push_back(in_pieces(row, kLongestPiece, kColumn));
  for (int64_t start : starts) reach = std::max(reach, std::abs(start));
  // A broadcast axis counts too, because its positions must fit as well.
  int64_t longest = 0;
  for (size_t k = 0; k < at.indices.size(); ++k) {
    reach += std::abs((at.axis_size(k) - 1) * at.axis_stride(k));
    longest = std::max(longest, at.axis_size(k));
  }
  is_near = row.size == 1 && std::max(reach, longest) <= INT32_MAX;
  if (is_near) near_starts.assign(starts.begin(), starts.end());
}

// Many short lines form one, if only the addressed array has gaps between them.
bool Tiling::join_short_lines() {
  constexpr int64_t kJoined = 2048;
  if (tiles.size() < 2 || tiles.back().size > kJoined / 8) return false;
  const Dim inner = tiles.end()[-1], outer = tiles.end()[-2];
  for (size_t i = 0; i < inner.step.size(); ++i) {
    if (i != Indexing::kAddressed && outer.step[i] != inner.step[i] * inner.size) return false;
  }
  int64_t lines = std::min(kJoined / inner.size, outer.size);
  line = {outer.size * inner.size, inner.step};
  block = lines * inner.size;
  starts.reserve(block);
  for (int64_t i = 0; i < lines; ++i) {
    for (int64_t j = 0; j < inner.size; ++j) {
      starts.push_back(i * outer.step[Indexing::kAddressed] + j * inner.step[Indexing::kAddressed]);
    }
  }
  tiles.pop_back();
  tiles.back() = in_pieces(outer, lines, kEntry);
  tiles.back().step[kEntry] = block;
  return true;
}

// The line is the last dimension that is long enough to pay for a tile, or else the longest.
void Tiling::choose_line(bool ordered) {
  size_t chosen = tiles.size() - 1;
  bool passed_collisions = false;
  for (size_t d = tiles.size(); d-- > 0;) {
    bool collides = ordered && tiles[d].step[Indexing::kAddressed] == 0;
    bool allowed = !(collides && passed_collisions);
    bool is_short = tiles[chosen].size < 48 && tiles[chosen].size * row.size < 1024;
    passed_collisions |= collides;
    if (allowed && is_short && tiles[d].size > tiles[chosen].size) chosen = d;
  }
  line = tiles[chosen];
  // Tiles side by side share cache lines, so those must be few enough to stay.
  bool interleaved = chosen + 1 < tiles.size();
  block = std::clamp<int64_t>((interleaved ? 1 : 8) * kLongestLine / row.size, 1,
                              interleaved ? 256 : kLongestLine);
  tiles[chosen] = in_pieces(line, block, kEntry);
  int64_t step = line.step[Indexing::kAddressed];
  starts.resize(step == 0 ? 0 : std::min(block, line.size));
  for (size_t i = 0; i < starts.size(); ++i) starts[i] = int64_t(i) * step;
}

template <typename Offset>
void Runs::find(const Offset* offsets, int64_t size) {
  auto continues = [=](int64_t i) {
    using Unsigned = std::make_unsigned_t<Offset>;
    return Unsigned(offsets[i]) == Unsigned(offsets[i - 1]) + (int64_t(offsets[i - 1]) != kNowhere);
  };
  count = 0;
  auto has_run_at = [=](int64_t i) { return continues(i) && continues(i + 1) && continues(i + 2); };
  if (size < 32 || !(has_run_at(size / 2) || has_run_at(size / 3))) return;
  Buffer<uint8_t, Tiling::kLongestLine> breaks;
  Buffer<int32_t, Tiling::kLongestLine> places;
  breaks.items[0] = 1;
  for (int64_t i = 1; i < size; ++i) breaks.items[i] = !continues(i);
  int64_t found = find_flags(breaks, size, places);
  if (found > kMost) return;
  count = int(found);
  *std::copy_n(places.items, found, starts) = size;
}

void TileOffsets::move_to(const Cursor& tile) {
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
  next_indices = {};
  if (same) return;

  complete = true;
  // After one index out of bounds, more are likely.
  offsets.near = tiling_.is_near && !offsets.wide ? resolve_near_entries(tile) : nullptr;
  if (!offsets.near) offsets.wide = resolve_entries(tile);
  if (tiling_.row.size == 1 && tiling_.line.step[Indexing::kDense] == 1) {
    offsets.visit([this](const auto* found) { runs.find(found, count); });
  }
}

Line TileOffsets::index_line(const Cursor& tile, size_t k) const {
  int operand = Indexing::kFirstIndex + int(k);
  return {at_.indices[k].at(tile[operand]), at_.indices[k].type, tiling_.line.step[operand]};
}

const int32_t* TileOffsets::resolve_near_entries(const Cursor& tile) {
  int32_t* sums = reinterpret_cast<int32_t*>(buffer_.items);
  const int32_t* found = tiling_.near_starts.empty() ? nullptr : tiling_.near_starts.data();
  for (size_t k = 0; k < at_.indices.size(); ++k) {
    Line line = index_line(tile, k);
    if (line.step == 0) continue;
    int64_t size = at_.axis_size(k), stride = at_.axis_stride(k);
    if (line.step == 1) next_indices = {line.from(count).data, width_of(line.type)};
    if (!found && stride == 1 && is_plain<int32_t>(line) &&
        are_positions(reinterpret_cast<const uint32_t*>(line.data), count, size)) {
      found = reinterpret_cast<const int32_t*>(line.data);
    } else if (!resolve_near(line, count, size, stride, at_.bounds, sums,
                             std::exchange(found, sums))) {
      return nullptr;
    }
  }
  return found;
}

const int64_t* TileOffsets::resolve_entries(const Cursor& tile) {
  int64_t* sums = buffer_;
  const int64_t* starts = tiling_.starts.empty() ? nullptr : tiling_.starts.data();
  int64_t entries = count;
  Buffer<int64_t, Tiling::kLongestLine> further;
  bool started = false;
  for (size_t k = 0; k < at_.indices.size(); ++k) {
    Line line = index_line(tile, k);
    if (line.step == 0) continue;
    complete &= resolve_line(line, entries, at_.axis_size(k), at_.axis_stride(k), at_.bounds,
                             started ? further.items : sums, started ? nullptr : starts);
    if (!std::exchange(started, true)) continue;
    for (int64_t i = 0; i < entries; ++i) {
      int64_t part = further.items[i], sum = int64_t(uint64_t(sums[i]) + uint64_t(part));
      sums[i] = (sums[i] == kNowhere) | (part == kNowhere) ? kNowhere : sum;
    }
  }
  if (!started) starts ? std::copy_n(starts, entries, sums) : std::fill_n(sums, entries, 0);
  return sums;
}

}  // namespace mi::cpu::MI_LEVEL
