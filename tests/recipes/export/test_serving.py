"""The commands that an export prints: where they listen, vLLM's parsers, and the requests that send the schema."""

import json
import re
import shlex
import subprocess
from pathlib import Path
from unittest import mock

import huggingface_hub
import jsonschema
import pytest
import trl

from recipes.data.prompt_rules import PromptRules
from recipes.export.programs import run_program, serving
from recipes.export.vllm_parsers import VllmParsers, choose_parsers
from recipes.inference.prompting import Prompter
from tests.recipes.export.test_checks import OLLAMA, needs_programs
from tests.support.commands import answer, command, refusal
from tests.support.llama_cpp import SERVER
from tests.support.runs import reference, train_here
from tests.support.tiny import CHATML, EXAMPLES, make_model, make_tokenizer, write_rows

THINK = ["<think>", "</think>"]
THINKS, DOES_NOT = {"enable_thinking": True}, {"enable_thinking": False}


def template(name):
    return Path(trl.__file__).with_name("chat_templates").joinpath(f"{name}.jinja").read_text()


def parsers(name, tokens=(), switches=None, replies=()):
    tokenizer = make_tokenizer(template(name), tokens)
    return choose_parsers(Prompter(tokenizer, PromptRules(switches=switches or {})), replies)


def commands_in(text, program):
    """Return the indented lines of a card or of printed text that run a program."""
    return [line.strip() for line in text.splitlines() if re.match(rf" +(\w+=\w+ )*{program} ", line)]


@pytest.mark.parametrize(
    ("name", "tokens", "expected"),
    [
        ("smollm2", [], VllmParsers()),
        ("qwen2_5", [], VllmParsers("hermes")),
        ("qwen3", THINK, VllmParsers("hermes", "qwen3", THINKS)),
        ("qwen3", [], VllmParsers("hermes", None, THINKS, ("thoughts",))),
        ("qwen3_instruct_2507", THINK, VllmParsers("hermes")),
        ("qwen3_thinking_2507", THINK, VllmParsers("hermes", "deepseek_r1")),
        ("qwen3_5_nothink", THINK, VllmParsers("qwen3_coder", "qwen3", DOES_NOT)),
        ("llama3_1", ["<|python_tag|>"], VllmParsers("llama3_json")),
        ("llama3_1", [], VllmParsers(unparsed=("tool calls",))),
        ("gemma4", [], VllmParsers("gemma4", "gemma4", DOES_NOT)),
        ("glm4moe", THINK, VllmParsers("glm47", "qwen3", THINKS)),
        ("glm5_3", THINK, VllmParsers("glm47", "deepseek_r1")),
        ("deepseekv3_v5", THINK, VllmParsers(None, "deepseek_v3", {"thinking": False})),
        ("mistral_large_4", ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"], VllmParsers("mistral", "mistral")),
        ("gptoss", ["<|call|>"], VllmParsers("openai", "openai_gptoss")),
        ("lfm2_2_5", ["<|tool_call_start|>", "<|tool_call_end|>"], VllmParsers("lfm2")),
        ("olmo3_instruct", [], VllmParsers("olmo3")),
        ("olmo3_think", ["</", "Ġ</", "think"], VllmParsers(None, "olmo3")),
    ],
)
def test_parsers_follow_what_the_template_writes_and_the_tokens_that_they_need(name, tokens, expected):
    assert parsers(name, tokens) == expected


def test_vllm_is_told_that_a_run_was_trained_without_thinking():
    assert parsers("qwen3", THINK, DOES_NOT) == VllmParsers("hermes", "qwen3", DOES_NOT)


def test_a_model_that_need_not_think_gets_a_parser_only_if_all_its_replies_do():
    thought, plain = "<think>a</think>b", "b"
    assert parsers("qwen2_5", THINK, replies=[thought, thought]).reasoning_parser == "deepseek_r1"
    assert parsers("qwen2_5", THINK, replies=[thought, plain]).reasoning_parser is None


def test_a_run_that_learnt_calls_and_thoughts_through_the_bridge_is_served_on_loopback(tiny_model):
    tool = {"type": "function", "function": {"name": "sun", "parameters": {"type": "object", "properties": {}}}}
    call = {"type": "function", "function": {"name": "sun", "arguments": {"cat": "red"}}}
    reply = {"role": "assistant", "content": "", "reasoning_content": "moon", "tool_calls": [call]}
    rows = [{"messages": [{"role": "user", "content": row["prompt"]}, reply], "tools": [tool]} for row in EXAMPLES]
    model = make_model(Path("base"), template=CHATML, max_position_embeddings=1024)
    data = [f"dataset.path={write_rows(Path('rows.jsonl'), rows)}", "dataset.eval_fraction=0.25"]
    run = train_here("sft", f"model.name={model}", *data, "train.max_steps=1")

    printed, said = command("export", f"run={run.folder}", "to=my model", "json=true")
    assert json.loads(printed)["vllm"]["tool_call_parser"] == "hermes"
    assert json.loads(printed)["schema"] is None
    for text, served in ((said, "my model"), (Path("my model/README.md").read_text(), "FOLDER_OR_HUB_ID")):
        (line,) = commands_in(text, "vllm")
        assert shlex.split(line)[2:5] == ["vllm", "serve", served]
        assert "--host 127.0.0.1" in line
        assert "--chat-template-content-format string" in line
        assert line.endswith("--enable-auto-tool-choice --tool-call-parser hermes")
        assert "is known to fit this model's thoughts" in text
        assert not commands_in(text, "curl")


@pytest.fixture(scope="module")
def json_run(tmp_path_factory):
    """A run that has hardly learnt its replies, so that only a server's hold on them makes them fit."""
    folder = tmp_path_factory.mktemp("json")
    replies = [json.dumps({"it's grün": n % 2 == 0, "größe": {"$ok": n > 5}}, ensure_ascii=False) for n in range(16)]
    rows = [row | {"completion": reply} for row, reply in zip(EXAMPLES, replies, strict=True)]
    data = [f"model.name={make_model(folder / 'base')}", f"dataset.path={write_rows(folder / 'rows.jsonl', rows)}"]
    return f"run={reference('sft', *data, 'train.max_steps=1').folder}"


def test_an_export_carries_the_schema_and_its_request_sends_it(json_run):
    printed, said = command("export", json_run, "to=it's here", "json=true")
    file = Path(json.loads(printed)["schema"])
    assert file == Path("it's here/schema.json").resolve()
    schema = json.loads(file.read_text())
    assert list(schema["properties"]) == ["it's grün", "größe"]

    card = (file.parent / "README.md").read_text()
    assert str(Path.cwd()) not in card
    for text, folder in ((said, "."), (card, file.parent)):
        (request,) = commands_in(text, "curl")
        print_body = 'curl() { printf %s "$5"; }; '
        body = json.loads(subprocess.check_output(["sh", "-c", print_body + request], cwd=folder))
        assert body["response_format"]["json_schema"]["schema"] == schema


def test_a_single_file_has_its_schema_beside_it_which_is_pushed_and_replaces_nothing(json_run, monkeypatch):
    hub = mock.create_autospec(huggingface_hub.HfApi, instance=True)
    hub.repo_exists.return_value = False
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda: hub)
    monkeypatch.setenv("HF_TOKEN", "a-token-for-tests")
    report = answer("export", json_run, "to=a.gguf", "check=false", "push=me/mine")
    assert report["schema"] == str(Path("a.schema.json").resolve())
    assert [call.kwargs["path_in_repo"] for call in hub.upload_file.call_args_list] == ["a.schema.json", "a.gguf"]

    Path("b.schema.json").write_text("mine")
    assert "b.schema.json, which exists already" in refusal("export", json_run, "to=b.gguf")
    assert Path("b.schema.json").read_text() == "mine"
    assert not Path("b.gguf").exists()


