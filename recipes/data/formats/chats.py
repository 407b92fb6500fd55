"""Build chats from rows that hold a conversation or a prompt, and read the parts that chats and pairs share."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from typing import Any

from recipes.data.examples import AmbiguousRow, Chat, Message, Tools, without_final_replies
from recipes.data.formats.cells import Cell
from recipes.data.formats.columns import Cells, plain_name
from recipes.data.formats.messages import (
    holds_messages,
    is_transcript,
    read_messages,
    read_system_prompt,
    read_text_or_messages,
    read_transcript,
)
from recipes.data.formats.tools import read_tools

# The variables that `apply_chat_template` and the tokenizer give a template. A row must not replace them.
_RESERVED_VARIABLES = re.compile(
    r"self|messages|conversations?|tools|chat_template|add_generation_prompt|continue_final_message"
    r"|tokenize|tokenizer_kwargs|padding|truncation|max_length|return_\w+|\w+_tokens?|_\w*"
)
# Beside messages that await a reply, these columns may hold only what a grader checks a reply by.
_GRADER_COLUMNS = ("target", "targets", "answer", "solution", "groundtruth")


def read_conversation(cells: Cells) -> Chat:
    """Return the chat in a row's `messages`. If they await a reply, the row's completion is added as that reply."""
    messages = read_messages(cells["messages"])
    if "completion" not in cells or ends_with_reply(messages):
        return _build_chat(cells, messages, reply=[])

    completion = cells["completion"]
    if plain_name(completion.column) in _GRADER_COLUMNS:
        completion.note("is learnt as the reply. If it is only what a grader checks a reply by, use recipes.grpo")
    return _build_chat(cells, messages, _read_reply(cells))


def read_chat_and_reference(cells: Cells) -> Chat:
    """Return a row's `messages` with its completion as the reply, in place of any reply that the messages end on.

    A column that holds the answer is a surer reference than whatever the messages end on.
    """
    messages = read_messages(cells["messages"])
    if cells["completion"].is_blank:
        return _build_chat(cells, messages, reply=[])

    if ends_with_reply(messages):
        column = shlex.quote(cells["messages"].column)
        fix = f"If they are the opening of the reply, add dataset.columns.prompt={column}"
        cells["messages"].note(f"ends on the assistant's words, which are dropped. {fix}", is_warning=True)
    return _build_chat(cells, without_final_replies(messages), _read_reply(cells))


def read_prompt_and_completion(cells: Cells) -> Chat:
    """Return the chat made of a row's system prompt, history, prompt and completion. A class label may be the reply."""
    prompt_cell = cells["prompt"]
    is_class = cells.is_class("completion")
    if is_class:
        _check_class_label(prompt_cell, cells["completion"])

    prompt = read_prompt(cells)
    reply = _read_reply(cells)
    if is_class:
        reply[0]["content"] = reply[0]["content"].strip()

    messages = with_row_system_prompt(
        cells, read_history(cells) + prompt + without_transcript_space(prompt_cell, reply)
    )
    # A prompt of several messages may contain replies, and those are only context.
    completion = len(reply) if len(prompt) > 1 else None
    return Chat(messages, read_row_tools(cells, prompt_cell), read_template_options(cells), completion)


def read_prompt_alone(cells: Cells) -> Chat:
    """Return a chat that awaits its reply, from a row's system prompt, history and prompt."""
    messages = with_row_system_prompt(cells, read_history(cells) + read_prompt(cells))
    return Chat(messages, read_row_tools(cells, cells["prompt"]), read_template_options(cells), completion=0)


def read_history(cells: Cells) -> list[Message]:
    """Return the earlier turns in a row's `history`, or [] if it has no such column."""
    if "history" not in cells:
        return []
    return read_messages(cells["history"])


def read_prompt(cells: Cells) -> list[Message]:
    """Return a row's prompt as messages, with its `context` added to the last of them after a blank line."""
    prompt = cells["prompt"]
    if _is_open_transcript(prompt):
        messages = read_transcript(prompt)
        messages.pop()  # the empty turn after the last `Assistant:`
    else:
        messages = read_text_or_messages(prompt, "user")
    if "context" not in cells:
        return messages

    context = cells["context"].text()
    if context.strip():
        if messages[-1]["content"]:
            messages[-1]["content"] += "\n\n"
        messages[-1]["content"] += context
    return messages


