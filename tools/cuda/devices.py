"""Where plans run: an NVIDIA GPU, or the Metal emulator in its place.

A device allocates memory, whose `ptr` is aligned; copies between addresses, target first; and
prepares a plan, given the address of each operand's first element, as a function that launches it.
"""

import ctypes
import weakref

from mlx_indexing import _ext
from tools.stand_ins import ALIGNMENT, shared_emulator


def has_gpu():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):  # The second means no driver or no card.
        return False


class CudaDevice:
    def __init__(self):
        import cupy

        from tools.cuda.executor import CudaExecutor

        self._cuda, self._executor = cupy.cuda, CudaExecutor()
        self.name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
        self._executor.compile_all(_ext.metal_libraries())

    def compile(self, library):
        self._executor.compile_all([library])

    def allocate(self, size):
        # Not from CuPy's pool, inside which compute-sanitizer could not see an overrun.
        return self._cuda.Memory(size)

    def upload(self, target, source, size):
        runtime = self._cuda.runtime
        runtime.memcpy(target, source, size, runtime.memcpyHostToDevice)
        runtime.deviceSynchronize()

    def download(self, target, source, size):
        runtime = self._cuda.runtime
        runtime.deviceSynchronize()
        runtime.memcpy(target, source, size, runtime.memcpyDeviceToHost)

    def prepare(self, plan, addresses):
        return self._executor.prepare(plan, addresses)


class _HostMemory:
    def __init__(self, size):
        self._buffer = ctypes.create_string_buffer(size + ALIGNMENT)
        start = ctypes.addressof(self._buffer)
        self.ptr, self.size = start + -start % ALIGNMENT, size


class EmulatedDevice:
    """Its memory is apart from MLX's, so a wrong copy shows as it would on a GPU."""

    name = "the Metal emulator"

    def __init__(self):
        self._allocations = weakref.WeakSet()

    def compile(self, library):
        shared_emulator().compile(library)

    def allocate(self, size):
        self._allocations.add(memory := _HostMemory(size))
        return memory

    def upload(self, target, source, size):
        ctypes.memmove(target, source, size)

    download = upload

    def prepare(self, plan, addresses):
        operands = [self._operand_at(address) for address in addresses]
        return lambda: shared_emulator().run(plan, operands)

    def _operand_at(self, address):
        """As on a GPU, a kernel may touch the whole allocation that holds the address."""
        for memory in self._allocations:
            if 0 <= (offset := address - memory.ptr) < memory.size:
                return address, -offset, memory.size - offset, offset
        return 0, 0, 0, 0
