// The innermost loops of Scan, on contiguous elements of type S, with accumulators of type T.
//
// A sum of non-negative floats never falls, and no sum moves at a zero. That holds because every
// result is nested as a + (b + (c + x)), where each part is the very last result of the stretch
// that it stands for, and rounded addition keeps order.
#pragma once

#include "cpu/kernels/prefetch.h"
#include "cpu/kernels/staging.h"
#include "cpu/kernels/vector_math.h"

namespace mi::cpu::MI_LEVEL {

template <template <typename> class Op, typename T, typename S = T>
struct ScanLoops {
  using V = Vector<T>;
  using State = typename Op<V>::State;
  using Carry = typename Running<Op<V>>::Carry;
  static constexpr int kCount = kLanes<T>;
  static constexpr bool kAffine = kIsOperator<Op, Affine>;
  static constexpr size_t kCacheLine = 64;
  static constexpr bool kIsSum = kIsOperator<Op, Sum>;

  struct Block {
    const S *x, *coefficients;
    S* out;
    int64_t size;
    bool reverse, inclusive;
    // The results of a PairedScanJob's inner scan, side by side with `out`.
    Pairing pairing = Pairing::none;
    T* paired = nullptr;

    MI_FUNC Block part(int64_t first, int64_t count) const {
      T* from = is(Pairing::none) ? nullptr : paired + first;
      return {x + first, coefficients + first, out + first, count, reverse, inclusive, pairing,
              from};
    }
    // A constant for the scans that are never paired.
    MI_FUNC bool is(Pairing which) const {
      return which == (kMultipliesFloats<Op, T> ? pairing : Pairing::none);
    }

    // These two are for single elements. `lift` and `put` are for vectors.
    MI_FUNC T term(int64_t i) const { return is(Pairing::scales_terms) ? x[i] * paired[i] : x[i]; }
    MI_FUNC void set(int64_t i, T result) const {
      if (is(Pairing::keeps_results)) return void(paired[i] = result);
      out[i] = S(is(Pairing::scales_results) ? result * paired[i] : result);
    }
  };

  static MI_FUNC State nothing() { return splat(identity<Op<T>>()); }
  static MI_FUNC Carry start(V seed) { return {Op<V>::lift(seed, splat(Number<T>::of(1))), V{}}; }
  static MI_FUNC Carry start() { return {nothing(), V{}}; }

  // An affine carry is only ever applied, so the product of its coefficients is not kept. It would
  // often sink into subnormals, which are slow.
  static MI_FUNC Carry push(Carry carry, State next) {
    carry = Running<Op<V>>::push(carry, next);
    if constexpr (kAffine) carry.state.first = splat(Number<T>::of(1));
    return carry;
  }

  static MI_FUNC State lift(const Block& block, int64_t i, int64_t count) {
    V one = splat(Number<T>::of(1));
    V terms = load<T>(block.x + i, count, splat(Op<T>::neutral()));
    if (block.is(Pairing::scales_terms)) terms = terms * load<T>(block.paired + i, count);
    return Op<V>::lift(terms, kAffine ? load<T>(block.coefficients + i, count, one) : one);
  }

  static MI_FUNC void put(const Block& block, int64_t i, V results, int64_t count) {
    if (block.is(Pairing::keeps_results)) return store<T>(block.paired + i, results, count);
    if (block.is(Pairing::scales_results)) results = results * load<T>(block.paired + i, count);
    store<T>(block.out + i, results, count);
  }

  template <int kDistance = 1>
  static MI_FUNC State prefixes(State state) {
    if constexpr (kDistance >= kCount) {
      return state;
    } else {
      return prefixes<2 * kDistance>(
          Op<V>::combine(last_of_lower_half<kDistance>(nothing(), state), state));
    }
  }

