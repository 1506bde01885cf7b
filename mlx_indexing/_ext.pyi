"""Written by tools/make_stub.py. csrc/primitives/ops.h describes the ops."""

from collections.abc import Callable, Sequence
import enum

import mlx.core


MAX_INDEXED_AXES: int = 8

class Fold(enum.Enum):
    ASSIGN = 0

    SUM = 1

    PROD = 2

    MIN = 3

    MAX = 4

    LOGADDEXP = 5

    AFFINE = 6

class BoundsMode(enum.Enum):
    RAISE = 0

    FILL = 1

    CLIP = 2

    WRAP = 3

    TRUNCATE = 4

class CompactOutput(enum.Enum):
    COUNT = 0

    COORDINATES = 1

    COMPACTED = 2

    EXPANDED = 3

class PeakOutput(enum.Enum):
    SOFTMAX = 0

    LOGSUMEXP = 2

    MIN = 3

    MAX = 4

class SearchOutput(enum.Enum):
    LEFT = 0

    RIGHT = 1

    MEMBERSHIP = 2

class FilterOrder(enum.Enum):
    MLX_LM = 0

    TRANSFORMERS = 1

class Bounds:
    def __init__(self, mode: BoundsMode, *, wrap_negative: bool) -> None: ...

    @property
    def mode(self) -> BoundsMode: ...

    @property
    def wrap_negative(self) -> bool: ...

class IndexMap:
    def __init__(self, *, rank: int, indexed_axes: int, array_dims: int, index_dims: int, packed: bool = False, flat: bool = False) -> None: ...

    @property
    def rank(self) -> int: ...

    @property
    def indexed_axes(self) -> int: ...

def gather(op: str, a: mlx.core.array, indices: Sequence[mlx.core.array], index_map: IndexMap, bounds: Bounds, *, fill: mlx.core.array | None = None, stream: object | None) -> mlx.core.array: ...

def scatter(op: str, a: mlx.core.array, indices: Sequence[mlx.core.array], updates: mlx.core.array, index_map: IndexMap, bounds: Bounds, fold: Fold, *, include_self: bool = True, unique: bool = False, growing: int = 0, shares_ties: bool = True, from_identity: bool = False, stream: object | None) -> mlx.core.array: ...

def select(op: str, condition: mlx.core.array, x: mlx.core.array, y: mlx.core.array, *, stream: object | None) -> mlx.core.array: ...

def scan(op: str, x: mlx.core.array, fold: Fold, *, axis: int, coefficients: mlx.core.array | None = None, initial: mlx.core.array | None = None, resets: mlx.core.array | None = None, reverse: bool = False, inclusive: bool = True, stream: object | None) -> mlx.core.array: ...

def selective_scan(op: str, x: mlx.core.array, delta: mlx.core.array, A: mlx.core.array, B: mlx.core.array, C: mlx.core.array, *, D: mlx.core.array | None = None, initial: mlx.core.array | None = None, resets: mlx.core.array | None = None, stream: object | None) -> list[mlx.core.array]: ...

def arange(op: str, start_bits: int, step_bits: int, size: int, dtype: mlx.core.Dtype, *, stream: object | None) -> mlx.core.array: ...

def iota(op: str, like: mlx.core.array, *, dims: int, stream: object | None) -> mlx.core.array: ...

def segment_reduce(op: str, data: mlx.core.array, offsets: mlx.core.array, fold: Fold, *, axis: int, bounds: Bounds, rows: mlx.core.array | None = None, weights: mlx.core.array | None = None, mask: mlx.core.array | None = None, initial: mlx.core.array | None = None, mean: bool = False, stream: object | None) -> mlx.core.array: ...

def segment_ids(op: str, offsets: mlx.core.array, *, entries: int, stream: object | None) -> mlx.core.array: ...

def segment_softmax(op: str, data: mlx.core.array, offsets: mlx.core.array, *, axis: int, stream: object | None) -> mlx.core.array: ...

