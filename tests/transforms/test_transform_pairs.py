"""Every op, the sampler included, under each pair of transforms and each subset of arguments.

A pair must agree with its plain form, in which vmap is a loop, and compile and checkpoint do
nothing. test_gradients.py holds single derivatives against finite differences.
"""

import itertools
from functools import partial
from typing import NamedTuple

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi
from tests.support.arrays import to_mx
from tests.table import OPS, takes_arrays
from tests.table.checks import leaves
from tests.table.record import ORDINARY, subsets

BATCH = 2


class Function(NamedTuple):
    """`arguments(n)` gives the n-th set of arrays for `run`, which returns a list of arrays."""

    run: object
    arguments: object


def is_float(x):
    return mx.issubdtype(x.dtype, mx.floating)


def replaced(arrays, places, values):
    new = dict(zip(places, values, strict=True))
    return [new.get(place, x) for place, x in enumerate(arrays)]


def direction(x):
    """Differs from entry to entry, and is no function of the array's values."""
    return mx.array(np.cos(np.arange(x.size, dtype=np.float32)).reshape(x.shape))


def smooth(outputs):
    """Bounded, so that infinite identities drop out, and curved for second derivatives."""
    return [mx.tanh(mx.clip(x, -9, 9)) for x in outputs if is_float(x)]


def example(batch, i):
    """By a slice: in MLX 0.32.2, the gradient of `batch[i]` crashes if that is empty."""
    return batch[i : i + 1].squeeze(0)


def vmap(f, places, plain):
    def arguments(n):
        versions = [f.arguments(n * BATCH + i) for i in range(BATCH)]
        return replaced(versions[0], places, (mx.stack([v[p] for v in versions]) for p in places))

    def loop(*arrays):
        runs = [
            f.run(*replaced(arrays, places, (example(arrays[p], i) for p in places)))
            for i in range(2)
        ]
        return [mx.stack(outputs) for outputs in zip(*runs, strict=True)]

    axes = tuple(0 if place in places else None for place in range(len(f.arguments(0))))
    return Function(loop if plain else mx.vmap(f.run, axes), arguments)


def vjp(f, places, plain):
    def run(*arrays):
        def loss(*chosen):
            outputs = smooth(f.run(*replaced(arrays, places, chosen)))
            return sum(((x * direction(x)).sum() for x in outputs), mx.array(0.0))

        return mx.vjp(loss, [arrays[p] for p in places], [mx.array(1.0)])[1]

    return Function(run, f.arguments)


def jvp(f, places, plain):
    def run(*arrays):
        def outputs(*chosen):
            return smooth(f.run(*replaced(arrays, places, chosen)))

        primals = [arrays[p] for p in places]
        return mx.jvp(outputs, primals, list(map(direction, primals)))[1]

    return Function(run, f.arguments)


def compile_(f, places, plain):
    return f if plain else Function(mx.compile(lambda *arrays: f.run(*arrays)), f.arguments)


def checkpoint(f, places, plain):
    return f if plain else Function(mx.checkpoint(f.run), f.arguments)


def choices(transform, f):
    arguments = f.arguments(0)
    if transform is vmap:
        return subsets(range(len(arguments)))
    if transform in (vjp, jvp):
        floats = [place for place, x in enumerate(arguments) if is_float(x)]
        return subsets(floats) if any(map(is_float, f.run(*arguments))) else []
    return [()]


def from_record(op):
    for recipe in op.recipes(ORDINARY[1:2], rounds=6, values="distinct"):
        if not op.missing_size(call := recipe()):
            versions = [list(map(to_mx, recipe(content=n).arrays)) for n in range(BATCH**2)]
            yield Function(partial(run_call, op, call), versions.__getitem__)


def run_call(op, call, *arrays):
    return leaves(op.run(call, arrays))


def sampler_arguments(n):
    rng = np.random.default_rng(n)
    logits, setting = rng.standard_normal((3, 11), np.float32), rng.uniform(0.5, 0.9, 3)
    key, tokens = rng.integers(2**32, size=(3, 2), dtype=np.uint32), rng.integers(-1, 11, (3, 4))
    return {"logits": logits, "setting": setting, "key": key, "tokens": tokens}


