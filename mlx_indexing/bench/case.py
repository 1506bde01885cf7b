"""What a benchmark case is, and the random inputs that cases draw."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

Data = NDArray[Any]
Expression = Callable[..., Any]

# Roughly the elements in a case's largest operand. In float32, "small" is 1 MB and fits a core's
# own cache, "cache" is 8 MB and fits the shared one, "large" is 48 MB and "huge" is 1 GB.
ELEMENTS = {"tiny": 64, "small": 2**18, "cache": 2**21, "large": 12 * 2**20, "huge": 2**28}
# How our side is called: as `mi.*`, as the stock expression under the patch, or compiled.
INTERFACES = ("mi", "patch", "compile")


@dataclass(frozen=True)
class Job:
    """Inputs, and the expression that each library computes from them (None where it has none).

    float32 inputs are cast to the variant's dtype. int64 inputs are indices: MLX gets them in
    the variant's index dtype, and the other libraries in the one that they are built for.
    """

    inputs: tuple[Data, ...]
    ours: Expression
    mlx: Expression | None = None
    torch: Expression | None = None
    numpy: Expression | None = None
    jax: Expression | None = None
    # Maps the results to one array that all correct answers share, where several are right.
    canonical: Callable[..., Data] | None = None
    # Trailing inputs that only peers read, such as segment ids. They do not count as traffic.
    peer_inputs: int = 0
    # The result replaces the first input, which nobody else holds.
    in_place: bool = False
    # A compiled `mlx` cannot be patched, since it keeps the ops with which it was first traced.
    # `ours` cannot be compiled if the shape of its result depends on data.
    interfaces: tuple[str, ...] = INTERFACES


@dataclass(frozen=True)
class Variant:
    """The choices that apply to any op, and in `options` the keywords of one op's builder."""

    dtype: str = "float32"
    index: str = "int32"
    spread: str = "uniform"  # or sorted, zipf, skewed
    layout: str = "contiguous"  # of the first input; or transposed, stepped, broadcast
    transform: str = "eager"  # or backward, compiled, vmapped, patched
    options: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        words = [f"{name}={value}" for name, value in self.options.items()]
        for choice in fields(self)[:-1]:
            value = getattr(self, choice.name)
            if value != choice.default:
                words.append(f"{value}-index" if choice.name == "index" else value)
        return " ".join(words)


class Draw:
    """Shapes and inputs for one case. `n` is the number of elements to aim for."""

    def __init__(self, variant: Variant, elements: int, seed: list[int], interface: str) -> None:
        self.variant = variant
        # A compiled op must be told the size of a result that depends on data.
        self.needs_size = interface == "compile"
        self.rng = np.random.default_rng(seed)
        self.n = self.near(elements)

    def near(self, length: int) -> int:
        """A length within a quarter of the one given. The shortest ones stay as they are."""
        return length if length <= 4 else round(length * self.rng.uniform(0.75, 1.25))

    def matrix(self, width: int) -> tuple[int, int]:
        """Rows and columns, with about `width` columns and at least four rows."""
        width = min(self.near(width), self.n // 4)
        return self.n // width, width

    def values(self, *shape: int, low: float = -1.0, high: float = 1.0) -> Data:
        if self.variant.dtype == "int32":
            return self.rng.integers(-100, 100, shape, dtype=np.int32)
        values = self.rng.random(shape, dtype=np.float32)
        values *= high - low
        values += low
        return self.representable(values)

    def representable(self, values: Data) -> Data:
        """float32 values that the variant's dtype holds exactly."""
        if self.variant.dtype == "bfloat16":
            return (values.view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32)
        return values

    def mask(self, *shape: int, density: float = 0.5) -> Data:
        return self.rng.integers(0, 256, shape, dtype=np.uint8) < round(density * 256)

    def indices(self, bound: int, *shape: int) -> Data:
        """Indices below `bound`. Skewed ones put nine tenths into one slot."""
        spread = self.variant.spread
        if spread == "zipf":
            ranks = (float(bound) ** self.rng.random(shape)).astype(np.int64)
            # A large prime scatters the popular ranks over the axis.
            return ranks * 2654435761 % bound
        indices = self.rng.integers(0, bound, shape)
        if spread == "skewed":
            indices[self.mask(*shape, density=0.9)] = bound // 2
        return np.sort(indices) if spread == "sorted" else indices

    def distinct(self, bound: int, count: int) -> Data:
        """Indices without repeats, because peers leave duplicate assignments undefined."""
        return self.rng.permutation(bound)[:count]

    def segments(self, length: int, count: int) -> tuple[Data, Data]:
        """Boundaries of `count` non-empty segments, and the segment of each entry."""
        sizes = 1 + np.bincount(self.indices(count, length - count), minlength=count)
        return np.append(0, np.cumsum(sizes)), np.repeat(np.arange(count), sizes)


@dataclass(frozen=True)
class Case:
    op: str
    size: str
    variant: Variant
    builder: Callable[..., Job]
    interface: str = "mi"

    def job(self, seed: int, share: int = 1) -> Job:
        """Draws the inputs, `share` times smaller than the case's size."""
        # Seeding by name gives a case the same inputs whichever others run.
        name = zlib.crc32(f"{self.op} {self.size} {self.variant}".encode())
        draw = Draw(self.variant, ELEMENTS[self.size] // share, [seed, name], self.interface)
        return self.builder(draw, **self.variant.options)


def at(sizes: str, **choices: Any) -> list[tuple[str, Variant]]:
    """One variant at each of the sizes named. Keywords that Variant lacks go to the builder."""
    common = {f.name: choices.pop(f.name) for f in fields(Variant) if f.name in choices}
    return [(size, Variant(**common, options=choices)) for size in sizes.split()]


def cases(op: str, builder: Callable[..., Job], *variants: list[tuple[str, Variant]]) -> list[Case]:
    return [Case(op, size, variant, builder) for group in variants for size, variant in group]
