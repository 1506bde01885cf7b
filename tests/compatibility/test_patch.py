"""patch() and unpatch()."""

import io
import pickle
from contextlib import suppress

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from hypothesis import given

import mlx_indexing as mi
from mlx_indexing import _ext
from tests.support.marks import IS_OLDER_MLX
from tests.support.subscripts import arrays_and_keys, generated, in_mlx

X = mx.array([[3.0, -1.0, 4.0, 1.5], [-5.0, 9.0, 2.0, 6.0]])
IDS = mx.array([[1, 0], [-1, 2]])
SORTED = mx.array([1.0, 2.0, 2.0, 5.0])


@pytest.fixture(autouse=True)
def unpatched():
    yield
    mi.unpatch()


@pytest.fixture
def always_ours(monkeypatch):
    """Also for the calls that a GPU stream leaves to MLX."""
    monkeypatch.setattr(_ext, "is_on_gpu", lambda stream: False)


def namespaces():
    return [dict(vars(owner)) for owner in (mx, mx.array, mx.FunctionExporter)]


def graph_of(array):
    text = io.StringIO()
    mx.export_to_dot(text, array)
    return text.getvalue()


def assigned(a, key, values):
    a = mx.array(a)
    a[key] = values
    return a


SCAN_CALLS = [
    f"{call}{options})"
    for name in ("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp")
    for call in (f"mx.{name}(X, ", f"X.{name}(")
    for options in ("", "1", "axis=-2, reverse=True, inclusive=False, stream=mx.cpu")
]
CALLS = [
    *SCAN_CALLS,
    "mx.cumsum(IDS, dtype=mx.float16)",
    "mx.cumsum(X > 0, None)",
    "mx.cumulative_sum(X, axis=1)",
    "mx.cumulative_prod(IDS, axis=0, dtype=mx.int64)",
    "mx.take(X, IDS)",
    "mx.take(X, 1, 1)",
    "mx.take(X, -1)",
    "mx.take(X, indices=IDS, axis=-1, stream=mx.default_stream(mx.cpu))",
    "mx.take_along_axis(X, IDS)",
    "mx.take_along_axis(X, indices=IDS[:1], axis=1)",
    "mx.take_along_axis(X, IDS.flatten(), None)",
    "mx.put_along_axis(X, IDS, mx.array(7), 1)",
    "mx.put_along_axis(X, indices=IDS[0], values=mx.array([7.0, 8.0]))",
    "mx.where(X > 0, X, 0)",
    "mx.where(IDS, 1, 2.5)",
    "mx.where(True, IDS, X[:, :2].astype(mx.float16), stream=mx.cpu)",
    "mx.where(X > 0, X.astype(mx.bfloat16), -mx.inf)",
    "mx.where(np.array([True, False]), IDS, np.array([5, 6], np.int32))",
    "mx.unique(SORTED, 2)",
    "mx.unique(IDS, 6, True, True, True, 9)",
    "mx.unique(SORTED, size=4, return_counts=True, fill_value=mx.array(0.0))",
    "mx.repeat(X, 2)",
    "mx.repeat(X, 0, 1)",
    "mx.repeat(X, repeats=3, axis=-2)",
    "mx.sort(mx.topk(X, 2))",
    "mx.sort(mx.topk(X, k=3, axis=None))",
    "mx.argpartition(X, 1)[:, 1]",
    "mx.argpartition(X, kth=-2, axis=None)[-2]",
    "mx.sort(X, axis=None)",
    "mx.argsort(IDS, 0, stream=mx.cpu)",
    "mx.partition(X, kth=-2)[:, -2]",
    "X.at[IDS[0]].add(value=X[0])",
    "X.at[:, IDS].subtract(2)",
    "X.at[[0, 0], [1, 1]].multiply(X[0, :2])",
    "X.at[0, [1, 1]].divide(np.float32(4))",
    "IDS.at[[0, 0]].multiply(2.5)",
    "IDS.at[...].add(0.5)",
    "X.at[..., [1, 1], None].maximum(0)",
    "X.at[-1, 1:].minimum(3)",
    "mx.searchsorted(SORTED, X)",
    "mx.searchsorted(SORTED, IDS, side='right')",
    "mx.arange(5)",
    "mx.arange(2.5)",
    "mx.arange(1, 9, 3, mx.uint8)",
    "mx.arange(3, None)",
    "mx.arange(stop=6, step=2)",
    "mx.arange(6, step=2, dtype=mx.float16)",
    "mx.arange(start=4, stop=0, step=-1)",
    "mx.arange(2**31, 2**31 + 2)",
    "X[IDS[0]]",
    "X[[1, 0], 1:]",
    "X[..., IDS]",
    "X[mx.array(1), None]",
    "assigned(X, IDS[0], 1)",
    "assigned(X, (0, [1, 2]), mx.array([[7, 8]]))",
    "assigned(X, X > 2, 0)",
    "assigned(X, X > 2, mx.arange(8))",
    "assigned(X, np.array([False, True]), X[0])",
    "assigned(X, True, 1)",
]


