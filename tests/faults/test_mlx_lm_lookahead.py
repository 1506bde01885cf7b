"""mlx-lm computes one token ahead, so some of what it starts is never read."""

import mlx.core as mx
import pytest
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.models import llama

import mlx_indexing as mi

VOCABULARY, PROMPT, SENTENCE, END = 16, [1, 2], [5, 6, 9], 9


@pytest.fixture
def model(backend):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return llama.Model(
        llama.ModelArgs("llama", num_hidden_layers=1, rms_norm_eps=1e-5, vocab_size=16, **sizes)
    )


def grammar(tokens, logits):
    """Allows SENTENCE, and nothing after it."""
    written = len(tokens) - len(PROMPT)
    allowed = SENTENCE[written] if written < len(SENTENCE) else -1
    return mx.where(mx.arange(VOCABULARY) == allowed, logits, -mx.inf)


def nan_after(count):
    return lambda tokens, logits: logits * (mx.nan if len(tokens) - len(PROMPT) >= count else 1)


def generate(model, processor, tokens):
    options = {"sampler": mi.make_sampler(temp=1.0), "logits_processors": [processor]}
    for token, _ in generate_step(mx.array(PROMPT), model, **options):
        tokens.append(token)
        if token == END and processor is grammar:
            return tokens


def test_a_discarded_look_ahead_step_fails_nothing(model):
    for _ in range(3):
        assert generate(model, grammar, []) == SENTENCE
    mi.check()


def test_nor_does_it_in_a_server(model):
    server = BatchGenerator(model, stop_tokens=[[END]], sampler=mi.make_sampler(temp=1.0))
    for _ in range(3):
        server.insert([PROMPT], logits_processors=[[grammar]])
        tokens = []
        while responses := server.next_generated():
            tokens += [response.token for response in responses]
        assert tokens == SENTENCE
    server.close()


@pytest.mark.parametrize("good_tokens", [0, 2])
def test_nan_logits_raise_before_their_token(model, good_tokens):
    tokens = []
    with pytest.raises(ValueError, match="row 0 cannot be sampled"):
        generate(model, nan_after(good_tokens), tokens)
    assert len(tokens) == good_tokens
    assert generate(model, grammar, []) == SENTENCE
