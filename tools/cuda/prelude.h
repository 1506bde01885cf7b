// Metal's types and library in CUDA. Each Metal library is compiled inside namespace metal, where
// these names hide CUDA's own. Nothing here polices the language: the emulator does that.
#pragma once

#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdint.h>

#include <limits>
#include <type_traits>

#define __METAL_VERSION__ 310
#define MSL_FUNC __device__ __forceinline__
#define M_LN2_F float(M_LN2)
#define M_LOG2E_F float(M_LOG2E)
#define M_PI_F float(M_PI)

// CUDA allows only 65,535 rows of blocks, so a taller grid is launched in slabs.
struct MslSlab {
  uint32_t first_row, total_rows;
};
#define MSL_AXIS(axis, x, y, z) ((axis) == 0 ? (x) : (axis) == 1 ? (y) : (z))
#define msl_threadgroup_position_in_grid(a) MSL_AXIS(a, blockIdx.x, slab_.first_row + blockIdx.y, 0)
#define msl_threadgroups_per_grid(a) MSL_AXIS(a, gridDim.x, slab_.total_rows, 1)
#define msl_threads_per_threadgroup(a) MSL_AXIS(a, blockDim.x, 1, 1)
#define msl_thread_position_in_threadgroup(a) MSL_AXIS(a, threadIdx.x, 0, 0)
#define msl_thread_position_in_grid(a)                                    \
  (msl_threadgroup_position_in_grid(a) * msl_threads_per_threadgroup(a) + \
   msl_thread_position_in_threadgroup(a))
#define msl_thread_index_in_threadgroup(a) threadIdx.x
#define msl_thread_index_in_simdgroup(a) (threadIdx.x % 32)
#define msl_simdgroup_index_in_threadgroup(a) (threadIdx.x / 32)

