"""Python numbers, lists, NumPy arrays and PyTorch tensors give the right value or a clear error."""

import bisect
import itertools
import math

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi
from tests.support.arrays import BFLOAT16, FLOATS, INTEGERS, to_mx
from tests.support.backends import has_float64
from tests.table import for_ops
from tests.table.checks import assert_matches, fetch, naming
from tests.table.record import ORDINARY

BYTES, MASK = mx.array([1, 2], mx.int8), [True, False]
ASSIGNMENTS = {
    "put_along_axis": lambda a, x: mi.put_along_axis(a, [0], x),
    "index_put": lambda a, x: mi.index_put(a, [0], x),
    "scatter_nd": lambda a, x: mi.scatter_nd(a, [[0]], x),
    "slice_assign": lambda a, x: mi.slice_assign(a, x, 0),
    "setitem": lambda a, x: mi.setitem(a, [0], x),
    "masked_fill": lambda a, x: mi.masked_fill(a, MASK, x),
    "masked_scatter": lambda a, x: mi.masked_scatter(a, MASK, x),
    "take": lambda a, x: mi.take(a, [7], mode="fill", fill_value=x),
}
FOLDS = {
    "index_add": lambda a, x: mi.index_add(a, [0], x),
    "index_reduce": lambda a, x: mi.index_reduce(a, [0], x, reduce="prod"),
    "scatter_reduce": lambda a, x: mi.scatter_reduce(a, [0], x, reduce="mean"),
    "cumsum": lambda a, x: mi.cumsum(a, initial=x),
    "segment_reduce": lambda a, x: mi.segment_reduce(a, [0, 2], initial=x),
}


def spellings(number):
    return number, [number], (np.array(number),), np.array([number]), np.array(number)[()]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("name", ASSIGNMENTS | FOLDS)
def test_a_number_that_the_dtype_cannot_hold(name):
    misfits = [(mx.int8, x) for x in (300, -129, 300.0, math.nan, math.inf, 1j)]
    for dtype, number in [*misfits, (mx.uint64, -1), (mx.int64, 2**63), (mx.float32, 1j)]:
        for value in spellings(number):
            with pytest.raises(ValueError, match=rf"^\[{name}\] .*(does not fit|must be whole)"):
                (ASSIGNMENTS | FOLDS)[name](BYTES.astype(dtype), value)


@pytest.mark.parametrize("name", ASSIGNMENTS)
def test_the_extremes_of_a_dtype_are_stored_exactly(name):
    extremes = (mx.int8, -128), (mx.int64, 2**63 - 1), (mx.uint64, 2**64 - 1), (mx.float64, 0.1)
    for dtype, number in extremes:
        for value in spellings(number):
            with mx.stream(mx.cpu):
                assert ASSIGNMENTS[name](BYTES.astype(dtype), value).tolist()[0] == number


@pytest.mark.parametrize("name", FOLDS)
def test_a_fraction_in_an_integer_fold(name):
    for fraction, whole in zip(spellings(0.5), spellings(3.0), strict=True):
        with pytest.raises(ValueError, match=rf"^\[{name}\] .*must be whole"):
            FOLDS[name](BYTES, fraction)
        assert FOLDS[name](BYTES, whole).tolist() == FOLDS[name](BYTES, 3).tolist()


def test_lists_keep_64_bits_beside_an_array_that_has_them():
    large = [2**64 - 1, 2**25 + 1]
    assert mi.cummax(large[::-1]).tolist() == large[::-1]
    assert mi.where(False, mx.zeros(2, mx.uint64), large).tolist() == large
    with mx.stream(mx.cpu):
        assert mi.where(False, mx.zeros(1, mx.float64), [0.1]).tolist() == [0.1]
        assert mi.linear_scan([0.1, 0.1], mx.array([1, 0], mx.float64)).tolist() == [1, 0.1]


@pytest.mark.parametrize("weights", [[0.5, 0.25], mx.array([0.5, 0.25]), np.array([0.5, 0.25])])
def test_float_weights_on_an_integer_table(backend, weights):
    table = mx.array([[1], [3]], mx.int8)
    for reduce, wanted in (("sum", 1.25), ("mean", 0.625), ("max", 0.75)):
        bags = mi.embedding_bag(table, [0, 1], [0, 2], reduce, weights)
        assert (bags.dtype, bags.item()) == (mx.float32, wanted)


