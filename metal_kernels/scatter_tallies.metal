// Scatters whose updates meet in any order, through the integer atomics of tallies.h.
//
//   clear_tallies   zeroes them, and copies the base to the output
//   raise_tallies   keeps the largest bid
//   add_to_tallies  keeps the sum
//   write_tallies   folds each tally into its slot
//   write_winners   copies the row of updates that each tally names
//
//   job                 what a tally holds
//   assignment          the largest position, plus 1
//   minimum or maximum  the largest key. One of 64 bits takes a pass for each word, the high first.
//   integer sum         the sum. Where the output's elements are whole words, they are the tallies.
//   float sum           the largest exponent, and then the sum in a fixed point below that
#include "float_operators.h"
#include "indexing.h"
#include "tallies.h"

using namespace mi;

// Minima and maxima.

inline ulong all_bits(Type type) { return ~0UL >> (64 - 8 * width_of(type)); }

// The bits to flip so that elements order as unsigned numbers do, with the winner on top.
inline ulong order_flips(Type type, bool is_negative, Fold fold) {
  ulong flips = type >= Type::i8 ? all_bits(type) ^ all_bits(type) >> 1 : 0UL;
  if (is_inexact(type) && is_negative) flips = all_bits(type);
  return fold == Fold::min ? flips ^ all_bits(type) : flips;
}

inline bool has_top_bit(ulong bits, Type type) { return bits > all_bits(type) >> 1; }

// Unlike those of shared/keys.h, these keys give the element back. NaN always wins, and no float's
// key is 0.
inline ulong extreme_key(ulong bits, Type type, Fold fold) {
  float value = Codec<float>::decode(bits, type);
  if (is_inexact(type) && value != value) return all_bits(type);
  return bits ^ order_flips(type, has_top_bit(bits, type), fold);
}

inline ulong bits_of_extreme(ulong key, Type type, Fold fold) {
  return key ^ order_flips(type, has_top_bit(key, type) == (fold == Fold::min), fold);
}

// Float sums. Each term is exact down to 2^-59 of its slot's largest, and 2^31 of them fit in the
// 96 bits of a sum.

MI_CONSTANT int kFractionBits = 23;
MI_CONSTANT int kGuardBits = 36;
MI_CONSTANT uint kNotFinite = 255;
// The word of a tally that holds the exponent.
MI_CONSTANT uint kExponentWord = kMostSumWords;

// Subnormals have the scale of the lowest exponent field, so a tally with updates is never 0.
inline uint exponent_of(float value) { return uint(max(Exponent<float>::field(value), 1)); }

// Once a slot has a term that is not finite, its first two words count the terms at each infinity.
// NaN counts as both.
inline Term fixed_point(float value, uint largest_exponent) {
  if (largest_exponent == kNotFinite)
    return {{uint(!(value < infinity())), uint(!(value > -infinity())), 0}};
  uint bits = as_type<uint>(value);
  uint significand = bits & ((1U << kFractionBits) - 1);
  if (Exponent<float>::field(value) != 0) significand |= 1U << kFractionBits;
  long term =
      long(ulong(significand) << kGuardBits >> min(largest_exponent - exponent_of(value), 63U));
  if (bits >> 31 != 0) term = -term;
  return {{uint(term), uint(term >> 32), term < 0 ? ~0U : 0U}};
}

// The tally's sum, as a State of SumWithHeadroom.
inline float float_sum(uint4 tally) {
  if (tally[kExponentWord] == kNotFinite)
    return (tally.x != 0 ? infinity() : 0.0f) - (tally.y != 0 ? infinity() : 0.0f);
  int exponent = int(tally[kExponentWord]) - Exponent<float>::bias() - kFractionBits - kGuardBits;
  long sum = long(ulong(tally.y) << 32 | tally.x);
  if (tally.z != (sum < 0 ? ~0U : 0U)) {
    sum = long(ulong(tally.z) << 32 | tally.y);
    exponent += 32;
  }
  return Exponent<float>::shifted(SumWithHeadroom<float>::lift(float(sum), 0.0f), exponent);
}