@pytest.mark.parametrize("call", CALLS)
def test_calls_give_what_stock_mlx_gives(call):
    try:
        expected = eval(call)
    except (AttributeError, TypeError, ValueError):
        if not IS_OLDER_MLX:
            raise
        pytest.skip("this MLX refuses the call")
    with mi.patch():
        actual = eval(call)
        mx.eval(actual)
    assert type(actual) is type(expected)
    if isinstance(expected, mx.array):
        actual, expected = [actual], [expected]
    for ours, stock in zip(actual, expected, strict=True):
        assert (ours.shape, ours.dtype) == (stock.shape, stock.dtype)
        assert mx.allclose(ours, stock).item()


@generated
@given(arrays_and_keys(masks=False))
def test_keys_mean_what_they_mean_to_stock_mlx(case):
    a, key = mx.array(case[0]), in_mlx(case[1])
    with mi.patch():
        actual = a[key]
    # Stock MLX misreads slices that leave the axis or are empty when they stand beside arrays.
    if any(isinstance(entry, slice) and entry != slice(None) for entry in key) or not a.size:
        assert sorted(actual.flatten().tolist()) == sorted(np.ravel(case[0][case[1]]))
    else:
        assert mx.array_equal(actual, a[key]).item()


def test_keys_that_mlx_reads_unlike_numpy_keep_their_meaning():
    a, pair = mx.arange(36).reshape(3, 3, 4), mx.array([0, 2])

    def results():
        written = assigned(a, (0, slice(None), pair), -mx.arange(6).reshape(3, 2))
        return a[:, pair, ..., pair].tolist(), written.tolist()

    expected = results()
    with mi.patch():
        assert results() == expected


def test_patched_results_are_more_right():
    ones = mx.ones(3000, mx.float16)
    with mi.patch():
        assert mx.cumsum(ones)[-1].item() == ones.cumsum()[-1].item() == 3000
        assert X[X > 4].tolist() == [9, 6]
        with pytest.raises(IndexError, match=r"^\[getitem\] index 2"):
            X[mx.array([2])]
        with pytest.raises(IndexError, match=r"^\[setitem\] index 4"):
            assigned(X, (0, [4]), 1)
        with pytest.raises(IndexError, match=r"^\[take\] index 8"):
            mx.eval(mx.take(X, IDS * 4))


@pytest.mark.parametrize("experts", [64, 256, 1000])
def test_a_router_picks_the_experts_that_mlx_picks(backend, always_ours, experts):
    gates = mx.sigmoid(mx.random.normal((40, experts), key=mx.random.key(0))).astype(mx.bfloat16)

    def chosen():
        last, first = mx.argpartition(gates, -8)[:, -8:], mx.argpartition(-gates, 7)[:, :8]
        gradient = mx.grad(lambda x: mx.topk(x, 8).sum())(gates)
        return [x.tolist() for x in (mx.sort(last), mx.sort(first), gradient)]

    expected = chosen()
    with mi.patch():
        assert chosen() == expected


def test_topk_starts_with_the_threshold_as_in_mlx(backend, always_ours):
    with mi.patch():
        for rows in (1, 100):
            assert mx.topk(mx.tile(X, (rows, 1)), 3).tolist() == [[1.5, 3, 4], [2, 6, 9]] * rows
        compiled = mx.compile(lambda x: mx.topk(x, 2), shapeless=True)
        assert compiled(mx.array([2, 1])).tolist() == [1, 2]
        assert compiled(mx.array([2, 1, 5, 0])).tolist() == [2, 5]


@pytest.mark.parametrize(
    ("call", "errors"),
    [
        ("assigned(X, mx.array([True] * 3), 0)", (ValueError, IndexError)),
        ("mx.take(mx.zeros((0, 2)), IDS, 0)", (ValueError, IndexError)),
        ("mx.take(mx.zeros((0, 2)), IDS + 1, 0)", (ValueError, IndexError)),
        ("mx.zeros((0, 2))[IDS + 1]", (ValueError, IndexError)),
        ("mx.take(X, X)", (ValueError, TypeError)),
        ("X[[0], ::0]", (ValueError,)),
        ("mx.arange(start=1, step=2)", (TypeError,)),
    ],
)
def test_errors_are_of_our_type_and_of_mlxs(call, errors):
    with mi.patch(), pytest.raises(errors[0], match=r"^\[\w+\] ") as caught:
        eval(call)
    assert all(isinstance(caught.value, error) for error in errors)
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), errors[0])


def test_a_value_that_mlx_wraps_does_not_lift_the_bounds_check():
    with mi.patch():
        assert assigned(mx.zeros(1, mx.uint64), [0], -1).tolist() == [2**64 - 1]
        with pytest.raises(IndexError, match=r"^\[setitem\] index 5") as caught:
            assigned(mx.zeros(1, mx.uint64), [5], -1)
    assert type(caught.value) is IndexError


