"""`dataset.format=trl`: rows as TRL's own trainers read them, for a run that is to match one of TRL's."""

from __future__ import annotations

from dataclasses import replace

from recipes.data.examples import Chat, Example, Marked, TextPair
from recipes.data.formats.columns import Cells
from recipes.data.formats.definitions import FORMATS, ONLY_A_PROMPT, Format, continuations
from recipes.data.formats.messages import holds_messages

_OURS = {shape.name: shape.build for shape in FORMATS}


def _exchange(cells: Cells) -> Example:
    if _is_plain_text(cells, "prompt") and not holds_messages(cells.peek("completion").value):
        prompt, completion = cells["prompt"].text(), cells["completion"].text()
        return Marked(prompt + completion, ((len(prompt), len(prompt + completion)),) if completion else ())
    chat = _OURS["prompt_completion"](cells)
    assert isinstance(chat, Chat)
    return replace(chat, completion=chat.completion or 1)


def _question(cells: Cells) -> Example:
    if _is_plain_text(cells, "prompt"):
        return Marked(cells["prompt"].text(), ())
    return ONLY_A_PROMPT.build(cells)


def _pair(cells: Cells) -> Example:
    if _is_plain_text(cells, "prompt", "chosen", "rejected"):
        return TextPair(*(cells[name].text() for name in ("prompt", "chosen", "rejected")))
    if _is_plain_text(cells, "chosen", "rejected") and "prompt" not in cells and "messages" not in cells:
        return continuations(cells["chosen"], cells["rejected"])
    return _OURS["pairs"](cells)


def _text(cells: Cells) -> Example:
    """One sequence, which is cut short where we would make blocks of it."""
    text = cells["text"].text()
    return Marked(text, ((0, len(text)),) if text.strip() else ())


def _is_plain_text(cells: Cells, *fields: str) -> bool:
    """TRL puts no template around that. Columns by other names, which TRL would refuse, are read as ever."""
    return all((cell := cells.peek(name)).column == name and isinstance(cell.value, str) for name in fields)


_BUILDS = {"prompt_completion": _exchange, "pairs": _pair, "text": _text, ONLY_A_PROMPT.name: _question}


def as_trl_reads(shape: Format) -> Format:
    return replace(shape, build=_BUILDS.get(shape.name, shape.build))
