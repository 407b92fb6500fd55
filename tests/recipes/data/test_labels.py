"""Loss falls on exactly the tokens that are to be learnt, under every style of chat template."""

import functools
import itertools

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from recipes.core.run import NO_LOSS, BaseModel
from recipes.data.examples import BrokenRow, Chat, Document, MarkedText, Pair, TextPair, Tokens, UselessRow
from recipes.data.tokenize.labels import Labeller
from recipes.data.tokenize.template import find_template
from tests.support.labelling import Bench
from tests.support.tiny import CHATML, words

pytestmark = pytest.mark.quick
# What each style of template makes of a reply.
STYLES = {
    "plain": "{}</s>",
    "chatml": "{}<|im_end|>",
    "smollm2": "{}<|im_end|>",
    "llama2": " {} </s>",
    "llama3": "{}<|eot_id|>",
    "llama3_2": "{}<|eot_id|>",
    "mistral": " {}</s>",
    "gemma": "{}<end_of_turn>",
    "phi3": "{}<|end|>",
    "qwen2_5": "{}<|im_end|>",
    "qwen3": "{}<|im_end|>",
}
seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
pieces = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="<"), max_size=6) | st.sampled_from(
    ["cat", "\n\n", " ", "assistant", "{{ 7 * 7 }}", "{% raw %}", "### Assistant:\n", "[/INST]"]
)
texts = st.lists(pieces, min_size=1, max_size=4).map(lambda parts: "".join(parts).strip()).filter(bool)
exchanges = st.lists(st.tuples(texts, texts), min_size=1, max_size=4)


def chat_of(said, system=None):
    """Return the messages for a list of (question, reply) pairs, after a system message if one is given."""
    messages = []
    if system:
        messages.append({"role": "system", "content": system})
    for question, reply in said:
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": reply})
    return messages


CHAT = chat_of([("red?", "cat"), ("blue?", "dog bird")])


@functools.cache
def styled(name):
    """Return a bench with the named chat template, whose tokenizer adds BOS."""
    return Bench(template=find_template(name).read_text(), adds_bos=True)


@pytest.mark.parametrize("name", STYLES)
@seeded
@given(said=exchanges, system=st.none() | texts)
def test_loss_falls_on_exactly_the_replies_and_their_end_tokens(name, said, system):
    bench = styled(name)
    chat = Chat(chat_of(said, system))
    assert list(itertools.chain(*bench.trained(chat))) == [STYLES[name].format(reply) for _, reply in said]
    assert not any(text.startswith("<s><s>") for text in bench.texts(chat))


@pytest.mark.parametrize("name", STYLES)
@seeded
@given(said=exchanges, system=st.none() | texts)
def test_each_reply_follows_the_text_that_inference_would_give(name, said, system):
    bench = styled(name)
    messages = chat_of(said, system)
    seen = []  # the tokens before each reply
    for sequence in bench.sequences(Chat(messages)):
        for at, (before, label) in enumerate(itertools.pairwise(sequence["labels"]), 1):
            if before == NO_LOSS and label != NO_LOSS:
                seen.append(sequence["input_ids"][:at])

    prompts = [messages[:at] for at, message in enumerate(messages) if message["role"] == "assistant"]
    rendered = [
        bench.vocabulary.template.render(prompt, add_generation_prompt=True, enable_thinking=False)
        for prompt in prompts
    ]
    assert bench.tokenizer.batch_decode(seen) == rendered


@pytest.mark.parametrize("inline", [False, True])
def test_a_template_that_drops_earlier_thinking_gives_a_sequence_for_each_reply(inline):
    def thinking(message):
        if message["role"] != "assistant":
            return message
        if inline:
            return message | {"content": f"<think>\nsun\n</think>\n\n{message['content']}"}
        return message | {"reasoning_content": "sun"}

    chat = Chat(list(map(thinking, CHAT)))
    assert styled("qwen3").trained(chat) == [
        [f"<think>\nsun\n</think>\n\n{said}<|im_end|>"] for said in ("cat", "dog bird")
    ]
    assert [text.count("sun") for text in styled("qwen3").texts(chat)] == [1, 1]


def test_reasoning_is_learnt_where_the_template_opens_a_thought_and_then_strips_it():
    template = CHATML.replace("message.content", "message.content.split('</think>')[-1] | trim").replace(
        "assistant\n", "assistant\n<think>\n"
    )
    chat = Chat([CHAT[0], CHAT[1] | {"reasoning_content": "sun"}])
    assert Bench(template=template).trained(chat) == [["sun\n</think>\n\ncat<|im_end|>"]]


def test_a_template_without_an_end_token_gets_eos():
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
    )
    assert Bench(template=template).trained(Chat(CHAT)) == [["cat</s>"], ["dog bird</s>"]]


def test_train_on_and_weights_choose_what_carries_loss():
    last = [["dog bird<|im_end|>"]]
    assert Bench("dataset.train_on=last_reply").trained(Chat(CHAT)) == last
    assert Bench().trained(Chat([CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]])) == last
    assert Bench().trained(Chat(CHAT, completion=1)) == last
    everything = Bench("dataset.train_on=all").trained(Chat(CHAT[:2]))
    assert everything == [["user\nred?<|im_end|>\n<|im_start|>assistant\ncat<|im_end|>"]]


def test_the_system_prompt_goes_to_rows_without_one():
    for messages, expected in ((CHAT, "sun"), ([{"role": "system", "content": "moon"}, *CHAT], "moon")):
        (text,) = Bench("dataset.system_prompt=sun").texts(Chat(messages))
        assert text.startswith(f"<|im_start|>system\n{expected}<|im_end|>\n<|im_start|>user")


