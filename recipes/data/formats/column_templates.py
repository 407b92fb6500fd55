"""Build a prompt or a reply from a row's columns, as `dataset.prompt` and `dataset.completion` describe it.

A text such as `Summarize: {article}` is filled in. A list such as `[name,age:number]` builds a JSON object.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from recipes.data.formats.cells import Cell, ShownNumber

Source = TypeVar("Source")  # says where in a row a field's value is

IMAGE_MARKER = "<image>"  # stands for a row's image
_FIELD = r"\{(?P<field>[^{}\n]+)\}"
_ESCAPES = {"{{": "{", "}}": "}", r"\n": "\n", r"\\n": r"\n"}
# The second alternative matches Python's format specs, such as {price:.2f}, which templates do not support.
_LOOKS_LIKE_A_NAME = re.compile(r"[\w .-]+|\w+[:!][^\s\"']+")
_JSON_TYPES = ("number", "boolean", "json", "text")
# Separators are not accepted, since 1,234 is over a thousand in one country and just over one in another.
_NUMBER = re.compile(r"[-+]?(?P<whole>\d{1,300})(?P<rest>(\.\d+)?([eE][-+]?\d{1,2})?)")


@dataclass(frozen=True)
class ColumnTemplate(Generic[Source]):
    """A parsed `dataset.prompt` or `dataset.completion`."""

    fields: tuple[tuple[str, Source], ...]  # each field's name, and where its value is
    around: tuple[str, ...] | None  # the text before, between and after the fields; None makes a JSON object
    types: tuple[str, ...] = ()  # the type of each value of the JSON object; "" leaves a cell as it is

    @classmethod
    def parse(
        cls, template: str | Sequence[str], find: Callable[[str], Source], is_column: Callable[[str], bool]
    ) -> ColumnTemplate[Source]:
        """Parse a text with fields in braces, or a list of the fields of a JSON object.

        `find` locates a field's value from its name. Braces around anything but a name stay as they are, so JSON in a
        text needs no escaping.
        """
        if not isinstance(template, str):
            names_and_types = [_split_name_and_type(entry, is_column) for entry in template]
            names, types = zip(*names_and_types, strict=True)
            return cls(tuple((name, find(name)) for name in names), None, types)

        fields = []
        around = [""]
        for piece in _split_template(template, is_column):
            if piece.is_field:
                fields.append((piece.text, find(piece.text)))
                around.append("")
            else:
                around[-1] += piece.text
        return cls(tuple(fields), tuple(around))

    def fill(self, cell_at: Callable[[Source], Cell]) -> str:
        """Return the text for one row, whose cells `cell_at` looks up. The text is empty if every field is blank.

        The cells' text is only ever joined, never parsed as a template.
        """
        cells = [cell_at(source) for _, source in self.fields]
        if cells and all(cell.is_blank for cell in cells):
            return ""

        if self.around is None:
            values = {}
            for (name, _), cell, json_type in zip(self.fields, cells, self.types, strict=True):
                values[name] = _json_value(cell, json_type)
            return json.dumps(values, ensure_ascii=False)

        return self.around[0] + "".join(cell.text() + text for cell, text in zip(cells, self.around[1:], strict=True))


def names_a_column(template: str) -> bool:
    """Return whether a template has a field in braces, or the marker that stands for a row's image."""
    if IMAGE_MARKER in template:
        return True
    pieces = _split_template(template, is_column=lambda name: '"' not in name)
    return any(piece.is_field for piece in pieces)


class _Piece(NamedTuple):
    """A part of a template: a field's name, or literal text."""

    text: str
    is_field: bool = False


def _split_template(template: str, is_column: Callable[[str], bool]) -> Iterator[_Piece]:
    """Yield a template's literal texts and fields in order, with the escapes for braces and line breaks resolved."""
    pattern = rf"\\?\\n|{_FIELD}"
    # JSON closes nested objects with }}, but never opens two at once. So doubled braces are escapes only beside {{.
    if "{{" in template:
        pattern = r"\{\{|\}\}|" + pattern

    position = 0
    for match in re.finditer(pattern, template):
        yield _Piece(template[position : match.start()])
        position = match.end()

        name = (match["field"] or "").strip()
        if name not in ("", "...") and (is_column(name) or _LOOKS_LIKE_A_NAME.fullmatch(name)):
            yield _Piece(name, is_field=True)
        else:
            yield _Piece(_ESCAPES.get(match[0], match[0]))
    yield _Piece(template[position:])


def _split_name_and_type(entry: str, is_column: Callable[[str], bool]) -> tuple[str, str]:
    """Split an entry such as `age:number` into a column's name and a JSON type. The type is "" if none is given."""
    name, _, json_type = entry.rpartition(":")
    if json_type in _JSON_TYPES and not is_column(entry):
        return name, json_type
    return entry, ""


def _json_value(cell: Cell, json_type: str) -> object:
    """Return a cell's value as `json_type`, or as the file has it if no type is named. A typed blank is None."""
    if not json_type:
        return _json_value_as_stored(cell)
    if cell.is_blank:
        return None
    if json_type == "number":
        return _json_number(cell)
    if json_type == "boolean":
        return cell.verdict()
    if json_type == "json":
        return json.loads(cell.decoded().json())
    return cell.text().strip()


def _json_value_as_stored(cell: Cell) -> object:
    """Return a cell's value with the type that its file gave it. Text that spells a number stays text, with a note."""
    if isinstance(cell.value, bool | int | float | list | dict) and (cell.value == [] or not cell.is_blank):
        return json.loads(cell.json())
    if cell.is_blank and not isinstance(cell.value, str):
        return None

    text = cell.text().strip()
    if _NUMBER.fullmatch(text):
        cell.note(f"has numbers, which are learnt as JSON strings. {cell.column}:number makes them numbers")
    return text


def _json_number(cell: Cell) -> int | float:
    """Return the int or float in a cell, or raise `BrokenRow`. A spreadsheet's display format is ignored."""
    text = f"{cell.value.number:.15g}" if isinstance(cell.value, ShownNumber) else cell.text().strip()
    number = _NUMBER.fullmatch(text)
    if number is None:
        raise cell.error("is not a plain number such as 1234.5", "Write it that way, or leave :number out.")
    if number["rest"]:
        return float(text)
    return int(text)