def edges(dtype):
    """In order, the values of `dtype` near where any dtype starts to round, or ends."""
    powers = [
        2**n + step for n in (7, 8, 11, 16, 24, 25, 31, 32, 53, 63, 64) for step in (-1, 0, 1)
    ]
    numbers = [0, 1, *powers, *(-n for n in powers)]
    if dtype in INTEGERS:
        return np.array(
            sorted(n for n in numbers if np.iinfo(dtype).min <= n <= np.iinfo(dtype).max), dtype
        )
    with np.errstate(over="ignore"):
        return np.sort(np.array([*numbers, 0.5, -0.5, math.inf, -math.inf], float)).astype(dtype)


@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted_compares_any_two_dtypes_exactly(backend, side):
    dtypes = [d for d in (*INTEGERS, *FLOATS) if has_float64(backend) or d != np.float64]
    search = getattr(bisect, f"bisect_{side}")
    for first, second in itertools.product(dtypes, repeat=2):
        sequence, values = to_mx(edges(first)), to_mx(edges(second))
        # Python compares its ints with its floats exactly.
        wanted = [search(sequence.tolist(), value) for value in values.tolist()]
        assert mi.searchsorted(sequence, values, side).tolist() == wanted, (first, second)


def test_searchsorted_for_typed_numbers(backend):
    for dtype in (mx.uint64, mx.int64, mx.int32):
        sequence = mx.array([2**25 + n for n in range(4)], dtype)
        for number, place in ((2**25 + 1, 1), (2**25 + 1.5, 2), (-1, 0), (2**63, 4), (math.nan, 4)):
            for value in spellings(number):
                assert mi.searchsorted(sequence, value).item() == place
    assert mi.searchsorted(mx.array([2.0**24, 2.0**24 + 2]), 2**24 + 1).item() == 1
    for dtype in (mx.float32, mx.float64)[: 1 + has_float64(backend)]:
        tenths = mx.array([0.1, 0.2, 0.3], dtype)
        for value, (side, place) in itertools.product(spellings(0.2), (("left", 1), ("right", 2))):
            assert mi.searchsorted(tenths, value, side).item() == place
            assert mi.searchsorted([0.1, 0.2, 0.3], tenths[1], side).item() == place


def test_searchsorted_keeps_the_64_bits_of_a_typed_sequence():
    times = [1.7e9, 1.7e9 + 1, 1.7e9 + 2]
    for sequence in (times, np.array(times)):
        for value in (*spellings(1.7e9 + 1), 1_700_000_001, mx.array(1_700_000_001)):
            assert mi.searchsorted(sequence, value).item() == 1
    assert mi.searchsorted([0.1, 0.2, 0.3], np.float32(0.2), "left").item() == 1


def test_searchsorted_across_dtypes_under_transforms():
    rows, values = mx.array([[0, 2**25, 2**25 + 1], [1, 2, 3]]), mx.array([[2.0**25], [1.5]])

    def search(rows, values):
        return mi.searchsorted(rows, values, "right")

    for function in (search, mx.vmap(search), mx.compile(search, shapeless=True)):
        assert function(rows, values).tolist() == [[2], [1]]
    assert mx.grad(lambda x: (x * search(rows, x)).sum())(values).tolist() == [[2], [1]]


@for_ops()
def test_every_op_takes_tensors(op, torch):
    def tensor(x):
        if x.dtype == BFLOAT16:
            return torch.tensor(x.astype(np.float32)).bfloat16()
        return torch.tensor(x, requires_grad=x.dtype == np.float32)

    # As in MLX, a number beside a tensor in `where` is float32.
    for dtype in {op.dtypes[0], BFLOAT16} & set(op.dtypes[:1] if op.name == "where" else op.dtypes):
        for call in op.samples(ORDINARY[:2], dtype=dtype):
            with naming(op, call):
                assert_matches(op, call, fetch(op.run(call, map(tensor, call.arrays))))


def test_tensors_as_keys(torch):
    a = np.arange(6).reshape(2, 3)
    for entry in ([1], [[1]], 1, [1, 0], [True, False], True):
        for key, same in ((torch.tensor(entry), entry), ((torch.tensor(entry), ...), (entry, ...))):
            assert mi.getitem(a, key).tolist() == a[same].tolist()
            written = a.copy()
            written[same] = -1
            assert mi.setitem(a, key, -1).tolist() == written.tolist()