@pytest.mark.parametrize("name", ["qwen2_5", "chatml", "gemma", "llama2"])
def test_tools_are_trained_under_any_template_and_the_saved_one_agrees(name):
    bench = Bench(template=find_template(name).read_text())
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "sun", "arguments": {}}}] * 2}
    results = [{"role": "tool", "content": "moon"}, {"role": "tool", "content": "salt"}]
    messages = [{"role": "system", "content": "three"}, CHAT[0], call, *results, CHAT[1]]
    chat = Chat(messages, [{"type": "function", "function": {"name": "sun", "description": "star"}}])

    calls = "\n".join(['<tool_call>\n{"name": "sun", "arguments": {}}\n</tool_call>'] * 2)
    assert bench.trained(chat) == [[STYLES[name].format(calls), STYLES[name].format("cat")]]
    (text,) = bench.texts(chat)
    plain = bench.tokenizer.apply_chat_template(CHAT, tokenize=False)
    assert all(word in text for word in ("three", "star", "moon", "salt"))
    bench.vocabulary.template.keep_bridge()
    assert bench.tokenizer.apply_chat_template(messages, tools=chat.tools, tokenize=False).rstrip() == text
    assert bench.tokenizer.apply_chat_template(CHAT, tokenize=False) == plain


def test_a_template_that_loses_part_of_a_reply_is_a_warning():
    bench = Bench(template=CHATML.replace("message.content", "message.content | replace('bird', '')"))
    bench.sequences(Chat(CHAT))
    assert ["leaves out a reply" in remark.text for remark in bench.remarks if remark.is_warning] == [True]


def test_no_row_depends_on_the_day():
    assert "01 Jan 2025" in styled("llama3_2").texts(Chat(CHAT))[0]


def test_a_long_chat_keeps_what_can_teach_or_is_dropped():
    bench = Bench(max_length=18)
    assert bench.texts(Chat(CHAT)) == bench.texts(Chat(CHAT[:2]))
    with pytest.raises(UselessRow, match="prompt fills"):
        Bench(max_length=5).sequences(Chat(CHAT))


def test_both_sides_of_a_pair_share_the_prompt_and_end_their_turn():
    def sides(bench, pair):
        return [bench.tokenizer.decode(ids) for ids in bench.sequences(pair)[0].values()]

    prompt = "<|im_start|>user\nred?<|im_end|>\n<|im_start|>assistant\n"
    assert sides(Bench(), Pair(CHAT[:1], CHAT[1:2], CHAT[3:])) == [prompt, "cat<|im_end|>", "dog bird<|im_end|>"]
    assert sides(Bench(adds_bos=True), TextPair("red", " cat", " dog")) == ["<s>red", " cat</s>", " dog</s>"]
    one_thinks = Pair(CHAT[:1], [CHAT[1] | {"reasoning_content": "sun"}], CHAT[1:2])
    assert sides(styled("qwen3"), one_thinks) == [
        prompt,
        *(f"<think>\n{x}\n</think>\n\ncat<|im_end|>" for x in ("sun", "")),
    ]
    with pytest.raises(UselessRow, match="chosen equals rejected"):
        Bench().sequences(Pair(CHAT[:1], CHAT[1:2], CHAT[1:2]))


@pytest.mark.parametrize("adds_bos", [False, True])
def test_every_token_of_a_long_text_is_trained_once(adds_bos):
    bench = Bench(max_length=8, adds_bos=adds_bos)
    text = words(0, 50)
    blocks = bench.sequences(Document(text))
    assert max(len(block["input_ids"]) for block in blocks) == 8
    assert [label for block in blocks for label in block["labels"][1:]] == [*bench.tokenizer.encode(text)[1:], 1]


@pytest.mark.parametrize("text", ["red cat", "<s>red cat</s>"])
def test_bos_and_eos_stand_once_in_text_that_no_template_touches(text):
    bench = Bench(adds_bos=True)
    assert (
        bench.texts(Document(text))
        == bench.texts(MarkedText(text, ((text.index(" "), len(text)),)))
        == ["<s>red cat</s>"]
    )


@pytest.mark.parametrize("token", [-1, 10**6, 10**20])
def test_a_token_that_the_model_lacks_is_refused(token):
    with pytest.raises(BrokenRow, match="token id"):
        Bench().sequences(Tokens({"input_ids": [5, token], "labels": [5, token]}))


def test_a_model_that_stops_on_the_next_header_learns_the_right_one():
    headers = "{{ '<|end|>' if m.role == 'tool' else '<|eot_id|>' if m.role == 'user' else '<|im_start|>' }}"
    template = (
        "{{ tools or '' }}{% for m in messages %}" + headers + "{{ m.content }}{{ m.tool_calls or '' }}{% endfor %}"
        "{{ '<|im_start|>' if add_generation_prompt }}"
    )
    bench = Bench(template=template)
    stops = tuple(bench.tokenizer.convert_tokens_to_ids(["<|eot_id|>", "<|end|>"]))
    bench.labeller = Labeller(bench.vocabulary, BaseModel("", None, "", stop_token_ids=stops), 999)
    call = {"role": "assistant", "content": "", "tool_calls": ["f"]}
    assert bench.trained(Chat([CHAT[0], call, {"role": "tool", "content": "1"}, CHAT[1]])) == [
        ["['f']<|end|>", "cat<|eot_id|>"]
    ]
