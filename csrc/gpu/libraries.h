// The names of the Metal libraries. A library is one file of metal_kernels/, compiled on its own.
// In "file:variant", the variant is the type that the file knows as MI_VARIANT.
#pragma once

#include <string>
#include <vector>

#include "shared/types.h"

namespace mi::gpu {

// `file` with the operator that folds elements of `type`, as in "scan:Sum<float>".
std::string fold_library(const char* file, Fold fold, Type type);

// Float sums also have a library whose threads take kQuad columns each. See cells.h.
bool folds_quads(Fold fold, Type type);
std::string quad_library(const char* file);

// The one variant of segment_softmax.metal.
std::string softmax_library();

// The unsigned keys that order elements of `type`, and `file` with those keys, as in "sort:uint".
inline Type key_type(Type type) { return width_of(type) == 8 ? Type::u64 : Type::u32; }
std::string key_library(const char* file, Type type);

// Every library that a plan can name, for the checks that build them all.
std::vector<std::string> all_libraries();

}  // namespace mi::gpu
