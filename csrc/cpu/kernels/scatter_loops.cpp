#include "cpu/kernels/scatter_loops.h"

namespace mi::cpu::MI_LEVEL {

namespace {

template <typename F>
MI_FUNC void for_entries(const UpdateBatch& batch, F body) {
  int64_t count = batch.count;
  if (const int32_t* picks = batch.picks) {
    for (int64_t i = 0; i < count; ++i) body(picks[i]);
  } else {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) body(i);
  }
}

template <typename T, typename S, typename F>
MI_FUNC void for_rows(T* target, int64_t shift, const UpdateBatch batch, F body) {
  const S* updates = reinterpret_cast<const S*>(batch.updates);
  const int32_t* picks = batch.picks;
  for (int64_t i = 0; i < batch.count; ++i) {
    if (i + kRowsAhead < batch.count) {
      int64_t ahead = picks ? picks[i + kRowsAhead] : i + kRowsAhead;
      prefetch_row(target + (shift + batch.offsets[ahead]), batch.columns * sizeof(T));
      if (picks) prefetch_row(updates + ahead * batch.entry_step, batch.columns * sizeof(S));
    }
    int64_t entry = picks ? picks[i] : i;
    body(target + (shift + batch.offsets[entry]), updates + entry * batch.entry_step);
  }
}

template <typename Bits>
void assign(char* bytes, int64_t shift, const UpdateBatch& batch) {
  Bits* target = reinterpret_cast<Bits*>(bytes);
  int64_t columns = batch.columns;
  if (columns == 1) {
    const Bits* updates = reinterpret_cast<const Bits*>(batch.updates);
    for_entries(batch, [=, offsets = batch.offsets, step = batch.entry_step](int64_t e) {
      target[shift + offsets[e]] = updates[e * step];
    });
  } else if (batch.column_step == 0) {
    for_rows<Bits, Bits>(target, shift, batch, [=](Bits* to, const Bits* from) {
      std::fill_n(to, columns, Bits(*from));
    });
  } else {
    with_row_copy(columns * sizeof(Bits),
                  [&](auto copy) MI_INLINE { for_rows<Bits, Bits>(target, shift, batch, copy); });
  }
}

template <template <typename> class Op, typename T, typename S>
void combine_elements(T* target, int64_t shift, const UpdateBatch& batch) {
  using A = Accumulator<Op, S>;
  const S* updates = reinterpret_cast<const S*>(batch.updates);
  const int64_t* offsets = batch.offsets;
  int64_t step = batch.entry_step, hot = batch.hot;
  auto apply = [=](T& slot, A value) { slot = T(Op<A>::combine(A(slot), value)); };
  if (hot == kNowhere) {
    return for_entries(batch, [=](int64_t e) {
      apply(target[shift + offsets[e]], convert<A>(updates[e * step]));
    });
  }
  // Updates to one slot would each wait for the last, so they are dealt out to spare slots.
  constexpr int kSpares = 16;
  T spares[kSpares];
  bool idempotent = kIsOperator<Op, Min> || kIsOperator<Op, Max>;
  std::fill_n(spares, kSpares, idempotent ? target[shift + hot] : T(Op<A>::neutral()));
  for_entries(batch, [&](int64_t e) {
    T* slots[] = {target + (shift + offsets[e]), spares + (e & (kSpares - 1))};
    apply(*slots[offsets[e] == hot], convert<A>(updates[e * step]));
  });
  for (int i = 1; i < kSpares; ++i) apply(spares[0], A(spares[i]));
  apply(target[shift + hot], A(spares[0]));
}

template <template <typename> class Op, typename S>
void combine(char* bytes, int64_t shift, const UpdateBatch& batch) {
  using T = std::conditional_t<kIsHalf<S>, float, S>;
  T* target = reinterpret_cast<T*>(bytes);
  if (batch.columns == 1) return combine_elements<Op, T, S>(target, shift, batch);
  int64_t columns = batch.columns;
  bool uniform = batch.column_step == 0;
  if constexpr (std::is_arithmetic_v<S>) {
    // A partial store cannot forward its data, which stalls the next update of a row nearby.
    using Narrow = Pack<T, 16 / sizeof(T)>;
    if (!uniform && columns < kLanes<T> && columns * sizeof(T) % 16 == 0) {
      return for_rows<T, S>(target, shift, batch, [=](T* to, const S* from) MI_INLINE {
        for (int64_t i = 0; i < columns; i += 16 / sizeof(T)) {
          Narrow old, update;
          std::memcpy(&old, to + i, 16);
          std::memcpy(&update, from + i, 16);
          old = Op<Narrow>::combine(old, update);
          std::memcpy(to + i, &old, 16);
        }
      });
    }
  }
  for_rows<T, S>(target, shift, batch, [=](T* to, const S* from) MI_INLINE {
    for_vectors<T>(columns, [=](int64_t i, int64_t n) MI_INLINE {
      Vector<T> update = uniform ? splat(convert<T>(*from)) : load<T>(from + i, n);
      store<T>(to + i, Op<Vector<T>>::combine(load<T>(to + i, n), update), n);
    });
  });
}

}  // namespace

ScatterLoop scatter_loop(Fold fold, Type type) {
  if (fold == Fold::assign) {
    return with_width(width_of(type), []<typename Bits>(Bits) { return &assign<Bits>; });
  }
  return with_reduction(fold, [=]<template <typename> class Op>(Operator<Op>) {
    return with_stored_type(type, []<typename S>(S) -> ScatterLoop {
      if constexpr (std::is_unsigned_v<Accumulator<Op, S>>) {
        return &combine<Op, std::make_unsigned_t<S>>;
      } else {
        return &combine<Op, S>;
      }
    });
  });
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
