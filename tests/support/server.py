"""`tunewright serve` in a process of its own, with OpenAI's client, and runs that are worth asking."""

import contextlib
import functools
import http.client
import json
import os
import signal
import tempfile
import time
from pathlib import Path

import openai

from tests.support import forked
from tests.support.runs import copy_of, reference
from tests.support.tiny import make_model, words, write_rows

ROWS = [{"prompt": words(n, 1 + n % 3), "completion": words(2 * n, 3 + n)} for n in range(8)]
BY_HEART = ["adapter=none", "train.learning_rate=3e-3", "train.max_steps=80", "dataset.eval_fraction=0"]


@contextlib.contextmanager
def served(*arguments, key="none", standin=None):
    """Yields a client, whose `server` is the process. That must end on SIGTERM with code 0 and no traceback.

    `standin` is a setting such as `hardware=h100`, for a server on the stand-in for that GPU.
    """
    if standin:
        server = forked.Python(
            "-m", "tests.support.standin.command", "serve", standin, *arguments, "port=0", "json=true"
        )
    else:
        without_gpu = {"CUDA_VISIBLE_DEVICES": ""}
        server = forked.Python("-m", "recipes", "serve", *arguments, "port=0", "json=true", env=without_gpu)
    try:
        while not server.stdout.endswith("}\n"):
            assert server.returncode is None, server.stderr
            time.sleep(0.05)
        direct = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(
            base_url=json.loads(server.stdout)["url"], api_key=key, max_retries=0, http_client=direct
        )
        client.server = server
        yield client
        if server.returncode is None:
            os.kill(server.pid, signal.SIGTERM)
        assert server.finish(30).returncode == 0, server.stderr
        assert "Traceback" not in server.stderr
    finally:
        server.kill()


def ask(client, text, **options):
    return client.chat.completions.create(messages=[{"role": "user", "content": text}], **{"model": "run"} | options)


def content(client, text, **options):
    return ask(client, text, **options).choices[0].message.content


def streamed(client, text, **options):
    return [chunk.choices[0].delta.content or "" for chunk in ask(client, text, stream=True, **options)]


def send(client, body=None, method="POST", path="/v1/chat/completions", **headers):
    """Sends a request without OpenAI's client, and returns the response."""
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port)
    connection.request(method, path, body, headers)
    return connection.getresponse()


def _scratch():
    return Path(tempfile.mkdtemp(dir=os.environ["HF_DATASETS_CACHE"]))


@functools.cache
def parrot():
    """A run that knows `ROWS` by heart, under the system prompt `salt`."""
    folder = _scratch()
    model, rows = make_model(folder / "base"), write_rows(folder / "rows.jsonl", ROWS)
    return reference("sft", f"model.name={model}", f"dataset.path={rows}", "dataset.system_prompt=salt", *BY_HEART)


@functools.cache
def _long_run():
    folder = _scratch()
    model, rows = make_model(folder / "base", max_position_embeddings=10**7), write_rows(folder / "rows.jsonl", ROWS)
    settings = ["adapter=none", "train.max_steps=1", "dataset.eval_fraction=0"]
    return reference("sft", f"model.name={model}", f"dataset.path={rows}", *settings)


def endless(client, **options):
    """Asks the server of `long_run` for a reply that would take hours."""
    no_stop_token = {"1": -100, "3": -100}
    return ask(client, "red", max_tokens=10**6, logit_bias=no_stop_token, **options)


def long_run():
    """The folder of an all but untuned run, with room for millions of tokens."""
    copy_of(_long_run(), "run")
    return "run"
