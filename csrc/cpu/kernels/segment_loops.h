// The innermost loops of SegmentReduce, where each entry is a contiguous row.
#pragma once

#include "cpu/kernels/indices.h"
#include "cpu/kernels/prefetch.h"

namespace mi::cpu::MI_LEVEL {

// A row that is made of several heads, each with a weight of its own.
struct Heads {
  int64_t count = 1;
  const int32_t* of_column = nullptr;  // padded to whole vectors
};

// Consecutive segments that divide a batch. Each has its own row of totals.
struct Segments {
  int64_t count = 1;
  const int64_t* offsets = nullptr;  // from any origin; null for one segment
};

// The rows that are folded before the registers join the totals.
MI_FUNC int64_t rows_per_fold(int64_t columns) {
  return std::clamp<int64_t>(tuning::kElementsPerFold / columns, tuning::kMinRowsPerFold,
                             tuning::kMaxRowsPerFold);
}

// The rows at data[locations[i]] for i in [0, count), leaving out those at kNowhere.
template <typename T>
struct RowBatch {
  const char* data;
  const int64_t* locations;
  const T* weights;  // one for each head of each row, or null
  int64_t count, columns;
  bool prefetches;         // if so, `locations` must have tuning::kRowsAhead more entries
  bool overwrites;         // the fold replaces the totals, and does not continue from them
  Heads heads = {};        // only in float32 sums, where `weights` must then be padded
  Segments segments = {};  // several need `overwrites`, and at most rows_per_fold() rows in all
};

// Folds columns [first, first + columns) in kVectors registers. Vectors that would pass the last
// column overlap the one before instead, so only rows narrower than a vector need partial loads.
template <template <typename> class Op, typename T, typename S, int kVectors, bool kPartial = false>
MI_FUNC void fold_columns(const RowBatch<T> rows, int64_t first, int64_t columns, T* totals) {
  using V = Vector<T>;
  const S* data = reinterpret_cast<const S*>(rows.data) + first;
  int64_t last = kPartial ? 0 : columns - kLanes<T>;
  // More than half of the vectors are in use, so the first half never need to overlap.
  auto column = [=](int v) {
    return 2 * v < kVectors - 1 ? v * kLanes<T> : std::min<int64_t>(v * kLanes<T>, last);
  };
  int64_t count = kPartial ? columns : kLanes<T>;
  auto walk = [&](auto weigh) MI_INLINE {
    const int64_t* offsets = rows.segments.offsets;
    int64_t origin = offsets ? offsets[0] : 0;
    T* to = totals + first;
    for (int64_t s = 0, i = 0; s < rows.segments.count; ++s, to += rows.columns) {
      V parts[kVectors];
      for (V& part : parts) part = splat(Op<T>::neutral());
      for (int64_t end = offsets ? offsets[s + 1] - origin : rows.count; i < end; ++i) {
        if (rows.prefetches) {
          int64_t ahead = rows.locations[i + tuning::kRowsAhead];
          for (size_t byte = 0; byte < (kVectors - 1) * kLanes<T> * sizeof(S) || byte == 0;
               byte += kCacheLineBytes) {
            prefetch(data, ahead, byte);
          }
          prefetch(data, ahead, columns * sizeof(S) - 1);
        }
        if (rows.locations[i] == kNowhere) continue;
        const S* row = data + rows.locations[i];
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) {
          V value = load<T>(row + column(v), count);
          parts[v] = Op<V>::combine(parts[v], weigh(value, i, v));
        }
      }
      if (!rows.overwrites) {
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v)
          parts[v] = Op<V>::combine(load<T>(to + column(v), count), parts[v]);
      }
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) store<T>(to + column(v), parts[v], count);
    }
  };
  if (!rows.weights) {
    walk([](V value, int64_t, int) { return value; });
  } else if (rows.heads.count == 1) {
    walk([=](V value, int64_t i, int) { return value * splat(rows.weights[i]); });
  } else if constexpr (kIsOperator<Op, Sum> && std::is_same_v<T, float>) {
    // Each vector loads the weights from its first head on, and deals them out to its lanes.
    const float* weights[kVectors];
    Ints sources[kVectors];
    for (int v = 0; v < kVectors; ++v) {
      const int32_t* heads = rows.heads.of_column + first + column(v);
      weights[v] = rows.weights + heads[0];
      sources[v] = load<int32_t>(heads) - heads[0];
    }
    walk([&](V value, int64_t i, int v) MI_INLINE {
      return value * permute(load<T>(weights[v] + i * rows.heads.count), sources[v]);
    });
  }
}

// Folds one row after another onto the totals.
template <template <typename> class Op, typename T, typename S>
void fold_rows_in_order(const RowBatch<T>& rows, T* totals) {
  for (int64_t i = 0; i < rows.count; ++i) {
    if (rows.locations[i] == kNowhere) continue;
    const S* row = reinterpret_cast<const S*>(rows.data) + rows.locations[i];
    for (int64_t c = 0; c < rows.columns; ++c) {
      T value = convert<T>(row[c]);
      int64_t weight = rows.heads.count == 1 ? i : i * rows.heads.count + rows.heads.of_column[c];
      totals[c] = Op<T>::combine(totals[c], rows.weights ? value * rows.weights[weight] : value);
    }
  }
}

// A few vectors of columns at a time stay in registers while a few rows stream past.
template <template <typename> class Op, typename T, typename S>
void fold_rows(const RowBatch<T>& all, T* totals) {
  constexpr int kMaxVectors =
      std::is_same_v<T, float> ? tuning::kFloatColumnVectors : tuning::kOtherColumnVectors;
  RowBatch<T> rows = all;
  int64_t left = rows.count;
  do {
    rows.count = rows.segments.offsets ? left : std::min(left, rows_per_fold(rows.columns));
    for (int64_t first = 0; first < rows.columns; first += kMaxVectors * kLanes<T>) {
      int64_t columns = std::min<int64_t>(kMaxVectors * kLanes<T>, rows.columns - first);
      int64_t vectors = ceil_div(columns, kLanes<T>);
      if (vectors == 1) {
        fold_columns<Op, T, S, 1, /*kPartial=*/true>(rows, first, columns, totals);
      } else if (vectors == 2) {
        fold_columns<Op, T, S, 2>(rows, first, columns, totals);
      } else if constexpr (kMaxVectors > 2) {
        vectors <= 4   ? fold_columns<Op, T, S, 4>(rows, first, columns, totals)
        : vectors <= 6 ? fold_columns<Op, T, S, 6>(rows, first, columns, totals)
                       : fold_columns<Op, T, S, 8>(rows, first, columns, totals);
      }
    }
    if (rows.weights) rows.weights += rows.count * rows.heads.count;
    rows.overwrites = false;
    rows.locations += rows.count;
  } while ((left -= rows.count) > 0);
}

}  // namespace mi::cpu::MI_LEVEL
