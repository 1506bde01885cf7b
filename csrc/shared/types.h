// Element types and the operators that fold them, as run-time values.
#pragma once

#include "shared/portable.h"

namespace mi {

// In the order of MLX's Dtype::Val.
enum class Type : int32_t { bool_, u8, u16, u32, u64, i8, i16, i32, i64, f16, f32, f64, bf16, c64 };

enum class Fold : int32_t { assign, sum, prod, min, max, logaddexp, affine };

MI_FUNC int width_of(Type type) {
  switch (type) {
    case Type::bool_:
    case Type::u8:
    case Type::i8:
      return 1;
    case Type::u16:
    case Type::i16:
    case Type::f16:
    case Type::bf16:
      return 2;
    case Type::u32:
    case Type::i32:
    case Type::f32:
      return 4;
    default:
      return 8;
  }
}

MI_FUNC bool is_inexact(Type type) { return type >= Type::f16; }

// Integer sums and products are unsigned so that they wrap. A narrow result is truncated from u32
// and clamped from i32, which turns the identity of min and max into the narrow type's own.
MI_FUNC Type accumulator_of(Fold fold, Type type) {
  if (is_inexact(type)) return width_of(type) == 2 ? Type::f32 : type;
  if (fold == Fold::min || fold == Fold::max) return width_of(type) < 4 ? Type::i32 : type;
  return width_of(type) == 8 ? Type::u64 : Type::u32;
}

// What a scan does with its products, which it keeps in a wider range than their type has. See
// PairedScanJob.
enum class Pairing : int32_t { none, keeps_results, scales_results, scales_terms };

// The bits that are all clear in a zero of either sign.
MI_FUNC uint64_t magnitude_bits(Type type) {
  if (type == Type::c64) return 0x7fffffff7fffffffUL;
  return ~0UL >> (64 - 8 * width_of(type) + (is_inexact(type) ? 1 : 0));
}

}  // namespace mi
