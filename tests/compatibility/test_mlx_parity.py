"""An op that MLX also has accepts every call that MLX's does, and gives its shape and dtype."""

import itertools

import mlx.core as mx
import numpy as np
import pytest

from tests.compatibility.mlx_calls import CALLS, can_stock_judge
from tests.support.arrays import mx_dtype, to_mx, to_np
from tests.support.marks import IS_OLDER_MLX
from tests.table import for_ops
from tests.table.checks import assert_close, fetch, leaves, naming

ORDER_IS_OPEN = ("topk", "argpartition", "partition")


@pytest.fixture(autouse=True)
def _on_the_cpu():
    """Stock MLX takes the most dtypes there."""
    with mx.stream(mx.cpu):
        yield


@for_ops(lambda op: op.in_mlx and (hasattr(mx, op.name) or not IS_OLDER_MLX))
def test_every_call_that_mlx_accepts(op):
    accepted = 0
    for call in CALLS[op.name]():
        # Ours has the newer default axis. The patch keeps the older.
        lacks_axis = (
            op.name == "take_along_axis" and len(call.args) < 3 and "axis" not in call.kwargs
        )
        if not can_stock_judge(op.name, call) or (IS_OLDER_MLX and lacks_axis):
            continue
        operands = list(map(to_mx, call.arrays))
        try:
            stock = call.apply(getattr(mx, op.name), operands)
        except (TypeError, ValueError, IndexError, RuntimeError):
            continue
        if op.indexed and call.args[0].size == 0 and any(map(np.size, call.args[1:3])):
            continue  # MLX checks neither the indices nor the values that meet an empty array.
        accepted += 1
        with naming(op, call):
            ours = op.run(call, operands)
            assert type(ours) is type(stock)
            for got, wanted in zip(fetch(ours), leaves(stock), strict=True):
                assert (got.shape, mx_dtype(got.dtype)) == (wanted.shape, wanted.dtype)
                if op.name not in ORDER_IS_OPEN:
                    assert_close(got, to_np(wanted), floor=1e5 if got.itemsize == 2 else 1)
    assert accepted > 20


@for_ops(lambda op: op.name == "where")
def test_where_takes_numpy_arrays_as_mlx_does(op):
    for args in itertools.product([np.array([1, 0])], *[(np.ones(2), np.arange(2), 3)] * 2):
        assert_close(*fetch(op.function(*args)), to_np(mx.where(*args)))
