"""Penalties, and the sampler and logits processors that plug into mlx-lm."""

import inspect

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import sample_utils
from scipy import stats

import mlx_indexing as mi
from tests.support.arrays import FLOAT32, HALVES, INTEGERS, LAYOUTS, lazy, to_mx
from tests.support.nucleus import make_logits
from tests.support.peers import uncompiled
from tests.table.checks import assert_close, fetch


def penalised(logits, tokens, repetition=1.0, presence=0.0, frequency=0.0):
    counts = np.stack([np.bincount(row[row >= 0], minlength=logits.shape[1]) for row in tokens])
    x = logits.astype(np.float64)
    repetition, presence, frequency = (
        np.reshape(p, (-1, 1)) for p in (repetition, presence, frequency)
    )
    repeated = np.where(x < 0, x * repetition, x / repetition) - presence - frequency * counts
    return np.where(counts > 0, repeated, x).astype(FLOAT32)


def process(processors, tokens, logits):
    for processor in processors:
        logits = processor(tokens, logits)
    return fetch(logits)[0]


class TestPenalties:
    SETTINGS = (
        {},
        {"repetition": 1.3},
        {"presence": 0.5},
        {"frequency": -0.25},
        {"repetition": [1.0, 1.5, 0.8], "presence": [0.1, 0.0, 2.0], "frequency": 0.05},
    )

    def test_against_the_definition(self, backend):
        rng = np.random.default_rng(0)
        for dtype, history in zip((FLOAT32, *HALVES, FLOAT32), (20, 1, 1500, 0), strict=True):
            logits = (4 * rng.standard_normal((3, 301))).astype(dtype)
            tokens = np.maximum(rng.integers(-60, 301, (3, history)), -1)
            for settings, layout in zip(self.SETTINGS, LAYOUTS, strict=False):
                (got,) = fetch(mi.apply_penalties(layout(logits), layout(tokens), **settings))
                assert_close(got, penalised(logits, tokens, **settings))

    def test_every_form_of_history(self, backend):
        for tokens in ([2, 0, 2], *(to_mx(np.array([2, 0, 2], dtype)) for dtype in INTEGERS)):
            assert mi.apply_penalties(mx.zeros(3), tokens, frequency=1.0).tolist() == [-1, 0, -2]

    def test_each_row_has_its_own_history(self, backend):
        got = mi.apply_penalties(mx.zeros((2, 3)), mx.array([[0, -1], [1, 1]]), presence=1.0)
        assert got.tolist() == [[-1, 0, 0], [0, -1, 0]]

    def test_a_small_penalty_survives_bfloat16(self, backend):
        logits, tokens = mx.full((1, 2), 24, mx.bfloat16), mx.zeros(8, mx.int32)
        direct = mi.apply_penalties(logits, tokens[None], frequency=0.05)
        processed = process(mi.make_logits_processors(frequency_penalty=0.05), tokens, logits)
        np.testing.assert_allclose([direct, processed], [[[23.6, 24]]] * 2, rtol=1e-6)

    @pytest.mark.parametrize("place", [to_mx, lazy], ids=["computed", "lazy"])
    def test_a_token_outside_the_vocabulary(self, backend, place):
        with pytest.raises(IndexError, match=r"^\[apply_penalties\] index 3 "):
            mi.eval(mi.apply_penalties(mx.zeros((2, 3)), place([[0, 3], [1, -1]]), presence=1.0))

    def test_bad_arguments(self):
        logits, tokens = mx.zeros((2, 3)), mx.zeros((2, 4), mx.int32)
        for exception, history, settings in (
            (ValueError, mx.zeros((3, 4), mx.int32), {}),
            (TypeError, mx.zeros((2, 4)), {}),
            (ValueError, tokens, {"repetition": -1.0}),
            (ValueError, tokens, {"presence": [1.0, 2.0, 3.0]}),
        ):
            with pytest.raises(exception, match=r"^\[apply_penalties\] "):
                mi.apply_penalties(logits, history, **settings)


@pytest.mark.parametrize("name", ["make_sampler", "make_logits_processors"])
def test_the_arguments_are_those_of_mlx_lm(name):
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(getattr(module, name)).parameters.values()]
        for module in (mi, sample_utils)
    )
    assert ours[: len(theirs)] == theirs


