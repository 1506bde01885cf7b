// Counts the true entries of each span, then lets every span write from the sum of those before it.
#include "elements.h"
#include "group.h"

using namespace mi;

enum Operand { kOut, kMask, kValues, kSource };
enum Output { kCount, kCoordinates, kSelected, kExpanded };

inline Quad load_entries(const device char* data, constant CompactArgs& args, int operand,
                         long batch, long first, int count) {
  constant Strand& strand = operand == kMask ? args.mask : args.values;
  if (args.entries.rank == 1) return load_quad(data, strand, batch + first * strand.step, count);
  Quad quad = {};
  for (int j = 0; j < kQuad; ++j) {
    if (j < count && strand.present != 0) {
      Offsets<3> at = locate<3>(args.entries, first + j);
      quad.bits[j] = load_bits(data + batch + (operand == kMask ? at.of[kMask] : at.of[kValues]),
                               width_of(strand.type));
    }
  }
  return quad;
}

inline int entries_from(long first, long end) {
  return int(clamp(end - first, long(0), long(kQuad)));
}

// Bit j says whether entry first + j is true.
inline uint true_entries(const device char* mask, constant CompactArgs& args, long batch,
                         long first, long end) {
  Quad flags = load_entries(mask, args, kMask, batch, first, entries_from(first, end));
  uint bits = 0;
  for (int j = 0; j < kQuad; ++j) bits |= uint(is_true(flags.bits[j], args.mask.type)) << j;
  return bits;
}

kernel void count_spans(device ulong* counts [[buffer(0)]], const device char* mask [[buffer(1)]],
                        constant CompactArgs& args [[buffer(2)]],
                        uint2 group [[threadgroup_position_in_grid]],
                        uint tid [[thread_index_in_threadgroup]]) {
  threadgroup uint totals[kSimdgroups];
  long batch = locate<2>(args.batches, group.y).of[kMask];
  long end = min((group.x + 1) * args.span, args.length);
  uint count = 0;
  for (long first = group.x * args.span + tid * kQuad; first < end; first += kThreads * kQuad) {
    count += popcount(true_entries(mask, args, batch, first, end));
  }
  count = group_sum(count, totals, tid).total;
  if (tid == 0) counts[group.y * args.spans + group.x] = count;
}

inline void store_entry(device char* out, constant CompactArgs& args, long rank, long entry,
                        ulong value) {
  if (args.output == kSelected) {
    store_bits(out + rank * args.width, args.width, value);
    return;
  }
  // A negative entry is padding.
  for (int d = args.rank - 1; d >= 0; --d) {
    Split parts = d == 0 || entry < 0 ? Split{entry, entry} : split(entry, args.shape[d]);
    store_as(out + (d * args.capacity + rank) * args.width,
             entry < 0 ? int(value) : int(parts.remainder));
    entry = parts.quotient;
  }
}

kernel void write_spans(device char* out [[buffer(0)]], const device char* mask [[buffer(1)]],
                        constant CompactArgs& args [[buffer(2)]],
                        const device ulong* counts [[buffer(3)]],
                        const device char* values [[buffer(4)]],
                        const device char* source [[buffer(5)]],
                        device atomic_uint* flag [[buffer(6)]],
                        uint2 group [[threadgroup_position_in_grid]],
                        uint tid [[thread_index_in_threadgroup]]) {
  threadgroup ulong sums[kSimdgroups];
  threadgroup uint totals[kSimdgroups];
  Offsets<4> at = locate<4>(args.batches, group.y);
  out += at.of[kOut];
  counts += group.y * args.spans;
  long total = long(sum_of(counts, args.spans, sums, tid));
  if (args.output == kCount) {
    store_bits(out, args.width, ulong(total));
    return;
  }
  if (args.checked != 0 && total > args.capacity) raise_flag(flag);

  long before = long(sum_of(counts, group.x, sums, tid));
  long end = min((group.x + 1) * args.span, args.length);
  for (long tile = group.x * args.span; tile < end; tile += kThreads * kQuad) {
    long first = tile + tid * kQuad;
    uint flags = true_entries(mask, args, at.of[kMask], first, end);
    Quad quad =
        load_entries(values, args, kValues, at.of[kValues], first, entries_from(first, end));
    Prefix<uint> prefix = group_sum(popcount(flags), totals, tid);
    long rank = before + prefix.before;
    for (int j = 0; j < kQuad; ++j) {
      bool moves = (flags >> j & 1) != 0 && rank < args.capacity;
      if (args.output == kExpanded) {
        if (moves)
          quad.bits[j] = load_bits(source + at.of[kSource] + rank * args.source_step, args.width);
        if (first + j < end) store_bits(out + (first + j) * args.width, args.width, quad.bits[j]);
      } else if (moves) {
        store_entry(out, args, rank, first + j, quad.bits[j]);
      }
      rank += flags >> j & 1;
    }
    before += prefix.total;
  }
  if (args.output == kExpanded) return;
  for (long rank = total + group.x * kThreads + tid; rank < args.capacity;
       rank += args.spans * kThreads) {
    store_entry(out, args, rank, -1, args.fill);
  }
}
