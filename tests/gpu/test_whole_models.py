"""Whole models with every one of our ops in the Metal emulator, beside the CPU kernels."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
import mlx_lm
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models import llama

import mlx_indexing as mi
from tests.support.marks import METAL_TOOLING
from tools.stand_ins import Emulated, standing_in

pytestmark = METAL_TOOLING
SMOL_LM, SMOL_LM_VOCABULARY = "HuggingFaceTB/SmolLM2-135M-Instruct", 49_152


def on_cpu_and_metal(compute):
    """Both results, and the kernels that ran. A fall back to the CPU would be an error."""
    with mi.patch():
        expected = compute()
        with standing_in(Emulated()) as gpu:
            actual = compute()
    return expected, actual, {step["kernel"] for plan in gpu.plans for step in plan["dispatches"]}


@pytest.mark.model
@pytest.mark.parametrize("settings", [{"top_k": 40, "top_p": 0.9}, {"top_p": 0.95}], ids=str)
def test_smol_lm_writes_the_same_tokens(settings):
    model, tokenizer = mlx_lm.load(SMOL_LM)
    # MLX multiplies bfloat16 matrices slowly on a CPU.
    model.set_dtype(mx.float32)

    def write():
        steps = mlx_lm.stream_generate(
            model,
            tokenizer,
            "Once upon a",
            max_tokens=4,
            sampler=mi.make_sampler(temp=0.8, seed=3, **settings),
            logits_processors=mi.make_logits_processors({5: -3.0}, 1.2, frequency_penalty=0.2),
        )
        return [step.token for step in steps]

    expected, actual, kernels = on_cpu_and_metal(write)
    assert actual == expected
    assert len(set(actual)) == 4
    assert kernels >= {"move_by_index", "assign_short_lines", "fold_short_lines", "draw_tokens"}


def test_a_model_with_its_vocabulary_takes_the_same_training_step():
    def train():
        mx.random.seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
        model = llama.Model(
            llama.ModelArgs(
                "llama",
                num_hidden_layers=1,
                rms_norm_eps=1e-5,
                vocab_size=SMOL_LM_VOCABULARY,
                **sizes,
            )
        )
        # Some tokens repeat, so that their gradients meet.
        tokens = mx.random.randint(0, 12, (2, 17)) * (SMOL_LM_VOCABULARY // 12)

        def loss():
            return nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:], reduction="mean")

        before, gradients = nn.value_and_grad(model, loss)()
        optimizers.SGD(0.5).update(model, gradients)
        results = {"before": before, "after": loss(), **dict(tree_flatten(gradients))}
        return {name: np.array(value) for name, value in results.items()}

    expected, actual, kernels = on_cpu_and_metal(train)
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, atol=1e-5 * abs(value).max(), err_msg=name)
    assert actual["after"] < actual["before"]
    assert kernels >= {"move_by_index", "fold_short_lines"}
