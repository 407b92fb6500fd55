"""The shapes that rows come in, and how each becomes an example."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from recipes.core.run import PAIR_COLUMNS
from recipes.data.examples import (
    Chat,
    Document,
    Example,
    Marked,
    Message,
    OpenQuestion,
    Pair,
    TextPair,
    Tools,
    UselessRow,
    before_reply,
)
from recipes.data.formats.cells import Cell
from recipes.data.formats.columns import Cells, plain_name
from recipes.data.formats.messages import (
    as_messages,
    from_transcript,
    holds_messages,
    is_transcript,
    said_by,
    system_text,
)
from recipes.data.formats.token_rows import token_pair, token_sequence
from recipes.data.formats.tools import as_tools

# What `apply_chat_template` and the tokenizer give a template. A row must not replace them.
_RESERVED = re.compile(
    r"self|messages|conversations?|tools|chat_template|add_generation_prompt|continue_final_message"
    r"|tokenize|tokenizer_kwargs|padding|truncation|max_length|return_\w+|\w+_tokens?|_\w*"
)
_OF_A_GRADER = ("target", "targets", "answer", "solution", "groundtruth")  # beside messages that await a reply


@dataclass(frozen=True)
class Format:
    name: str
    needs: tuple[str, ...]
    build: Callable[[Cells], Example]
    is_pair: bool = False
    # The names under which people know this format, by the columns that give them away.
    known_as: Mapping[str, str] = field(default_factory=dict)
    may_build: tuple[str, ...] = ()  # the fields beside those that it needs which a template of columns may give


def conversation(cells: Cells) -> Chat:
    messages = as_messages(cells["messages"])
    if "completion" not in cells or _ends_with_reply(messages):
        return _chat(cells, messages, reply=[])
    _note_if_a_graders(cells["completion"])
    return _chat(cells, messages, _reply(cells))


def _chat_and_reference(cells: Cells) -> Chat:
    """A column that holds the answer is a surer reference than whatever the messages end on."""
    messages = as_messages(cells["messages"])
    if cells["completion"].is_blank:
        return _chat(cells, messages, reply=[])
    if _ends_with_reply(messages):
        fix = "If they are the opening of the reply, add dataset.columns.prompt=" + shlex.quote(
            cells["messages"].column
        )
        cells["messages"].note(f"ends on the assistant's words, which are dropped. {fix}", is_warning=True)
    return _chat(cells, before_reply(messages), _reply(cells))


def _chat(cells: Cells, messages: list[Message], reply: list[Message]) -> Chat:
    tools = _tools(cells, cells["messages"])
    return Chat(_with_system(cells, messages + reply), tools, _options(cells), len(reply) or None)


def _note_if_a_graders(completion: Cell) -> None:
    if plain_name(completion.column) in _OF_A_GRADER:
        completion.note("is learnt as the reply. If it is only what a grader checks a reply by, use recipes.grpo")


def _exchange(cells: Cells) -> Chat:
    asked = cells["prompt"]
    if cells.is_class("completion"):
        _check_class(asked, cells["completion"])
    prompt, reply = _prompt(cells), _reply(cells)
    if cells.is_class("completion"):
        reply[0]["content"] = reply[0]["content"].strip()
    messages = _with_system(cells, _history(cells) + prompt + _answering(asked, reply))
    return Chat(messages, _tools(cells, asked), _options(cells), len(reply) if prompt[1:] else None)


def _check_class(prompt: Cell, label: Cell) -> None:
    name = label.column
    if label.number() is not None and str(label.value).strip().lower() not in ("yes", "no"):
        raise OpenQuestion(
            f"{name} is {label.text()}, which is not the name of a class. Say what it means:\n"
            f"  {shlex.quote(f'dataset.completion={{{name}}}')}  it is the answer to learn\n"
            f"  {shlex.quote(f'dataset.columns.weight={name}')}  it marks the texts to learn: not 0 or false\n"
            "  dataset.format=text  it plays no part, and every text is learnt"
        )
    label.note(f"is learnt as the reply to {prompt.column}. dataset.format=text would learn the texts themselves")


def _chat_and_rejected(cells: Cells) -> Pair:
    """ms-swift's pairs: the messages end on the chosen reply, beside a rejected one or a whole rejected chat."""
    if cells["rejected"].is_blank:
        raise UselessRow("empty reply")
    chosen, rejected = as_messages(cells["messages"]), said_by("assistant", cells["rejected"])
    if not _ends_with_reply(chosen) and "completion" in cells:
        return _reply_and_rejected(cells)
    if not _ends_with_reply(chosen):
        raise cells["messages"].broken("does not end on a reply", "Add the chosen one, there or in a column `chosen`.")
    if all(message["role"] != "user" for message in rejected):
        rejected = before_reply(chosen) + rejected
    return _checked_pair(cells, cells["messages"], *_shared_opening(chosen, rejected))


