// Runs of neighbouring elements. Type and alignment are tested once for a run, and all its loads
// are issued before the first is used. Bit j of `wanted` says whether element j is touched.
#pragma once

#include "elements.h"

namespace mi {

template <typename T, int kCount>
struct Run {
  T of[kCount];
};

template <typename T>
using BitsOf = conditional_t<sizeof(T) == 8, ulong, uint>;
template <typename Part>
using QuadOf =
    conditional_t<sizeof(Part) == 1, uchar4, conditional_t<sizeof(Part) == 2, ushort4, uint4>>;

inline bool has_bit(uint bits, int j) { return (bits >> j & 1) != 0; }

// The elements of a run that exist, where `left` remain from its start.
template <int kCount>
inline uint within(long left) {
  if (left >= kCount) return ~0U >> (32 - kCount);
  return left > 0 ? (1U << uint(left)) - 1 : 0U;
}

// 1 or -1 where a run is made of aligned vectors, which go forwards or backwards, and otherwise 0.
template <int kCount>
inline int direction_of(constant Strand& strand, long location, uint wanted) {
  int direction = strand.step == strand.width ? 1 : strand.step == -strand.width ? -1 : 0;
  int edge = int(strand.first_address + location) + (direction < 0 ? strand.width : 0);
  bool is_aligned = (edge & (kQuad * strand.width - 1)) == 0;
  return kCount % kQuad == 0 && wanted == within<kCount>(kCount) && is_aligned ? direction : 0;
}

template <typename T, int kCount>
inline Run<T, kCount> flipped(Run<T, kCount> run) {
  Run<T, kCount> result;
  MI_UNROLL for (int j = 0; j < kCount; ++j) result.of[j] = run.of[kCount - 1 - j];
  return result;
}

// Elements that are not wanted are 0.
template <typename Part, typename Bits, int kCount>
inline Run<Bits, kCount> load_parts(const device char* at, long step, int direction, uint wanted) {
  Run<Bits, kCount> run = {};
  if (sizeof(Part) == 8 || direction == 0) {
    MI_UNROLL for (int j = 0; j < kCount; ++j, at += step) {
      if (has_bit(wanted, j)) run.of[j] = Bits(load_as<Part>(at));
    }
    return run;
  }
  if (direction < 0) at -= (kCount - 1) * sizeof(Part);
  MI_UNROLL for (int q = 0; q < kCount / kQuad; ++q) {
    QuadOf<Part> parts = load_as<QuadOf<Part>>(at + q * kQuad * sizeof(Part));
    MI_UNROLL for (int j = 0; j < kQuad; ++j) run.of[q * kQuad + j] = parts[j];
  }
  if (direction < 0) return flipped(run);
  return run;
}

template <typename Part, typename Bits, int kCount>
inline void store_parts(device char* at, long step, int direction, uint wanted,
                        Run<Bits, kCount> run) {
  if (sizeof(Part) == 8 || direction == 0) {
    MI_UNROLL for (int j = 0; j < kCount; ++j, at += step) {
      if (has_bit(wanted, j)) store_as(at, Part(run.of[j]));
    }
    return;
  }
  if (direction < 0) {
    at -= (kCount - 1) * sizeof(Part);
    run = flipped(run);
  }
  MI_UNROLL for (int q = 0; q < kCount / kQuad; ++q) {
    QuadOf<Part> parts = QuadOf<Part>(0);
    MI_UNROLL for (int j = 0; j < kQuad; ++j) parts[j] = Part(run.of[q * kQuad + j]);
    store_as(at + q * kQuad * sizeof(Part), parts);
  }
}

template <typename Bits, int kCount>
inline Run<Bits, kCount> load_run(const device char* data, constant Strand& strand, long location,
                                  uint wanted) {
  int direction = direction_of<kCount>(strand, location, wanted);
  data += location;
  if (strand.width == sizeof(Bits))
    return load_parts<Bits, Bits, kCount>(data, strand.step, direction, wanted);
  if (sizeof(Bits) == 8 && strand.width == 4)
    return load_parts<uint, Bits, kCount>(data, strand.step, direction, wanted);
  if (strand.width == 2)
    return load_parts<ushort, Bits, kCount>(data, strand.step, direction, wanted);
  return load_parts<uchar, Bits, kCount>(data, strand.step, direction, wanted);
}

// Bit j says whether element j is true.
template <int kCount>
inline uint load_flags(const device char* data, constant Strand& strand, long location,
                       uint wanted) {
  uint flags = 0;
  if (strand.width == 1) {
    Run<uint, kCount> run = load_parts<uchar, uint, kCount>(
        data + location, strand.step, direction_of<kCount>(strand, location, wanted), wanted);
    MI_UNROLL for (int j = 0; j < kCount; ++j) flags |= uint(run.of[j] != 0) << j;
    return flags;
  }
  for (; wanted != 0; wanted &= wanted - 1) {
    uint j = ctz(wanted);
    flags |= uint(is_true(load_bits(data + location + j * strand.step, strand.width), strand.type))
             << j;
  }
  return flags;
}

// Passed to a Codec in place of a type that is as wide as T, it lets the compiler drop the others.
template <typename T>
inline Type full_type() {
  return is_same_v<T, float> ? Type::f32 : sizeof(T) == 8 ? Type::u64 : Type::u32;
}

template <typename T, int kCount>
inline Run<T, kCount> decoded(Run<BitsOf<T>, kCount> run, Type type) {
  Run<T, kCount> values;
  MI_UNROLL for (int j = 0; j < kCount; ++j) values.of[j] = Codec<T>::decode(run.of[j], type);
  return values;
}

template <typename T, int kCount>
inline Run<BitsOf<T>, kCount> encoded(Run<T, kCount> values, Type type) {
  Run<BitsOf<T>, kCount> run;
  MI_UNROLL for (int j = 0; j < kCount; ++j) run.of[j] =
      BitsOf<T>(Codec<T>::encode(values.of[j], type));
  return run;
}

template <typename T>
inline Run<T, kRun> load_values(const device char* data, constant Strand& strand, long location,
                                uint wanted) {
  Run<BitsOf<T>, kRun> run = load_run<BitsOf<T>, kRun>(data, strand, location, wanted);
  if (strand.width == sizeof(T)) return decoded<T, kRun>(run, full_type<T>());
  return decoded<T, kRun>(run, strand.type);
}

// Only 32-bit accumulators are stored in narrower types.
template <typename T>
inline void store_values(device char* data, constant Strand& strand, long location, uint wanted,
                         Run<T, kRun> values) {
  int direction = direction_of<kRun>(strand, location, wanted);
  data += location;
  if (sizeof(T) == 8 || strand.width == 4) {
    store_parts<BitsOf<T>>(data, strand.step, direction, wanted, encoded(values, full_type<T>()));
  } else if (is_same_v<T, float> || strand.width == 2) {
    store_parts<ushort>(data, strand.step, direction, wanted, encoded(values, strand.type));
  } else {
    store_parts<uchar>(data, strand.step, direction, wanted, encoded(values, strand.type));
  }
}

template <typename Part, typename Bits, int kCount>
inline Run<Bits, kCount> load_parts_at(const device char* data, Run<long, kCount> locations,
                                       uint wanted) {
  Run<Bits, kCount> run = {};
  MI_UNROLL for (int j = 0; j < kCount; ++j) {
    if (has_bit(wanted, j)) run.of[j] = load_as<Part>(data + locations.of[j]);
  }
  return run;
}

// For elements that are no neighbours.
template <typename T, int kCount>
inline Run<T, kCount> load_values_at(const device char* data, Type type,
                                     Run<long, kCount> locations, uint wanted) {
  using Bits = BitsOf<T>;
  if (is_same_v<T, long> && type == Type::i32)
    return decoded<T, kCount>(load_parts_at<uint, Bits>(data, locations, wanted), Type::i32);
  if (is_same_v<T, long> && type == Type::u32)
    return decoded<T, kCount>(load_parts_at<uint, Bits>(data, locations, wanted), Type::u32);
  int width = width_of(type);
  if (width == sizeof(T))
    return decoded<T, kCount>(load_parts_at<Bits, Bits>(data, locations, wanted), full_type<T>());
  if (is_same_v<T, float> || width == 2)
    return decoded<T, kCount>(load_parts_at<ushort, Bits>(data, locations, wanted), type);
  return decoded<T, kCount>(load_parts_at<uchar, Bits>(data, locations, wanted), type);
}

// Some neighbours on one of several lines.
struct Piece {
  long line;
  long first;
  uint wanted;
};

template <int kCount, int kOperands>
inline Piece piece_of(constant LineArgs<kOperands>& lines, long number) {
  Split parts = {0, number};
  if (lines.count != 1) parts = split(number, lines.pieces);
  long first = parts.remainder * kCount;
  return {parts.quotient, first, within<kCount>(lines.length - first)};
}

template <int kOperands>
inline long location_of(constant LineArgs<kOperands>& lines, int operand, Piece piece) {
  return location_of(lines.walk, operand, piece.line) + piece.first * lines.strand[operand].step;
}

}  // namespace mi
