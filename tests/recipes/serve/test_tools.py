"""Thoughts, tool calls and replies in JSON, through OpenAI's client."""

import enum
import functools
import json
import os
import tempfile
from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest

from tests.support import forked
from tests.support.commands import answer
from tests.support.runs import reference, train_here
from tests.support.server import BY_HEART, ask, content, long_run, served
from tests.support.tiny import make_model, words, write_rows

pytestmark = pytest.mark.processes
_COLOUR = {"type": "object", "properties": {"cat": {"enum": ["red", "blue"]}}, "required": ["cat"]}
TOOL = {"type": "function", "function": {"name": "sun", "parameters": _COLOUR}}
STRICT_TOOL = {"type": "function", "function": TOOL["function"] | {"strict": True}}
BROKEN_CALL = '<tool_call>\n{"name": "sun", "arguments": {cat}}\n</tool_call>'


class Size(enum.Enum):
    SMALL = "klein"
    LARGE = "groß"


class Box(pydantic.BaseModel):
    size: Size = pydantic.Field(alias="größe")
    is_full: bool


class Parcel(pydantic.BaseModel):
    boxes: list[Box] = pydantic.Field(min_length=1, max_length=2)
    to: Literal["東京", "Köln"] | None


def calling(*colours):
    calls = [{"type": "function", "function": {"name": "sun", "arguments": {"cat": colour}}} for colour in colours]
    return {"content": "", "tool_calls": calls}


REPLIES = {
    "one": calling("red"),
    "two": calling("red", "blue") | {"content": "star"},
    "three": calling("green"),  # which the tool's schema does not allow
    "dog": {"content": BROKEN_CALL},
    "bird": {"content": "salt"},
}


@functools.cache
def calling_run(template):
    folder = Path(tempfile.mkdtemp(dir=os.environ["HF_DATASETS_CACHE"]))
    thought = {"reasoning_content": "moon"} if template == "qwen3" else {}
    rows = [
        {"messages": [{"role": "user", "content": question}, {"role": "assistant"} | reply | thought], "tools": [tool]}
        for question, reply in REPLIES.items()
        for tool in (TOOL, STRICT_TOOL)
    ]
    model = make_model(folder / "base", max_position_embeddings=2048)
    data = write_rows(folder / "rows.jsonl", rows)
    settings = [f"model.chat_template={template}", *BY_HEART, "train.max_steps=250", "train.batch_size=5"]
    return reference("sft", f"model.name={model}", f"dataset.path={data}", *settings)


@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.slow) for name in ("null", "qwen3")])
def client(request):
    with served(f"run={calling_run(request.param).folder}") as client:
        client.thought = "moon" if request.param == "qwen3" else ""
        yield client


def both_ways(client, text, **options):
    """The thought, answer, arguments of the calls and finish reason, which a stream must give as a whole reply does."""

    def parts_of(choice):
        message = choice.message
        arguments = [json.loads(call.function.arguments) for call in message.tool_calls or ()]
        assert all(call.function.name == "sun" for call in message.tool_calls or ())
        return getattr(message, "reasoning_content", ""), message.content, arguments, choice.finish_reason

    whole = ask(client, text, **{"tools": [TOOL]} | options).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in ask(client, text, stream=True, **{"tools": [TOOL]} | options):
        state.handle_chunk(chunk)
    assert parts_of(state.current_completion_snapshot.choices[0]) == parts_of(whole)
    return parts_of(whole)


def test_thoughts_answers_and_calls_come_in_their_own_fields(client):
    assert both_ways(client, "bird") == (client.thought, "salt", [], "stop")
    assert both_ways(client, "one") == (client.thought, "", [{"cat": "red"}], "tool_calls")
    assert both_ways(client, "two") == (client.thought, "star", [{"cat": "red"}, {"cat": "blue"}], "tool_calls")


def test_without_parallel_calls_only_the_first_is_made(client):
    assert both_ways(client, "two", parallel_tool_calls=False)[2:] == ([{"cat": "red"}], "tool_calls")


def test_a_call_that_cannot_be_parsed_or_was_cut_comes_as_text(client):
    assert both_ways(client, "dog") == (client.thought, BROKEN_CALL, [], "stop")
    limit = ask(client, "one", tools=[TOOL]).usage.completion_tokens - 20
    _, text, calls, finish_reason = both_ways(client, "one", max_tokens=limit)
    assert text.startswith('<tool_call>\n{"name": "sun"')
    assert (calls, finish_reason) == ([], "length")


