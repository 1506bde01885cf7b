"""Small models for mlx-lm to generate with."""

import json

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models import llama
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

END = 256
LLAMA = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "rms_norm_eps": 1e-5,
    "vocab_size": END + 1,
    "eos_token_id": END,
}


class Bigram:
    """Its logits depend on the last token alone, so they are the same in any batch."""

    def __init__(self, vocabulary=50, dtype=mx.bfloat16, seed=0):
        noise = np.random.default_rng(seed).standard_normal((vocabulary, vocabulary), np.float32)
        self.table = mx.array(2 * noise, dtype)

    def make_cache(self):
        return []

    def __call__(self, tokens, cache):
        return self.table[tokens]


def tiny_llama(seed=0):
    mx.random.seed(seed)
    return llama.Model(llama.ModelArgs.from_dict(LLAMA))


def save_tiny_llama(folder):
    """With a tokenizer of bytes, as `mlx_lm.load` reads it."""
    weights = dict(tree_flatten(tiny_llama().parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    (folder / "config.json").write_text(json.dumps(LLAMA))
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=template
    ).save_pretrained(folder)
    return str(folder)
