// The few operations that GCC's and Clang's vector extensions cannot express.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__x86_64__)
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns about its own header
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#else
#include <arm_neon.h>
#endif

#include "shared/portable.h"

namespace mi::cpu::MI_LEVEL {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

inline constexpr int kCacheLineBytes = 64;

// A vector of any number of lanes. Vector<T>, in vector.h, is the one that fills a register.
template <typename T, int kCount>
struct PackOf {
  typedef T type __attribute__((vector_size(sizeof(T) * kCount)));
};
template <typename T, int kCount>
using Pack = typename PackOf<T, kCount>::type;

inline constexpr int kFloatLanes = kVectorBytes / 4;
using Floats = Pack<float, kFloatLanes>;
using Doubles = Pack<double, kFloatLanes / 2>;
using Ints = Pack<int32_t, kFloatLanes>;
using Words = Pack<uint32_t, kFloatLanes>;
using Shorts = Pack<uint16_t, kFloatLanes>;

// A memcpy of between `size` and twice as many bytes, as two moves of that constant size.
MI_FUNC void copy_both_ends(void* to, const void* from, int64_t bytes, int size) {
  std::memcpy(to, from, size);
  std::memcpy(static_cast<char*>(to) + bytes - size, static_cast<const char*>(from) + bytes - size,
              size);
}

// A memcpy that makes no call. `bytes` is below `limit`, which is a constant of at most 64.
MI_FUNC void copy_short(void* to, const void* from, int64_t bytes, int limit) {
#pragma GCC unroll 6
  for (int size = 32; size > 0; size /= 2) {
    if (size < limit && bytes >= size) return copy_both_ends(to, from, bytes, size);
  }
}

#if defined(__AVX2__) && !defined(__AVX512F__)
// A mask of the words that lie in the first `bytes` bytes.
MI_FUNC __m256i leading_words(int64_t bytes) {
  return __m256i(Ints{0, 4, 8, 12, 16, 20, 24, 28} < int32_t(bytes));
}
#endif

// Reads `bytes` bytes, fewer than V holds, over the start of `padding`.
template <typename V>
MI_FUNC V load_bytes(const void* from, int64_t bytes, V padding) {
#if defined(__AVX512F__)
  uint64_t mask = (uint64_t(1) << bytes) - 1;
  if constexpr (sizeof(V) == 64) return V(_mm512_mask_loadu_epi8(__m512i(padding), mask, from));
  if constexpr (sizeof(V) == 32) return V(_mm256_mask_loadu_epi8(__m256i(padding), mask, from));
  if constexpr (sizeof(V) == 16) return V(_mm_mask_loadu_epi8(__m128i(padding), mask, from));
#elif defined(__AVX2__)
  if constexpr (sizeof(V) == 32 && sizeof(padding[0]) % 4 == 0) {
    __m256i mask = leading_words(bytes);
    return V(_mm256_maskload_epi32(static_cast<const int*>(from), mask) |
             (__m256i(padding) & ~mask));
  }
#endif
  copy_short(&padding, from, bytes, sizeof(V));
  return padding;
}

// Writes the first `bytes` bytes of `value`, fewer than it holds.
template <typename V>
MI_FUNC void store_bytes(void* to, int64_t bytes, V value) {
#if defined(__AVX512F__)
  uint64_t mask = (uint64_t(1) << bytes) - 1;
  if constexpr (sizeof(V) == 64) return _mm512_mask_storeu_epi8(to, mask, __m512i(value));
  if constexpr (sizeof(V) == 32) return _mm256_mask_storeu_epi8(to, mask, __m256i(value));
  if constexpr (sizeof(V) == 16) return _mm_mask_storeu_epi8(to, mask, __m128i(value));
#endif
  copy_short(to, &value, bytes, sizeof(V));
}

// Bit i says whether byte i of the 64 at `flags` is non-zero.
MI_FUNC uint64_t nonzero_bits(const uint8_t* flags) {
#if defined(__AVX512F__)
  __m512i bytes = _mm512_loadu_si512(flags);
  return _mm512_test_epi8_mask(bytes, bytes);
#else
  uint64_t zeros = 0;
  for (int i = 0; i < 64; i += 16) {
#if defined(__x86_64__)
    __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(flags + i));
    uint64_t part = _mm_movemask_epi8(_mm_cmpeq_epi8(bytes, _mm_setzero_si128()));
#else
    uint8x16_t weights = vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201));
    uint8x16_t bits = vandq_u8(vceqzq_u8(vld1q_u8(flags + i)), weights);
    uint64_t part = vaddv_u8(vget_low_u8(bits)) | vaddv_u8(vget_high_u8(bits)) << 8;