// The passes over the updates.

inline Term bid_of(ulong bits, long position, const device uint* tally, constant TallyArgs& args) {
  Type type = args.fold.type;
  if (args.fold.operation == Fold::assign) return {{uint(position) + 1}};
  if (args.fold.operation == Fold::sum) return {{exponent_of(Codec<float>::decode(bits, type))}};
  ulong key = extreme_key(bits, type, args.fold.operation);
  if (args.first_word == 1) return {{uint(key >> 32)}};
  return {{args.words == 1 || uint(key >> 32) == tally[1] ? uint(key) : 0U}};
}

inline Term addend_of(ulong bits, const device uint* tally, constant TallyArgs& args) {
  if (!is_inexact(args.fold.type)) return {{uint(bits), uint(bits >> 32)}};
  return fixed_point(Codec<float>::decode(bits, args.fold.type), tally[kExponentWord]);
}

// Threadgroup (x, 0) takes span x of the updates, whose `walk` counts the output in slots.
template <bool kAdds>
inline void tally_span(device uint* tallies, const device char* updates, constant TallyArgs& args,
                       constant IndexArgs& walk, device atomic_uint* flag,
                       thread const Indices& indices, threadgroup atomic_uint* cache_memory,
                       uint span, uint tid) {
  device atomic_uint* atomics = reinterpret_cast<device atomic_uint*>(tallies);
  TallyCache cache =
      empty_cache(cache_memory, kAdds ? min(args.words, uint(kMostSumWords)) : 1U, tid);
  long end = min(long(span + 1) * args.span, walk.total);
  for (long first = long(span) * args.span + tid; first < end; first += kQuad * kThreads) {
    Items<kQuad> at = locate_updates<kQuad>(walk, indices, first, flag);
    ulong bits[kQuad] = {};
    MI_UNROLL for (int j = 0; j < kQuad; ++j) {
      if (has_bit(at.present, j) && args.fold.operation != Fold::assign)
        bits[j] = load_bits(updates + at.dense.of[j], walk.unit);
    }
    MI_UNROLL for (int j = 0; j < kQuad; ++j) {
      if (!has_bit(at.inside, j)) continue;
      uint tally = tally_of(uint(at.addressed.of[j]), atomics, args);
      const device uint* words = tallies + long(tally) * args.words;
      Term term = kAdds ? addend_of(bits[j], words, args)
                        : bid_of(bits[j], first + j * kThreads, words, args);
      give<kAdds>(term, tally, cache, atomics, args);
    }
  }
  flush<kAdds>(cache, atomics, args, tid);
}

kernel void clear_tallies(device char* out [[buffer(0)]], const device char* base [[buffer(1)]],
                          constant IndexArgs& copy [[buffer(2)]],
                          device uint4* vectors [[buffer(3)]], constant long& count [[buffer(4)]],
                          uint2 group [[threadgroup_position_in_grid]],
                          uint tid [[thread_index_in_threadgroup]]) {
  long first = first_item(group, tid);
  copy_quad(base, out, copy, first);
  MI_UNROLL for (int j = 0; j < kQuad; ++j) {
    if (first + j * kThreads < count) vectors[first + j * kThreads] = uint4(0);
  }
}

kernel void raise_tallies(
    device uint* tallies [[buffer(0)]], const device char* updates [[buffer(1)]],
    constant TallyArgs& args [[buffer(2)]], constant IndexArgs& walk [[buffer(3)]],
    device atomic_uint* flag [[buffer(4)]], const device char* i0 [[buffer(5)]],
    const device char* i1 [[buffer(6)]], const device char* i2 [[buffer(7)]],
    const device char* i3 [[buffer(8)]], const device char* i4 [[buffer(9)]],
    const device char* i5 [[buffer(10)]], const device char* i6 [[buffer(11)]],
    const device char* i7 [[buffer(12)]], uint2 group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup atomic_uint cache[kTallyCacheWords];
  Indices indices = {{i0, i1, i2, i3, i4, i5, i6, i7}};
  tally_span<false>(tallies, updates, args, walk, flag, indices, cache, group.x, tid);
}

