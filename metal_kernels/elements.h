// Loading and storing single elements whose type is known only at run time. All threads take the
// same branch, and one library then serves every type that shares an accumulator.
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
    // To bfloat16: a NaN stays one, and all else rounds to nearest, with ties to even.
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

inline bool is_present(constant Strand& strand) { return strand.width != 0; }

template <typename T>
inline T load(const device char* at, constant Strand& strand) {
  return Codec<T>::decode(load_bits(at, strand.width), strand.type);
}

// Entry `index` of the strand whose line starts at `line`.
template <typename T>
inline T load(const device char* line, constant Strand& strand, long index) {
  return load<T>(line + index * strand.step, strand);
}

}  // namespace mi
