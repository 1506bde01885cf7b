// A cell is what one thread of a fold reads and writes: an element, or for float sums over wide
// rows a quad of columns. A quad moves as one vector, and its columns share the work on offsets and
// indices.
#pragma once

#include "runs.h"

namespace mi {

template <typename T>
struct Cells {
  using Scalar = T;
  static inline T broadcast(T value) { return value; }
  static inline Run<T, kRun> load_along(const device char* data, constant Strand& strand,
                                        long location, uint wanted) {
    return load_values<T>(data, strand, location, wanted);
  }
  static inline Run<T, kRun> load_at(const device char* data, Type type, Run<long, kRun> locations,
                                     uint wanted) {
    return load_values_at<T>(data, type, locations, wanted);
  }
  static inline void store_at(device char* to, Type type, T value) { store(to, type, value); }
};

// A quad of columns.
struct Floats {
  float x, y, z, w;
};

inline Floats operator+(Floats a, Floats b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
inline Floats operator-(Floats a, Floats b) { return {a.x - b.x, a.y - b.y, a.z - b.z, a.w - b.w}; }
inline Floats operator*(Floats a, Floats b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
inline bool operator==(Floats a, Floats b) {
  return a.x == b.x && a.y == b.y && a.z == b.z && a.w == b.w;
}

template <>
struct Number<Floats> {
  static inline Floats of(int value) {
    return {float(value), float(value), float(value), float(value)};
  }
  static inline Floats divide(Floats a, int64_t count) {
    return {a.x / float(count), a.y / float(count), a.z / float(count), a.w / float(count)};
  }
  static inline Floats scale(Floats a, float factor) {
    return {a.x * factor, a.y * factor, a.z * factor, a.w * factor};
  }
};

template <typename Quad>
inline Run<Floats, kRun> load_quads(const device char* data, Type type, Run<long, kRun> locations,
                                    uint wanted) {
  Quad quads[kRun];
  MI_UNROLL for (int j = 0; j < kRun; ++j) {
    quads[j] = Quad(0);
    if (has_bit(wanted, j)) quads[j] = load_as<Quad>(data + locations.of[j]);
  }
  Run<Floats, kRun> run;
  MI_UNROLL for (int j = 0; j < kRun; ++j) {
    Floats floats = {Codec<float>::decode(quads[j].x, type), Codec<float>::decode(quads[j].y, type),
                     Codec<float>::decode(quads[j].z, type),
                     Codec<float>::decode(quads[j].w, type)};
    run.of[j] = floats;
  }
  return run;
}

template <>
struct Cells<Floats> {
  using Scalar = float;
  static inline Floats broadcast(float value) { return {value, value, value, value}; }
  static inline Run<Floats, kRun> load_at(const device char* data, Type type,
                                          Run<long, kRun> locations, uint wanted) {
    if (type == Type::f32) return load_quads<uint4>(data, Type::f32, locations, wanted);
    return load_quads<ushort4>(data, type, locations, wanted);
  }
  static inline Run<Floats, kRun> load_along(const device char* data, constant Strand& strand,
                                             long location, uint wanted) {
    Run<long, kRun> locations;
    MI_UNROLL for (int j = 0; j < kRun; ++j) locations.of[j] = location + j * strand.step;
    return load_at(data, strand.type, locations, wanted);
  }
  static inline void store_at(device char* to, Type type, Floats value) {
    Run<float, kQuad> run = {{value.x, value.y, value.z, value.w}};
    if (type == Type::f32) {
      store_words<uint>(to, 4, 1, ~0U, encoded(run, Type::f32));
    } else {
      store_words<ushort>(to, 2, 1, ~0U, encoded(run, type));
    }
  }
};

}  // namespace mi
