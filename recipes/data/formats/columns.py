"""Match a row's columns to fields. A field is our name for a part of an example, such as `prompt` or `chosen`."""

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


def _names_of_side(side: str) -> str:
    """Return the space-separated column names for one side of a pair, such as `rejected_answer`."""
    return " ".join(f"{side}_{name} {name}_{side}" for name in ("response", *_REPLIES.split(), "messages", "text"))


# The column names that mean each field, with the likeliest first. A name that two fields share goes to the first
# field that finds no likelier column.
_COLUMN_NAMES = {
    "messages": "messages conversations conversation contents dialog chat",
    "prompt": "prompt instruction question query problem input inputs input_text user human",
    "context": "input context article",
    "completion": f"{_REPLIES} ground_truth",
    "reasoning": "reasoning reasoning_content thinking cot complex_cot",
    "chosen": f"chosen response_j preferred_output {_names_of_side('chosen')} preferred",
    "rejected": f"rejected response_k non_preferred_output {_names_of_side('rejected')} dispreferred",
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
}
FIELDS = {field: tuple(names.split()) for field, names in _COLUMN_NAMES.items()}


class Column(NamedTuple):
    """Where a row keeps a field's value: in a column, inside a column, or in several that a template joins."""

    name: Any  # with a template, the first of its columns
    inner_keys: tuple[str, ...] = ()  # the keys that lead into the column: text and 0 for answers.text.0
    template: ColumnTemplate[Column] | None = None
    is_class: bool = False  # the column holds a class label, which serves as the reply since the row has no other

    @property
    def names(self) -> list[Any]:
        """The names of all the row's columns that the value is made of."""
        if self.template:
            return [source.name for _, source in self.template.fields]
        return [self.name]

    @property
    def path(self) -> str:
        """The column as a setting would name it, such as `answers.text.0`."""
        return ".".join([str(self.name), *self.inner_keys])


NO_TEXT = ColumnTemplate[Column]((), ("",))  # the empty prompt of a row whose image is its whole question


class Cells:
    """A row's cells, looked up by field. `used` collects the names of the columns that were read."""

    def __init__(self, values: Mapping[Any, Any], columns: Mapping[str, Column], remarks: Remarks) -> None:
        self.whole_row = values
        self.used: set[Any] = set()
        self._columns = columns
        self._remarks = remarks

    def __contains__(self, field: str) -> bool:
        return field in self._columns

    def __getitem__(self, field: str) -> Cell:
        """Return a field's cell and count its columns as used. The cell holds None if the row lacks the field."""
        if field in self._columns:
            self.used.update(self._columns[field].names)
        return self.peek(field)

    def peek(self, field: str) -> Cell:
        """Return a field's cell without counting its columns as used."""
        if field not in self._columns:
            return Cell(None, field, self._remarks)

        column = self._columns[field]
        if not column.template:
            return self._read(field, column)

        text = column.template.fill(functools.partial(self._read, field))
        if column.template == NO_TEXT:
            return Cell(text, str(column.name), self._remarks)
        return Cell(text, f"dataset.{field}", self._remarks)

    def is_class(self, field: str) -> bool:
        """Return whether the field is read from a column of class labels."""
        return self._columns[field].is_class

    def _read(self, field: str, column: Column) -> Cell:
        """Return the cell that `column` points at, following its inner keys."""
        cell = Cell(self.whole_row[column.name], str(column.name), self._remarks)
        for key in column.inner_keys:
            cell = _inner_cell(cell.decoded(), key, is_question=field in ("prompt", "text"))
        return cell


@functools.lru_cache(4096)
def plain_name(column: object) -> str:
    """Return a name in lower case without separators, so that `System Prompt` and `system_prompt` compare equal."""
    return re.sub(r"[\s_\ufeff-]", "", str(column)).lower()


_PLAIN_NAMES_BY_FIELD = {field: tuple(map(plain_name, names)) for field, names in FIELDS.items()}


@functools.lru_cache(4096)
def field_of(name: str) -> str | None:
    """Return the field that `name` means, or None. The name may be a field's own or a familiar column's.

    People use both in `dataset.columns`, as in {instruction:ask,input:passage}.
    """
    if name == "input":
        return "context"
    if name in FIELDS:
        return name
    for field, names in _PLAIN_NAMES_BY_FIELD.items():
        if plain_name(name) in names:
            return field
    return None


