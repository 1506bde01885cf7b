// Peak. MI_VARIANT is the key type. Entries stay in their own order, and meet in scratch with a
// cell for each group of each line. They meet only through integer atomics, whose order does not
// matter, so every run gives the same bits.
//
// A minimum or maximum, and its position:
//   clear_cells      also checks the offsets
//   raise_peaks      once for each 32-bit word of the key, and once for the rank of its ties
//   write_winners
//
// A log-sum-exp or a softmax:
//   clear_cells
//   raise_peaks      each group's maximum
//   add_weights      the sums of exp(entry - maximum), in 64-bit fixed point
//   write_logsumexp, or merge_sums and write_softmax
//
// A softmax's derivative goes as a softmax does, but sums the products of shares and tangents.
// raise_magnitudes takes the place of raise_peaks, and finds the scale of their fixed point.
#include "offsets.h"
#include "rows.h"
#include "shared/operators.h"

using namespace mi;
using namespace operand::peak;

using Key = MI_VARIANT;

// A thread's run of entries. Those with a bit in `members` take part, each in one of `cells`.
struct Entries {
  long line;
  long first;
  uint wanted;
  uint members;
  Run<long, kRun> cells;
};

inline long location_of(constant PeakArgs& args, int operand, long line, long index) {
  return location_of(args.lines.walk, operand, line) + index * args.lines.strand[operand].step;
}

// The group of each entry, which is out of bounds where it has none.
inline Run<long, kRun> groups_of(const device char* grouping, constant PeakArgs& args, long line,
                                 long first, uint wanted) {
  constant Strand& ids = args.lines.strand[kIds];
  Run<long, kRun> groups;
  if (is_present(ids)) {
    groups = load_values<long>(grouping, ids, location_of(args, kIds, line, first), wanted);
    MI_UNROLL for (int j = 0; j < kRun; ++j) groups.of[j] =
        resolve(groups.of[j], ids.type, args.groups, bounds_of(args.bounds));
    return groups;
  }
  Run<int, kRun> segments =
      segments_of(grouping, args.lines.strand[kOffsets], location_of(args, kOffsets, line, 0),
                  args.groups + 1, first);
  MI_UNROLL for (int j = 0; j < kRun; ++j) groups.of[j] = segments.of[j];
  return groups;
}

inline Entries entries_of(const device char* grouping, const device char* mask,
                          constant PeakArgs& args, long number) {
  LinePosition mine = in_memory_order(number, args.lines.pieces, args.side_by_side);
  Entries entries = {};
  if (mine.line >= args.lines.count) return entries;
  entries.line = mine.line;
  entries.first = mine.index * kRun;
  entries.wanted = within<kRun>(args.lines.length - entries.first);
  Run<long, kRun> groups = groups_of(grouping, args, mine.line, entries.first, entries.wanted);
  MI_UNROLL for (int j = 0; j < kRun; ++j) {
    entries.members |= uint(is_inside(groups.of[j], args.groups)) << j;
    entries.cells.of[j] = groups.of[j] * args.lines.count + mine.line;
  }
  entries.members &= entries.wanted;
  if (is_present(args.lines.strand[kMask])) {
    entries.members &=
        load_flags<kRun>(mask, args.lines.strand[kMask],
                         location_of(args, kMask, mine.line, entries.first), entries.wanted);
  }
  return entries;
}

// The members that the next entry does not follow into the same cell. Neighbours that share one are
// combined in registers, and only the last of them goes to memory.
inline uint last_in_cell(Entries entries) {
  uint continued = 0;
  MI_UNROLL for (int j = 0; j + 1 < kRun; ++j) continued |=
      uint(entries.cells.of[j] == entries.cells.of[j + 1]) << j;
  return entries.members & ~(continued & entries.members >> 1);
}

inline long cell_count(constant PeakArgs& args) { return args.groups * args.lines.count; }

// The winner has the largest of these keys. NaN wins a minimum too: its flipped key is 0, which
// wraps around.
inline Key winning_key(ulong bits, Type type, PeakOutput output) {
  Key key = Keys<Key>::of(bits, type);
  return output == PeakOutput::min ? ~key - Key(is_inexact(type)) : key;
}

