"""Make an example of a row for one recipe, and report which of the row's cells are left over."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from recipes.core.config import DatasetConfig
from recipes.core.rows import Row, RowKind
from recipes.data.examples import BrokenRow, Example, Remark, Remarks, UselessRow, images_in
from recipes.data.formats.cells import is_blank
from recipes.data.formats.columns import NO_TEXT, Cells, field_of, kept_columns
from recipes.data.formats.definitions import TEXT
from recipes.data.formats.detection import CAPTIONS, Reading, detect
from recipes.data.formats.images import find_image_column, possible_image_columns, with_images
from recipes.data.formats.messages import is_message_with_known_role
from recipes.data.formats.unknown_format import explain_unknown_format

_NO_QUESTION = Remark("the question is empty, so the image is the whole prompt", is_warning=True)


class Interpreted(NamedTuple):
    """What was made of one row."""

    example: Example
    beside_tokens: Row  # further columns that the kind of row stores with the tokens
    unused: dict[Any, Any]  # the cells that no field took


class Interpreter:
    """Turns the rows of one source into examples for one kind of row."""

    def __init__(self, config: DatasetConfig, rows: RowKind, *, has_images: bool = False) -> None:
        self._config = config
        self._rows = rows
        self._has_images = has_images
        self._detect = functools.lru_cache(1024)(functools.partial(detect, config=config, rows=rows))
        self._user_named_label = "label" in map(field_of, config.columns)
        # The last message about columns that fit no format, so that all rows with those columns get the same one.
        self._last_explanation: dict[tuple[Any, ...], str] = {}

    def detect_format(self, row: Mapping[Any, Any]) -> Reading:
        """Return the format and the columns to read a row by. Raise `BrokenRow` if the recipe cannot use the row."""
        names = tuple(row)
        reading = self._detect(names, image_column=find_image_column(row))
        if reading is None:
            if names not in self._last_explanation:
                self._last_explanation = {names: explain_unknown_format(row, self._config, self._rows)}
            raise BrokenRow(self._last_explanation[names])

        refusal = self._rows.refusal(reading.format, reading.columns)
        if refusal:
            raise BrokenRow(f"it is in the {reading.name} format, but {refusal}")
        if reading.format.name == TEXT.name and is_message_with_known_role(row) and self._config.format == "auto":
            raise BrokenRow(
                'it is one message. Gather each conversation into a row, as in {"messages": [...]}, '
                "or train on the texts alone with dataset.format=text."
            )

        if reading.name == CAPTIONS and is_blank(row[reading.columns["images"].name]):
            return self._detect_from_filled_cells(row, may_be_text=True) or reading
        is_field_blank = [all(is_blank(row[name]) for name in columns) for columns in reading.needed_columns]
        if any(is_field_blank):
            return self._detect_from_filled_cells(row, may_be_text=all(is_field_blank)) or reading
        return reading

    def build_example(self, row: Mapping[Any, Any], reading: Reading, remarks: Remarks, used: set[Any]) -> Interpreted:
        """Build a row's example, and add the names of the columns that were read to `used`.

        Raise `UselessRow` for a row that `dataset.keep`, a bad label or a weight of 0 leaves out.
        """
        cells = Cells(row, reading.columns, remarks)
        try:
            cells.used |= self._check_keep_filter(row, used)
            if "label" in cells:
                self._check_label(cells, reading)
            if "weight" in cells:
                _check_weight(cells)
            example = with_images(reading.format.build(cells), cells, ignore_column=self._config.images == "ignore")
            beside_tokens = self._rows.beside_tokens(example, cells)
        except (BrokenRow, UselessRow):
            for column in reading.columns.values():
                used.update(column.names)
            raise

        if self._rows.hands_columns_on:
            used.update(row)
        else:
            used.update(cells.used)
        unused = {name: value for name, value in row.items() if name not in cells.used}

        if self._has_images:
            if images_in(example) and _has_blank_question(cells, reading):
                remarks.append(_NO_QUESTION)
            if "images" not in reading.columns:
                remarks.extend(_warnings_of_missed_images(unused))
        return Interpreted(example, beside_tokens, unused)

    def _detect_from_filled_cells(self, row: Mapping[Any, Any], *, may_be_text: bool) -> Reading | None:
        """Detect a row's format from its non-blank cells alone. Return None if no format that the recipe takes fits.

        A table that was merged from several has blanks where a row's own format has no such column. Plain text and
        captions count only if `may_be_text`.
        """
        filled_columns = tuple(name for name, value in row.items() if not is_blank(value))
        try:
            reading = self._detect(filled_columns, image_column=find_image_column(row))
        except BrokenRow:
            return None

        if reading is None or self._rows.refusal(reading.format, reading.columns):
            return None
        if not may_be_text and reading.name in (TEXT.name, CAPTIONS):
            return None
        return reading

    def _check_keep_filter(self, row: Mapping[Any, Any], used: set[Any]) -> set[Any]:
        """Raise `UselessRow` if `dataset.keep` leaves the row out. Return the columns read, and add them to `used`."""
        if not self._config.keep:
            return set()

        cells = Cells(row, kept_columns(row, self._config.keep), [])
        for name, kept_values in self._config.keep.items():
            text = cells[name].text().strip().lower()
            used |= cells.used
            if text not in (str(value).lower() for value in kept_values):
                raise UselessRow(f"dataset.keep leaves out its {name}")
        return cells.used

    def _check_label(self, cells: Cells, reading: Reading) -> None:
        """Raise `UselessRow` if the row's label marks it as a bad example, as unpaired preference data does."""
        if reading.format.name == TEXT.name or reading.format.is_pair or self._rows.reads_label:
            return
        # A label of 0 or "no" may be a class, so it marks a bad example only where the user says so.
        is_a_verdict = self._user_named_label or str(cells.peek("label").value).strip().lower() in ("true", "false")
        if not is_a_verdict:
            return

        label = cells["label"]
        if not label.is_blank and not label.verdict():
            raise UselessRow(f"its {label.column} is {label.text().strip().lower()}")


def _check_weight(cells: Cells) -> None:
    """Raise `UselessRow` if the row's weight is 0, and warn of a weight other than 1. Some tools weigh whole rows."""
    weight = cells.peek("weight").number()
    if weight is None:
        return

    cell = cells["weight"]  # only a column of numbers counts as used
    if weight == 0:
        raise UselessRow(f"its {cell.column} is 0")
    if weight != 1:
        cell.note("has values other than 0 and 1, which count as 1", is_warning=True)


def _has_blank_question(cells: Cells, reading: Reading) -> bool:
    """Return whether the rows have a column for the question, which this row leaves blank."""
    has_column = "prompt" in reading.format.needs and reading.columns["prompt"].template != NO_TEXT
    return has_column and cells.peek("prompt").is_blank


def _warnings_of_missed_images(unused: Mapping[Any, Any]) -> Remarks:
    """Return a warning for each filled column, such as `filename`, that was not recognised as an image."""
    return [
        Remark(f"{name} does not look like an image, so the row is learnt without one", is_warning=True)
        for name in possible_image_columns(tuple(unused))
        if not is_blank(unused[name])
    ]