def without_transcript_space(prompt: Cell, reply: list[Message]) -> list[Message]:
    """Return the reply without its opening space if the prompt ends on `Assistant:`, to which that space belongs."""
    if not _is_open_transcript(prompt):
        return reply
    first = reply[0] | {"content": reply[0]["content"].removeprefix(" ")}
    return [first, *reply[1:]]


def ends_with_reply(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1]["role"] == "assistant"


def with_row_system_prompt(cells: Cells, messages: list[Message]) -> list[Message]:
    """Return the messages opened by the row's `system` column, unless they have a system prompt of their own."""
    if "system" not in cells:
        return messages
    system_prompt = read_system_prompt(cells["system"])
    if not system_prompt.strip():
        return messages

    if not messages or messages[0]["role"] != "system":
        return [{"role": "system", "content": system_prompt}, *messages]
    if messages[0]["content"].strip() != system_prompt.strip():
        cells["system"].note("is not used where the messages have a system prompt of their own", is_warning=True)
    return messages


def read_row_tools(cells: Cells, prompt: Cell) -> Tools:
    """Return the tools in a row's `tools` column, or else those inside `prompt`, where OpenAI's pairs keep them."""
    if "tools" in cells:
        return read_tools(cells["tools"])
    if isinstance(prompt.value, str):
        return None
    return read_tools(prompt.at("tools"))


def read_template_options(cells: Cells) -> dict[str, Any]:
    """Return the variables that a row gives the chat template, from `enable_thinking` and `chat_template_kwargs`."""
    options = {}
    if "enable_thinking" in cells:  # verl's column
        enable_thinking = cells["enable_thinking"].number()
        if enable_thinking is not None:
            options["enable_thinking"] = bool(enable_thinking)
    if "template_arguments" not in cells:
        return options

    arguments = cells["template_arguments"].decoded()
    if arguments.is_blank:
        return options
    if not isinstance(arguments.value, Mapping):
        raise arguments.error('is not an object such as {"enable_thinking": false}')
    for name in arguments.value:
        if not isinstance(name, str) or _RESERVED_VARIABLES.fullmatch(name):
            raise arguments.error(f"sets {name}, which a row may not set", "Take it out.")
    return options | dict(arguments.value)


def _build_chat(cells: Cells, messages: list[Message], reply: list[Message]) -> Chat:
    """Return a chat of `messages` and then `reply`, with the row's system prompt, tools and template options.

    If `reply` is not empty, it is the completion, and any replies among `messages` are only context.
    """
    tools = read_row_tools(cells, cells["messages"])
    messages = with_row_system_prompt(cells, messages + reply)
    return Chat(messages, tools, read_template_options(cells), completion=len(reply) or None)


def _check_class_label(prompt: Cell, label: Cell) -> None:
    """Note that a class label is learnt as the reply. Raise `AmbiguousRow` for a number, true or false.

    Such a label could as well be a mark of which texts to learn.
    """
    name = label.column
    if label.number() is not None and str(label.value).strip().lower() not in ("yes", "no"):
        raise AmbiguousRow(
            f"{name} is {label.text()}, which is not the name of a class. Say what it means:\n"
            f"  {shlex.quote(f'dataset.completion={{{name}}}')}  it is the answer to learn\n"
            f"  {shlex.quote(f'dataset.columns.weight={name}')}  it marks the texts to learn: not 0 or false\n"
            "  dataset.format=text  it plays no part, and every text is learnt"
        )
    label.note(f"is learnt as the reply to {prompt.column}. dataset.format=text would learn the texts themselves")


def _is_open_transcript(prompt: Cell) -> bool:
    """Return whether a prompt is a `Human: ... Assistant:` transcript that stops where the reply should begin."""
    text = prompt.value
    return isinstance(text, str) and is_transcript(text) and text.rstrip().endswith("Assistant:")


def _read_reply(cells: Cells) -> list[Message]:
    """Return a row's completion as the assistant's messages, with the row's reasoning in the first of them."""
    completion = cells["completion"]
    # A model may well be taught to write messages in JSON. So text is a stored chat only if the prompt is a chat too.
    if isinstance(completion.value, str) and "messages" not in cells and not holds_messages(cells["prompt"].value):
        if holds_messages(completion.value):
            completion.note(
                "spells messages in JSON, and is learnt as that text, since the prompt is text", is_warning=True
            )
        reply = [{"role": "assistant", "content": completion.text()}]
    else:
        reply = read_text_or_messages(completion, "assistant")

    if "reasoning" in cells:
        reasoning = cells["reasoning"].text()
        if reasoning.strip():
            reply[0].setdefault("reasoning_content", reasoning)
    return reply
