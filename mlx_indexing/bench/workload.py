"""Applies a variant's layout and transform to a job, in the same way for every library."""

from dataclasses import replace
from typing import Any

import numpy as np

from .case import Case, Data, Expression, Variant
from .libraries import LIBRARIES, Library

VMAP_BATCH = 8
CHAIN_LENGTH = 1000


def results_of(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value]


class Workload:
    """One case's inputs, ready to be handed to any contestant."""

    def __init__(self, case: Case, seed: int) -> None:
        self.variant = variant = case.variant
        self.job = job = case.job(seed, VMAP_BATCH if variant.transform == "vmapped" else 1)
        self.is_patched = variant.transform == "patched" or case.interface == "patch"
        self.interface = case.interface
        self.inputs = list(job.inputs)
        if variant.transform == "backward":
            self.inputs.append(self._cotangent(seed))
        if variant.layout != "contiguous":
            self.inputs[0] = _stored(self.inputs[0], variant.layout)
        if variant.transform == "vmapped":
            self.inputs = [np.stack([data] * VMAP_BATCH) for data in self.inputs]

    def _cotangent(self, seed: int) -> Data:
        arrays = [LIBRARIES["ours"].load(data, self.variant) for data in self.inputs]
        shape = results_of(self.job.ours(*arrays))[0].shape
        # Small whole numbers are exact in every dtype.
        return np.asarray(np.random.default_rng(seed).integers(-4, 5, shape, np.int8), np.float32)

    def expression(self, name: str) -> Expression | None:
        if not LIBRARIES[name].supports(self.variant):
            return None
        if name == "ours" and self.interface not in self.job.interfaces:
            return None
        if name == "ours" and self.is_patched:
            return self.job.mlx
        expression: Expression | None = getattr(self.job, name)
        return expression

    def contestant(self, name: str, dtype: str | None = None) -> "Contestant":
        library, function = LIBRARIES[name], self.expression(name)
        assert function is not None
        variant = replace(self.variant, dtype=dtype or self.variant.dtype)
        if variant.layout != "contiguous":
            function = _viewed(function, library, variant, self.job.inputs[0].shape)
        if variant.transform == "backward":
            floats = [i for i, data in enumerate(self.job.inputs) if data.dtype == np.float32]
            function = _with_backward(function, library, floats)
        if variant.transform == "vmapped":
            function = library.vmap(function)
        if name == "ours" and self.interface == "compile":
            variant = replace(variant, transform="compiled")
        function = library.compile(function, variant, self.job.in_place)
        arguments = [library.load(data, variant) for data in self.inputs]
        return Contestant(library, function, arguments, self.job.in_place)

    def traffic(self, arguments: list[Any], results: list[Any]) -> int:
        """Bytes in our inputs and results: what one pass over each would move."""
        own = len(self.job.inputs) - self.job.peer_inputs
        inputs = arguments[:own] + arguments[len(self.job.inputs) :]
        moved = inputs[1:] * 2 if self.job.in_place else inputs + results
        return sum(array.nbytes for array in moved)


class Contestant:
    def __init__(
        self, library: Library, function: Expression, arguments: list[Any], in_place: bool
    ) -> None:
        self.library = library
        self.function = function
        self.arguments = arguments
        self.in_place = in_place

    def call(self) -> Any:
        result = self.function(*self.arguments)
        if self.in_place:
            self.arguments[0] = result
        self.library.finish(result)
        return result

    def chain(self, feed_back: bool) -> None:
        """Many calls and one evaluation. With `feed_back` each takes the result of the last."""
        if feed_back:
            result, *rest = self.arguments
            for _ in range(CHAIN_LENGTH):
                result = self.function(result, *rest)
        else:
            result = [self.function(*self.arguments) for _ in range(CHAIN_LENGTH)]
        self.library.finish(result)


def _stored(data: Data, layout: str) -> Data:
    """The contiguous array that `_viewed` looks into."""
    if layout == "transposed":
        return np.ascontiguousarray(data.T)
    return np.repeat(data, 2, axis=-1) if layout == "stepped" else data[:1]


def _viewed(
    function: Expression, library: Library, variant: Variant, shape: tuple[int, ...]
) -> Expression:
    # The view is taken inside the timed call, which lets XLA fuse it.
    views: dict[str, Expression] = {
        "transposed": lambda a: a.T,
        "stepped": lambda a: a[..., ::2],
        "broadcast": lambda a: library.module.broadcast_to(a, shape),
    }
    view = views[variant.layout]
    return lambda first, *rest: function(view(first), *rest)


def _with_backward(function: Expression, library: Library, floats: list[int]) -> Expression:
    def forward_and_backward(*arguments: Any) -> Any:
        *inputs, cotangent = arguments

        def forward(*primals: Any) -> Any:
            traced = dict(zip(floats, primals, strict=True))
            return results_of(function(*(traced.get(i, x) for i, x in enumerate(inputs))))[0]

        return library.vjp(forward, [inputs[i] for i in floats], cotangent)

    return forward_and_backward
