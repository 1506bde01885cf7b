#include <atomic>

#include "cpu/kernels/addressing.h"

namespace mi::cpu::MI_LEVEL {

namespace {

// Stretches of consecutive offsets, as shifts and halos make them, which move as whole rows.
struct Runs {
  static constexpr int kMost = 8;
  int count = 0;
  int64_t starts[kMost + 1];

  void find(const int64_t* offsets, int64_t size) {
    auto continues = [=](int64_t i) {
      return uint64_t(offsets[i]) == uint64_t(offsets[i - 1]) + (offsets[i - 1] != kNowhere);
    };
    count = 0;
    if (size < 32 || !(continues(size / 2) || continues(size / 3))) return;
    Buffer<uint8_t, Tiling::kLongestLine> breaks;
    Buffer<int32_t, Tiling::kLongestLine> places;
    breaks.items[0] = 1;
    for (int64_t i = 1; i < size; ++i) breaks.items[i] = !continues(i);
    int64_t found = find_flags(breaks, size, places);
    if (found > kMost) return;
    count = int(found);
    *std::copy_n(places.items, found, starts) = size;
  }
};

template <typename Bits>
void gather_elements(const Bits* source, const int64_t* offsets, int64_t count, bool complete,
                     const Bits* fill, Bits* out, int64_t step) {
  if (complete) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < count; ++i) out[i * step] = source[offsets[i]];
  } else {
    for (int64_t i = 0; i < count; ++i) {
      // Choosing the address, not the value, leaves no branch to mispredict.
      uintptr_t missing = -uintptr_t(offsets[i] == kNowhere);
      uintptr_t address = uintptr_t(source) + uintptr_t(offsets[i]) * sizeof(Bits);
      out[i * step] =
          *reinterpret_cast<const Bits*>((address & ~missing) | (uintptr_t(fill) & missing));
    }
  }
}

template <typename Bits>
MI_FUNC void gather_row(const Bits* source, int64_t offset, int64_t columns, Bits fill, Bits* out) {
  if (offset == kNowhere) {
    std::fill_n(out, columns, fill);
  } else {
    copy_row(reinterpret_cast<char*>(out), reinterpret_cast<const char*>(source + offset),
             columns * sizeof(Bits));
  }
}

template <typename Bits>
void gather_rows(const Bits* source, const int64_t* offsets, int64_t count, int64_t columns,
                 Bits fill, Bits* out, int64_t step) {
  for (int64_t i = 0; i < count; ++i) {
    int64_t ahead = offsets[std::min(i + kRowsAhead, count - 1)];
    if (ahead != kNowhere) prefetch_row(source + ahead, columns * sizeof(Bits));
    gather_row(source, offsets[i], columns, fill, out + i * step);
  }
}

template <typename Bits>
bool gather_tiles(const GatherJob& job, const Tiling& tiling, int64_t begin, int64_t end) {
  const Bits fill = Bits(job.fill);
  int64_t step = tiling.line.step[Indexing::kDense];
  TileOffsets line(job.at, tiling);
  Runs runs;
  bool complete = true;
  Cursor tile(tiling.tiles, begin);
  for (int64_t t = begin; t < end; ++t, tile.next()) {
    int64_t columns = tiling.columns(tile);
    if (line.move_to(tile) && tiling.row.size == 1 && step == 1)
      runs.find(line.offsets, line.count);
    complete &= line.complete && line.base != kNowhere;
    Bits* out = reinterpret_cast<Bits*>(job.at.dense.data) + tile[Indexing::kDense];
    if (line.base == kNowhere) {
      for (int64_t i = 0; i < line.count; ++i) std::fill_n(out + i * step, columns, fill);
      continue;
    }
    const Bits* source = reinterpret_cast<const Bits*>(job.at.addressed.data) + line.base;
    if (tiling.row.size > 1) {
      gather_rows<Bits>(source, line.offsets, line.count, columns, fill, out, step);
    } else if (runs.count == 0) {
      gather_elements<Bits>(source, line.offsets, line.count, line.complete, &fill, out, step);
    } else {
      for (int r = 0; r < runs.count; ++r) {
        int64_t first = runs.starts[r];
        gather_row(source, line.offsets.items[first], runs.starts[r + 1] - first, fill,
                   out + first);
      }
    }
  }
  return complete;
}

}  // namespace

bool run(const GatherJob& job) {
  int64_t size = job.at.dense.size();
  if (size == 0) return true;
  Tiling tiling(job.at, false);
  int64_t bytes = 2 * size * job.at.dense.width() + 16 * (size / tiling.row.size);
  std::atomic<bool> faulted = false;
  with_width(job.at.dense.width(), [&]<typename Bits>(Bits) {
    parallel_ranges(size_of(tiling.tiles), bytes, [&](int64_t begin, int64_t end) {
      if (!gather_tiles<Bits>(job, tiling, begin, end)) faulted = true;
    });
  });
  return faulted;
}

}  // namespace mi::cpu::MI_LEVEL
