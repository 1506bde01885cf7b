"""Mamba, Jamba and RecurrentGemma give the same results with our scans as with their own loops."""

import importlib
import io

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map, tree_map_with_path
from mlx_lm.generate import BatchGenerator
from mlx_lm.models.cache import ArraysCache
from mlx_lm.tuner.utils import linear_to_lora_layers

import mlx_indexing as mi
from tests.support.marks import METAL_TOOLING
from tests.support.peers import uncompiled
from tools.stand_ins import Emulated, standing_in

VOCABULARY = 50
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
}
ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 1, "rms_norm_eps": 1e-6}
MAMBA = {
    "state_size": 8,
    "conv_kernel": 3,
    "use_bias": True,
    "use_conv_bias": True,
    "time_step_rank": 4,
}
# Each model's module, the primitive that its patched layers use, and its settings.
MODELS = {
    "mamba": ("mamba", "SelectiveScan", MAMBA),
    "falcon_mamba": ("mamba", "SelectiveScan", MAMBA),
    "jamba": (
        "jamba",
        "SelectiveScan",
        {
            **ATTENTION,
            "attn_layer_offset": 1,
            "attn_layer_period": 2,
            "expert_layer_offset": 1,
            "expert_layer_period": 2,
            "mamba_d_conv": 3,
            "mamba_d_state": 8,
            "mamba_expand": 2,
            "num_experts": 1,
            "num_experts_per_tok": 1,
            "max_position_embeddings": 64,
        },
    ),
    "recurrent_gemma": (
        "recurrent_gemma",
        "Scan",
        {
            **ATTENTION,
            "attention_bias": False,
            "conv1d_width": 4,
            "logits_soft_cap": 30.0,
            "rope_theta": 1e4,
            "attention_window_size": 64,
            "block_types": ["recurrent", "attention"],
        },
    ),
}

pytestmark = pytest.mark.parametrize("name", MODELS)


@pytest.fixture(autouse=True)
def _without_a_compiler():
    with uncompiled():
        yield


def jitter(model, parameters):
    """Many weights start as zeros or ones, under which a wrong scan could pass."""
    model.update(tree_map(lambda w: w + 0.2 * mx.random.normal(w.shape), parameters))
    mx.eval(model.parameters())


def small_model(name):
    module_name, _, settings = MODELS[name]
    module = importlib.import_module(f"mlx_lm.models.{module_name}")
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict({"model_type": name, **COMMON, **settings}))
    jitter(model, model.parameters())
    return model


def tokens(length):
    return mx.array(np.random.default_rng(length).integers(VOCABULARY, size=(2, length)))


def graph_of(outputs):
    text = io.StringIO()
    mx.export_to_dot(text, *outputs)
    return text.getvalue()


def check_against_stock(name, run, tolerance=1e-4):
    """`run` returns a tree of lazy arrays."""
    expected = dict(tree_flatten(run()))
    with mi.patch(mlx_lm=True):
        actual = dict(tree_flatten(run()))
    assert f"mlx_indexing.{MODELS[name][1]}" in graph_of(actual.values())
    assert actual.keys() == expected.keys()
    for key, wanted in expected.items():
        assert (actual[key].shape, actual[key].dtype) == (wanted.shape, wanted.dtype), key
        got, wanted = (np.array(a.astype(mx.float32)) for a in (actual[key], wanted))
        scale = np.abs(wanted).max()
        assert 0 < scale < np.inf, key
        np.testing.assert_allclose(got, wanted, 0, tolerance * scale, err_msg=key)


def decoded(model):
    """The logits of a prompt in two pieces and of three single tokens, and the states left."""
    cache = model.make_cache()
    logits = [model(piece, cache) for piece in mx.split(tokens(16), [9, 13, 14, 15], axis=1)]
    return logits, [(c[0], c[1]) for c in cache if isinstance(c, ArraysCache)]


def test_prefill(name):
    model = small_model(name)
    check_against_stock(name, lambda: [model(tokens(40)), model(tokens(1))])


def test_cached_decoding(name):
    model = small_model(name)
    check_against_stock(name, lambda: decoded(model))


class TestInTheEmulator:
    pytestmark = METAL_TOOLING

    def test_prefill_and_decoding(self, name):
        model = small_model(name)
        with standing_in(Emulated()) as gpu:
            check_against_stock(name, lambda: [model(tokens(70)), decoded(model)])
        assert {"scan", "selective_scan"} & {library.partition(":")[0] for library, _ in gpu.built}


@pytest.mark.parametrize("kept_wide", [(), ("A_log",), ("D",)], ids=str)
def test_half_precision_keeps_its_dtypes(name, kept_wide):
    def narrowed(path, weight):
        return weight if path.rpartition(".")[2] in kept_wide else weight.astype(mx.float16)

    model = small_model(name)
    model.update(tree_map_with_path(narrowed, model.parameters()))
    check_against_stock(name, lambda: decoded(model), tolerance=0.03)


@pytest.mark.parametrize("is_quantized", [False, True], ids=["LoRA", "QLoRA"])
def test_lora_gradients(name, is_quantized):
    model, text = small_model(name), tokens(21)
    if is_quantized:
        nn.quantize(
            model,
            32,
            8,
            class_predicate=lambda path, _: path.endswith(("in_proj", "x_proj", "linear_x")),
        )
    # RecurrentGemma's model does not call this itself, and cannot be frozen without it.
    nn.Module.__init__(model)
    model.freeze()
    linear_to_lora_layers(model, len(model.layers), {"rank": 2, "scale": 1.0, "dropout": 0.0})
    jitter(model, model.trainable_parameters())

    def loss():
        return nn.losses.cross_entropy(model(text[:, :-1]), text[:, 1:], reduction="mean")

    check_against_stock(name, nn.value_and_grad(model, loss), tolerance=1e-3)


def test_a_batch_of_uneven_prompts_gets_the_same_tokens(name):
    def generated():
        generator = BatchGenerator(model, max_tokens=4)
        generator.insert([tokens(length)[0].tolist() for length in (3, 11, 7)])
        responses = []
        while step := generator.next_generated():
            responses += [(response.uid, response.token) for response in step]
        generator.close()
        return responses

    model = small_model(name)
    expected = generated()
    with mi.patch(mlx_lm=True):
        assert generated() == expected
    assert len(expected) == 12


def test_the_graph_does_not_grow_with_the_prompt_until_the_patch_ends(name):
    def nodes(length):
        return graph_of([model(tokens(length))]).count("shape=rectangle")

    model = small_model(name)
    with mi.patch(mlx_lm=True):
        assert nodes(20) == nodes(40)
    assert nodes(20) < nodes(40)