class TestLogitsProcessors:
    ALL_PENALTIES = {  # noqa: RUF012
        "repetition_penalty": 1.3,
        "presence_penalty": 0.4,
        "frequency_penalty": 0.1,
    }

    @pytest.mark.parametrize(
        "settings",
        [
            {},
            {"logit_bias": {3: 5.0, 49: -100.0}},
            {"repetition_penalty": 1.3},
            {"repetition_penalty": 0.0, "presence_penalty": 0.4, "presence_context_size": 3},
            {"logit_bias": {7: -9.0}, **ALL_PENALTIES},
            {"repetition_context_size": 5, "frequency_context_size": 100, **ALL_PENALTIES},
        ],
        ids=lambda settings: "+".join(settings),
    )
    def test_against_mlx_lm(self, backend, settings):
        logits = make_logits("tied", 50)[None]
        for history in (0, 1, 37):
            tokens = mx.array(np.random.default_rng(0).integers(20, size=history), mx.uint32)
            ours, theirs = (
                process(module.make_logits_processors(**settings), tokens, mx.array(logits))
                for module in (mi, sample_utils)
            )
            assert_close(ours, theirs)

    def test_the_callers_array_is_left_alone(self, backend):
        logits = mx.ones((1, 3))
        process(mi.make_logits_processors({1: 2.0}, **self.ALL_PENALTIES), mx.array([0]), logits)
        process(mi.make_logits_processors(repetition_penalty=2.0), mx.array([0]), logits)
        assert logits.tolist() == [[1, 1, 1]]

    def test_a_2d_history_penalises_each_row_on_its_own(self, backend):
        processors = mi.make_logits_processors(presence_penalty=1.0, presence_context_size=2)
        got = process(processors, mx.array([[2, 0, 0], [0, 1, 2]]), mx.zeros((2, 3)))
        assert got.tolist() == [[-1, 0, 0], [0, -1, -1]]

    @pytest.mark.parametrize("token", [50, 10**6, 2**40, -51])
    def test_a_biased_id_outside_the_vocabulary_is_named(self, backend, token):
        with pytest.raises((IndexError, ValueError), match=str(token)):
            processors = mi.make_logits_processors(logit_bias={1: 1.0, token: 1.0})
            process(processors, mx.array([0]), mx.zeros((1, 50)))


class TestMakeSampler:
    LOGPROBS = np.log(np.array([0.05, 0.4, 0.3, 0.15, 0.06, 0.04], np.float32))

    def tokens(self, make=None, rows=400, **settings):
        mx.random.seed(0)
        with uncompiled():
            sampler = (make or mi.make_sampler)(**settings)
            return fetch(sampler(mx.array(np.tile(self.LOGPROBS, (rows, 1)))))[0]

    @pytest.mark.parametrize(
        "settings",
        [
            {},
            {"temp": 1.0},
            {"temp": 2.0, "top_p": 0.8},
            {"temp": 2.0, "min_p": 0.9, "min_tokens_to_keep": 3},
            {"temp": 0.8, "top_k": 2},
            {"temp": 1.0, "xtc_probability": 1.0},
            {"temp": 1.0, "xtc_probability": 1.0, "xtc_threshold": 0.45},
            {"temp": 1.0, "xtc_probability": 1.0, "xtc_special_tokens": [1]},
            {"temp": 1.0, "xtc_probability": 1.0, "top_k": 2},
            {"temp": 1.0, "xtc_probability": 1.0, "xtc_threshold": 0.16, "top_p": 0.8},
        ],
        ids=str,
    )
    def test_it_draws_as_mlx_lm_does(self, backend, settings):
        ours, theirs = self.tokens(**settings), self.tokens(sample_utils.make_sampler, **settings)
        assert (ours.shape, ours.dtype, set(ours)) == (theirs.shape, theirs.dtype, set(theirs))
        counts = [np.unique(tokens, return_counts=True)[1] for tokens in (ours, theirs)]
        assert stats.chi2_contingency(counts).pvalue > 1e-4

    def test_top_k_equal_to_the_vocabulary_keeps_all(self, backend):
        assert set(self.tokens(temp=1.0, top_k=6)) == set(range(6))

    def test_xtc_decides_for_each_row(self, backend):
        tokens = self.tokens(temp=1.0, top_k=1, xtc_probability=0.5)
        assert set(tokens) == {1, 3}
        assert stats.binomtest(int((tokens == 3).sum()), tokens.size).pvalue > 1e-4

    @pytest.mark.parametrize("settings", [{}, {"xtc_probability": 0.5}], ids=str)
    def test_a_seed_gives_its_own_repeatable_sequence(self, backend, settings):
        def sequence(seed, global_seed):
            mx.random.seed(global_seed)
            sampler = mi.make_sampler(temp=1.0, seed=seed, **settings)
            return [sampler(mx.zeros((2, 9999))).tolist() for _ in range(3)]

        assert sequence(5, 0) == sequence(5, 1) != sequence(6, 0)
        assert len(set(np.ravel(sequence(5, 0)))) == 6

    def test_settings_without_effect_are_ignored_as_in_mlx_lm(self):
        for settings in (
            {"temp": 0, "top_p": None, "min_p": None, "xtc_probability": 0.5, "xtc_threshold": 0.9},
            {"temp": 0.5, "min_tokens_to_keep": None},
        ):
            for module in (mi, sample_utils):
                assert module.make_sampler(**settings)(mx.array([[-99.0, 0.0]])).tolist() == [1]

    @pytest.mark.parametrize("temp", [0.0, 1.0])
    def test_nan_is_an_error(self, backend, temp):
        with pytest.raises(ValueError, match="NaN"):
            mi.eval(mi.make_sampler(temp)(mx.array([[0, np.nan, 1]])))
