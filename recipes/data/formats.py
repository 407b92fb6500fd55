"""The shapes that rows come in, and how each becomes a chat, a pair or a document."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from recipes.core.config import DatasetConfig
from recipes.core.errors import did_you_mean
from recipes.data.examples import BrokenRow, Chat, Document, Example, Message, Pair, UselessRow
from recipes.data.messages import as_messages, as_text, as_tools, from_history, from_transcript, holds_messages

# Our fields, each with the column names that mean it, the likeliest first.
FIELDS = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "question", "query", "input"),
    "context": ("input", "context"),
    "completion": ("completion", "output", "response", "answer"),
    "chosen": ("chosen", "response_j", "preferred_output"),
    "rejected": ("rejected", "response_k", "non_preferred_output"),
    "text": ("text",),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools",),
}
_SETTING = ("system", "tools")


@dataclass(frozen=True)
class Cells:
    """A row's values by our fields' names."""

    values: Mapping[str, Any]
    columns: Mapping[str, str]

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    def __getitem__(self, name: str) -> tuple[Any, str]:
        """The value, and the user's name for it, for error messages."""
        column = self.columns.get(name, name)
        return self.values[column] if name in self.columns else None, column


@dataclass(frozen=True)
class Format:
    name: str
    needs: tuple[str, ...]
    takes: tuple[str, ...]
    build: Callable[[Cells], Example]
    # The names under which people know this format, by a column that gives them away.
    known_as: Mapping[str, str] = field(default_factory=dict)


def _opening(cells: Cells) -> list[Message]:
    """What comes before the reply."""
    if "messages" in cells and "prompt" not in cells:
        return as_messages(*cells["messages"])
    asked = as_messages(*cells["prompt"], role="user")
    if asked and (context := as_text(*cells["context"])).strip():
        asked[-1]["content"] = "\n\n".join(filter(None, [asked[-1]["content"], context]))
    return from_history(*cells["history"]) + asked


def _with_system(cells: Cells, messages: list[Message]) -> list[Message]:
    system = as_text(*cells["system"])
    has_one = any(message["role"] == "system" for message in messages[:1])
    return [{"role": "system", "content": system}, *messages] if system.strip() and not has_one else messages


def _chat(cells: Cells) -> Chat:
    messages = _opening(cells)
    is_answered = "prompt" not in cells and any(message["role"] == "assistant" for message in messages[-1:])
    if "completion" in cells and not is_answered:
        if not isinstance(cells["prompt"][0], str):  # replies inside a prompt are context
            messages = [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]
        messages += as_messages(*cells["completion"], role="assistant")
    return Chat(_with_system(cells, messages), as_tools(*cells["tools"]))


def _pair(cells: Cells) -> Pair:
    has_prompt = "prompt" in cells or "messages" in cells
    chosen, rejected = (
        from_transcript(value, column)
        if isinstance(value, str) and not holds_messages(value) and (not has_prompt or value.startswith("\n\nHuman:"))
        else as_messages(value, column, "assistant")
        for value, column in (cells["chosen"], cells["rejected"])
    )
    if chosen and rejected and chosen[0]["role"] != "assistant":
        # Each side is a whole conversation, and the prompt is what they share.
        shared = 0
        while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
            shared += 1
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
    else:
        prompt = _opening(cells) if has_prompt else []
    if not chosen or not rejected:
        raise UselessRow("empty reply")
    if any(message["role"] in ("system", "user") for message in chosen + rejected):
        raise UselessRow("the two sides differ before their last reply")
    return Pair(_with_system(cells, prompt), chosen, rejected, as_tools(*cells["tools"]))


def _document(cells: Cells) -> Document:
    return Document(as_text(*cells["text"]))