def _reply_and_rejected(cells: Cells) -> Pair:
    """The reply under one of its usual names is the chosen one."""
    if cells["completion"].is_blank or cells["rejected"].is_blank:
        raise UselessRow("empty reply")
    chosen, rejected = (said_by("assistant", cells[field]) for field in ("completion", "rejected"))
    prompt = as_messages(cells["messages"]) if "messages" in cells else _history(cells) + _prompt(cells)
    return _checked_pair(cells, cells["completion"], prompt, chosen, rejected)


def _scored_pair(cells: Cells) -> Pair:
    """Gemini's pairs."""
    scored = {item.at("score").number(): item.at("completion") for item in cells["scored"].items()}
    if scored.keys() != {0, 1} or len(cells["scored"].items()) > 2:
        raise cells["scored"].broken("is not one completion with the score 1 and one with 0")
    return _checked_pair(cells, scored[1], *map(as_messages, (cells["messages"], scored[1], scored[0])))


def _pair(cells: Cells) -> Pair | TextPair:
    sides = cells["chosen"], cells["rejected"]
    if any(side.is_blank for side in sides):
        raise UselessRow("empty reply")
    if all(isinstance(side.value, str) and is_transcript(side.value) for side in sides):
        chosen, rejected = map(from_transcript, sides)
    elif "messages" in cells or "prompt" in cells or any(holds_messages(side.value) for side in sides):
        chosen, rejected = (_answering(cells.peek("prompt"), said_by("assistant", side)) for side in sides)
    else:
        return continuations(*sides)

    if chosen[0]["role"] != "assistant" or any(message["role"] == "user" for message in chosen):
        prompt, chosen, rejected = _shared_opening(chosen, rejected)
    else:
        prompt = as_messages(cells["messages"])
        if "prompt" in cells and (not prompt or _ends_with_reply(prompt)):  # `messages` may repeat the chosen side
            prompt = _prompt(cells)
        elif _ends_with_reply(prompt) and prompt[-len(chosen) :] in (chosen, rejected):
            prompt = prompt[: -len(chosen)]
        prompt = _history(cells) + prompt
    return _checked_pair(cells, sides[0], prompt, chosen, rejected)


def _checked_pair(
    cells: Cells, cell: Cell, prompt: list[Message], chosen: list[Message], rejected: list[Message]
) -> Pair:
    if any(message["role"] == "tool" or "weight" in message for message in chosen + rejected):
        cell.note("has tool results or loss flags, but DPO scores the whole of each side", is_warning=True)
    if any(message["role"] in ("system", "user") for message in chosen + rejected):
        raise UselessRow("the two sides differ before their last reply")
    return Pair(_with_system(cells, prompt), chosen, rejected, _tools(cells, cells.peek("prompt")), _options(cells))


def _shared_opening(chosen: list[Message], rejected: list[Message]) -> tuple[list[Message], ...]:
    """Each side is a whole conversation, and the prompt is what they share."""
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    return chosen[:shared], chosen[shared:], rejected[shared:]


def continuations(chosen: Cell, rejected: Cell) -> TextPair:
    texts = [chosen.text(), rejected.text()]
    if texts[0] == texts[1]:
        raise UselessRow("chosen equals rejected")
    shared = os.path.commonprefix(texts)  # noqa: RUF071
    # Tokens begin with their space, so the prompt ends before one. Some scripts have no spaces.
    prompt = shared if not shared[-1:].isascii() and " " not in shared else re.sub(r"\S+\Z", "", shared).rstrip(" ")
    if not prompt.strip():
        raise chosen.broken("has no prompt", "Add a prompt column, or name yours: dataset.columns.prompt=NAME")
    chosen.note("has no prompt column, so the prompt is the text that both sides begin with, without a chat template")
    return TextPair(prompt, *(text[len(prompt) :] for text in texts))


def _document(cells: Cells) -> Document:
    return Document(cells["text"].text())


def _segments(cells: Cells) -> Marked:
    text, spans = "", []
    for segment in cells["segments"].items():
        piece, label = segment.at("text").text(), segment.at("label").number()
        if label is None:
            raise segment.broken('is not a segment such as {"label": true, "text": "Hello"}')
        if label and piece:
            spans.append((len(text), len(text) + len(piece)))
        text += piece
    return Marked(text, tuple(spans))


def _history(cells: Cells) -> list[Message]:
    return as_messages(cells["history"]) if "history" in cells else []