kernel void clear_cells(device uint* peaks [[buffer(0)]], device uint* second [[buffer(1)]],
                        constant PeakArgs& args [[buffer(2)]],
                        device atomic_uint* flag [[buffer(3)]], device uint* third [[buffer(4)]],
                        const device char* offsets [[buffer(5)]],
                        uint2 group [[threadgroup_position_in_grid]],
                        uint tid [[thread_index_in_threadgroup]]) {
  long cell = thread_number(group, tid);
  if (cell >= cell_count(args) * args.copies) return;
  second[cell] = 0;
  third[cell] = 0;
  if (cell >= cell_count(args)) return;
  peaks[cell] = 0;

  constant Strand& strand = args.lines.strand[kOffsets];
  if (!is_present(strand)) return;
  Split place = split(cell, args.lines.count);
  offsets += location_of(args, kOffsets, place.remainder, place.quotient);
  long begin = load<long>(offsets, strand, 0);
  if (begin < 0 || !is_valid_offset(begin, load<long>(offsets, strand, 1), args.lines.length))
    raise_flag(flag);
}

// An entry bids one word: of its key, or after those its rank, which is its position with the bits
// inverted. Only entries that equal their cell in all earlier words bid.
kernel void raise_peaks(
    device atomic_uint* raised [[buffer(0)]], const device uint* first_words [[buffer(1)]],
    constant PeakArgs& args [[buffer(2)]], device atomic_uint* flag [[buffer(3)]],
    const device char* data [[buffer(4)]], const device char* grouping [[buffer(5)]],
    const device char* mask [[buffer(6)]], const device uint* second_words [[buffer(7)]],
    uint2 group [[threadgroup_position_in_grid]], uint tid [[thread_index_in_threadgroup]]) {
  Entries entries = entries_of(grouping, mask, args, thread_number(group, tid));
  if (entries.members != entries.wanted && raises(args.bounds.mode)) raise_flag(flag);
  constant Strand& strand = args.lines.strand[kData];
  Run<Key, kRun> run = load_run<Key, kRun>(
      data, strand, location_of(args, kData, entries.line, entries.first), entries.wanted);
  uint lasts = last_in_cell(entries);
  uint best = 0;
  MI_UNROLL for (int j = 0; j < kRun; ++j) {
    if (!has_bit(entries.members, j)) continue;
    long cell = entries.cells.of[j];
    Key key = winning_key(run.of[j], strand.type, args.output);
    uint leading = uint(key >> (8 * sizeof(Key) - 32));
    uint bid = args.word == 0 ? leading : uint(key);
    if (args.word == sizeof(Key) / 4) bid = ~uint(entries.first + j);
    if (args.word > 0 && leading != first_words[cell]) bid = 0;
    if (args.word > 1 && uint(key) != second_words[cell]) bid = 0;
    best = max(best, bid);
    if (!has_bit(lasts, j)) continue;
    raise_to(raised + cell, best);
    best = 0;
  }
}

// What an empty group gives.
inline ulong identity_bits(Type type, bool is_min) {
  float infinite = is_min ? infinity() : -infinity();
  if (type == Type::c64) return Codec<Complex>::encode({infinite, infinite}, type);
  if (is_inexact(type)) return Codec<float>::encode(infinite, type);
  bool is_signed = type >= Type::i8;
  ulong highest = type == Type::bool_ ? 1UL : magnitude_bits(type) >> int(is_signed);
  return is_min ? highest : is_signed ? ~highest : 0UL;
}

