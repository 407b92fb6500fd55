"""A long chat gets the labels that rendering each reply after its whole past gives, for work that grows linearly."""

import functools
import random

import pytest

from recipes.compat.chat_templates import TemplateRenderer
from recipes.data.examples import Chat
from recipes.data.tokenize import long_chats
from recipes.data.tokenize.encoder import Encoder
from recipes.data.tokenize.template import TOOL, find_template
from tests.support.labelling import Bench
from tests.support.tiny import CHATML, words

pytestmark = pytest.mark.quick
NUMBERED = CHATML.replace("{{ message.role }}", "{{ message.role }} {{ loop.index }}").replace(
    "assistant\n{% endif %}", "assistant {{ messages | length + 1 }}\n{% endif %}"
)
TEMPLATES = ["qwen3", "numbered", "glm4moe", "mistral", "chatml", "plain", "llama2", "llama3_2", "gemma", "gptoss"]


@functools.cache
def bench_of(name):
    template = NUMBERED if name == "numbered" else find_template(name).read_text()
    return Bench(template=template, max_length=10**6)


def long_chat(seed, turns, *, calls, thinks):
    """Return a random chat of `turns` questions, which has a system message if `seed` is odd.

    The number of tool calls after each question is drawn from `calls`. `thinks` is the chance that a reply has a
    thought.
    """
    chance = random.Random(seed)
    messages = []
    if seed % 2:
        messages.append({"role": "system", "content": "salt"})

    def reply(**more):
        message = {"role": "assistant", "content": words(len(messages), 3)}
        if chance.random() < thinks:
            message["reasoning_content"] = words(len(messages), 2)
        return message | more

    for _ in range(turns):
        messages.append({"role": "user", "content": words(len(messages), 2)})
        for _ in range(chance.choice(calls)):
            call = {"id": f"{len(messages):09}", "type": "function", "function": {"name": "f", "arguments": {"n": 1}}}
            messages.append(reply(content="", tool_calls=[call]))
            messages.append(
                {"role": "tool", "name": "f", "tool_call_id": call["id"], "content": words(len(messages), 1)}
            )
        if chance.random() < 0.1:
            messages.append(reply(weight=0))
        else:
            messages.append(reply())

    if any(calls):
        return Chat(messages, [TOOL])
    return Chat(messages)


@pytest.mark.slow_after(4)
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_labels_are_those_of_whole_renderings(name, monkeypatch):
    chats = [long_chat(seed, 14, calls=[0], thinks=seed / 3) for seed in range(3)]
    chats += [long_chat(seed, 4, calls=[0, 1, 12], thinks=seed / 3) for seed in range(4)]
    chats.append(long_chat(1, 10, calls=[0], thinks=0.5))
    found = list(map(bench_of(name).sequences, chats))

    def one_by_one(self, texts):
        return (self.with_spans(marked.text, marked.spans) for marked in texts)

    monkeypatch.setattr(long_chats.WindowedChat, "_should_move", lambda self, index: False)
    monkeypatch.setattr(Encoder, "each_with_spans", one_by_one)
    assert found == list(map(bench_of(name).sequences, chats))


@pytest.mark.parametrize("name", ["chatml", "qwen3"])
@pytest.mark.parametrize("shape", ["questions", "calls"])
def test_a_message_is_rendered_and_tokenized_no_more_often_in_a_long_chat(name, shape, monkeypatch):
    work = {}
    render = TemplateRenderer.render
    encode = Encoder._encode_in_pieces

    def counted_render(self, source, messages, *more):
        work["messages"] += len(messages)
        return render(self, source, messages, *more)

    def counted_encode(self, text, cuts):
        work["characters"] += len(text)
        return encode(self, text, cuts)

    def work_for_a_message(replies):
        if shape == "calls":
            chat = long_chat(0, 1, calls=[replies], thinks=0)
        else:
            chat = long_chat(0, replies, calls=[0], thinks=0)
        work.update(messages=0, characters=0)
        bench.sequences(chat)
        return [count / len(chat.messages) for count in work.values()]

    bench = bench_of(name)
    monkeypatch.setattr(TemplateRenderer, "render", counted_render)
    monkeypatch.setattr(Encoder, "_encode_in_pieces", counted_encode)
    for short, long in zip(work_for_a_message(20), work_for_a_message(200), strict=True):
        assert long <= 1.3 * short


@pytest.mark.parametrize("name", TEMPLATES)
def test_plain_messages_are_rendered_as_transformers_renders_them(name, monkeypatch):
    tokenizer = bench_of(name).tokenizer
    options = {"add_generation_prompt": True, "enable_thinking": False}
    messages = [{"role": role, "content": "a {{ 7 }} <b>"} for role in ("user", "assistant", "user")]
    expected = tokenizer.apply_chat_template(messages, tokenize=False, **options)
    monkeypatch.setattr(tokenizer, "apply_chat_template", None)  # which must not be needed
    assert TemplateRenderer(tokenizer).render(tokenizer.chat_template, messages, None, options) == expected
