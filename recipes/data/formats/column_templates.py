"""A prompt or a reply that is built from a row's columns: `dataset.prompt` and `dataset.completion`."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from recipes.data.formats.cells import Cell
from recipes.data.formats.json_values import JSON_TYPES, json_value

Source = TypeVar("Source")  # where in a row a field's value is

IMAGE_MARKER = "<image>"
_FIELD = r"\{(?P<field>[^{}\n]+)\}"
_ESCAPES = {"{{": "{", "}}": "}", r"\n": "\n", r"\\n": r"\n"}
_LIKE_A_NAME = re.compile(r"[\w .-]+|\w+[:!][^\s\"']+")  # the second is Python's way to format, which we lack


@dataclass(frozen=True)
class ColumnTemplate(Generic[Source]):
    fields: tuple[tuple[str, Source], ...]
    around: tuple[str, ...] | None  # the text before, between and after them; None makes a JSON object
    types: tuple[str, ...] = ()  # of that object's values. "" leaves a cell as it is

    @classmethod
    def parse(
        cls, template: str | Sequence[str], find: Callable[[str], Source], is_column: Callable[[str], bool]
    ) -> ColumnTemplate[Source]:
        """Braces around anything but a name stay as they are, so JSON needs no escaping."""
        if not isinstance(template, str):
            names, types = zip(*(_name_and_type(entry, is_column) for entry in template), strict=True)
            return cls(tuple((name, find(name)) for name in names), None, types)
        fields, around = [], [""]
        for is_field, text in _pieces(template, is_column):
            if is_field:
                fields.append((text, find(text)))
                around.append("")
            else:
                around[-1] += text
        return cls(tuple(fields), tuple(around))

    def fill(self, cell_at: Callable[[Source], Cell]) -> str:
        """Empty if every field is. The cells' text is only ever joined, never parsed."""
        cells = [cell_at(source) for _, source in self.fields]
        if cells and all(cell.is_blank for cell in cells):
            return ""
        if self.around is None:
            values = map(json_value, cells, self.types)
            return json.dumps(dict(zip((name for name, _ in self.fields), values, strict=True)), ensure_ascii=False)
        return self.around[0] + "".join(cell.text() + text for cell, text in zip(cells, self.around[1:], strict=True))


def names_a_column(template: str) -> bool:
    """The marker stands for a row's image."""
    return IMAGE_MARKER in template or any(is_field for is_field, _ in _pieces(template, lambda name: '"' not in name))


def _pieces(template: str, is_column: Callable[[str], bool]) -> Iterator[tuple[bool, str]]:
    # JSON closes nested objects with }}, but never opens two at once.
    braces = r"\{\{|\}\}|" * ("{{" in template)
    at = 0
    for match in re.finditer(rf"{braces}\\?\\n|{_FIELD}", template):
        yield False, template[at : match.start()]
        name, at = (match["field"] or "").strip(), match.end()
        is_field = bool(name) and (is_column(name) or bool(_LIKE_A_NAME.fullmatch(name))) and name != "..."
        yield is_field, name if is_field else _ESCAPES.get(match[0], match[0])
    yield False, template[at:]


def _name_and_type(entry: str, is_column: Callable[[str], bool]) -> tuple[str, str]:
    """Part an entry such as `age:number`."""
    name, _, json_type = entry.rpartition(":")
    if json_type in JSON_TYPES and not is_column(entry):
        return (name, json_type)
    return (entry, "")
