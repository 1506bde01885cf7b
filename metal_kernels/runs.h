// Loading and storing runs of neighbouring elements. Type and alignment are tested once for a run,
// and all its loads are issued before the first is used.
//
// Bit j of the mask `wanted` says whether element j is touched. Elements that are not load as 0.
// A Word is the unsigned type that is as wide as an element in memory, and Bits the 32-bit or
// 64-bit one that holds it in a register. A Codec turns those bits into a value.
#pragma once

#include "elements.h"

namespace mi {

template <typename T, int kCount>
struct Run {
  T of[kCount];
};

template <typename T>
using BitsOf = conditional_t<sizeof(T) == 8, ulong, uint>;
template <typename Word>
using QuadOf =
    conditional_t<sizeof(Word) == 1, uchar4, conditional_t<sizeof(Word) == 2, ushort4, uint4>>;

inline bool has_bit(uint bits, int j) { return (bits >> j & 1) != 0; }

// The mask of a run's elements that exist, if its line has `left` more from where the run starts.
template <int kCount>
inline uint within(long left) {
  if (left >= kCount) return ~0U >> (32 - kCount);
  return left > 0 ? (1U << uint(left)) - 1 : 0U;
}

// Whether a run can move as aligned vectors: 1 if it goes forwards, -1 if backwards, and 0 if not.
template <int kCount>
inline int vector_direction(constant Strand& strand, long location, uint wanted) {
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

template <typename Word, typename Bits, int kCount>
inline Run<Bits, kCount> load_words(const device char* at, long step, int direction, uint wanted) {
  Run<Bits, kCount> run = {};
  if (sizeof(Word) == 8 || direction == 0) {
    MI_UNROLL for (int j = 0; j < kCount; ++j, at += step) {
      if (has_bit(wanted, j)) run.of[j] = Bits(load_as<Word>(at));
    }
    return run;
  }
  if (direction < 0) at -= (kCount - 1) * sizeof(Word);
  MI_UNROLL for (int q = 0; q < kCount / kQuad; ++q) {
    QuadOf<Word> words = load_as<QuadOf<Word>>(at + q * kQuad * sizeof(Word));
    MI_UNROLL for (int j = 0; j < kQuad; ++j) run.of[q * kQuad + j] = words[j];
  }
  if (direction < 0) return flipped(run);
  return run;
}

template <typename Word, typename Bits, int kCount>
inline void store_words(device char* at, long step, int direction, uint wanted,
                        Run<Bits, kCount> run) {
  if (sizeof(Word) == 8 || direction == 0) {
    MI_UNROLL for (int j = 0; j < kCount; ++j, at += step) {
      if (has_bit(wanted, j)) store_as(at, Word(run.of[j]));
    }
    return;
  }
  if (direction < 0) {
    at -= (kCount - 1) * sizeof(Word);
    run = flipped(run);
  }
  MI_UNROLL for (int q = 0; q < kCount / kQuad; ++q) {
    QuadOf<Word> words = QuadOf<Word>(0);
    MI_UNROLL for (int j = 0; j < kQuad; ++j) words[j] = Word(run.of[q * kQuad + j]);
    store_as(at + q * kQuad * sizeof(Word), words);
  }
}

template <typename Bits, int kCount>
inline Run<Bits, kCount> load_run(const device char* data, constant Strand& strand, long location,
                                  uint wanted) {
  int direction = vector_direction<kCount>(strand, location, wanted);
  data += location;
  if (strand.width == sizeof(Bits))
    return load_words<Bits, Bits, kCount>(data, strand.step, direction, wanted);
  if (sizeof(Bits) == 8 && strand.width == 4)
    return load_words<uint, Bits, kCount>(data, strand.step, direction, wanted);
  if (strand.width == 2)
    return load_words<ushort, Bits, kCount>(data, strand.step, direction, wanted);
  return load_words<uchar, Bits, kCount>(data, strand.step, direction, wanted);
}

// Bit j says whether element j is true.
template <int kCount>
inline uint load_flags(const device char* data, constant Strand& strand, long location,
                       uint wanted) {
  uint flags = 0;
  if (strand.width == 1) {
    Run<uint, kCount> run = load_words<uchar, uint, kCount>(
        data + location, strand.step, vector_direction<kCount>(strand, location, wanted), wanted);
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

// An element type that is as wide as T. A Codec that gets this constant in place of the run-time
// type compiles without its branches for narrower types.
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
  int direction = vector_direction<kRun>(strand, location, wanted);
  data += location;
  if (sizeof(T) == 8 || strand.width == 4) {
    store_words<BitsOf<T>>(data, strand.step, direction, wanted, encoded(values, full_type<T>()));
  } else if (is_same_v<T, float> || strand.width == 2) {
    store_words<ushort>(data, strand.step, direction, wanted, encoded(values, strand.type));
  } else {
    store_words<uchar>(data, strand.step, direction, wanted, encoded(values, strand.type));
  }
}

template <typename Word, typename Bits, int kCount>
inline Run<Bits, kCount> load_words_at(const device char* data, Run<long, kCount> locations,
                                       uint wanted) {
  Run<Bits, kCount> run = {};
  MI_UNROLL for (int j = 0; j < kCount; ++j) {
    if (has_bit(wanted, j)) run.of[j] = load_as<Word>(data + locations.of[j]);
  }
  return run;
}

// For elements that are not neighbours. Indices, which load as `long`, get code of their own for
// their usual types.
template <typename T, int kCount>
inline Run<T, kCount> load_values_at(const device char* data, Type type,
                                     Run<long, kCount> locations, uint wanted) {
  using Bits = BitsOf<T>;
  if (is_same_v<T, long> && type == Type::i32)
    return decoded<T, kCount>(load_words_at<uint, Bits>(data, locations, wanted), Type::i32);
  if (is_same_v<T, long> && type == Type::u32)
    return decoded<T, kCount>(load_words_at<uint, Bits>(data, locations, wanted), Type::u32);
  int width = width_of(type);
  if (width == sizeof(T))
    return decoded<T, kCount>(load_words_at<Bits, Bits>(data, locations, wanted), full_type<T>());
  if (is_same_v<T, float> || width == 2)
    return decoded<T, kCount>(load_words_at<ushort, Bits>(data, locations, wanted), type);
  return decoded<T, kCount>(load_words_at<uchar, Bits>(data, locations, wanted), type);
}

// A thread's share of a LineArgs: the elements of line `line` from `first` on.
struct Piece {
  long line;
  long first;
  uint wanted;
};

// Piece `number`, counted through all lines, where each has kCount elements.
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
