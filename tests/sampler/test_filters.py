"""The tokens that the sampler keeps."""

import itertools

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi
from tests.support.arrays import FLOAT32, HALVES, LAYOUTS, offset, to_mx
from tests.support.backends import is_slow
from tests.support.nucleus import (
    FILTERS,
    KINDS,
    assert_keeps_the_right_tokens,
    assert_same_tokens,
    make_logits,
)
from tests.support.peers import kept_by_mlx_lm, kept_by_transformers
from tests.table.checks import assert_same_bits, fetch

ORDERS = ("mlx_lm", "transformers")
both_orders = pytest.mark.parametrize("order", ORDERS)


def kept(logits, place=to_mx, **settings):
    """Also checks that the survivors keep their bits."""
    (filtered,) = fetch(mi.filter_logits(place(logits), **settings))
    survives = filtered.astype(FLOAT32) > -np.inf
    assert_same_bits(filtered, np.where(survives, logits, np.array(-np.inf, logits.dtype)))
    return survives


def batch_of(vocabulary, kinds=KINDS):
    return np.stack([make_logits(kind, vocabulary) for kind in kinds])


def check_rows(logits, place=to_mx, **settings):
    for row, survives in zip(logits, kept(logits, place, **settings), strict=True):
        assert_keeps_the_right_tokens(row.astype(FLOAT32), survives, **settings)


@both_orders
@pytest.mark.parametrize("dtype", [FLOAT32, *HALVES], ids=str)
def test_against_the_definition(backend, order, dtype):
    for vocabulary, settings in itertools.product((257, 4099), FILTERS):
        check_rows(batch_of(vocabulary).astype(dtype), order=order, **settings)


def test_real_vocabulary_sizes(backend):
    sizes = (32_003,) if is_slow(backend) else (32_003, 152_064, 262_147)
    variety = itertools.cycle(itertools.product(KINDS, (FLOAT32, HALVES[0]), ORDERS))
    for vocabulary, settings in itertools.product(sizes, FILTERS):
        for kind, dtype, order in itertools.islice(variety, 1 if is_slow(backend) else 3):
            check_rows(batch_of(vocabulary, [kind]).astype(dtype), order=order, **settings)


def test_every_short_vocabulary(backend):
    for vocabulary, settings in zip(range(1, 71), itertools.cycle(FILTERS), strict=False):
        check_rows(batch_of(vocabulary), offset, order=ORDERS[vocabulary % 2], **settings)


def test_every_layout(backend):
    for layout in LAYOUTS:
        check_rows(batch_of(301), layout, top_k=40, top_p=0.8)


@pytest.mark.parametrize("shift", [-1e4, 1e4])
def test_logits_need_not_be_normalised(backend, shift):
    for settings in FILTERS:
        check_rows(batch_of(301) + np.float32(shift), **settings)


def test_against_mlx_lm(backend):
    logits = batch_of(4099)
    for settings in FILTERS:
        for row, ours in zip(logits, kept(logits, **settings), strict=True):
            assert_same_tokens(row, ours, kept_by_mlx_lm(row, **settings), **settings)


def test_against_transformers(backend):
    pytest.importorskip("torch")
    # Its top-k keeps whole ties, which changes the mass that top-p then divides.
    logits = batch_of(4099, ("flat", "peaked", "mostly -inf"))
    for settings in FILTERS:
        for row, ours in zip(logits, kept(logits, order="transformers", **settings), strict=True):
            theirs = kept_by_transformers(row, **settings)
            assert_same_tokens(row, ours, theirs, order="transformers", **settings)


@both_orders
def test_each_row_has_its_own_settings(backend, order):
    defaults = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    rows = [
        defaults | settings for settings in (*FILTERS, {}) if settings.keys() <= defaults.keys()
    ]
    logits = np.stack([make_logits(KINDS[n % 3], 1031, n) for n in range(len(rows))])
    for convert in (list, np.array, mx.array):
        columns = {name: convert([row[name] for row in rows]) for name in defaults}
        survivors = kept(logits, order=order, **columns)
        for row, survives, settings in zip(logits, survivors, rows, strict=True):
            assert_keeps_the_right_tokens(row, survives, order=order, **settings)


@both_orders
def test_the_ends_of_each_setting(backend, order):
    logits = np.array([1, -200, 3, 2, -np.inf], np.float32)
    for settings in ({}, {"top_k": 5}, {"top_k": 2**31 - 1}, {"top_p": 1.0}, {"min_p": 0.0}):
        assert kept(logits, order=order, **settings).tolist() == [1, 1, 1, 1, 0], settings
    for settings in ({"temperature": 0}, {"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}):
        assert kept(logits, order=order, **settings).tolist() == [0, 0, 1, 0, 0], settings


def test_top_p_counts_only_strictly_likelier_tokens(backend):
    logits = np.log(np.array([0.2, 0.4, 0.2, 0.1, 0.1], np.float32))
    assert kept(logits, top_p=0.39).tolist() == [0, 1, 0, 0, 0]
    assert kept(logits, top_p=0.41).tolist() == [1, 1, 1, 0, 0]
    assert kept(logits, top_p=0.81).all()


@pytest.mark.parametrize("op", ["sample", "filter_logits"])
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": -1.0},
        {"temperature": float("nan")},
        {"top_k": -1},
        {"top_p": 1.5},
        {"top_p": -0.1},
        {"min_p": 1.5},
        {"min_tokens_to_keep": 0},
        {"order": "alphabetical"},
        {"top_p": [0.5, 0.5, 0.5]},
    ],
    ids=str,
)
def test_bad_settings(op, settings):
    with pytest.raises(ValueError, match=rf"^\[{op}\] .*{next(iter(settings))}"):
        getattr(mi, op)(mx.zeros((2, 5)), **settings)


@pytest.mark.parametrize("op", ["sample", "filter_logits"])
@pytest.mark.parametrize("shape", [(), (2, 0)])
def test_logits_without_a_vocabulary(op, shape):
    with pytest.raises(ValueError, match=rf"^\[{op}\] "):
        getattr(mi, op)(mx.zeros(shape))