_PROMPT = ("context", "history", *_SETTING)
FORMATS = (
    Format("messages", ("messages",), ("completion", *_SETTING), _chat, {"conversations": "sharegpt"}),
    Format(
        "prompt_completion",
        ("prompt", "completion"),
        _PROMPT,
        _chat,
        {"question": "question_answer", "instruction+response": "dolly", "instruction": "alpaca"},
    ),
    Format(
        "pairs",
        ("chosen", "rejected"),
        ("prompt", "messages", *_PROMPT),
        _pair,
        {"response_j": "stack_exchange_pairs", "preferred_output": "openai_pairs"},
    ),
    Format("text", ("text",), (), _document),
)
_BY_NAME = {name: shape for shape in FORMATS for name in (shape.name, *shape.known_as.values())}
PAIRS = _BY_NAME["pairs"]


@dataclass(frozen=True)
class Reading:
    """A format, matched to the columns of some rows."""

    format: Format
    columns: Mapping[str, str]

    @property
    def name(self) -> str:
        used = {_plain(column) for column in self.columns.values()}
        known = (name for columns, name in self.format.known_as.items() if set(columns.split("+")) <= used)
        return next(known, self.format.name)

    def example(self, values: Mapping[str, Any]) -> Example:
        return self.format.build(Cells(values, self.columns))


def check_format(config: DatasetConfig) -> Iterable[str]:
    if config.format != "auto" and config.format not in _BY_NAME:
        hint = did_you_mean(config.format, _BY_NAME)
        yield f"dataset.format={config.format} is not a format.{hint} The formats are {', '.join(_BY_NAME)}."
    for name in config.columns:
        if _field_of(name) is None:
            yield (
                f"dataset.columns.{name} is not a field.{did_you_mean(name, FIELDS)} "
                f"Write dataset.columns.FIELD=YOUR_COLUMN, with one of {', '.join(FIELDS)}."
            )


def detect(columns: Iterable[str], config: DatasetConfig, *, wants_pairs: bool) -> Reading:
    """How to read rows with these columns. Some fit both a pair and an example; the recipe settles that."""
    columns = list(columns)
    found = _match(columns, config.columns)
    shapes = [_BY_NAME[config.format]] if config.format != "auto" else list(FORMATS)
    mapped = {_field_of(name) for name in config.columns}
    # ShareGPT pairs keep only the prompt in `conversations`, so SFT must not take that for the whole chat.
    pairs_first = wants_pairs or "completion" not in found
    shapes.sort(key=lambda shape: (not mapped & set(shape.needs), (shape is PAIRS) != pairs_first))
    for shape in shapes:
        if all(name in found for name in shape.needs):
            return Reading(shape, {name: found[name] for name in (*shape.needs, *shape.takes) if name in found})
    wanted = [PAIRS] if wants_pairs and config.format == "auto" else shapes
    example = "chosen:YOURS,rejected:YOURS" if wanted == [PAIRS] else "prompt:YOURS,completion:YOURS"
    raise BrokenRow(
        f"its columns are {', '.join(map(str, columns)) or 'none'}, but a row needs "
        f"{', or '.join(' and '.join(shape.needs) for shape in wanted)}. "
        f"Mend the row, or say which column is which: 'dataset.columns={{{example}}}'"
    )


def _match(columns: list[str], mapping: Mapping[str, str]) -> dict[str, str]:
    """Our fields with their columns. Each column serves one field."""
    free = {_plain(column): column for column in columns}
    found = {}
    for name, column in mapping.items():
        if column not in columns and _plain(column) not in free:
            raise BrokenRow(
                f"dataset.columns.{name}={column} is not among its columns: {', '.join(map(str, columns))}."
                + did_you_mean(column, map(str, columns))
            )
        found[_field_of(name) or name] = column if column in columns else free[_plain(column)]
        free.pop(_plain(column), None)
    for name, aliases in FIELDS.items():
        if name not in found and (alias := next((alias for alias in aliases if alias in free), None)):
            found[name] = free.pop(alias)
    return found


def _field_of(name: str) -> str | None:
    """People also map by a familiar column's name, as in {instruction:ask,input:passage}."""
    if name == "input":
        return "context"
    return next((ours for ours, aliases in FIELDS.items() if name == ours or name in aliases), None)


def _plain(column: object) -> str:
    return str(column).strip().lower().replace(" ", "_")
