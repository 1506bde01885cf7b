"""The shipped kernels use only what Apple's compiler is known to accept, and the lint can fail."""

import pytest

from mlx_indexing import _ext
from mlx_indexing._metal_sources import library_source
from tests.support.marks import METAL_TOOLING, NEEDS_NEWEST_KERNELS
from tools.msl.lint import lint, problems_in
from tools.msl.lint.evidence import EVIDENCE
from tools.msl.lint.mlx_kernels import kernel_folder, mlx_constructs, mlx_source
from tools.msl.lint.survey import Survey

pytestmark = METAL_TOOLING


@NEEDS_NEWEST_KERNELS
def test_shipped_libraries_are_clean_and_need_all_the_evidence():
    problems, used = {}, set()
    for library in _ext.metal_libraries():
        survey = Survey(library_source(library))
        used |= survey.constructs
        for problem in problems_in(survey):
            problems.setdefault(problem, library)
    assert not problems, "\n".join(f"{library}: {text}" for text, library in problems.items())
    assert set().union(*EVIDENCE.values()) == used - mlx_constructs()


def test_mlx_is_no_witness_for_its_internals_or_for_metal_4():
    internals = (kernel_folder() / "steel/utils/integral_constant.h").read_text("utf-8")
    metal_4 = (kernel_folder() / "steel/gemm/nax.h").read_text("utf-8")
    for text, word in ((internals, "noexcept"), (metal_4, "MetalPerformancePrimitives")):
        assert word in text
        assert word not in mlx_source()


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        # What the specification leaves out.
        ("struct A {}; struct B : A {};", "base class: struct A {}; struct B : A {};"),
        ("template <typename T> struct B : T {};", "base class"),
        ("int f() { auto g = [&](int x) { return x; }; return g(1); }", "LambdaExpr"),
        ("void f() { goto end; end:; }", "GotoStmt"),
        ("void f() noexcept {}", "keyword noexcept"),
        ("struct S { virtual void f() thread; };", "keyword virtual"),
        ("void f() { throw 1; }", "keyword throw"),
        ("float f(double x) { return x; }", "keyword double"),
        ("long f(long long x) { return x; }", "keyword long long"),
        ("long f() { return 1ULL; }", "suffix ull"),
        # The library.
        ("float f(float x) { return metal::erfinv(x); }", "no member named 'erfinv'"),
        ("int f() { return std::min(1, 2); }", "undeclared identifier 'std'"),
        ("uint f(uint x) { return metal::clz(x); }", "library name clz"),
        ("template <typename T> T f(T x) { return metal::clz(x); }", "library name clz"),
        ("float f(float x) { return metal::precise::trunc(x); }", "library name precise::trunc"),
        ("void f(long3 x) {}", "library name long3"),
        ("int f(int x) { return __builtin_clz(x); }", "keyword __builtin_clz"),
        ("int f(bool x) { return as_type<char>(x); }", "as_type does not take bool"),
        ("int f(int vertex) { return vertex; }", "Metal reserves this word"),
        ("struct complex { float re, im; };", "does not compile"),
        # What nobody thought of forbidding. Some of it may well be valid.
        ("void f(int n) { do { --n; } while (n > 0); }", "DoStmt"),
        ("int f(int x) { return x ?: 1; }", "BinaryConditionalOperator"),
        ("int f(int x) { if (int y = x) return y; return 0; }", "IfStmt: has_var"),
        ("void f(int x) { x %= 3; }", "CompoundAssignOperator: '%='"),
        ("bool f(float x) { return x; }", "ImplicitCastExpr: FloatingToBoolean"),
        ("struct S { int a : 3; };", "does not compile"),
        ("struct S { int a; }; int f(int S::*m) { return 0; }", "no address space"),
        ("struct S {}; S operator<<(S a, S) { return a; }", "operator<< in namespace"),
        ("struct S { thread int* p; };", "FieldDecl of type thread T *"),
        ("struct S { int a; }; S f(constant S& s) { return s; }", "does not compile"),
        ("void f(thread int&& x) {}", "ParmVarDecl of type thread T &&"),
        ("namespace a::b {}", "nested namespace definition"),
        ("namespace a = metal;", "NamespaceAliasDecl"),
        ("template <auto n> struct S {};", "declared with 'auto'"),
        ("template <class T> struct S { S(T) thread; }; void f() { S s(1); }", "deduction"),
        ("struct S { int a; }; S f() { return {.a = 1}; }", "designated initializers"),
        ("[[nodiscard]] int f();", "attribute nodiscard"),
        ("__attribute__((unheard_of)) int f();", "attribute unheard_of"),
        ("#pragma METAL internals : enable", "#pragma METAL internals"),
        ("int f() { return 0b1; }", "prefix 0b"),
        # Address spaces.
        ("void f(float* p) {}", "no address space"),
        ("template <typename T> void f(const T& x) {}", "no address space"),
        ("void f(device int* a) { device int *b, c; int* d; }", "no address space"),
        ("void f(int (&row)[4]) {}", "no address space"),
        ("int f(device int* p) { return *(int*)p; }", "no address space"),
        ("struct S { const int* p; };", "no address space"),
        ("struct S { int f() const { return 1; } };", "no address space"),
        ("#define REF(T) T&\nvoid f(REF(int) x) {}", "no address space"),
        ("constexpr int kSize = 4;", "not `constant`"),
        ("namespace mi { const float table[2] = {1, 2}; }", "not `constant`"),
        ("template <typename T> constexpr bool kWide = sizeof(T) > 4;", "not `constant`"),
        ("struct S { static constexpr int kSize = 4; };", "not `constant`"),
        ("int f() { static int calls; return ++calls; }", "static local"),
        ("void f() { threadgroup int shared[4]; }", "non-kernel function variable"),
        (
            "template <typename T> void f() { threadgroup T x; } void g() { f<int>(); }",
            "non-kernel",
        ),
        # MLX hands Apple's compiler one string.
        ('#include "other.h"', '#include "other.h"'),
        ("// caf\u00e9", "not ASCII"),
    ],
)
def test_lint_rejects(source, problem):
    problems = lint(source)
    assert any(problem in found for found in problems), problems


@pytest.mark.parametrize(
    "source",
    [
        "inline int f(int a, int b) { return a * b & (a && b); }",
        "inline int f(device const int* p, thread int (&row)[4]) { return *p * row[0]; }",
        "struct S { static int f() { return k; } static constexpr constant int k = 1; };",
        "struct S { int n; int f() const thread { return n; } };",
        "template <int n> int f() { if constexpr (n > 0) return 1; else return 0; }",
        "kernel void f(device int* a [[buffer(0)]]) { threadgroup int b[4]; *a = b[0]; }",
        "#ifndef __METAL_VERSION__\n#include <cmath>\ndouble x;\n#endif",
        '// A double, or a new int* p.\nstatic_assert(true, "goto 1LL");',
    ],
)
def test_lint_accepts(source):
    assert lint(source) == []


def test_a_problem_quotes_its_own_line():
    source = "void f(device int* a) {\n  *a = 1;\n  do {\n  } while (*a);\n}\n"
    assert lint(source) == [
        "not known to build: DoStmt: do {",
        "not known to build: keyword do: do {",
    ]
