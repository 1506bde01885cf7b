#include "cpu/kernels/addressing.h"

namespace mi::cpu::MI_LEVEL {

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

template <typename Location>
void Runs::find(const Location* locations, int64_t size) {
  auto continues = [=](int64_t i) {
    using Unsigned = std::make_unsigned_t<Location>;
    return Unsigned(locations[i]) ==
           Unsigned(locations[i - 1]) + (int64_t(locations[i - 1]) != kNowhere);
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

void TileLocations::move_to(const Cursor& tile) {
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
  locations.near = tiling_.is_near && !locations.wide ? resolve_near_entries(tile) : nullptr;
  if (!locations.near) locations.wide = resolve_entries(tile);
  if (tiling_.row.size == 1 && tiling_.line.step[Indexing::kDense] == 1) {
    locations.visit([this](const auto* found) { runs.find(found, count); });
  }
}

Line TileLocations::index_line(const Cursor& tile, size_t k) const {
  int operand = Indexing::kFirstIndex + int(k);
  return {at_.indices[k].at(tile[operand]), at_.indices[k].type, tiling_.line.step[operand]};
}

const int32_t* TileLocations::resolve_near_entries(const Cursor& tile) {
  int32_t* sums = reinterpret_cast<int32_t*>(buffer_.items);
  const int32_t* found = tiling_.near_starts.empty() ? nullptr : tiling_.near_starts.data();
  for (size_t k = 0; k < at_.indices.size(); ++k) {
    Line line = index_line(tile, k);
    if (line.step == 0) continue;
    int64_t size = at_.axis_size(k), stride = at_.axis_stride(k);
    if (line.step == 1) next_indices = {line.from(count).data, width_of(line.type)};
    if (!found && stride == 1 && is_contiguous_as<int32_t>(line) &&
        are_positions(reinterpret_cast<const uint32_t*>(line.data), count, size)) {
      found = reinterpret_cast<const int32_t*>(line.data);
    } else if (!resolve_near(line, count, size, stride, at_.bounds, sums,
                             std::exchange(found, sums))) {
      return nullptr;
    }
  }
  return found;
}

const int64_t* TileLocations::resolve_entries(const Cursor& tile) {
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
