// Loading and storing elements whose type is known only at run time. The branches are uniform, and
// one library then serves every type that shares an accumulator.
#pragma once

#include "grid.h"

namespace mi {

template <typename T>
inline T load_as(const device char* at) {
  return *reinterpret_cast<const device T*>(at);
}

template <typename T>
inline void store_as(device char* at, T value) {
  *reinterpret_cast<device T*>(at) = value;
}

inline ulong load_bits(const device char* at, int width) {
  if (width == 4) return load_as<uint>(at);
  if (width == 2) return load_as<ushort>(at);
  if (width == 1) return load_as<uchar>(at);
  return load_as<ulong>(at);
}

inline void store_bits(device char* at, int width, ulong bits) {
  if (width == 4) {
    store_as(at, uint(bits));
  } else if (width == 2) {
    store_as(at, ushort(bits));
  } else if (width == 1) {
    store_as(at, uchar(bits));
  } else {
    store_as(at, bits);
  }
}

inline bool is_true(ulong bits, Type type) { return (bits & magnitude_bits(type)) != 0; }

// Between an element's bits and the accumulator T. See accumulator_of for the narrow integers.
template <typename T>
struct Codec {
  static inline T decode(ulong bits, Type type) {
    if (type == Type::i32) return T(int(bits));
    if (type == Type::i16) return T(short(bits));
    return type == Type::i8 ? T(char(bits)) : T(bits);
  }
  static inline ulong encode(T value, Type type) {
    int width = width_of(type);
    if (!is_same_v<T, int> || width == 4) return ulong(value);
    bool is_signed = type >= Type::i8;
    int highest = type == Type::bool_ ? 1 : (1 << (8 * width - int(is_signed))) - 1;
    return ulong(clamp(int(value), is_signed ? ~highest : 0, highest));
  }
};

template <>
struct Codec<float> {
  static inline float decode(ulong bits, Type type) {
    if (type == Type::f16) return float(as_type<half>(ushort(bits)));
    return as_type<float>(type == Type::bf16 ? uint(bits) << 16 : uint(bits));
  }
  static inline ulong encode(float value, Type type) {
    if (type == Type::f16) return as_type<ushort>(half(value));
    uint bits = as_type<uint>(value);
    if (type == Type::f32) return bits;
    return (value != value ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

template <>
struct Codec<Complex> {
  static inline Complex decode(ulong bits, Type) {
    return {as_type<float>(uint(bits)), as_type<float>(uint(bits >> 32))};
  }
  static inline ulong encode(Complex value, Type) {
    return ulong(as_type<uint>(value.im)) << 32 | as_type<uint>(value.re);
  }
};

template <typename T>
inline T load(const device char* at, Type type) {
  return Codec<T>::decode(load_bits(at, width_of(type)), type);
}

template <typename T>
inline void store(device char* at, Type type, T value) {
  store_bits(at, width_of(type), Codec<T>::encode(value, type));
}

// Entry `index` of the strand whose line starts at `line`.
template <typename T>
inline T load(const device char* line, constant Strand& strand, long index) {
  return load<T>(line + index * strand.step, strand.type);
}

inline bool load_flag(const device char* line, constant Strand& strand, long index) {
  return is_true(load_bits(line + index * strand.step, width_of(strand.type)), strand.type);
}

// Up to kQuad neighbours of a strand.
struct Quad {
  ulong bits[kQuad];
};

inline Quad flipped(Quad quad) {
  return {{quad.bits[3], quad.bits[2], quad.bits[1], quad.bits[0]}};
}

// Whether the quad at `offset` is one aligned vector, which starts `lowest` bytes from there.
inline bool is_vector(constant Strand& strand, long offset, int count, thread long& lowest) {
  int width = width_of(strand.type);
  lowest = strand.step < 0 ? (kQuad - 1) * strand.step : 0;
  return count == kQuad && width < 8 && (strand.step == width || strand.step == -width) &&
         ((strand.origin + offset + lowest) & (kQuad * width - 1)) == 0;
}

template <typename Vector>
inline Quad load_vector(const device char* at) {
  Vector parts = load_as<Vector>(at);
  return {{parts.x, parts.y, parts.z, parts.w}};
}

template <typename Vector, typename Part>
inline void store_vector(device char* at, Quad quad) {
  Vector parts = Vector(0);
  for (int j = 0; j < kQuad; ++j) parts[j] = Part(quad.bits[j]);
  store_as(at, parts);
}

// Entries beyond `count`, and all of an operand that is left out, are 0.
inline Quad load_quad(const device char* data, constant Strand& strand, long offset, int count) {
  Quad quad = {};
  if (strand.present == 0) return quad;
  int width = width_of(strand.type);
  long lowest;
  if (is_vector(strand, offset, count, lowest)) {
    const device char* at = data + offset + lowest;
    quad = width == 4   ? load_vector<uint4>(at)
           : width == 2 ? load_vector<ushort4>(at)
                        : load_vector<uchar4>(at);
    return lowest < 0 ? flipped(quad) : quad;
  }
  for (int j = 0; j < kQuad; ++j) {
    if (j < count) quad.bits[j] = load_bits(data + offset + j * strand.step, width);
  }
  return quad;
}

inline void store_quad(device char* data, constant Strand& strand, long offset, int count,
                       Quad quad) {
  int width = width_of(strand.type);
  long lowest;
  if (!is_vector(strand, offset, count, lowest)) {
    for (int j = 0; j < kQuad; ++j) {
      if (j < count) store_bits(data + offset + j * strand.step, width, quad.bits[j]);
    }
    return;
  }
  if (lowest < 0) quad = flipped(quad);
  if (width == 4) {
    store_vector<uint4, uint>(data + offset + lowest, quad);
  } else if (width == 2) {
    store_vector<ushort4, ushort>(data + offset + lowest, quad);
  } else {
    store_vector<uchar4, uchar>(data + offset + lowest, quad);
  }
}

// Quad number `number` of some lines: its operands' offsets, its first step and its size.
template <int kOperands>
struct Piece {
  Offsets<kOperands> at;
  long first;
  int count;
};

template <int kOperands>
inline Piece<kOperands> piece_of(constant LineArgs<kOperands>& on, long number) {
  Split parts = on.count == 1 ? Split{0, number} : split(number, on.quads);
  Offsets<kOperands> at = locate<kOperands>(on.lines, parts.quotient);
  long first = parts.remainder * kQuad;
  for (int i = 0; i < kOperands; ++i) at.of[i] += first * on.strand[i].step;
  return {at, first, on.length - first < kQuad ? int(on.length - first) : kQuad};
}

// How many of the `count` ascending offsets are at most `entry`.
inline long offsets_up_to(const device char* offsets, constant Strand& strand, long count,
                          long entry) {
  long low = 0;
  while (low < count) {
    long middle = (low + count) >> 1;
    if (load<long>(offsets, strand, middle) <= entry) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

}  // namespace mi