namespace metal {

using std::conditional_t, std::enable_if_t, std::is_integral_v, std::is_same_v, std::is_signed_v,
    std::is_unsigned_v;
using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned int;
using ulong = unsigned long;

template <typename To, typename From>
MSL_FUNC To as_type(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

// half and bfloat only store: arithmetic on them is done in float.
template <bool kBrain>
struct Float16 {
  ushort bits;
  Float16() = default;
  MSL_FUNC Float16(float value) {
    if constexpr (kBrain) {
      asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    } else {
      asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    }
  }
  MSL_FUNC operator float() const {
    float value = __uint_as_float(uint(bits) << 16);
    if constexpr (!kBrain) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};
using half = Float16<false>;
using bfloat = Float16<true>;

template <typename T>
constexpr bool is_floating_point_v =
    is_same_v<T, float> || is_same_v<T, half> || is_same_v<T, bfloat>;

template <typename T>
struct numeric_limits : std::numeric_limits<T> {};
template <bool kBrain>
struct numeric_limits<Float16<kBrain>> {
  static MSL_FUNC Float16<kBrain> max() { return kBrain ? 0x1.fep127f : 65504.0f; }
  static MSL_FUNC Float16<kBrain> lowest() { return -max(); }
  static MSL_FUNC Float16<kBrain> infinity() { return INFINITY; }
  static MSL_FUNC Float16<kBrain> quiet_NaN() { return NAN; }
};

template <typename T, int N>
struct Components;
template <typename T>
struct Components<T, 2> {
  T x, y;
};
template <typename T>
struct Components<T, 3> {
  T x, y, z;
};
template <typename T>
struct Components<T, 4> {
  T x, y, z, w;
};

// The alignment is what makes a copy one wide load or store.
template <typename T, int N>
struct alignas(sizeof(T) * (N == 2 ? 2 : 4)) Vector : Components<T, N> {
  Vector() = default;
  template <typename... Parts, typename = enable_if_t<sizeof...(Parts) == N>>
  MSL_FUNC constexpr Vector(Parts... parts) : Components<T, N>{T(parts)...} {}
  MSL_FUNC Vector(T value) {
    for (int i = 0; i < N; ++i) (*this)[i] = value;
  }
  template <typename U>
  MSL_FUNC explicit Vector(Vector<U, N> other) {
    for (int i = 0; i < N; ++i) (*this)[i] = T(other[i]);
  }
  MSL_FUNC T& operator[](int i) { return reinterpret_cast<T*>(this)[i]; }
  MSL_FUNC T operator[](int i) const { return reinterpret_cast<const T*>(this)[i]; }

#define MSL_OPERATOR(op)                                   \
  friend MSL_FUNC Vector operator op(Vector a, Vector b) { \
    for (int i = 0; i < N; ++i) a[i] = a[i] op b[i];       \
    return a;                                              \
  }                                                        \
  MSL_FUNC Vector& operator op## = (Vector b) { return *this = *this op b; }
  // clang-format off
  MSL_OPERATOR(+) MSL_OPERATOR(-) MSL_OPERATOR(*) MSL_OPERATOR(/) MSL_OPERATOR(&) MSL_OPERATOR(|)
  MSL_OPERATOR(^) MSL_OPERATOR(<<) MSL_OPERATOR(>>)
};

#define MSL_VECTORS(T) \
  using T##2 = Vector<T, 2>; using T##3 = Vector<T, 3>; using T##4 = Vector<T, 4>;
MSL_VECTORS(char) MSL_VECTORS(uchar) MSL_VECTORS(short) MSL_VECTORS(ushort) MSL_VECTORS(int)
MSL_VECTORS(uint) MSL_VECTORS(long) MSL_VECTORS(ulong) MSL_VECTORS(half) MSL_VECTORS(float)

#define MSL_UNARY(name) MSL_FUNC float name(float x) { return ::name##f(x); }
#define MSL_BINARY(name) MSL_FUNC float name(float a, float b) { return ::name##f(a, b); }
inline namespace precise {
MSL_UNARY(ceil) MSL_UNARY(cos) MSL_UNARY(exp) MSL_UNARY(exp2) MSL_UNARY(fabs) MSL_UNARY(floor)
MSL_UNARY(log) MSL_UNARY(log2) MSL_UNARY(rint) MSL_UNARY(sin) MSL_UNARY(sqrt) MSL_UNARY(trunc)
MSL_BINARY(atan2) MSL_BINARY(copysign) MSL_BINARY(fmax) MSL_BINARY(fmin)
MSL_FUNC float fma(float a, float b, float c) { return ::fmaf(a, b, c); }
MSL_FUNC float frexp(float x, int& exponent) { return ::frexpf(x, &exponent); }
MSL_FUNC float ldexp(float x, int exponent) { return ::ldexpf(x, exponent); }
MSL_FUNC float abs(float x) { return fabs(x); }
MSL_FUNC float min(float a, float b) { return fmin(a, b); }
MSL_FUNC float max(float a, float b) { return fmax(a, b); }
}  // namespace precise

MSL_FUNC bool isnan(float x) { return x != x; }
MSL_FUNC bool isinf(float x) { return fabs(x) == INFINITY; }
MSL_FUNC bool isfinite(float x) { return fabs(x) < INFINITY; }
MSL_FUNC bool signbit(float x) { return __float_as_int(x) < 0; }
MSL_FUNC uint mulhi(uint a, uint b) { return __umulhi(a, b); }

#define MSL_GENERIC template <typename T> MSL_FUNC T
MSL_GENERIC min(T a, T b) { return b < a ? b : a; }
MSL_GENERIC max(T a, T b) { return a < b ? b : a; }
MSL_GENERIC clamp(T x, T low, T high) { return min(max(x, low), high); }
MSL_GENERIC abs(T x) { return x > 0 ? x : T(-x); }
MSL_GENERIC popcount(T x) {
  return sizeof x == 8 ? __popcll(x) : __popc(std::make_unsigned_t<T>(x));
}
MSL_GENERIC clz(T x) {
  return sizeof x == 8 ? __clzll(x) : __clz(std::make_unsigned_t<T>(x)) + 8 * sizeof x - 32;
}
MSL_GENERIC ctz(T x) { return x == 0 ? 8 * sizeof x : (sizeof x == 8 ? __ffsll(x) : __ffs(x)) - 1; }

enum class mem_flags { mem_none, mem_device, mem_threadgroup };
MSL_FUNC mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }
MSL_FUNC void threadgroup_barrier(mem_flags) { __syncthreads(); }
MSL_FUNC void simdgroup_barrier(mem_flags) { __syncwarp(); }

#define MSL_SHUFFLE(name, intrinsic)                                    \
  MSL_GENERIC name(T value, ushort n) {                                 \
    uint words[(sizeof value + 3) / 4] = {};                            \
    memcpy(words, &value, sizeof value);                                \
    for (uint& word : words) word = intrinsic(~0u, word, n);            \
    memcpy(&value, words, sizeof value);                                \
    return value;                                                       \
  }
MSL_SHUFFLE(simd_shuffle, __shfl_sync) MSL_SHUFFLE(simd_broadcast, __shfl_sync)
MSL_SHUFFLE(simd_shuffle_up, __shfl_up_sync) MSL_SHUFFLE(simd_shuffle_down, __shfl_down_sync)
MSL_SHUFFLE(simd_shuffle_xor, __shfl_xor_sync)

#define MSL_REDUCE(name, combined)                                      \
  MSL_GENERIC name(T a) {                                               \
    for (int n = 16; n > 0; n /= 2) {                                   \
      T b = simd_shuffle_xor(a, n);                                     \
      a = combined;                                                     \
    }                                                                   \
    return a;                                                           \
  }
MSL_REDUCE(simd_sum, a + b) MSL_REDUCE(simd_min, min(a, b)) MSL_REDUCE(simd_max, max(a, b))
MSL_REDUCE(simd_or, a | b) MSL_REDUCE(simd_and, a & b)
MSL_FUNC uint simd_sum(uint a) { return __reduce_add_sync(~0u, a); }
MSL_FUNC uint simd_min(uint a) { return __reduce_min_sync(~0u, a); }
MSL_FUNC uint simd_max(uint a) { return __reduce_max_sync(~0u, a); }

MSL_GENERIC simd_prefix_inclusive_sum(T value) {
  for (uint n = 1; n < 32; n *= 2) {
    T before = simd_shuffle_up(value, n);
    if (threadIdx.x % 32 >= n) value = before + value;
  }
  return value;
}
MSL_GENERIC simd_prefix_exclusive_sum(T value) {
  T before = simd_shuffle_up(simd_prefix_inclusive_sum(value), 1);
  return threadIdx.x % 32 ? before : T(0);
}

struct simd_vote {
  using vote_t = ulong;
  vote_t votes;
  MSL_FUNC explicit operator vote_t() const { return votes; }
};
MSL_FUNC simd_vote simd_ballot(bool vote) { return {__ballot_sync(~0u, vote)}; }
MSL_FUNC bool simd_any(bool vote) { return __any_sync(~0u, vote); }
MSL_FUNC bool simd_all(bool vote) { return __all_sync(~0u, vote); }

enum memory_order { memory_order_relaxed };
template <typename T> struct atomic { using Word = T; T word; };
using atomic_int = atomic<int>;
using atomic_uint = atomic<uint>;

MSL_GENERIC atomic_load_explicit(const atomic<T>* object, memory_order) {
  return static_cast<const volatile T&>(object->word);
}
template <typename T>
MSL_FUNC void atomic_store_explicit(atomic<T>* object, typename atomic<T>::Word value,
                                    memory_order) {
  static_cast<volatile T&>(object->word) = value;
}
#define MSL_FETCH(name, intrinsic)                                                          \
  MSL_GENERIC atomic_fetch_##name##_explicit(atomic<T>* object,                             \
                                             typename atomic<T>::Word value, memory_order) { \
    return intrinsic(&object->word, value);                                                 \
  }
MSL_FETCH(add, atomicAdd) MSL_FETCH(sub, atomicSub) MSL_FETCH(max, atomicMax)
MSL_FETCH(min, atomicMin) MSL_FETCH(or, atomicOr) MSL_FETCH(and, atomicAnd)
template <typename T>
MSL_FUNC bool atomic_compare_exchange_weak_explicit(atomic<T>* object, T* expected,
                                                    typename atomic<T>::Word value, memory_order,
                                                    memory_order) {
  T wanted = *expected;
  *expected = atomicCAS(&object->word, wanted, value);
  return *expected == wanted;
}
// clang-format on

}  // namespace metal
