#include "cpu/kernels/scatter_loops.h"

#include "cpu/kernels/row_copy.h"
#include "cpu/kernels/segment_loops.h"

namespace mi::cpu::MI_LEVEL {

namespace {

// Adding `shift` to each location instead would cost an instruction for each update. The result may
// lie outside the array, which pointer arithmetic does not allow.
template <typename T>
MI_FUNC T* shifted(char* target, int64_t shift) {
  return reinterpret_cast<T*>(uintptr_t(target) + uintptr_t(shift) * sizeof(T));
}

// Calls body(entry, location, update) for each update, in order. An update is a U, made of one S or
// a row of them. Where the locations are in `quick`, a few updates and their locations are read
// before the first is applied, so that those reads do not queue behind its store.
template <typename S, typename U, typename Location, typename F>
MI_FUNC void for_updates(const UpdateBatch& batch, const Location* quick, F body) {
  constexpr int kCount = tuning::kUpdatesAtOnce;
  const int32_t* picks = batch.picks;
  const S* updates = reinterpret_cast<const S*>(batch.updates);
  const int64_t count = batch.count, step = batch.entry_step;
  auto update_at = [=](int64_t offset) MI_INLINE {
    U update;
    std::memcpy(&update, updates + offset, sizeof update);
    return update;
  };
  auto apply_group = [=](auto entry_of, auto location_of, int64_t known_step) MI_INLINE {
    [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) MI_INLINE {
      const int64_t places[] = {location_of(kIndex)...};
      const U values[] = {update_at(entry_of(kIndex) * known_step)...};
      (body(entry_of(kIndex), places[kIndex], values[kIndex]), ...);
    }(std::make_integer_sequence<int, kCount>());
  };
  // With a step that is not a constant, these loops would run out of registers.
  auto apply_all = [=, next = batch.next_indices](int64_t known_step) MI_INLINE {
    return for_groups_prefetching<kCount>(
        count,
        [=](int64_t i) MI_INLINE {
          auto group = read_locations<kCount>(quick + i);
          apply_group([=](int j) MI_INLINE { return i + j; },
                      [=](int j) MI_INLINE { return group[j]; }, known_step);
        },
        [=](int64_t i) MI_INLINE {
          next.fetch(i);
          Upcoming{reinterpret_cast<const char*>(updates) + tuning::kStreamBytesAhead,
                   known_step * int64_t(sizeof(S))}
              .fetch_rows(i);
        });
  };
  constexpr int64_t kDenseStep = sizeof(U) / sizeof(S);
  int64_t done = 0;
  if (quick && picks && step == kDenseStep) {
    for (; done + kCount <= count; done += kCount) {
      auto entries = read_locations<kCount>(picks + done);
      apply_group([=](int j) MI_INLINE { return entries[j]; },
                  [=](int j) MI_INLINE { return quick[entries[j]]; }, kDenseStep);
    }
  } else if (quick && !picks) {
    done = step == kDenseStep ? apply_all(kDenseStep) : step == 0 ? apply_all(0) : 0;
  }
  batch.locations.visit([=](const auto* locations) MI_INLINE {
    for (int64_t i = done; i < count; ++i) {
      int64_t entry = picks ? picks[i] : i;
      body(entry, locations[entry], update_at(entry * step));
    }
  });
}

// The same, where each update is a single element.
template <typename S, typename F>
MI_FUNC void for_elements(const UpdateBatch& batch, F body) {
  for_updates<S, S>(batch, batch.locations.int32, body);
}

template <typename S>
using SmallVector = Pack<S, kSmallBytes / sizeof(S)>;

// The same, where each update is a row that fills a small vector. So little work is not worth a
// prefetch of its target.
template <typename S, typename F>
MI_FUNC void for_small_rows(const UpdateBatch& batch, F body) {
  for_updates<S, SmallVector<S>>(batch, batch.locations.int64, body);
}

// Calls body(to, from) for each update, where each is a row.
template <typename T, typename S, typename F>
MI_FUNC void for_rows(T* target, const UpdateBatch batch, F body) {
  const S* updates = reinterpret_cast<const S*>(batch.updates);
  const int32_t* picks = batch.picks;
  const int64_t* locations = batch.locations.int64;
  RowPrefetcher prefetcher(batch.columns * sizeof(S));
  for (int64_t i = 0; i < batch.count; ++i) {
    if (int64_t later = i + tuning::kRowsAhead; later < batch.count) {
      int64_t ahead = picks ? picks[later] : later;
      prefetcher.fetch(target, locations[ahead]);
      if (picks) prefetcher.fetch(updates, ahead * batch.entry_step);
    }
    int64_t entry = picks ? picks[i] : i;
    body(target + locations[entry], updates + entry * batch.entry_step);
  }
}

template <typename Bits>
void assign(char* target_bytes, int64_t shift, const UpdateBatch& batch) {
  Bits* target = shifted<Bits>(target_bytes, shift);
  int64_t columns = batch.columns;
  if (columns == 1) {
    for_elements<Bits>(batch, [=](int64_t, int64_t location, Bits update)
                                  MI_INLINE { target[location] = update; });
  } else if (batch.column_step == 0) {
    for_rows<Bits, Bits>(
        target, batch, [=](Bits* to, const Bits* from) { std::fill_n(to, columns, Bits(*from)); });
  } else if (columns * sizeof(Bits) == kSmallBytes) {
    for_small_rows<Bits>(batch, [=](int64_t, int64_t location, SmallVector<Bits> update) MI_INLINE {
      std::memcpy(target + location, &update, kSmallBytes);
    });
  } else {
    with_row_copy(columns * sizeof(Bits),
                  [&](auto copy) MI_INLINE { for_rows<Bits, Bits>(target, batch, copy); });
  }
}

template <typename Bits>
void withdraw(char* target_bytes, int64_t shift, const UpdateBatch& given) {
  const UpdateBatch batch = given;
  Bits* target = shifted<Bits>(target_bytes, shift);
  Bits* entries = reinterpret_cast<Bits*>(const_cast<char*>(batch.updates));
  if (const int32_t* locations = batch.locations.int32; locations && !batch.picks) {
    return for_each_prefetching(
        batch.count,
        [=](int64_t done) MI_INLINE {
          int64_t i = batch.count - 1 - done;
          entries[i * batch.entry_step] = std::exchange(target[locations[i]], 0);
        },
        [=](int64_t i) MI_INLINE { batch.next_indices.fetch(i); });
  }
  for (int64_t i = batch.count; i-- > 0;) {
    int64_t entry = batch.picks ? batch.picks[i] : i;
    Bits *from = target + batch.locations[entry], *to = entries + entry * batch.entry_step;
    for (int64_t c = 0; c < batch.columns; ++c) to[c] = std::exchange(from[c], 0);
  }
}

template <template <typename> class Op, typename T, typename S>
void combine_elements(T* target, const UpdateBatch& batch) {
  using A = Accumulator<Op, S>;
  int64_t hot = batch.hot;
  constexpr bool kIdempotent = kIsOperator<Op, Min> || kIsOperator<Op, Max>;
  auto apply = [=](T& slot, A value) MI_INLINE {
    // With NaN on a branch of its own, a minimum or maximum is one instruction.
    if (kIdempotent && value != value) [[unlikely]]
      return void(slot = T(value));
    slot = T(Op<A>::combine(A(slot), value));
  };
  if (hot == kNowhere) {
    return for_elements<S>(batch, [=](int64_t, int64_t location, S update)
                                      MI_INLINE { apply(target[location], convert<A>(update)); });
  }
  // Each update to the hot element would wait for the one before, so they take turns among several
  // partial results. Indexing `slots` chooses between the two without a branch.
  // A narrow integer cannot hold its accumulator's neutral value. Floats must start from theirs, so
  // that which NaN wins does not depend on how the tiles were shared out.
  T partials[tuning::kHotPartials];
  std::fill_n(partials, tuning::kHotPartials,
              kIdempotent && !std::is_floating_point_v<T> ? target[hot] : T(Op<A>::neutral()));
  for_elements<S>(batch, [=, &partials](int64_t entry, int64_t location, S update) MI_INLINE {
    T* slots[] = {target + location, partials + (entry & (tuning::kHotPartials - 1))};
    apply(*slots[location == hot], convert<A>(update));
  });
  for (int i = 1; i < tuning::kHotPartials; ++i) apply(partials[0], A(partials[i]));
  if constexpr (kAddsFloats<Op, S>) {
    // The regrouped sum may have overflowed, so the hot updates are added again, in order.
    if (any_non_finite(partials[0])) {
      const S* updates = reinterpret_cast<const S*>(batch.updates);
      for (int64_t i = 0; i < batch.count; ++i) {
        int64_t entry = batch.picks ? batch.picks[i] : i;
        if (batch.locations[entry] == hot)
          apply(target[hot], convert<A>(updates[entry * batch.entry_step]));
      }
      return;
    }
  }
  apply(target[hot], A(partials[0]));
}

// Adds the updates of the hot row as one segment, in registers, and leaves only the others in
// `batch`. If their sum is not finite, it leaves them all, to be added in order.
template <typename S>
void add_hot_rows(float* hot_row, UpdateBatch& batch, int32_t* others) {
  TileBuffer<int64_t> hot_updates;
  int64_t hot_count = 0, other_count = 0;
  for (int64_t i = 0; i < batch.count; ++i) {
    int32_t entry = batch.picks ? batch.picks[i] : int32_t(i);
    bool is_hot = batch.locations.int64[entry] == batch.hot;
    hot_updates.items[hot_count] = entry * batch.entry_step;
    others[other_count] = entry;
    hot_count += is_hot, other_count += !is_hot;
  }
  if (hot_count == 0) return;
  Buffer<float, tuning::kMaxTileColumns> sums;
  fold_rows<Sum, float, S>({.data = batch.updates,
                            .locations = hot_updates,
                            .weights = nullptr,
                            .count = hot_count,
                            .columns = batch.columns,
                            .prefetches = false,
                            .overwrites = true},
                           sums);
  if (!are_finite<float>(sums, batch.columns)) return;
  for (int64_t c = 0; c < batch.columns; ++c) hot_row[c] += sums.items[c];
  batch.picks = others, batch.count = other_count;
}

// Whether the first few updates mostly go where the one before did, as with sorted indices.
bool starts_with_runs(const UpdateBatch& batch) {
  if (batch.picks || batch.count <= tuning::kRunSamples) return false;
  int repeats = 0;
  for (int i = 0; i < tuning::kRunSamples; ++i)
    repeats += batch.locations.int64[i] == batch.locations.int64[i + 1];
  return 2 * repeats > tuning::kRunSamples;
}

// Each update of a run would wait for the store of the one before. So a few vectors of the row stay
// in registers through the run, and the order stays the same. A row fills at least one vector.
template <template <typename> class Op, typename S>
void combine_runs(float* target, const UpdateBatch batch) {
  constexpr int kVectors = tuning::kRunVectors;
  const int64_t* locations = batch.locations.int64;
  for (int64_t begin = 0, end = 0; begin < batch.count; begin = end) {
    while (++end < batch.count && locations[end] == locations[begin]) {
    }
    for (int64_t first = 0, size; first < batch.columns; first += size) {
      // Vectors overlap within a strip, but not between two. So the last must fill one.
      int64_t left = batch.columns - first;
      size = left <= kVectors * kFloatLanes
                 ? left
                 : std::min<int64_t>(kVectors * kFloatLanes, left - kFloatLanes);
      auto column = [=](int v) {
        return first + std::min<int64_t>(v * kFloatLanes, size - kFloatLanes);
      };
      float* row = target + locations[begin];
      Floats totals[kVectors];
      for (int v = 0; v < kVectors; ++v) totals[v] = load<float>(row + column(v));
      for (int64_t i = begin; i < end; ++i) {
        const S* from = reinterpret_cast<const S*>(batch.updates) + i * batch.entry_step;
        for (int v = 0; v < kVectors; ++v) {
          prefetch(from, column(v), tuning::kBytesAhead);
          totals[v] = Op<Floats>::combine(totals[v], load<float>(from + column(v)));
        }
      }
      for (int v = 0; v < kVectors; ++v) store<float>(row + column(v), totals[v]);
    }
  }
}

template <template <typename> class Op, typename S>
void combine(char* target_bytes, int64_t shift, const UpdateBatch& given) {
  using T = std::conditional_t<kIsHalf<S>, float, S>;
  T* target = shifted<T>(target_bytes, shift);
  if (given.columns == 1) return combine_elements<Op, T, S>(target, given);
  UpdateBatch batch = given;
  int64_t columns = batch.columns;
  bool is_broadcast = batch.column_step == 0;
  TileBuffer<int32_t> others;
  if constexpr (kIsOperator<Op, Sum> && std::is_same_v<T, float>) {
    if (batch.hot != kNowhere && !is_broadcast) add_hot_rows<S>(target + batch.hot, batch, others);
  }
  if constexpr (std::is_same_v<T, float>) {
    if (!is_broadcast && columns >= kFloatLanes && starts_with_runs(batch))
      return combine_runs<Op, S>(target, batch);
  }
  if constexpr (std::is_arithmetic_v<S>) {
    // Rows narrower than a vector go in whole small vectors where they can. A partial store cannot
    // be forwarded to a load, which would stall the next update of a row nearby.
    auto combine_small = [](T* to, SmallVector<T> update) MI_INLINE {
      SmallVector<T> old;
      std::memcpy(&old, to, kSmallBytes);
      if constexpr (kIsOperator<Op, Min> || kIsOperator<Op, Max>) {
        // With NaN dealt with first, a minimum or maximum is one instruction.
        old = update != update ? update : old;
        old = kIsOperator<Op, Max> ? (update > old ? update : old) : (update < old ? update : old);
      } else {
        old = Op<SmallVector<T>>::combine(old, update);
      }
      std::memcpy(to, &old, kSmallBytes);
    };
    if (!is_broadcast && columns * sizeof(T) == kSmallBytes) {
      return for_small_rows<T>(batch, [=](int64_t, int64_t location, SmallVector<T> update)
                                          MI_INLINE { combine_small(target + location, update); });
    }
    if (!is_broadcast && columns < kLanes<T> && columns * sizeof(T) % kSmallBytes == 0) {
      return for_rows<T, S>(target, batch, [=](T* to, const S* from) MI_INLINE {
        for (int64_t i = 0; i < columns; i += kSmallBytes / sizeof(T)) {
          SmallVector<T> update;
          std::memcpy(&update, from + i, kSmallBytes);
          combine_small(to + i, update);
        }
      });
    }
  }
  auto combined = [=](const T* to, const S* from, int64_t i, int64_t n) MI_INLINE {
    Vector<T> update = is_broadcast ? splat(convert<T>(*from)) : load<T>(from + i, n);
    return Op<Vector<T>>::combine(load<T>(to + i, n), update);
  };
  if (columns < kLanes<T>) {
    return for_rows<T, S>(target, batch, [=](T* to, const S* from) MI_INLINE {
      store<T>(to, combined(to, from, 0, columns), columns);
    });
  }
  // The last vector overlaps the one before, so it is read first.
  for_rows<T, S>(target, batch, [=](T* to, const S* from) MI_INLINE {
    int64_t last = columns - kLanes<T>;
    Vector<T> tail = combined(to, from, last, kLanes<T>);
    for (int64_t i = 0; i < last; i += kLanes<T>)
      store<T>(to + i, combined(to, from, i, kLanes<T>));
    store<T>(to + last, tail);
  });
}

// Products of floats are taken in order, into a wide target.
template <typename S>
void multiply(char* target_bytes, int64_t shift, const UpdateBatch& batch) {
  using T = Accumulator<Prod, S>;
  T* target = shifted<T>(target_bytes, shift);
  if (batch.columns == 1) {
    return for_elements<S>(batch, [=](int64_t, int64_t location, S update) MI_INLINE {
      target[location] = target[location] * convert<T>(update);
    });
  }
  for_rows<T, S>(target, batch,
                 [columns = batch.columns, step = batch.column_step](T* to, const S* from) {
                   for (int64_t c = 0; c < columns; ++c) to[c] = to[c] * convert<T>(from[c * step]);
                 });
}

}  // namespace

ScatterLoop scatter_loop(Fold fold, Type type) {
  if (fold == Fold::assign) {
    return with_width(width_of(type), []<typename Bits>(Bits) { return &assign<Bits>; });
  }
  return with_reduction(fold, [=]<template <typename> class Op>(Operator<Op>) {
    return with_stored_type(type, []<typename S>(S) -> ScatterLoop {
      if constexpr (kMultipliesFloats<Op, S>) {
        return &multiply<S>;
      } else if constexpr (std::is_unsigned_v<Accumulator<Op, S>>) {
        // Sums and products wrap alike whatever the sign, so one loop serves both.
        return &combine<Op, std::make_unsigned_t<S>>;
      } else {
        return &combine<Op, S>;
      }
    });
  });
}

ScatterLoop withdraw_loop(Type type) {
  return with_width(width_of(type), []<typename Bits>(Bits) { return &withdraw<Bits>; });
}

uint64_t identity_bits(Fold fold, Type type) {
  uint64_t bits = 0;
  with_reduction(fold, [&]<template <typename> class Op>(Operator<Op>) {
    with_stored_type(type, [&]<typename S>(S) {
      Accumulator<Op, S> neutral = Op<Accumulator<Op, S>>::neutral();
      S stored;
      convert_to({reinterpret_cast<char*>(&stored), type, 1}, 1, &neutral);
      std::memcpy(&bits, &stored, sizeof stored);
    });
  });
  return bits;
}

}  // namespace mi::cpu::MI_LEVEL
