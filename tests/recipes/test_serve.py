"""`serve`, asked by OpenAI's own client."""

import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from tests.support.commands import answer, refusal
from tests.support.runs import reference, train_here
from tests.support.server import served
from tests.support.tiny import make_model, words, write_rows

pytestmark = pytest.mark.processes
ROWS = [{"prompt": words(n, 1 + n % 3), "completion": words(2 * n, 3 + n)} for n in range(8)]
BY_HEART = ["adapter=none", "train.learning_rate=3e-3", "train.max_steps=80", "dataset.eval_fraction=0"]
TOOL = {"type": "function", "function": {"name": "sun", "parameters": {"type": "object", "properties": {}}}}
CALL = {"type": "function", "function": {"name": "sun", "arguments": {"cat": "red"}}}


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    rows = write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", ROWS)
    return reference("sft", f"model.name={tiny_model}", f"dataset.path={rows}", "dataset.system_prompt=salt", *BY_HEART)


@pytest.fixture(scope="module")
def client(run):
    with served(f"run={run.folder}") as client:
        yield client


def ask(client, text, **options):
    return client.chat.completions.create(messages=[{"role": "user", "content": text}], **{"model": "run"} | options)


def streamed(client, text, **options):
    return [chunk.choices[0].delta.content or "" for chunk in ask(client, text, stream=True, **options)]


def post(client, body, **headers):
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port)
    connection.request("POST", "/v1/chat/completions", body, headers)
    response = connection.getresponse()
    return response.status, json.load(response)


def test_it_answers_as_chat_does_with_the_runs_system_prompt(run, client):
    assert [model.id for model in client.models.list()] == ["run", "base"]
    said = ask(client, ROWS[3]["prompt"])
    assert (said.choices[0].message.content, said.choices[0].finish_reason) == (ROWS[3]["completion"], "stop")
    assert answer("chat", f"run={run.folder}", f"prompt={ROWS[3]['prompt']}")["reply"] == ROWS[3]["completion"]
    spelt = [{"role": "system", "content": "salt"}, {"role": "user", "content": [{"type": "text", "text": "red"}]}]
    assert client.chat.completions.create(model="run", messages=spelt).usage == ask(client, "red").usage
    of_base = ask(client, ROWS[3]["prompt"], model="base", max_tokens=5)
    assert of_base.choices[0].finish_reason == "length"


def test_eight_clients_at_once_each_get_their_own_stream(client):
    with ThreadPoolExecutor(8) as pool:
        streams = list(pool.map(lambda row: streamed(client, row["prompt"]), ROWS))
    assert list(map("".join, streams)) == [row["completion"] for row in ROWS]
    assert len(streams[-1]) > 5


def test_a_stop_string_is_left_out_and_a_seed_repeats(client):
    prompt, reply = ROWS[7].values()
    stop = " ".join(reply.split()[3:5])
    expected = reply.partition(stop)[0]
    assert ask(client, prompt, stop=stop).choices[0].message.content == expected
    assert "".join(streamed(client, prompt, stop=[stop])) == expected
    hot = [ask(client, prompt, temperature=5, seed=seed, max_tokens=9).choices[0].message for seed in (1, 1, 2)]
    assert hot[0] == hot[1] != hot[2]


@pytest.mark.parametrize(
    ("changes", "headers", "status", "why"),
    [
        ({"model": "another/model"}, {}, 404, "Ask for run or base"),
        ({"n": 2}, {}, 400, "n: "),
        ({"generation_config": "{}"}, {}, 400, "generation_config"),
        ({"messages": [{"role": "user", "content": words(0, 300)}]}, {}, 400, "256 positions"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "a.png"}]}]},
            {},
            400,
            "data URL",
        ),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, {}, 400, "not text"),
        ({}, {"Content-Length": str(10**9)}, 413, "bytes"),
        ({}, {"Origin": "http://page.invalid"}, 403, "no web page"),
        ({}, {"Host": "page.invalid"}, 403, "only programs on this machine"),
    ],
)
def test_a_bad_request_is_told_why_and_the_server_goes_on(client, changes, headers, status, why):
    body = json.dumps({"messages": [{"role": "user", "content": "red"}]} | changes)
    code, said = post(client, body, **headers)
    assert code == status
    assert why in said["error"]["message"]
    assert ask(client, ROWS[0]["prompt"]).choices[0].message.content == ROWS[0]["completion"]


def test_a_client_that_hangs_up_leaves_nothing_generating(small_run):
    """Requests are answered in turn, and these would each take hours."""
    make_model(Path("endless"), max_position_embeddings=10**7)
    run = train_here("sft", *small_run["sft"], "model.name=endless", "train.max_steps=1", "output_dir=run").folder
    file = run / "model/generation_config.json"
    settings = json.loads(file.read_text())
    file.write_text(json.dumps(settings | {"eos_token_id": [0]}))
    with served(f"run={run}") as client:
        with ask(client, "red", stream=True, max_tokens=10**6) as stream:
            assert next(iter(stream)).choices
        with pytest.raises(openai.APITimeoutError):
            ask(client, "red", max_tokens=10**6, timeout=0.5)
        assert ask(client, "red", max_tokens=3, timeout=60).usage.completion_tokens == 3


@pytest.mark.slow
@pytest.mark.parametrize("template", [None, "qwen3"])
def test_thoughts_and_calls_come_in_their_own_fields(template):
    make_model(Path("base"), max_position_embeddings=1024)
    thought = {"reasoning_content": "moon"} if template else {}
    chat = [{"role": "user", "content": "red"}, {"role": "assistant", "content": "", "tool_calls": [CALL], **thought}]
    write_rows(Path("rows.jsonl"), [{"messages": chat, "tools": [TOOL]}])
    settings = [f"model.chat_template={template or 'null'}", *BY_HEART, "output_dir=run"]
    train_here("sft", "model.name=base", "dataset.path=rows.jsonl", *settings)
    with served("run=run", "api_key=secret", key="secret") as client:
        choice = ask(client, "red", tools=[TOOL]).choices[0]
        deltas = [chunk.choices[0].delta for chunk in ask(client, "red", tools=[TOOL], stream=True)]
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("sun", {"cat": "red"})
    assert (choice.finish_reason, choice.message.content or "") == ("tool_calls", "")
    assert (getattr(choice.message, "reasoning_content", None) or "").strip() == thought.get("reasoning_content", "")
    assert [one.function.name for delta in deltas for one in delta.tool_calls or ()] == ["sun"]
    assert not "".join(delta.content or "" for delta in deltas).strip()


def test_a_busy_port_and_an_open_address_are_refused(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Name another port=" in refusal("serve", f"run={run.folder}", f"port={taken.getsockname()[1]}")
    assert "Add api_key=KEY" in refusal("serve", f"run={run.folder}", "host=0.0.0.0")
