"""Each thing that the emulator is meant to catch, in a kernel or plan that does it."""

import re

import numpy as np
import pytest

from tests.support.marks import METAL_TOOLING
from tools.emulator import CompileError, Emulator, Violation
from tools.emulator.samples import dispatch, inline, operand, reads, run, sample_source, writes

pytestmark = METAL_TOOLING

TEMPLATE = """
#include <metal_stdlib>
using namespace metal;
struct Pair {
  uint a, b;
  inline uint sum() const thread { return a + b; }
};
inline void increment(thread uint& x) { ++x; }
inline Pair sum_and_zero(Pair p) { return {p.sum(), 0}; }
inline void sync() { threadgroup_barrier(mem_flags::mem_threadgroup); }
inline void sync_device() { threadgroup_barrier(mem_flags::mem_device); }
#define ATOMIC(operation, ...) atomic_##operation##_explicit(__VA_ARGS__, memory_order_relaxed)
kernel void f(const device uint* in [[buffer(0)]], device uint* out [[buffer(1)]],
              device uint* scratch [[buffer(2)]], constant Pair& args [[buffer(3)]],
              uint group [[threadgroup_position_in_grid]],
              uint tid [[thread_index_in_threadgroup]]) {
  threadgroup uint shared[256];
  threadgroup atomic_uint counter;
  uint i = group * 256 + tid;
  BODY
}
"""
BINDINGS = [reads(0), writes(1), writes(2), inline(np.zeros(2, np.uint32))]


def run_body(body, operands=None, **changes):
    """Runs `body` in two threadgroups, with a word of each buffer for each thread."""
    operands = operands or list(np.zeros((2, 512), np.uint32))
    launch = dispatch("f", BINDINGS, (2, 1)) | changes
    return run(TEMPLATE.replace("BODY", body), [launch], operands, scratch=[2048])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("out[i] = in[i + 1];", "out of bounds: 4-byte read at byte 2048 of buffer 0"),
        ("out[int(i) - 1] = 0;", "out of bounds: 4-byte write at byte -4 of buffer 1"),
        ("uint unused = in[512];", "out of bounds"),
        ("scratch[i + 1] = 0;", "out of bounds"),
        ("out[i] = in[1ul << 60];", "wild pointer"),
        ("Pair p = ((const device Pair*)(in + 1))[255];", "out of bounds: 8-byte read"),
        ("if (i == 0) ((device Pair*)(out + 1))[255] = Pair{};", "out of bounds: 8-byte write"),
        ("*(shared + tid + 1) = 0;", "out of bounds: .* of threadgroup variable 0"),
        ("uint row[4] = {}; out[i] = row[tid];", "out of bounds: an array index"),
        ("ATOMIC(fetch_add, (device atomic_uint*)out + 512, 1);", "out of bounds"),
        ("out[i] = ((const device uint4*)(in + 2))->x;", "misaligned"),
        ("((device uint*)in)[i] = 0;", "write to an input"),
        ("out[i] = scratch[i];", "never written"),
        ("out[i] = shared[tid];", "never written"),
        ("*(device uchar*)(scratch + i) = 1; out[i] = scratch[i];", "never written"),
        ("Pair p = *(threadgroup Pair*)shared;", "never written"),
        ("ATOMIC(fetch_add, &counter, 1);", "never written"),
        ("shared[0] = tid;", "race with a write"),
        ("shared[tid] = 1; sync(); out[i] = shared[0]; if (tid == 0) shared[0] = 2;", "race"),
        ("shared[tid] = 1; simd_sum(1); out[i] = shared[tid ^ 1];", "race"),
        ("shared[tid] = 1; sync_device(); out[i] = shared[tid ^ 1];", "race"),
        (
            "shared[tid] = 1; simdgroup_barrier(mem_flags::mem_threadgroup);"
            "out[i] = shared[tid ^ 32];",
            "race|never written",
        ),
        ("out[i] = 1; sync(); scratch[i] = out[i ^ 1];", "race with a write"),
        ("out[group] = tid;", "race: threads write different values"),
        ("out[i] = 1; sync_device(); scratch[i] = out[i ^ 256];", "race with another threadgroup"),
        ("if (tid == 9) return; sync();", "divergent barrier: .* thread 9 has returned"),
        ("if (tid < 32) { sync(); } else { sync(); }", "divergent barrier: .* elsewhere"),
        ("if (tid != 9) simd_sum(tid);", "divergent simd call"),
        ("out[i] = tid % 2 ? simd_sum(1) : simd_sum(2);", "divergent simd call"),
        ("simd_shuffle_up(tid, tid % 2);", "divergent simd call: .* another argument"),
        ("simd_shuffle(tid, tid);", "shuffle from lane"),
        ("while (!ATOMIC(load, (device atomic_uint*)out) && tid == 0) {}", "waits for another"),
        ("out[i] = tid / args.a;", "division by zero"),
        ("out[i] = INT_MAX + int(tid);", "signed integer overflow"),
        ("out[i] = long(tid) * (1l << 62);", "signed integer overflow"),
        ("out[i] = (int(tid) - 1) % 4;", "% with a negative operand"),
        ("out[i] = long(tid) % -4;", "% with a negative operand"),
        ("threadgroup uint large[8000];", "bytes of threadgroup memory"),
    ],
)
def test_wrong_kernel_is_caught(body, cause):
    with pytest.raises(Violation, match=f"^f in sample: .*({cause})"):
        run_body(body)


