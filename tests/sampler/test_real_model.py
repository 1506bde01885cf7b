"""The sampler on a real language model."""

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest

import mlx_indexing as mi
from tests.support.nucleus import FILTERS, assert_keeps_the_right_tokens, assert_same_tokens
from tests.support.peers import kept_by_mlx_lm, kept_by_transformers

pytestmark = pytest.mark.model
PROMPTS = ("The capital of France is", "Once upon a")
STEPS = 4


@pytest.fixture(scope="module")
def llm():
    model, tokenizer = mlx_lm.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    # MLX multiplies bfloat16 matrices slowly on a CPU.
    model.set_dtype(mx.float32)
    return model, tokenizer


@pytest.fixture(scope="module")
def logits(llm):
    model, tokenizer = llm
    return np.array(model(mx.array([tokenizer.encode(PROMPTS[0])]))[0, -2:])


@pytest.mark.parametrize("order", ["mlx_lm", "transformers"])
def test_the_kept_tokens(logits, order):
    if order == "transformers":
        pytest.importorskip("torch")
    peer = kept_by_transformers if order == "transformers" else kept_by_mlx_lm
    for settings in FILTERS:
        survivors = np.array(mi.filter_logits(mx.array(logits), order=order, **settings)) > -np.inf
        for row, ours in zip(logits, survivors, strict=True):
            assert_keeps_the_right_tokens(row, ours, order=order, **settings)
            assert_same_tokens(row, ours, peer(row, **settings), order=order, **settings)


def test_greedy_text_with_penalties_is_that_of_mlx_lm(llm):
    ours, theirs = (
        mlx_lm.generate(
            *llm,
            PROMPTS[0],
            max_tokens=STEPS,
            sampler=module.make_sampler(),
            logits_processors=module.make_logits_processors({5: -3.0}, 1.3, frequency_penalty=0.2),
        )
        for module in (mi, mlx_lm.sample_utils)
    )
    assert ours == theirs
    assert "Paris" in ours


def test_seeded_text_repeats(llm):
    def text(seed):
        sampler = mi.make_sampler(temp=3.0, top_p=0.99, top_k=500, seed=seed)
        return mlx_lm.generate(*llm, PROMPTS[1], max_tokens=STEPS, sampler=sampler)

    assert text(1) == text(1) != text(2)


def test_batch_generation_gives_the_texts_of_mlx_lm(llm):
    ours, theirs = (
        mlx_lm.batch_generate(
            *llm,
            [llm[1].encode(prompt) for prompt in PROMPTS],
            max_tokens=STEPS,
            sampler=module.make_sampler(temp=0.7, top_p=0.9, top_k=1),
            logits_processors=module.make_logits_processors(repetition_penalty=1.1),
        ).texts
        for module in (mi, mlx_lm.sample_utils)
    )
    assert ours == theirs
    assert "Paris" in ours[0]


def test_rejection_sampling_accepts_more_drafts_than_exact_matching(logits):
    target = mx.broadcast_to(mx.array(logits), (2000, *logits.shape))
    coarser = mx.broadcast_to(mx.array(np.round(logits[:1] / 2) * 2), (2000, 1, logits.shape[1]))
    drafted = mi.sample(coarser, key=mx.random.key(0))
    matched = mi.sample(target[:, :1], key=mx.random.key(1)) == drafted
    _, accepted = mi.verify_draft(target, drafted, coarser, key=mx.random.key(2))
    assert accepted.mean() > 0.6 > matched.mean()
