"""The real server, started by `python -m mlx_indexing run` and reached over HTTP on loopback."""

import contextlib
import http.client
import json
import math
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.adapter.toys import END
from tests.support.process import PATIENCE

NEVER_END = {END: -100}
NOTHING_ALLOWED = dict.fromkeys(range(END + 1), -math.inf)


@contextlib.contextmanager
def serving(*options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "mlx_indexing", "run", "-m", "mlx_lm.server", *options]
    process = subprocess.Popen([*command, "--port", str(port), "--log-level", "ERROR"])
    try:
        deadline = time.monotonic() + PATIENCE
        while True:
            assert process.poll() is None and time.monotonic() < deadline
            with (
                contextlib.suppress(ConnectionError),
                socket.create_connection(("127.0.0.1", port)),
            ):
                break
            time.sleep(0.1)
        yield port
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def port(model_folder):
    with serving("--model", model_folder) as port:
        yield port


def send(port, **settings):
    body = {"prompt": "Hi", "max_tokens": 12, "temperature": 1.0, "logit_bias": NEVER_END}
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    connection.request("POST", "/v1/completions", json.dumps(body | settings))
    return connection.getresponse()


def logprobs_of(port, **settings):
    with send(port, logprobs=True, **settings) as response:
        assert response.status == 200
        return json.load(response)["choices"][0]["logprobs"]["content"]


def tokens_of(port, **settings):
    return [entry["id"] for entry in logprobs_of(port, **settings)]


def events(response):
    return (line[6:].strip().decode() for line in response if line.startswith(b"data: "))


@contextlib.contextmanager
def beside_an_endless_request(port):
    """It is seeded, so stock mlx-lm would serve nobody else."""
    with send(port, seed=1, stream=True, max_tokens=10**9, repetition_penalty=1.3) as response:
        chunks = events(response)
        assert "choices" in next(chunks)
        yield
        assert all("choices" in next(chunks) for _ in range(20))


def test_seeded_requests_are_batched_and_repeat(port):
    def text(seed):
        return tokens_of(port, seed=seed, top_p=0.9, presence_penalty=seed % 2)

    alone = list(map(text, range(6)))
    assert len(set(map(tuple, alone))) == 6
    with beside_an_endless_request(port), ThreadPoolExecutor(6) as clients:
        assert list(clients.map(text, range(6))) == alone


def test_a_completion_can_be_continued(port):
    """The whole of the second prompt is in the prompt cache."""
    with send(port, prompt="qq", max_tokens=2, logit_bias={64: math.inf}) as response:
        assert json.load(response)["choices"][0]["text"] == "aa"
    assert len(tokens_of(port, prompt="qqaa")) == 12


def test_top_logprobs_come_best_first(port):
    drawn = logprobs_of(port, temperature=0)
    for entry, best in zip(logprobs_of(port, temperature=0, top_logprobs=5), drawn, strict=True):
        values = [other["logprob"] for other in entry["top_logprobs"]]
        assert (len(values), values) == (5, sorted(values, reverse=True))
        assert (entry["id"], entry["logprob"]) == (best["id"], pytest.approx(best["logprob"]))


BAD_REQUESTS = [
    ({"logit_bias": {999: 1}}, 400, "token 999 is out of bounds for a vocabulary of 257"),
    ({"logit_bias": {-1: 1}}, 400, "token -1 is out of bounds"),
    ({"logit_bias": {10**30: 1}}, 400, "out of bounds"),
    ({"logit_bias": {1: None}}, 400, "logit_bias"),
    ({"logit_bias": {1: math.nan}}, 400, "logit_bias holds NaN"),
    ({"temperature": math.inf}, 400, "temp must be"),
    ({"min_p": math.nan}, 400, "min_p must be"),
    ({"presence_penalty": 1e300}, 400, "presence_penalty must be"),
    ({"repetition_penalty": 1e-300}, 400, "repetition_penalty must be"),
    ({"xtc_probability": 0.5, "xtc_threshold": 0.9}, 400, "xtc_threshold must be"),
    ({"stop": [1]}, 400, "stop must be"),
    ({"stop": "\ud83d"}, 400, "surrogates not allowed"),
    ({"prompt": ["a", "b"]}, 404, "must be one string"),
    ({"prompt": ""}, 404, "the prompt is empty"),
    ({"logit_bias": NOTHING_ALLOWED}, 500, "cannot be sampled"),
]


def test_a_bad_request_fails_alone_and_says_why(port):
    with beside_an_endless_request(port):
        for settings, status, cause in BAD_REQUESTS:
            with send(port, **settings) as response:
                assert response.status == status, settings
                assert cause in json.load(response)["error"]
        assert (
            len(tokens_of(port, top_k=10**30, repetition_penalty=2, repetition_context_size=10**30))
            == 12
        )


def test_a_stream_that_fails_ends_with_the_error(port):
    with send(port, stream=True, logit_bias=NOTHING_ALLOWED) as response:
        error, done = events(response)
    assert "cannot be sampled" in json.loads(error)["error"]
    assert done == "[DONE]"


def test_with_a_draft_model(model_folder):
    # With a draft model, mlx-lm's own prompt cache changes the logits of a repeated prompt.
    options = "--draft-model", model_folder, "--prompt-cache-size", "0"
    with serving("--model", model_folder, *options) as port:
        for settings, status, _ in (BAD_REQUESTS[0], BAD_REQUESTS[-1]):
            with send(port, **settings) as response:
                assert response.status == status
        assert tokens_of(port, seed=3) == tokens_of(port, seed=3) != tokens_of(port, seed=-4)
        assert tokens_of(port, logit_bias={7: math.inf}) == [7] * 12
        assert len(logprobs_of(port, top_logprobs=3)[0]["top_logprobs"]) == 3