def test_tensors_that_numpy_refuses(torch):
    assert mi.cumsum(torch.tensor([1j]).conj()).tolist() == [-1j]
    assert mi.sample(torch.tensor([0.0, 99.0]).bfloat16()).item() == 1
    with pytest.raises(ValueError, match=r"300\.0 does not fit"):
        mi.index_put(BYTES, [0], torch.tensor([300.0]).bfloat16())


def test_a_fill_value_whose_conversion_is_lazy(torch):
    a, two = mx.array([1.0, 5.0]), torch.tensor(2.0).bfloat16()
    assert mi.take(a, [9], mode="fill", fill_value=two).tolist() == [2]
    assert mi.masked_select(a, [True, False], size=2, fill_value=two).tolist() == [1, 2]
    assert mi.gather_blocks(a, [2], [[(0, 1, 1)]], two).tolist() == [5, 2]


def test_lists_that_mix_kinds_of_number():
    halves = [mx.array(1.0, mx.bfloat16), mx.array(2.0, mx.bfloat16)]
    assert mi.index_put(mx.zeros(2), [0, 1], halves).tolist() == [1, 2]
    assert mi.take(mx.array([5, 6, 7]), [np.uint64(1), -1]).tolist() == [6, 7]


@pytest.mark.parametrize(
    "function",
    [
        lambda a, i: mi.take(a, [i, i + 1]),
        lambda a, i: mi.take(a, (np.int64(0), i)),
        lambda a, i: mi.gather_nd(a, [[i, 0], [1, i]]),
        lambda a, i: mi.getitem(a, np.s_[:, [i, np.int64(2)]]),
        lambda a, i: mi.index_add(a, [i, 0], [[i], [7]]),
        lambda a, i: mi.slice_assign(a, -1, [i, 0], axis=1),
        lambda a, i: mi.segment_reduce(a, [0, i, 2]),
        lambda a, i: mi.repeat(a, [i, 1], 0, size=2),
        lambda a, i: mi.sample(a, top_k=[1, i + 1], temperature=[i * 0.5, 0]),
    ],
)
def test_a_list_may_hold_traced_arrays(function):
    a = mx.array([[1, 2, 3], [4, 5, 6]])
    wanted = [function(a, i).tolist() for i in (0, 1)]
    assert mx.vmap(function, (None, 0))(a, mx.arange(2)).tolist() == wanted
    compiled = mx.compile(function)
    assert [compiled(a, mx.array(i)).tolist() for i in (0, 1)] == wanted


def test_computed_indices_in_a_list_are_checked_at_the_call():
    with pytest.raises(IndexError, match=r"^\[take\] index 7"):
        mi.take(BYTES, [mx.array(0), mx.array(7)])


@pytest.mark.parametrize("empty", [[], np.array([])], ids=["list", "NumPy"])
def test_typed_indices_may_be_empty(empty):
    assert mi.take(BYTES, empty).shape == mi.getitem(BYTES, empty).shape == (0,)
    assert mi.bincount(empty, minlength=1).tolist() == [0]


def test_empty_float_indices_along_an_axis_as_in_mlx():
    empty = mx.array([])
    assert mi.take_along_axis(BYTES, empty).shape == (0,)
    assert mi.put_along_axis(empty, empty, empty).shape == (0,)


@pytest.mark.parametrize("kind", ["repetition", "presence", "frequency"])
def test_context_sizes(kind):
    def penalized(size):
        options = {f"{kind}_penalty": 2.0, f"{kind}_context_size": size}
        (processor,) = mi.make_logits_processors(**options)
        return (processor(mx.array([0, 1, 2]), mx.ones((1, 4))) < 1).sum().item()

    assert [penalized(size) for size in (None, 0, -1, 2, 9)] == [3, 3, 3, 2, 3]
    for size, error in ((-2, ValueError), (2.5, TypeError)):
        with pytest.raises(error, match=rf"^\[make_logits_processors\] {kind}_context_size"):
            penalized(size)


def test_the_bag_layer_takes_lists():
    layer = mi.nn.EmbeddingBag(2, 1)
    layer.weight = mx.array([[1.0], [4.0]])
    assert layer([[0, 1]], weights=[[2, 0.5]]).tolist() == [[4]]
