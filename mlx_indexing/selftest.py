"""Checks the kernels: each CPU vector level against NumPy, and the GPU against the CPU."""

import math
import platform
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

import mlx_indexing as mi
from mlx_indexing._native import INSTALLED_MLX, ext

_MOST_DOTS = 80
_DTYPES = (
    mx.float32,
    mx.float16,
    mx.bfloat16,
    mx.int8,
    mx.int32,
    mx.int64,
    mx.uint64,
    mx.complex64,
)


class Check(NamedTuple):
    name: str
    ours: Callable[[], Any]
    reference: Callable[[], Any]


def info() -> str:
    device = mx.default_device()
    return "\n".join(
        f"{name:<14}{value}"
        for name, value in {
            "mlx_indexing": mi.__version__,
            "mlx": f"{INSTALLED_MLX.version} ({INSTALLED_MLX.backend or 'built from source'})",
            "numpy": np.__version__,
            "python": platform.python_version(),
            "system": platform.platform(),
            "device": f"{device} {mx.device_info(device).get('device_name', '')}",
            "metal": "available" if mx.metal.is_available() else "not available",
            "vector level": f"{ext.simd_level()} (of {', '.join(ext.simd_levels())})",
            "threads": mi.get_num_threads(),
        }.items()
    )


def _folded_at(fold: np.ufunc, a: Any, ids: Any, values: Any) -> Any:
    result = a.copy()
    fold.at(result, ids, values)
    return result


def _assigned(a: Any, key: Any, values: Any) -> Any:
    result = a.copy()
    result[key] = values
    return result


def _selective_scan_checks(a: Any, dtype: mx.Dtype) -> Iterator[Check]:
    """Without decay, and with B and C all ones, it is a running sum for each entry of the state."""
    x, ones = mx.array(a[None]).astype(dtype), mx.ones((1, len(a), 2))

    def scan(x: mx.array) -> mx.array:
        return mi.selective_scan(x, 1.0, 0.0, ones, ones / 2)[0]

    name = f"selective_scan {dtype} {a.shape}"
    yield Check(name, partial(scan, x), lambda: a.cumsum(0)[None])
    yield Check(
        f"gradient of {name}",
        lambda: mx.vjp(scan, [x], [x])[1][0],
        lambda: a[::-1].cumsum(0)[None, ::-1],
    )


