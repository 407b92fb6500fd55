import json
import math

import pytest

from recipes.core.compose import compose
from recipes.data.examples import BrokenRow, Chat, Document, Pair
from recipes.data.formats import detect


def turns(*said):
    return [{"role": role, "content": content} for role, content in zip(said[::2], said[1::2], strict=True)]


def reading(row, *overrides, pairs=False):
    found = detect(row, compose("sft", overrides).dataset, wants_pairs=pairs)
    return found.name, found.example(row)


ASKED, GOOD, BAD = turns("user", "Q"), turns("assistant", "A"), turns("assistant", "B")
ANSWERED_ONCE = [*ASKED, BAD[0] | {"weight": 0}, *ASKED]
WITH_CONTEXT = turns("user", "Q\n\nC", "assistant", "A")


@pytest.mark.parametrize(
    ("name", "row", "messages"),
    [
        ("alpaca", {"instruction": "Q", "input": "", "output": "A", "text": "all of it"}, ASKED + GOOD),
        ("alpaca", {"Instruction ": "Q", "Input": "C", "Output": "A"}, WITH_CONTEXT),
        ("alpaca", {"instruction": "Q", "output": "A", "chosen": "X", "rejected": "Y"}, ASKED + GOOD),
        (
            "alpaca",
            {"instruction": "Q", "output": "A", "system": "S", "history": [["Q", "B"]]},
            turns("system", "S") + ASKED + BAD + ASKED + GOOD,
        ),
        ("dolly", {"instruction": "Q", "context": "C", "response": "A"}, WITH_CONTEXT),
        ("question_answer", {"question": "Q", "answer": 42}, turns("user", "Q", "assistant", "42")),
        ("prompt_completion", {"input": "Q", "output": "A"}, ASKED + GOOD),
        ("prompt_completion", {"prompt": ASKED, "completion": GOOD}, ASKED + GOOD),
        ("prompt_completion", {"prompt": json.dumps(ASKED), "completion": json.dumps(GOOD)}, ASKED + GOOD),
        (
            "prompt_completion",
            {"prompt": "Q", "input": math.nan, "completion": "[1]"},
            ASKED + turns("assistant", "[1]"),
        ),
        ("prompt_completion", {"prompt": ASKED + BAD + ASKED, "completion": GOOD}, ANSWERED_ONCE + GOOD),
        ("messages", {"messages": ASKED + BAD + ASKED, "completion": "A"}, ANSWERED_ONCE + GOOD),
        ("messages", {"prompt": "Q", "messages": ASKED + GOOD}, ASKED + GOOD),
        ("messages", {"messages": turns("user", [{"type": "text", "text": "Q"}]) + GOOD}, ASKED + GOOD),
        ("sharegpt", {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, ASKED + GOOD),
    ],
)
def test_examples_become_chats(name, row, messages):
    assert reading(row) == (name, Chat(messages))


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("pairs", {"prompt": "Q", "chosen": "A", "rejected": "B"}),
        ("pairs", {"instruction": "Q", "input": "", "output": "X", "chosen": "A", "rejected": "B"}),
        ("pairs", {"chosen": ASKED + GOOD, "rejected": ASKED + BAD}),
        ("pairs", {"prompt": "Q", "chosen": ASKED + GOOD, "rejected": ASKED + BAD, "messages": ASKED + GOOD}),
        ("pairs", {"conversations": ASKED, "chosen": {"from": "gpt", "value": "A"}, "rejected": BAD[0]}),
        ("pairs", {"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nAssistant: B"}),
        ("stack_exchange_pairs", {"question": "Q", "response_j": "A", "response_k": "B"}),
        ("openai_pairs", {"input": {"messages": ASKED}, "preferred_output": GOOD, "non_preferred_output": BAD}),
    ],
)
def test_preferences_become_pairs(name, row):
    assert reading(row, pairs=True) == (name, Pair(ASKED, GOOD, BAD))


def test_format_and_columns_settle_other_rows():
    row = {"ask": "Q", "say": "A", "answer": "other", "text": "T"}
    assert reading(row) == ("text", Document("T"))
    assert reading(row, "dataset.columns={prompt:ask,completion:say}")[1] == Chat(ASKED + GOOD)
    assert reading({"prompt": "Q", "answer": "A", "text": "T"}, "dataset.format=text")[1] == Document("T")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"ask": "Q"}, "its columns are ask.*dataset.columns="),
        ({"messages": turns("narrator", "Q")}, r"messages\[0\] has the role narrator"),
        ({"messages": turns("user", [{"type": "image_url"}])}, "not text"),
        ({"prompt": "\ud83d", "completion": "A"}, "surrogate"),
        ({"chosen": "A", "rejected": "B"}, "has no prompt"),
    ],
)
def test_a_row_that_cannot_be_understood_says_why(row, expected):
    with pytest.raises(BrokenRow, match=expected):
        reading(row)
