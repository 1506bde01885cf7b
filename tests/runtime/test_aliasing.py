"""Reusing a buffer never changes an array that someone holds, nor one the op has yet to read."""

import mlx.core as mx
import numpy as np
import pytest

from tests.support.arrays import computed, lazy, to_mx, to_np
from tests.table import BY_NAME, for_ops, takes_arrays
from tests.table.checks import assert_matches, assert_same_bits, fetch, leaves, naming
from tests.table.record import ORDINARY, Call

SIDE = 67
_rng = np.random.default_rng(0)
ORDER = _rng.permutation(SIDE).astype(np.int32)
MASK = _rng.random((SIDE, SIDE)) < 0.5
# Valid as data and as indices into itself.
SQUARE = _rng.integers(SIDE, size=(SIDE, SIDE), dtype=np.int32)

# Each builds an op's arguments from one array, in a way that NumPy and MLX both understand.
SHARING = (
    ("take", lambda x: Call(x, x)),
    ("take_along_axis", lambda x: Call(x, x, axis=1)),
    ("take_along_axis", lambda x: Call(x.T, x, axis=0)),
    ("gather_2d", lambda x: Call(x, x, x.T)),
    ("put_along_axis", lambda x: Call(x, x, x, axis=1)),
    ("put_along_axis", lambda x: Call(x, x[::-1], x.T, axis=0)),
    ("scatter_reduce", lambda x: Call(x, x, x, axis=1)),
    ("index_put", lambda x: Call(x, ORDER, x)),
    ("index_put", lambda x: Call(x, x[0], x[::-1])),
    ("index_add", lambda x: Call(x, x[:, 0], x, axis=1)),
    ("index_reduce", lambda x: Call(x, ORDER, x, reduce="max", include_self=False)),
    ("scatter_nd", lambda x: Call(x, (x, x.T), x, reduce="sum")),
    ("slice_assign", lambda x: Call(x, x[:-1], 1)),
    ("slice_assign", lambda x: Call(x[1:], x[:-1], -1, axis=1, step=-1)),
    ("where", lambda x: Call(x, x, x)),
    ("where", lambda x: Call(MASK, x, x.T)),
    ("where", lambda x: Call(MASK[1:], x[1:], x[:-1])),
    ("where", lambda x: Call(MASK, x[0], x)),
    ("masked_fill", lambda x: Call(x, MASK, x[0, 0])),
    ("masked_scatter", lambda x: Call(x, MASK, x)),
    ("cumsum", lambda x: Call(x, axis=0, initial=x[0], inclusive=False)),
    ("cummax", lambda x: Call(x, axis=1, initial=x[0], reverse=True)),
    ("linear_scan", lambda x: Call(x, x)),
    ("linear_scan", lambda x: Call(x.T, x, initial=x[-1])),
)


def run_on_views(op, share, x):
    call = share(x).map(lambda leaf: to_mx(leaf) if isinstance(leaf, np.ndarray) else leaf)
    return op.function(*call.args, **call.kwargs)


@pytest.mark.parametrize(("name", "share"), SHARING, ids=[name for name, _ in SHARING])
def test_one_buffer_in_several_arguments(backend, name, share):
    op = BY_NAME[name]
    x = (SQUARE / SIDE).astype(np.float32) if name == "linear_scan" else SQUARE
    call = share(x)
    for function in (
        lambda x: run_on_views(op, share, x),
        mx.compile(lambda x: run_on_views(op, share, x)),
    ):
        handed_over, held = function(to_mx(x)), to_mx(x)
        assert_matches(op, call, fetch(handed_over))
        assert_matches(op, call, fetch(function(held)))
        assert_same_bits(to_np(held), x)


@for_ops(takes_arrays)
def test_an_input_that_shares_its_buffer_with_a_held_array(backend, op):
    for call in op.samples(ORDINARY[:2]):
        with naming(op, call):
            parents = [to_mx(x[None]) for x in call.arrays]
            result = op.run(call, [computed(parent.squeeze(0)) for parent in parents])
            assert_matches(op, call, fetch(result))

            inputs = list(map(to_mx, call.arrays))
            windows = [np.asarray(x) for x in inputs]
            result = op.run(call, inputs)
            del inputs
            assert_matches(op, call, fetch(result))

            for parent, window, x in zip(parents, windows, call.arrays, strict=True):
                assert_same_bits(to_np(parent)[0, ...], x)
                assert_same_bits(window, x)


@for_ops(takes_arrays)
def test_an_input_that_two_pending_ops_need(backend, op):
    for call in op.samples(ORDINARY[:2]):
        with naming(op, call):
            inputs = list(map(lazy, call.arrays))
            first, second = op.run(call, inputs), op.run(call, inputs)
            del inputs
            assert_matches(op, call, fetch(first))
            assert_matches(op, call, fetch(second))


@for_ops(lambda op: op.differentiable)
def test_the_backward_pass_still_sees_the_inputs(backend, op):
    """With nothing held, both passes may reuse buffers; the gradient must not notice."""
    for call in op.samples(ORDINARY[1:2], values="distinct"):
        floating = tuple(i for i, x in enumerate(call.arrays) if x.dtype.kind == "f")
        if floating:

            def loss(*operands, call=call):
                return mx.tanh(leaves(op.run(call, map(mx.contiguous, operands)))[0]).sum()

            with naming(op, call):
                held = list(map(to_mx, call.arrays))
                step = mx.value_and_grad(loss, floating)
                wanted = fetch(step(*held)[1])
                value, gradients = step(*map(to_mx, call.arrays))
                mx.eval(value)
                for got, first in zip(fetch(gradients), wanted, strict=True):
                    assert_same_bits(got, first)
                for operand, x in zip(held, call.arrays, strict=True):
                    assert_same_bits(to_np(operand), x)


def test_a_constant_captured_by_a_compiled_function(backend):
    add = BY_NAME["index_add"].function
    step = mx.compile(lambda values: add(mx.array([1, 2, 3]), [0, 0], values))
    assert [step(mx.array([1, 1])).tolist() for _ in range(3)] == [[3, 2, 3]] * 3
