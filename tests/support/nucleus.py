"""Which tokens the sampling filters keep, stated in NumPy, and logits to try them on."""

import numpy as np

KINDS = ("flat", "peaked", "tied", "constant", "mostly -inf")
FILTERS = (
    {"top_k": 1},
    {"top_k": 40},
    {"top_k": 700},
    {"top_p": 0.3},
    {"top_p": 0.95},
    {"min_p": 0.1},
    {"min_p": 0.9, "min_tokens_to_keep": 5},
    {"top_k": 40, "top_p": 0.8, "temperature": 0.6},
    {"top_p": 0.9, "min_p": 0.02, "temperature": 1.7},
    {"top_k": 300, "top_p": 0.99, "min_p": 0.001, "temperature": 0.8},
    {"top_k": 2, "top_p": 0.1, "min_p": 0.5, "min_tokens_to_keep": 4},
)


def make_logits(kind, vocabulary, seed=0):
    rng = np.random.default_rng(seed)
    noise = rng.standard_normal(vocabulary)
    few = rng.permutation(vocabulary) <= min(vocabulary // 50, 25)
    return {
        "flat": 0.1 * noise,
        "peaked": 4 * noise + 10,
        "tied": np.round(2 * noise),
        "constant": np.full(vocabulary, -3.0),
        "mostly -inf": np.where(few, noise, -np.inf),
    }[kind].astype(np.float32)


def _count_kept(ranked, slack, order, temperature, top_k, top_p, min_p, min_tokens_to_keep):
    """How many of the descending logits `ranked` survive, with both thresholds eased by `slack`."""
    at_least = 1
    if order == "transformers":
        at_least = min_tokens_to_keep
        ranked = ranked[: max(top_k, at_least) if top_k else None] / temperature
    weights = np.exp(ranked - ranked[0])
    before = np.concatenate([[0], np.cumsum(weights)]) / weights.sum()
    strictly_likelier = before[np.searchsorted(-ranked, -ranked)]
    by_top_p = len(ranked) if top_p >= 1 else (strictly_likelier < top_p + slack).sum()
    by_min_p = (weights >= min_p * (1 - slack)).sum()
    by_top_k = len(ranked) if order == "transformers" or not top_k else top_k
    return min(max(by_top_p, at_least), max(by_min_p, min_tokens_to_keep), by_top_k)


def kept_range(
    row, slack, order="mlx_lm", temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, min_tokens_to_keep=1
):
    """The fewest and the most tokens that may survive, given rounding of `slack` at a boundary."""
    ranked = -np.sort(-row[row > -np.inf].astype(np.float64))
    settings = (order, temperature, top_k, top_p, min_p, min_tokens_to_keep)
    fewest, most = (_count_kept(ranked, eased, *settings) for eased in (-slack, slack))
    return min(fewest, len(ranked)), min(most, len(ranked))


def assert_keeps_the_right_tokens(row, kept, **settings):
    fewest, most = kept_range(row, 1e-5, **settings)
    assert fewest <= kept.sum() <= most, f"{settings}"
    assert row[kept].min() >= row[~kept].max(initial=-np.inf), f"{settings}"


def assert_same_tokens(row, ours, theirs, **settings):
    """Equal apart from exact ties, and from the drift of a peer's running sum in float32."""
    fewest, most = kept_range(row, 5e-4, **settings)
    ranked = -np.sort(-row)
    decided = (row > ranked[fewest - 1]) | (row < ranked[most - 1])
    np.testing.assert_array_equal(ours[decided], theirs[decided], f"{settings}")
