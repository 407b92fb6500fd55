"""A reply is read back as what the chat template wrote, however its text is cut into tokens."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from recipes.data.examples import Chat
from recipes.data.prompt_rules import PromptRules
from recipes.data.tokenize.template import template_source
from recipes.inference.parsing import set_response_template
from recipes.inference.prompting import Prompter
from recipes.inference.text_stream import TextStream
from recipes.serve.forced_calls import CallFormat, ForcedCallReader
from recipes.serve.reading import Call, TemplateReader
from recipes.serve.text_filters import StopFilter
from tests.support.tiny import make_tokenizer

pytestmark = pytest.mark.quick
QUESTION = {"role": "user", "content": "red"}
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "sun", "description": "star", "parameters": _CITY}}
CALL = {"id": "123456789", "type": "function", "function": {"name": "sun", "arguments": {"city": "Köln"}}}
STOPS = {
    "qwen3": ["<|im_end|>"],
    "qwen3_5_think": ["<|im_end|>"],
    "llama3_1": ["<|eot_id|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "gemma4": ["<turn|>", "<|tool_response>"],
    "glm4moe": ["<|user|>", "<|observation|>"],
    "smollm2": ["<|im_end|>"],
}


def prompter_of(name):
    tokenizer = make_tokenizer(template_source(name), [stop for stop in STOPS[name] if stop != "<|im_end|>"])
    prompter = Prompter(tokenizer, PromptRules())
    prompter.stop_ids = tokenizer.convert_tokens_to_ids(STOPS[name])
    assert set_response_template(prompter, prompter.stop_ids)
    return prompter


def read(reader, text, stop_text="", size=3):
    pieces = [piece for start in range(0, len(text), size) for piece in reader.read(text[start : start + size])]
    ending = reader.finish(stop_text)
    joined = {"reasoning_content": "", "content": ""}
    for piece in (*pieces, *ending.pieces):
        joined[piece.field] += piece.text
    return joined["reasoning_content"], joined["content"] + ending.broken_calls, ending.calls


def written(prompter, name, message, tools):
    """The prompt, the text that a model would write after it, and the stop token that it would end with."""
    options = {"enable_thinking": True}
    prompt = prompter.text(Chat([QUESTION], tools, options))
    chat = prompter.text(Chat([QUESTION, {"role": "assistant"} | message], tools, options), awaits_reply=False)
    assert chat.startswith(prompt)
    reply = chat.removeprefix(prompt)
    for stop in STOPS[name]:
        with suppress(ValueError):
            return prompt, reply[: reply.index(stop)], stop
    return prompt, reply, STOPS[name][0]


@pytest.mark.parametrize("name", STOPS)
def test_the_thought_answer_and_call_that_a_template_writes_are_read_back(name):
    prompter = prompter_of(name)
    template = prompter.tokenizer.response_template
    thought = {"reasoning_content": "moon", "thinking": "moon"}

    prompt, text, stop = written(prompter, name, {"content": "one\n  two"} | thought, None)
    kept_thought = "" if name == "gemma4" else "moon"  # its template keeps a thought only before a call
    assert read(TemplateReader(template, prompt, None), text, stop) == (kept_thought, "one\n  two", [])

    prompt, text, stop = written(prompter, name, {"content": "", "tool_calls": [CALL]} | thought, [TOOL])
    kept_thought = "" if name == "llama3_1" else "moon"  # and this one only before an answer
    expected = (kept_thought, "", [Call("sun", '{"city": "Köln"}')])
    assert read(TemplateReader(template, prompt, [TOOL]), text, stop) == expected

    _, as_text, calls = read(TemplateReader(template, prompt, [TOOL]), text[: text.index("Köln") + 2], None)
    assert (as_text[-2:], calls) == ("Kö", [])


@pytest.mark.parametrize(
    ("name", "before"),
    [
        ("qwen3", '<tool_call>\n{"name": "sun", "arguments": '),
        ("smollm2", '<tool_call>\n{"name": "sun", "arguments": '),
        ("llama3_1", '{"name": "sun", "parameters": '),
        ("gptoss", "to=functions.sun<|channel|>commentary json<|message|>"),
        ("qwen3_5_think", '{"name": "sun", "arguments": '),
    ],
)
def test_a_forced_call_is_written_as_the_template_does_if_that_has_json(name, before):
    prompter = prompter_of(name)
    call_format = CallFormat.of(prompter, prompter.stop_ids)
    assert call_format.for_tool("sun").before == before

    arguments = json.dumps({"a": "</think>", "b": {"name": "sun", "arguments": {}}})
    text = f"<think>Try {before}{{}}</think>\n{before}{arguments}{call_format.after}\n"
    thought, answer, calls = read(ForcedCallReader(call_format, ["star", "sun"], ""), text)
    assert (thought, answer, calls) == (f"Try {before}{{}}", "", [Call("sun", arguments)])


@pytest.mark.parametrize(
    ("text", "tools", "thought", "answer"),
    [
        ("<think>\n\n</think>\n\nyes", None, "", "yes"),
        ("\n<think> a \n b </think> \nyes\n", None, "a \n b", "yes"),
        (" yes ", None, "", "yes"),
        ("\n\n  indented\n  too\n", None, "", "  indented\n  too"),
        ("  indented\n", [TOOL], "", "  indented"),
        (" \n", None, "", ""),
        ("<think>cut short ", None, "cut short", ""),
        ("<thin", None, "", "<thin"),
        ('{"tag": "<think> <tool_call>"}', None, "", '{"tag": "<think> <tool_call>"}'),
        ("a\n<tool_call>{b}</tool_call> c", [TOOL], "", "a\n<tool_call>{b}</tool_call> c"),
        ("<tool_call>[1]</tool_call>", [TOOL], "", "<tool_call>[1]</tool_call>"),
        ('<tool_call>{"name": 1}</tool_call>', [TOOL], "", '<tool_call>{"name": 1}</tool_call>'),
    ],
)
@pytest.mark.parametrize("name", ["qwen3", "smollm2"])
def test_white_space_is_dropped_around_a_thought_and_an_answer_and_no_other_text_is_lost(
    name, text, tools, thought, answer
):
    prompter = prompter_of(name)
    prompt = prompter.text(Chat([QUESTION], tools))
    for size in (1, 4, 100):
        reader = TemplateReader(prompter.tokenizer.response_template, prompt, tools)
        assert read(reader, text, "<|im_end|>", size) == (thought, answer, [])


@given(st.lists(st.text("ab", max_size=3), max_size=8), st.text("ab", min_size=1, max_size=4))
def test_an_answer_ends_before_a_stop_string_however_it_is_cut(pieces, stop):
    stop_filter = StopFilter([stop])
    passed = "".join(map(stop_filter.passed, pieces)) + stop_filter.held
    assert passed == "".join(pieces).partition(stop)[0]
    assert stop_filter.has_stopped == (stop in "".join(pieces))


_TOKENIZER = make_tokenizer()


@given(st.lists(st.integers(0, len(_TOKENIZER) - 1), max_size=30) | st.text(max_size=12).map(_TOKENIZER.encode))
def test_pieces_of_text_add_up_to_the_decoded_tokens(tokens):
    stream = TextStream(_TOKENIZER)
    assert "".join(map(stream.add, tokens)) + stream.flush() == _TOKENIZER.decode(tokens)


def test_text_that_goes_on_from_a_prompt_keeps_its_first_space_under_sentencepiece():
    backend = Tokenizer(models.WordLevel({"▁red": 0, "▁cat": 1}, "▁red"))
    backend.decoder = decoders.Metaspace()
    stream = TextStream(PreTrainedTokenizerFast(tokenizer_object=backend), prompt=[0])
    assert [stream.add(1), stream.add(0)] == [" cat", " red"]