#endif
    zeros |= part << i;
  }
  return ~zeros;
#endif
}

// Lane i of the result is lane sources[i] of `values`.
MI_FUNC Floats permute(Floats values, Ints sources) {
#if defined(__AVX512F__)
  return _mm512_permutexvar_ps(__m512i(sources), values);
#elif defined(__AVX2__)
  return _mm256_permutevar8x32_ps(values, __m256i(sources));
#elif defined(__x86_64__)
  return Floats{values[sources[0]], values[sources[1]], values[sources[2]], values[sources[3]]};
#else
  return Floats(vqtbl1q_u8(uint8x16_t(values), uint8x16_t(sources * 0x04040404 + 0x03020100)));
#endif
}

// Whether any lane of a comparison's result is true.
template <typename Mask>
MI_FUNC bool any(Mask mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(__m512i(mask)) != 0;
#elif defined(__AVX2__)
  return _mm256_movemask_epi8(__m256i(mask)) != 0;
#elif defined(__x86_64__)
  return _mm_movemask_epi8(__m128i(mask)) != 0;
#else
  return vmaxvq_u32(uint32x4_t(mask)) != 0;
#endif
}
MI_FUNC bool any(bool flag) { return flag; }

// Whether a number, or any lane of a vector, is infinite or NaN.
template <typename V>
MI_FUNC bool any_non_finite(V values) {
#if defined(__AVX512F__)
  constexpr int kNanOrInfinite = 0x99;
  if constexpr (std::is_same_v<V, Floats>) return _mm512_fpclass_ps_mask(values, kNanOrInfinite);
  if constexpr (std::is_same_v<V, Doubles>) return _mm512_fpclass_pd_mask(values, kNanOrInfinite);
#endif
  return any(values - values != V{});
}

// Lane i is from `x` if bit i is set, and otherwise from `y`. Lanes have 2 or 4 bytes.
template <typename V>
MI_FUNC V select_by_bits(uint32_t bits, V x, V y) {
  using Lane = std::conditional_t<sizeof(x[0]) == 2, int16_t, int32_t>;
#if defined(__AVX512F__)
  if constexpr (sizeof(Lane) == 2) return V(_mm512_mask_blend_epi16(bits, __m512i(y), __m512i(x)));
  return V(_mm512_mask_blend_epi32(__mmask16(bits), __m512i(y), __m512i(x)));
#else
  decltype(x == y) own;  // integer lanes of the same width
  for (size_t i = 0; i < sizeof(V) / sizeof(Lane); ++i) own[i] = Lane(1U << i);
  return (own & Lane(bits)) == own ? x : y;
#endif
}

// The larger in each lane, where neither is NaN.
MI_FUNC Floats larger_number(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#elif defined(__x86_64__)
  return _mm_max_ps(a, b);
#else
  return vmaxq_f32(a, b);
#endif
}

// For each byte value, the places of its set bits.
struct BitPlaces {
  int32_t of[256][8] = {};
  constexpr BitPlaces() {
    for (int byte = 0; byte < 256; ++byte) {
      for (int bit = 0, count = 0; bit < 8; ++bit) {
        if (byte >> bit & 1) of[byte][count++] = bit;
      }
    }
  }
};