@pytest.mark.parametrize(
    "body",
    [
        "shared[tid] = 1; sync(); out[i] = shared[tid ^ 32];",
        "shared[tid] = 1; simdgroup_barrier(mem_flags::mem_threadgroup); out[i] = shared[tid ^ 1];",
        "scratch[i] = 1; sync_device(); out[i] = scratch[i ^ 32];",
        "uint old = out[i ^ 32]; sync(); out[i] = old + 1;",
        "out[tid] = out[tid + 256] = 1;",
    ],
)
def test_synchronised_kernel_is_accepted(body):
    values, out = np.zeros((2, 512), np.uint32)
    run_body(body, [values, out])
    assert (out == 1).all()


def test_message_quotes_the_line_at_fault():
    with pytest.raises(Violation, match=r"line 21\)\n +out\[i\] = in\[512\];$"):
        run_body("\nout[i] = in[512];")


def test_races_and_inputs_are_tracked_through_aliases():
    values = np.zeros(512, np.uint32)
    with pytest.raises(Violation, match="race"):
        run_body("out[i] = in[i ^ 1];", [values, values])
    with pytest.raises(Violation, match="write to an input"):
        run_body("((device uint*)in)[i] = 0;", [values, values])


def test_alignment_is_judged_on_the_buffer_offset():
    values, out = np.zeros((2, 512), np.uint32)
    with pytest.raises(Violation, match="misaligned"):
        run_body("uint4 v = *(const device uint4*)in;", [operand(values, buffer_offset=8), out])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"kernel": "g"}, "no such kernel"),
        ({"threads": 2048}, "2048 threads"),
        ({"groups": [0, 1]}, "a grid of"),
        ({"groups": [2**24, 1]}, "a grid of"),
        ({"bindings": BINDINGS * 8}, "32 bindings"),
        ({"bindings": BINDINGS[:3]}, "nothing is bound to `args`"),
        ({"bindings": [reads(0), reads(1), *BINDINGS[2:]]}, "`out` is not const"),
        ({"bindings": [reads(3), *BINDINGS[1:]]}, "slot 3"),
        ({"bindings": [reads(0, -4), *BINDINGS[1:]]}, "before the start"),
        ({"bindings": [reads(0), inline(np.zeros(512)), *BINDINGS[2:]]}, "write to an input"),
        ({"bindings": [*BINDINGS[:3], inline(np.uint32(0))]}, "has 4 bytes, but needs 8"),
        ({"bindings": [*BINDINGS[:3], inline(np.zeros(513))]}, "4104 inline bytes"),
    ],
)
def test_wrong_plan_is_caught(changes, cause):
    with pytest.raises(Violation, match=cause):
        run_body("out[i] = in[i];", **changes)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("out[i] = missing;", "undeclared identifier 'missing'"),
        ("threadgroup uint* p = out;", "cannot initialize"),
        ("increment(out[i]);", "no matching function"),
        ("uint* p = out; *p = 1;", "used as `thread` memory"),
        ("out[i] = ((const device Pair*)in)->sum();", "'this' argument"),
        ("Pair a = {}; Pair b = tid ? a : sum_and_zero(a);", "incompatible operand types"),
        ("struct S { uint n; void f() { increment(n); } };", "no matching function"),
        ("threadgroup uint a[2], b[2];", "declare one threadgroup variable"),
        ("float x = i; bfloat y = x;", "implicit conversion"),
        ("uint vertex = 0;", "Metal reserves this word"),
        ("double x = 1;", "double"),
        ("simd_shuffle(true, 0);", "no matching function"),
        ("simd_shuffle(1l, 0);", "no matching function"),
        ("simd_shuffle(bfloat(1), 0);", "no matching function"),
        ("simd_shuffle(Pair{}, 0);", "no matching function"),
        ("simd_sum(1ul);", "no matching function"),
        ("min(tid, 1);", "ambiguous"),
        ("isnan(bfloat(1));", "deleted"),
        ("as_type<ulong>(tid);", "size"),
        ("uint votes = simd_ballot(true);", "no viable conversion"),
        ("uint count = counter;", "no viable conversion"),
    ],
)
def test_invalid_metal_does_not_compile(body, message):
    with pytest.raises(CompileError, match=message):
        Emulator(lambda _: TEMPLATE.replace("BODY", body)).compile("sample")


def deletions():
    source = sample_source("reduce:uint")
    guard = r"threadgroup_barrier\(.*\)|i < size|lane < kThreads / 32|lane == 0"
    for match in re.finditer(guard, source):
        mutant = source[: match.start()] + "true" + source[match.end() :]
        yield pytest.param(mutant, id=f"{match[0][:19]}@{match.start()}")


@pytest.mark.parametrize("mutant", list(deletions()))
def test_deleting_any_barrier_or_guard_is_caught_under_every_seed(mutant):
    bindings = [reads(0), writes(1), inline(np.uint32(200))]
    launches = [dispatch("sum", bindings), dispatch("histogram", bindings)]
    for seed in range(10):
        with pytest.raises(Violation):
            run(mutant, launches, [np.ones(200, np.uint32), np.zeros(256, np.uint32)], seed=seed)
