"""`dataset.format=trl`: read rows as TRL's own trainers do, for a run that is to match one of TRL's."""

from __future__ import annotations

from dataclasses import replace

from recipes.data.examples import Example, MarkedText, TextPair
from recipes.data.formats.chats import read_prompt_alone, read_prompt_and_completion
from recipes.data.formats.columns import Cells
from recipes.data.formats.definitions import ONLY_A_PROMPT, Format
from recipes.data.formats.messages import holds_messages
from recipes.data.formats.pairs import read_pair, read_text_pair


def as_trl_reads(row_format: Format) -> Format:
    """Return the format with a `build` that follows TRL, where TRL reads such rows differently from us."""
    builders = {
        "prompt_completion": _read_prompt_and_completion,
        "pairs": _read_pair,
        "text": _read_text,
        ONLY_A_PROMPT.name: _read_prompt_alone,
    }
    return replace(row_format, build=builders.get(row_format.name, row_format.build))


def _read_prompt_and_completion(cells: Cells) -> Example:
    """Join a plain prompt and completion without a chat template. Of a chat, mark only the completion as learnt."""
    if _are_plain_text(cells, "prompt") and not holds_messages(cells.peek("completion").value):
        prompt = cells["prompt"].text()
        completion = cells["completion"].text()
        if not completion:
            return MarkedText(prompt, ())
        text = prompt + completion
        return MarkedText(text, ((len(prompt), len(text)),))

    chat = read_prompt_and_completion(cells)
    return replace(chat, completion=chat.completion or 1)


def _read_prompt_alone(cells: Cells) -> Example:
    """Return a plain prompt as text that gets no chat template, and any other prompt as a chat."""
    if _are_plain_text(cells, "prompt"):
        return MarkedText(cells["prompt"].text(), ())
    return read_prompt_alone(cells)


def _read_pair(cells: Cells) -> Example:
    """Return a pair of plain texts as a `TextPair`, which gets no chat template, and any other pair as usual."""
    if _are_plain_text(cells, "prompt", "chosen", "rejected"):
        return TextPair(cells["prompt"].text(), cells["chosen"].text(), cells["rejected"].text())
    if _are_plain_text(cells, "chosen", "rejected") and "prompt" not in cells and "messages" not in cells:
        return read_text_pair(cells["chosen"], cells["rejected"])
    return read_pair(cells)


def _read_text(cells: Cells) -> Example:
    """Return a document as one sequence. TRL cuts a long one short, where we would split it into blocks."""
    text = cells["text"].text()
    if not text.strip():
        return MarkedText(text, ())
    return MarkedText(text, ((0, len(text)),))


def _are_plain_text(cells: Cells, *fields: str) -> bool:
    """Return whether each field is a string in a column of exactly that name. TRL puts no template around those.

    Columns with other names, which TRL would refuse, are read in our usual way.
    """
    for field in fields:
        cell = cells.peek(field)
        if cell.column != field or not isinstance(cell.value, str):
            return False
    return True
