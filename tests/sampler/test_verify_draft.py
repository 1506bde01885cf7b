"""`verify_draft` must give the target's distribution, whatever the draft's is."""

import mlx.core as mx
import numpy as np
import pytest
from scipy import special, stats

import mlx_indexing as mi
from tests.support.arrays import BFLOAT16, INTEGERS, LAYOUTS, lazy, to_mx
from tests.support.backends import is_slow
from tests.support.draws import SIGNIFICANCE, assert_follows, keys
from tests.support.nucleus import make_logits
from tests.table.checks import fetch


def probabilities(logits, **settings):
    kept = np.array(mi.filter_logits(mx.array(logits), **settings), np.float64)
    return special.softmax(kept / settings.get("temperature", 1), -1)


def speculate(target, draft, count, is_by_chance=True, **settings):
    """Many rounds on the same logits. The draft and its check share their keys on purpose."""
    target, draft = (mx.broadcast_to(to_mx(x), (count, *x.shape)) for x in (target, draft))
    if is_by_chance:
        drafted = mi.sample(draft, key=keys(count)[:, None], **settings)
    else:
        drafted, draft = draft.argmax(-1), None
    return fetch([drafted, *mi.verify_draft(target, drafted, draft, key=keys(count), **settings)])


def assert_share(hits, expected):
    assert stats.binomtest(int(hits.sum()), hits.size, min(expected, 1)).pvalue > SIGNIFICANCE


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 2.5},
        {"top_k": 5, "temperature": 0.7},
        {"top_p": 0.8, "temperature": 2.0},
        {"top_p": 0.8, "top_k": 9, "temperature": 2.0, "order": "transformers"},
        {"min_p": 0.9, "min_tokens_to_keep": 4},
        {"allowed": [0x5B5B5], "min_p": 0.2},
    ],
    ids=str,
)
@pytest.mark.parametrize("is_by_chance", [True, False])
def test_each_token_has_the_targets_distribution(backend, settings, is_by_chance):
    rng = np.random.default_rng(1)
    target = rng.standard_normal((3, 19), np.float32)
    draft = target[:2] + 0.7 * rng.standard_normal((2, 19), np.float32)
    count = 80 if is_slow(backend) else 100_000
    drafted, tokens, accepted = speculate(target, draft, count, is_by_chance, **settings)
    p = probabilities(target, **settings)
    q = probabilities(draft, **settings) if is_by_chance else np.eye(19)[draft.argmax(-1)]
    for place in range(3):
        reached = accepted >= place
        if reached.sum() >= 80:
            assert_follows(tokens[reached, place], p[place], np.arange(19))
        if place < 2 and reached.any():
            # No exact method accepts more often.
            assert_share(accepted[reached] > place, np.minimum(p[place], q[place]).sum())
            is_kept = tokens[reached, place] == drafted[reached, place]
            np.testing.assert_array_equal(is_kept, accepted[reached] > place)
    assert (tokens[np.arange(3) > accepted[:, None]] == 0).all()


