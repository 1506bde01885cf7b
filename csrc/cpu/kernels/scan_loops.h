// The innermost loops of Scan, on contiguous accumulators.
#pragma once

#include "cpu/kernels/prefetch.h"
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

  // An affine carry is only ever applied, so the product of its coefficients is not kept. It would
  // often sink into subnormals, which are slow.
  static MI_FUNC Carry push(Carry carry, State next) {
    carry = Running<Op<V>>::push(carry, next);
    if constexpr (kAffine) carry.first.first = splat(Number<T>::of(1));
    return carry;
  }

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
    // Compensating a sum at every vector would make each wait for the last, so a block of them
    // is summed on its own and joins the carry at the end.
    constexpr bool kDefers = kIsOperator<Op, Sum>;
    State deferred = nothing();
    auto flip = [&](auto v) MI_INLINE { return block.reverse ? shuffle<kCount - 1, -1>(v, v) : v; };
    for_vectors<T>(block.size, [&](int64_t done, int64_t count) MI_INLINE {
      int64_t i = block.reverse ? block.size - done - count : done;
      State before = carry.first, inputs = flip(lift(block, i, count));
      State local = prefixes(inputs), total = shuffle<kCount - 1, 0>(local, local);
      if constexpr (kDefers) {
        before = carry.first + (std::exchange(deferred, deferred + total) - carry.second);
      } else {
        carry = push(carry, total);
      }
      V result = Op<V>::lower(Op<V>::combine(before, local));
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
    return kDefers ? Running<Op<V>>::push(carry, deferred) : carry;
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
                state, Op<T>::combine(state, Op<T>::lift(block.x[i], block.coefficients[i])));
            block.out[i] = Op<T>::lower(inclusive ? state : before);
          }
        }
      };
      return block.inclusive && !block.reverse ? scan(1, true)
                                               : scan(block.reverse ? -1 : 1, block.inclusive);
    }
    for (int64_t i = 0; i < block.size; i += length) {
      continued({block.x + i, block.coefficients + i, block.out + i, length, block.reverse,
                 block.inclusive},
                start());
    }
  }

  // Takes a vector of scans through some steps, and gives put(t, result) each. A sum is compensated
  // once for them all.
  template <int kSteps, typename F>
  static MI_FUNC Carry advance(Carry carry, const State* inputs, bool inclusive, F put) {
    State before = carry.first, total = nothing();
#pragma GCC unroll 8
    for (int t = 0; t < kSteps; ++t) {
      State after;
      if constexpr (kIsOperator<Op, Sum>) {
        total = t == 0 ? inputs[t] : total + inputs[t];
        after = carry.first + (total - carry.second);
      } else {
        carry = push(carry, inputs[t]);
        after = carry.first;
      }
      put(t, Op<V>::lower(inclusive ? after : before));
      before = after;
    }
    return kIsOperator<Op, Sum> ? push(carry, total) : carry;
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
      carries[i / kCount] = advance<kSteps>(carries[i / kCount], inputs, blocks[0].inclusive,
                                            [&](int t, V result) MI_INLINE {
                                              if constexpr (kSteps > 1) {
                                                fetch(&Block::x, t, i);
                                                fetch(&Block::out, t, i);
                                                if (kAffine) fetch(&Block::coefficients, t, i);
                                              }
                                              store<T>(blocks[t].out + i, result, count);
                                            });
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
          store<T>(block.out + at + t * pitch, result, count);
        });
        at += kNow * pitch;
      };
      for (int64_t t = 0; t < steps / kSteps; ++t) take(std::integral_constant<int, kSteps>());
      for (int64_t t = 0; t < steps % kSteps; ++t) take(std::integral_constant<int, 1>());
      carries[column / kCount] = carry;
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
