"""Hypothesis drives each record's builder over shapes, dtypes, layouts and hostile contents.

Seeded and quick by default. MLX_INDEXING_EXAMPLES=N runs N fresh examples per op and backend.
"""

import os

import numpy as np
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st

import mlx_indexing as mi
from tests.support.arrays import FLOAT32, HALVES, INTEGERS, LAYOUTS, computed, repeated_along
from tests.support.nucleus import KINDS, assert_keeps_the_right_tokens, make_logits
from tests.table import dtypes_on, for_ops
from tests.table.checks import check, fetch
from tests.table.maker import Maker

EXAMPLES = os.environ.get("MLX_INDEXING_EXAMPLES")
examples = settings(
    max_examples=int(EXAMPLES or 25),
    derandomize=EXAMPLES is None,
    database=None,
    deadline=None,
    print_blob=True,
    suppress_health_check=list(HealthCheck),
)

SHORT = st.sampled_from([3, 1, 2, 5, 4, 0])
LONG = st.one_of(st.integers(0, 70), st.sampled_from([127, 128, 129, 255, 256, 257, 1025]))
SEEDS = st.integers(0, 2**32 - 1)


@st.composite
def geometries(draw, min_rank):
    shape = draw(st.lists(SHORT, min_size=min_rank, max_size=4))
    if not shape:
        return (), None
    axes = st.integers(0, len(shape) - 1)
    shape[draw(axes)] = draw(st.one_of(SHORT, LONG))
    return tuple(shape), draw(axes)


@st.composite
def calls(draw, op, dtypes):
    options = {
        "dtype": st.sampled_from(dtypes),
        "index_dtype": st.sampled_from(INTEGERS),
        "values": st.sampled_from(["hostile", "plain"]),
        "skew": st.sampled_from(["uniform", "few", "hot"]),
        "density": st.sampled_from([None, 0.3, 1, 2.5]),
        "seed": SEEDS,
    }
    if op.indexed:
        options["mode"] = st.sampled_from([None, "raise", "fill", "drop", "clip", "wrap"])
        options["wrap_negative"] = st.sampled_from([None, True, False])
    elif op.name in ("bincount", "masked_scatter"):
        options["mode"] = st.sampled_from([None, "raise"])
    maker = Maker(**{name: draw(strategy) for name, strategy in options.items()})
    shape, axis = draw(geometries(op.min_rank))
    with np.errstate(all="ignore"):
        call = op.build(maker, shape, axis, **draw(st.sampled_from(op.variants)))
    broadcasts = st.sampled_from([None] * 9 + [0, 1, -1])
    return call.with_arrays(
        [x if (axis := draw(broadcasts)) is None else repeated_along(x, axis) for x in call.arrays]
    )


@for_ops()
@examples
@given(data=st.data())
def test_any_call_matches_the_reference(backend, op, data):
    def drawn_layout(x):
        is_broadcast = 0 in x.strides
        view = (LAYOUTS[0] if is_broadcast else data.draw(st.sampled_from(LAYOUTS)))(x)
        return computed(view) if data.draw(st.booleans(), label="computed") else view

    check(op, data.draw(calls(op, dtypes_on(backend, op.dtypes))), drawn_layout)


@examples
@given(
    kind=st.sampled_from(KINDS),
    vocabulary=st.integers(1, 3000),
    seed=SEEDS,
    dtype=st.sampled_from([FLOAT32, *HALVES]),
    layout=st.sampled_from(LAYOUTS),
    filters=st.fixed_dictionaries(
        {"order": st.sampled_from(["mlx_lm", "transformers"])},
        optional={
            "temperature": st.floats(0.125, 8, width=32),
            "top_k": st.integers(0, 3100),
            "top_p": st.floats(2**-10, 1, width=32),
            "min_p": st.floats(2**-40, 1 - 2**-10, width=32),
            "min_tokens_to_keep": st.integers(1, 9),
        },
    ),
)
def test_any_filters_keep_the_right_tokens(backend, kind, vocabulary, seed, dtype, layout, filters):
    row = make_logits(kind, vocabulary, seed).astype(dtype)
    filtered, token = fetch([op(layout(row), **filters) for op in (mi.filter_logits, mi.sample)])
    note(f"drew {token}")
    survives = filtered.astype(FLOAT32) > -np.inf
    assert_keeps_the_right_tokens(row.astype(FLOAT32), survives, **filters)
    assert survives[token]
