// Rows of elements, read as keys whose leading bits hold their order.
#pragma once

#include "elements.h"
#include "shared/keys.h"

namespace mi {

template <typename Key>
struct Keys;

template <>
struct Keys<uint> {
  static inline uint of(ulong bits, Type type) {
    if (is_inexact(type)) return key_of(Codec<float>::decode(bits, type));
    uint key = uint(bits) << (32 - 8 * width_of(type));
    return type >= Type::i8 ? key_of(int(key)) : key;
  }
};

template <>
struct Keys<ulong> {
  static inline ulong of(ulong bits, Type type) {
    if (type != Type::c64) return type == Type::i64 ? key_of(long(bits)) : bits;
    Complex value = Codec<Complex>::decode(bits, type);
    return complex_key(value.re, value.im);
  }
};

template <typename Key>
inline Key load_key(const device char* line, constant Strand& strand, long index) {
  return Keys<Key>::of(load_bits(line + index * strand.step, width_of(strand.type)), strand.type);
}

struct Row {
  const device char* data;
  constant RowArgs* args;
};

inline Row row_at(const device char* data, constant RowArgs& args, long row) {
  return {data + locate<1>(args.rows, row).of[0], &args};
}

// The bits after the leading `key_bits` are cleared, so a search can stop there.
template <typename Key>
inline Key key_at(Row row, uint position) {
  Key key = load_key<Key>(row.data, row.args->data, position) ^ Key(row.args->flip);
  return key & ~Key(0) << (8 * sizeof(Key) - row.args->key_bits);
}

inline uint span_end(constant RowArgs& args, uint span) {
  return min((span + 1) * args.span, args.length);
}

}  // namespace mi
