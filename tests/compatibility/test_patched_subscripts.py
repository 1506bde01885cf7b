"""What the patch adds to `a.at[key]` and to plain keys. test_patch_parity.py checks the rest."""

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given

import mlx_indexing as mi
from tests.compatibility.test_patch import X, assigned, graph_of
from tests.support.subscripts import arrays_and_keys, generated, in_mlx

UFUNCS = ("add", "subtract", "multiply", "divide", "maximum", "minimum")
OUTSIDE = (2, -3, np.int64(2), (0, 4), (..., -5), (None, 2, None), (slice(1), 4), (2, ..., 0))


@pytest.fixture(autouse=True)
def patched():
    with mi.patch():
        yield


@pytest.mark.parametrize("name", UFUNCS)
def test_updates_are_checked(backend, name):
    lazy = mx.array([3]) + 1
    for key in (*OUTSIDE, [2], (0, [4]), (slice(None), lazy), lazy):
        with pytest.raises(IndexError, match=rf"^\[at.{name}\] index -?\d .*out of bounds"):
            mx.eval(getattr(X.at[key], name)(2))


@pytest.mark.parametrize("key", OUTSIDE, ids=str)
def test_plain_integers_are_checked(key):
    with pytest.raises(IndexError, match=r"^\[getitem\] index -?\d is out of bounds"):
        X[key]
    with pytest.raises(IndexError, match=r"^\[setitem\] index -?\d is out of bounds"):
        assigned(X, key, 0)


@pytest.mark.parametrize(
    ("mode", "read", "written"),
    [("clip", 3, [1, 2, 9]), ("wrap", 2, [1, 9, 3]), ("fill", 0, [1, 2, 3])],
)
def test_plain_integers_and_updates_follow_the_mode(mode, read, written):
    a = mx.array([1, 2, 3])
    with mi.patch(mode):
        assert a[4].item() == read
        assert assigned(a, 4, 9).tolist() == written
        assert a.at[4].maximum(9).tolist() == a.at[[4]].maximum(9).tolist() == written


def test_a_negative_integer_after_none_counts_on_its_own_axis():
    update = mx.compile(lambda a: a.at[None, -1].add(1), shapeless=True)
    a, expected = mx.zeros((2, 3)), [[0, 0, 0], [1, 1, 1]]
    assert update(a).tolist() == assigned(a, (None, -1), 1).tolist() == expected


@pytest.mark.parametrize("name", ["maximum", "minimum"])
def test_extremes_keep_a_nan_wherever_it_stands(backend, name):
    at = mx.array([mx.nan, 0, 0]).at[mx.array([0, 1, 1, 2, 2])]
    assert isinstance(at, mx.ArrayAt)
    assert np.isnan(getattr(at, name)(mx.array([1, mx.nan, 3, 3, mx.nan]))).all()


def test_arrays_as_slice_bounds():
    a, start = mx.arange(6), mx.array(1) + 1
    window = np.s_[start : start + 3 : mx.array(2)]
    assert a[window].tolist() == [2, 4]
    assert X[0, :start].tolist() == [3, -1]
    assert assigned(a, window, 0).tolist() == [0, 1, 0, 3, 0, 5]
    assert a.at[window].add(10).tolist() == [0, 1, 12, 3, 14, 5]
    with pytest.raises(ValueError):
        a[mx.array([1, 2]) :]


@generated
@given(arrays_and_keys(masks=True))
def test_one_number_through_any_key_as_in_numpy(case):
    a, key = case[0].astype(np.float32), case[1]
    landed = np.bincount(np.ravel(np.arange(a.size).reshape(a.shape)[key]), minlength=a.size)
    landed, at = landed.reshape(a.shape), mx.array(a).at[in_mlx(key)]
    np.testing.assert_array_equal(at.add(3), a + 3 * landed)
    np.testing.assert_array_equal(at.multiply(-1), a * (-1) ** landed)
    np.testing.assert_array_equal(at.maximum(5), np.where(landed, np.maximum(a, 5), a))


def test_a_value_for_each_true_entry_of_a_mask():
    assert X.at[X > 4].subtract([1, 2])[1].tolist() == [-5, 8, 2, 4]


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
def test_updates_accumulate_in_float32(backend, dtype):
    ids, a = mx.zeros(4096, mx.int32), mx.zeros((2, 2), dtype)
    assert a.at[ids].add(1)[0].tolist() == [4096] * 2
    assert a.at[:, ids].subtract(1)[:, 0].tolist() == [-4096] * 2
    assert a.at[ids, ids].add(mx.ones(4096, dtype))[0, 0].item() == 4096


@pytest.mark.parametrize(
    ("name", "factors", "of_array", "of_factors"),
    [
        ("multiply", [0, 4, 2], [0, 2, 1], [12, 0, 5]),
        ("divide", [1, 2, 4], [0.5, 0.25, 1], [-1.5, -0.75, -5 / 16]),
    ],
)
def test_products_have_gradients(backend, name, factors, of_array, of_factors):
    def total(a, values):
        return getattr(a.at[mx.array([0, 0, 1])], name)(values).sum()

    gradients = mx.grad(total, (0, 1))(mx.array([3.0, 5, 7]), mx.array(factors, mx.float32))
    assert [x.tolist() for x in gradients] == [of_array, of_factors]


def test_each_tie_gets_the_whole_gradient_as_in_mlx():
    def gradients(update):
        return [x.tolist() for x in mx.grad(update, (0, 1))(mx.zeros(1), mx.zeros(3))]

    ids = mx.zeros(3, mx.int32)
    assert gradients(lambda a, v: a.at[ids].maximum(v).sum()) == [[1], [1] * 3]
    shared = gradients(lambda a, v: mi.index_reduce(a, ids, v, 0, "max").sum())
    assert shared == [[0.25], [0.25] * 3]


def test_updates_under_transforms(tmp_path):
    def update(a, ids):
        return a.at[ids].add(1).at[0].multiply(2)

    a, ids, path = mx.zeros(3), mx.array([[0, 0], [2, 1]]), str(tmp_path / "f.mlxfn")
    assert mx.vmap(update, (None, 0))(a, ids).tolist() == [[4, 0, 0], [0, 1, 1]]
    assert mx.compile(update)(a, ids).tolist() == [4, 1, 1]
    mx.export_function(path, update, a, ids)
    assert mx.import_function(path)(a, ids)[0].tolist() == [4, 1, 1]


def test_which_path_a_key_takes():
    assert "mlx_indexing.Scatter" in graph_of(X.at[:, [0]].add(1))
    assert "mlx_indexing" not in graph_of(X.at[-1, 1:].add(1)[1, -4])


def test_at_holds_the_array_as_it_was():
    a = mx.zeros(2)
    first, second = a.at[[0]], a.at[1]
    a[:] = 5
    assert (first.add(1).tolist(), second.add(1).tolist()) == ([1, 0], [0, 1])
    with pytest.raises(ValueError, match="needs a key"):
        a.at.add(1)
