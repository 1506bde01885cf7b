"""mlx-lm's models give the same results patched and unpatched."""

import importlib
from contextlib import nullcontext

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
import pytest
from mlx.utils import tree_flatten

import mlx_indexing as mi

COMMON = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
STATE_SPACE = {"state_size": 8, "conv_kernel": 3, "use_bias": False, "use_conv_bias": True}
SMALL_MODELS = {
    "qwen3_moe": {
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 8,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "moe_intermediate_size": 16,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "max_position_embeddings": 64,
        "norm_topk_prob": True,
    },
    "mamba": {**STATE_SPACE, "time_step_rank": 4},
    "mamba2": {
        **STATE_SPACE,
        "num_heads": 4,
        "head_dim": 8,
        "n_groups": 2,
        "layer_norm_epsilon": 1e-6,
        "time_step_limit": (0.001, 100.0),
        "time_step_rank": 4,
    },
}


@pytest.mark.parametrize("name", SMALL_MODELS)
def test_small_models_give_the_same_logits_and_gradients(name):
    module = importlib.import_module(f"mlx_lm.models.{name}")
    config = {"model_type": name, "tie_word_embeddings": False, **COMMON, **SMALL_MODELS[name]}
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict(config))
    tokens = mx.random.randint(0, COMMON["vocab_size"], (2, 21))

    def loss():
        logits = model(tokens[:, :-1])
        return nn.losses.cross_entropy(logits, tokens[:, 1:], reduction="mean"), logits

    def run():
        (_, logits), gradients = nn.value_and_grad(model, loss)()
        mx.eval(logits, gradients)
        return {"logits": logits, **dict(tree_flatten(gradients))}

    expected = run()
    with mi.patch():
        actual = run()
    for key, value in expected.items():
        scale = mx.abs(value).max().item()
        np.testing.assert_allclose(
            actual[key], value, atol=1e-4 * scale, equal_nan=False, err_msg=key
        )


@pytest.mark.model
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_models_write_the_same_greedy_text(name):
    texts = []
    for context in (nullcontext, mi.patch):
        with context():
            model, tokenizer = mlx_lm.load(name)
            texts.append(mlx_lm.generate(model, tokenizer, "The capital of France", max_tokens=8))
    assert texts[0] == texts[1]
    assert len(texts[0].split()) >= 4
