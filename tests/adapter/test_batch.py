"""mlx-lm's `BatchGenerator` under the patch."""

import io
import pickle
import re
from collections import defaultdict

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import sample_utils
from mlx_lm.generate import BatchGenerator

import mlx_indexing as mi
from mlx_indexing import _ext
from tests.adapter.toys import Bigram, tiny_llama

STEPS = 12
# The keywords of make_sampler, and those of make_logits_processors.
REQUESTS = [
    ({"temp": 1.0, "top_p": 0.9}, {}),
    ({"temp": 0.0}, {"repetition_penalty": 3.0, "repetition_context_size": 2}),
    ({"temp": 1.3, "top_k": 7}, {"logit_bias": {3: 2.5, 49: -np.inf}, "frequency_penalty": 0.7}),
    ({"temp": 0.8, "min_p": 0.6, "min_tokens_to_keep": 4}, {"presence_penalty": 1.0}),
    ({"temp": 1.0, "xtc_probability": 0.5, "xtc_special_tokens": [1]}, {}),
    ({"temp": 2.0, "xtc_probability": 0.9, "xtc_threshold": 0.2, "xtc_special_tokens": [1]}, {}),
    (
        {"temp": 0.7},
        {
            "logit_bias": {7: 1.0},
            "repetition_penalty": 1.5,
            "repetition_context_size": 3,
            "presence_penalty": 0.5,
            "presence_context_size": 0,
            "frequency_penalty": -0.25,
            "frequency_context_size": 6,
        },
    ),
]


def prompt_of(number):
    return [(5 * number + i) % 50 for i in range(1 + 3 * (number % 4))]


def insert(batch, number, steps=STEPS):
    sampling, processing = REQUESTS[number % len(REQUESTS)]
    return batch.insert(
        [prompt_of(number)],
        [steps],
        samplers=[mi.make_sampler(**sampling, seed=number)],
        logits_processors=[mi.make_logits_processors(**processing)],
    )[0]


def by_hand(model, number, steps=STEPS):
    """One request's tokens and log-probabilities, with no batch and no patch."""
    sampling, processing = REQUESTS[number % len(REQUESTS)]
    sampler, history, logprobs = mi.make_sampler(**sampling, seed=number), prompt_of(number), []
    for _ in range(steps):
        logits = model.table[history[-1]][None].astype(mx.float32)
        for processor in mi.make_logits_processors(**processing):
            logits = processor(history, logits)
        history.append(sampler(logits).item())
        logprobs.append(np.array(logits[0] - mx.logsumexp(logits)))
    return history[-steps:], logprobs


def finish(batch, responses=None):
    responses = defaultdict(list) if responses is None else responses
    while step := batch.next_generated():
        for response in step:
            responses[response.uid].append(response)
    return responses


def nan_after_two_tokens(history, logits):
    return logits * (mx.nan if len(history) > 2 else 1)


def tokens_of(responses):
    return [response.token for response in responses]


def test_a_seeded_text_does_not_depend_on_its_neighbours(backend):
    model, count = Bigram(), len(REQUESTS)
    wanted = [by_hand(model, number, 4 + number) for number in range(count)]
    with mi.patch(mlx_lm=True):
        # Requests join as others leave.
        batch = BatchGenerator(model, completion_batch_size=5, prefill_batch_size=3)
        uids = [insert(batch, number, 4 + number) for number in range(count)]
        responses = finish(batch)
    for uid, (tokens, logprobs) in zip(uids, wanted, strict=True):
        assert tokens_of(responses[uid]) == tokens
        for response, expected in zip(responses[uid], logprobs, strict=True):
            assert response.logprobs[response.token].item() == pytest.approx(
                expected[response.token], abs=1e-5
            )
            np.testing.assert_allclose(response.logprobs, expected, atol=1e-5)


def test_greedy_texts_and_logprobs_are_those_of_stock_mlx_lm():
    def run():
        batch = BatchGenerator(tiny_llama(), max_tokens=STEPS)
        processors = [sample_utils.make_logits_processors(**kinds) for _, kinds in REQUESTS]
        batch.insert([prompt_of(n) for n in range(len(REQUESTS))], logits_processors=processors)
        return finish(batch)

    stock = run()
    with mi.patch(mlx_lm=True):
        ours = run()
    for uid, responses in stock.items():
        assert tokens_of(ours[uid]) == tokens_of(responses)
        assert type(ours[uid][-1].logprobs) is not type(responses[-1].logprobs)
        np.testing.assert_allclose(ours[uid][-1].logprobs, responses[-1].logprobs, atol=1e-4)
        assert ours[uid][-1].all_tokens == responses[-1].all_tokens


