"""`top_logprobs` against a float64 log-softmax and a stable sort."""

import itertools

import mlx.core as mx
import numpy as np
import pytest
from scipy import special

import mlx_indexing as mi
from tests.support.arrays import FLOAT32, HALVES, INTEGERS, LAYOUTS, lazy, to_mx
from tests.support.backends import is_slow
from tests.support.nucleus import KINDS, make_logits
from tests.table.checks import fetch


def assert_right(result, logits, n, tokens=None):
    logprobs, ids = fetch(result)
    wide = logits.astype(np.float64)
    wanted = np.argsort(-wide, -1, kind="stable")[..., :n]
    if tokens is not None:
        wanted = np.concatenate([tokens[..., None].astype(int), wanted], -1)
    assert (logprobs.dtype, ids.dtype) == (np.float32, np.int32)
    np.testing.assert_array_equal(ids, wanted)
    expected = np.take_along_axis(special.log_softmax(wide, -1), wanted, -1)
    np.testing.assert_allclose(logprobs, expected, rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize("vocabulary", [1, 33, 2049, 151_936])
def test_against_the_definition(backend, vocabulary):
    vocabulary = min(vocabulary, 9001) if is_slow(backend) else vocabulary
    rows = np.stack([make_logits(kind, vocabulary) for kind in KINDS])
    counts = sorted({min(n, vocabulary) for n in (0, 1, 5, 20, 64, 300, 2049)})
    forms = zip(*map(itertools.cycle, ((FLOAT32, *HALVES), LAYOUTS, INTEGERS)), strict=True)
    for n, has_tokens in itertools.product(counts, (False, True)):
        dtype, layout, index_dtype = next(forms)
        logits = rows.astype(dtype)
        tokens = (
            (np.arange(len(rows)) * 29 % vocabulary).astype(index_dtype) if has_tokens else None
        )
        result = mi.top_logprobs(layout(logits), n, tokens=layout(tokens) if has_tokens else None)
        assert_right(result, logits, n, tokens)


def test_extreme_magnitudes(backend):
    logits = np.array([[3e38, 3e38, 1e38], [-3e38, -3e38, -np.inf], [1e-30, 0, -1e4]], np.float32)
    assert_right(mi.top_logprobs(to_mx(logits), 3), logits, 3)


def test_rows_without_a_distribution(backend):
    logits = mx.array([[0, mx.nan, 1], [-mx.inf] * 3, [mx.inf, 0, mx.inf]])
    logprobs = np.array(mi.top_logprobs(logits, 3)[0])
    assert np.isnan(logprobs[:2]).all()
    assert logprobs[2].tolist() == pytest.approx([np.log(0.5), np.log(0.5), -np.inf])


@pytest.mark.parametrize("shape", [(7,), (2, 3, 7), (0, 7)])
def test_shapes(backend, shape):
    for output in fetch(mi.top_logprobs(mx.zeros(shape), 2, tokens=4)):
        assert output.shape == (*shape[:-1], 3)


def test_derivatives_are_those_of_the_log_softmax(backend):
    logits = mx.array(np.stack([make_logits("peaked", 301, n) for n in range(2)]))
    ids = mi.top_logprobs(logits, 4, tokens=[0, logits[1].argmax().item()])[1]

    def ours(x):
        return mi.top_logprobs(x, 4, tokens=ids[:, 0])[0]

    def stock(x):
        return mx.take_along_axis(x - mx.logsumexp(x, -1, keepdims=True), ids, -1)

    for transform, direction in ((mx.vjp, mx.arange(10.0).reshape(2, 5)), (mx.jvp, mx.sin(logits))):
        got, wanted = (transform(f, [logits], [direction])[1][0] for f in (ours, stock))
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("make", [lazy, to_mx])
@pytest.mark.parametrize("token", [-1, 5])
def test_a_token_outside_the_vocabulary(backend, make, token):
    with pytest.raises(IndexError, match=rf"^\[top_logprobs\] index {token} \(at position 1\)"):
        mi.top_logprobs(mx.zeros((2, 5)), 1, tokens=make(np.array([0, token])))[0].tolist()


@pytest.mark.parametrize(
    ("n", "tokens", "cause"),
    [
        (6, None, "exceeds"),
        (-1, None, "n must be"),
        (1, [0] * 3, "broadcast"),
        (1, 0.5, "integers"),
    ],
)
def test_refusals(n, tokens, cause):
    with pytest.raises((ValueError, TypeError), match=rf"^\[top_logprobs\] .*{cause}"):
        mi.top_logprobs(mx.zeros((2, 5)), n, tokens=tokens)
