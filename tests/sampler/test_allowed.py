"""`allowed=`: a mask must act exactly as -inf at the tokens that it forbids."""

import itertools
import json

import llguidance
import mlx.core as mx
import numpy as np
import pytest
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask

import mlx_indexing as mi
from tests.support.arrays import FLOAT32, HALVES, LAYOUTS, lazy, to_mx
from tests.support.backends import is_slow
from tests.support.draws import keys
from tests.support.nucleus import FILTERS, KINDS, make_logits
from tests.table.checks import fetch


def packed(flags, dtype=np.int32):
    padding = [(0, 0)] * (flags.ndim - 1) + [(0, -flags.shape[-1] % 32)]
    return np.packbits(np.pad(flags, padding), axis=-1, bitorder="little").view(dtype)


def outcome(logits, **options):
    drawn = mi.sample(logits, key=keys(len(logits)), return_logprobs=True, **options)
    return fetch([*drawn, mi.filter_logits(logits, **options).astype(mx.float32)])


def assert_acts_as_minus_infinity(logits, flags, allowed, **settings):
    masked = np.where(flags, logits, np.array(-np.inf, logits.dtype))
    wanted = outcome(to_mx(masked), **settings)
    for got, expected in zip(
        outcome(to_mx(logits), allowed=allowed, **settings), wanted, strict=True
    ):
        np.testing.assert_array_equal(got, expected, str(settings))


def rows_and_flags(vocabulary):
    """The masks run from one allowed token to all."""
    logits = np.stack([make_logits(kind, vocabulary) for kind in KINDS])
    densities = np.array([[0.0], [0.02], [0.5], [1.0], [0.9]])
    flags = np.random.default_rng(0).random(logits.shape) < densities
    flags[np.arange(len(flags)), np.argsort(logits)[:, -min(vocabulary // 50 + 1, 3)]] = True
    return logits, flags


def test_with_every_filter_dtype_and_layout(backend):
    logits, flags = rows_and_flags(2503)
    forms = itertools.cycle([flags, packed(flags), packed(flags, np.uint32)])
    dtypes, layouts = itertools.cycle((FLOAT32, *HALVES, FLOAT32)), itertools.cycle(LAYOUTS)
    for settings in ({}, {"temperature": 0}, {**FILTERS[-2], "order": "transformers"}, *FILTERS):
        allowed = next(layouts)(next(forms))
        assert_acts_as_minus_infinity(logits.astype(next(dtypes)), flags, allowed, **settings)


@pytest.mark.parametrize("vocabulary", [2, 31, 32, 33, 1024, 151_936])
def test_vocabulary_sizes(backend, vocabulary):
    logits, flags = rows_and_flags(min(vocabulary, 9001) if is_slow(backend) else vocabulary)
    assert_acts_as_minus_infinity(logits, flags, packed(flags), top_p=0.9)


@pytest.mark.parametrize("covered", [64, 1056, 4096])
def test_a_mask_that_is_shorter_or_longer_than_the_vocabulary(backend, covered):
    logits = np.arange(2 * 2100, dtype=np.float32).reshape(2, -1)
    ones = np.ones(covered, bool)
    for allowed in (ones, packed(ones), packed(ones).tolist(), packed(ones, np.uint32).tolist()):
        assert_acts_as_minus_infinity(logits, np.arange(2100) < covered, allowed, top_k=3)


def test_what_is_forbidden_may_be_nan_and_has_no_gradient(backend):
    def logprob(logits):
        return mi.sample(logits, allowed=[0b0110], key=keys(1)[0], return_logprobs=True)[1]

    value, gradient = mx.value_and_grad(logprob)(mx.array([mx.nan, 1.0, 1.0, mx.inf]))
    assert value.item() == pytest.approx(np.log(0.5))
    assert np.abs(gradient).tolist() == pytest.approx([0, 0.5, 0.5, 0])


def test_a_mask_that_allows_nothing(backend):
    allowed = np.array([[1], [0]], np.int32)
    with pytest.raises(ValueError, match=r"^\[sample\] row 1 cannot be sampled: its allowed"):
        mi.sample(mx.zeros((2, 9)), allowed=lazy(allowed)).tolist()
    assert mi.sample(mx.zeros((2, 9)), allowed=allowed, mode="fill", fill_value=9).tolist() == [
        0,
        9,
    ]


@pytest.mark.parametrize(
    ("allowed", "cause"),
    [
        (mx.zeros(2), "dtype mlx.core.float32"),
        (np.ones(2, np.uint8), "dtype mlx.core.uint8"),
        (True, r"shape \(\)"),
        ([1] * 40, "make it bool"),
        (mx.ones((3, 2), mx.int32), "does not broadcast"),
    ],
)
def test_a_mask_of_the_wrong_form(allowed, cause):
    with pytest.raises(ValueError, match=rf"^\[sample\] allowed .*{cause}"):
        mi.sample(mx.zeros((2, 40)), allowed=allowed)


def test_llguidance_masks_give_json_that_fits_the_schema(backend):
    tokenizer = llguidance.LLTokenizer("byte")
    properties = {
        "age": {"type": "integer", "minimum": 0, "maximum": 99},
        "pet": {"enum": ["a", "b"]},
    }
    schema = {"properties": properties, "required": list(properties), "additionalProperties": False}
    grammar = llguidance.LLMatcher.grammar_from_json_schema(
        {"type": "object", **schema}, {"whitespace_flexible": False}
    )
    matchers = [llguidance.LLMatcher(tokenizer, grammar) for _ in range(6)]
    texts = [[] for _ in matchers]
    mask = allocate_token_bitmask(len(matchers), tokenizer.vocab_size)
    # A model's vocabulary is padded beyond its tokenizer's, here with the likeliest tokens.
    logits = mx.broadcast_to(mx.arange(320) // tokenizer.vocab_size * 9.0, (len(matchers), 320))
    for step in itertools.count():
        live = [row for row, matcher in enumerate(matchers) if not matcher.is_stopped()]
        if not live:
            break
        for row in live:
            fill_next_token_bitmask(matchers[row], mask, row)
        tokens = mi.sample(logits, allowed=mask, top_p=0.95, key=mx.random.key(step)).tolist()
        for row in live:
            assert matchers[row].consume_token(tokens[row])
            texts[row].append(tokens[row])
    records = [json.loads(bytes(text)) for text in texts]
    assert all(0 <= record["age"] <= 99 and record["pet"] in "ab" for record in records)
    assert len(set(map(str, records))) > 3