// Appends first + i for each set bit i. Up to 16 entries after the last are overwritten too.
MI_FUNC int32_t* append_set_bits(int32_t* to, int32_t first, uint64_t bits) {
#if defined(__AVX512F__)
  Ints places = Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} + first;
  for (int i = 0; i < 4; ++i, bits >>= 16, places += 16) {
    _mm512_storeu_si512(to, _mm512_mask_compress_epi32(__m512i(places), bits, __m512i(places)));
    to += __builtin_popcount(uint16_t(bits));
  }
#else
  alignas(32) static constexpr BitPlaces kPlaces;
  for (int i = 0; i < 8; ++i, bits >>= 8, first += 8) {
    Pack<int32_t, 8> places;
    std::memcpy(&places, kPlaces.of[uint8_t(bits)], sizeof places);
    places += first;
    std::memcpy(to, &places, sizeof places);
    to += __builtin_popcount(uint8_t(bits));
  }
#endif
  return to;
}

#if !defined(__AVX512F__)
// For each set of lanes, as bits: those lanes, and then the others.
struct LanesInFront {
  int32_t of[1 << kFloatLanes][kFloatLanes] = {};
  constexpr LanesInFront() {
    for (int bits = 0; bits < 1 << kFloatLanes; ++bits) {
      for (int lane = 0, front = 0, back = kFloatLanes; lane < kFloatLanes; ++lane)
        of[bits][bits >> lane & 1 ? front++ : --back] = lane;
    }
  }
};
#endif

// The lanes whose bit is set, in order. Without AVX-512, the other lanes follow them.
MI_FUNC Words lanes_in_front(Words words, unsigned bits) {
#if defined(__AVX512F__)
  return Words(_mm512_mask_compress_epi32(__m512i(words), __mmask16(bits), __m512i(words)));
#else
  alignas(kVectorBytes) static constexpr LanesInFront kOrders;
  Ints order;
  std::memcpy(&order, kOrders.of[bits], sizeof order);
  return Words(permute(Floats(words), order));
#endif
}

// Reorders the lanes so that those below `pivot` come first, and returns how many they are.
MI_FUNC int move_below_to_front(Words& words, Words pivot) {
#if defined(__AVX512F__)
  __m512i all = __m512i(words);
  __mmask16 below = _mm512_cmplt_epu32_mask(all, __m512i(pivot));
  __m512i backwards = __m512i(Ints{15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0});
  __m512i others = _mm512_mask_compress_epi32(all, _knot_mask16(below), all);
  words =
      Words(_mm512_mask_compress_epi32(_mm512_permutexvar_epi32(backwards, others), below, all));
#else
#if defined(__AVX2__)
  unsigned below = _mm256_movemask_ps(__m256(words < pivot));
#elif defined(__x86_64__)
  unsigned below = _mm_movemask_ps(__m128(words < pivot));
#else
  unsigned below = vaddvq_u32(uint32x4_t(words < pivot) & uint32x4_t{1, 2, 4, 8});
#endif
  words = lanes_in_front(words, below);
#endif
  return __builtin_popcount(below);
}

MI_FUNC Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__x86_64__)
  return a * b + c;
#else
  return vfmaq_f32(c, a, b);
#endif
}

MI_FUNC Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return a * b + c; }

MI_FUNC Floats clamp_keeping_nan(Floats x, Floats low, Floats high) {
#if defined(__AVX512F__)
  return _mm512_min_ps(high, _mm512_max_ps(low, x));
#elif defined(__AVX2__)
  return _mm256_min_ps(high, _mm256_max_ps(low, x));
#elif defined(__x86_64__)
  return _mm_min_ps(high, _mm_max_ps(low, x));
#else
  return vminq_f32(high, vmaxq_f32(low, x));
#endif
}

#if defined(__x86_64__)
// Max::combine or Min::combine. In a fold `a` is the running value, and here only one instruction
// depends on it, against three in the portable form.
template <bool kIsMax>
MI_FUNC Floats max_or_min(Floats a, Floats b) {
#if defined(__AVX512F__)
  __mmask16 is_number = _mm512_cmp_ps_mask(b, b, _CMP_ORD_Q);
  return kIsMax ? _mm512_mask_max_ps(b, is_number, b, a) : _mm512_mask_min_ps(b, is_number, b, a);
#elif defined(__AVX2__)
  return b != b ? b : Floats(kIsMax ? _mm256_max_ps(b, a) : _mm256_min_ps(b, a));
#else
  return b != b ? b : Floats(kIsMax ? _mm_max_ps(b, a) : _mm_min_ps(b, a));
#endif
}
#endif

