"""Whose op a patched call runs on each device, and what whole models then dispatch."""

import functools
from contextlib import nullcontext

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi
from mlx_indexing.patching.on_gpu import LEFT_TO_MLX, sort_dispatches_of_mlx
from tests.support.marks import IS_OLDER_MLX
from tools import model_dispatches
from tools.model_dispatches import STEPS, count, primitives
from tools.stand_ins import PlanExecutor, standing_in

X = mx.array([[3.0, -1.0, 4.0, 1.5], [-5.0, 9.0, 2.0, 6.0]])
IDS = mx.array([[1, 0], [1, 2]])
CUBE = mx.arange(24).reshape(2, 3, 4)
SORTED = mx.array([1.0, 2.0, 2.0, 5.0])
ROUTER, LOGITS = mx.zeros((4096, 256), mx.bfloat16), mx.zeros((2, 151_936), mx.bfloat16)

LEFT_ON_A_GPU = [
    "mx.arange(5)",
    "mx.arange(1, 9, 3, mx.uint8)",
    "mx.arange(0.5, stop=4, dtype=mx.float32, stream=mx.cpu)",
    "mx.where(X > 0, X, 0)",
    "mx.repeat(X, 3, axis=1)",
    "mx.cumsum(IDS, 1, reverse=True)",
    "mx.cumsum(X > 0)",
    "IDS.cumprod(0)",
    "mx.cummax(X, 1)",
    "mx.cummin(IDS)",
    "mx.searchsorted(SORTED, X, side='right')",
    "mx.sort(ROUTER)",
    "mx.argsort(mx.zeros(2048, mx.uint32))",
    "mx.argsort(mx.zeros(4096, mx.int64))",
    "mx.argsort(LOGITS, axis=0)",
    "mx.argsort(X[:, None])",
    "mx.sort(CUBE, axis=None)",
    "mx.cumsum(CUBE)",
    "mx.partition(ROUTER, 3)",
    "mx.argpartition(ROUTER, kth=-8, axis=-1)",
    "mx.topk(ROUTER, k=8)",
    *([] if IS_OLDER_MLX else ["mx.cumulative_sum(IDS, axis=1)", "mx.cumulative_prod(IDS[0])"]),
]
ALWAYS_OURS = [
    "mx.take(X, IDS)",
    "mx.take_along_axis(X, IDS, 1)",
    "mx.put_along_axis(X, IDS, X[:, :2], 1)",
    "X[:, IDS]",
    "X.at[IDS[0]].add(1)",
    "mx.arange(3000, dtype=mx.float16)",
    "mx.arange(3000, 1, mx.bfloat16)",
    "mx.arange(2**53 + 1, 2**53 + 4)",
    # Some layouts of these, or all, are beyond MLX's Metal kernels.
    "mx.arange(3, dtype=mx.complex64)",
    *(f"mx.{name}(CUBE.swapaxes(0, 1))" for name in ("sort", "argsort")),
    *(f"mx.{name}(CUBE.swapaxes(0, 1), 2)" for name in ("partition", "argpartition", "topk")),
    "mx.sort(CUBE[..., :1])",
    "mx.vmap(mx.sort)(CUBE.swapaxes(0, 1))",
    "mx.sort(mx.zeros((2**22, 1024), mx.uint8))",
    *(f"mx.{name}(CUBE.T, 1)" for name in ("cumsum", "cumprod", "cummax", "cummin")),
    "mx.cumsum(IDS[:1, 1:], 0)",
    "mx.cummax(X[:1, 3:])",
    "mx.where(X > 0, X > 1, 2**40)",
    "mx.cumsum(X)",
    "mx.cumsum(IDS, dtype=mx.float16)",
    "X.cumprod(1)",
    "mx.logcumsumexp(IDS)",
    "mx.searchsorted(SORTED, IDS)",
    "mx.sort(X > 0)",
    "mx.sort(LOGITS)",
    "mx.argsort(ROUTER, axis=None)",
    "mx.partition(LOGITS, -20)",
    "mx.argpartition(LOGITS, kth=19, axis=-1)",
    "mx.topk(LOGITS, 20)",
    *([] if IS_OLDER_MLX else ["mx.unique(IDS, 3)"]),
    # MLX refuses these.
    "mx.where(X > 0, size=3)[0]",
    "mx.repeat(X, IDS[0], 0, size=2)",
    "mx.cumsum([1, 2])",
    "mx.cumsum(IDS, initial=3)",
    "mx.sort(np.arange(3))",
    "mx.argsort(X, descending=True)",
    "mx.searchsorted(X, X)",
]


def on_a_gpu():
    return standing_in(PlanExecutor())


def is_ours(result):
    return any(name.startswith("mlx_indexing.") for name, *_ in primitives([result]))


@pytest.mark.parametrize("call", [*LEFT_ON_A_GPU, *ALWAYS_OURS])
def test_whose_op_runs(call):
    with mi.patch():
        with mx.stream(mx.cpu):
            on_cpu = eval(call)
        with on_a_gpu():
            on_gpu = eval(call)
    assert is_ours(on_cpu)
    assert is_ours(on_gpu) == (call in ALWAYS_OURS)
    assert (on_gpu.shape, on_gpu.dtype) == (on_cpu.shape, on_cpu.dtype)


@pytest.mark.skipif(not mx.metal.is_available(), reason="needs two devices")
def test_a_calls_own_stream_decides():
    with mi.patch():
        for default, given in ((mx.cpu, mx.gpu), (mx.gpu, mx.cpu)):
            with mx.stream(default):
                assert is_ours(mx.arange(5, stream=given)) == (given == mx.cpu)


