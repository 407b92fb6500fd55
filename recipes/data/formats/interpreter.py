"""Makes an example of a row for one recipe, and remarks on whatever of the row is left over."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from recipes.core.config import DatasetConfig
from recipes.core.rows import Row, RowKind
from recipes.data.examples import BrokenRow, Example, Remark, Remarks, UselessRow, images_in
from recipes.data.formats.advice import unknown_shape
from recipes.data.formats.cells import is_blank
from recipes.data.formats.columns import NO_TEXT, Cells, field_of, kept_columns
from recipes.data.formats.definitions import TEXT
from recipes.data.formats.detection import CAPTIONS, Reading, detect
from recipes.data.formats.images import doubtful_columns, image_column, with_images
from recipes.data.formats.messages import is_known_message

_NO_QUESTION = Remark("the question is empty, so the image is the whole prompt", is_warning=True)


class Interpreted(NamedTuple):
    example: Example
    beside_tokens: Row  # what its kind keeps
    unused: dict[Any, Any]  # the cells that no field took


class Interpreter:
    def __init__(self, config: DatasetConfig, rows: RowKind, *, has_images: bool = False) -> None:
        self._config, self._rows, self._has_images = config, rows, has_images
        self._detect = functools.lru_cache(1024)(functools.partial(detect, config=config, rows=rows))
        self._names_label = "label" in map(field_of, config.columns)
        self._unknown: dict[tuple[Any, ...], str] = {}  # by a row's columns, so that all such rows are told alike

    def reading(self, row: Mapping[Any, Any]) -> Reading:
        reading = self._detect(tuple(row), images=image_column(row))
        if reading is None:
            if tuple(row) not in self._unknown:
                self._unknown = {tuple(row): str(unknown_shape(row, self._config, self._rows))}
            raise BrokenRow(self._unknown[tuple(row)])
        refusal = self._rows.refusal(reading.format, reading.columns)
        if refusal:
            raise BrokenRow(f"it is in the {reading.name} format, but {refusal}")
        if reading.format.name == TEXT.name and is_known_message(row) and self._config.format == "auto":
            raise BrokenRow(
                'it is one message. Gather each conversation into a row, as in {"messages": [...]}, '
                "or train on the texts alone with dataset.format=text."
            )
        if reading.name == CAPTIONS and is_blank(row[reading.columns["images"].name]):
            return self._by_filled_cells(row, may_be_text=True) or reading
        blank = [all(is_blank(row[name]) for name in names) for names in reading.needed_columns]
        if not any(blank):
            return reading
        return self._by_filled_cells(row, may_be_text=all(blank)) or reading

    def example(self, row: Mapping[Any, Any], reading: Reading, remarks: Remarks, used: set[Any]) -> Interpreted:
        """Add the columns that it reads to `used`."""
        cells = Cells(row, reading.columns, remarks)
        try:
            cells.used |= self._check_kept(row, used)
            self._check_wanted(cells, reading)
            example = with_images(reading.format.build(cells), cells, ignores=self._config.images == "ignore")
            beside = self._rows.beside_tokens(example, cells)
        except (BrokenRow, UselessRow):
            used.update(name for column in reading.columns.values() for name in column.names)
            raise
        used.update(row if self._rows.hands_columns_on else cells.used)
        unused = {name: value for name, value in row.items() if name not in cells.used}
        if self._has_images:
            if images_in(example) and _lacks_its_question(cells, reading):
                remarks.append(_NO_QUESTION)
            remarks.extend(_beside_images(unused, reading))
        return Interpreted(example, beside, unused)

    def _by_filled_cells(self, row: Mapping[Any, Any], *, may_be_text: bool) -> Reading | None:
        """A table that was merged from several has blanks where a row's own format has no such column."""
        try:
            filled = tuple(name for name, value in row.items() if not is_blank(value))
            other = self._detect(filled, images=image_column(row))
        except BrokenRow:
            return None
        suits = (
            other
            and not self._rows.refusal(other.format, other.columns)
            and (may_be_text or other.name not in (TEXT.name, CAPTIONS))
        )
        return other if suits else None

    def _check_kept(self, row: Mapping[Any, Any], used: set[Any]) -> set[Any]:
        """Drop a row that `dataset.keep` does not keep. Return the columns that decide it, and add them to `used`."""
        if not self._config.keep:
            return set()
        cells = Cells(row, kept_columns(row, self._config.keep), [])
        for name, values in self._config.keep.items():
            is_kept = cells[name].text().strip().lower() in (str(value).lower() for value in values)
            used |= cells.used
            if not is_kept:
                raise UselessRow(f"dataset.keep leaves out its {name}")
        return cells.used

    def _check_wanted(self, cells: Cells, reading: Reading) -> None:
        """Unpaired preference data marks its bad examples, and some tools weigh whole rows."""
        if (
            "label" in cells
            and reading.format.name != TEXT.name
            and not (reading.format.is_pair or self._rows.reads_label)
        ):
            # A label of 0 or "no" may be a class, so it marks a bad example only where the user says so.
            is_a_verdict = self._names_label or str(cells.peek("label").value).strip().lower() in ("true", "false")
            if is_a_verdict and not cells["label"].is_blank and not cells["label"].verdict():
                raise UselessRow(f"its {cells['label'].column} is {cells['label'].text().strip().lower()}")
        if "weight" in cells and (weight := cells.peek("weight").number()) is not None:
            if cells["weight"].number() == 0:
                raise UselessRow(f"its {cells['weight'].column} is 0")
            if weight != 1:
                cells["weight"].note("has values other than 0 and 1, which count as 1", is_warning=True)


def _lacks_its_question(cells: Cells, reading: Reading) -> bool:
    has_column = "prompt" in reading.format.needs and reading.columns["prompt"].template != NO_TEXT
    return has_column and cells.peek("prompt").is_blank


def _beside_images(unused: Mapping[Any, Any], reading: Reading) -> Iterator[Remark]:
    for name in doubtful_columns(tuple(unused)) if "images" not in reading.columns else ():
        if not is_blank(unused[name]):
            yield Remark(f"{name} does not look like an image, so the row is learnt without one", is_warning=True)