  // Whether regrouping may have overflowed or underflowed where a running fold would not. A vector
  // of float32 factors cannot do that in double.
  static MI_FUNC bool is_risky(State local, V result) {
    constexpr bool kIsRegroupedProduct = kMultipliesFloats<Op, T> && kCount > 1;
    bool is_risky = false;
    if constexpr (kAddsFloats<Op, T> || (kIsRegroupedProduct && kAffine))
      is_risky = any_non_finite(result);
    if constexpr (kIsRegroupedProduct && std::is_same_v<S, T>) {
      V product = factors_of(local), magnitude = product < 0 ? -product : product;
      is_risky |= any(magnitude < std::numeric_limits<T>::min()) || any_non_finite(product);
    }
    return is_risky;
  }
  static MI_FUNC V factors_of(V products) { return products; }
  static MI_FUNC V factors_of(Pair<V, V> maps) { return maps.first; }

  // One element after another, from every lane of `before`.
  static __attribute__((noinline)) V in_sequence(State inputs, State before, int first, int last) {
    T results[kCount];
    auto state = lane(before, 0);
    for (int i = 0; i < kCount; ++i) {
      if (i >= first && i < last) state = Op<T>::combine(state, lane(inputs, i));
      results[i] = Op<T>::lower(state);
    }
    return load<T>(results);
  }

  // Every lane of `carry` holds the fold so far. A reversed block is walked from its end.
  static MI_FUNC Carry continued(const Block block, Carry carry) {
    // Compensating a sum at every vector would make each wait for the last, so a block of them
    // is summed on its own and joins the carry at the end.
    V deferred = {};
    if constexpr (kIsSum) deferred = deferred - std::exchange(carry.error, V{});
    auto flip = [&](auto v) MI_INLINE { return block.reverse ? shuffle<kCount - 1, -1>(v, v) : v; };
    for_vectors<T>(block.size, [&](int64_t done, int64_t count) MI_INLINE {
      int64_t i = block.reverse ? block.size - done - count : done;
      State before = carry.state, inputs = flip(lift(block, i, count));
      State local = prefixes(inputs), total = shuffle<kCount - 1, 0>(local, local);
      V result;
      if constexpr (kIsSum) {
        before = carry.state + deferred;
        result = carry.state + (std::exchange(deferred, deferred + total) + local);
      } else {
        result = Op<V>::lower(Op<V>::combine(before, local));
        carry = push(carry, total);
      }
      if (is_risky(local, result)) [[unlikely]] {
        int first = block.reverse ? kCount - int(count) : 0;
        result = in_sequence(inputs, before, first, first + int(count));
        carry = start(shuffle<kCount - 1, 0>(result, result));
        deferred = V{};
      }
      if (!block.inclusive) result = shuffle<kCount - 1, 1>(Op<V>::lower(before), result);
      put(block, i, flip(result), count);
    });
    if constexpr (kIsSum) carry = push(carry, deferred);
    return carry;
  }

  static void along(const Block& block, Carry& carry) { carry = continued(block, carry); }

  // The block holds whole lines of `length` elements.
  static void along_each(const Block block, int64_t length) {
    // Short lines are quicker without vectors, since the lines overlap in time.
    if (length < std::min(16, 4 * kCount) && !kIsOperator<Op, LogAddExp>) {
      auto scan = [=](int64_t step, bool inclusive) MI_INLINE {
        for (int64_t first = step < 0 ? length - 1 : 0; first < block.size; first += length) {
          auto state = identity<Op<T>>();
#pragma GCC unroll 4
          for (int64_t i = first; i != first + step * length; i += step) {
            auto before = std::exchange(
                state, Op<T>::combine(state, Op<T>::lift(block.term(i), block.coefficients[i])));
            block.set(i, Op<T>::lower(inclusive ? state : before));
          }
        }
      };
      return block.inclusive && !block.reverse ? scan(1, true)
                                               : scan(block.reverse ? -1 : 1, block.inclusive);
    }
    for (int64_t i = 0; i < block.size; i += length) continued(block.part(i, length), start());
  }

