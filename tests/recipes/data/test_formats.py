"""Rows in each format that tools and services write become the right example, or say why they cannot."""

import json
import math

import pytest

from recipes.config.compose import compose
from recipes.data.examples import BrokenRow, Chat, Document, MarkedText, Pair, TextPair, Tokens, UselessRow
from recipes.data.formats.interpreter import Interpreter
from recipes.data.row_kinds import COMPLETIONS, PAIRS

pytestmark = pytest.mark.quick


def turns(*said):
    """Return the messages for arguments that alternate between a role and its content."""
    return [{"role": role, "content": content} for role, content in zip(said[::2], said[1::2], strict=True)]


def reading(row, *overrides, pairs=False):
    """Return the name of a row's format, and the example that the row becomes."""
    kind = PAIRS if pairs else COMPLETIONS
    interpreter = Interpreter(compose("sft", overrides).dataset, kind)
    found = interpreter.detect_format(row)
    return found.name, interpreter.build_example(row, found, remarks=[], used=set()).example


ASKED = turns("user", "Q")
GOOD = turns("assistant", "A")
BAD = turns("assistant", "B")
WEIGHED = [ASKED[0] | {"loss_weight": 0.0}]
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
        (
            "gemini",
            {"contents": [{"role": "user", "parts": [{"text": "Q"}]}, {"role": "model", "parts": ["A"]}]},
            ASKED + GOOD,
        ),
        ("messages", {"messages": [{"Role": "Human", "Text": "Q"}, {"from": "gpt", "value": "A"}]}, ASKED + GOOD),
        ("prompt_completion", {"messages": None, "prompt": "Q", "completion": "A"}, ASKED + GOOD),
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
        ("pairs", {"chosen_messages": WEIGHED + GOOD, "rejected_messages": WEIGHED + BAD}),
        ("chat_and_rejected", {"messages": ASKED + GOOD, "rejected_response": "B"}),
        ("chat_and_rejected", {"messages": ASKED + GOOD, "rejected_response": BAD}),
        ("chat_and_rejected", {"messages": ASKED + GOOD, "rejected_messages": ASKED + BAD}),
        (
            "gemini_pairs",
            {
                "contents": ASKED,
                "completions": [{"score": 0, "completion": BAD[0]}, {"score": 1, "completion": GOOD[0]}],
            },
        ),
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
        ({"ask": "Q"}, "(?s)its columns are ask.*dataset.columns="),
        ({"messages": turns("narrator", "Q")}, r"messages\[0\] has the role narrator"),
        ({"messages": turns("user", [{"type": "input_audio"}])}, "not text"),
        ({"messages": turns("user", [{"type": "image_url"}])}, "marks 1 image, but it has 0"),
        ({"prompt": "\ud83d", "completion": "A"}, "surrogate"),
        ({"chosen": "A", "rejected": "B"}, "has no prompt"),
        ({"input_ids": [1, 2], "labels": [2, 3]}, "the trainer does the shifting"),
        ({"messages": ASKED + GOOD, "chat_template_kwargs": {"chat_template": "x"}}, "a row may not set"),
    ],
)
def test_a_row_that_cannot_be_understood_says_why(row, expected):
    with pytest.raises(BrokenRow, match=expected):
        reading(row)


@pytest.mark.parametrize("column", ["prompt", "messages"])
def test_the_replies_inside_a_prompt_are_only_context(column):
    assert reading({column: ASKED + BAD + ASKED, "completion": "A"})[1] == Chat(
        ASKED + BAD + ASKED + GOOD, completion=1
    )


@pytest.mark.parametrize(
    "flag",
    [
        {"weight": 0},
        {"train": False},
        {"loss": "false"},
        {"masked": True},
        {"weight": 1, "train": False},
        {"loss_weight": 0.0},
        {"lossScale": 0},
    ],
)
def test_a_flag_turns_a_messages_loss_off(flag):
    assert reading({"messages": [*ASKED, GOOD[0] | flag]})[1].messages[1] == GOOD[0] | {"weight": 0}


