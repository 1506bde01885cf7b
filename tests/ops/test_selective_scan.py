"""The selective scan beyond the op table: all gradients at every path's sizes, and odd values."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi
from tests.support.tuning import around, tuning
from tests.table.recurrences import selective_scan as reference

NAMES = ("x", "delta", "A", "B", "C", "D", "initial")


def operands(batch, time, channels, state, groups=1):
    """In the ranges of a trained Mamba."""
    rng = np.random.default_rng([batch, time, channels, state])
    arrays = {
        "x": rng.standard_normal((batch, time, channels)),
        "delta": 10 ** rng.uniform(-3, -0.5, (batch, time, channels)),
        "A": -(10 ** rng.uniform(-1, 1.2, (channels, state))),
        "B": rng.standard_normal((batch, time, groups, state)),
        "C": rng.standard_normal((batch, time, groups, state)),
        "D": rng.standard_normal(channels),
        "initial": rng.standard_normal((batch, channels, state)),
    }
    return {name: array.astype(np.float32) for name, array in arrays.items()}


def with_gradients(given, cotangents, resets=None):
    """y, the last state, and the gradient of each operand."""

    def scan(*arrays):
        return mi.selective_scan(**dict(zip(given, arrays, strict=True)), resets=resets)

    results = mx.vjp(scan, [*map(mx.array, given.values())], [*map(mx.array, cotangents)])
    return dict(zip(("y", "last", *given), (*results[0], *results[1]), strict=True))


def with_gradients_in_pytorch(given, cotangents, resets):
    torch = pytest.importorskip("torch")
    leaves = [torch.tensor(given[name], dtype=torch.float64, requires_grad=True) for name in NAMES]
    x, delta, A, B, C, D, h = leaves
    (batch, _, channels), groups = x.shape, B.shape[2]
    ys = []
    for t, (x_t, step, B_t, C_t) in enumerate(
        zip(*(a.unbind(1) for a in (x, delta, B, C)), strict=True)
    ):
        h = torch.exp(step[..., None] * A) * h * torch.tensor(~resets[:, t, None, None])
        h = h.unflatten(1, (groups, -1)) + (step * x_t).view(batch, groups, -1, 1) * B_t[:, :, None]
        ys.append((h @ C_t[..., None]).view(batch, channels) + D * x_t)
        h = h.flatten(1, 2)
    results = torch.stack(ys, 1), h
    gradients = torch.autograd.grad(results, leaves, [torch.tensor(c).double() for c in cotangents])
    return [a.detach().numpy() for a in (*results, *gradients)]


def assert_near(actual, expected, tolerance=1e-5, name=""):
    np.testing.assert_allclose(
        np.array(actual.astype(mx.float32)),
        expected,
        rtol=tolerance,
        atol=tolerance * np.abs(expected[np.isfinite(expected)]).max(initial=0),
        err_msg=name,
    )


def check_beside_pytorch(*sizes):
    given, rng = operands(*sizes), np.random.default_rng(0)
    cotangents = [rng.standard_normal(given[name].shape, np.float32) for name in ("x", "initial")]
    resets = rng.random(sizes[:2]) < 0.01
    expected = with_gradients_in_pytorch(given, cotangents, resets)
    ours = with_gradients(given, cotangents, resets)
    for (name, actual), wanted in zip(ours.items(), expected, strict=True):
        assert_near(actual, wanted, name=f"{name} at {sizes}")


def test_a_layer_of_mamba_130m():
    check_beside_pytorch(1, 400, 1536, 16)


def test_strips_and_chunks(backend):
    strip, chunk = tuning.kStripChannels, tuning.kChunkSteps
    for time, channels, state in zip(
        around(chunk), around(strip), around(tuning.kStatesAtOnce), strict=True
    ):
        check_beside_pytorch(2, time, channels, state)
    check_beside_pytorch(1, 3, 2 * (strip + 3), 2, 2)
    # A large state lengthens the backward pass's chunks.
    check_beside_pytorch(1, 4 * chunk + 1, 3, tuning.kMaxSavedValuesPerStep * (chunk + 1))


@pytest.mark.parametrize(
    "sizes",
    [(2, 101, 6, 9, 3), (1, 70, 5, 16, 5), (1, 3, 300, 130, 1), (1, 131, 2, 256, 1)],
    ids=["spans", "a group for each channel", "parts in several rounds", "the largest state"],
)
def test_spans_groups_and_large_states(backend, sizes):
    check_beside_pytorch(*sizes)


def test_slow_decays_do_not_drift(backend):
    """Ten thousand steps, of which the state remembers a thousand."""
    ones = np.ones((1, 10_000, 1), np.float32)
    y, _ = mi.selective_scan(ones, 1e-3, -1.0, ones, ones)
    assert_near(y, reference(ones, 1e-3, -1.0, ones, ones)[0], 2e-4)


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16], ids=str)
def test_half_precision_is_rounded_once(backend, dtype):
    """As in Mamba, A and D stay float32."""
    given = {name: mx.array(array) for name, array in operands(1, 70, 20, 16).items()}
    given |= {name: given[name].astype(dtype) for name in ("x", "delta", "B", "C")}
    cotangents = given["x"], given["initial"]
    narrow = with_gradients(given, cotangents)
    wide = with_gradients(
        {name: array.astype(mx.float32) for name, array in given.items()},
        [cotangent.astype(mx.float32) for cotangent in cotangents],
    )
    for name, result in narrow.items():
        assert result.dtype == given[{"y": "x", "last": "initial"}.get(name, name)].dtype
        assert mx.array_equal(result, wide[name].astype(result.dtype)), name


def test_a_sequence_can_be_taken_in_pieces(backend):
    given = operands(2, 75, 5, 3)
    whole, last = reference(**given)
    state, pieces = given["initial"], []
    for piece in (np.s_[:70], np.s_[70:70], np.s_[70:71], np.s_[71:]):
        steps = {name: given[name][:, piece] for name in ("x", "delta", "B", "C")}
        y, state = mi.selective_scan(**given | steps | {"initial": state})
        pieces.append(y)
    assert_near(mx.concatenate(pieces, 1), whole)
    assert_near(state, last)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
@pytest.mark.parametrize("name", ["x", "delta", "B", "C"])
def test_nothing_crosses_a_reset(backend, name, bad):
    """Packed sequences keep their results and gradients beside one that has gone wrong."""
    given = operands(1, 100, 3, 5)
    cotangents = given["x"].copy(), given["initial"]
    resets = np.isin(np.arange(100), (45, 55))
    clean = with_gradients(given, cotangents, resets)
    given[name][:, 50] = bad
    spoilt = with_gradients(given, cotangents, resets)
    assert not np.isfinite(spoilt["y"][:, 50]).any()
    for result in ("y", "x", "delta", "B", "C"):
        for others in (np.s_[:45], np.s_[55:]):
            assert_near(spoilt[result][:, others], np.array(clean[result][:, others]), name=result)
    for result in ("last", "initial"):
        assert_near(spoilt[result], np.array(clean[result]), name=result)


def test_a_delta_of_zero_leaves_the_state_as_it_is(backend):
    """Which is how padding is skipped."""
    given = operands(1, 100, 3, 5) | {"delta": 0.0}
    given["A"][0] = -np.finfo(np.float32).max
    np.testing.assert_array_equal(mi.selective_scan(**given)[1], given["initial"])


@pytest.mark.parametrize(
    "changes",
    [
        {"A": -np.inf},
        {"A": -1e30},
        {"A": 0.0},
        {"delta": 1e4},
        {"delta": 1e-30},
        {"x": 1e30},
        # The state stays finite, although the decay of a whole span does not.
        {"A": 30.0, "delta": 1.0, "x": 0.0, "initial": 0.0},
        {"A": -4.0, "delta": 1.0, "x": 0.0, "initial": 1e36},
    ],
    ids=str,
)
def test_extreme_magnitudes(backend, changes):
    given = operands(1, 100, 3, 5)
    given |= {name: np.full_like(given[name], value) for name, value in changes.items()}
    y, _ = mi.selective_scan(**given)
    expected = reference(**given)[0]
    # Step by step, since the steps differ by many orders of magnitude.
    scale = np.maximum(np.abs(expected).max(-1, keepdims=True), 1e-30)
    np.testing.assert_allclose(np.array(y) / scale, expected / scale, atol=2e-4, equal_nan=False)


def test_integers_and_lists_give_float32(backend):
    ones = [[[1], [1]]]
    y, last = mi.selective_scan([[[2], [3]]], 1, 0, ones, ones, [10])
    assert (y.dtype, y.tolist(), last.tolist()) == (mx.float32, [[[22], [35]]], [[[5]]])