  // Takes a vector of scans through some steps, and gives emit(t, result) each. A sum is
  // compensated once for them all.
  template <int kSteps, typename F>
  static MI_FUNC Carry advance(Carry carry, const State* inputs, bool inclusive, F emit) {
    State before = carry.state;
    auto show = [&](int t, State after) MI_INLINE {
      emit(t, Op<V>::lower(inclusive ? after : before));
      before = after;
    };
    if constexpr (kIsSum && kSteps > 1) {
      V totals[kSteps] = {inputs[0]};
#pragma GCC unroll 8
      for (int t = 1; t < kSteps; ++t) totals[t] = totals[t - 1] + inputs[t];
      if (!is_risky(totals[kSteps - 1], totals[kSteps - 1])) [[likely]] {
#pragma GCC unroll 8
        for (int t = 0; t < kSteps; ++t) show(t, carry.state + (totals[t] - carry.error));
        return push(carry, totals[kSteps - 1]);
      }
    }
#pragma GCC unroll 8
    for (int t = 0; t < kSteps; ++t) {
      carry = push(carry, inputs[t]);
      show(t, carry.state);
    }
    return carry;
  }

  // Some steps of many scans side by side, a lane for each.
  template <int kSteps>
  static void across(const Block* steps, Carry* carries) {
    Block blocks[kSteps];
    std::copy_n(steps, kSteps, blocks);
    // The hardware does not foresee a walk that hops between rows.
    int64_t ahead = kSteps * std::max<int64_t>(1, 256 / blocks[0].size);
    auto fetch = [&](auto Block::* operand, int t, int64_t i) MI_INLINE {
      uintptr_t step = uintptr_t(blocks[kSteps > 1].*operand) - uintptr_t(blocks[0].*operand);
      prefetch(blocks[t].*operand, i, int64_t(ahead * step));
    };
    for_vectors<T>(blocks[0].size, [&](int64_t i, int64_t count) MI_INLINE {
      State inputs[kSteps];
      for (int t = 0; t < kSteps; ++t) inputs[t] = lift(blocks[t], i, count);
      auto emit = [&](int t, V result) MI_INLINE {
        if (kSteps > 1 && i * sizeof(S) % kCacheLine == 0) {
          fetch(&Block::x, t, i);
          fetch(&Block::out, t, i);
          if (kAffine) fetch(&Block::coefficients, t, i);
        }
        put(blocks[t], i, result, count);
      };
      Carry& carry = carries[i / kCount];
      if constexpr (kAffine) {
        // The rest of an affine carry is constant, and need not pass through memory.
        V& state = carry.state.second;
        state = advance<kSteps>(start(state), inputs, blocks[0].inclusive, emit).state.second;
      } else {
        carry = advance<kSteps>(carry, inputs, blocks[0].inclusive, emit);
      }
    });
  }

  // The same for a block of whole steps, each of `width` elements.
  static void down(const Block block, int64_t width, Carry* carries) {
    constexpr int kSteps = 8;
    int64_t steps = block.size / width, pitch = block.reverse ? -width : width;
    for_vectors<T>(width, [&](int64_t column, int64_t count) MI_INLINE {
      Carry carry = carries[column / kCount];
      int64_t at = block.reverse ? block.size - width + column : column;
      auto take = [&]<int kNow>(std::integral_constant<int, kNow>) MI_INLINE {
        State inputs[kNow];
        for (int t = 0; t < kNow; ++t) inputs[t] = lift(block, at + t * pitch, count);
        carry = advance<kNow>(carry, inputs, block.inclusive, [&](int t, V result) MI_INLINE {
          put(block, at + t * pitch, result, count);
        });
        at += kNow * pitch;
      };
      for (int64_t t = 0; t < steps / kSteps; ++t) take(std::integral_constant<int, kSteps>());
      for (int64_t t = 0; t < steps % kSteps; ++t) take(std::integral_constant<int, 1>());
      carries[column / kCount] = carry;
    });
  }

  // Puts the sum `carry` before the sums that a block holds in `x`.
  static void add_carry(const Block block, const Carry carry) {
    for_vectors<T>(block.size, [&](int64_t i, int64_t count) MI_INLINE {
      store<T>(block.out + i, carry.state + (load<T>(block.x + i, count) - carry.error), count);
    });
  }

  // For commutative operators.
  static State total(const Block block) {
    State state = nothing();
    for_vectors<T>(block.size, [&](int64_t i, int64_t count) MI_INLINE {
      state = Op<V>::combine(state, lift(block, i, count));
    });
    return splat(fold_lanes<Op, T>(state));
  }
};

}  // namespace mi::cpu::MI_LEVEL
