"""Each field of a request is honoured, refused by name, or harmless."""

import json
from collections import Counter

import openai
import pytest
import torch
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from transformers import AutoModelForCausalLM, AutoTokenizer

from recipes.serve.requests import HARMLESS_FIELDS, ChatRequest
from tests.support.server import ROWS, ask, content, parrot, send, served

pytestmark = pytest.mark.processes
PROMPT = ROWS[7]["prompt"]
TOOL = {"type": "function", "function": {"name": "f"}}
HOT = {"temperature": 5, "seed": 1}
LOOPING = {"logit_bias": {"1": -100, "3": -100}, "model": "base", "max_tokens": 60}

# For each field: a value, and the other fields of a request whose response that value changes.
HONOURED = {
    "chat_template_kwargs": None,  # needs a template with a switch; see test_tools.py
    "frequency_penalty": (2, LOOPING),
    "logit_bias": ({"50": 100}, {}),
    "logprobs": (True, {}),
    "max_completion_tokens": (2, {}),
    "max_tokens": (2, {}),
    "messages": ([{"role": "user", "content": "red"}], {}),
    "min_p": (0.9, HOT),
    "model": ("base", {}),
    "parallel_tool_calls": None,  # needs a model that makes two calls; see test_tools.py
    "presence_penalty": (2, LOOPING),
    "repetition_penalty": (1000, {}),
    "response_format": ({"type": "json_object"}, {}),
    "seed": (2, HOT),
    "stop": (" ", {}),
    "stream": (True, {}),
    "stream_options": ({"include_usage": True}, {"stream": True}),
    "temperature": (0, HOT),
    "tool_choice": ("none", {"tools": [TOOL]}),
    "tools": ([TOOL], {}),
    "top_k": (1, HOT),
    "top_logprobs": (2, {"logprobs": True}),
    "top_p": (0.01, HOT),
}
REFUSED = {
    "audio": {"voice": "alloy", "format": "wav"},
    "function_call": "auto",
    "functions": [TOOL["function"]],
    "modalities": ["text", "audio"],
    "moderation": {"model": "any"},
    "n": 2,
    "prediction": {"type": "content", "content": "red"},
    "reasoning_effort": "low",
    "store": True,
    "verbosity": "low",
    "web_search_options": {},
    "add_generation_prompt": False,
    "continue_final_message": True,
    "generation_config": "{}",
}
ALL_FIELDS = sorted({*CompletionCreateParamsStreaming.__annotations__, *ChatRequest.model_fields, *REFUSED})


@pytest.fixture(scope="module")
def client():
    with served(f"run={parrot().folder}") as client:
        yield client