def from_peaks(op: str, data: mlx.core.array, output: PeakOutput, *, axis: int, ids: mlx.core.array | None = None, groups: int = 0, bounds: Bounds, offsets: mlx.core.array | None = None, mask: mlx.core.array | None = None, initial: mlx.core.array | None = None, stream: object | None) -> list[mlx.core.array]: ...

def compact(op: str, mask: mlx.core.array, output: CompactOutput, *, values: mlx.core.array | None = None, source: mlx.core.array | None = None, batch_dims: int = 0, size: int = 0, fill: mlx.core.array | None = None, raises: bool = False, stream: object | None) -> mlx.core.array: ...

def top_k(op: str, x: mlx.core.array, k: int, *, largest: bool, partition: bool, stream: object | None) -> mlx.core.array: ...

def sort(op: str, x: mlx.core.array, *, stream: object | None) -> list[mlx.core.array]: ...

def sorted(op: str, x: mlx.core.array, *, gives_order: bool, descending: bool, kth: int | None = None, stream: object | None) -> mlx.core.array: ...

def run_starts(op: str, x: mlx.core.array, *, stream: object | None) -> mlx.core.array: ...

def sort_ids(op: str, ids: mlx.core.array, groups: int, bounds: Bounds, *, stream: object | None) -> list[mlx.core.array]: ...

def search(op: str, sequence: mlx.core.array, values: mlx.core.array, output: SearchOutput, *, stream: object | None) -> mlx.core.array: ...

def sample(op: str, logits: mlx.core.array, *, temperature: mlx.core.array | None = None, top_k: mlx.core.array | None = None, top_p: mlx.core.array | None = None, min_p: mlx.core.array | None = None, allowed: mlx.core.array | None = None, draft_tokens: mlx.core.array | None = None, draft_logits: mlx.core.array | None = None, key: mlx.core.array | None = None, min_tokens: int, order: FilterOrder, known_top_k: int, fill: int | None = None, stream: object | None) -> list[mlx.core.array]: ...

def random_bits_behind(uniform: mlx.core.array) -> mlx.core.array: ...

def top_logprobs(op: str, logits: mlx.core.array, n: int, *, tokens: mlx.core.array | None = None, stream: object | None) -> list[mlx.core.array]: ...

def synchronize(op: str, *, stream: object | None) -> None: ...

def fix_shape(op: str, x: mlx.core.array, *, stream: object | None) -> mlx.core.array: ...

class Guard(enum.Enum):
    READ = 0

    CONVERT = 1

    SAVE = 2

    SCHEDULE = 3

def add_guard(arg0: object, arg1: Guard, /) -> None: ...

def raise_fault_of_thread(waits: bool) -> None: ...

def set_guarded(arg: bool, /) -> None: ...

def take_faults_at_exit() -> list[str]: ...

def check_size(arg0: str, arg1: Sequence[int], arg2: mlx.core.Dtype, /) -> None: ...

def evaluate_now(arg: mlx.core.array, /) -> None: ...

def dispatches_between(arg0: Sequence[mlx.core.array], arg1: mlx.core.array, /) -> int | None: ...

def is_on_gpu(stream: object | None) -> bool: ...

def is_ready(arg: mlx.core.array, /) -> bool: ...

def holds_integers(arg: object | None, /) -> bool: ...

def is_tracer(arg: mlx.core.array, /) -> bool: ...

def is_tracing() -> bool: ...

def is_tracing_shapeless() -> bool: ...

def thread_count() -> int: ...

def set_thread_count(arg: int, /) -> None: ...

def simd_levels() -> list[str]: ...

def simd_level() -> str: ...

def set_simd_level(arg: str, /) -> None: ...

def set_host(arg0: Callable[[str], str], arg1: Callable[[str], None], /) -> None: ...

def metal_libraries() -> list[str]: ...

def build_metal_library(arg: str, /) -> None: ...
