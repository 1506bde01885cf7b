"""Every op against its reference, over dtypes, layouts and the ways to pass an argument."""

import inspect
import itertools

import mlx.core as mx
import numpy as np

from tests.support.arrays import (
    INTEGERS,
    LAYOUTS,
    computed,
    lazy,
    repeated_along,
    to_mx,
)
from tests.table import dtypes_on, for_ops, takes_arrays, takes_indices
from tests.table.checks import assert_matches, check, fetch, naming
from tests.table.record import ORDINARY, Call


@for_ops()
def test_every_dtype(backend, op):
    for dtype in dtypes_on(backend, op.dtypes):
        for call in op.samples(dtype=dtype):
            check(op, call)


@for_ops(takes_arrays)
def test_nan_infinity_extremes_and_raw_bits(backend, op):
    geometries = (((7,), 0), ((37,), 0), ((5, 19), 0), ((3, 18), 1))
    for dtype in dtypes_on(backend, op.dtypes):
        for call in op.samples(geometries, dtype=dtype, values="hostile"):
            check(op, call)


@for_ops(takes_indices)
def test_every_index_dtype(backend, op):
    # An axis of 300 is longer than 8-bit indices can count.
    for index_dtype in INTEGERS:
        for call in op.samples((*ORDINARY, ((300,), 0)), index_dtype=index_dtype):
            check(op, call)


@for_ops(takes_arrays)
def test_every_layout(backend, op):
    dtypes = itertools.cycle(dtypes_on(backend, op.dtypes))
    geometries = (*ORDINARY, ((35, 18), 0), ((18, 35), 1), ((3, 0), 0))
    for layout in LAYOUTS[1:]:
        for call in op.samples(geometries, dtype=next(dtypes)):
            check(op, call, layout)


@for_ops(takes_arrays)
def test_a_different_layout_for_each_argument(backend, op):
    layouts = itertools.cycle(LAYOUTS[1:])

    def mixed_layouts(x):
        return computed(next(layouts)(x))

    for call in op.samples(ORDINARY, rounds=3):
        check(op, call, mixed_layouts)


@for_ops(takes_arrays)
def test_broadcast_arguments(backend, op):
    for number, call in enumerate(op.samples(ORDINARY, rounds=2)):
        for which, x in enumerate(call.arrays):
            arrays = call.arrays
            arrays[which] = repeated_along(x, number + which)
            check(op, call.with_arrays(arrays))


@for_ops(takes_arrays)
def test_inputs_that_are_lazy_and_that_nobody_holds(backend, op):
    for call in op.samples(rounds=2):
        check(op, call, lazy)
        for place in (lazy, *LAYOUTS):
            with naming(op, call, "placed by", place.__name__):
                result = op.run(call, map(place, call.arrays))
                assert_matches(op, call, fetch(result))


@for_ops(takes_indices)
def test_indices_as_numpy_arrays_lists_and_ints(op):
    def as_numpy(x):
        return to_mx(x) if x.dtype.kind != "i" else x.astype(np.int64)

    def as_python(x):
        return x.tolist() if x.dtype.kind == "i" and (x.size or x.ndim == 1) else to_mx(x)

    for call, place in itertools.product(op.samples(rounds=2), (as_numpy, as_python)):
        with naming(op, call, place.__name__):
            assert_matches(op, call, fetch(op.run(call, map(place, call.arrays))))


@for_ops()
def test_argument_order_names_and_defaults(op):
    """The reference has the documented signature, so respelling a call must change nothing."""
    signature = inspect.signature(op.reference)
    defaults = {name: p.default for name, p in signature.parameters.items()}
    for call in op.samples(rounds=3):
        bound = signature.bind(*call.args, **call.kwargs)
        given = {
            name: value
            for name, value in call.kwargs.items()
            if isinstance(value, np.ndarray) or value != defaults.get(name)
        }
        by_name = dict(zip(defaults, call.args, strict=False)) | call.kwargs
        bound.apply_defaults()
        for spelling in (
            Call(*bound.args, **bound.kwargs),
            Call(*call.args, **given),
            Call(**by_name),
        ):
            with naming(op, spelling):
                assert_matches(op, call, fetch(op.run(spelling, map(to_mx, spelling.arrays))))


@for_ops()
def test_any_stream(op):
    other = mx.new_stream(mx.cpu)
    for call in op.samples(ORDINARY):
        for stream in (other, mx.cpu, mx.Device(mx.cpu), None):
            with naming(op, call, "on", stream):
                result = op.run(call.with_options(stream=stream), map(lazy, call.arrays))
                assert_matches(op, call, fetch(result))
        with mx.stream(other):
            check(op, call, lazy)


@for_ops(takes_arrays)
def test_a_call_evaluates_nothing(op):
    """Evaluating any input would allocate the ballast that it depends on."""
    for call in op.samples(ORDINARY, rounds=2):
        if not op.missing_size(call):
            with naming(op, call):
                ballast = mx.arange(1 << 20).sum()
                operands = [mx.depends(to_mx(x), ballast) for x in call.arrays]
                mx.reset_peak_memory()
                before = mx.get_active_memory()
                op.run(call, operands)
                assert mx.get_peak_memory() < before + (1 << 20)
