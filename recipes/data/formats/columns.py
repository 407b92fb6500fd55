"""Our fields, and the column names that mean them."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from recipes.core.errors import did_you_mean
from recipes.data.examples import BrokenRow, Remarks
from recipes.data.formats.cells import Cell
from recipes.data.formats.column_templates import IMAGE_MARKER, ColumnTemplate

_REPLIES = "completion output response solution answer reply target targets outputs output_text assistant generation"


def _sides(word: str) -> str:
    """The names of one side of a pair, such as rejected_answer."""
    return " ".join(f"{word}_{name} {name}_{word}" for name in ("response", *_REPLIES.split(), "messages", "text"))


# The likeliest name comes first. A name that two fields share goes to the first that has no better one.
FIELDS = {
    field: tuple(names.split())
    for field, names in {
        "messages": "messages conversations conversation contents dialog chat",
        "prompt": "prompt instruction question query problem input inputs input_text user human",
        "context": "input context article",
        "completion": f"{_REPLIES} ground_truth",
        "reasoning": "reasoning reasoning_content thinking cot complex_cot",
        "chosen": f"chosen response_j preferred_output {_sides('chosen')} preferred",
        "rejected": f"rejected response_k non_preferred_output {_sides('rejected')} dispreferred",
        "scored": "completions",
        "text": "text content document sentence",
        "system": "system system_prompt system_message system_instruction instructions",
        "history": "history chat_history",
        "tools": "tools functions tool_config",
        "template_arguments": "chat_template_kwargs",
        "enable_thinking": "enable_thinking",
        "images": "images image image_url image_urls image_path image_paths image_file",
        "caption": "caption",
        "recordings": "audio audios video videos",
        "segments": "segments",
        "input_ids": "input_ids",
        "labels": "labels",
        "attention_mask": "attention_mask",
        "completion_mask": "completion_mask loss_mask",
        "assistant_masks": "assistant_masks assistant_mask",
        "prompt_ids": "prompt_ids prompt_input_ids",
        "chosen_ids": "chosen_ids chosen_input_ids",
        "rejected_ids": "rejected_ids rejected_input_ids",
        "label_name": "label_text label_name",
        "label": "label kto_tag",
        "category": "category class sentiment intent intents",
        "weight": "weight sample_weight loss_weight",
    }.items()
}


class Column(NamedTuple):
    name: Any
    inside: tuple[str, ...] = ()  # the keys that lead into it, as in answers.text.0
    template: ColumnTemplate[Column] | None = None  # if it is built from several, of which `name` is the first
    is_class: bool = False  # taken for the reply, as the row has no other

    @property
    def names(self) -> list[Any]:
        return [source.name for _, source in self.template.fields] if self.template else [self.name]

    @property
    def path(self) -> str:
        """As a setting would name it."""
        return ".".join([str(self.name), *self.inside])


NO_TEXT = ColumnTemplate[Column]((), ("",))  # the prompt of a row that has only an image for one


class Cells:
    """A row's values by our fields' names. It remembers which columns were looked at."""

    def __init__(self, values: Mapping[Any, Any], columns: Mapping[str, Column], remarks: Remarks) -> None:
        self.whole_row, self._columns, self._remarks = values, columns, remarks
        self.used: set[Any] = set()

    def __contains__(self, field: str) -> bool:
        return field in self._columns

    def __getitem__(self, field: str) -> Cell:
        if field in self._columns:
            self.used.update(self._columns[field].names)
        return self.peek(field)

    def peek(self, field: str) -> Cell:
        """The field's cell, without counting its column as used."""
        if field not in self._columns:
            return Cell(None, field, self._remarks)
        column = self._columns[field]
        if column.template:
            name = str(column.name) if column.template == NO_TEXT else f"dataset.{field}"
            return Cell(column.template.fill(functools.partial(self._cell, field)), name, self._remarks)
        return self._cell(field, column)

    def is_class(self, field: str) -> bool:
        return self._columns[field].is_class

    def _cell(self, field: str, column: Column) -> Cell:
        cell = Cell(self.whole_row[column.name], str(column.name), self._remarks)
        for key in column.inside:
            cell = _inside(cell.decoded(), key, asks=field in ("prompt", "text"))
        return cell


