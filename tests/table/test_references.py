"""The references themselves, against stock MLX, PyTorch and plain loops."""

import mlx.core as mx
import numpy as np
import pytest

from tests.compatibility.mlx_calls import can_stock_judge
from tests.support.arrays import COMPLEX64, FLOAT32, INT32, to_mx, to_np
from tests.support.marks import IS_OLDER_MLX
from tests.table import BY_NAME, for_ops
from tests.table.checks import assert_matches, leaves, naming
from tests.table.record import ORDINARY, with_axis
from tests.table.rules import along


def beyond_mlx(op, call):
    return (
        {"initial", "resets", "descending"} & call.kwargs.keys()
        or op.missing_size(call)
        or (IS_OLDER_MLX and not hasattr(mx, op.name))
        or not can_stock_judge(op.name, call)
        or (op.name == "put_along_axis" and len(call.arrays) == 2)
        or (op.name == "unique" and "axis" in call.kwargs)
        or (op.name == "repeat" and len(call.arrays) == 2)
        or (op.name == "searchsorted" and call.args[0].ndim > 1)
    )


@for_ops(lambda op: op.in_mlx)
def test_against_stock_mlx(op):
    for dtype in (FLOAT32, INT32, COMPLEX64):
        for call in op.samples(ORDINARY, rounds=4, dtype=dtype):
            if not beyond_mlx(op, call):
                with naming(op, call), mx.stream(mx.cpu):
                    result = call.apply(getattr(mx, op.name), map(to_mx, call.arrays))
                    assert_matches(op, call, list(map(to_np, leaves(result))))


def test_unique_slices_against_numpy():
    op = BY_NAME["unique"]
    for call in op.samples(ORDINARY, rounds=6):
        if "size" not in call.kwargs:
            wanted = leaves(np.unique(*call.args, **call.kwargs))
            for x, y in zip(leaves(op.expected(call)), wanted, strict=True):
                np.testing.assert_array_equal(x, y)


@pytest.mark.parametrize("name", ["cumsum", "cummax", "linear_scan"])
def test_seeds_and_resets_against_a_loop(name):
    op = BY_NAME[name]
    advance, empty = {
        "cumsum": (np.add, 0),
        "cummax": (np.maximum, -np.inf),
        "linear_scan": (lambda h, a, b: a * h + b, 0),
    }[name]
    for call in op.samples(ORDINARY, rounds=4):
        if "axis" not in call.kwargs:
            continue
        inputs, options = np.broadcast_arrays(*call.args), call.kwargs
        shape, axis = inputs[0].shape, options["axis"] % inputs[0].ndim
        resets = options.get("resets", np.array(False))
        resets = along(resets, axis, len(shape)) if resets.ndim == 1 else resets
        state = np.array(options.get("initial", empty), np.float64)
        state = state.reshape(with_axis(shape, axis)) if state.ndim else state
        steps = {}
        for t in range(shape[axis])[:: -1 if options.get("reverse") else 1]:
            before = np.where(np.broadcast_to(resets, shape).take(t, axis), empty, state)
            state = advance(before, *(x.take(t, axis) for x in inputs))
            steps[t] = state if options.get("inclusive", True) else before
        with naming(op, call):
            assert_matches(
                op, call, [np.stack([steps[t] for t in sorted(steps)], axis).astype("f")]
            )


class TestAgainstPyTorch:
    @pytest.fixture(autouse=True)
    def _import(self):
        self.torch = pytest.importorskip("torch")

    def tensor(self, x, shape=None):
        x = np.asarray(x, np.int64 if np.asarray(x).dtype.kind == "i" else None)
        return self.torch.tensor(x if shape is None else np.broadcast_to(x, shape).copy())

    def test_scatter_reduce(self):
        op = BY_NAME["scatter_reduce"]
        for dtype in (FLOAT32, INT32):
            for call in op.samples(ORDINARY, rounds=3, dtype=dtype):
                (a, indices, values), axis = call.args, call.kwargs["axis"]
                reduce = call.kwargs["reduce"]
                if axis is not None:
                    shape = with_axis(a.shape, axis % a.ndim, indices.shape[axis])
                    out = self.tensor(a).scatter_reduce(
                        axis,
                        self.tensor(indices % a.shape[axis], shape),
                        self.tensor(np.asarray(values, dtype), shape),
                        {"min": "amin", "max": "amax"}.get(reduce, reduce),
                        include_self=call.kwargs.get("include_self", True),
                    )
                    with naming(op, call):
                        assert_matches(op, call, [out.numpy().astype(dtype)])

    def test_segment_reduce(self):
        op = BY_NAME["segment_reduce"]
        for call in op.samples(ORDINARY[:2], rounds=12):
            (data, offsets), reduce = call.args, call.kwargs["reduce"]
            is_ours_alone = {"mask", "return_indices"} & call.kwargs.keys()
            if not is_ours_alone and reduce not in ("mean", "logsumexp") and len(offsets) > 1:
                out = self.torch.segment_reduce(
                    self.tensor(data),
                    reduce,
                    offsets=self.tensor(offsets),
                    initial=call.kwargs.get("initial"),
                )
                with naming(op, call):
                    assert_matches(op, call, [out.numpy()])

    def by_group(self, op):
        """Calls along axis 0, with the positions and the entries of each group."""
        for call in op.samples(ORDINARY[:2], rounds=6):
            data, ids = call.args
            if "initial" not in call.kwargs:
                places = {group: np.flatnonzero(ids == group) for group in ids}
                yield call, [(group, at, self.tensor(data[at])) for group, at in places.items()]

    def test_group_reduce(self):
        op = BY_NAME["group_reduce"]
        for call, groups in self.by_group(op):
            expected = leaves(op.expected(call))
            for group, at, entries in groups:
                out = leaves(getattr(entries, call.kwargs["reduce"])(0))
                with naming(op, call):
                    np.testing.assert_allclose(expected[0][group], out[0], rtol=1e-5, atol=1e-6)
                    if len(expected) > 1:
                        np.testing.assert_array_equal(expected[1][group], at[out[1].numpy()])

    def test_group_softmax(self):
        op = BY_NAME["group_softmax"]
        for call, groups in self.by_group(op):
            for _, at, entries in groups:
                np.testing.assert_allclose(op.expected(call)[at], entries.softmax(0), rtol=1e-5)

    def test_embedding_bag(self):
        op = BY_NAME["embedding_bag"]
        for call in op.samples(ORDINARY, rounds=6):
            (table, ids, offsets), reduce = call.args, call.kwargs["reduce"]
            weights = call.kwargs.get("weights")
            is_in_torch = reduce == "sum" or (reduce == "mean" and weights is None)
            if len(offsets) > 1 and table.ndim == 2 and is_in_torch:
                used = slice(offsets[0], offsets[-1])
                out = self.torch.nn.functional.embedding_bag(
                    *map(self.tensor, (ids[used], table, offsets - offsets[0])),
                    mode=reduce,
                    per_sample_weights=None if weights is None else self.tensor(weights[used]),
                    include_last_offset=True,
                )
                with naming(op, call):
                    assert_matches(op, call, [out.numpy()])
