"""The places where a fault that a kernel has found is raised: wherever values leave MLX."""

import atexit
import sys

import mlx.core as mx

from mlx_indexing._native import ext

_READING_METHODS = ("item", "tolist", "__bool__", "__repr__", "__format__", "__getstate__")
# The buffer protocol is guarded as one of these too.
_CONVERTING_METHODS = (
    *("__int__", "__index__", "__float__", "__complex__"),
    *("__bytes__", "__array__", "__dlpack__"),
)
_SAVING_FUNCTIONS = ("save", "savez", "savez_compressed", "save_safetensors", "save_gguf")

_GUARDS = [
    *((vars(mx.array)[name], ext.Guard.READ) for name in _READING_METHODS),
    *((vars(mx.array).get(name), ext.Guard.CONVERT) for name in _CONVERTING_METHODS),
    *((getattr(mx, name), ext.Guard.SAVE) for name in _SAVING_FUNCTIONS),
    (mx.eval, ext.Guard.READ),
    (mx.async_eval, ext.Guard.SCHEDULE),
]

for _function, _guard in _GUARDS:
    # An older MLX may lack it. Or another library has wrapped it, and its faults are then raised by
    # the thread's next read.
    if type(_function).__module__ == "nanobind":
        ext.add_guard(_function, _guard)


@atexit.register
def _report_at_exit() -> None:
    for message in ext.take_faults_at_exit():
        print(f"mlx_indexing: a result with a fault was never read: {message}", file=sys.stderr)