kernel void add_to_tallies(
    device uint* tallies [[buffer(0)]], const device char* updates [[buffer(1)]],
    constant TallyArgs& args [[buffer(2)]], constant IndexArgs& walk [[buffer(3)]],
    device atomic_uint* flag [[buffer(4)]], const device char* i0 [[buffer(5)]],
    const device char* i1 [[buffer(6)]], const device char* i2 [[buffer(7)]],
    const device char* i3 [[buffer(8)]], const device char* i4 [[buffer(9)]],
    const device char* i5 [[buffer(10)]], const device char* i6 [[buffer(11)]],
    const device char* i7 [[buffer(12)]], uint2 group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup atomic_uint cache[kTallyCacheWords];
  Indices indices = {{i0, i1, i2, i3, i4, i5, i6, i7}};
  tally_span<true>(tallies, updates, args, walk, flag, indices, cache, group.x, tid);
}

// Writing the output.

struct Tally {
  uint slot;  // kNoSlot if it has nothing to write
  uint4 words;
};

// The plan hashes every job in which a tally of 0 may still change its slot.
inline Tally tally_at(const device uint* tallies, constant TallyArgs& args, long number) {
  Tally tally = {kNoSlot, uint4(0)};
  if (number >= args.count) return tally;
  const device uint* words = tallies + number * args.words;
  if (args.words == 4) {
    tally.words = *reinterpret_cast<const device uint4*>(words);
  } else {
    tally.words = uint4(words[0], args.words == 2 ? words[1] : 0U, 0U, 0U);
  }
  if (args.is_hashed != 0) {
    tally.slot = tallies[keys_start(args) + number] - 1;
  } else if ((tally.words.x | tally.words.y | tally.words[kExponentWord]) != 0) {
    tally.slot = uint(number);
  }
  return tally;
}

kernel void write_tallies(device char* out [[buffer(0)]], const device uint* tallies [[buffer(1)]],
                          constant TallyArgs& args [[buffer(2)]],
                          uint2 group [[threadgroup_position_in_grid]],
                          uint tid [[thread_index_in_threadgroup]]) {
  Tally tally = tally_at(tallies, args, thread_number(group, tid));
  if (tally.slot == kNoSlot) return;
  constant FoldArgs& fold = args.fold;
  Type type = fold.out_type;
  out += long(tally.slot) * fold.out_unit;
  ulong own = fold.include_self != 0 ? load_bits(out, fold.out_unit) : 0UL;
  ulong result = ulong(tally.words.y) << 32 | tally.words.x;
  if (fold.operation != Fold::sum) {
    if (fold.include_self != 0 && extreme_key(own, type, fold.operation) >= result) return;
    result = bits_of_extreme(result, type, fold.operation);
  } else if (is_inexact(type)) {
    using Op = SumWithHeadroom<float>;
    float sum =
        Op::combine(Op::lift(Codec<float>::decode(own, type), 0.0f), float_sum(tally.words));
    result = Codec<float>::encode(Op::lower(sum), type);
  } else {
    result += own;
  }
  store_bits(out, fold.out_unit, result);
}

kernel void write_winners(device char* out [[buffer(0)]], const device uint* tallies [[buffer(1)]],
                          constant TallyArgs& args [[buffer(2)]],
                          const device char* updates [[buffer(3)]],
                          constant UpdateArgs& rows [[buffer(4)]],
                          uint2 group [[threadgroup_position_in_grid]],
                          uint tid [[thread_index_in_threadgroup]]) {
  Split item = split(thread_number(group, tid), rows.columns);
  Tally tally = tally_at(tallies, args, item.quotient);
  if (tally.slot == kNoSlot) return;
  long column = item.remainder;
  int unit = args.fold.out_unit;
  updates += location_of(rows.walk, 0, tally.words.x - 1) + column * rows.column_step;
  out += (tally.slot * rows.columns + column) * unit;
  if (unit == kVectorBytes) {
    store_as(out, load_as<uint4>(updates));
  } else {
    store_bits(out, unit, load_bits(updates, unit));
  }
}
