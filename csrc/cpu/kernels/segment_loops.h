// The innermost loops of SegmentReduce, where each entry is a contiguous row.
#pragma once

#include "cpu/kernels/indices.h"
#include "cpu/kernels/prefetch.h"

namespace mi::cpu::MI_LEVEL {

// Rows data[locations[i]] for i in [0, count). With `prefetches`, kRowsAhead more locations can be
// read.
template <typename T>
struct RowBatch {
  const char* data;
  const int64_t* locations;
  const T* weights;
  int64_t count, columns;
  bool prefetches;
  bool overwrites;  // the totals start here, whatever they hold
};

// Folds columns [first, first + columns) in kVectors registers. Vectors that would pass the last
// column overlap the one before instead, so only rows narrower than a vector need partial loads.
template <template <typename> class Op, typename T, typename S, int kVectors, bool kPartial = false>
MI_FUNC void fold_columns(const RowBatch<T> rows, int64_t first, int64_t columns, T* totals) {
  using V = Vector<T>;
  const S* data = reinterpret_cast<const S*>(rows.data) + first;
  int64_t last = kPartial ? 0 : columns - kLanes<T>;
  auto column = [=](int v) {
    return 2 * v < kVectors - 1 ? v * kLanes<T> : std::min<int64_t>(v * kLanes<T>, last);
  };
  V parts[kVectors];
  for (V& part : parts) part = splat(Op<T>::neutral());
  auto walk = [&](auto weigh) MI_INLINE {
    for (int64_t i = 0; i < rows.count; ++i) {
      if (rows.prefetches) {
        int64_t ahead = rows.locations[i + tuning::kRowsAhead];
        for (size_t byte = 0; byte < (kVectors - 1) * kLanes<T> * sizeof(S) || byte == 0;
             byte += 64) {
          prefetch(data, ahead, byte);
        }
        prefetch(data, ahead, columns * sizeof(S) - 1);
      }
      if (rows.locations[i] == kNowhere) continue;
      const S* row = data + rows.locations[i];
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        V value = load<T>(row + column(v), kPartial ? columns : kLanes<T>);
        parts[v] = Op<V>::combine(parts[v], weigh(value, i));
      }
    }
  };
  if (rows.weights) {
    walk([=](V value, int64_t i) { return value * splat(rows.weights[i]); });
  } else {
    walk([](V value, int64_t) { return value; });
  }
  int64_t count = kPartial ? columns : kLanes<T>;
  if (!rows.overwrites) {
    for (int v = 0; v < kVectors; ++v)
      parts[v] = Op<V>::combine(load<T>(totals + first + column(v), count), parts[v]);
  }
  for (int v = 0; v < kVectors; ++v) store<T>(totals + first + column(v), parts[v], count);
}

// Folds one row after another onto the totals.
template <template <typename> class Op, typename T, typename S>
void fold_rows_in_order(const RowBatch<T>& rows, T* totals) {
  for (int64_t i = 0; i < rows.count; ++i) {
    if (rows.locations[i] == kNowhere) continue;
    const S* row = reinterpret_cast<const S*>(rows.data) + rows.locations[i];
    for (int64_t c = 0; c < rows.columns; ++c) {
      T value = convert<T>(row[c]);
      totals[c] = Op<T>::combine(totals[c], rows.weights ? value * rows.weights[i] : value);
    }
  }
}

// A few vectors of columns at a time stay in registers while a few rows stream past.
template <template <typename> class Op, typename T, typename S>
void fold_rows(const RowBatch<T>& all, T* totals) {
  // Only floats are worth the code for every width.
  constexpr int kMost = std::is_same_v<T, float> ? 8 : 2;
  RowBatch<T> rows = all;
  int64_t left = rows.count, most = rows.columns > kMost * kLanes<T> ? tuning::kRowsAhead : 256;
  for (; left > 0; left -= rows.count, rows.locations += rows.count) {
    rows.count = std::min(left, most);
    for (int64_t first = 0; first < rows.columns; first += kMost * kLanes<T>) {
      int64_t columns = std::min<int64_t>(kMost * kLanes<T>, rows.columns - first);
      int64_t vectors = ceil_div(columns, kLanes<T>);
      if (vectors == 1) {
        fold_columns<Op, T, S, 1, true>(rows, first, columns, totals);
      } else if (vectors == 2) {
        fold_columns<Op, T, S, 2>(rows, first, columns, totals);
      } else if constexpr (kMost > 2) {
        vectors <= 4   ? fold_columns<Op, T, S, 4>(rows, first, columns, totals)
        : vectors <= 6 ? fold_columns<Op, T, S, 6>(rows, first, columns, totals)
                       : fold_columns<Op, T, S, 8>(rows, first, columns, totals);
      }
    }
    if (rows.weights) rows.weights += rows.count;
    rows.overwrites = false;
  }
}

}  // namespace mi::cpu::MI_LEVEL