def _prompt(cells: Cells) -> list[Message]:
    prompt = cells["prompt"]
    asked = from_transcript(prompt)[:-1] if _awaits_reply(prompt) else said_by("user", prompt)
    if "context" in cells and (context := cells["context"].text()).strip():
        asked[-1]["content"] = "\n\n".join(filter(None, [asked[-1]["content"], context]))
    return asked


def _awaits_reply(prompt: Cell) -> bool:
    return (
        isinstance(prompt.value, str) and is_transcript(prompt.value) and prompt.value.rstrip().endswith("Assistant:")
    )


def _answering(prompt: Cell, reply: list[Message]) -> list[Message]:
    """After a transcript's `Assistant:`, the space belongs to the transcript."""
    return (
        [reply[0] | {"content": reply[0]["content"].removeprefix(" ")}, *reply[1:]] if _awaits_reply(prompt) else reply
    )


def _reply(cells: Cells) -> list[Message]:
    completion = cells["completion"]
    # A model may well be taught to write messages in JSON. Text is a stored chat only if its prompt is one too.
    is_text = isinstance(completion.value, str) and not ("messages" in cells or holds_messages(cells["prompt"].value))
    if is_text and holds_messages(completion.value):
        completion.note(
            "spells messages in JSON, and is learnt as that text, since the prompt is text", is_warning=True
        )
    reply = [{"role": "assistant", "content": completion.text()}] if is_text else said_by("assistant", completion)
    if "reasoning" in cells and (reasoning := cells["reasoning"].text()).strip():
        reply[0].setdefault("reasoning_content", reasoning)
    return reply


def _ends_with_reply(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1]["role"] == "assistant"


def _with_system(cells: Cells, messages: list[Message]) -> list[Message]:
    if "system" not in cells or not (system := system_text(cells["system"])).strip():
        return messages
    if not messages or messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    if messages[0]["content"].strip() != system.strip():
        cells["system"].note("is not used where the messages have a system prompt of their own", is_warning=True)
    return messages


def _tools(cells: Cells, prompt: Cell) -> Tools:
    """OpenAI's pairs keep them beside the prompt's messages."""
    if "tools" in cells:
        return as_tools(cells["tools"])
    if isinstance(prompt.value, str):
        return None
    return as_tools(prompt.at("tools"))


def _options(cells: Cells) -> dict[str, Any]:
    thinks = cells["enable_thinking"].number() if "enable_thinking" in cells else None  # verl's column
    switch = {} if thinks is None else {"enable_thinking": bool(thinks)}
    if "template_arguments" not in cells or (cell := cells["template_arguments"].decoded()).is_blank:
        return switch
    if not isinstance(cell.value, Mapping):
        raise cell.broken('is not an object such as {"enable_thinking": false}')
    for name in cell.value:
        if not isinstance(name, str) or _RESERVED.fullmatch(name):
            raise cell.broken(f"sets {name}, which is not a row's to set", "Take it out.")
    return switch | dict(cell.value)


def _question(cells: Cells) -> Chat:
    messages = _with_system(cells, _history(cells) + _prompt(cells))
    return Chat(messages, _tools(cells, cells["prompt"]), _options(cells), completion=0)


CHAT_AND_REFERENCE = Format("messages", ("messages", "completion"), _chat_and_reference)
ONLY_A_PROMPT = Format("prompts", ("prompt",), _question)
TEXT = Format("text", ("text",), _document)
# Where a row fits several, the first that suits the recipe is taken.
FORMATS = (
    Format("tokenized", ("input_ids",), token_sequence),
    Format("tokenized_pairs", PAIR_COLUMNS, token_pair, is_pair=True),
    Format(
        "messages",
        ("messages",),
        conversation,
        known_as={"conversations": "sharegpt", "contents": "gemini"},
        may_build=("completion",),
    ),
    Format(
        "prompt_completion",
        ("prompt", "completion"),
        _exchange,
        known_as={"question": "question_answer", "instruction+response": "dolly", "instruction": "alpaca"},
    ),
    Format(
        "pairs",
        ("chosen", "rejected"),
        _pair,
        is_pair=True,
        known_as={"response_j": "stack_exchange_pairs", "preferred_output": "openai_pairs"},
        may_build=("prompt",),
    ),
    Format("chat_and_rejected", ("messages", "rejected"), _chat_and_rejected, is_pair=True),
    Format("reply_and_rejected", ("prompt", "completion", "rejected"), _reply_and_rejected, is_pair=True),
    Format("gemini_pairs", ("messages", "scored"), _scored_pair, is_pair=True),
    Format("segments", ("segments",), _segments),
    TEXT,
)
