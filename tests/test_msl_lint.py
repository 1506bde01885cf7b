"""The shipped kernels keep to Metal 3.1, and the lint that says so can fail."""

import pytest

import metal_kernels
from tests.emulator.samples import SAMPLE_LIBRARIES, sample_source
from tests.msl.lint import lint
from tests.msl.marks import METAL_TOOLING

pytestmark = METAL_TOOLING


@pytest.mark.parametrize("library", metal_kernels.LIBRARIES)
def test_shipped_library_is_clean(library):
    assert lint(metal_kernels.library_source(library)) == []


@pytest.mark.parametrize("library", SAMPLE_LIBRARIES)
def test_sample_library_is_clean(library):
    assert lint(sample_source(library)) == []


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("inline void f(float* p) {}", "address space"),
        ("inline void f(const Pair<int, Box<T>>& p) {}", "address space"),
        ("inline void f(device int* a, int *b) {}", "address space"),
        ("inline void f(int (&row)[4]) {}", "address space"),
        ("inline int f(device char* p) { return *reinterpret_cast<int*>(p); }", "address space"),
        ("struct S { const int* p; };", "address space"),
        ("#define REF(T) T&\ninline void f(REF(int) x) {}", "address space"),
        ("constexpr int kSize = 4;", "must be `constant`"),
        ("namespace mi { const float table[2] = {1, 2}; }", "must be `constant`"),
        ("template <typename T> constexpr bool kWide = sizeof(T) > 4;", "must be `constant`"),
        ("struct S { static constexpr int kSize = 4; };", "must be `constant`"),
        ("inline int f() { static int calls; return ++calls; }", "static local"),
        ("inline void f() { threadgroup int shared[4]; }", "declared in a kernel"),
        ("inline float f(double x) { return x; }", "double"),
        ("inline long f() { return 1ULL; }", "long long"),
        ("inline long f(long long x) { return x; }", "long long"),
        ("inline int f() { auto g = [&](int x) { return x; }; return g(1); }", "lambdas"),
        ("inline void f() { goto end; end:; }", "C++ feature"),
        ("inline int f() { return std::min(1, 2); }", "C++ feature"),
        ("inline int f(int vertex) { return vertex; }", "reserves"),
        ("inline int f(int x) { return simd_shuffle_and_fill_up(x, 0, 1); }", "Apple GPU"),
        ("inline int f(int x) { return __builtin_clz(x); }", "built-in"),
        ('#include "other.h"', "self-contained"),
        ("// caf\u00e9", "ASCII"),
    ],
)
def test_lint_rejects(source, problem):
    assert any(problem in found for found in lint(source))


@pytest.mark.parametrize(
    "source",
    [
        "inline int f(int a, int b) { return a * b & (a && b); }",
        "inline int f(device const int* p, thread int (&row)[4]) { return *p * row[0]; }",
        "struct S { int n; static inline int f() { return 1; } static constexpr constant int k; };",
        "#ifndef __METAL_VERSION__\n#include <cmath>\ndouble x;\n#endif",
        "// A double, or a new pointer such as int* p.",
    ],
)
def test_lint_accepts(source):
    assert lint(source) == []
