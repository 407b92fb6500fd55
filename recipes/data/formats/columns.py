"""Our fields, and the column names that mean them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from recipes.core.errors import did_you_mean
from recipes.data.examples import BrokenRow, Remarks
from recipes.data.formats.cells import Cell

# The likeliest name comes first. A name that two fields share goes to the first that has no better one.
FIELDS = {
    field: tuple(names.split())
    for field, names in {
        "messages": "messages conversations conversation contents dialog chat",
        "prompt": "prompt instruction question query problem input inputs input_text user human",
        "context": "input context",
        "completion": "completion output response solution answer reply target targets outputs output_text assistant",
        "reasoning": "reasoning reasoning_content thinking cot complex_cot",
        "chosen": "chosen response_j preferred_output chosen_response response_chosen preferred",
        "rejected": "rejected response_k non_preferred_output rejected_response response_rejected dispreferred",
        "text": "text content document",
        "system": "system system_prompt system_message system_instruction",
        "history": "history chat_history",
        "tools": "tools functions tool_config",
        "template_arguments": "chat_template_kwargs",
        "segments": "segments",
        "input_ids": "input_ids",
        "labels": "labels",
        "attention_mask": "attention_mask",
        "completion_mask": "completion_mask loss_mask",
        "assistant_masks": "assistant_masks assistant_mask",
        "prompt_ids": "prompt_ids prompt_input_ids",
        "chosen_ids": "chosen_ids chosen_input_ids",
        "rejected_ids": "rejected_ids rejected_input_ids",
        "label": "label kto_tag",
        "weight": "weight sample_weight loss_weight",
    }.items()
}


class Column(NamedTuple):
    name: Any
    inside: tuple[str, ...] = ()  # the keys that lead into it, as in answers.text.0


class Cells:
    """A row's values by our fields' names. It remembers which columns were looked at."""

    def __init__(self, values: Mapping[Any, Any], columns: Mapping[str, Column], remarks: Remarks) -> None:
        self._values, self._columns, self._remarks = values, columns, remarks
        self.used: set[Any] = set()

    def __contains__(self, field: str) -> bool:
        return field in self._columns

    def __getitem__(self, field: str) -> Cell:
        if field in self._columns:
            self.used.add(self._columns[field].name)
        return self.peek(field)

    def peek(self, field: str) -> Cell:
        """The field's cell, without counting its column as used."""
        if field not in self._columns:
            return Cell(None, field, self._remarks)
        name, inside = self._columns[field]
        cell = Cell(self._values[name], str(name), self._remarks)
        for key in inside:
            cell = _inside(cell.decoded(), key)
        return cell


def plain_name(column: object) -> str:
    """The same for `System Prompt`, `system_prompt` and `systemPrompt`."""
    return re.sub(r"[\s_\ufeff-]", "", str(column)).lower()


_PLAIN_FIELDS = {field: tuple(map(plain_name, names)) for field, names in FIELDS.items()}


def field_of(name: str) -> str | None:
    """People also map by a familiar column's name, as in {instruction:ask,input:passage}."""
    if name in FIELDS or name == "input":
        return "context" if name == "input" else name
    return next((field for field, names in _PLAIN_FIELDS.items() if plain_name(name) in names), None)


def match_columns(names: Iterable[Any], mapping: Mapping[str, str]) -> dict[str, Column]:
    """Our fields with their columns: those that the user mapped, and then those with a known name."""
    names = list(names)
    free = {plain_name(name): name for name in reversed(names)}
    found = {field_of(field) or field: _mapped(field, wanted, names, free) for field, wanted in mapping.items()}
    for column in found.values():
        free.pop(plain_name(column.name), None)
    for field, aliases in _PLAIN_FIELDS.items():
        if field not in found and (alias := next((alias for alias in aliases if alias in free), None)):
            found[field] = Column(free.pop(alias))
    return found


def _mapped(field: str, wanted: str, names: list[Any], by_plain_name: Mapping[str, Any]) -> Column:
    first, *inside = wanted.split(".")
    for name, keys in ((wanted, []), (first, inside)):
        if name in names or plain_name(name) in by_plain_name:
            return Column(name if name in names else by_plain_name[plain_name(name)], tuple(keys))
    raise BrokenRow(
        f"dataset.columns.{field}={wanted} is not among its columns: {', '.join(map(str, names))}."
        + did_you_mean(wanted, map(str, names))
    )


def _inside(cell: Cell, key: str) -> Cell:
    if isinstance(cell.value, list) and re.fullmatch(r"-?\d+", key):
        return cell.holding(next(iter(cell.value[int(key) :]), None), f"[{key}]")
    if cell.is_blank or (isinstance(cell.value, Mapping) and key in cell.value):
        return cell.at(key)
    raise cell.broken(f"has nothing under {key}", "Check dataset.columns.")
