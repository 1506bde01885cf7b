"""getitem and setitem against NumPy."""

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mlx_indexing as mi
from tests.support.subscripts import arrays_and_keys, generated, in_mlx

s_ = np.s_


def assert_same(actual, expected):
    mi.eval(actual)
    np.testing.assert_array_equal(np.array(actual), expected, strict=True)


@generated
@given(arrays_and_keys())
def test_getitem_matches_numpy(case):
    a, key = case
    assert_same(mi.getitem(mx.array(a), in_mlx(key)), a[key])


@generated
@given(arrays_and_keys(), st.data())
def test_setitem_matches_numpy(case, data):
    a, key = case
    selected = np.shape(a[key])
    shape = selected[data.draw(st.integers(0, len(selected))) :]
    shape = [data.draw(st.sampled_from([n, n, 1])) for n in shape]
    values = -1 - np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    # NumPy does not promise that the last duplicate wins, so spell the order out.
    expected = a.flatten()
    for place, value in np.broadcast(a[key], values):
        expected[int(place)] = value
    original = mx.array(a)
    assert_same(mi.setitem(original, in_mlx(key), mx.array(values)), expected.reshape(a.shape))
    assert_same(original, a)


@settings(generated, max_examples=100)
@given(arrays_and_keys())
def test_gradient_counts_the_reads(case):
    a, key = case
    gradient = mx.grad(lambda x: mi.getitem(x, in_mlx(key)).sum())(mx.array(a))
    reads = np.bincount(np.ravel(a[key]).astype(int), minlength=a.size)
    assert_same(gradient, reads.reshape(a.shape).astype(np.float32))


A = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.mark.parametrize(
    "key",
    [
        [1, 0],
        [],
        [True, False],
        range(2),
        np.uint8(1),
        np.array([1], np.uint64),
        A > 10,
        A[..., 0] > 10,
        False,
        np.True_,
        s_[:, (0, 2)],
        s_[:, [0], ..., [1, 2]],
        s_[0, :, [1, 2]],
        s_[..., np.zeros(4, bool)],
    ],
    ids=lambda key: " ".join(repr(key).split())[:30],
)
def test_kinds_of_key(key):
    assert_same(mi.getitem(mx.array(A), key), A[key])
    expected = A.copy()
    expected[key] = -A[key]
    assert_same(mi.setitem(mx.array(A), key, -A[key]), expected)


@pytest.mark.parametrize("op", ["getitem", "setitem"])
@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        (2, IndexError, "index 2 is out of bounds for axis 0 with size 2"),
        (s_[None, ..., -5], IndexError, "index -5 is out of bounds for axis 2 with size 4"),
        (mx.array([0, 2]), IndexError, r"index 2 \(at position 1\) .* axis 0 with size 2"),
        (s_[None, :, [3]], IndexError, "index 3 .* axis 1 with size 3"),
        (s_[[0], 1:, [4]], IndexError, "index 4 .* axis 2 with size 4"),
        (s_[0, 0, 0, 0], IndexError, r"4 axes of shape \(2, 3, 4\)"),
        (s_[..., 0, ...], IndexError, "one Ellipsis"),
        (s_[:, [True, False]], IndexError, r"mask of shape \(2,\) .* axis 1"),
        (s_[[0, 1], [0, 1, 2]], IndexError, "do not broadcast"),
        (s_[::0], ValueError, "step cannot be zero"),
        (1.0, TypeError, "float"),
        ([0.5], TypeError, "float32"),
    ],
)
def test_bad_keys(op, key, error, message):
    values = [0.0] * (op == "setitem")
    with pytest.raises(error, match=rf"^\[{op}\] .*{message}"):
        getattr(mi, op)(mx.array(A), key, *values)


@pytest.mark.parametrize("key", [0, [0, 1], A > 20, s_[:, A[0] > 8], A[..., 0] > 10])
def test_values_that_do_not_fit(key):
    with pytest.raises(ValueError, match=r"^\[setitem\] values of shape \(5,\)"):
        mi.setitem(mx.array(A), key, mx.zeros(5))


def test_lazy_index_is_reported_by_eval():
    result = mi.getitem(mx.array(A), s_[:, :, mx.array([1, 2]) * 2])
    with pytest.raises(IndexError, match=r"^\[getitem\] index 4 .* axis 2 with size 4"):
        mi.eval(result)


def test_bounds_modes():
    a = mx.array([10, 20, 30])
    assert mi.getitem(a, [0, 5], mode="fill", fill_value=-1).tolist() == [10, -1]
    assert mi.getitem(a, 5, mode="clip").item() == 30
    assert mi.getitem(a, 4, mode="wrap").item() == 20
    assert mi.setitem(a, [-1, 1], 0, mode="drop", wrap_negative=False).tolist() == [10, 0, 30]
    assert mi.setitem(a, -1, 0, mode="drop", wrap_negative=False).tolist() == [10, 20, 30]
    with pytest.raises(ValueError, match=r"^\[getitem\] .*mode"):
        mi.getitem(a, 0, mode="ignore")


@pytest.mark.parametrize(
    ("key", "values"),
    [
        (lambda a: a > 10, 0.0),
        (lambda a: s_[:, a[0, :, 0] > 2], A[0, 0]),
        (lambda a: s_[1, 1:, a[0, 0] > 1], 7.0),
        (lambda a: a > 20, A[0, 0, :3]),
    ],
)
def test_mask_assignment_compiles(key, values):
    expected = A.copy()
    expected[key(A)] = values
    assert_same(mx.compile(lambda a: mi.setitem(a, key(a), values))(mx.array(A)), expected)


def test_mask_read_under_compile_says_what_to_use():
    with pytest.raises(ValueError, match=r"^\[getitem\] .*size="):
        mx.compile(lambda a: mi.getitem(a, a > 0))(mx.array(A))


def test_mask_made_from_the_traced_array_differentiates():
    gradient = mx.grad(lambda a: mi.getitem(a, a > 10).sum())(mx.array(A))
    assert_same(gradient, (A > 10).astype(np.float32))


def test_setitem_gradients():
    def total(a, values):
        return (mi.setitem(a, s_[1:, [0, 0, 2]], values) * mx.arange(6).reshape(2, 3)).sum()

    of_a, of_values = mx.grad(total, (0, 1))(mx.zeros((2, 3)), mx.zeros(3))
    assert of_a.tolist() == [[0, 1, 2], [0, 4, 0]]
    assert of_values.tolist() == [0, 3, 5]


def test_vmap_over_array_and_key():
    rows, cols = np.array([[0, 2], [1, 1]]), np.array([[3, 0], [1, 2]])
    mapped = mx.vmap(lambda a, i, j: mi.getitem(a, (i, j)))(*map(mx.array, (A, rows, cols)))
    assert_same(mapped, A[[[0], [1]], rows, cols])


def test_a_slice_is_assigned_in_every_mapped_example():
    assigned = mx.vmap(lambda a: mi.setitem(a, np.s_[1::2], mx.array([7, 8])))(mx.zeros((2, 4)))
    assert assigned.tolist() == [[0, 7, 0, 8]] * 2
