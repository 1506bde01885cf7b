"""Every op under vmap, compile and checkpoint."""

from functools import partial

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi
from tests.support.arrays import is_inexact, to_mx
from tests.table import for_ops, takes_arrays
from tests.table.calculus import Differentiable
from tests.table.checks import assert_matches, fault_of, fetch, leaves, naming, reports
from tests.table.record import ORDINARY, SMALL, subsets


def lazy_recipes(op, geometries=ORDINARY, rounds=2, **options):
    """Those whose calls have a shape that does not depend on data."""
    recipes = [r for r in op.recipes(geometries, rounds, **options) if not op.missing_size(r())]
    return recipes or lazy_recipes(op, geometries, rounds + 1, **options)


def as_function(op, call):
    return lambda *operands: leaves(op.run(call, operands))


def mappings(count):
    return sorted(tuple(i in chosen for i in range(count)) for chosen in subsets(range(count)))


def check_vmap(op, recipe, levels):
    """Each of `levels`, outermost first, is a batch size and an `in_axes` entry per array."""
    call = recipe()
    sizes = [size for size, _ in levels]
    versions = {at: recipe(content=n).arrays for n, at in enumerate(np.ndindex(*sizes))}

    def version(which, at):
        mapped = [axes[which] is not None for _, axes in levels]
        return versions[tuple(i * m for i, m in zip(at, mapped, strict=True))][which]

    def stacked(which, at=()):
        if len(at) == len(levels):
            return version(which, at)
        size, axes = levels[len(at)]
        if axes[which] is None:
            return stacked(which, (*at, 0))
        return np.stack([stacked(which, (*at, i)) for i in range(size)], axes[which])

    function, count = as_function(op, call), len(call.arrays)
    for _, axes in levels[::-1]:
        function = mx.vmap(function, tuple(axes))
    with naming(op, call, "mapped as", levels):
        outputs = fetch(function(*(to_mx(stacked(which)) for which in range(count))))
        for at in versions:
            element = call.with_arrays([version(which, at) for which in range(count)])
            assert_matches(op, element, [np.asarray(output[at]) for output in outputs])


def in_axes(mapped, call, turn=0):
    pairs = zip(mapped, call.arrays, strict=True)
    return [(turn + k) % (x.ndim + 1) if m else None for k, (m, x) in enumerate(pairs)]


@for_ops(takes_arrays)
def test_vmap_over_every_subset_of_arguments(backend, op):
    for turn, recipe in enumerate(lazy_recipes(op, rounds=1)):
        call = recipe()
        for mapped in mappings(len(call.arrays)):
            check_vmap(op, recipe, [(3, in_axes(mapped, call, turn))])


@for_ops(takes_arrays)
def test_vmap_of_degenerate_shapes_and_of_itself(backend, op):
    rng = np.random.default_rng(0)
    for turn, recipe in enumerate(lazy_recipes(op, SMALL, rounds=1)):
        call = recipe()
        outer, inner = rng.choice(mappings(len(call.arrays)), 2)
        levels = [(2, [0 if m else None for m in outer]), (3, in_axes(inner, call, turn))]
        check_vmap(op, recipe, levels if turn % 3 else [(1, levels[0][1])])


@for_ops(lambda op: op.indexed)
def test_vmap_keeps_each_index_inside_its_own_element(backend, op):
    for mode, geometry in zip(("fill", "clip", "wrap"), ORDINARY, strict=False):
        for recipe in lazy_recipes(op, [geometry], rounds=1, mode=mode):
            check_vmap(op, recipe, [(3, [0] * len(recipe().arrays))])


@for_ops(lambda op: op.differentiable)
def test_vmap_of_a_gradient(backend, op):
    for recipe in lazy_recipes(op, ORDINARY[1:3], rounds=1, values="distinct"):
        calls = [recipe(content=n) for n in range(2)]
        floating = tuple(i for i, x in enumerate(calls[0].arrays) if is_inexact(x.dtype))
        if floating:
            function = as_function(op, calls[0])
            gradient = mx.grad(lambda *xs, f=function: mx.tanh(f(*xs)[0]).sum(), floating)
            with naming(op, calls[0]):
                batch = [np.stack(xs) for xs in zip(*(c.arrays for c in calls), strict=True)]
                got = fetch(mx.vmap(gradient)(*map(to_mx, batch)))
                for n, call in enumerate(calls):
                    for x, y in zip(got, fetch(gradient(*map(to_mx, call.arrays))), strict=True):
                        np.testing.assert_allclose(x[n], y, rtol=1e-4, atol=1e-5)


