"""Thoughts, calls and results, through every template that TRL ships."""

import functools
import itertools
import random
import re

import pytest

from recipes.compat.library_fields import package_folder
from recipes.data.examples import BrokenRow, Chat, Pair
from recipes.data.tokenize.template import find_template
from tests.support.labelling import Bench
from tests.support.tiny import CHATML, make_model

pytestmark = pytest.mark.quick
TEMPLATES = sorted(file.stem for file in (package_folder("trl") / "chat_templates").glob("*.jinja"))
COMMON = ["llama3_1", "qwen2_5", "qwen3", "qwen3_5_think", "gemma3", "gemma4", "gptoss", "mistral", "phi4", "glm4moe"]
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "city"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks it up.", "parameters": CITY}}]
ASKED = {"role": "user", "content": "red?"}
THINKS = {"role": "assistant", "content": "cat", "reasoning_content": "sun"}
INLINE = {"role": "assistant", "content": "<think>sun</think>cat"}
PIECE = re.compile(r"piece\d+x")


def call(city, number=1):
    return {"id": f"call{number:05}", "type": "function", "function": {"name": "weather", "arguments": {"city": city}}}


def result(text, number=1):
    return {"role": "tool", "name": "weather", "tool_call_id": f"call{number:05}", "content": text}


def random_chat(rng):
    """Return a chat with random thoughts, calls and results, in which every text is a uniquely numbered piece."""
    piece_numbers = itertools.count()
    call_numbers = itertools.count()

    def piece():
        return f"piece{next(piece_numbers)}x"

    def reply(calls):
        thought = ""
        if rng.random() < 0.5:
            thought = piece()
        message = {"role": "assistant", "content": ""}
        if not calls or rng.random() < 0.25:
            message["content"] = piece()

        if thought and rng.random() < 0.3:
            message["content"] = f"<think>\n{thought}\n</think>\n\n{message['content']}"
        elif thought:
            message = {"reasoning_content": thought} | message
        if calls:
            message["tool_calls"] = [call(piece(), number) for number in calls]
        return message

    has_tools = rng.random() < 0.6
    messages = []
    for _ in range(rng.randint(1, 3)):
        messages.append({"role": "user", "content": piece()})
        rounds_of_calls = rng.randint(0, 2)
        if has_tools:
            for _ in range(rounds_of_calls):
                calls = [next(call_numbers) for _ in range(rng.choice([1, 1, 2]))]
                messages.append(reply(calls))
                messages += [result(piece(), number) for number in calls]
        messages.append(reply([]))

    if has_tools:
        return Chat(messages, TOOLS)
    return Chat(messages)


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("long"), max_position_embeddings=2048)


@functools.cache
def bench_of(name):
    return Bench(template=find_template(name).read_text())


@pytest.mark.slow_after(len(COMMON))
@pytest.mark.parametrize("name", [*COMMON, *(name for name in TEMPLATES if name not in COMMON)])
def test_each_piece_is_learnt_once_and_in_place_or_the_row_is_reported(name):
    bench = bench_of(name)
    rng = random.Random(name)
    with_thought = Chat(
        [ASKED | {"content": "piece0x"}, THINKS | {"content": "piece2x", "reasoning_content": "piece1x"}]
    )
    chats = [with_thought, *(random_chat(rng) for _ in range(6))]

    unreported_chats = 0
    for chat in chats:
        bench.remarks.clear()
        try:
            learnt = bench.prompts_and_replies(chat)
        except BrokenRow:
            continue
        if any(remark.is_warning for remark in bench.remarks):
            continue

        unreported_chats += 1
        reply_indices = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        for index, (prompt, reply) in zip(reply_indices, learnt, strict=True):
            written = [chat.messages[index].get(key) for key in ("reasoning_content", "content", "tool_calls")]
            assert PIECE.findall(reply) == PIECE.findall(str(written))
            assert_is_inference_prompt(prompt, chat, index, bench.vocabulary.template)
    assert unreported_chats, "reporting every row would pass too"


