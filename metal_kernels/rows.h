// Rows of elements, read as unsigned keys that sort as the elements do. The order of a narrow type
// is held in a key's leading bits. See shared/keys.h.
#pragma once

#include "runs.h"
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
  return Keys<Key>::of(load_bits(line + index * strand.step, strand.width), strand.type);
}

struct Row {
  const device char* data;
  long location;
  constant RowArgs* args;
  const device char* allowed;  // read only if `args` has a mask
  long allowed_location;
};

inline Row row_at(const device char* data, constant RowArgs& args, long row) {
  return {data, location_of(args.walk, 0, row), &args, data, 0};
}

// A row of the sampler, whose entries read as -inf where its mask does not allow them.
inline Row row_at(const device char* data, const device char* allowed, constant RowArgs& args,
                  long row) {
  long allowed_location = 0;
  if (is_present(args.allowed))
    allowed_location = location_of(args.walk, operand::sample::kAllowed, row);
  return {data, location_of(args.walk, 0, row), &args, allowed, allowed_location};
}

// Bit j says whether entry first + j is allowed. `first` is a multiple of kCount, which divides a
// word's bits.
template <int kCount>
inline uint allowed_from(Row row, uint first) {
  constant Strand& mask = row.args->allowed;
  uint covered = within<kCount>(row.args->masked - first);
  if (mask.type == Type::bool_)
    return load_flags<kCount>(row.allowed, mask, row.allowed_location + first * mask.step, covered);
  if (covered == 0) return 0;
  uint word =
      load_as<uint>(row.allowed + row.allowed_location + first / kTokensPerWord * mask.step);
  return word >> first % kTokensPerWord;
}

// The key of an element's bits. Those after the leading `key_bits` are cleared, so that a search or
// a sort can stop there.
template <typename Key>
inline Key key_in(Row row, ulong bits, Type type) {
  Key key = Keys<Key>::of(bits, type) ^ Key(row.args->flip);
  return key & ~Key(0) << (8 * sizeof(Key) - row.args->key_bits);
}

template <typename Key>
inline Key key_at(Row row, uint position) {
  constant Strand& data = row.args->data;
  if (is_present(row.args->allowed) && !has_bit(allowed_from<1>(row, position), 0))
    return kMinusInfinityKey;
  return key_in<Key>(row, load_bits(row.data + row.location + position * data.step, data.width),
                     data.type);
}

// Keys beyond the row's end have no bit in `present`. They are 0, so they rank after all others.
template <typename Key, int kCount>
struct KeyRun {
  Key of[kCount];
  uint present;
};

template <typename Key, int kCount>
inline KeyRun<Key, kCount> keys_in(Row row, Run<Key, kCount> run, uint present, Type type) {
  KeyRun<Key, kCount> keys;
  MI_UNROLL for (int j = 0; j < kCount; ++j) {
    keys.of[j] = has_bit(present, j) ? key_in<Key>(row, run.of[j], type) : Key(0);
  }
  keys.present = present;
  return keys;
}

template <typename Key, int kCount>
inline KeyRun<Key, kCount> unmasked_keys_at(Row row, uint first) {
  constant Strand& data = row.args->data;
  uint present = within<kCount>(long(row.args->length) - first);
  Run<Key, kCount> run =
      load_run<Key, kCount>(row.data, data, row.location + first * data.step, present);
  // The types of logits get code without branches.
  if (sizeof(Key) == 4 && data.type == Type::f32) return keys_in(row, run, present, Type::f32);
  if (sizeof(Key) == 4 && data.type == Type::bf16) return keys_in(row, run, present, Type::bf16);
  return keys_in(row, run, present, data.type);
}

template <typename Key, int kCount>
inline KeyRun<Key, kCount> keys_at(Row row, uint first) {
  KeyRun<Key, kCount> keys = unmasked_keys_at<Key, kCount>(row, first);
  if (!is_present(row.args->allowed)) return keys;
  uint refused = keys.present & ~allowed_from<kCount>(row, first);
  MI_UNROLL for (int j = 0; j < kCount; ++j) {
    if (has_bit(refused, j)) keys.of[j] = kMinusInfinityKey;
  }
  return keys;
}

// Bit j says whether key j is above a threshold, or equals it.
struct Standing {
  uint above;
  uint ties;
};

template <typename Key, int kCount>
inline Standing standing_of(thread const KeyRun<Key, kCount>& keys, Key threshold) {
  Standing standing = {0, 0};
  MI_UNROLL for (int j = 0; j < kCount; ++j) {
    standing.above |= uint(keys.of[j] > threshold) << j;
    standing.ties |= uint(keys.of[j] == threshold) << j;
  }
  return standing;
}

// One scan over a threadgroup counts both kinds, in the two halves of a word.
inline uint counts_in_halves(Standing standing) {
  return popcount(standing.above) << 16 | popcount(standing.ties);
}

inline uint span_end(constant RowArgs& args, uint span) {
  return min((span + 1) * args.span, args.length);
}

}  // namespace mi
