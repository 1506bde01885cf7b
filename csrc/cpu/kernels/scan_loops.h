// The innermost loops of Scan, on staged blocks of type S, with accumulators of type T. scan.cpp
// says which loop serves which layout. The carry is the fold of all that came before.
//
// A cumulative sum of non-negative floats never falls, and no sum moves at a zero, even though the
// additions are regrouped. Every result is nested as a + (b + (c + x)), where a, b and c are each
// the last result of the elements that they stand for, and rounded addition is monotonic.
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
  static constexpr int kVectorLanes = kLanes<T>;
  static constexpr bool kIsAffine = kIsOperator<Op, Affine>;
  static constexpr bool kIsSum = kIsOperator<Op, Sum>;

  // Staged operands. An operator without coefficients ignores them.
  struct Block {
    const S *x, *coefficients;
    S* out;
    int64_t size;
    bool reverse, inclusive;
    // The results of a PairedScanJob's inner scan, one for each of `out`.
    Pairing pairing = Pairing::none;
    T* paired = nullptr;

    MI_FUNC Block part(int64_t first, int64_t count) const {
      return {.x = x + first,
              .coefficients = coefficients + first,
              .out = out + first,
              .size = count,
              .reverse = reverse,
              .inclusive = inclusive,
              .pairing = pairing,
              .paired = is(Pairing::none) ? nullptr : paired + first};
    }
    // Only products are ever paired, so for other operators this is known at compile time.
    MI_FUNC bool is(Pairing which) const {
      return which == (kMultipliesFloats<Op, T> ? pairing : Pairing::none);
    }

    // These two are for single elements. `load_inputs` and `store_results` are for vectors.
    MI_FUNC T term(int64_t i) const { return is(Pairing::scales_terms) ? x[i] * paired[i] : x[i]; }
    MI_FUNC void set(int64_t i, T result) const {
      if (is(Pairing::keeps_results)) return void(paired[i] = result);
      out[i] = S(is(Pairing::scales_results) ? result * paired[i] : result);
    }
  };

  static MI_FUNC State identity_state() { return splat(identity<Op<T>>()); }
  static MI_FUNC Carry start(V initial) {
    return {Op<V>::lift(initial, splat(Number<T>::of(1))), V{}};
  }
  static MI_FUNC Carry start() { return {identity_state(), V{}}; }

  // Only an affine carry's term is ever read, so its coefficient is put back to 1. The true product
  // would often sink into subnormals, which are slow.
  static MI_FUNC Carry push(Carry carry, State next) {
    carry = Running<Op<V>>::push(carry, next);
    if constexpr (kIsAffine) carry.state = start(Op<V>::term(carry.state)).state;
    return carry;
  }

  static MI_FUNC State load_inputs(const Block& block, int64_t i, int64_t count) {
    V one = splat(Number<T>::of(1));
    V terms = load<T>(block.x + i, count, splat(Op<T>::neutral()));
    if (block.is(Pairing::scales_terms)) terms = terms * load<T>(block.paired + i, count);
    return Op<V>::lift(terms, kIsAffine ? load<T>(block.coefficients + i, count, one) : one);
  }

  static MI_FUNC void store_results(const Block& block, int64_t i, V results, int64_t count) {
    if (block.is(Pairing::keeps_results)) return store<T>(block.paired + i, results, count);
    if (block.is(Pairing::scales_results)) results = results * load<T>(block.paired + i, count);
    store<T>(block.out + i, results, count);
  }

  // ---- Contiguous scans: the lanes of a vector are consecutive steps of one line. ----

  static MI_FUNC auto splat_last(auto lanes) { return shuffle<kVectorLanes - 1, 0>(lanes, lanes); }

  // The inclusive scan of one vector, in log2(kVectorLanes) rounds.
  template <int kDistance = 1>
  static MI_FUNC State scan_lanes(State state) {
    if constexpr (kDistance >= kVectorLanes) {
      return state;
    } else {
      return scan_lanes<2 * kDistance>(
          Op<V>::combine(last_of_lower_half<kDistance>(identity_state(), state), state));
    }
  }

  // Whether regrouping may have overflowed or underflowed where a fold in order would not. `local`
  // is the fold without the carry. A vector of float32 factors cannot leave the range of double.
  static MI_FUNC bool may_be_out_of_range(State local, V result) {
    constexpr bool kIsRegroupedProduct = kMultipliesFloats<Op, T> && kVectorLanes > 1;
    bool is_suspect = false;
    if constexpr (kAddsFloats<Op, T> || (kIsRegroupedProduct && kIsAffine))
      is_suspect = any_non_finite(result);
    if constexpr (kIsRegroupedProduct && std::is_same_v<S, T>) {
      V product = factors_of(local), magnitude = product < 0 ? -product : product;
      is_suspect |= any(magnitude < std::numeric_limits<T>::min()) || any_non_finite(product);
    }
    return is_suspect;
  }
  static MI_FUNC V factors_of(V products) { return products; }
  static MI_FUNC V factors_of(Pair<V, V> maps) { return Op<V>::coefficient(maps); }

  // The slow way, for such a vector: folds lanes [first, last) onto `before`, one after another.
  static __attribute__((noinline)) V scan_lanes_in_order(State inputs, State before, int first,
                                                         int last) {
    T results[kVectorLanes];
    auto state = lane(before, 0);
    for (int i = 0; i < kVectorLanes; ++i) {
      if (i >= first && i < last) state = Op<T>::combine(state, lane(inputs, i));
      results[i] = Op<T>::lower(state);
    }
    return load<T>(results);
  }

  // Every lane of `carry` holds the fold so far. A reversed block is walked from its end.
  static MI_FUNC Carry scan_block(const Block block, Carry carry) {
    // Compensating a sum at every vector would make each wait for the last, so a block of them
    // is summed on its own and joins the carry at the end.
    V block_sum = {};
    if constexpr (kIsSum) block_sum = block_sum - std::exchange(carry.error, V{});
    auto in_scan_order = [&](auto v) MI_INLINE {
      return block.reverse ? shuffle<kVectorLanes - 1, -1>(v, v) : v;
    };
    for_vectors<T>(block.size, [&](int64_t done, int64_t count) MI_INLINE {
      int64_t i = block.reverse ? block.size - done - count : done;
      State before = carry.state, inputs = in_scan_order(load_inputs(block, i, count));
      State local = scan_lanes(inputs), total = splat_last(local);
      V result;
      if constexpr (kIsSum) {
        before = carry.state + block_sum;
        result = carry.state + (std::exchange(block_sum, block_sum + total) + local);
      } else {
        result = Op<V>::lower(Op<V>::combine(before, local));
        carry = push(carry, total);
      }
      if (may_be_out_of_range(local, result)) [[unlikely]] {
        int first = block.reverse ? kVectorLanes - int(count) : 0;
        result = scan_lanes_in_order(inputs, before, first, first + int(count));
        carry = start(splat_last(result));
        block_sum = V{};
      }
      // An exclusive result is the inclusive one of the lane before.
      if (!block.inclusive) result = shuffle<kVectorLanes - 1, 1>(Op<V>::lower(before), result);
      store_results(block, i, in_scan_order(result), count);
    });
    if constexpr (kIsSum) carry = push(carry, block_sum);
    return carry;
  }

  // The block is part of one line.
  static void contiguous(const Block& block, Carry& carry) { carry = scan_block(block, carry); }

  // The block holds whole lines of `length` elements.
  static void contiguous_packed(const Block block, int64_t length) {
    constexpr int kMinLength =
        std::min(tuning::kMinVectorScanLength, tuning::kMinVectorScanVectors * kVectorLanes);
    if (length < kMinLength && !kIsOperator<Op, LogAddExp>) {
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
      // The usual case gets a loop of its own.
      return block.inclusive && !block.reverse ? scan(1, /*inclusive=*/true)
                                               : scan(block.reverse ? -1 : 1, block.inclusive);
    }
    for (int64_t i = 0; i < block.size; i += length) scan_block(block.part(i, length), start());
  }

  // Adds `carry` to the sums that a block holds in `x`.
  static void add_carry(const Block block, const Carry carry) {
    for_vectors<T>(block.size, [&](int64_t i, int64_t count) MI_INLINE {
      store<T>(block.out + i, carry.state + (load<T>(block.x + i, count) - carry.error), count);
    });
  }

  // The fold of the whole block, in every lane. The operator must be commutative.
  static State reduce(const Block block) {
    State state = identity_state();
    for_vectors<T>(block.size, [&](int64_t i, int64_t count) MI_INLINE {
      state = Op<V>::combine(state, load_inputs(block, i, count));
    });
    return splat(fold_lanes<Op, T>(state));
  }

  // ---- Strided scans: each lane is a line of its own, called a column, with its own carry. ----

  // Steps of the same columns, which lie a pitch apart. There is at least a vector of columns.
  struct Rows {
    Block first;
    int64_t steps, done;  // here, and before the first
    int64_t x_pitch = 0, coefficient_pitch = 0, out_pitch = 0, paired_pitch = 0;
    const V* bases = nullptr;  // what each vector of a sum's results is added to, if anything

    MI_FUNC Block operator[](int64_t t) const {
      Block row = first;
      row.x += t * x_pitch, row.coefficients += t * coefficient_pitch, row.out += t * out_pitch;
      if (!row.is(Pairing::none)) row.paired += t * paired_pitch;
      return row;
    }
    Rows reversed() const {
      return {(*this)[steps - 1], steps,      done,          -x_pitch,
              -coefficient_pitch, -out_pitch, -paired_pitch, bases};
    }
  };

  // The last vector overlaps the one before, so that all are whole.
  static MI_FUNC int64_t first_column(int64_t vector, int64_t columns) {
    return std::min(vector * kVectorLanes, columns - kVectorLanes);
  }

  // Adding it changes no float.
  static MI_FUNC V minus_zero() {
    if constexpr (kIsComplex<T>) {
      return {-0.0f, -0.0f};
    } else {
      return -V{};
    }
  }

  // The fold that a carry stands for. Between two compensations, a sum of floats collects its terms
  // in the error that it owes, which takes one operation for each.
  static MI_FUNC State folded(Carry carry) {
    if constexpr (kAddsFloats<Op, T>) return carry.state - carry.error;
    return carry.state;
  }

  // Takes one vector of columns through kSteps steps, and calls emit(t, state) after each.
  template <int kSteps, typename F>
  static MI_FUNC Carry take_steps(Carry carry, const State* inputs, bool compensates, F emit) {
    if constexpr (kAddsFloats<Op, T> && kSteps > 1) {
      V owed[kSteps] = {carry.error - inputs[0]};
#pragma GCC unroll 8
      for (int t = 1; t < kSteps; ++t) owed[t] = owed[t - 1] - inputs[t];
      Carry after = {carry.state, owed[kSteps - 1]};
      if (compensates) after = push(after, V{});
      if (!any_non_finite(owed[kSteps - 1])) [[likely]] {
#pragma GCC unroll 8
        for (int t = 0; t < kSteps; ++t) emit(t, carry.state - owed[t]);
        return after;
      }
      // Only the columns whose own terms have overflowed are taken in order.
      auto in_order = owed[kSteps - 1] - owed[kSteps - 1] != V{};
      Carry each = push(carry, V{});
#pragma GCC unroll 8
      for (int t = 0; t < kSteps; ++t) {
        each = push(each, inputs[t]);
        emit(t, in_order ? each.state : carry.state - owed[t]);
      }
      return {in_order ? each.state : after.state, in_order ? each.error : after.error};
    } else {
#pragma GCC unroll 8
      for (int t = 0; t < kSteps; ++t) {
        carry = push(carry, inputs[t]);
        emit(t, carry.state);
      }
      return carry;
    }
  }

  // Takes `groups` groups of kSteps steps. It is one loop, since with few columns an inner one
  // would take longer to start than to run.
  template <bool kWrites, int kSteps>
  static MI_FUNC void take_groups(Rows rows, int64_t groups, Carry* carries) {
    const int64_t columns = rows.first.size, vectors = ceil_div(columns, kVectorLanes);
    // The hardware does not prefetch from one step to the next, if they lie far apart.
    const int64_t ahead =
        kSteps * std::max<int64_t>(1, tuning::kScanPrefetchElements / kSteps / columns);
    constexpr uint64_t kVectorsPerLine =
        std::max<int64_t>(1, kCacheLineBytes / sizeof(S) / kVectorLanes);
    Carry carry = carries[0];
    V zeros = {};  // NaN once a sum that is not written has been infinite
    for (int64_t v = 0; groups > 0;) {
      Rows here = rows;
      here.first = rows.first.part(first_column(v, columns), kVectorLanes);
      State inputs[kSteps];
#pragma GCC unroll 8
      for (int t = 0; t < kSteps; ++t) inputs[t] = load_inputs(here[t], 0, kVectorLanes);
      if (kSteps > 1 && v % kVectorsPerLine == 0) {
#pragma GCC unroll 8
        for (int t = 0; t < kSteps; ++t) {
          prefetch(here[t].x, ahead * rows.x_pitch);
          if (kWrites && !rows.first.is(Pairing::keeps_results))
            prefetch(here[t].out, ahead * rows.out_pitch);
          if (kIsAffine) prefetch(here[t].coefficients, ahead * rows.coefficient_pitch);
        }
      }
      // A lone carry stays in registers, since each group waits for it.
      if (vectors > 1) carry = carries[v];
      if constexpr (kIsAffine) carry = start(Op<V>::term(carry.state));
      if constexpr (std::is_integral_v<T>) carry.error = V{};
      State before = folded(carry);
      bool compensates = uint64_t(rows.done + kSteps) % tuning::kStepsPerCompensation == 0;
      V base = kAddsFloats<Op, T> && rows.bases ? rows.bases[v] : minus_zero();
      carry = take_steps<kSteps>(carry, inputs, compensates, [&](int t, State after) MI_INLINE {
        if constexpr (!kWrites && kAddsFloats<Op, T>) zeros = zeros + (after - after);
        if (!kWrites) return;
        V result = Op<V>::lower(rows.first.inclusive ? after : before);
        store_results(here[t], 0, kAddsFloats<Op, T> ? base + result : result, kVectorLanes);
        before = after;
      });
      // Only what has changed is stored.
      if constexpr (kIsAffine) {
        carries[v].state.second = Op<V>::term(carry.state);
      } else if constexpr (kAddsFloats<Op, T> || kIsOperator<Op, LogAddExp>) {
        carries[v] = carry;
      } else {
        carries[v].state = carry.state;
      }
      if (++v == vectors) v = 0, --groups, rows.done += kSteps, rows.first = rows[kSteps];
    }
    if constexpr (!kWrites && kAddsFloats<Op, T>) carries[0].state = carries[0].state - zeros;
  }

  // The usual kinds of scan get loops of their own, without branches on their settings.
  template <bool kWrites, int kSteps>
  static __attribute__((noinline)) void strided_groups(Rows rows, int64_t groups, Carry* carries) {
    auto take_if = [&](Pairing pairing, bool inclusive) MI_INLINE {
      if (rows.first.pairing != pairing || rows.first.inclusive != inclusive) return false;
      rows.first.pairing = pairing, rows.first.inclusive = inclusive;
      take_groups<kWrites, kSteps>(rows, groups, carries);
      return true;
    };
    if constexpr (kWrites && kSteps > 1 && std::is_same_v<S, float>) {
      if (take_if(Pairing::none, /*inclusive=*/true)) return;
      if (kMultipliesFloats<Op, T> && take_if(Pairing::keeps_results, /*inclusive=*/false)) return;
      if (kIsAffine && take_if(Pairing::scales_results, /*inclusive=*/true)) return;
    }
    take_groups<kWrites, kSteps>(rows, groups, carries);
  }

  // Without kWrites, only the carries move on, and some carry is NaN if any sum was not finite.
  template <bool kWrites>
  static MI_FUNC void strided(Rows rows, Carry* carries) {
    constexpr int kSteps = tuning::kStridedScanSteps;
    int64_t groups = rows.steps / kSteps, left = rows.steps % kSteps;
    if (groups > 0) strided_groups<kWrites, kSteps>(rows, groups, carries);
    if (left == 0) return;
    rows.first = rows[groups * kSteps];
    strided_groups<kWrites, 1>(rows, left, carries);
  }
};

}  // namespace mi::cpu::MI_LEVEL