def assert_is_inference_prompt(prompt, chat, reply_index, template):
    """Assert that `prompt` is what inference renders before this reply, with each earlier text and call in order."""
    earlier = [as_a_client_sends(message, template) for message in chat.messages[:reply_index]]
    last_question = max(index for index, message in enumerate(earlier) if message["role"] == "user")
    turn = str(chat.messages[last_question : reply_index + 1])
    thinks = "reasoning_content" in turn or "<think>" in turn
    switch = template.thinking.on if thinks else template.thinking.off
    assert prompt == template.render(earlier, chat.tools, add_generation_prompt=True, **switch)

    without_thoughts = [
        (message["content"].rpartition("</think>")[2], message.get("tool_calls")) for message in earlier
    ]
    needed = PIECE.findall(str(without_thoughts))
    assert [piece for piece in PIECE.findall(prompt) if piece in needed] == needed


def as_a_client_sends(message, template):
    """Return the message with an inline thought moved to `reasoning_content`, if the template wants it there."""
    inline = re.fullmatch(r"<think>\n(.*)\n</think>\n\n(.*)", message["content"])
    if inline and not template.takes_inline_thoughts:
        return message | {"reasoning_content": inline[1], "content": inline[2]}
    return message


@pytest.mark.parametrize("reply", [THINKS, INLINE], ids=["key", "inline"])
@pytest.mark.parametrize(
    ("name", "switch", "in_prompt", "learnt"),
    [
        ("gemma4_v5", {"enable_thinking": True}, "<|think|>", "<|channel>thought\nsun\n<channel|>cat"),
        ("gemma4", {"enable_thinking": True}, "<|think|>", "<|channel>thought\nsun\n<channel|>cat"),
        ("mistral_medium_3_5", {"reasoning_effort": "high"}, '"high"', "[THINK]sun[/THINK]cat"),
        ("deepseekv3_v6", {"thinking": True}, "<think>", "sun\n</think>\n\ncat"),
        (
            "gptoss",
            {},
            "Reasoning: medium",
            "<|channel|>analysis<|message|>sun<|end|><|start|>assistant<|channel|>final",
        ),
    ],
)
def test_a_thought_is_learnt_in_its_channel_after_the_prompt_that_asks_for_one(
    prepare, long_model, name, switch, in_prompt, learnt, reply
):
    data = prepare([{"messages": [ASKED, reply]}], f"model.chat_template={name}", f"model.name={long_model}")
    assert dict(data.template_options) == switch
    bench = bench_of(name)
    bench.remarks.clear()
    ((prompt, text),) = bench.prompts_and_replies(Chat([ASKED, reply]))
    assert in_prompt in prompt
    assert text.startswith(learnt)
    assert not any(remark.is_warning for remark in bench.remarks)


def test_a_thought_before_a_call_is_learnt_once():
    calling = THINKS | {"content": "", "tool_calls": [call("Lima")]}
    chat = Chat([ASKED, calling, result("24"), {"role": "assistant", "content": "cat"}], TOOLS)
    (_, first), (prompt, second) = bench_of("gemma4").prompts_and_replies(chat)
    assert first.startswith("<|channel>thought\nsun\n<channel|><|tool_call>")
    assert (first + second).count("sun") == prompt.count("<|think|>") == 1


def test_a_row_is_refused_if_its_template_leaves_out_a_call():
    calling = {"role": "assistant", "content": "", "tool_calls": [call("Lima"), call("Lima", 2)]}
    with pytest.raises(BrokenRow, match="leaves out a call"):
        bench_of("gptoss").sequences(Chat([ASKED, calling, result("1"), result("2", 2), INLINE], TOOLS))


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("{{ message.reasoning_content }}{{ message.content }}{{ message.reasoning_content }}", "reasoning twice"),
        ("{{ message.content }}{{ message.reasoning_content }}", "a reply before the reasoning"),
        ("{{ message.reasoning_content }}{{ message.content | replace('red', '') }}", "leaves out a question"),
    ],
)
def test_a_template_that_nobody_has_seen_is_checked_too(written, expected):
    bench = Bench(template=CHATML.replace("{{ message.content }}", written))
    for example in (Chat([ASKED, THINKS]), Pair([ASKED], [THINKS], [THINKS | {"content": "dog"}])):
        bench.remarks.clear()
        bench.sequences(example)
        assert {expected in remark.text for remark in bench.remarks if remark.is_warning} == {True}
