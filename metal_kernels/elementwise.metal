// Kernels that are too small for a library of their own. Each is a whole op.
//
//   count_up       Arange
//   suspect_fault  has the CPU check the indices of a job that gives the GPU no work
#include "runs.h"

using namespace mi;

kernel void count_up(device char* out [[buffer(0)]], constant ArangeArgs& args [[buffer(1)]],
                     uint2 group [[threadgroup_position_in_grid]],
                     uint tid [[thread_index_in_threadgroup]]) {
  int width = width_of(args.type);
  long i = first_item(group, tid);
  ulong bits = args.start + ulong(i) * args.step;
  out += i * width;
  for (int j = 0; j < kQuad; ++j, i += kThreads, bits += args.step * kThreads) {
    if (i >= args.size) return;
    if (is_inexact(args.type)) {
      // A complex number's real part is its low half.
      float value =
          as_type<float>(uint(args.start)) + float(int(i)) * as_type<float>(uint(args.step));
      bits = Codec<float>::encode(value, width == 2 ? args.type : Type::f32);
    }
    store_bits(out + j * kThreads * width, width, bits);
  }
}

kernel void suspect_fault(device atomic_uint* flag [[buffer(0)]]) { raise_flag(flag); }