@for_ops()
def test_compile(backend, op):
    for recipe in lazy_recipes(op, rounds=1):
        compiled = mx.compile(as_function(op, recipe()))
        for call in (recipe(), recipe(content=1)):
            with naming(op, call):
                assert_matches(op, call, fetch(compiled(*map(to_mx, call.arrays))))


@for_ops(takes_arrays)
def test_compile_does_not_merge_calls_that_differ_only_in_options(op):
    """Compilation merges equal primitives with the same inputs, so each must compare its state."""
    others = {
        "reverse": (False, True),
        "inclusive": (False, True),
        "largest": (False, True),
        "include_self": (False, True),
        "side": ("left", "right"),
        "reduce": ("sum", "min", "max"),
        "mode": ("fill", "clip", "wrap"),
        "wrap_negative": (False, True),
        "fill_value": (1, 2),
    }
    options = {"mode": "fill", "wrap_negative": True} if op.indexed else {}
    for recipe in lazy_recipes(op, ORDINARY[1:2], **options):
        call = recipe()
        twins = [call] + [
            call.with_options(**{name: value})
            for name in others.keys() & call.kwargs.keys()
            for value in others[name]
            if name != "reduce" or not {"weights", "return_indices"} & call.kwargs.keys()
        ]

        def together(*operands, twins=twins):
            return [leaves(op.run(twin, operands)) for twin in twins]

        results = mx.compile(together)(*map(to_mx, call.arrays))
        for twin, result in zip(twins, results, strict=True):
            with naming(op, twin):
                assert_matches(op, twin, fetch(result))


@for_ops(takes_arrays)
def test_shapeless_compile(backend, op):
    for turn, recipe in enumerate(lazy_recipes(op)):
        small = recipe()
        first, second = [small, small.with_arrays(recipe(stretch=2).arrays)][:: (-1) ** turn]
        if fault_of(op, first) or fault_of(op, second):
            continue
        compiled = mx.compile(as_function(op, small), shapeless=True)
        with naming(op, first):
            assert_matches(op, first, fetch(compiled(*map(to_mx, first.arrays))))
        with naming(op, second, "after", first):
            try:
                outputs = fetch(compiled(*map(to_mx, second.arrays)))
            except (ValueError, RuntimeError):
                # Comparing whole slices, which MLX's unique cannot do, depends on their width.
                if op.shapeless and not (op.name == "unique" and "axis" in second.kwargs):
                    raise
            else:
                assert_matches(op, second, outputs)


@for_ops(lambda op: op.differentiable)
@pytest.mark.parametrize("transform", [mx.vjp, mx.jvp], ids=["vjp", "jvp"])
def test_derivatives_under_shapeless_compile_are_right_or_raise(op, transform):
    for recipe in lazy_recipes(op, rounds=4, values="distinct"):
        call = recipe()
        f, larger = Differentiable(op, call), call.with_arrays(recipe(stretch=2).arrays)
        if not f.primals or fault_of(op, call) or fault_of(op, larger):
            continue
        # MLX's own gradient of a flattening keeps the shape that it was traced with.
        flattens = ("cum" in op.name or op.name in ("sort", "partition")) and call.kwargs.get(
            "axis"
        ) is None
        if flattens and call.arrays[0].ndim > 1 and transform is mx.vjp:
            continue

        def derivatives(*operands, f=f):
            def output(*primals):
                return leaves(op.run(f.call, f.merged(operands, primals)))[0]

            primals = [operands[i] for i in f.floating]
            directions = primals if transform is mx.jvp else [output(*primals)]
            return transform(output, primals, directions)[1]

        compiled = mx.compile(derivatives, shapeless=True)
        for current in (call, larger):
            operands = list(map(to_mx, current.arrays))
            with naming(op, current):
                try:
                    got = fetch(compiled(*operands))
                except (ValueError, RuntimeError):
                    if current is call:
                        raise
                    continue
                for x, y in zip(got, fetch(derivatives(*operands)), strict=True):
                    np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-5, strict=True)


