// Uses each part of the language and library that the emulator and the CUDA prelude offer.
#include <metal_stdlib>

using namespace metal;

namespace sample {

constant constexpr uint kThreads = 256;
constant constexpr float kWeights[2] = {0.5, 2.0};

struct Padded {
  uchar tag;
  long value;

  inline long get() const thread { return value; }
};

struct Args {
  long strides[2];
  uint size;
};

template <typename T>
struct View {
  const device char* bases[2];
  long stride;
  int loads;

  static constexpr constant int kWidth = sizeof(T);

  static inline void count(thread int& calls) { ++calls; }

  inline T at(long i) thread {
    count(loads);
    return *reinterpret_cast<const device T*>(bases[0] + i * stride * kWidth);
  }
};

template <typename T>
inline void exchange(thread T& a, thread T& b) {
  static_assert(is_same_v<T, conditional_t<true, long, int>>, "T holds no address space");
  T old = a;
  a = b;
  b = old;
}

inline long sum_of(Padded a, Padded b) { return a.value + b.value; }

inline Padded doubled(Padded p) { return {p.tag, sum_of(p, p)}; }

}  // namespace sample

using namespace sample;

kernel void copy_wide(const device uint4* in [[buffer(0)]], device uint4* out [[buffer(1)]],
                      uint2 group [[threadgroup_position_in_grid]],
                      uint2 groups [[threadgroups_per_grid]],
                      uint tid [[thread_index_in_threadgroup]]) {
  uint i = (group.y * groups.x + group.x) * kThreads + tid;
  out[i] = in[i];
}

kernel void structs(const device char* in [[buffer(0)]], device long* out [[buffer(1)]],
                    constant Args& args [[buffer(2)]], uint tid [[thread_index_in_threadgroup]]) {
  threadgroup Padded items[kThreads];
  View<long> view = {{in, in}, args.strides[1], 0};
  long local = 0, value = view.at(tid);
  exchange(local, value);
  items[tid].tag = 1;
  items[tid].value = local;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  Padded other = {0, 0};
  if (tid < args.size) other = items[kThreads - 1 - tid];
  threadgroup_barrier(mem_flags::mem_threadgroup);
  items[tid] = doubled(other);
  Padded loads = {0, view.loads};
  out[tid] = sum_of(items[tid], Padded{0, 0}) + loads.get();
}

kernel void simd(const device uint* in [[buffer(0)]], device uint* out [[buffer(1)]],
                 uint tid [[thread_index_in_threadgroup]],
                 uint lane [[thread_index_in_simdgroup]]) {
  uint x = in[tid];
  uint2 pair = simd_shuffle_xor(uint2(x, lane), 5);
  uint results[] = {simd_shuffle(x, 31 - lane),
                    simd_shuffle_up(x, 3),
                    simd_shuffle_down(x, 3),
                    pair.x + pair[1],
                    simd_broadcast(x, 7),
                    simd_sum(x),
                    uint(simd_min(float(x))),
                    uint(simd_max(ushort(x))),
                    simd_or(x),
                    simd_any(x < 20),
                    simd_all(x > 20),
                    simd_prefix_inclusive_sum(x),
                    simd_prefix_exclusive_sum(x),
                    uint(static_cast<simd_vote::vote_t>(simd_ballot(x % 2 == 1))),
                    popcount(x),
                    clz(x),
                    ctz(x),
                    uint(clamp(abs(int(x) - 500), 10, 400))};
  for (uint i = 0; i < 18; ++i) out[i * kThreads + tid] = results[i];
}

kernel void math(const device float* in [[buffer(0)]], device float* out [[buffer(1)]],
                 uint tid [[thread_index_in_threadgroup]]) {
  float x = in[tid];
  int exponent;
  float fraction = frexp(x, exponent);
  float4 parts = float4(uint4(1, 2, 3, tid)) * float4(x);
  float results[] = {precise::exp(x),
                     precise::log(x),
                     precise::sin(x),
                     precise::cos(x),
                     precise::atan2(x, 2.0),
                     precise::sqrt(x),
                     floor(x),
                     ldexp(fraction, exponent + 1),
                     fma(x, x, kWeights[tid % 2]),
                     min(x, numeric_limits<float>::infinity()) + max(x, 1.0f),
                     float(isnan(x) + isinf(x / 0.0f) + isfinite(x)),
                     parts.w};
  for (uint i = 0; i < 12; ++i) out[i * kThreads + tid] = results[i];
}

kernel void narrow(const device float* in [[buffer(0)]], device half* halves [[buffer(1)]],
                   device ushort* brains [[buffer(2)]], uint tid [[thread_index_in_threadgroup]]) {
  halves[tid] = half(in[tid]);
  brains[tid] = as_type<ushort>(bfloat(in[tid]));
}

kernel void choose(const device bfloat* in [[buffer(0)]], device bfloat* out [[buffer(1)]],
                   uint2 i [[thread_position_in_grid]]) {
  bfloat a = in[i.x], b = in[i.x ^ 1];
  out[i.x] = i.x % 2 ? a : b;
}
