// The innermost loops of Scan, on contiguous accumulators.
#pragma once

#include "cpu/kernels/staging.h"
#include "cpu/kernels/vector_math.h"

namespace mi::cpu::MI_LEVEL {

template <template <typename> class Op, typename T>
struct ScanLoops {
  using V = Vector<T>;
  using State = typename Op<V>::State;
  using Carry = typename Running<Op<V>>::Carry;
  static constexpr int kCount = kLanes<T>;
  static constexpr bool kAffine = kIsOperator<Op, Affine>;
  // Regrouping a product of floats can overflow or underflow where the running product does not.
  static constexpr bool kFragile =
      std::is_floating_point_v<T> && (kAffine || kIsOperator<Op, Prod>);

  struct Block {
    const T *x, *coefficients;
    T* out;
    int64_t size;
    bool reverse, inclusive;
  };

  static MI_FUNC State nothing() { return splat(identity<Op<T>>()); }
  static MI_FUNC Carry start(V seed) { return {Op<V>::lift(seed, splat(Number<T>::of(1))), V{}}; }
  static MI_FUNC Carry start() { return {nothing(), V{}}; }

  static MI_FUNC State lift(const Block& block, int64_t i, int64_t count) {
    V one = splat(Number<T>::of(1));
    return Op<V>::lift(load<T>(block.x + i, count, splat(Op<T>::neutral())),
                       kAffine ? load<T>(block.coefficients + i, count, one) : one);
  }

  template <int kDistance = 1>
  static MI_FUNC State prefixes(State state) {
    if constexpr (kDistance >= kCount) {
      return state;
    } else {
      return prefixes<2 * kDistance>(
          Op<V>::combine(shuffle<kCount - kDistance, 1>(nothing(), state), state));
    }
  }

  static MI_FUNC bool is_risky(State local, V result) {
    if constexpr (!kFragile) {
      return false;
    } else if constexpr (kAffine) {
      return any(result - result != 0);
    } else {
      V magnitude = local < 0 ? -local : local;
      return any((magnitude < std::numeric_limits<T>::min()) | (local - local != 0));
    }
  }

  // One element after another, from every lane of `before`.
  static __attribute__((noinline)) V in_sequence(State inputs, State before, int first, int last) {
    V result = Op<V>::lower(before);
    auto state = lane(before, 0);
    for (int i = first; i < kCount; ++i) {
      if (i < last) state = Op<T>::combine(state, lane(inputs, i));
      result[i] = Op<T>::lower(state);
    }
    return result;
  }

  // Every lane of `carry` holds the fold so far. A reversed block is walked from its end.
  static MI_FUNC Carry continued(const Block block, Carry carry) {
    auto flip = [&](auto v) MI_INLINE { return block.reverse ? shuffle<kCount - 1, -1>(v, v) : v; };
    for_vectors<T>(block.size, [&](int64_t done, int64_t count) MI_INLINE {
      int64_t i = block.reverse ? block.size - done - count : done;
      State before = carry.first, inputs = flip(lift(block, i, count));
      State local = prefixes(inputs);
      V result = Op<V>::lower(Op<V>::combine(before, local));
      carry = Running<Op<V>>::push(carry, shuffle<kCount - 1, 0>(local, local));
      if constexpr (kFragile) {
        if (is_risky(local, result)) [[unlikely]] {
          int first = block.reverse ? kCount - int(count) : 0;
          result = in_sequence(inputs, before, first, first + int(count));
          carry = start(shuffle<kCount - 1, 0>(result, result));
        }
      }
      if (!block.inclusive) result = shuffle<kCount - 1, 1>(Op<V>::lower(before), result);
      store<T>(block.out + i, flip(result), count);
    });
    return carry;
  }

  static void along(const Block& block, Carry& carry) { carry = continued(block, carry); }

  // The block holds whole lines of `length` elements.
  static void along_each(const Block block, int64_t length) {
    for (int64_t i = 0; i < block.size; i += length) {
      continued({block.x + i, block.coefficients + i, block.out + i, length, block.reverse,
                 block.inclusive},
                start());
    }
  }

  // One step of many scans side by side, a lane for each.
  static void across(const Block block, Carry* carries) {
    for_vectors<T>(block.size, [&](int64_t i, int64_t count) MI_INLINE {
      Carry& carry = carries[i / kCount];
      State before = carry.first;
      carry = Running<Op<V>>::push(carry, lift(block, i, count));
      store<T>(block.out + i, Op<V>::lower(block.inclusive ? carry.first : before), count);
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