@pytest.mark.parametrize("question", ["three", "dog", "bird"])
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "sun"}}])
def test_a_forced_call_has_valid_arguments(client, question, choice):
    thought, text, calls, finish_reason = both_ways(client, question, tool_choice=choice)
    assert (thought, text, finish_reason) == (client.thought, "", "tool_calls")
    assert calls in ([{"cat": "red"}], [{"cat": "blue"}])


def test_a_strict_tool_gets_valid_arguments_and_need_not_be_called(client):
    assert both_ways(client, "three")[2] == [{"cat": "green"}]
    for question in ("three", "dog"):
        thought, text, calls, _ = both_ways(client, question, tools=[STRICT_TOOL])
        assert (thought, text) == (client.thought, "")
        assert calls in ([{"cat": "red"}], [{"cat": "blue"}])
    assert len(both_ways(client, "two", tools=[STRICT_TOOL])[2]) == 2
    assert both_ways(client, "bird", tools=[STRICT_TOOL])[1:] == ("salt", [], "stop")


def test_with_tools_and_a_schema_the_reply_is_a_call_or_fits(client):
    schema = {"type": "json_schema", "json_schema": {"name": "word", "schema": {"enum": ["yes", "no"]}}}
    assert both_ways(client, "one", response_format=schema)[2] == [{"cat": "red"}]
    _, text, calls, _ = both_ways(client, "bird", response_format=schema)
    assert calls or json.loads(text) in ("yes", "no")


def test_the_thinking_switch_reaches_the_template(client):
    without_thought = ask(client, "bird", max_tokens=1, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    has_switch = without_thought.usage.prompt_tokens > ask(client, "bird", max_tokens=1).usage.prompt_tokens
    assert has_switch == bool(client.thought)


def test_an_untuned_model_fills_pydantic_models_and_a_run_keeps_the_shape_that_it_learnt():
    make_model(Path("base"), max_position_embeddings=2048)
    rows = [{"prompt": words(n, 2), "completion": json.dumps({"ok": n % 2 == 0, "n": n})} for n in range(12)]
    settings = ["adapter=none", "train.max_steps=1", "dataset.eval_fraction=0", "output_dir=run"]
    train_here("sft", "model.name=base", f"dataset.path={write_rows(Path('rows.jsonl'), rows)}", *settings)
    messages = [{"role": "user", "content": "red"}]

    with served("run=run") as client:
        for seed in range(3):
            options = {"model": "base", "messages": messages, "temperature": 1, "seed": seed}
            parsed = client.chat.completions.parse(response_format=Parcel, **options).choices[0].message.parsed
            assert isinstance(parsed, Parcel)
            tools = [openai.pydantic_function_tool(Box), openai.pydantic_function_tool(Parcel)]
            message = client.chat.completions.parse(tools=tools, tool_choice="required", **options).choices[0].message
            (call,) = message.tool_calls
            assert type(call.function.parsed_arguments).__name__ == call.function.name

        by_default = content(client, "red", max_tokens=30)
        assert by_default.strip() == answer("chat", "run=run", "prompt=red", "max_new_tokens=30")["reply"].strip()
        assert by_default.lstrip().startswith("{")
        assert not content(client, "red", max_tokens=30, response_format={"type": "text"}).lstrip().startswith("{")
        assert not content(client, "red", model="base", max_tokens=30).lstrip().startswith("{")

        for unsupported in ({"not": {}}, {"enum": list(range(50_000))}):
            schema = {"type": "json_schema", "json_schema": {"name": "any", "schema": unsupported}}
            with pytest.raises(openai.BadRequestError) as refused:
                ask(client, "red", response_format=schema)
            assert (refused.value.param, refused.value.code) == ("response_format", "invalid_json_schema")


def test_the_manuals_example_of_json_runs():
    page = Path(__file__).parents[3] / "docs/serve.md"
    example = page.read_text().partition("```py\n")[2].partition("```")[0]
    with served(f"run={long_run()}") as client:
        Path("example.py").write_text(example.replace("http://127.0.0.1:8000/v1", str(client.base_url)))
        assert forked.python("-m", "example", env={"NO_PROXY": "127.0.0.1"}).stdout.startswith("team='")
