"""Keys, and a test of whether drawn tokens follow a distribution."""

import mlx.core as mx
import numpy as np
from scipy import special, stats

# The draws are seeded, so this is the chance that a correct sampler was unlucky once and for all.
SIGNIFICANCE = 1e-4


def keys(count, seed=0):
    return mx.random.split(mx.random.key(seed), count)


def log_probabilities(row, survives, temperature=1.0, **_):
    return special.log_softmax(np.where(survives, row.astype(np.float64) / temperature, -np.inf))


def assert_follows(tokens, probabilities, bins):
    assert (probabilities[tokens] > 0).all(), "drew a filtered token"
    expected = np.bincount(bins, probabilities) * tokens.size
    observed = np.bincount(bins[tokens], minlength=expected.size)
    possible = expected > 0
    assert stats.chisquare(observed[possible], expected[possible]).pvalue > SIGNIFICANCE