@pytest.mark.parametrize(
    "function",
    [
        lambda x: mx.repeat(x, 64, 1),
        lambda x: mx.repeat(x, 1, 0),
        lambda x: mx.take(x, 1 if IS_OLDER_MLX else -1, 0),
        lambda x: mx.topk(x, 1, 1),
        lambda x: mx.compile(lambda y: mx.repeat(y, 64, 1))(x),
    ],
)
def test_views_in_mlx_stay_views(function):
    x = mx.contiguous(mx.ones((2, 1, 2**18), mx.bfloat16))
    expected = function(x)
    mx.eval(expected)
    before = mx.get_active_memory()
    with mi.patch():
        view = function(x)
        mx.eval(view)
    assert mx.get_active_memory() - before < x.nbytes // 4
    assert view is not x and mx.array_equal(view, expected)


def test_the_gradient_of_a_repeated_view_is_summed_in_float32():
    def total(x):
        return mi.repeat(x, 3000, 0).astype(mx.float32).sum()

    ones = mx.ones((2, 1), mx.float16)
    assert mx.vmap(mx.grad(total))(ones).tolist() == [[3000]] * 2


def test_labels_that_are_masked_after_the_gather():
    logits, labels = X, mx.array([2, -100])

    def loss(logits, targets):
        return (nn.losses.cross_entropy(logits, targets) * (labels != -100)).sum()

    expected = mx.value_and_grad(loss)(logits, mx.maximum(labels, 0))
    with mi.patch():
        with pytest.raises(IndexError, match="index -100 "):
            loss(logits, labels).item()
        replaced = mx.value_and_grad(loss)(logits, mx.maximum(labels, 0))
    with mi.patch(mode="fill"):
        filled = mx.value_and_grad(loss)(logits, labels)
    assert all(map(mx.allclose, (*replaced, *filled), expected * 2))


def test_assignment_changes_the_array_object_and_no_copy_of_it():
    a = mx.zeros(3)
    alias, copy = a, a[...]
    with mi.patch():
        a[mx.array([0, 2])] += 1
    assert (alias.tolist(), copy.tolist()) == ([1, 0, 1], [0, 0, 0])


def test_plain_slices_keep_the_stock_path():
    def graph():
        return graph_of(assigned(X, np.s_[0, 1:], 2)[::-1, None, 1])

    expected = graph().count("label")
    with mi.patch():
        assert graph().count("label") == expected
        assert "SliceUpdate" in graph()


@pytest.mark.parametrize(
    "function",
    [lambda x: mx.where(x > 0, x * 2, x) + 1, lambda x: x + mx.where(SORTED > 1, 0.0, -mx.inf)],
)
def test_where_still_fuses_under_compile(function):
    with mi.patch():
        graph = graph_of(mx.compile(function)(X))
    assert graph.count("shape=rectangle") == 1, graph


def test_unpatch_restores_everything():
    before = namespaces()
    mi.patch()
    mi.patch("clip")
    assert namespaces() != before
    mi.unpatch()
    assert namespaces() == before


def test_nested_blocks_and_exceptions_restore_the_outer_mode():
    before, outside = namespaces(), mx.array([5])
    with mi.patch("clip"):
        with suppress(KeyError), mi.patch("wrap"):
            assert SORTED[outside].item() == mx.take(SORTED, outside).item() == 2
            raise KeyError
        assert SORTED[outside].item() == mx.take(SORTED, outside).item() == 5
    assert namespaces() == before


def test_unpatch_inside_a_block_holds():
    before = namespaces()
    with mi.patch(), mi.patch():
        mi.unpatch()
    assert namespaces() == before


def test_unknown_mode_patches_nothing():
    before = namespaces()
    with pytest.raises(ValueError, match=r"^\[patch\] .*'clamp'"):
        mi.patch("clamp")
    assert namespaces() == before


def program(x):
    x = assigned(x, (0, mx.arange(2)), 1.0)
    return mx.where(x > 0, x, 0).cumsum(1)[:, mx.arange(3)] + mx.take(x, IDS)[0, 0]


def test_export_works_while_patched(tmp_path):
    one, many = str(tmp_path / "one.mlxfn"), str(tmp_path / "many.mlxfn")
    with mi.patch():
        mx.export_function(one, program, X)
        with mx.exporter(many, program) as exporter:
            exporter(X)
        assert mx.cumsum(mx.ones(3000, mx.float16))[-1].item() == 3000
    for path in (one, many):
        assert mx.import_function(path)(X)[0].tolist() == program(X).tolist()


def test_export_of_a_function_that_holds_a_lazy_patched_array(tmp_path):
    path = str(tmp_path / "f.mlxfn")
    with mi.patch():
        frequencies = 2.0 ** mx.arange(4)
        mx.export_function(path, lambda x: x * frequencies, X)
    assert mx.import_function(path)(X)[0][0].tolist() == [3, -2, 16, 12]


def test_exporting_one_of_our_ops_is_a_clear_error(tmp_path):
    with pytest.raises(ValueError, match=r"\[export_function\] .*mlx_indexing\.Scan"):
        mx.export_function(str(tmp_path / "f.mlxfn"), lambda x: mi.cumsum(x), X)
