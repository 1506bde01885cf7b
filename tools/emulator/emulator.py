"""Executes launch plans."""

import ctypes
import functools
import random
import struct
from typing import NamedTuple

from tools.emulator.compiler import ENTRY_PREFIX, build_library, build_runtime, quote_lines
from tools.msl.build import CompileError, parallel_map, shipped_source
from tools.msl.translate import find_kernels

MAX_BUFFERS = 31
MAX_INLINE_BYTES = 4096
MAX_THREADS = 1024
SIMD_WIDTH = 32
POISON = 0xFF

# These mirror Binding in runtime/memory.h and Launch in runtime/runtime.cpp.
_BINDING = struct.Struct("6q")
_LAUNCH = struct.Struct("6Q")


class Violation(Exception):
    """A plan or a kernel did something that Metal forbids or leaves undefined."""


class Counts(NamedTuple):
    """What a plan cost. The fields after the first two follow Counter in runtime/counters.h.

    Simd calls count once for each simdgroup, and arithmetic once for each thread, as the source
    spells it: a compiler may hoist or fold some. Bytes are those of device memory, without the
    `constant` arguments.
    """

    dispatches: int
    threadgroups: int
    computed_shuffles: int  # simd_shuffle, whose lanes each name another
    fixed_shuffles: int  # shifts, butterflies and broadcasts
    simd_folds: int  # prefix sums, reductions and votes
    wide_divisions: int  # with an operand of 64 bits, unless a shift would do
    wide_multiplications: int  # likewise
    bytes_read: int
    bytes_written: int


class _Library(NamedTuple):
    source: str
    kernels: dict
    entries: dict


class _Scratch:
    def __init__(self, size):
        # The second half records which bytes of the first have been written.
        self.memory = bytearray(2 * size + 1)
        address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        ctypes.memset(address, POISON, size)
        self.slot = (address, 0, size, 0, address + size)


@functools.cache
def _runtime():
    # PyDLL keeps the GIL, which guards the runtime's global state.
    runtime = ctypes.PyDLL(str(build_runtime()))
    runtime.emu_dispatch.restype = ctypes.c_char_p
    return runtime


def _check_dispatch(dispatch, kernel):
    groups, threads, bindings = dispatch["groups"], dispatch["threads"], dispatch["bindings"]
    if not 0 < threads <= MAX_THREADS or threads % SIMD_WIDTH:
        raise Violation(f"a threadgroup of {threads} threads")
    if min(groups) < 1 or max(groups[0] * threads, groups[1]) >= 2**32:
        raise Violation(f"a grid of {groups} threadgroups")
    if len(bindings) > MAX_BUFFERS:
        raise Violation(f"{len(bindings)} bindings, where Metal allows {MAX_BUFFERS}")
    for buffer in kernel.buffers:
        if buffer.index >= len(bindings):
            raise Violation(f"nothing is bound to `{buffer.name}`")
        binding = bindings[buffer.index]
        if "slot" in binding and not binding["write"] and buffer.is_writable:
            raise Violation(f"`{buffer.name}` is not const, but is bound as an input")


def _pack_binding(binding, slots, keep_alive):
    if "bytes" in binding:
        data = bytes.fromhex(binding["bytes"])
        if not 0 < len(data) <= MAX_INLINE_BYTES:
            raise Violation(f"{len(data)} inline bytes, where Metal allows 1 to {MAX_INLINE_BYTES}")
        keep_alive.append(pointer := ctypes.c_char_p(data))
        return _BINDING.pack(ctypes.c_void_p.from_buffer(pointer).value, 0, len(data), 0, 0, -1)
    if not 0 <= binding["slot"] < len(slots):
        raise Violation(f"slot {binding['slot']} is bound, but there are {len(slots)}")
    address, low, high, start, written = slots[binding["slot"]]
    bound_at = start + binding["offset"]
    if bound_at < 0:
        raise Violation(f"slot {binding['slot']} is bound before the start of its buffer")
    return _BINDING.pack(
        address - start, start + low, start + high, bound_at, written, binding["write"]
    )


class Emulator:
    def __init__(self, source_of=shipped_source, seed=0):
        self._source_of = source_of
        self._random = random.Random(seed)
        self._libraries = {}

    def compile(self, library):
        if library not in self._libraries:
            source = self._source_of(library)
            _runtime()
            try:
                kernels = find_kernels(source)
                code = ctypes.CDLL(str(build_library(source)))
            except (CompileError, OSError) as error:
                raise CompileError(f"{library}: {error}") from None
            entries = {
                name: ctypes.cast(code[ENTRY_PREFIX + name], ctypes.c_void_p).value
                for name in kernels
                if hasattr(code, ENTRY_PREFIX + name)  # It may be under an #if.
            }
            self._libraries[library] = _Library(source, kernels, entries)
        return self._libraries[library]

    def compile_all(self, libraries):
        _runtime()
        parallel_map(self.compile, libraries)

    def run(self, plan, operands):
        """Runs `plan` on host memory.

        An operand is `(address, low, high, buffer_offset)`: the bytes from `address + low` up to
        `address + high` are valid, and `address` is `buffer_offset` bytes into an aligned buffer.
        """
        scratch = [_Scratch(size) for size in plan["scratch"]]
        slots = [(*operand, 0) for operand in operands] + [buffer.slot for buffer in scratch]
        costs = (ctypes.c_uint64 * len(Counts._fields[2:]))()
        threadgroups = 0
        for dispatch in plan["dispatches"]:
            library = self.compile(dispatch["library"])
            try:
                self._dispatch(library, dispatch, slots, costs)
            except Violation as error:
                cause = quote_lines(str(error), library.source)
                raise Violation(f"{dispatch['kernel']} in {dispatch['library']}: {cause}") from None
            threadgroups += dispatch["groups"][0] * dispatch["groups"][1]
        return Counts(len(plan["dispatches"]), threadgroups, *costs)

    def _dispatch(self, library, dispatch, slots, costs):
        name = dispatch["kernel"]
        if name not in library.entries:
            raise Violation("no such kernel")
        _check_dispatch(dispatch, library.kernels[name])
        keep_alive = []
        bindings = [_pack_binding(binding, slots, keep_alive) for binding in dispatch["bindings"]]
        launch = _LAUNCH.pack(
            library.entries[name],
            *dispatch["groups"],
            dispatch["threads"],
            len(bindings),
            self._random.getrandbits(64),
        )
        if message := _runtime().emu_dispatch(launch, b"".join(bindings), costs):
            raise Violation(message.decode())
