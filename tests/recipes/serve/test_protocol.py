"""`serve`, asked by OpenAI's own client: replies, streams, errors and who may ask."""

import json
import socket

import openai
import pytest

from tests.support.commands import answer, refusal
from tests.support.server import ROWS, ask, content, parrot, send, served, streamed
from tests.support.tiny import words

pytestmark = pytest.mark.processes
QUESTION = {"messages": [{"role": "user", "content": "red"}]}


@pytest.fixture(scope="module")
def client():
    with served(f"run={parrot().folder}") as client:
        yield client


def test_it_answers_as_chat_does_with_the_runs_system_prompt(client):
    said = ask(client, ROWS[3]["prompt"])
    assert (said.choices[0].message.content, said.choices[0].finish_reason) == (ROWS[3]["completion"], "stop")
    assert answer("chat", f"run={parrot().folder}", f"prompt={ROWS[3]['prompt']}")["reply"] == ROWS[3]["completion"]
    spelt = [{"role": "system", "content": "salt"}, {"role": "user", "content": [{"type": "text", "text": "red"}]}]
    assert client.chat.completions.create(model="run", messages=spelt).usage == ask(client, "red").usage
    of_base = ask(client, ROWS[3]["prompt"], model="base", max_tokens=5)
    assert of_base.choices[0].finish_reason == "length"


def test_models_are_listed_and_found_by_name(client):
    assert [model.id for model in client.models.list()] == ["run", "base"]
    assert client.models.retrieve("base") == client.models.list().data[1]
    with pytest.raises(openai.NotFoundError) as refused:
        client.models.retrieve("another/model")
    assert refused.value.code == "model_not_found"


def test_a_stream_adds_up_to_the_whole_reply_and_ends_with_its_usage(client):
    prompt, reply = ROWS[7].values()
    chunks = list(ask(client, prompt, stream=True, stream_options={"include_usage": True}))
    assert len(chunks) > 8
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]) == reply
    assert [chunk.choices[0].finish_reason for chunk in chunks[-3:-1]] == [None, "stop"]
    assert (chunks[-1].choices, chunks[-1].usage) == ([], ask(client, prompt).usage)
    assert send(client, json.dumps(QUESTION | {"stream": True})).read().endswith(b"\n\ndata: [DONE]\n\n")


@pytest.mark.parametrize("seed", range(4))
def test_a_stream_of_any_bytes_and_white_space_is_the_whole_reply(client, seed):
    hot = {"temperature": 50, "seed": seed, "max_tokens": 120, "logit_bias": {"1": -100, "3": -100}}
    assert "".join(streamed(client, "red", **hot)) == content(client, "red", **hot)


def test_a_stop_string_is_left_out(client):
    prompt, reply = ROWS[7].values()
    stop = " ".join(reply.split()[3:5])
    expected = reply.partition(stop)[0]
    assert content(client, prompt, stop=stop) == expected
    assert "".join(streamed(client, prompt, stop=[stop])) == expected
    assert content(client, prompt, stop=reply.split()[-1] + " and more") == reply


@pytest.mark.parametrize(
    ("changes", "headers", "status", "code", "why"),
    [
        ({"model": "another/model"}, {}, 404, "model_not_found", "Ask for run or base"),
        ({"messages": []}, {}, 400, "invalid_value", "messages: "),
        ({"messages": [{"role": "user", "content": words(0, 300)}]}, {}, 400, "context_length_exceeded", "256 pos"),
        ({"messages": [{"role": "user", "content": "a " * 1_950_000}]}, {}, 400, "context_length_exceeded", "over 19,"),
        ({"messages": [{"role": "user", "content": "a"}] * 5000}, {}, 400, "invalid_value", "4096"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "a.png"}]}]},
            {},
            400,
            "invalid_value",
            "data URL",
        ),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, {}, 400, "invalid_value", "not text"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, {}, 400, "invalid_json", "JSON"),
        ({}, {"Content-Length": str(10**9)}, 413, "request_too_large", "bytes"),
        ({}, {"Origin": "http://page.invalid"}, 403, "api_key_required", "no web page"),
        ({}, {"Host": "page.invalid"}, 403, "api_key_required", "only programs on this machine"),
    ],
)
def test_a_bad_request_is_told_why_and_the_server_goes_on(client, changes, headers, status, code, why):
    response = send(client, json.dumps(QUESTION | changes), **headers)
    error = json.load(response)["error"]
    assert (response.status, error["code"], error["type"]) == (status, code, "invalid_request_error")
    assert why in error["message"]
    assert content(client, ROWS[0]["prompt"]) == ROWS[0]["completion"]


def test_another_route_is_told_which_there_are(client):
    with pytest.raises(openai.NotFoundError, match="POST /v1/chat/completions"):
        client.completions.create(model="run", prompt="red")
    assert send(client, method="GET").status == 405


def test_a_web_page_may_ask_only_a_server_with_a_key_and_only_with_that_key(client):
    page = {"Origin": "http://page.invalid"}
    preflight = page | {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    refused = send(client, method="OPTIONS", **preflight)
    assert (refused.status, refused.getheader("Access-Control-Allow-Origin")) == (403, None)

    with served(f"run={parrot().folder}", "api_key=secret", key="secret") as with_key:
        allowed = send(with_key, method="OPTIONS", **preflight)
        assert (allowed.status, allowed.getheader("Access-Control-Allow-Headers")) == (200, "authorization")
        for key, status in (("secret", 200), ("wrong", 401)):
            response = send(with_key, json.dumps(QUESTION), Authorization=f"Bearer {key}", **page)
            assert (response.status, response.getheader("Access-Control-Allow-Origin")) == (status, "*")
        with pytest.raises(openai.AuthenticationError) as without_key:
            with_key.with_options(api_key="wrong").models.list()
        assert without_key.value.code == "invalid_api_key"


def test_a_busy_port_and_an_open_address_are_refused():
    run = f"run={parrot().folder}"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Name another port=" in refusal("serve", run, f"port={taken.getsockname()[1]}")
    assert "Add api_key=KEY" in refusal("serve", run, "host=0.0.0.0")