@pytest.mark.usefixtures("patched")
class TestUnderThePatch:
    def test_a_step_has_as_many_ops_for_any_batch(self, monkeypatch):
        def ops_of_a_step(count):
            batch, graph = BatchGenerator(Bigram(), prefill_batch_size=count), io.StringIO()
            for number in range(count):
                insert(batch, number)
            for _ in range(3):
                batch.next_generated()
            with monkeypatch.context() as changed:
                changed.setattr(mx, "async_eval", lambda *arrays: mx.export_to_dot(graph, arrays))
                assert len(batch.next_generated()) == count
            return re.findall(r'label ="([\w.]+)", shape=rectangle', graph.getvalue())

        few, many = ops_of_a_step(len(REQUESTS)), ops_of_a_step(6 * len(REQUESTS))
        assert 0 < few.count("mlx_indexing.Sample") == many.count("mlx_indexing.Sample")
        # A group whose rows all agree in a setting may differ by an op or two.
        assert len(many) <= len(few) + 4
        assert "LogSumExp" not in many

    def test_the_full_logprobs_are_computed_only_when_read(self):
        batch = BatchGenerator(Bigram())
        insert(batch, 0)
        (response,) = batch.next_generated()
        assert response.logprobs[response.token].item() < 0
        assert isinstance(response.logprobs, mx.array)
        assert not _ext.is_ready(response.logprobs)
        assert mx.exp(response.logprobs).sum().item() == pytest.approx(1)
        assert response.logprobs[3:5].tolist() == response.logprobs.tolist()[3:5]

    def test_the_logprobs_behave_as_any_array(self):
        batch = BatchGenerator(Bigram())
        insert(batch, 0)
        first, second = batch.next_generated() + batch.next_generated()
        assert pickle.loads(pickle.dumps(first.logprobs))[3].item() == first.logprobs[3].item()
        first.logprobs[first.token] = -99.0
        second.logprobs *= 0
        assert (first.logprobs[first.token].item(), second.logprobs[second.token].item()) == (
            -99,
            0,
        )

    def test_unseeded_rows_are_independent_and_follow_the_global_seed(self):
        def texts(seed):
            mx.random.seed(seed)
            batch = BatchGenerator(Bigram(), max_tokens=STEPS, sampler=mi.make_sampler(5.0))
            batch.insert([[1]] * 3)
            insert(batch, 0)
            return [tuple(tokens_of(responses)) for responses in finish(batch).values()]

        assert texts(1) == texts(1)
        assert len({*texts(1), *texts(2)}) == 3 + 3 + 1

    def test_samplers_and_processors_that_are_not_ours(self):
        model, seen = Bigram(), []

        def second_best(logprobs):
            assert mx.exp(logprobs).sum().item() == pytest.approx(1)
            return mx.argsort(logprobs)[:, -2].astype(mx.int32)

        def only_token_7(history, logits):
            seen.append((history.tolist(), logits[0, 7].item()))
            return mx.where(mx.arange(50) == 7, logits, -mx.inf)

        bias = mi.make_logits_processors({7: 100.0})
        batch = BatchGenerator(model, max_tokens=2)
        ours = insert(batch, 2)
        foreign, mixed = batch.insert(
            [[4], [1, 2]],
            samplers=[second_best, None],
            logits_processors=[[], [*bias, only_token_7, *bias]],
        )
        responses = finish(batch)
        assert tokens_of(responses[ours]) == by_hand(model, 2)[0]
        assert responses[foreign][0].token == mx.argsort(model.table[4])[-2].item()
        assert tokens_of(responses[mixed]) == [7, 7]
        assert seen[:2] == [
            ([1, 2], pytest.approx(100 + model.table[2, 7].item())),
            ([1, 2, 7], pytest.approx(100 + model.table[7, 7].item())),
        ]

    @pytest.mark.parametrize("neighbours", [0, 3])
    @pytest.mark.parametrize(
        ("sampler", "processors", "good_tokens", "kind", "cause"),
        [
            (None, mi.make_logits_processors({50: 1.0}), 0, IndexError, "token 50 is out of"),
            (None, mi.make_logits_processors({-1: 1.0}), 0, IndexError, "token -1 is out of"),
            (None, [nan_after_two_tokens], 2, ValueError, "cannot be sampled"),
            (lambda x: mi.sample(x), [nan_after_two_tokens], 2, ValueError, "cannot be sampled"),
            (
                mi.make_sampler(1, xtc_probability=1, xtc_special_tokens=[50]),
                [],
                0,
                IndexError,
                "xtc",
            ),
        ],
    )
    def test_a_failing_request_raises_and_the_others_go_on(
        self, neighbours, sampler, processors, good_tokens, kind, cause
    ):
        model, responses = Bigram(), defaultdict(list)
        batch = BatchGenerator(model)
        (bad,) = batch.insert([[1]], samplers=[sampler], logits_processors=[processors])
        good = [insert(batch, number) for number in range(neighbours)]
        with pytest.raises(kind, match=cause) as failure:
            finish(batch, responses)
        finish(batch, responses)
        assert (failure.value.uid, len(responses[bad])) == (bad, good_tokens)
        for number, uid in enumerate(good):
            assert tokens_of(responses[uid]) == by_hand(model, number)[0]

    def test_a_grammar_may_allow_nothing_after_its_last_token(self):
        def grammar(history, logits):
            return mx.where(mx.arange(50) == (9 if len(history) == 1 else -1), logits, -mx.inf)

        batch = BatchGenerator(Bigram(), stop_tokens=[[9]], max_tokens=4)
        only_3 = mi.make_logits_processors({3: 99.0})
        batch.insert([[1], [1]], logits_processors=[[grammar], only_3])
        assert list(map(tokens_of, finish(batch).values())) == [[9], [3] * 4]
