"""Counts the dispatches of whole models' steps under `mi.patch()` on a GPU, beside stock MLX's.

Nothing is evaluated, so the models have their real sizes. Our counts come from the launch plans.
MLX's are read from its source, in mlx/backend/metal, and are not measured.

    python -m tools.model_dispatches          prints the table
    python -m tools.model_dispatches --write  puts it into the manual
"""

import contextlib
import functools
import importlib
import re
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.sample_utils import make_sampler
from mlx_lm.tuner.trainer import default_loss

import mlx_indexing as mi
from mlx_indexing import _ext
from mlx_indexing.patching.on_gpu import LEFT_TO_MLX, sort_dispatches_of_mlx
from tools.stand_ins import PlanExecutor, standing_in

PAGE = Path(__file__).parents[1] / "docs" / "gpu-patch.md"
HEADER = "| step | op | operand | calls | runs | patched | stock |"

QWEN3 = {
    "vocab_size": 151_936,
    "num_attention_heads": 32,
    "head_dim": 128,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "max_position_embeddings": 40_960,
    "tie_word_embeddings": False,
}
DENSE = {
    "model_type": "qwen3",
    "num_hidden_layers": 36,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_key_value_heads": 8,
}
EXPERTS = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "norm_topk_prob": True,
}
TRAINED_SEQUENCES, TRAINED_LENGTH = 4, 1024


def build(config):
    module = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    model = module.Model(module.ModelArgs.from_dict(QWEN3 | config))
    model.set_dtype(mx.bfloat16)
    return model


def decode(model, requests):
    logits = model(mx.zeros((requests, 1), mx.uint32), cache=make_prompt_cache(model))[:, -1]
    logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
    return [make_sampler(temp=0.7, top_p=0.8, top_k=20)(logprobs)]


def train(model):
    batch = mx.zeros((TRAINED_SEQUENCES, TRAINED_LENGTH + 1), mx.int32)
    lengths = mx.zeros((TRAINED_SEQUENCES, 2), mx.int32)
    (loss, _), gradients = nn.value_and_grad(model, default_loss)(model, batch, lengths)
    return [loss, *dict(tree_flatten(gradients)).values()]


STEPS = {
    "dense, decode": (DENSE, functools.partial(decode, requests=1)),
    "experts, decode": (EXPERTS, functools.partial(decode, requests=32)),
    "dense, train": (DENSE, train),
    "experts, train": (EXPERTS, train),
}

# These share their input's memory. A reshape would copy one that has gaps, which none here has.
VIEWS = {
    *("Broadcast", "Copy", "ExpandDims", "Slice", "Squeeze", "StopGradient", "Transpose"),
    *("Flatten", "Reshape", "Unflatten"),
}
SINGLE_DISPATCHES = {
    *("Arange", "AsType", "Equal", "Full", "Negative", "Select"),
    *("CumSum", "Gather", "GatherAxis"),
}
SORTS = {"Sort", "ArgSort", "Partition", "ArgPartition"}


def dispatches_of(name, inputs, result, unknown):
    """Those of one primitive, or `unknown` for one of MLX's that no patched op is made of."""
    if name.startswith("mlx_indexing."):
        return _ext.dispatches_between(inputs, result)
    if name in VIEWS:
        return 0
    if name in SINGLE_DISPATCHES:
        return 1
    if name in SORTS:
        # Models sort along the last axis.
        return sort_dispatches_of_mlx(inputs[0].shape[-1], inputs[0].itemsize)
    if name.startswith("Scatter"):
        # It copies its first input, unless it can take that over, as it does a gradient's zeros.
        return 1 + (_ext._testing.step_of(inputs[0])[1] != "Full")
    if unknown is None:
        raise NotImplementedError(f"count the dispatches of MLX's {name} from its source")
    return unknown


def primitives(results, sources=()):
    """The name, inputs and result of each primitive between `sources` and `results`."""
    seen = {_ext._testing.step_of(source)[0] for source in sources}
    to_visit = list(results)
    while to_visit:
        result = to_visit.pop()
        number, name, inputs = _ext._testing.step_of(result)
        if name and number not in seen:
            seen.add(number)
            to_visit += inputs
            yield name, inputs, result