def test_the_tangent_of_a_recurrence_follows_new_shapes():
    def tangent(x):
        return mx.jvp(lambda b: mi.linear_scan(0.5, b, 0), [x], [x])[1][0]

    compiled = mx.compile(tangent, shapeless=True)
    for shape in ((3, 2), (5, 4), (2, 1)):
        assert compiled(mx.ones(shape)).tolist() == tangent(mx.ones(shape)).tolist()


@pytest.mark.parametrize("reduce", ["min", "max"])
def test_constant_bags_under_shapeless_compile(reduce):
    bags = mx.compile(lambda t: mi.embedding_bag(t, [0, 1], [0, 0, 2], reduce), shapeless=True)
    assert bags(mx.ones((3, 2))).tolist() == [[0, 0], [1, 1]]


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, w: mi.sample(x, key=mx.array([0, 1], mx.uint32), return_logprobs=True)[1],
        lambda x, w: mi.embedding_bag(x, [0, 1], [0, 2], weights=w),
    ],
    ids=["sample", "embedding_bag"],
)
def test_a_shapeless_gradient_over_an_axis_of_size_one(loss):
    """MLX's own reductions crash there."""

    def gradients(x, w):
        return mx.vjp(loss, [x, w], [loss(x, w)])[1]

    compiled = mx.compile(gradients, shapeless=True)
    for shape in ((3, 2), (2, 1)):
        operands = mx.ones(shape), mx.ones(2)
        for got, wanted in zip(compiled(*operands), gradients(*operands), strict=True):
            assert mx.allclose(got, wanted)


def test_the_gradient_of_an_empty_batch_of_draws():
    gradient = mx.grad(lambda x: mi.sample(x, return_logprobs=True)[1].sum())(mx.zeros((0, 4)))
    assert gradient.shape == (0, 4)


@for_ops(lambda op: op.indexed)
@pytest.mark.parametrize("transform", ["compile", "vmap"])
def test_faults_are_reported_from_inside_a_transform(backend, op, transform):
    faults = 0
    for recipe in lazy_recipes(op, ORDINARY[:2], mode="raise"):
        call = recipe()
        if fault := fault_of(op, call):
            faults += 1
            function, operands = as_function(op, call), list(map(to_mx, call.arrays))
            if transform == "vmap":
                function, operands = mx.vmap(function), [x[None] for x in operands]
            else:
                function = mx.compile(function)
            # The second call runs no Python, so only the kernel can notice.
            for _ in range(2):
                with naming(op, call), reports(op, fault):
                    fetch(function(*operands))
    assert faults


@for_ops(lambda op: any(map(op.missing_size, op.samples(rounds=3))))
@pytest.mark.parametrize("transform", [mx.compile, mx.vmap], ids=["compile", "vmap"])
def test_a_shape_that_depends_on_data_asks_for_its_argument(op, transform):
    for call in filter(op.missing_size, op.samples(ORDINARY, rounds=4)):
        if call.arrays[0].size == 0:
            continue
        operands = [to_mx(x[None] if transform is mx.vmap else x) for x in call.arrays]
        hint = rf"^\[{op.name}\] .*{op.missing_size(call)}"
        with naming(op, call), pytest.raises(ValueError, match=hint):
            transform(as_function(op, call))(*operands)


@for_ops(lambda op: op.differentiable)
def test_gradients_survive_checkpoint_and_compile(backend, op):
    def gradients(function, cotangent, *primals):
        return mx.vjp(function, primals, [cotangent])[1]

    for recipe in lazy_recipes(op, ORDINARY[1:2], rounds=1, values="distinct"):
        f = Differentiable(op, recipe())
        if f.primals:
            arguments = [to_mx(f.random_like(f.output)), *f.primals]
            with naming(op, f.call):
                wanted = fetch(gradients(f, *arguments))
                for transformed in (
                    partial(gradients, mx.checkpoint(f)),
                    mx.compile(partial(gradients, f)),
                ):
                    for x, y in zip(fetch(transformed(*arguments)), wanted, strict=True):
                        np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-6)
