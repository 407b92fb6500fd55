"""Reads a dataset's rows as a recipe would, and keeps the text of each prompt and reply. No tokenizer is needed."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from recipes.core.errors import UserError
from recipes.core.rows import RowKind
from recipes.data.batches import BatchRow, read_batches
from recipes.data.correction_list import row_id_of
from recipes.data.corrections import is_plain_reply
from recipes.data.examples import (
    AmbiguousRow,
    BrokenRow,
    Chat,
    Example,
    Message,
    Pair,
    Remarks,
    TextPair,
    UselessRow,
    images_in,
    split_chat,
)
from recipes.data.formats.interpreter import Interpreter
from recipes.data.readers.source import Source
from recipes.data.row_counts import BROKEN
from recipes.data.row_kinds import COMPLETIONS, PAIRS
from recipes.images.references import BadImage
from recipes.terminal.progress import report_progress

_NO_PROMPT_OR_REPLY = "it has no prompt and reply to compare"


@dataclass(frozen=True)
class Texts:
    """What the checks see of a row."""

    prompt: str  # all messages before the last reply
    reply: str  # the last reply, or the chosen one of a pair
    rejected: str | None = None  # of a pair
    setting: str = ""  # what else decides the reply: the tools, and the variables of the chat template
    is_good: bool = True  # false for a reply that is marked bad, as KTO's may be
    can_be_replaced: bool = True  # whether a correction could put another text in the reply's place


@dataclass
class DataRow:
    """A row of the data. Rows that are alike in every cell are one `DataRow`."""

    row_id: str
    origin: str  # of the first copy
    values: dict[str, Any]
    texts: Texts
    source: int  # the position of its source in a mix
    copies: int = 1


@dataclass
class ReadRows:
    """The rows that can be checked, and counts of all that were read."""

    rows: dict[str, DataRow] = field(default_factory=dict)  # by id
    read: int = 0
    left_out: Counter[str] = field(default_factory=Counter)  # by the reason
    first_problem: str = ""  # the place of the first row that was left out, and why it was
    formats: dict[str, None] = field(default_factory=dict)  # a set that keeps its order

    def add(self, row: BatchRow, texts: Texts, source: int) -> None:
        """Keep a row, or count it as a copy of one that is kept."""
        assert isinstance(row.values, dict)
        row_id = row_id_of(row.values)
        if row_id in self.rows:
            self.rows[row_id].copies += 1
        else:
            self.rows[row_id] = DataRow(row_id, row.origin, row.values, texts, source)

    def leave_out(self, row: BatchRow, error: Exception) -> None:
        """Count a row that cannot be checked."""
        if isinstance(error, UselessRow):
            self.left_out[str(error)] += 1
        else:
            self.left_out[BROKEN] += 1
        if not self.first_problem:
            self.first_problem = f"{row.origin}: {error}"


def read_rows(sources: Sequence[Source], kind: RowKind | None) -> ReadRows:
    """Read the sources as rows of a kind. Without one, a row is read as a pair if it can be, and else as SFT reads it.

    Raise `UserError` if no row can be checked.
    """
    kinds = [PAIRS, COMPLETIONS]
    if kind:
        kinds = [kind]

    found = ReadRows()
    for position, source in enumerate(sources):
        interpreters = [(each, Interpreter(source.config, each)) for each in kinds]
        for row in _rows_of(source):
            found.read += 1
            try:
                found.add(row, _interpret(row, interpreters, found.formats), position)
            except AmbiguousRow as question:
                raise UserError(f"{row.origin}: {question}") from None
            except (BrokenRow, UselessRow, BadImage) as error:
                found.leave_out(row, error)

    if not found.read:
        raise UserError(f"{sources[0]} has no rows. Check the data.")
    if not found.rows:
        raise UserError(f"no row can be checked. That takes prompts and replies in text.\n{found.first_problem}")
    return found


def normalised(text: str) -> str:
    """Return the text without the differences that do not make it another: case, spacing and a closing mark."""
    return " ".join(text.casefold().split()).rstrip(".?! ")


def _rows_of(source: Source) -> Iterator[BatchRow]:
    """Yield the source's rows as they are in its files, and show the progress."""
    for batch in read_batches(source, plugins={}):
        report_progress(f"reading {source}", source.share_read)
        yield from batch


def _interpret(row: BatchRow, interpreters: Sequence[tuple[RowKind, Interpreter]], formats: dict[str, None]) -> Texts:
    """Return a row's texts as the first kind that takes the row reads them, and add its format to `formats`."""
    if isinstance(row.values, Exception):
        raise row.values

    refusals = []
    for kind, interpreter in interpreters:
        values = kind.with_own_columns(row.values)
        try:
            reading = interpreter.detect_format(values)
        except BrokenRow as refusal:
            refusals.append(refusal)
            continue

        formats[reading.name] = None
        remarks = Remarks()
        example, beside_tokens, _ = interpreter.build_example(values, reading, remarks, used=set())
        is_good = beside_tokens.get("label") != [0]
        texts = _texts_of(kind.normalise(example, remarks), is_good=is_good)
        if kind.hands_columns_on:  # rewards read the row's own columns, which a correction does not change
            return replace(texts, can_be_replaced=False)
        return texts
    raise refusals[-1]


def _texts_of(example: Example, *, is_good: bool) -> Texts:
    """Return an example's prompt and replies as text. Raise `UselessRow` if words cannot tell whether they belong."""
    if images_in(example):
        raise UselessRow("it has an image")

    if isinstance(example, Chat):
        asked, opening, replies = split_chat(example)
        can_be_replaced = len(replies) == 1 and is_plain_reply(replies[0])
        prompt = f"{_text_of(asked)}\n{opening}".strip()
        texts = Texts(prompt, _text_of(replies), None, _setting_of(example), is_good, can_be_replaced)
    elif isinstance(example, Pair):
        chosen = _text_of(example.chosen)
        texts = Texts(_text_of(example.prompt), chosen, _text_of(example.rejected), _setting_of(example))
    elif isinstance(example, TextPair):
        texts = Texts(example.prompt, example.chosen, example.rejected)
    else:
        raise UselessRow(_NO_PROMPT_OR_REPLY)

    if not texts.prompt or not texts.reply:
        raise UselessRow(_NO_PROMPT_OR_REPLY)
    if texts.reply == texts.rejected:
        raise UselessRow("chosen equals rejected")
    return texts


def _text_of(messages: Sequence[Message]) -> str:
    """Return the messages' contents, and the function and arguments of each tool call, each on a line."""
    lines = []
    for message in messages:
        lines.append(message["content"].strip())
        for call in message.get("tool_calls") or ():
            lines.append(json.dumps(call["function"], ensure_ascii=False, default=str))
    return "\n".join(lines).strip()


def _setting_of(example: Chat | Pair) -> str:
    return json.dumps([example.tools, example.options], default=str)
