"""What the table knows about an op."""

import itertools
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

import mlx_indexing as mi
from tests.support.arrays import ALL_DTYPES, mx_dtype
from tests.table.maker import Maker

# (shape, axis) pairs. Each op's `build` turns one into a call.
ORDINARY = (((7,), 0), ((5, 4), 0), ((3, 6), 1), ((2, 5, 3), 1))
DEGENERATE = (((), None), ((1,), 0), ((0,), 0), ((3, 0), 0), ((0, 4), 1), ((2, 1, 3, 2), 2))
SMALL = ORDINARY + DEGENERATE


def _map_leaves(function, value):
    if isinstance(value, tuple):
        return tuple(_map_leaves(function, item) for item in value)
    if isinstance(value, dict):
        return {name: _map_leaves(function, item) for name, item in value.items()}
    return function(value)


def _describe(value):
    if isinstance(value, tuple):
        return f"({', '.join(map(_describe, value))})"
    if not isinstance(value, np.ndarray):
        return repr(value)
    return f"{value.dtype}{list(value.shape)}" + (f" {value.tolist()}" if value.size <= 32 else "")


class Call:
    """The arguments of one call, with NumPy arrays where the op gets MLX arrays."""

    def __init__(self, *args, **kwargs):
        self.args, self.kwargs = args, kwargs

    def map(self, function):
        return Call(*_map_leaves(function, self.args), **_map_leaves(function, self.kwargs))

    @property
    def arrays(self):
        leaves = []
        self.map(leaves.append)
        return [leaf for leaf in leaves if isinstance(leaf, np.ndarray)]

    def with_arrays(self, arrays):
        supply = iter(arrays)
        return self.map(lambda leaf: next(supply) if isinstance(leaf, np.ndarray) else leaf)

    def with_options(self, **options):
        return Call(*self.args, **(self.kwargs | options))

    def apply(self, function, operands):
        """Calls an MLX-style function with `operands` in place of the arrays."""
        call = self.with_arrays(operands)
        call = call.map(lambda leaf: mx_dtype(leaf) if isinstance(leaf, np.dtype) else leaf)
        return function(*call.args, **call.kwargs)

    def __repr__(self):
        keywords = [f"{name}={_describe(value)}" for name, value in self.kwargs.items()]
        return f"({', '.join([*map(_describe, self.args), *keywords])})"


@dataclass(frozen=True)
class Op:
    """One public op.

    reference: the op in NumPy, under the op's own name and signature.
    build: `(maker, shape, axis, **variant)` gives a valid `Call`. See maker.py.
    dtypes: those of its data, of which the first is the usual one.
    min_rank: the fewest dimensions that `shape` may have.
    differentiable: its first output has derivatives by its floating-point arguments.
    in_mlx: `mlx.core` has an op of this name, whose calls it must accept.
    variants: the forms that every test covers; the maker picks the rest at random.
    errors: `(exception, call)` pairs that must be refused at the call.
    indexed: what its integer arguments can overrun: "gather", "scatter", "segments" or None.
    moves_bits: the result must match bit for bit, unless the call has a `reduce`.
    streams: it runs vectors along its input, so every short length matters.
    shapeless: a shapeless compilation must follow new shapes instead of refusing them.
    missing_size: names the argument that a call would need in order to stay lazy.
    canonical: `(call, output)` removes what the contract leaves open, such as an order.
    settled: the same in differentiable MLX ops, where derivatives depend on what is left open.
    error_floor: the magnitude below which rounding errors no longer shrink with the value.
    """

    reference: Callable
    build: Callable
    errors: tuple
    variants: tuple = ({},)
    dtypes: tuple = ALL_DTYPES
    min_rank: int = 1
    indexed: str | None = None
    moves_bits: bool = False
    differentiable: bool = True
    streams: bool = False
    shapeless: bool = False
    in_mlx: bool = False
    missing_size: Callable = lambda call: None
    canonical: Callable = lambda call, output: output
    settled: Callable = lambda call, output: output
    error_floor: Callable = lambda expected: 1.0

    @property
    def name(self):
        return self.reference.__name__

    @property
    def function(self):
        return getattr(mi, self.name)

    def run(self, call, operands):
        return call.apply(self.function, operands)

    def expected(self, call):
        with np.errstate(all="ignore"):
            return self.reference(*call.args, **call.kwargs)

    def recipes(self, geometries=SMALL, rounds=1, **options):
        """Functions from `(content, stretch)` to calls of one form."""
        options.setdefault("dtype", self.dtypes[0])
        for case in itertools.product(geometries, self.variants, range(rounds)):
            (shape, axis), variant, _ = case
            if len(shape) >= self.min_rank:
                seed = zlib.crc32(repr((self.name, case, options)).encode())
                yield partial(self._make, shape, axis, variant, options | {"seed": seed})

    def _make(self, shape, axis, variant, options, content=0, stretch=0):
        shape = tuple(n + stretch * (n > 1) for n in shape)
        maker = Maker(content=content, stretch=stretch, **options)
        with np.errstate(all="ignore"):
            return self.build(maker, shape, axis, **variant)

    def samples(self, geometries=SMALL, rounds=1, **options):
        return (recipe() for recipe in self.recipes(geometries, rounds, **options))


def each(name, *values):
    """Variants that differ in one argument of `build`."""
    return tuple({name: value} for value in values)


def subsets(items):
    """Those that are not empty. Of more than five items: each alone, every other one, and all."""
    items = tuple(items)
    if len(items) > 5:
        return [*((item,) for item in items), items[::2], items[1::2], items]
    return [c for size in range(len(items)) for c in itertools.combinations(items, size + 1)]


def needs(argument):
    return lambda call: None if argument in call.kwargs else argument


def with_axis(shape, axis, *lengths):
    """`shape` with `axis` replaced by any number of axes."""
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def as_matrix(shape, axis):
    return shape[axis], int(np.prod(with_axis(shape, axis)))


def floats(*shape):
    return np.ones(shape, np.float32)


def ints(*shape):
    return np.zeros(shape, np.int32)


def bools(*shape):
    return np.ones(shape, bool)
