"""`serve` with many clients at once, some of which leave, and when it is stopped."""

import json
import os
import random
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.server import ROWS, ask, content, endless, long_run, parrot, send, served, streamed

pytestmark = pytest.mark.processes


def once_there_is_room(request):
    """Repeats a request while it gets 429. The server learns only a moment later that a client has left."""
    for _ in range(600):
        try:
            return request()
        except openai.RateLimitError:
            time.sleep(0.05)
    raise AssertionError("the server never had room again")


def test_each_of_200_requests_from_50_clients_gets_its_own_reply_or_its_own_error():
    def one_request(number):
        prompt, reply = ROWS[number % len(ROWS)].values()
        kind = random.Random(number).choice(["whole", "whole", "streamed", "base", "leaving", "too long"])
        if kind == "whole":
            assert content(client, prompt) == reply
        elif kind == "streamed":
            assert "".join(streamed(client, prompt)) == reply
        elif kind == "base":
            assert content(client, prompt, **of_base) == sampled_alone[prompt]
        elif kind == "leaving":
            with ask(client, prompt, stream=True, model="base") as stream:
                next(iter(stream))
        else:
            with pytest.raises(openai.BadRequestError, match="too long"):
                ask(client, "a " * 500_000)

    of_base = {"model": "base", "max_tokens": 12, "temperature": 1, "seed": 5}
    with served(f"run={parrot().folder}", "batch_size=8") as client, ThreadPoolExecutor(50) as pool:
        sampled_alone = {row["prompt"]: content(client, row["prompt"], **of_base) for row in ROWS}
        assert len(list(pool.map(one_request, range(200)))) == 200


def test_a_short_reply_does_not_wait_for_a_long_one_of_either_model():
    with served(f"run={long_run()}") as client, endless(client, stream=True) as stream:
        chunks = iter(stream)
        assert [next(chunks) for _ in range(3)]
        for model in ("run", "base"):
            assert ask(client, "red", model=model, max_tokens=20, timeout=60).usage.completion_tokens == 20


def test_a_full_queue_gets_429_and_a_client_that_leaves_frees_its_place():
    with served(f"run={long_run()}", "batch_size=1", "queue=1") as client:
        with endless(client, stream=True) as running, endless(client, stream=True):
            assert next(iter(running)).choices
            with pytest.raises(openai.RateLimitError) as refused:
                ask(client, "red")
            assert (refused.value.code, refused.value.response.headers["retry-after"]) == ("rate_limit_exceeded", "1")
        with pytest.raises(openai.APITimeoutError):
            once_there_is_room(lambda: endless(client, timeout=0.5))

        short = once_there_is_room(lambda: ask(client, "red", max_tokens=3, timeout=60))
        assert short.usage.completion_tokens == 3


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_server_that_is_stopped_tells_its_clients_and_prints_no_traceback(stop):
    question = json.dumps({"messages": [{"role": "user", "content": "red"}], "stream": True})
    with served(f"run={long_run()}", "batch_size=1") as client, endless(client, stream=True) as running:
        chunks = iter(running)
        assert [next(chunks) for _ in range(3)]
        waiting = send(client, question)
        with socket.create_connection((client.base_url.host, client.base_url.port)) as half_sent:
            half_sent.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
            client.models.list()
            os.kill(client.server.pid, stop)
            with pytest.raises(openai.APIError, match="the server is stopping"):
                list(chunks)
            assert b"server_stopping" in waiting.read()
            client.server.finish(30)
        assert "ERROR" not in client.server.stderr
