"""Executes launch plans on an NVIDIA GPU, through CuPy."""

import cupy
import numpy as np

from tools.cuda.compile import compile_libraries, symbol
from tools.msl.build import shipped_source

MAX_GRID_ROWS = 65535


def _by_value(data):
    """CuPy passes a one-element structured array as a struct."""
    return np.frombuffer(bytearray(data), dtype=[("bytes", np.uint8, (len(data),))])


class PreparedPlan:
    """Call it to launch the plan on CuPy's current stream. It owns the plan's scratch memory."""

    def __init__(self):
        self.allocations = []
        self.launches = []

    def allocate(self, size):
        # Not from CuPy's pool, inside which compute-sanitizer could not see an overrun.
        self.allocations.append(cupy.cuda.Memory(max(size, 1)))
        return self.allocations[-1].ptr

    def upload(self, data):
        address, host = self.allocate(len(data)), np.frombuffer(data, np.uint8)
        runtime = cupy.cuda.runtime
        runtime.memcpy(address, host.ctypes.data, len(data), runtime.memcpyHostToDevice)
        runtime.deviceSynchronize()
        return address

    def argument(self, buffer, binding, slots):
        if buffer.is_reference:
            return _by_value(bytes.fromhex(binding["bytes"]))
        if "bytes" in binding:
            return np.uint64(self.upload(bytes.fromhex(binding["bytes"])))
        return np.uint64(slots[binding["slot"]] + binding["offset"])

    def __call__(self):
        for function, grid, block, arguments in self.launches:
            function(grid, block, arguments)


class CudaExecutor:
    def __init__(self, source_of=shipped_source):
        self._source_of = source_of
        self._architecture = f"sm_{cupy.cuda.Device().compute_capability}"
        self._compiled = {}
        self._modules = {}

    def compile_all(self, libraries):
        missing = [library for library in libraries if library not in self._compiled]
        self._compiled |= compile_libraries(missing, self._source_of, self._architecture)

    def prepare(self, plan, operands):
        """`operands` are the device addresses of each array's first element."""
        self.compile_all(dispatch["library"] for dispatch in plan["dispatches"])
        prepared = PreparedPlan()
        slots = [*operands, *map(prepared.allocate, plan["scratch"])]
        for dispatch in plan["dispatches"]:
            function, kernel = self._load(dispatch["library"], dispatch["kernel"])
            bindings = dispatch["bindings"]
            arguments = [prepared.argument(b, bindings[b.index], slots) for b in kernel.buffers]
            columns, rows = dispatch["groups"]
            for first_row in range(0, rows, MAX_GRID_ROWS):
                grid = (columns, min(rows - first_row, MAX_GRID_ROWS))
                slab = _by_value(np.array([first_row, rows], np.uint32).tobytes())
                prepared.launches.append(
                    (function, grid, (dispatch["threads"],), (*arguments, slab))
                )
        return prepared

    def _load(self, library, name):
        path, kernels = self._compiled[library]
        if path not in self._modules:
            self._modules[path] = cupy.RawModule(path=str(path))
        # This loads the module now, and not during the capture of a graph.
        return self._modules[path].get_function(symbol(library, name)), kernels[name]