kernel void write_winners(device char* out [[buffer(0)]], device int* positions [[buffer(1)]],
                          constant PeakArgs& args [[buffer(2)]],
                          const device char* initial [[buffer(3)]],
                          const device uint* ranks [[buffer(4)]],
                          const device char* data [[buffer(5)]],
                          uint2 group [[threadgroup_position_in_grid]],
                          uint tid [[thread_index_in_threadgroup]]) {
  long cell = thread_number(group, tid);
  if (cell >= cell_count(args)) return;
  Split place = split(cell, args.lines.count);
  Type type = args.lines.strand[kOut].type;
  int width = args.lines.strand[kOut].width;
  int winner = int(~ranks[cell]);
  ulong bits = identity_bits(type, args.output == PeakOutput::min);
  if (winner >= 0)
    bits = load_bits(data + location_of(args, kData, place.remainder, winner), width);
  if (is_present(args.lines.strand[kInitial])) {
    ulong seed =
        load_bits(initial + location_of(args, kInitial, place.remainder, place.quotient), width);
    if (winning_key(seed, type, args.output) > winning_key(bits, type, args.output)) winner = -1;
    if (winner < 0) bits = seed;
  }
  long location = location_of(args, kOut, place.remainder, place.quotient);
  store_bits(out + location, width, bits);
  positions[split(location, width).quotient] = winner;
}

// An empty group's cell still holds 0, which is no float's key.
inline float maximum_in(const device uint* maxima, long cell) {
  return float_of(max(maxima[cell], kMinusInfinityKey));
}

// An operand that is left out loads as zeros.
inline Run<float, kRun> values_of(const device char* data, constant PeakArgs& args, int operand,
                                  Entries entries) {
  constant Strand& strand = args.lines.strand[operand];
  return load_values<float>(data, strand, location_of(args, operand, entries.line, entries.first),
                            is_present(strand) ? entries.wanted : 0U);
}

kernel void raise_magnitudes(
    device atomic_uint* maxima [[buffer(0)]], const device char* tangent [[buffer(1)]],
    constant PeakArgs& args [[buffer(2)]], device atomic_uint* flag [[buffer(3)]],
    const device char* data [[buffer(4)]], const device char* grouping [[buffer(5)]],
    const device char* mask [[buffer(6)]], uint2 group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  Entries entries = entries_of(grouping, mask, args, thread_number(group, tid));
  if (entries.members != entries.wanted && raises(args.bounds.mode)) raise_flag(flag);
  Run<float, kRun> shares = values_of(data, args, kData, entries);
  Run<float, kRun> tangents = values_of(tangent, args, kTangent, entries);
  MI_UNROLL for (int j = 0; j < kRun; ++j) {
    if (has_bit(entries.members, j))
      raise_to(maxima + entries.cells.of[j], key_of(metal::abs(shares.of[j] * tangents.of[j])));
  }
}

// Metal has no 64-bit atomics. The thread whose term wraps the low word carries into the high one.
// Negative terms are in two's complement.
inline void add_to_sum(device atomic_uint* high, device atomic_uint* low, ulong term) {
  uint before = atomic_fetch_add_explicit(low, uint(term), memory_order_relaxed);
  uint carried = uint((term + before) >> 32);
  if (carried != 0) atomic_fetch_add_explicit(high, carried, memory_order_relaxed);
}

inline ulong sum_in(const device uint* high, const device uint* low, long cell) {
  return ulong(high[cell]) << 32 | low[cell];
}

inline ulong sum_of_copies(const device uint* high, const device uint* low, constant PeakArgs& args,
                           long cell) {
  ulong sum = 0;
  for (long copy = 0; copy < args.copies; ++copy)
    sum += sum_in(high, low, copy * cell_count(args) + cell);
  return sum;
}

kernel void add_weights(
    device atomic_uint* high [[buffer(0)]], device atomic_uint* low [[buffer(1)]],
    constant PeakArgs& args [[buffer(2)]], const device uint* maxima [[buffer(3)]],
    const device char* data [[buffer(4)]], const device char* grouping [[buffer(5)]],
    const device char* mask [[buffer(6)]], const device char* tangent [[buffer(7)]],
    uint2 group [[threadgroup_position_in_grid]], uint tid [[thread_index_in_threadgroup]]) {
  Entries entries = entries_of(grouping, mask, args, thread_number(group, tid));
  Run<float, kRun> values = values_of(data, args, kData, entries);
  Run<float, kRun> tangents = values_of(tangent, args, kTangent, entries);
  long copy = split(entries.first / kRun, args.copies).remainder * cell_count(args);
  uint lasts = last_in_cell(entries);
  ulong sum = 0;
  MI_UNROLL for (int j = 0; j < kRun; ++j) {
    if (!has_bit(entries.members, j)) continue;
    long cell = entries.cells.of[j];
    float maximum = maximum_in(maxima, cell);
    float weight = args.output == PeakOutput::softmax_derivative
                       ? values.of[j] * tangents.of[j] / maximum
                       : Math<float>::ratio(values.of[j], maximum);
    // A weight is NaN only where the group's maximum decides the result alone.
    if (weight == weight) sum += ulong(long(metal::rint(weight * args.unit)));
    if (!has_bit(lasts, j)) continue;
    add_to_sum(high + copy + cell, low + copy + cell, sum);
    sum = 0;
  }
}