def reply_to(request, usual_port, port):
    """Run a printed request against the test's own server, and return the response."""
    request = request.replace(f"127.0.0.1:{usual_port}/", f"127.0.0.1:{port}/")
    assert f"127.0.0.1:{port}/" in request
    return json.loads(subprocess.check_output(["sh", "-c", f"{request} --silent --noproxy '*' --max-time 200"]))


@pytest.mark.slow
@needs_programs
def test_the_printed_requests_get_replies_that_fit_from_llama_server_and_ollama(json_run, tmp_path):
    printed = command("export", json_run, "format=gguf", "to=out", "check=false")[0]
    schema = json.loads(Path("out/schema.json").read_text())
    to_llama_server, to_ollama = commands_in(printed, "curl")
    ports = []

    def llama_server(port, _):
        ports.append(port)
        (line,) = commands_in(printed, "llama-server")
        assert "--host 127.0.0.1" in line
        return [SERVER, *shlex.split(line)[1:], "--port", port, "--threads", 1], {}

    with serving(llama_server, "health"):
        reply = reply_to(to_llama_server, 8080, ports[-1])["choices"][0]["message"]["content"]
        jsonschema.validate(json.loads(reply), schema)

    variables = {"HOME": str(tmp_path), "OLLAMA_MODELS": str(tmp_path / "models"), "OLLAMA_NO_CLOUD": "1"}

    def ollama(port, _):
        ports.append(port)
        variables["OLLAMA_HOST"] = f"127.0.0.1:{port}"
        return [OLLAMA, "serve"], variables

    with serving(ollama, "api/version"):
        (line,) = commands_in(printed, "ollama")
        run_program([OLLAMA, *shlex.split(line)[1:]], "", variables)
        reply = reply_to(to_ollama, 11434, ports[-1])["message"]["content"]
        jsonschema.validate(json.loads(reply), schema)
