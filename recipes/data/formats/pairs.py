"""Build preference pairs: a prompt with a chosen and a rejected reply."""

from __future__ import annotations

import os
import re

from recipes.data.examples import Message, Pair, TextPair, UselessRow, without_final_replies
from recipes.data.formats.cells import Cell
from recipes.data.formats.chats import (
    ends_with_reply,
    read_history,
    read_prompt,
    read_row_tools,
    read_template_options,
    with_row_system_prompt,
    without_transcript_space,
)
from recipes.data.formats.columns import Cells
from recipes.data.formats.messages import (
    holds_messages,
    is_transcript,
    read_messages,
    read_text_or_messages,
    read_transcript,
)


def read_pair(cells: Cells) -> Pair | TextPair:
    """Return the pair in a row's `chosen` and `rejected`. Each may be a reply, a whole chat, a transcript or a text."""
    chosen_cell = cells["chosen"]
    rejected_cell = cells["rejected"]
    sides = (chosen_cell, rejected_cell)
    if any(side.is_blank for side in sides):
        raise UselessRow("empty reply")

    if all(isinstance(side.value, str) and is_transcript(side.value) for side in sides):
        chosen = read_transcript(chosen_cell)
        rejected = read_transcript(rejected_cell)
    elif "messages" in cells or "prompt" in cells or any(holds_messages(side.value) for side in sides):
        chosen = without_transcript_space(cells.peek("prompt"), read_text_or_messages(chosen_cell, "assistant"))
        rejected = without_transcript_space(cells.peek("prompt"), read_text_or_messages(rejected_cell, "assistant"))
    else:
        return read_text_pair(chosen_cell, rejected_cell)

    sides_are_whole_chats = chosen[0]["role"] != "assistant" or any(message["role"] == "user" for message in chosen)
    if sides_are_whole_chats:
        return _pair_from_whole_chats(cells, chosen_cell, chosen, rejected)
    return _build_pair(cells, chosen_cell, _read_prompt_of_pair(cells, chosen, rejected), chosen, rejected)


def read_text_pair(chosen: Cell, rejected: Cell) -> TextPair:
    """Return a pair of two plain texts. The prompt is the text that both begin with, cut back to a whole word."""
    chosen_text = chosen.text()
    rejected_text = rejected.text()
    if chosen_text == rejected_text:
        raise UselessRow("chosen equals rejected")

    prompt = os.path.commonprefix([chosen_text, rejected_text])  # noqa: RUF071
    is_script_without_spaces = not prompt[-1:].isascii() and " " not in prompt
    if not is_script_without_spaces:
        # Tokens begin with their space, so the prompt ends before a space.
        prompt = re.sub(r"\S+\Z", "", prompt).rstrip(" ")
    if not prompt.strip():
        raise chosen.error("has no prompt", "Add a prompt column, or name yours: dataset.columns.prompt=NAME")

    chosen.note("has no prompt column, so the prompt is the text that both sides begin with, without a chat template")
    return TextPair(prompt, chosen_text[len(prompt) :], rejected_text[len(prompt) :])


def read_chat_and_rejected(cells: Cells) -> Pair:
    """Return a pair in ms-swift's format: `messages` end on the chosen reply, and `rejected` is a reply or a chat."""
    if cells["rejected"].is_blank:
        raise UselessRow("empty reply")
    chosen = read_messages(cells["messages"])
    rejected = read_text_or_messages(cells["rejected"], "assistant")

    if not ends_with_reply(chosen):
        if "completion" in cells:
            return read_reply_and_rejected(cells)
        raise cells["messages"].error("does not end on a reply", "Add the chosen one, there or in a column `chosen`.")

    if all(message["role"] != "user" for message in rejected):
        rejected = without_final_replies(chosen) + rejected
    return _pair_from_whole_chats(cells, cells["messages"], chosen, rejected)


def read_reply_and_rejected(cells: Cells) -> Pair:
    """Return a pair whose chosen reply is in an ordinary reply column, such as `output`, beside `rejected`."""
    if cells["completion"].is_blank or cells["rejected"].is_blank:
        raise UselessRow("empty reply")
    chosen = read_text_or_messages(cells["completion"], "assistant")
    rejected = read_text_or_messages(cells["rejected"], "assistant")
    prompt = read_messages(cells["messages"]) if "messages" in cells else read_history(cells) + read_prompt(cells)
    return _build_pair(cells, cells["completion"], prompt, chosen, rejected)


def read_scored_pair(cells: Cells) -> Pair:
    """Return a pair in Gemini's format: of two completions, the one with the score 1 is chosen over the one with 0."""
    items = cells["scored"].items()
    completion_by_score = {item.at("score").number(): item.at("completion") for item in items}
    if completion_by_score.keys() != {0, 1} or len(items) > 2:
        raise cells["scored"].error("is not one completion with the score 1 and one with 0")

    prompt = read_messages(cells["messages"])
    chosen = read_messages(completion_by_score[1])
    rejected = read_messages(completion_by_score[0])
    return _build_pair(cells, completion_by_score[1], prompt, chosen, rejected)


def _read_prompt_of_pair(cells: Cells, chosen: list[Message], rejected: list[Message]) -> list[Message]:
    """Return the prompt of a pair whose sides are only replies: the row's history, then its `messages` or `prompt`.

    `messages` may end by repeating one of the sides, which is then no part of the prompt.
    """
    prompt = read_messages(cells["messages"])
    if "prompt" in cells and (not prompt or ends_with_reply(prompt)):
        prompt = read_prompt(cells)
    elif ends_with_reply(prompt) and prompt[-len(chosen) :] in (chosen, rejected):
        prompt = prompt[: -len(chosen)]
    return read_history(cells) + prompt


def _pair_from_whole_chats(cells: Cells, chosen_cell: Cell, chosen: list[Message], rejected: list[Message]) -> Pair:
    """Return the pair of two whole conversations. The prompt is the messages that both begin with."""
    most_shared = min(len(chosen), len(rejected)) - 1  # each side keeps its last message
    shared = 0
    while shared < most_shared and chosen[shared] == rejected[shared]:
        shared += 1
    return _build_pair(cells, chosen_cell, chosen[:shared], chosen[shared:], rejected[shared:])


def _build_pair(
    cells: Cells, chosen_cell: Cell, prompt: list[Message], chosen: list[Message], rejected: list[Message]
) -> Pair:
    """Return a pair with the row's system prompt, tools and template options.

    Raise `UselessRow` if a side has a message of the user or the system. Warnings name the column of `chosen_cell`.
    """
    if any(message["role"] == "tool" or "weight" in message for message in chosen + rejected):
        chosen_cell.note("has tool results or loss flags, but DPO scores the whole of each side", is_warning=True)
    if any(message["role"] in ("system", "user") for message in chosen + rejected):
        raise UselessRow("the two sides differ before their last reply")

    prompt = with_row_system_prompt(cells, prompt)
    return Pair(prompt, chosen, rejected, read_row_tools(cells, cells.peek("prompt")), read_template_options(cells))
