"""MSL -> C++ for OpenCL (which has the same address spaces) -> checked LLVM IR -> x86-64."""

import functools
import re
import tempfile
from pathlib import Path

from tools.emulator.instrument import instrument
from tools.msl import translate as msl
from tools.msl.build import BUILD, CompileError, cached, digest, package_directory, zig

HERE = Path(__file__).parent
STAND_IN = HERE / "include"
CACHE = BUILD / "emulator"
ENTRY_PREFIX = "kernel_"

TARGET = ["-target", "x86_64-linux-gnu", "-mf16c", "-fPIC", "-O1"]
AS_OPENCL = [
    *("-x", "clcpp", "-cl-std=clc++2021", "-cl-no-stdinc", "-cl-single-precision-constant"),
    *("-Xclang", "-cl-ext=-cl_khr_fp64,-__opencl_c_fp64,-__opencl_c_pipes"),
    *("-Xclang", "-cl-ext=-__opencl_c_device_enqueue"),
    *("-D__METAL_VERSION__=310", "-nostdinc", f"-I{STAND_IN}", "-flax-vector-conversions=none"),
    *("-Wno-unknown-attributes", "-fno-caret-diagnostics", "-ferror-limit=0"),
]
_FRONT_END = [
    *AS_OPENCL,
    # As in Metal's safe math mode.
    *("-ffp-contract=on", "-fdenormal-fp-math=preserve-sign"),
    *("-fwrapv-pointer", "-fno-strict-aliasing", "-ftrivial-auto-var-init=pattern"),
    "-fsanitize=array-bounds,integer-divide-by-zero,signed-integer-overflow",
    "-fsanitize-trap=all",
    *("-fno-sanitize-merge", "-fno-sanitize-debug-trap-reasons"),
    *("-Werror=return-type", "-Wimplicit-float-conversion"),
    # Unoptimised IR holds exactly the accesses that the source makes, each with its address space.
    *("-Xclang", "-disable-llvm-passes", "-Xclang", "-ffake-address-space-map"),
    *("-gline-tables-only", "-S", "-emit-llvm"),
]
_ERROR_IN_METAL = re.compile(r".*warning: implicit conversion .* to '[^']*(bfloat|__bf16).*")
_VECTOR_CONSTRUCTOR = re.compile(
    r"\b((?:u?(?:char|short|int|long)|half|float)[234])\((?=[^()]|\()"
    r"(?![*&]\w*\)\[)"  # `uint4(&row)[2]` declares a reference.
)


def _open_kernel(kernel):
    text = f'extern "C" void {ENTRY_PREFIX}{kernel.name}() {{'
    for buffer in kernel.buffers:
        size = f"sizeof({buffer.pointee})" if buffer.is_reference else "0"
        pointer = f"({buffer.pointee}*)emu_buffer({buffer.index}, {size})"
        text += f" {buffer.type} {buffer.name} = {'*' * buffer.is_reference}{pointer};"
    return text


def _declare_threadgroup(type_, name, extents):
    alias = f"{name}_storage"
    return (
        f"typedef {type_} {alias}{extents}; threadgroup {alias}& {name} = "
        f"*(threadgroup {alias}*)emu_threadgroup(__COUNTER__, sizeof({alias}));"
    )


def replace_vector_constructors(text):
    """C++ for OpenCL has no `uint2(1, 2)`."""
    return _VECTOR_CONSTRUCTOR.sub(r"emu::make_vector<\1>(", text)


def _to_opencl(source):
    text = msl.translate(source, _open_kernel, _declare_threadgroup)
    # Unrolled, the checked accesses take several times as long to compile.
    return replace_vector_constructors(text.replace("unroll(full)", "unroll(disable)"))


def _fused(ir):
    """Takes every contraction that the source allows, as an Apple GPU does and x86-64 may not."""
    return re.sub(r"(?m)^declare .*@llvm\.fmuladd.*", "", ir).replace("@llvm.fmuladd", "@llvm.fma")


@functools.cache
def toolchain_digest():
    files = [*HERE.glob("*.py"), *HERE.glob("include/*"), *HERE.glob("runtime/*")]
    files.append(Path(msl.__file__))
    zig_size = (package_directory("ziglang") / "zig").stat().st_size
    return digest(str(zig_size), *(file.read_text() for file in sorted(files)))


def _link(output, compile_command, *link_arguments, stdin=""):
    with tempfile.TemporaryDirectory() as directory:
        object_file = Path(directory) / "code.o"
        zig(*compile_command, "-c", "-o", object_file, stdin=stdin)
        zig("ld.lld", "-shared", "-Bsymbolic", object_file, *link_arguments, "-o", output)


@functools.cache
def build_runtime():
    path = CACHE / f"runtime-{toolchain_digest()}.so"
    command = ["c++", *TARGET, "-O2", "-g0", "-std=c++20", "-fno-exceptions", "-mno-red-zone"]
    command += ["-fvisibility=hidden", HERE / "runtime" / "runtime.cpp"]
    return cached(path, lambda output: _link(output, command, "-soname", path.name))


def quote_lines(message, source):
    """Follows each line of `message` that names a place in `source` with the text there."""
    lines = source.splitlines()
    return re.sub(
        r"(?m)^.*?(?:<stdin>:|\bline )([1-9]\d*).*$",
        lambda match: f"{match[0]}\n    {lines[min(int(match[1]), len(lines)) - 1].strip()}",
        message,
    )


def build_library(source):
    """The path of a shared library, which can be loaded once the runtime has been."""

    def make(output):
        front_end = zig("clang", *TARGET, *_FRONT_END, "-", "-o", "-", stdin=_to_opencl(source))
        if rejected := _ERROR_IN_METAL.search(front_end.stderr):
            raise CompileError(rejected[0].replace("warning:", "error:"))
        back_end = ["clang", *TARGET, "-w", "-x", "ir", "-"]
        _link(output, back_end, build_runtime(), stdin=instrument(_fused(front_end.stdout)))

    try:
        return cached(CACHE / f"{digest(toolchain_digest(), source)}.so", make)
    except CompileError as error:
        message = re.sub(r"(?m)^.*: warning: .*\n", "", str(error))
        raise CompileError(quote_lines(message, source)) from None