def count(results, sources=(), unknown=None):
    """Their dispatches, by name."""
    counts = Counter()
    for name, inputs, result in primitives(results, sources):
        counts[name] += dispatches_of(name, inputs, result, unknown)
    return counts


class Call(NamedTuple):
    name: str
    args: tuple
    kwargs: dict
    has_gradient: bool

    def result(self, operand):
        owner = mx.array if self.name == "__getitem__" else mx
        return getattr(owner, self.name)(operand, *self.args[1:], **self.kwargs)

    def counts(self):
        """Of the op and then of its gradient, as MLX's names now stand."""
        sources = arrays_in((self.args, self.kwargs))
        yield count([result := self.result(self.args[0])], sources)
        if self.has_gradient:
            _, gradients = mx.vjp(self.result, [self.args[0]], [result])
            yield count(gradients, [*sources, result])


def arrays_in(tree):
    return [leaf for _, leaf in tree_flatten(tree) if isinstance(leaf, mx.array)]


@contextlib.contextmanager
def recording():
    """Gives the calls of patched names, without those that they make themselves."""
    calls, depth = [], 0

    def recorder(name, function):
        def record(*args, **kwargs):
            nonlocal depth
            depth += 1
            result = function(*args, **kwargs)
            depth -= 1
            if depth == 0 and (name != "__getitem__" or arrays_in([args[1]])):
                is_float = mx.issubdtype(result.dtype, mx.floating)
                calls.append(Call(name, args, kwargs, is_float and _ext.is_tracer(result)))
            return result

        return record

    names = [(mx, name) for name in LEFT_TO_MLX if hasattr(mx, name)]
    with contextlib.ExitStack() as stack:
        for owner, name in [*names, (mx.array, "__getitem__")]:
            stack.enter_context(
                mock.patch.object(owner, name, recorder(name, getattr(owner, name)))
            )
        yield calls


@contextlib.contextmanager
def as_on_a_gpu():
    # A compiled function would hide its calls after the first, and fuses none of those counted.
    mx.disable_compile()
    try:
        with standing_in(PlanExecutor()):
            yield
    finally:
        mx.enable_compile()


class Row(NamedTuple):
    op: str
    operand: str
    calls: int
    is_ours: bool
    patched: int  # dispatches of one call
    stock: int


def rows_of(step):
    config, run = STEPS[step]
    found = Counter()
    with as_on_a_gpu():
        model = build(config)
        with mi.patch(), recording() as calls:
            run(model)
        stock = [list(call.counts()) for call in calls]
        with mi.patch():
            patched = [list(call.counts()) for call in calls]
    for call, *passes in zip(calls, patched, stock, strict=True):
        op = "`a[ids]`" if call.name == "__getitem__" else f"`{call.name}`"
        shape = " x ".join(f"{size:,}" for size in getattr(call.args[0], "shape", ()))
        for label, ours, theirs in zip((op, f"gradient of {op}"), *passes, strict=False):
            is_ours = any(name.startswith("mlx_indexing.") for name in ours)
            found[label, shape, is_ours, ours.total(), theirs.total()] += 1
    return [Row(op, shape, calls, *counts) for (op, shape, *counts), calls in found.items()]


def totals(rows):
    """Patched, and stock."""
    return sum(x.calls * x.patched for x in rows), sum(x.calls * x.stock for x in rows)


def table(rows_by_step):
    lines = [HEADER, "|---|---|---|--:|---|--:|--:|"]
    for step, rows in rows_by_step.items():
        for number, row in enumerate(rows):
            runs = "ours" if row.is_ours else "MLX's"
            cells = "" if number else step, row.op, row.operand, row.calls, runs, *row[-2:]
            lines.append("| " + " | ".join(map(str, cells)) + " |")
        lines.append("| | **all calls** | | | | **{:,}** | **{:,}** |".format(*totals(rows)))
    return "\n".join(lines) + "\n"


def page(rows_by_step):
    """The manual's page with its table renewed."""
    return re.sub(re.escape(HEADER) + r"\n(\|.*\n)*", table(rows_by_step), PAGE.read_text())


if __name__ == "__main__":
    traced = {step: rows_of(step) for step in STEPS}
    if sys.argv[1:] == ["--write"]:
        PAGE.write_text(page(traced))
    else:
        print(table(traced), end="")
