"""Generated subscripts, as in `a[key]`."""

import mlx.core as mx
import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

generated = settings(max_examples=400, deadline=None, derandomize=True, database=None)


@st.composite
def arrays_and_keys(draw, masks=True):
    """An array whose elements all differ, and a valid NumPy key for it."""
    shape = draw(hnp.array_shapes(min_dims=0, max_dims=5, min_side=0, max_side=4))
    kinds = ["int", "slice", "whole", "array", "array"] + ["mask"] * masks
    # Index arrays broadcast to `block`, and each mask has as many true entries as its last axis.
    block = draw(hnp.array_shapes(min_dims=1, max_dims=2, min_side=0, max_side=3))
    entries, axis = [], 0
    while axis < len(shape):
        size, kind = shape[axis], draw(st.sampled_from(kinds))
        covered = shape[axis : axis + draw(st.integers(1, 2))]
        if kind == "mask" and np.prod(covered) >= block[-1]:
            order = np.array(draw(st.permutations(range(np.prod(covered)))), int)
            entries.append((order < block[-1]).reshape(covered))
            axis += len(covered) - 1
        elif kind == "int" and size:
            entries.append(draw(st.integers(-size, size - 1)))
        elif kind == "array" and size:
            dims = [draw(st.sampled_from([1, n, n])) for n in block[draw(st.integers(0, 2)) :]]
            entries.append(draw(hnp.arrays(np.int32, dims, elements=st.integers(-size, size - 1))))
        elif kind == "whole":
            entries.append(slice(None))
        else:
            end = st.none() | st.integers(-6, 6)
            entries.append(slice(draw(end), draw(end), draw(st.sampled_from([None, 2, -1, -3]))))
        axis += 1
    start = draw(st.integers(0, len(entries)))
    stop = draw(st.integers(start, min(start + 2, len(entries))))
    entries = draw(
        st.sampled_from([entries, entries[:stop], [*entries[:start], ..., *entries[stop:]]])
    )
    for extra in draw(st.lists(st.sampled_from([None, None, True][: 2 + masks]), max_size=2)):
        entries.insert(draw(st.integers(0, len(entries))), extra)
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape), tuple(entries)


def in_mlx(key):
    return tuple(mx.array(entry) if isinstance(entry, np.ndarray) else entry for entry in key)
