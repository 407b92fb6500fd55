import itertools

import pytest

from recipes.core.compose import compose
from recipes.core.run import NO_LOSS
from recipes.data.examples import BrokenRow, Chat, Document, Pair, UselessRow
from recipes.data.labels import Labeller
from recipes.data.tokenizer import find_template
from tests.support.tiny import CHATML, make_tokenizer, words

CONTROLS = ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<end_of_turn>", "<|end|>", "<think>", "</think>"]
SAID = {"red?": "cat", "blue?": "dog bird"}
CHAT = [
    {"role": role, "content": text}
    for turn in SAID.items()
    for role, text in zip(("user", "assistant"), turn, strict=True)
]


def label(example, *overrides, template=CHATML, max_length=999, adds_bos=False):
    tokenizer = make_tokenizer(template, CONTROLS, adds_bos)
    return tokenizer, Labeller(tokenizer, compose("sft", overrides).dataset, max_length).tokenize(example)


def trained(tokenizer, tokenized):
    runs = (itertools.groupby(sequence["labels"], NO_LOSS.__ne__) for sequence in tokenized.sequences)
    return [[tokenizer.decode(list(ids)) for has_loss, ids in spans if has_loss] for spans in runs]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("plain", [["cat</s>", "dog bird</s>"]]),
        ("smollm2", [["cat<|im_end|>", "dog bird<|im_end|>"]]),
        ("llama3", [["cat<|eot_id|>", "dog bird<|eot_id|>"]]),
        ("gemma", [["cat<end_of_turn>", "dog bird<end_of_turn>"]]),
        ("mistral", [[" cat</s>", " dog bird</s>"]]),
        ("phi3", [["cat<|end|>", "dog bird<|end|>"]]),
        # This template drops the thinking of earlier turns, so each reply needs a sequence of its own.
        ("qwen3", [[f"<think>\n\n</think>\n\n{reply}<|im_end|>"] for reply in SAID.values()]),
    ],
)
def test_reply_and_end_token_carry_loss(name, expected):
    tokenizer, tokenized = label(Chat(CHAT), template=find_template(name).read_text(), adds_bos=True)
    assert trained(tokenizer, tokenized) == expected
    ids = tokenized.sequences[-1]["input_ids"]
    assert ids == tokenizer.apply_chat_template(CHAT)["input_ids"][: len(ids)]
    assert ids.count(tokenizer.bos_token_id) <= 1


def test_a_template_without_an_end_token_gets_eos():
    template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    assert trained(*label(Chat(CHAT), template=template)) == [["cat</s>"], ["dog bird</s>"]]


def test_train_on_and_weights_choose_what_carries_loss():
    last = [["dog bird<|im_end|>"]]
    assert trained(*label(Chat(CHAT), "dataset.train_on=last_reply")) == last
    assert trained(*label(Chat([CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]]))) == last
    everything = trained(*label(Chat(CHAT[:2]), "dataset.train_on=all"))
    assert everything == [["user\nred?<|im_end|>\n<|im_start|>assistant\ncat<|im_end|>"]]


def test_the_system_prompt_goes_to_rows_without_one():
    for messages, expected in ((CHAT, "sun"), ([{"role": "system", "content": "moon"}, *CHAT], "moon")):
        tokenizer, tokenized = label(Chat(messages), "dataset.system_prompt=sun")
        assert tokenizer.decode(tokenized.sequences[0]["input_ids"]).startswith(
            f"<|im_start|>system\n{expected}<|im_end|>\n<|im_start|>user"
        )


def test_tools_are_trained_or_refused_but_never_left_out():
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "sun", "arguments": {}}}]}
    ((reply,),) = trained(*label(Chat([CHAT[0], call]), template=find_template("qwen2_5").read_text()))
    assert reply == '<tool_call>\n{"name": "sun", "arguments": {}}\n</tool_call><|im_end|>'
    with pytest.raises(BrokenRow, match="would leave out"):
        label(Chat([CHAT[0], call]))


def test_a_long_chat_is_cut_or_dropped():
    tokenizer, tokenized = label(Chat(CHAT), max_length=18)
    assert (trained(tokenizer, tokenized), tokenized.truncated) == ([["cat<|im_end|>"]], True)
    with pytest.raises(UselessRow, match="prompt fills"):
        label(Chat(CHAT), max_length=5)


def test_both_sides_of_a_pair_share_the_prompt_and_end_their_turn():
    tokenizer, tokenized = label(Pair(CHAT[:1], CHAT[1:2], CHAT[3:]))
    assert {name: tokenizer.decode(ids) for name, ids in tokenized.sequences[0].items()} == {
        "prompt_ids": "<|im_start|>user\nred?<|im_end|>\n<|im_start|>assistant\n",
        "chosen_ids": "cat<|im_end|>",
        "rejected_ids": "dog bird<|im_end|>",
    }
    with pytest.raises(UselessRow, match="chosen equals rejected"):
        label(Pair(CHAT[:1], CHAT[1:2], CHAT[1:2]))


@pytest.mark.parametrize("adds_bos", [False, True])
def test_every_token_of_a_long_text_is_trained_once(adds_bos):
    text = words(0, 50)
    tokenizer, tokenized = label(Document(text), max_length=8, adds_bos=adds_bos)
    assert max(len(block["input_ids"]) for block in tokenized.sequences) == 8
    assert [label for block in tokenized.sequences for label in block["labels"][1:]] == [*tokenizer.encode(text)[1:], 1]