def by_hand(function):
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    return Function(
        lambda *arrays: leaves(function(*arrays)),
        lambda n: [mx.array(sampler_arguments(n)[name]) for name in names],
    )


def draw(logits, key, **settings):
    return mi.sample(logits, key=key, return_logprobs=True, **settings)


OTHERS = {
    "sample": [
        lambda logits, setting, key: draw(logits, key, temperature=setting, top_k=5),
        lambda logits, setting, key: draw(logits, key, top_p=setting, order="transformers"),
        lambda logits, key: mi.take_along_axis(logits, mi.sample(logits, key=key)[:, None]),
    ],
    "sample, masked": [lambda logits, key: draw(logits, key, allowed=logits > -0.5, mode="fill")],
    "filter_logits": [lambda logits, setting: mi.filter_logits(logits, top_p=setting)],
    "top_logprobs": [lambda logits, tokens: mi.top_logprobs(logits, 2, tokens=tokens[:, 0].abs())],
    "verify_draft": [
        lambda logits, tokens, key: mi.take_along_axis(
            logits, mi.verify_draft(logits, tokens[0, :2], logits[1:], key=key[0])[0][:, None]
        )
    ],
    "apply_penalties": [
        lambda logits, tokens, setting: mi.apply_penalties(
            logits, tokens, repetition=setting, presence=setting, frequency=setting
        )
    ],
    "getitem": [lambda logits, tokens: mi.getitem(logits, np.s_[1:, tokens])],
    "setitem": [
        lambda logits, tokens, setting: mi.setitem(logits, np.s_[:, tokens[0]], setting[:, None]),
        lambda logits, setting: mi.setitem(logits, logits > 0, setting.mean()),
    ],
}
FUNCTIONS = {
    **{op.name: partial(from_record, op) for op in OPS if takes_arrays(op)},
    **{name: partial(map, by_hand, functions) for name, functions in OTHERS.items()},
}


def distinct_forms(name):
    """For each reduction or other variant, the call that has the most arrays."""
    forms = list(FUNCTIONS[name]())
    if name in OTHERS:
        return forms
    by_variant = {}
    for f in sorted(forms, key=lambda f: len(f.arguments(0))):
        by_variant[f.run.args[1].kwargs.get("reduce")] = f
    return list(by_variant.values())


def assert_agree(actual, expected, where):
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), where
        np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-4, err_msg=where)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_pair(name):
    checked = 0
    transforms = (vmap, vjp, jvp, compile_, checkpoint)
    for f, outer, inner in itertools.product(distinct_forms(name), transforms, transforms):
        pairs = [(a, b) for b in choices(inner, f) for a in choices(outer, inner(f, b, True))]
        # Each compilation of a new derivative runs a C++ compiler.
        for a, b in (
            pairs[-1:] if {outer, inner} & {vjp, jvp} and compile_ in (outer, inner) else pairs
        ):
            where = f"{outer.__name__} over {a} of {inner.__name__} over {b} of {f.run}"
            pair, plain = (outer(inner(f, b, form), a, form) for form in (False, True))
            arguments = pair.arguments(0)
            try:
                results = pair.run(*arguments)
            except Exception as error:
                error.add_note(where)
                raise
            assert_agree(results, plain.run(*arguments), where)
            if outer is vjp:
                # The two directions must agree with each other, whatever is inside.
                tangents = jvp(inner(f, b, False), a, False).run(*arguments)
                sums = (sum((x * direction(x)).sum() for x in xs) for xs in (results, tangents))
                assert_agree(*([total] for total in sums), where)
            checked += 1
    assert checked >= 9


def test_the_gradient_of_a_drawn_tokens_log_probability():
    logits, key = mx.array([0.0, 1.0, 2.0]), mx.random.key(0)
    gradient = mx.grad(lambda x: draw(x, key, temperature=0.5)[1])(logits)
    token = mi.sample(logits, key=key, temperature=0.5)
    wanted = 2 * ((mx.arange(3) == token) - mx.softmax(2 * logits))
    np.testing.assert_allclose(gradient, wanted, atol=1e-6)
    assert mx.grad(lambda x: mi.sample(x, return_logprobs=True)[1])(logits).sum().abs() < 1e-6
