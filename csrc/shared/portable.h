// Lets the headers in this folder compile as both C++ and MSL.
#pragma once

#ifdef __METAL_VERSION__

#include <metal_stdlib>

// Even in its safe math mode Metal fuses a * b + c, where the CPU kernels round twice. Of the two
// pragmas that Apple documents, this one is plain Clang, so it needs no recent macOS.
#pragma STDC FP_CONTRACT OFF

#define MI_FUNC inline
#define MI_CONSTANT constant constexpr
#define MI_THREAD thread
#define MI_BITS_AS(type, value) as_type<type>(value)

namespace mi {
namespace math {
using namespace metal::precise;
}
}  // namespace mi

#else

#include <cmath>
#include <cstdint>

// Forced inlining makes a sanitizer build take many times longer.
#ifdef __SANITIZE_ADDRESS__
#define MI_INLINE
#else
#define MI_INLINE __attribute__((always_inline))
#endif

#define MI_FUNC inline MI_INLINE
#define MI_CONSTANT inline constexpr
#define MI_THREAD
#define MI_BITS_AS(type, value) __builtin_bit_cast(type, value)

namespace mi {
namespace math = std;
}

#endif
