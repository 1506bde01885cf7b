// A two-pass sum and a histogram, in which every barrier and bounds check is needed.
#include <metal_stdlib>

using namespace metal;

using T = VARIANT;

constant constexpr uint kThreads = 256;

inline T group_sum(T value, threadgroup T* partial, uint lane, uint simdgroup) {
  value = simd_sum(value);
  if (lane == 0) partial[simdgroup] = value;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  value = simd_sum(lane < kThreads / 32 ? partial[lane] : T(0));
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return value;
}

// Each threadgroup sums two tiles.
kernel void sum(const device T* in [[buffer(0)]], device T* out [[buffer(1)]],
                constant uint& size [[buffer(2)]], uint2 group [[threadgroup_position_in_grid]],
                uint tid [[thread_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]],
                uint simdgroup [[simdgroup_index_in_threadgroup]]) {
  threadgroup T partial[kThreads / 32];
  T total = 0;
  for (uint tile = 2 * group.x; tile < 2 * group.x + 2; ++tile) {
    uint i = tile * kThreads + tid;
    total += group_sum(i < size ? in[i] : T(0), partial, lane, simdgroup);
  }
  if (tid == 0) out[group.x] = total;
}

kernel void histogram(const device T* in [[buffer(0)]], device atomic_uint* out [[buffer(1)]],
                      constant uint& size [[buffer(2)]],
                      uint2 group [[threadgroup_position_in_grid]],
                      uint tid [[thread_index_in_threadgroup]]) {
  threadgroup atomic_uint bins[kThreads];
  atomic_store_explicit(&bins[tid], 0, memory_order_relaxed);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  uint i = group.x * kThreads + tid;
  if (i < size) atomic_fetch_add_explicit(&bins[uint(in[i])], 1, memory_order_relaxed);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  uint count = atomic_load_explicit(&bins[tid], memory_order_relaxed);
  atomic_fetch_add_explicit(&out[tid], count, memory_order_relaxed);
}