@pytest.fixture(scope="module")
def plain():
    """The run in plain transformers, and the tokens of `PROMPT`."""
    folder = parrot().folder / "model"
    chat = [{"role": "system", "content": "salt"}, {"role": "user", "content": PROMPT}]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    return AutoModelForCausalLM.from_pretrained(folder), tokenizer, ids


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def response_to(client, fields):
    """The status, and each object of the response without its id and its time."""
    response = send(client, json.dumps({"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 20} | fields))
    texts = [line.removeprefix("data: ") for line in response.read().decode().splitlines() if "{" in line]
    return response.status, [json.loads(text) | {"id": None, "created": None} for text in texts]


@pytest.mark.parametrize("name", ALL_FIELDS)
def test_each_field_of_openais_request_changes_the_response_or_is_refused_or_is_harmless(client, name):
    if name in HARMLESS_FIELDS:
        assert response_to(client, {name: "any"}) == response_to(client, {})
    elif name in REFUSED:
        status, (body,) = response_to(client, {name: REFUSED[name]})
        assert (status, body["error"]["param"], body["error"]["code"]) == (400, name, "unsupported_parameter")
    elif HONOURED[name]:
        value, others = HONOURED[name]
        with_it, without = response_to(client, others | {name: value}), response_to(client, others)
        assert with_it[0] == without[0] == 200
        assert with_it != without
        assert without == response_to(client, others)

    if name not in ("messages", "max_tokens"):
        assert response_to(client, {name: None}) == response_to(client, {})


def test_values_that_ask_for_nothing_are_accepted_and_the_reply_stays_greedy(client):
    neutral = {"n": 1, "store": False, "modalities": ["text"], "top_p": 1, "top_k": -1, "min_p": 0, "logit_bias": {}}
    neutral |= {"presence_penalty": 0, "response_format": {"type": "text"}, "tool_choice": "auto", "stop": []}
    neutral |= {"chat_template_kwargs": {"enable_thinking": False}}
    assert response_to(client, neutral | {"model": "base"}) == response_to(client, {"model": "base"})


@pytest.mark.parametrize(
    ("fields", "name", "why"),
    [
        ({"temprature": 1}, "temprature", "Did you mean temperature?"),
        ({"stream_options": {"include_useage": True}}, "stream_options.include_useage", "no such field"),
        ({"chat_template_kwargs": {"enable_thinkng": False}}, "chat_template_kwargs.enable_thinkng", "no such var"),
        ({"chat_template_kwargs": {"assistant": 1}}, "chat_template_kwargs.assistant", "no such variable"),
        ({"chat_template_kwargs": {"messages": 1}}, "chat_template_kwargs", "chat_template_kwargs sets messages"),
        ({"tools": [{}]}, "tools", "not a tool with a name"),
        ({"tools": [TOOL | {"strict": True}]}, "tools.0.strict", "only type and function"),
        ({"tools": [{"function": {"name": "f", "paramters": {}}}]}, "tools.0.function.paramters", "mean parameters"),
        (
            {"tools": [{"function": {"name": "f", "parameters": {"type": "string"}}}], "tool_choice": "required"},
            "tools",
            "the schema of an object",
        ),
        ({"response_format": {"type": "json_object"}, "stop": "a"}, "stop", "could cut off the JSON"),
        (with_schema({"name": "string"}), "response_format", "no JSON Schema"),
        (with_schema({"type": "object", "requird": ["a"]}), "response_format", "Did you mean required?"),
        ({"temperature": -1}, "temperature", "greater than or equal to 0"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"logit_bias": {"384": 1}}, "logit_bias", "numbers below"),
        ({"stop": [""]}, "stop", "1 to 200 characters"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice", "auto, none, required"),
        ({"tools": [TOOL], "tool_choice": TOOL | {"function": {"name": "g"}}}, "tool_choice", "not among"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools.0.type", "only a function"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "a schema is sent as"),
        ({"response_format": {"type": "json_object", "schema": {}}}, "response_format.schema", "no such field"),
    ],
)
def test_a_field_that_is_misspelt_or_cannot_take_effect_is_named(client, fields, name, why):
    with pytest.raises(openai.BadRequestError) as refused:
        ask(client, "red", extra_body=fields)
    assert refused.value.param == name
    assert why in refused.value.body["message"]


@pytest.mark.parametrize("temperature", [1e-45, 5e-324, 1e-5])
def test_a_tiny_temperature_gives_the_greedy_reply(client, temperature):
    assert content(client, PROMPT, temperature=temperature) == ROWS[7]["completion"]


@pytest.mark.parametrize("only", [{"top_p": 0.9}, {"top_k": 50}, {"min_p": 0.01}])
def test_a_filter_without_a_temperature_samples_at_a_temperature_of_one(client, only):
    options = {"model": "base", "max_tokens": 9, "seed": 3}
    sampled = content(client, "red", extra_body=only, **options)
    assert sampled == content(client, "red", extra_body=only, temperature=1, **options)
    assert sampled != content(client, "red", **options)


def test_the_repetition_penalty_is_that_of_transformers(client, plain):
    model, tokenizer, ids = plain
    expected = model.generate(ids, max_new_tokens=12, do_sample=False, repetition_penalty=5.0)[0, ids.shape[1] :]
    said = content(client, PROMPT, max_tokens=12, extra_body={"repetition_penalty": 5})
    assert said == tokenizer.decode(expected).removesuffix("<|im_end|>").strip() != ROWS[7]["completion"]


def test_tokens_are_drawn_as_often_as_the_model_says(client, plain):
    model, tokenizer, ids = plain
    likeliest = (model(ids).logits[0, -1] / 8).topk(3)
    options = {"temperature": 8, "max_tokens": 1, "extra_body": {"top_k": 3}}
    drawn = Counter(content(client, PROMPT, seed=seed, **options) for seed in range(200))
    shares = [drawn[tokenizer.decode([token]).strip()] / 200 for token in likeliest.indices]
    assert shares == pytest.approx(likeliest.values.softmax(0).tolist(), abs=0.1)


def test_log_probabilities_are_the_models_own_in_a_stream_too(client, plain):
    model, tokenizer, ids = plain
    reply = tokenizer.encode(ROWS[7]["completion"])
    expected = model(torch.cat([ids, torch.tensor([reply])], 1)).logits[0, ids.shape[1] - 1 : -1].log_softmax(1)

    entries = ask(client, PROMPT, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == ROWS[7]["completion"]
    assert [entry.logprob for entry in entries] == pytest.approx(expected[range(len(reply)), reply].tolist(), abs=1e-4)
    assert [other.logprob for other in entries[0].top_logprobs] == pytest.approx(
        expected[0].topk(3)[0].tolist(), abs=1e-4
    )

    choices = [chunk.choices[0] for chunk in ask(client, PROMPT, logprobs=True, top_logprobs=3, stream=True)]
    assert [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content] == entries