@functools.lru_cache(4096)
def plain_name(column: object) -> str:
    """The same for `System Prompt`, `system_prompt` and `systemPrompt`."""
    return re.sub(r"[\s_\ufeff-]", "", str(column)).lower()


_PLAIN_FIELDS = {field: tuple(map(plain_name, names)) for field, names in FIELDS.items()}


@functools.lru_cache(4096)
def field_of(name: str) -> str | None:
    """People also map by a familiar column's name, as in {instruction:ask,input:passage}."""
    if name in FIELDS or name == "input":
        return "context" if name == "input" else name
    return next((field for field, names in _PLAIN_FIELDS.items() if plain_name(name) in names), None)


def match_columns(
    names: Iterable[Any], mapping: Mapping[str, str], templates: Mapping[str, str | list[str]] | None = None
) -> dict[str, Column]:
    """Our fields with their columns: those that the user mapped or built, and then those with a known name."""
    names = list(names)
    free = {plain_name(name): name for name in reversed(names)}
    found = {
        field_of(field) or field: _named(f"dataset.columns.{field}=", names, free, wanted)
        for field, wanted in mapping.items()
    }
    for field, text in (templates or {}).items():
        find = functools.partial(_named, f"dataset.{field}'s field ", names, free)
        template = ColumnTemplate.parse(text, find, lambda name: plain_name(name) in free)
        if not template.fields and IMAGE_MARKER not in text:
            raise BrokenRow(f"dataset.{field} names none of its columns: {', '.join(map(str, names))}.")
        found[field] = Column(template.fields[0][1].name if template.fields else text, template=template)
    for name in (name for column in found.values() for name in column.names):
        free.pop(plain_name(name), None)
    for field, aliases in _PLAIN_FIELDS.items():
        is_settled = field in found or (field == "context" and "prompt" in (templates or ()))
        if not is_settled and (alias := next((alias for alias in aliases if alias in free), None)):
            found[field] = Column(free.pop(alias))
    return found


def kept_columns(names: Iterable[Any], kept: Iterable[str]) -> dict[str, Column]:
    """The columns that `dataset.keep` names."""
    names = list(names)
    by_plain_name = {plain_name(name): name for name in names}
    return {wanted: _named("dataset.keep's column ", names, by_plain_name, wanted) for wanted in kept}


def _named(setting: str, names: list[Any], by_plain_name: Mapping[str, Any], wanted: str) -> Column:
    first, *inside = wanted.split(".")
    for name, keys in ((wanted, []), (first, inside)):
        if name in names or plain_name(name) in by_plain_name:
            return Column(name if name in names else by_plain_name[plain_name(name)], tuple(keys))
    raise BrokenRow(
        f"{setting}{wanted} is not among its columns: {', '.join(map(str, names))}."
        + did_you_mean(wanted, map(str, names))
    )


def _inside(cell: Cell, key: str, *, asks: bool) -> Cell:
    """`asks` says that the key leads to a question. Several answers are alike, but each question should be a row."""
    if isinstance(cell.value, list) and re.fullmatch(r"-?\d+", key):
        if asks and cell.value[1:] and not any(isinstance(item, Mapping) and "role" in item for item in cell.value):
            flatten = "To learn from each, flatten the rows with dataset.explode"
            cell.note(f"has several items in a list, of which only one is read. {flatten}", is_warning=True)
        return cell.holding(next(iter(cell.value[int(key) :]), None), f"[{key}]")
    if cell.is_blank or (isinstance(cell.value, Mapping) and key in cell.value):
        return cell.at(key)
    raise cell.broken(f"has nothing under {key}", "Check dataset.columns.")