@pytest.mark.parametrize("extra", [0, -700, 700])
def test_a_long_vocabulary_that_the_draft_need_not_share(backend, extra):
    """The two models favour opposite ends, so the residual lies in other blocks than the draft."""
    vocabulary, count = (4500, 120) if is_slow(backend) else (20_011, 3000)
    target = np.stack([np.linspace(0, 2, vocabulary, dtype=np.float32)] * 2)
    draft = np.linspace(2, 0, vocabulary + extra, dtype=np.float32)[None]
    _, tokens, _ = speculate(target.astype(BFLOAT16), draft, count, top_p=0.95)
    p = probabilities(target.astype(BFLOAT16).astype(np.float32), top_p=0.95)[0]
    assert_follows(tokens[:, 0], p, np.arange(vocabulary) * 6 // vocabulary)


def test_a_draft_with_the_targets_logits_is_always_accepted(backend):
    target = np.stack([make_logits("tied", 2503, n) for n in range(4)])
    drafted, tokens, accepted = speculate(target, target[:3], 5, top_p=0.9, top_k=400)
    assert (tokens.dtype, accepted.dtype, accepted.tolist()) == (np.uint32, np.int32, [3] * 5)
    np.testing.assert_array_equal(tokens[:, :3], drafted)


def test_greedy_decoding_padding_and_every_form_of_draft(backend):
    logits = np.broadcast_to(np.eye(5, dtype=np.float32)[[1, 2, 3]], (4, 3, 5)).copy()
    draft = np.array([[1, 2], [1, 4], [0, 2], [1, -1]])
    for dtype, layout in zip(INTEGERS, LAYOUTS * 2, strict=False):
        rows = 4 if dtype.kind == "i" or dtype == np.uint32 else 3
        tokens, accepted = mi.verify_draft(
            layout(logits[:rows]), layout(draft[:rows].astype(dtype)), temperature=0, fill_value=9
        )
        assert tokens.tolist() == [[1, 2, 3], [1, 2, 9], [1, 9, 9], [1, 2, 9]][:rows]
        assert accepted.tolist() == [2, 1, 0, 1][:rows]


def test_an_empty_draft_or_batch(backend):
    assert [x.tolist() for x in mi.verify_draft([[0.0, 99.0]], [])] == [[1], 0]
    tokens, accepted = fetch(mi.verify_draft(mx.zeros((0, 3, 5)), mx.zeros((0, 2), mx.int32)))
    assert (tokens.shape, accepted.shape) == ((0, 3), (0,))


def test_a_sequence_gives_the_same_tokens_alone_and_in_a_batch(backend):
    rng = np.random.default_rng(0)
    target, draft = rng.standard_normal((2, 3, 3, 70), np.float32)
    drafted = draft[:, :2].argmax(-1)
    settings = {
        "temperature": np.array([0, 0.7, 2], np.float32),
        "top_k": np.array([0, 30, 0]),
        "allowed": rng.random(target.shape) < 0.8,
        "key": np.array(keys(3)),
    }

    def run(rows):
        chosen = {name: values[rows] for name, values in settings.items()}
        return mi.verify_draft(target[rows], drafted[rows], draft[rows, :2], **chosen)[0].tolist()

    assert run(slice(None)) == [run(row) for row in range(3)]


@pytest.mark.parametrize("make", [lazy, to_mx])
def test_faults(backend, make):
    logits = np.broadcast_to(99 * np.eye(4, dtype=np.float32)[[1, 2]], (3, 2, 4)).copy()
    logits[1, 1, 0] = np.nan
    draft = np.array([[4], [1], [0]])
    with pytest.raises(IndexError, match=r"^\[verify_draft\] draft token 4 .* vocabulary of 4"):
        mi.verify_draft(make(logits[:1]), make(draft[:1]))[0].tolist()
    with pytest.raises(ValueError, match=r"^\[verify_draft\] .*cannot be sampled"):
        mi.verify_draft(make(logits[1:]), make(draft[1:]))[0].tolist()
    tokens, accepted = mi.verify_draft(make(logits), make(draft), mode="fill", fill_value=9)
    assert (tokens.tolist(), accepted.tolist()) == ([[9, 9], [1, 9], [1, 9]], [0, 1, 0])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((mx.zeros(5), [1]), "needs logits of shape"),
        ((mx.zeros((2, 5)), [1, 2]), "needs logits of shape"),
        ((mx.zeros((2, 5)), [0.5]), "must be integers"),
        ((mx.zeros((2, 2, 5)), [[1]] * 3), "draft_tokens of shape"),
        ((mx.zeros((3, 5)), [1, 2], mx.zeros((3, 5))), "draft_logits of shape"),
        ((mx.zeros((2, 0)), [1]), "vocabulary is empty"),
    ],
)
def test_refusals(arguments, cause):
    with pytest.raises((ValueError, TypeError), match=rf"^\[verify_draft\] .*{cause}"):
        mi.verify_draft(*arguments)