@pytest.mark.parametrize(
    ("calling", "result"),
    [
        (
            {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"n": 1}'}}]},
            {"role": "tool", "content": "2"},
        ),
        (
            {"from": "function_call", "value": '{"name": "f", "arguments": {"n": 1}}'},
            {"from": "observation", "value": "2"},
        ),
        (
            {"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": {"n": 1}}]},
            {"role": "user", "content": [{"type": "tool_result", "content": "2"}]},
        ),
        (
            {"role": "model", "parts": [{"functionCall": {"name": "f", "args": {"n": 1}}}]},
            {"role": "user", "parts": [{"functionResponse": {"response": "2"}}]},
        ),
        (
            {"role": "model", "parts": [{"function_call": {"name": "f", "args": {"n": 1}}}]},
            {"role": "user", "parts": [{"function_response": {"response": "2"}}]},
        ),
        (
            {"role": "assistant", "content": [{"type": "tool_call", "value": '{"name": "f", "arguments": {"n": 1}}'}]},
            {"role": "function-response", "content": "2"},
        ),
        (
            {"role": "assistant", "toolCalls": [{"function": {"name": "f", "arguments": {"n": 1}}}]},
            {"role": "tool", "content": "2"},
        ),
        (
            {"from": "function_call", "value": '<tool_call>{"name": "f", "arguments": {"n": 1}}</tool_call>'},
            {"from": "observation", "value": "2"},
        ),
    ],
    ids=["openai", "sharegpt", "anthropic", "gemini", "gemini in snake case", "typed parts", "camel case", "tagged"],
)
def test_calls_and_results_read_alike_from_every_service(calling, result):
    _, chat = reading({"messages": [*ASKED, calling, result, *GOOD], "tools": '[{"name": "f"}]'})
    call = {"type": "function", "function": {"name": "f", "arguments": {"n": 1}}}
    assert chat.messages[1:3] == [{"role": "assistant", "content": "", "tool_calls": [call]}, *turns("tool", "2")]
    assert chat.tools == [{"type": "function", "function": {"name": "f"}}]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q", "reasoning": "R", "answer": "A"},
        {"messages": [*ASKED, GOOD[0] | {"thinking": "R"}]},
        {
            "messages": ASKED
            + turns("assistant", [{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}])
        },
    ],
)
def test_reasoning_goes_with_its_reply(row):
    assert reading(row)[1].messages[1] == GOOD[0] | {"reasoning_content": "R"}


def test_rows_that_no_template_touches():
    masked = {"input_ids": [5, 6, 7, 0], "completion_mask": [0, 1, 1, 0], "attention_mask": [1, 1, 1, 0]}
    assert reading(masked) == ("tokenized", Tokens({"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}))
    segments = [{"label": False, "text": "Q "}, {"label": True, "text": "A"}]
    assert reading({"segments": segments})[1] == MarkedText("Q A", ((2, 3),))
    continued = {"chosen": "The sky is blue", "rejected": "The sky is black"}
    assert reading(continued, pairs=True)[1] == TextPair("The sky is", " blue", " black")


def test_a_row_marked_as_bad_is_not_learnt():
    with pytest.raises(UselessRow, match="label is false"):
        reading({"prompt": "Q", "completion": "A", "label": False})


def test_dpo_refuses_rows_that_are_not_pairs():
    with pytest.raises(BrokenRow, match="DPO needs a chosen and a rejected reply"):
        reading({"prompt": "Q", "completion": "A"}, pairs=True)


@pytest.mark.parametrize("reply", [{"speaker": "bot", "text": "hi"}, ASKED[0], ASKED + GOOD])
def test_a_reply_in_json_stays_text_when_its_prompt_is_text(reply):
    assert reading({"prompt": "Q", "completion": json.dumps(reply)})[1] == Chat(
        ASKED + turns("assistant", json.dumps(reply))
    )


def test_a_lone_message_is_not_taken_for_a_document():
    with pytest.raises(BrokenRow, match="one message"):
        reading({"conversation_id": 1, "role": "user", "content": "Q"})


def test_a_system_prompt_beside_nested_messages_is_kept():
    assert reading({"conversation": {"system": "S", "messages": ASKED + GOOD}})[1] == Chat(
        turns("system", "S") + ASKED + GOOD
    )


def test_the_items_of_openais_responses_become_a_chat():
    call = {"type": "function_call", "id": "fc_1", "call_id": "c", "name": "f", "arguments": '{"n": 1}'}
    thought = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "R"}]}
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "A"}]}
    result = {"type": "function_call_output", "call_id": "c", "output": "2"}
    made = {"id": "c", "type": "function", "function": {"name": "f", "arguments": {"n": 1}}}
    calling = {"role": "assistant", "content": "", "tool_calls": [made]}

    row = {"instructions": "S", "input": ASKED, "output": [call]}
    assert reading(row)[1].messages == [*turns("system", "S"), *ASKED, calling]
    assert reading({"input": [*ASKED, thought, call, result], "output": [thought, said]})[1].messages == [
        *ASKED,
        calling | {"reasoning_content": "R"},
        {"role": "tool", "content": "2", "tool_call_id": "c"},
        GOOD[0] | {"reasoning_content": "R"},
    ]


def test_sft_learns_all_of_a_chat_that_has_a_rejected_reply_beside_it():
    messages = ASKED + BAD + ASKED + GOOD
    assert reading({"messages": messages, "rejected_response": "B"})[1] == Chat(messages)


def test_a_column_may_switch_thinking():
    assert reading({"messages": ASKED + GOOD, "enable_thinking": False})[1].options == {"enable_thinking": False}