def match_columns(
    names: Iterable[Any], mapping: Mapping[str, str], templates: Mapping[str, str | list[str]] | None = None
) -> dict[str, Column]:
    """Return the column of each field that a row with these column names has.

    The user's `mapping` (`dataset.columns`) and `templates` (`dataset.prompt`, `dataset.completion`) come first. The
    columns that are left are matched by their names.
    """
    names = list(names)
    templates = templates or {}
    unclaimed = {plain_name(name): name for name in reversed(names)}  # of two names that are alike, the first counts

    found = {}
    for field, wanted in mapping.items():
        found[field_of(field) or field] = _find_column(f"dataset.columns.{field}=", names, unclaimed, wanted)
    for field, template in templates.items():
        found[field] = _templated_column(field, template, names, unclaimed)
    for column in found.values():
        for name in column.names:
            unclaimed.pop(plain_name(name), None)

    for field, aliases in _PLAIN_NAMES_BY_FIELD.items():
        if field in found or (field == "context" and "prompt" in templates):
            continue
        for alias in aliases:
            if alias in unclaimed:
                found[field] = Column(unclaimed.pop(alias))
                break
    return found


def kept_columns(names: Iterable[Any], kept: Iterable[str]) -> dict[str, Column]:
    """Return the column for each key of `dataset.keep`, or raise `BrokenRow` if the row lacks one."""
    names = list(names)
    by_plain_name = {plain_name(name): name for name in names}
    return {wanted: _find_column("dataset.keep's column ", names, by_plain_name, wanted) for wanted in kept}


def _templated_column(field: str, text: str | list[str], names: list[Any], by_plain_name: Mapping[str, Any]) -> Column:
    """Parse `dataset.prompt` or `dataset.completion` against a row's column names, and return it as a `Column`."""
    find = functools.partial(_find_column, f"dataset.{field}'s field ", names, by_plain_name)
    template = ColumnTemplate.parse(text, find, lambda name: plain_name(name) in by_plain_name)
    if template.fields:
        _, first_column = template.fields[0]
        return Column(first_column.name, template=template)
    if IMAGE_MARKER not in text:
        raise BrokenRow(f"dataset.{field} names none of its columns: {', '.join(map(str, names))}.")
    return Column(text, template=template)


def _find_column(setting: str, names: list[Any], by_plain_name: Mapping[str, Any], wanted: str) -> Column:
    """Return the column that the user calls `wanted`, or raise a `BrokenRow` whose message opens with `setting`.

    A dotted name is tried as a whole first, and then as a path into a column, such as `answers.text.0`.
    """
    first, *inner_keys = wanted.split(".")
    for name, keys in ((wanted, ()), (first, tuple(inner_keys))):
        if name in names:
            return Column(name, keys)
        if plain_name(name) in by_plain_name:
            return Column(by_plain_name[plain_name(name)], keys)

    hint = did_you_mean(wanted, map(str, names))
    raise BrokenRow(f"{setting}{wanted} is not among its columns: {', '.join(map(str, names))}.{hint}")


def _inner_cell(cell: Cell, key: str, *, is_question: bool) -> Cell:
    """Return the item of a list, or the value of an object, that `key` names. An index past the end gives a blank.

    Picking one of several questions is a warning, since each should be a row. Several answers are usually alike.
    """
    if isinstance(cell.value, list) and re.fullmatch(r"-?\d+", key):
        if is_question and len(cell.value) > 1:
            is_a_chat = any(isinstance(item, Mapping) and "role" in item for item in cell.value)
            if not is_a_chat:
                fix = "To learn from each, flatten the rows with dataset.explode"
                cell.note(f"has several items in a list, of which only one is read. {fix}", is_warning=True)
        from_index_on = cell.value[int(key) :]
        item = from_index_on[0] if from_index_on else None
        return cell.with_value(item, f"[{key}]")

    if cell.is_blank or (isinstance(cell.value, Mapping) and key in cell.value):
        return cell.at(key)
    raise cell.error(f"has nothing under {key}", "Check dataset.columns.")