@pytest.mark.skipif(IS_OLDER_MLX, reason="the calls are those of the newest MLX")
def test_the_table_and_these_calls_have_every_patched_name():
    stock = dict(vars(mx))
    with mi.patch():
        patched = {name for name, function in vars(mx).items() if function is not stock[name]}
    assert patched - {"export_function"} == LEFT_TO_MLX.keys() & stock.keys()
    for name in patched - {"export_function"}:
        calls = LEFT_ON_A_GPU if LEFT_TO_MLX[name] else ALWAYS_OURS
        assert any(f".{name}(" in call for call in calls), name


@pytest.mark.parametrize("call", ["mx.sort(X, 2)", "mx.topk(X, 9)", "mx.repeat(X, -1)"])
def test_errors_are_ours_on_a_gpu_too(call):
    errors = []
    for device in (nullcontext(), on_a_gpu()):
        with mi.patch(), device, pytest.raises(ValueError, match=r"^\[\w+\] ") as caught:
            eval(call)
        errors.append((type(caught.value), str(caught.value)))
    assert errors[0] == errors[1]


def test_what_mlx_cannot_transform_stays_ours():
    def routed(x):
        # MLX's gather_mm refuses indices that depend on what is differentiated.
        picks = mx.argpartition(x[0], -1)[-2:]
        return mx.gather_mm(x[:, None], mx.ones((4, 4, 1)), rhs_indices=picks).sum()

    with mi.patch(), on_a_gpu():
        assert not is_ours(gradient := mx.grad(routed)(X))
        assert gradient.tolist() == np.ones((2, 4)).tolist()
        assert is_ours(mx.grad(lambda x: mx.cummax(x, 1).sum())(X))
        assert is_ours(mx.vmap(mx.searchsorted)(X, X))
        for scan in (mx.cumprod, mx.cummax, mx.cummin):
            [_], [tangent] = mx.jvp(lambda x, scan=scan: x * scan(x > 0, 1), [X], [X])
            assert is_ours(tangent)
        compiled = mx.compile(lambda x: (mx.repeat(x, 2, 0), mx.topk(x, 2)), shapeless=True)
        compiled(X)
        assert [y.shape for y in compiled(mx.zeros((3, 5)))] == [(6, 5), (3, 2)]


def test_mlxs_sort_takes_what_its_source_says():
    lengths = (1, 2048, 2049, 4096, 4097, 131_072, 151_936)
    assert [sort_dispatches_of_mlx(n, 4) for n in lengths] == [1, 1, 4, 4, 6, 14, 16]
    assert [sort_dispatches_of_mlx(n, 8) for n in (1024, 1025)] == [1, 4]


@pytest.mark.parametrize("dtype", [mx.uint8, mx.float16, mx.bfloat16, mx.float32, mx.int64])
def test_no_op_of_order_takes_more_dispatches_than_stock(dtype):
    def results(x):
        k = x.shape[-1] // 3
        yield from (mx.sort(x), mx.argsort(x), mx.partition(x, k), mx.argpartition(x, k))
        yield from (mx.topk(x, 8), mx.topk(x, k))

    paths = set()
    with on_a_gpu():
        for length in (2**bits + more for bits in range(6, 21) for more in (0, 1)):
            # With rows along two axes, ours may also run at the same cost.
            for rows, saving in (((3,), 1), ((3, 2), 0)):
                x = mx.zeros((*rows, length), dtype)
                stock = [count([y], [x]).total() for y in results(x)]
                with mi.patch():
                    for y, most in zip(results(x), stock, strict=True):
                        assert count([y], [x]).total() <= most - saving * is_ours(y)
                        paths.add(is_ours(y))
    assert paths == {False, True}


rows_of = functools.cache(model_dispatches.rows_of)


@pytest.mark.checkout
@pytest.mark.skipif(IS_OLDER_MLX, reason="the table is of the newest MLX")
def test_the_manuals_table_is_current():
    page = model_dispatches.page({step: rows_of(step) for step in STEPS})
    assert page == model_dispatches.PAGE.read_text(), "run python -m tools.model_dispatches --write"
    assert page.count("**all calls**") == len(STEPS)


@pytest.mark.parametrize("step", STEPS)
def test_the_table_has_all_that_the_patch_changes_in_a_step(step):
    config, run = STEPS[step]
    with model_dispatches.as_on_a_gpu():
        model = model_dispatches.build(config)

        def whole_step():
            # Or else the sampler's key would bring all earlier keys into the graph.
            mx.random.seed(0)
            return count(run(model), unknown=1)

        stock = whole_step()
        with mi.patch():
            patched = whole_step()
    listed_patched, listed_stock = model_dispatches.totals(rows_of(step))
    assert patched.total() - stock.total() == listed_patched - listed_stock
    # Our ops and their derivatives add no cast, fill or other op of MLX's.
    assert all(name.startswith("mlx_indexing.") for name in patched - stock)


@pytest.mark.parametrize("step", STEPS)
def test_a_step_takes_no_more_dispatches_than_stock(step):
    """Apart from the gradients of rows, whose sums are repeatable and rounded once."""
    rows = [row for row in rows_of(step) if row.op != "gradient of `a[ids]`"]
    patched, stock = model_dispatches.totals(rows)
    assert 0 < patched <= stock
    # The manual says what each of these buys.
    most = {"gradient of `a[ids]`": 8, "`put_along_axis`": 4, "`cumsum`": 2}
    assert [row for row in rows_of(step) if row.patched > most.get(row.op, row.stock)] == []
