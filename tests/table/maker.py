"""Makes the arguments of sample calls."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tests.support.arrays import BOOL, FLOAT32, FLOAT64, INT32, is_inexact, widen


@dataclass
class Maker:
    """Two random streams: `seed` picks a call's form, `content` fills its arrays.

    Calls that differ only in `content` can be stacked for vmap, and calls that differ only in
    `stretch` can share a shapeless compilation.

    values: "plain" lies on a coarse grid, so sums are exact and ties common; "distinct" has no
        ties and rounds in every sum; "hostile" adds NaN, infinities and extremes.
    skew: indices and segments are "uniform", on a "few" slots, or 90% on one "hot" slot.
    density: indices per slot of the axis; None gives a handful.
    mode: when given, it is passed to the op and some indices or offsets are out of bounds.
    """

    dtype: np.dtype = FLOAT32
    index_dtype: np.dtype = INT32
    values: str = "plain"
    skew: str = "uniform"
    density: float | None = None
    mode: str | None = None
    wrap_negative: bool | None = None
    seed: int = 0
    content: int = 0
    stretch: int = 0

    def __post_init__(self):
        self._form = np.random.default_rng(self.seed)
        self.rng = np.random.default_rng([self.seed, self.content, 1])

    # The form of the call.

    def integer(self, low, high):
        """From `low` to `high` inclusive."""
        return low + int(self._form.random() * (high - low + 1))

    def choose(self, *options):
        return options[self.integer(0, len(options) - 1)]

    def one_in(self, n):
        return self.integer(1, n) == n

    def sometimes(self, **options):
        """Each keyword argument half of the time, so that defaults are used too."""
        return {name: value for name, value in options.items() if self.one_in(2)}

    def spell(self, axis, shape):
        return self.choose(axis, axis - len(shape))

    def count(self, size):
        """How many indices to aim at an axis."""
        if self.density is not None:
            return int(np.ceil(size * self.density))
        count = self.choose(3, 6, 9, 4, 1, 7, 2, 0)
        if size == 0 and self.mode is None:
            return 0
        return count + self.stretch * (count > 1)

    def index_shape(self, size):
        count = self.count(size)
        if self.density is not None:
            return (count,)
        return self.choose((count,), (2, count), (count, 1, 2), () if count else (0,))

    def thinned(self, shape, keep=None):
        """`shape`, or now and then one of the same rank that broadcasts to it."""
        if not self.one_in(3):
            return tuple(shape)
        return tuple(1 if self.one_in(2) and n and d != keep else n for d, n in enumerate(shape))

    def broadcastable(self, shape):
        dropped = self.integer(0, len(shape)) if self.one_in(5) else 0
        return self.thinned(shape)[dropped:]

    def scalar(self):
        return {"b": True, "i": -3, "u": 3, "c": 1.5 - 0.5j}.get(self.dtype.kind, -1.5)

    def bounds(self, gather=False):
        """The keyword arguments that say what to do about indices out of bounds."""
        options = {"mode": self.mode, "wrap_negative": self.wrap_negative}
        options = {name: value for name, value in options.items() if value is not None}
        if gather and self.mode in ("fill", "drop"):
            options |= self.sometimes(fill_value=self.scalar())
        return options

    # The content of its arrays.

    def _sprinkle(self, x, specials):
        if x.size:
            places = self.rng.integers(x.size, size=self.rng.integers(1, 4))
            x.flat[places] = np.array(specials, x.dtype)[
                self.rng.integers(len(specials), size=len(places))
            ]
        return x

    def _reals(self, shape):
        if self.values == "distinct":
            size = int(np.prod(shape))
            ranks = self.rng.permutation(size) + self.rng.uniform(0.2, 0.8, size)
            return (4 * ranks / max(size, 1) - 2).reshape(shape)
        grid = self.rng.integers(-48, 49, shape) / 16
        # Bits that a detour through float32 would lose.
        return grid * (1 + 2.0**-28) if self.dtype == FLOAT64 else grid

    def finite(self, shape):
        if self.dtype == BOOL:
            x = self.rng.integers(2, size=shape)
        elif self.dtype.kind in "iu":
            x = self.rng.integers(-100 * (self.dtype.kind == "i"), 101, shape)
            x = x * (2**33 + 1) if self.dtype.itemsize == 8 else x
        elif self.dtype.kind == "c":
            x = self._reals(shape) + 0.25j * self._reals(shape)
        else:
            x = self._reals(shape)
        return np.array(x).astype(self.dtype)

    def _spoil(self, x):
        # Complex arithmetic on infinities depends on the order of the operations.
        if self.values != "hostile" or x.dtype.kind in "bc":
            return x
        if is_inexact(x.dtype):
            return self._sprinkle(x, [np.nan, np.inf, -np.inf, -0.0, 0.0])
        return self._sprinkle(x, [np.iinfo(x.dtype).min, np.iinfo(x.dtype).max, 0])

    def data(self, shape):
        """Operands of arithmetic."""
        return self._spoil(self.finite(shape))

    def factors(self, shape, depth):
        """Operands whose product over `depth` of them neither overflows nor vanishes."""
        if self.dtype == BOOL:
            return np.array(self.rng.random(shape) > 1 / (depth + 1))
        if not is_inexact(self.dtype):
            return self._spoil(np.array(self.finite(shape) | 1))
        turns = self.rng.random(shape)
        signs = np.exp(2j * np.pi * turns) if self.dtype.kind == "c" else np.sign(turns - 0.5)
        sizes = np.exp(self.rng.standard_normal(shape) / np.sqrt(depth + 4))
        return np.array(signs * sizes).astype(self.dtype)

    def operands(self, shape, reduce, depth):
        """Operands that suit `reduce` over at most `depth` of them."""
        if reduce is None:
            return self.payload(shape)
        if reduce == "prod":
            return self._spoil(self.factors(shape, depth))
        has_no_wider_sum = self.dtype.kind in "iu" and self.dtype.itemsize == 8
        return self.finite(shape) if reduce == "mean" and has_no_wider_sum else self.data(shape)

    def payload(self, shape):
        """Operands that are only moved: when hostile, any bits at all."""
        if self.values != "hostile" or self.dtype == BOOL:
            return self.finite(shape)
        raw = self.rng.bytes(int(np.prod(shape)) * self.dtype.itemsize)
        x = np.frombuffer(raw, self.dtype).reshape(shape).copy()
        if is_inexact(self.dtype):
            parts = x.reshape(-1).view(x.real.dtype)
            info = ml_dtypes.finfo(parts.dtype)
            bits = parts.view(f"u{parts.itemsize}")
            sign = 1 << (info.bits - 1)
            infinity = sign - (1 << info.nmant)
            # -0.0, a subnormal, a signalling NaN, and a negative NaN with a payload.
            self._sprinkle(bits, [sign, 0, 1, infinity, infinity + 1, 2 * sign - 2])
        return x

    def keys(self, shape):
        """Operands that are compared and moved."""
        if self.values != "hostile" or self.dtype.kind == "c":
            return self.finite(shape)
        return self._spoil(np.where(self.mask(shape), self.payload(shape), self.finite(shape)))

    def trending(self, x, axis):
        """`x`, or `x` roughly sorted, so that a running extreme changes along the whole axis."""
        direction = self.choose(0, 1, -1)
        if direction == 0:
            return x
        n = x.shape[axis]
        nearby = np.argsort(direction * np.arange(n) + self.rng.uniform(0, 8, n))
        return np.take_along_axis(x, np.argsort(widen(x), axis), axis).take(nearby, axis)

    def mask(self, shape, share=None):
        share = self.choose(0.5, 0.3, 0.7, 0.03, 0.97, 0.5, 0, 1) if share is None else share
        return np.array(self.rng.random(shape) < share)

    def truths(self, shape):
        """A mask in the dtype of the data."""
        return np.where(self.mask(shape), self.keys(shape), np.zeros((), self.dtype))

    def _slots(self, shape, size):
        slots = self.rng.integers(max(size, 1), size=shape)
        if self.skew == "few":
            return slots % 3 * ((size - 1) // 2)
        if self.skew == "hot":
            return np.where(self.rng.random(shape) < 0.9, size // 2, slots)
        return slots

    def stray(self, x, size):
        """Puts values that are, or that truncate to, nearly valid indices into `x`."""
        info = np.iinfo(x.dtype)
        near = [size, size + 1, 3 * size + 1, -1, -size, -size - 1, -3 * size - 2]
        far = [info.min, info.min + 1, info.max, info.max - 1, 2**30, 2**31, 2**32 + 1, -(2**32)]
        return self._sprinkle(x, [v for v in near + far if info.min <= v <= info.max])

    def indices(self, shape, size, negative=True, stray=True):
        info = np.iinfo(self.index_dtype)
        x = self._slots(shape, min(size, info.max))
        if negative and info.min <= -size and self.wrap_negative is not False:
            x = x - size * (self.rng.random(shape) < 0.3)
        x = np.array(x).astype(self.index_dtype)
        return self.stray(x, size) if self.mode and stray else x

    def offsets(self, size, cover=False, stray=True):
        """Segment boundaries, with empty segments; unless `cover`, the ends may be left out."""
        segments = self.count(1) if self.density is None else size // self.choose(3, 40, 700) + 2
        reach = min(size, np.iinfo(self.index_dtype).max)
        cuts = self.rng.integers(reach + 1, size=max(segments, cover) + 1)
        if self.skew == "hot":
            cuts = cuts // 10 + (cuts > reach // 2) * (reach * 9 // 10)
        cuts.sort()
        if cover or self.one_in(2):
            cuts[0], cuts[-1] = 0, reach
        cuts = cuts.astype(self.index_dtype)
        return self.stray(cuts, size) if self.mode and stray else cuts
