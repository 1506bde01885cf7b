"""MSL -> C++ for OpenCL (which has the same address spaces) -> checked LLVM IR -> x86-64."""

import functools
import re
import tempfile
from pathlib import Path

from tests.emulator.instrument import instrument
from tests.msl import translate as msl
from tests.msl.build import BUILD, CompileError, cached, digest, package_directory, zig
from tests.msl.scopes import statements

HERE = Path(__file__).parent
CACHE = BUILD / "emulator"
ENTRY_PREFIX = "kernel_"

_TARGET = ["-target", "x86_64-linux-gnu", "-mf16c", "-fPIC", "-O1"]
_FRONT_END = [
    *("-x", "clcpp", "-cl-std=clc++2021", "-cl-no-stdinc", "-cl-single-precision-constant"),
    *("-Xclang", "-cl-ext=-cl_khr_fp64,-__opencl_c_fp64,-__opencl_c_pipes"),
    *("-Xclang", "-cl-ext=-__opencl_c_device_enqueue"),
    *("-D__METAL_VERSION__=310", "-nostdinc", f"-I{HERE / 'include'}"),
    *("-flax-vector-conversions=none", "-ffp-contract=off", "-fdenormal-fp-math=preserve-sign"),
    *("-fwrapv", "-fno-strict-aliasing", "-ftrivial-auto-var-init=pattern"),
    *("-fsanitize=array-bounds,integer-divide-by-zero", "-fsanitize-trap=all"),
    *("-fno-sanitize-merge", "-fno-sanitize-debug-trap-reasons"),
    *("-Wno-unknown-attributes", "-Werror=return-type"),
    *("-Wimplicit-float-conversion", "-Wpre-c++17-compat", "-fno-caret-diagnostics"),
    *("-fdiagnostics-print-source-range-info", "-ferror-limit=0"),
    # Unoptimised IR holds exactly the accesses that the source makes, each with its address space.
    *("-Xclang", "-disable-llvm-passes", "-Xclang", "-ffake-address-space-map"),
    *("-gline-tables-only", "-S", "-emit-llvm"),
]
_ERROR_IN_METAL = re.compile(
    r".*warning: (implicit conversion .* to '[^']*(bfloat|__bf16)"
    r"|class template argument deduction|non-type template parameters declared with).*"
)
_RANGE = r"\{(\d+):(\d+)-(\d+):(\d+)\}"
# Valid Metal that OpenCL rejects over address spaces, and the function that mends each operand.
_MENDS = {
    rf"({_RANGE}{_RANGE}): error: incompatible operand types": "emu::copy",
    rf"({_RANGE}): error: .* object param.* expression of type '(?!.*__)": "emu::temporary",
}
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


def _qualify_method(scope, statement):
    """A method's object is `thread` by default in Metal, and generic in OpenCL."""
    is_function = scope.kind == "struct" and re.search(r"\)\s*(const\s*)?\{$", statement)
    if is_function and not re.search(rf"\b(static|friend)\b|\b{scope.name}\s*\(", statement):
        return statement[:-1] + " thread {"
    return statement


def _to_opencl(source):
    text = msl.translate(source, _open_kernel, _declare_threadgroup)
    # Unrolled, the checked accesses take several times as long to compile.
    text = text.replace("unroll(full)", "unroll(disable)")
    text = _VECTOR_CONSTRUCTOR.sub(r"emu::make_vector<\1>(", text)
    return "".join(_qualify_method(*statement) for statement in statements(text))


def _mend(text, errors):
    operands = {
        (function, *map(int, place))
        for pattern, function in _MENDS.items()
        for error in re.finditer(rf"<stdin>:\d+:\d+:{pattern}", errors)
        for place in re.findall(_RANGE, error[1])
    }
    insertions = []
    for function, line, column, end_line, end_column in operands:
        insertions += [(line, column, f"{function}("), (end_line, end_column, ")")]
    lines = text.split("\n")
    for line, column, addition in sorted(insertions, reverse=True):
        lines[line - 1] = lines[line - 1][: column - 1] + addition + lines[line - 1][column - 1 :]
    return "\n".join(lines)


def _front_end(text, retries=3):
    try:
        return zig("clang", *_TARGET, *_FRONT_END, "-", "-o", "-", stdin=text)
    except CompileError as error:
        mended = _mend(text, str(error))
        if mended == text or not retries:
            raise
        return _front_end(mended, retries - 1)


@functools.cache
def _toolchain_digest():
    files = [*HERE.glob("*.py"), *HERE.glob("include/*"), *HERE.glob("runtime/*")]
    files += Path(msl.__file__).parent.glob("*.py")
    zig_size = (package_directory("ziglang") / "zig").stat().st_size
    return digest(str(zig_size), *(file.read_text() for file in sorted(files)))


def _link(output, compile_command, *link_arguments, stdin=""):
    with tempfile.TemporaryDirectory() as directory:
        object_file = Path(directory) / "code.o"
        zig(*compile_command, "-c", "-o", object_file, stdin=stdin)
        zig("ld.lld", "-shared", "-Bsymbolic", object_file, *link_arguments, "-o", output)


@functools.cache
def build_runtime():
    path = CACHE / f"runtime-{_toolchain_digest()}.so"
    command = ["c++", *_TARGET, "-O2", "-g0", "-std=c++20", "-fno-exceptions", "-mno-red-zone"]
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
        front_end = _front_end(_to_opencl(source))
        if rejected := _ERROR_IN_METAL.search(front_end.stderr):
            raise CompileError(rejected[0].replace("warning:", "error:"))
        back_end = ["clang", *_TARGET, "-w", "-x", "ir", "-"]
        _link(output, back_end, build_runtime(), stdin=instrument(front_end.stdout))

    try:
        return cached(CACHE / f"{digest(_toolchain_digest(), source)}.so", make)
    except CompileError as error:
        message = re.sub(rf"(?m)^.*: warning: .*\n|({_RANGE})+:", "", str(error))
        raise CompileError(quote_lines(message, source)) from None
