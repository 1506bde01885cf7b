"""Every Metal library also compiles as CUDA. No GPU is needed."""

import re

import pytest

from mlx_indexing import _ext
from mlx_indexing._metal_sources import library_source
from tools.cuda.compile import NVCC, compile_libraries, compile_unit, symbol
from tools.emulator.samples import SAMPLE_LIBRARIES, sample_source
from tools.msl.build import CompileError

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(NVCC is None, reason="nvcc is not installed")]


@pytest.mark.parametrize(
    ("libraries", "source_of"),
    [(_ext.metal_libraries(), library_source), (SAMPLE_LIBRARIES, sample_source)],
    ids=["shipped", "samples"],
)
def test_every_kernel_compiles_for_sm_90(libraries, source_of):
    compiled = compile_libraries(libraries, source_of, "sm_90")
    for library in libraries:
        cubin = compiled[library].path.read_bytes()
        assert compiled[library].kernels
        for kernel in compiled[library].kernels:
            assert f".text.{symbol(library, kernel)}\0".encode() in cubin


@pytest.fixture(scope="module")
def ptx():
    text = compile_unit({"language": sample_source("language")}, output="ptx").read_text()
    entries = re.findall(r"\.entry (\w+)(.*?)^}", text, re.M | re.S)
    return lambda kernel: dict(entries)[symbol("language", kernel)]


def test_uint4_moves_are_16_bytes_wide(ptx):
    accesses = re.findall(r"\b(ld|st)\.global(?:\.nc)?\.(\S+)", ptx("copy_wide"))
    assert [access for access, _ in accesses] == ["ld", "st"]
    assert all(re.fullmatch(r"v4\.[ub]32|v2\.[ub]64", width) for _, width in accesses)


def test_arguments_are_read_in_place(ptx):
    assert re.search(r"\.param \.align 8 \.b8 \w+\[24\]", ptx("structs"))
    assert ".local" not in ptx("structs")


def test_arithmetic_flushes_subnormals_and_is_not_contracted(ptx):
    assert "mul.rn.ftz.f32" in ptx("math")


def test_a_helper_that_is_not_inline_is_an_error():
    source = "int one() { return 1; } kernel void f(device int* a [[buffer(0)]]) { *a = one(); }"
    with pytest.raises(CompileError, match="__host__ function"):
        compile_unit({"wrong": source})
