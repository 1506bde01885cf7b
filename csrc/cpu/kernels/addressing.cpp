#include "cpu/kernels/addressing.h"

namespace mi::cpu::MI_LEVEL {

Tiling::Tiling(const Indexing& at, bool keeps_order) : tiles(at.space()) {
  const Dim& last = tiles.back();
  int64_t dense_step = last.step[indexing::kDense];
  bool has_rows = !Indexing::moves_index(last) && last.step[indexing::kAddressed] == 1 &&
                  (dense_step == 0 || dense_step == 1);
  if (has_rows) row = take_dim(tiles, tiles.size() - 1);
  if (tiles.empty()) tiles.emplace_back();

  if (has_rows || !join_short_lines()) choose_line(keeps_order);
  if (row.size > tuning::kMaxTileColumns)
    tiles.push_back(in_pieces(row, tuning::kMaxTileColumns, kColumn));
  for (int64_t start : starts) reach = std::max(reach, std::abs(start));
  // A broadcast axis adds nothing to the reach, but its positions must fit 32 bits too.
  int64_t longest = 0;
  for (size_t k = 0; k < at.indices.size(); ++k) {
    reach += std::abs((at.axis_size(k) - 1) * at.axis_stride(k));
    longest = std::max(longest, at.axis_size(k));
  }
  fits_int32 = row.size == 1 && std::max(reach, longest) <= INT32_MAX;
  if (fits_int32) starts_int32.assign(starts.begin(), starts.end());
}

// Joins the last two dimensions into one line, if the last is short and only the addressed array
// has gaps between them. `starts` then accounts for the gaps.
bool Tiling::join_short_lines() {
  if (tiles.size() < 2 || tiles.back().size > tuning::kMaxJoinedLineLength) return false;
  const Dim inner = tiles.end()[-1], outer = tiles.end()[-2];
  for (size_t i = 0; i < inner.step.size(); ++i) {
    if (i != indexing::kAddressed && outer.step[i] != inner.step[i] * inner.size) return false;
  }
  int64_t lines = std::min(tuning::kJoinedTileEntries / inner.size, outer.size);
  line = {outer.size * inner.size, inner.step};
  entries_per_tile = lines * inner.size;
  starts.reserve(entries_per_tile);
  for (int64_t i = 0; i < lines; ++i) {
    for (int64_t j = 0; j < inner.size; ++j) {
      starts.push_back(i * outer.step[indexing::kAddressed] + j * inner.step[indexing::kAddressed]);
    }
  }
  tiles.pop_back();
  tiles.back() = in_pieces(outer, lines, kEntry);
  tiles.back().step[kEntry] = entries_per_tile;
  return true;
}

// The line is the last dimension that is long enough to pay for a tile, or else the longest.
void Tiling::choose_line(bool keeps_order) {
  size_t chosen = tiles.size() - 1;
  bool has_inner_collisions = false;
  for (size_t d = tiles.size(); d-- > 0;) {
    // Entries along such a dimension can address the same element. The line is walked innermost, so
    // it must not overtake another dimension of this kind.
    bool collides = keeps_order && tiles[d].step[indexing::kAddressed] == 0;
    bool allowed = !(collides && has_inner_collisions);
    bool is_short = tiles[chosen].size < tuning::kMinTileEntries &&
                    tiles[chosen].size * row.size < tuning::kMinTileElements;
    has_inner_collisions |= collides;
    if (allowed && is_short && tiles[d].size > tiles[chosen].size) chosen = d;
  }
  line = tiles[chosen];
  bool interleaved = chosen + 1 < tiles.size();
  int64_t elements = interleaved ? tuning::kInterleavedTileElements : tuning::kTileElements;
  int64_t max_entries = interleaved ? tuning::kMaxInterleavedTileEntries : tuning::kMaxTileEntries;
  entries_per_tile = std::clamp<int64_t>(elements / row.size, 1, max_entries);
  tiles[chosen] = in_pieces(line, entries_per_tile, kEntry);
  int64_t step = line.step[indexing::kAddressed];
  starts.resize(step == 0 ? 0 : std::min(entries_per_tile, line.size));
  for (size_t i = 0; i < starts.size(); ++i) starts[i] = int64_t(i) * step;
}

template <typename Location>
void Runs::find(const Location* locations, int64_t size) {
  // A run of kNowhere counts too.
  auto continues = [=](int64_t i) {
    using Unsigned = std::make_unsigned_t<Location>;
    return Unsigned(locations[i]) ==
           Unsigned(locations[i - 1]) + (int64_t(locations[i - 1]) != kNowhere);
  };
  count = 0;
  // Two samples rule out most tiles cheaply.
  auto has_run_at = [=](int64_t i) { return continues(i) && continues(i + 1) && continues(i + 2); };
  if (size < tuning::kMinEntriesForRuns || !(has_run_at(size / 2) || has_run_at(size / 3))) return;
  TileBuffer<uint8_t> breaks;
  TileBuffer<int32_t> places;
  breaks.items[0] = 1;
  for (int64_t i = 1; i < size; ++i) breaks.items[i] = !continues(i);
  int64_t found = find_flags(breaks, size, places);
  if (found > tuning::kMaxRuns) return;
  count = int(found);
  *std::copy_n(places.items, found, starts) = size;
}

void TileLocations::move_to(const Cursor& tile) {
  int64_t entries = tiling_.entries(tile);
  bool is_unchanged = entries == count;
  count = entries;
  base = tile[indexing::kAddressed];
  for (size_t k = 0; k < at_.indices.size(); ++k) {
    int operand = indexing::kFirstIndex + int(k);
    if (tiling_.line.step[operand] != 0) {
      is_unchanged &= std::exchange(resolved_at_[operand], tile[operand]) == tile[operand];
    } else if (base != kNowhere) {
      const Tensor& index = at_.indices[k];
      int64_t position = resolve(read_one<int64_t>({index.at(tile[operand]), index.type, 1}),
                                 index.type, at_.axis_size(k), at_.bounds);
      base = position < 0 ? kNowhere : base + position * at_.axis_stride(k);
    }
  }
  next_indices = {};
  if (is_unchanged) return;

  all_in_bounds = true;
  // Once a tile has needed 64 bits for an index out of bounds, later ones are likely to.
  locations.int32 = tiling_.fits_int32 && !locations.int64 ? resolve_entries_int32(tile) : nullptr;
  if (!locations.int32) locations.int64 = resolve_entries(tile);
  if (tiling_.row.size == 1 && tiling_.line.step[indexing::kDense] == 1) {
    locations.visit([this](const auto* found) { runs.find(found, count); });
  }
}

Line TileLocations::index_line(const Cursor& tile, size_t k) const {
  int operand = indexing::kFirstIndex + int(k);
  return {at_.indices[k].at(tile[operand]), at_.indices[k].type, tiling_.line.step[operand]};
}

const int32_t* TileLocations::resolve_entries_int32(const Cursor& tile) {
  int32_t* sums = reinterpret_cast<int32_t*>(buffer_.items);
  const int32_t* so_far = tiling_.starts_int32.empty() ? nullptr : tiling_.starts_int32.data();
  for (size_t k = 0; k < at_.indices.size(); ++k) {
    Line line = index_line(tile, k);
    if (line.step == 0) continue;
    int64_t size = at_.axis_size(k), stride = at_.axis_stride(k);
    if (line.step == 1) next_indices = {line.from(count).data, width_of(line.type)};
    // Contiguous int32 indices that need no change serve as their own locations.
    if (!so_far && stride == 1 && is_contiguous_as<int32_t>(line) &&
        are_all_below(reinterpret_cast<const uint32_t*>(line.data), count, size)) {
      so_far = reinterpret_cast<const int32_t*>(line.data);
    } else if (!resolve_line_int32(line, count, size, stride, at_.bounds, sums,
                                   std::exchange(so_far, sums))) {
      return nullptr;
    }
  }
  return so_far;
}

const int64_t* TileLocations::resolve_entries(const Cursor& tile) {
  int64_t* sums = buffer_;
  const int64_t* starts = tiling_.starts.empty() ? nullptr : tiling_.starts.data();
  int64_t entries = count;
  // The first index array resolves straight into the sums, and the others are added to them.
  TileBuffer<int64_t> parts;
  bool has_sums = false;
  for (size_t k = 0; k < at_.indices.size(); ++k) {
    Line line = index_line(tile, k);
    if (line.step == 0) continue;
    if (line.step == 1) next_indices = {line.from(count).data, width_of(line.type)};
    all_in_bounds &= resolve_line(line, entries, at_.axis_size(k), at_.axis_stride(k), at_.bounds,
                                  has_sums ? parts.items : sums, has_sums ? nullptr : starts);
    if (!std::exchange(has_sums, true)) continue;
    for (int64_t i = 0; i < entries; ++i) {
      int64_t part = parts.items[i], sum = int64_t(uint64_t(sums[i]) + uint64_t(part));
      sums[i] = (sums[i] == kNowhere) | (part == kNowhere) ? kNowhere : sum;
    }
  }
  if (!has_sums) starts ? std::copy_n(starts, entries, sums) : std::fill_n(sums, entries, 0);
  return sums;
}

}  // namespace mi::cpu::MI_LEVEL