def _checks_of(dtype: mx.Dtype, rows: int, width: int) -> Iterator[Check]:
    """The values are small whole numbers, so most results are exact in any dtype."""
    rng = np.random.default_rng(rows)
    a = rng.integers(0, 4, (rows, width))
    if dtype == mx.int8:
        a *= rng.random(a.shape) < 10 / rows
    ids, mask = rng.integers(0, rows, rows), rng.random(a.shape) < 0.4
    offsets = np.array([0, 1, 3, rows // 2, rows])
    x, flat = mx.array(a).astype(dtype), a.ravel()

    def check(op: str, reference: Callable[[], Any], *args: Any, **options: Any) -> Check:
        name = f"{op} {options.get('reduce', '')} {dtype} {a.shape}"
        return Check(name, partial(getattr(mi, op), *args, **options), reference)

    yield check("take", lambda: a[ids], x, ids, axis=0)
    yield check("gather_2d", lambda: a[ids, ids % width], x, ids, ids % width)
    yield check("index_put", lambda: _assigned(a, ids, a), x, ids, x)
    yield check("where", lambda: np.where(mask, a, 7), mask, x, 7)
    yield check("arange", lambda: np.arange(100), 100, dtype=dtype)
    for reduce, fold in (("sum", np.add), ("max", np.maximum), ("min", np.minimum)):
        yield check("index_reduce", partial(_folded_at, fold, a, ids, a), x, ids, x, reduce=reduce)
        yield check(
            "segment_reduce", partial(fold.reduceat, a, offsets[:-1]), x, offsets, reduce=reduce
        )
        for axis in (0, 1):
            yield check(f"cum{reduce}", partial(fold.accumulate, a, axis), x, axis)
    # A GPU takes a hash table where slots outnumber updates, and a sort where rows are wide.
    for name, spread, copies in (("sparse", 3, 1), ("wide", 1, 4)):
        updates = np.tile(a, copies)
        base = np.zeros((spread * rows, copies * width), int)
        yield Check(
            f"index_add, {name} {dtype} {a.shape}",
            partial(mi.index_add, mx.zeros(base.shape, dtype), spread * ids, updates),
            partial(_folded_at, np.add, base, spread * ids, updates),
        )
    one_group = np.zeros(rows, np.int32)
    yield Check(
        f"group_reduce positions {dtype} {a.shape}",
        lambda: mi.group_reduce(x, one_group, 1, "max", return_indices=True)[1],
        lambda: a.argmax(0)[None],
    )
    yield check("masked_select", lambda: a[mask], x, mask)
    yield check("masked_scatter", lambda: _assigned(a, mask, flat[: mask.sum()]), x, mask, x)
    yield check("argwhere", lambda: np.argwhere(a), x)
    yield check("topk", lambda: -np.sort(-a, 0)[:5], x, 5, 0)
    for axis in (0, 1):
        yield check("sort", partial(np.sort, a, axis), x, axis)
        yield check("argsort", partial(np.argsort, -a, axis, "stable"), x, axis, descending=True)
    yield check("isin", lambda: a % 2 == 1, x, [3, 1])
    yield check("unique", lambda: np.unique(a), x)
    yield check("unique_consecutive", lambda: flat[np.diff(flat, prepend=-1) != 0], x)
    yield check("repeat", lambda: np.repeat(a, ids % 3, 0), x, ids % 3, 0)
    sequence = mx.array([0, 2, 2]).astype(dtype)
    yield check("searchsorted", lambda: np.searchsorted([0, 2, 2], a), sequence, x)
    if mx.issubdtype(dtype, mx.floating):
        yield check("cumprod", lambda: np.cumprod(a % 2, 0), x % 2, 0)
        yield check("logcumsumexp", lambda: np.logaddexp.accumulate(a, 0), x, 0)
        yield Check(
            f"gradient of logcumsumexp {dtype} {a.shape}",
            lambda: mx.grad(lambda x: mi.logcumsumexp(x, 0)[-1].sum())(x),
            lambda: np.exp(a) / np.exp(a).sum(0),
        )
        yield check("linear_scan", lambda: np.cumsum(a, 1), 1.0, x)
        yield from _selective_scan_checks(a, dtype)
        yield check("segment_softmax", lambda: np.exp(a) / np.exp(a).sum(0), x, [0, rows])
        yield check("group_softmax", lambda: np.exp(a) / np.exp(a).sum(0), x, one_group, 1)
        yield Check(
            f"embedding_bag weights' gradient {dtype} {a.shape}",
            lambda: mx.grad(lambda w: mi.embedding_bag(x, ids, offsets, weights=w).sum())(x[:, 0]),
            lambda: a[ids].sum(1),
        )
        yield Check(
            f"put_along_axis gradient {dtype} {a.shape}",
            lambda: mx.vjp(lambda v: mi.put_along_axis(x, one_group[:, None], v, 0), [x], [x])[1][
                0
            ],
            lambda: _assigned(np.zeros_like(a), -1, a[0]),
        )
        yield check("sample", lambda: a.argmax(0), x.T, top_k=1)
        yield check("filter_logits", lambda: np.where(a == a.max(0), a, -np.inf).T, x.T, top_p=1e-4)
        yield from _serving_checks(a.T, x.T)


def _serving_checks(a: Any, x: mx.array) -> Iterator[Check]:
    shape = f"{x.dtype} {a.shape}"
    is_odd = np.arange(a.shape[1]) % 2 == 1
    yield Check(
        f"sample allowed {shape}",
        lambda: mi.sample(x, allowed=is_odd, top_k=1),
        lambda: np.where(is_odd, a, -1).argmax(1),
    )
    yield Check(
        f"top_logprobs {shape}",
        lambda: mi.top_logprobs(x, 5)[0],
        lambda: -np.sort(-a)[:, :5] - np.logaddexp.reduce(a, 1, keepdims=True),
    )
    yield Check(
        f"verify_draft {shape}",
        lambda: mi.verify_draft(x, a.argmax(1)[:-1], x[:-1], top_k=1)[0],
        lambda: a.argmax(1),
    )


def _outcome(compute: Callable[[], Any]) -> np.ndarray[Any, Any]:
    result = compute()
    if isinstance(result, mx.array):
        result = result.astype(mx.complex64, stream=mx.cpu)
    return np.array(result, np.complex64)


def _on_cpu(compute: Callable[[], Any]) -> Any:
    with mx.stream(mx.cpu):
        return compute()


def _report(title: str, checks: dict[str, Callable[[], object]]) -> int:
    """Prints a row of dots as it goes, since a Mac may take minutes to compile the kernels."""
    failures = []
    checks_per_dot = math.ceil(len(checks) / _MOST_DOTS)
    print(f"{title} ", end="", flush=True)
    for number, (name, check) in enumerate(checks.items(), 1):
        try:
            with warnings.catch_warnings():
                # An op that falls back to the CPU would agree with the CPU.
                warnings.simplefilter("error", RuntimeWarning)
                check()
        except Exception as error:
            failures.append(f"  {name}: {type(error).__name__}: {error}")
        if number % checks_per_dot == 0:
            print(".", end="", flush=True)
    print(f" {len(checks) - len(failures)} of {len(checks)} passed", *failures, sep="\n")
    return len(failures)


def _compare(actual: Callable[[], Any], expected: Callable[[], Any]) -> None:
    # One rounding to bfloat16 is the largest difference that any check allows.
    np.testing.assert_allclose(
        _outcome(actual), _outcome(expected), rtol=2**-7, atol=1e-6, strict=True
    )


def run() -> int:
    """Prints a report and returns the exit status."""
    checks = [
        check
        for dtype in _DTYPES
        for shape in ((37, 5), (9001, 3))
        for check in _checks_of(dtype, *shape)
    ]
    checks = [check._replace(name=f"#{number} {check.name}") for number, check in enumerate(checks)]
    failures, chosen = 0, ext.simd_level()
    try:
        for level in ext.simd_levels():
            ext.set_simd_level(level)
            failures += _report(
                f"CPU ({level}) against NumPy",
                {c.name: partial(_compare, partial(_on_cpu, c.ours), c.reference) for c in checks},
            )
    finally:
        ext.set_simd_level(chosen)
    if mx.metal.is_available():
        failures += _report(
            "Compiling for Metal",
            {name: partial(ext.build_metal_library, name) for name in ext.metal_libraries()},
        )
        with mx.stream(mx.gpu):
            failures += _report(
                "GPU against CPU",
                {c.name: partial(_compare, c.ours, partial(_on_cpu, c.ours)) for c in checks},
            )
    print("selftest FAILED" if failures else "selftest passed")
    return int(failures > 0)
