"""Puts this package inside mlx-lm, and takes it out again.

mlx-lm has no interface for this. So each part names the functions whose workings it relies on, and
goes in only if their source is one that it was tested with. To add a release, read how those
functions have changed, add the fingerprints that the warning gives, and run `tests/adapter`.
"""

import hashlib
import importlib
import inspect
import operator
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from mlx_indexing.lm import batch, recurrent, server, speculative
from mlx_indexing.lm.processors import make_logits_processors
from mlx_indexing.lm.replacements import Replacements
from mlx_indexing.lm.sampler import make_sampler

_FINGERPRINT_DIGITS = 12


class Part(NamedTuple):
    title: str
    module: str
    relies_on: tuple[str, ...]
    fingerprints: tuple[str, ...]
    replacements: Callable[[ModuleType], Replacements]


def _sampler_replacements(module: ModuleType) -> Replacements:
    return {
        (module, "make_sampler"): make_sampler,
        (module, "make_logits_processors"): make_logits_processors,
    }


PARTS = (
    Part(
        title="samplers and logits processors",
        module="mlx_lm.sample_utils",
        relies_on=("make_sampler", "make_logits_processors"),
        fingerprints=("a559d8d4a053",),
        replacements=_sampler_replacements,
    ),
    Part(
        title="batched step",
        module="mlx_lm.generate",
        relies_on=(
            "GenerationBatch.__init__",
            "GenerationBatch._step",
            "GenerationBatch.extend",
            "GenerationBatch.filter",
            "GenerationBatch.next",
            "BatchGenerator._next",
            "greedy_sampler",
        ),
        fingerprints=("74ec10b5b794",),
        replacements=batch.replacements,
    ),
    Part(
        title="speculative decoding",
        module="mlx_lm.generate",
        relies_on=("speculative_generate_step",),
        fingerprints=("84bed200ad06",),
        replacements=speculative.replacements,
    ),
    Part(
        title="server",
        module="mlx_lm.server",
        relies_on=(
            "_make_sampler",
            "_make_logits_processors",
            "_format_top_logprobs",
            "LRUPromptCache.fetch_nearest_cache",
            "ResponseGenerator._is_batchable",
            "ResponseGenerator._tokenize",
            "ResponseGenerator._generate",
            "ResponseGenerator.generate",
            "APIHandler.do_POST",
            "APIHandler.validate_model_parameters",
            "APIHandler.handle_completion",
        ),
        fingerprints=("cda959e63c7f",),
        replacements=server.replacements,
    ),
    Part(
        title="Mamba",
        module="mlx_lm.models.mamba",
        relies_on=("MambaBlock.ssm_step", "MambaBlock._process_sequence", "MambaBlock.__call__"),
        fingerprints=("0be57874b506",),
        replacements=recurrent.mamba_replacements,
    ),
    Part(
        title="Jamba",
        module="mlx_lm.models.jamba",
        relies_on=("JambaMambaMixer.ssm_step", "JambaMambaMixer._process_sequence"),
        fingerprints=("c724f075245a",),
        replacements=recurrent.jamba_replacements,
    ),
    Part(
        title="RecurrentGemma",
        module="mlx_lm.models.recurrent_gemma",
        relies_on=("rnn_scan", "RGLRU.__call__"),
        fingerprints=("22e2230ac9d0",),
        replacements=recurrent.recurrent_gemma_replacements,
    ),
)


class _Swap(NamedTuple):
    owner: object
    name: str
    stock: Any
    ours: Any


# None while the adapter is out.
_swaps: list[_Swap] | None = None


def fingerprint(part: Part) -> str:
    """A hash of the source that the part relies on."""
    try:
        module = importlib.import_module(part.module)
        sources = [inspect.getsource(operator.attrgetter(name)(module)) for name in part.relies_on]
    except (ImportError, AttributeError, OSError, TypeError):
        return "missing"
    return hashlib.sha256("".join(sources).encode()).hexdigest()[:_FINGERPRINT_DIGITS]


def _rebind(owner: object, name: str, old: Any, new: Any) -> None:
    """Also in the modules of mlx-lm that have imported `old` from `owner`."""
    setattr(owner, name, new)
    if not isinstance(owner, ModuleType) or not inspect.isfunction(old):
        return
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] == "mlx_lm" and vars(module).get(name) is old:
            setattr(module, name, new)


def install() -> None:
    global _swaps
    if _swaps is not None:
        return
    try:
        mlx_lm = importlib.import_module("mlx_lm")
    except ImportError as error:
        raise ImportError(f"[patch] mlx_lm=True needs mlx-lm, but: {error}") from error
    found = {part: fingerprint(part) for part in PARTS}
    unknown = [part for part in PARTS if found[part] not in part.fingerprints]
    if unknown:
        listed = ", ".join(f"{part.title} ({found[part]})" for part in unknown)
        warnings.warn(
            f"[patch] these parts of mlx-lm {mlx_lm.__version__} differ from those that "
            f"mlx_indexing knows, and stay stock: {listed}",
            RuntimeWarning,
            stacklevel=3,
        )
    _swaps = [
        _Swap(owner, name, vars(owner)[name], ours)
        for part in PARTS
        if part not in unknown
        for (owner, name), ours in part.replacements(sys.modules[part.module]).items()
    ]
    for swap in _swaps:
        _rebind(swap.owner, swap.name, swap.stock, swap.ours)


def remove() -> None:
    global _swaps
    for swap in _swaps or ():
        _rebind(swap.owner, swap.name, swap.ours, swap.stock)
    _swaps = None
