"""The tokens that the sampler draws."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi
from mlx_indexing.ops._sampler_arguments import random_keys
from tests.support.arrays import BFLOAT16, lazy, to_mx
from tests.support.backends import is_slow
from tests.support.draws import assert_follows, keys, log_probabilities
from tests.support.nucleus import FILTERS, KINDS, kept_range, make_logits
from tests.table.checks import fetch


def draw(row, count, **settings):
    logits = mx.broadcast_to(to_mx(row), (count, row.size))
    return fetch(mi.sample(logits, key=keys(count), **settings))[0]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 2.5},
        {"top_k": 5, "temperature": 0.7},
        {"top_p": 0.8, "temperature": 2.0},
        {"top_p": 0.8, "temperature": 2.0, "order": "transformers"},
        {"min_p": 0.2},
    ],
    ids=str,
)
def test_the_distribution(backend, settings):
    row = np.random.default_rng(0).permutation(np.linspace(0, -3, 19, dtype=np.float32))
    count, most = kept_range(row, 1e-5, **settings)
    assert count == most
    probabilities = np.exp(log_probabilities(row, row >= np.sort(row)[-count], **settings))
    tokens = draw(row, 600 if is_slow(backend) else 40_000, **settings)
    assert_follows(tokens, probabilities, np.arange(row.size))


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.97}, {"top_k": 2000}], ids=str)
def test_the_tail(backend, settings):
    """Thousands of unlikely tokens hold a third of the mass, and each region gets its share."""
    vocabulary, count = (2503, 250) if is_slow(backend) else (20_011, 3000)
    row = make_logits("flat", vocabulary)
    row[vocabulary // 3] = np.log(2 * vocabulary)
    survives = np.array(mi.filter_logits(mx.array(row), **settings)) > -np.inf
    probabilities = np.exp(log_probabilities(row, survives))
    tokens = draw(row, count, **settings)
    regions = 1 + np.arange(vocabulary) * 8 // vocabulary
    assert_follows(tokens, probabilities, np.where(row == row.max(), 0, regions))
    assert_follows(tokens, probabilities, np.where(row == row.max(), 0, 1 + (row > 0.15)))


def test_tied_tokens_are_equally_likely(backend):
    row = np.array([1, 0, 1, 1, -5, 1], BFLOAT16)
    tokens = draw(row, 400 if is_slow(backend) else 20_000, top_p=0.5)
    assert_follows(tokens, np.array([1, 0, 1, 1, 0, 1]) / 4, np.arange(6))


@pytest.mark.parametrize("order", ["mlx_lm", "transformers"])
def test_draws_and_logprobs_agree_with_filter_logits(backend, order):
    rows = np.stack([make_logits(kind, 1031, n) for n, kind in enumerate(KINDS * 2)])
    for settings, logits in itertools.product(FILTERS, (rows, rows.astype(BFLOAT16))):
        x, settings = to_mx(logits), settings | {"order": order}
        tokens, logprobs = fetch(mi.sample(x, key=keys(10), return_logprobs=True, **settings))
        assert (tokens.dtype, logprobs.dtype) == (np.uint32, np.float32)
        assert tokens.tolist() == mi.sample(x, key=keys(10), **settings).tolist()
        survivors = np.array(mi.filter_logits(x, **settings) > -np.inf)
        for row, survives, token, logprob in zip(logits, survivors, tokens, logprobs, strict=True):
            wanted = log_probabilities(row, survives, **settings)[token]
            assert logprob == pytest.approx(wanted, abs=1e-4), settings


def test_temperature_zero_is_argmax(backend):
    logits = np.stack([make_logits(kind, 4099) for kind in KINDS])
    tokens, logprobs = mi.sample(mx.array(logits), temperature=0, top_p=0.5, return_logprobs=True)
    assert tokens.tolist() == logits.argmax(-1).tolist()
    assert logprobs.tolist() == [0] * len(KINDS)
    assert mi.sample(mx.array(logits[1]), temperature=1e-30).item() == logits[1].argmax()


@pytest.mark.parametrize("shape", [(7,), (1, 7), (2, 3, 7), (0, 7), (4, 1)])
def test_shapes(backend, shape):
    (tokens,) = fetch(mi.sample(mx.zeros(shape), top_p=0.9))
    assert (tokens.shape, tokens.dtype) == (shape[:-1], np.uint32)
    assert (tokens < shape[-1]).all()


def test_a_row_draws_the_same_token_alone_and_anywhere_in_any_batch(backend):
    for vocabulary, size in [(4099, 12)] + ([] if is_slow(backend) else [(152_064, 12), (999, 64)]):
        rng = np.random.default_rng(0)
        logits = np.stack([make_logits(KINDS[n % 5], vocabulary, n) for n in range(size)])
        settings = {
            "temperature": rng.choice([0, 0.7, 1, 1.5], size).astype(np.float32),
            "top_k": rng.choice([0, 0, 20, 900], size),
            "top_p": rng.choice([1, 0.5, 0.95], size).astype(np.float32),
            "min_p": rng.choice([0, 0, 0.05], size).astype(np.float32),
            "key": np.array(keys(size)),
        }

        def run(rows, logits=logits, settings=settings):
            """A single row gets Python scalars, which may take another path."""
            chosen = {name: x[rows] for name, x in settings.items()}
            chosen = {name: mx.array(x) if x.ndim else x.item() for name, x in chosen.items()}
            return np.stack(
                fetch(mi.sample(to_mx(logits[rows]), return_logprobs=True, **chosen)), -1
            )

        alone = np.stack([run(n) for n in range(size)])
        for rows in (np.arange(size), rng.permutation(size)[:5], rng.integers(size, size=size + 1)):
            np.testing.assert_array_equal(run(rows), alone[rows])


@pytest.mark.parametrize("shape", [(2,), (1, 1, 2), (3, 1, 2), (1, 2, 2)])
def test_rows_that_share_a_key_draw_independently(backend, shape):
    key = keys(np.prod(shape[:-1], dtype=int)).reshape(shape)
    tokens = np.array(mi.sample(mx.zeros((3, 2, 9999)), key=key))
    assert len(np.unique(tokens)) == tokens.size
    assert tokens[0, 0] == mi.sample(mx.zeros(9999), key=key.reshape(-1, 2)[0]).item()


def test_draws_from_one_key_are_uniform_and_unrelated():
    """Neighbours on either axis are unrelated, and so are the rows of neighbouring seeds."""
    logits = mx.zeros((100, 100, 4))
    first, second = (np.array(mi.sample(logits, key=mx.random.key(seed))) for seed in (0, 1))
    for x, y in (
        (first[::2], first[1::2]),
        (first[:, ::2], first[:, 1::2]),
        (first[:50, 50:], first[50:, :50].T),
        (first, second),
        (first[:, 1:], second[:, :-1]),
    ):
        assert_follows((4 * x + y).ravel(), np.full(16, 1 / 16), np.arange(16))


def test_a_shared_key_under_transforms(backend):
    def step(logits, key):
        return mi.sample(logits, key=key)

    logits, key = mx.zeros((2, 3, 999)), mx.random.key(3)
    for mapped, row_keys in ((None, key), (0, keys(2))):
        wanted = [step(logits[0], key if mapped is None else k).tolist() for k in keys(2)]
        assert mx.vmap(step, (0, mapped))(logits, row_keys).tolist() == wanted
    for compiled in (mx.compile(step), mx.compile(step, shapeless=True)):
        for rows, count in ((1, 1), (3, 1), (3, 3), (5, 1)):
            arguments = mx.zeros((rows, 999)), keys(count)
            assert compiled(*arguments).tolist() == step(*arguments).tolist()


def test_a_key_for_each_row_is_used_as_it_is(backend):
    key = mx.random.key(3)
    tokens = mi.sample(mx.zeros((3, 999)), key=mx.broadcast_to(key, (3, 2)))
    assert tokens.tolist() == [mi.sample(mx.zeros(999), key=key).item()] * 3


def test_without_a_key_it_follows_the_global_seed(backend):
    def two_steps(seed):
        mx.random.seed(seed)
        return [mi.sample(mx.zeros((4, 9999))).tolist() for _ in range(2)]

    assert two_steps(1) == two_steps(1) != two_steps(2)
    assert len(set(np.ravel(two_steps(1)))) == 8


def test_a_key_of_the_wrong_form():
    for key in (keys(3), mx.zeros(3, mx.uint32), mx.zeros(2)):
        with pytest.raises((ValueError, TypeError), match=r"^\[sample\] .*key"):
            mi.sample(mx.zeros((2, 5)), key=key)


def test_transforms_and_threads_draw_the_same_tokens(backend):
    logits = mx.array(np.stack([make_logits(kind, 301) for kind in KINDS]))
    top_p, row_keys = mx.array([0.9, 0.5, 1.0, 0.7, 0.8]), keys(5)
    mx.eval(row_keys)

    def step(logits, top_p, key):
        return mi.sample(logits, top_k=100, top_p=top_p, key=key)

    wanted = step(logits, top_p, row_keys).tolist()
    for transformed in (mx.compile(step), mx.compile(step, shapeless=True), mx.vmap(step)):
        assert transformed(logits, top_p, row_keys).tolist() == wanted
    with ThreadPoolExecutor(3) as workers:
        jobs = [workers.submit(lambda: step(logits, top_p, row_keys).tolist()) for _ in range(6)]
        assert [job.result() for job in jobs] == [wanted] * 6


def test_a_compiled_step_advances_the_global_state(backend):
    step = mx.compile(lambda x: mi.sample(x), inputs=mx.random.state, outputs=mx.random.state)
    mx.random.seed(0)
    assert len({step(mx.zeros(9999)).item() for _ in range(4)}) == 4


@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 0}, {"top_k": 3}, {"top_p": 0.5}], ids=str
)
def test_a_row_with_nan_or_nothing_to_draw(backend, settings):
    healthy = np.stack([make_logits("peaked", 1031, n) for n in range(3)])
    for where, value in ((0, np.nan), (517, -np.nan), (1030, np.nan), (slice(None), -np.inf)):
        logits = healthy.copy()
        logits[1, where] = value
        for op in (mi.sample, mi.filter_logits):
            result = op(lazy(logits), **settings)
            with pytest.raises(ValueError, match=rf"^\[{op.__name__}\] "):
                mi.eval(result)
            mi.check()
        tokens = mi.sample(lazy(logits), key=keys(3), **settings)
        with pytest.raises(ValueError, match=r"^\[sample\] "):
            tokens.tolist()
        assert tokens[1].item() == 0
        wanted = mi.sample(lazy(healthy), key=keys(3), **settings)
        assert tokens.tolist()[::2] == wanted.tolist()[::2]


@pytest.mark.parametrize("settings", [{}, {"temperature": 0}, {"top_k": 3, "top_p": 0.5}], ids=str)
@pytest.mark.parametrize("make", [lazy, to_mx])
def test_fill_mode_marks_the_rows_that_fail(backend, settings, make):
    healthy = np.stack([make_logits("peaked", 1031, n) for n in range(4)])
    logits = healthy.copy()
    logits[1, 517], logits[2] = np.nan, -np.inf
    wanted = mi.sample(mx.array(healthy), key=keys(4), **settings).tolist()
    for fill, options in ((0, {}), (2**32 - 1, {"fill_value": -1}), (7, {"fill_value": 7})):
        tokens, logprobs = mi.sample(
            make(logits), key=keys(4), mode="fill", return_logprobs=True, **settings, **options
        )
        assert tokens.tolist() == [wanted[0], fill, fill, wanted[3]]
        assert logprobs.tolist()[1:3] == [0, 0]
    filtered = np.array(mi.filter_logits(make(logits), mode="fill", **settings))
    np.testing.assert_array_equal(filtered[1:3], logits[1:3])


@pytest.mark.parametrize(
    "settings", [{"temperature": [1, -1]}, {"top_k": [1, -1]}, {"top_p": [1, 2]}]
)
def test_fill_mode_covers_a_rows_own_bad_setting(backend, settings):
    assert mi.sample([[0, 99.0]] * 2, mode="fill", fill_value=7, **settings).tolist() == [1, 7]


def test_a_filled_row_has_no_gradient():
    def logprobs(logits, temperature):
        options = {"key": keys(2), "mode": "fill", "return_logprobs": True}
        return mi.sample(logits, temperature=temperature, **options)[1].sum()

    logits = mx.array([[0.0, 1.0], [mx.nan, 1.0]])
    for gradient in fetch(mx.grad(logprobs, (0, 1))(logits, mx.array([0.5, 0.5]))):
        assert np.all(np.isfinite(gradient[0]) & (gradient[0] != 0))
        assert np.all(gradient[1] == 0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"mode": "clip"}, "mode must be"), ({"mode": "fill", "fill_value": 2**32}, "32 bits")],
)
def test_a_bad_mode_or_fill_value(options, cause):
    with pytest.raises(ValueError, match=rf"^\[sample\] .*{cause}"):
        mi.sample([0.0], **options)


def test_unseeded_keys_are_the_plain_bits_of_mlx():
    keys = random_keys((1000,), None)
    assert keys.dtype == mx.uint32
    assert 0.4 < (keys & 1).mean() < 0.6 and 0.4 < (keys >> 31).mean() < 0.6