kernel void write_logsumexp(
    device char* out [[buffer(0)]], const device char* initial [[buffer(1)]],
    constant PeakArgs& args [[buffer(2)]], const device uint* maxima [[buffer(3)]],
    const device uint* high [[buffer(4)]], const device uint* low [[buffer(5)]],
    uint2 group [[threadgroup_position_in_grid]], uint tid [[thread_index_in_threadgroup]]) {
  using Op = LogAddExp<float>;
  long cell = thread_number(group, tid);
  if (cell >= cell_count(args)) return;
  Split place = split(cell, args.lines.count);
  ulong sum = sum_of_copies(high, low, args, cell);
  // A State leaves the maximum's own weight out of its sum.
  float others = sum == 0 ? 0.0f : float(sum - ulong(args.unit)) / args.unit;
  Op::State state = {maximum_in(maxima, cell), others};
  constant Strand& seeds = args.lines.strand[kInitial];
  if (is_present(seeds)) {
    initial += location_of(args, kInitial, place.remainder, place.quotient);
    state = Op::combine(state, Op::lift(load<float>(initial, seeds.type), 0.0f));
  }
  store(out + location_of(args, kOut, place.remainder, place.quotient),
        args.lines.strand[kOut].type, Op::lower(state));
}

// Leaves each cell's whole sum in its first copy.
kernel void merge_sums(device uint* high [[buffer(0)]], device uint* low [[buffer(1)]],
                       constant PeakArgs& args [[buffer(2)]],
                       uint2 group [[threadgroup_position_in_grid]],
                       uint tid [[thread_index_in_threadgroup]]) {
  long cell = thread_number(group, tid);
  if (cell >= cell_count(args)) return;
  ulong sum = sum_of_copies(high, low, args, cell);
  high[cell] = uint(sum >> 32);
  low[cell] = uint(sum);
}

// A group of nothing but -inf gives zeros, and one that holds +inf or NaN gives NaN.
inline float share_of(float value, float maximum, float sum) {
  if (maximum == -infinity()) return 0.0f;
  return maximum < infinity() ? math::exp(value - maximum) / sum : maximum - maximum;
}

kernel void write_softmax(
    device char* out [[buffer(0)]], const device uint* maxima [[buffer(1)]],
    constant PeakArgs& args [[buffer(2)]], const device uint* high [[buffer(3)]],
    const device char* data [[buffer(4)]], const device char* grouping [[buffer(5)]],
    const device char* mask [[buffer(6)]], const device uint* low [[buffer(7)]],
    const device char* tangent [[buffer(8)]], uint2 group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  Entries entries = entries_of(grouping, mask, args, thread_number(group, tid));
  Run<float, kRun> values = values_of(data, args, kData, entries);
  Run<float, kRun> tangents = values_of(tangent, args, kTangent, entries);
  Run<float, kRun> results = {};
  MI_UNROLL for (int j = 0; j < kRun; ++j) {
    if (!has_bit(entries.members, j)) continue;
    long cell = entries.cells.of[j];
    float maximum = maximum_in(maxima, cell);
    float sum = float(long(sum_in(high, low, cell))) / args.unit;
    results.of[j] = args.output == PeakOutput::softmax_derivative
                        ? values.of[j] * (tangents.of[j] - sum * maximum)
                        : share_of(values.of[j], maximum, sum);
  }
  store_values(out, args.lines.strand[kOut], location_of(args, kOut, entries.line, entries.first),
               entries.wanted, results);
}
