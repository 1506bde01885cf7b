"""mlx-lm's speculative decoding under the patch."""

import importlib
import itertools

import mlx.core as mx
import numpy as np
import pytest
from scipy import special

import mlx_indexing as mi
from tests.adapter.toys import Bigram, tiny_llama
from tests.support.draws import assert_follows

generate = importlib.import_module("mlx_lm.generate")
VOCABULARY = 4


def steps(models, **options):
    return generate.speculative_generate_step(mx.array([1, 2]), *models, **options)


def bigrams():
    target, draft = Bigram(VOCABULARY, mx.float32), Bigram(VOCABULARY, mx.float32, seed=1)
    target.table, draft.table = target.table / 3, (target.table + draft.table) / 4
    return target, draft


@pytest.mark.parametrize("has_processors", [False, True])
def test_more_drafts_are_accepted_and_the_distribution_stays(has_processors):
    bias = {0: 0.5} if has_processors else {}

    def run():
        sampler = mi.make_sampler(temp=1.2, top_k=3, seed=0)
        processors = mi.make_logits_processors(bias)
        made = steps(bigrams(), max_tokens=900, sampler=sampler, logits_processors=processors)
        tokens, _, is_draft = zip(*made, strict=True)
        return np.array(tokens), np.mean(is_draft)

    _, matched = run()
    with mi.patch(mlx_lm=True):
        tokens, accepted = run()
    assert accepted > matched + 0.1
    logits = bigrams()[0].table + mx.array([bias.get(i, 0) for i in range(VOCABULARY)])
    wanted = special.softmax(np.array(mi.filter_logits(logits, top_k=3), np.float64) / 1.2, -1)
    for last in range(VOCABULARY):
        assert_follows(tokens[1:][tokens[:-1] == last], wanted[last], np.arange(VOCABULARY))


@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize("drafts", [0, 1, 3])
@pytest.mark.parametrize("bias", [None, {5: 0.1}])
@pytest.mark.parametrize(
    "sampler",
    [
        mi.make_sampler(),
        mi.make_sampler(1.0, top_k=1, xtc_probability=1e-9),
        lambda x: x.argmax(-1),
    ],
)
def test_a_greedy_text_is_the_targets_own(drafts, bias, sampler):
    target = tiny_llama()
    options = {
        "max_tokens": 9,
        "sampler": sampler,
        "logits_processors": mi.make_logits_processors(bias),
    }
    wanted = [token for token, _ in generate.generate_step(mx.array([1, 2]), target, **options)]
    for draft in (target, tiny_llama(seed=1)):
        assert [
            step[0] for step in steps((target, draft), num_draft_tokens=drafts, **options)
        ] == wanted


@pytest.mark.usefixtures("patched")
def test_a_row_that_cannot_be_sampled_fails_only_when_it_is_reached():
    def two_tokens(history, logits):
        return mx.where((mx.arange(VOCABULARY) == 3) & (len(history) < 3), logits, -mx.inf)

    made = steps(
        bigrams(), num_draft_tokens=4, sampler=mi.make_sampler(1.0), logits_processors=[two_tokens]
    )
    assert [step[0] for step in itertools.islice(made, 2)] == [3, 3]
    mi.check()
    with pytest.raises(ValueError, match="cannot be sampled"):
        next(made)