// GCC would compile these two conversions as half a vector at a time.
MI_FUNC Words widen_shorts(Shorts shorts) {
#if defined(__AVX512F__)
  return Words(_mm512_cvtepu16_epi32(__m256i(shorts)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(shorts)));
#else
  return __builtin_convertvector(shorts, Words);
#endif
}

MI_FUNC Doubles widen_floats(Pack<float, kFloatLanes / 2> floats) {
#if defined(__AVX512F__)
  return _mm512_cvtps_pd(floats);
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(floats);
#else
  return __builtin_convertvector(floats, Doubles);
#endif
}

// Zero-extends as many of the leading `bytes` as fill a vector of Bits.
template <typename Bits, typename Bytes, typename V = Pack<Bits, kVectorBytes / sizeof(Bits)>>
MI_FUNC V widen_bytes(Bytes bytes) {
#if defined(__AVX512F__)
  if constexpr (sizeof(Bits) == 2) return V(_mm512_cvtepu8_epi16(__m256i(bytes)));
  if constexpr (sizeof(Bits) == 4) return V(_mm512_cvtepu8_epi32(__m128i(bytes)));
  if constexpr (sizeof(Bits) == 8) return V(_mm512_cvtepu8_epi64(__m128i(bytes)));
#elif defined(__AVX2__)
  if constexpr (sizeof(Bits) == 2) return V(_mm256_cvtepu8_epi16(__m128i(bytes)));
  if constexpr (sizeof(Bits) == 4) return V(_mm256_cvtepu8_epi32(__m128i(bytes)));
  if constexpr (sizeof(Bits) == 8) return V(_mm256_cvtepu8_epi64(__m128i(bytes)));
#endif
  Pack<uint8_t, kVectorBytes / sizeof(Bits)> first;
  std::memcpy(&first, &bytes, sizeof first);
  return __builtin_convertvector(first, V);
}

MI_FUNC Floats floats_from_halves(Shorts halves) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(__m256i(halves));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(halves));
#elif defined(__x86_64__)
  Words bits = widen_shorts(halves);
  Words magnitude = (bits & 0x7fff) << 13;
  // The factor makes up the difference between the two formats' exponent biases, 127 - 15.
  Words finite = Words(Floats(magnitude) * 0x1p112f);
  constexpr int32_t kShiftedHalfInfinity = 0x7c00 << 13;
  Words absolute = Ints(magnitude) >= kShiftedHalfInfinity ? magnitude | 0x7f800000 : finite;
  return Floats(absolute | (bits & 0x8000) << 16);
#else
  return vcvt_f32_f16(float16x4_t(halves));
#endif
}

MI_FUNC Shorts halves_from_floats(Floats floats) {
#if defined(__AVX512F__)
  return Shorts(_mm512_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return Shorts(_mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__x86_64__)
  Ints magnitude = Ints(floats) & 0x7fffffff;
  // Adding 0.5 rounds a tiny value to a multiple of 2^-24, the spacing of subnormal halves.
  Ints subnormal = Ints(Floats(magnitude) + 0.5f) - 0x3f000000;
  // This moves the exponent to the half's bias, and rounds to nearest with ties to even.
  Ints normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  Ints bits = magnitude < 0x38800000 ? subnormal : normal;  // below 2^-14
  bits = magnitude >= 0x47800000 ? Ints{} + 0x7c00 : bits;  // from 2^16, infinity
  bits = magnitude > 0x7f800000 ? Ints{} + 0x7e00 : bits;   // NaN
  return __builtin_convertvector(bits | (Ints(floats) >> 16 & 0x8000), Shorts);
#else
  return Shorts(vcvt_f16_f32(floats));
#endif
}

}  // namespace mi::cpu::MI_LEVEL
