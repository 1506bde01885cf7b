"""The primitives. Each op takes the public function's name first and the stream last."""

from collections.abc import Callable, Sequence
from enum import Enum

from mlx.core import Dtype, array

from mlx_indexing._arguments import Bounds, IndexMap, Stream

def gather(
    op: str,
    a: array,
    indices: Sequence[array],
    map: IndexMap,
    bounds: Bounds,
    fill: array | None,
    stream: Stream,
    /,
) -> array: ...
def scatter(
    op: str,
    a: array,
    indices: Sequence[array],
    updates: array,
    map: IndexMap,
    bounds: Bounds,
    fold: int,
    include_self: bool,
    unique: bool,
    growing: int,
    stream: Stream,
    /,
) -> array: ...
def select(op: str, condition: array, x: array, y: array, stream: Stream, /) -> array: ...
def scan(
    op: str,
    x: array,
    coefficients: array | None,
    initial: array | None,
    resets: array | None,
    fold: int,
    axis: int,
    reverse: bool,
    inclusive: bool,
    stream: Stream,
    /,
) -> array: ...
def arange(op: str, start: int, step: int, size: int, dtype: Dtype, stream: Stream, /) -> array: ...
def iota(op: str, like: array, dims: int, stream: Stream, /) -> array: ...
def segment_reduce(
    op: str,
    data: array,
    offsets: array,
    rows: array | None,
    weights: array | None,
    mask: array | None,
    initial: array | None,
    fold: int,
    axis: int,
    mean: bool,
    bounds: Bounds,
    stream: Stream,
    /,
) -> array: ...
def segment_ids(op: str, offsets: array, entries: int, stream: Stream, /) -> array: ...
def segment_softmax(
    op: str, data: array, offsets: array, axis: int, stream: Stream, /
) -> array: ...
def compact(
    op: str,
    mask: array,
    values: array | None,
    source: array | None,
    output: int,
    batch_dims: int,
    size: int,
    fill: array | None,
    raises: bool,
    stream: Stream,
    /,
) -> array: ...
def top_k(
    op: str, x: array, k: int, largest: bool, partition: bool, stream: Stream, /
) -> array: ...
def sort(op: str, x: array, groups: int, bounds: Bounds, stream: Stream, /) -> list[array]: ...
def search(op: str, sequence: array, values: array, right: bool, stream: Stream, /) -> array: ...
def sample(
    op: str,
    operands: Sequence[array | None],
    min_tokens: int,
    order: int,
    known_top_k: int,
    stream: Stream,
    /,
) -> list[array]: ...
def fix_shape(op: str, x: array, stream: Stream, /) -> array: ...
def synchronize(op: str, stream: Stream, /) -> None: ...

class Guard(Enum):
    READ = 0
    CONVERT = 1
    SAVE = 2
    SCHEDULE = 3

def add_guard(function: object, guard: Guard, /) -> None: ...
def set_guarded(is_guarded: bool, /) -> None: ...
def raise_fault_of_thread(waits: bool) -> None: ...
def take_faults_at_exit() -> list[str]: ...
def check_size(op: str, shape: Sequence[int], dtype: Dtype, /) -> None: ...
def evaluate_now(result: array, /) -> None: ...
def is_ready(a: array, /) -> bool: ...
def is_tracer(a: array, /) -> bool: ...
def is_tracing_shapeless() -> bool: ...
def thread_count() -> int: ...
def set_thread_count(count: int, /) -> None: ...
def simd_levels() -> list[str]: ...
def simd_level() -> str: ...
def set_simd_level(name: str, /) -> None: ...
def set_host(library_source: Callable[[str], str], warn: Callable[[str], None], /) -> None: ...
def metal_libraries() -> list[str]: ...
def build_metal_library(library: str, /) -> None: ...
