"""Makes an example of a row for one recipe, and remarks on whatever of the row is left over."""

from __future__ import annotations

import functools
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from recipes.core.config import DatasetConfig
from recipes.core.rows import Row, RowKind
from recipes.data.examples import (
    BrokenRow,
    Chat,
    Example,
    Pair,
    Remark,
    Remarks,
    TextPair,
    Tokens,
    UselessRow,
    images_in,
)
from recipes.data.formats.cells import is_blank
from recipes.data.formats.columns import FIELDS, NO_TEXT, Cells, plain_name
from recipes.data.formats.definitions import TEXT
from recipes.data.formats.detection import CAPTIONS, Reading, detect, unknown_shape
from recipes.data.formats.images import doubtful_columns, image_column, with_images
from recipes.data.formats.messages import is_known_message
from recipes.images.sources import looks_like_an_image

_TO_MAP = "If it should be, name it in dataset.columns, or as a {field} of dataset.prompt"
_IF_IMAGES = "If it has the images to train on, name it in dataset.columns.images"
_NO_QUESTION = Remark("the question is empty, so the image is the whole prompt", is_warning=True)
# Columns that a row's meaning may hang on, with what to do about one that is not used.
_MEANINGFUL = {
    plain_name(name): advice
    for names, advice in (
        *((FIELDS[field], _TO_MAP) for field in ("prompt", "context", "completion", "reasoning", "system", "history")),
        (("tools", "choices", "options", "documents", "passage", "passages", "schema"), _TO_MAP),
        (
            ("a", "option_a", "choice_a", "label", "summary", "translation", "revision", "corrected", "reflection"),
            _TO_MAP,
        ),
        (
            ("train", "loss", "masked", *FIELDS["completion_mask"]),
            "To turn loss off, give the row or the message weight: 0",
        ),
        (FIELDS["recordings"], "Only text and images are trained on"),
        (("position_ids", "seq_lengths"), "Give rows unpacked, with train.packing=true"),
        (("margin",), "Every pair counts alike"),
    )
    for name in names
}


class Interpreter:
    def __init__(self, config: DatasetConfig, rows: RowKind, *, has_images: bool = False) -> None:
        self._config, self._rows, self._has_images = config, rows, has_images
        self._detect = functools.lru_cache(1024)(functools.partial(detect, config=config, rows=rows))

    def reading(self, row: Mapping[Any, Any]) -> Reading:
        reading = self._detect(tuple(row), images=image_column(row))
        if reading is None:
            raise unknown_shape(row, self._config, self._rows)
        if refusal := self._rows.refusal(reading.format, reading.columns):
            raise BrokenRow(f"it is in the {reading.name} format, but {refusal}")
        if reading.format.name == TEXT.name and is_known_message(row) and self._config.format == "auto":
            raise BrokenRow(
                'it is one message. Gather each conversation into a row, as in {"messages": [...]}, '
                "or train on the texts alone with dataset.format=text."
            )
        if reading.name == CAPTIONS and is_blank(row[reading.columns["images"].name]):
            return self._by_filled_cells(row, may_be_text=True) or reading
        needed = filter(None, (reading.columns[field].names for field in reading.format.needs))
        blank = [all(is_blank(row[name]) for name in names) for names in needed]
        return (self._by_filled_cells(row, may_be_text=all(blank)) if any(blank) else None) or reading

    def example(
        self, row: Mapping[Any, Any], reading: Reading, remarks: Remarks, used: set[Any]
    ) -> tuple[Example, Row]:
        """With what its kind keeps beside the tokens. Adds the columns that it reads to `used`."""
        cells = Cells(row, reading.columns, remarks)
        try:
            _check_wanted(cells, reading, self._rows)
            example = with_images(reading.format.build(cells), cells, ignores=self._config.images == "ignore")
            beside = self._rows.beside_tokens(example, cells)
        except (BrokenRow, UselessRow):
            used.update(name for column in reading.columns.values() for name in column.names)
            raise
        used |= cells.used
        if self._has_images and images_in(example):
            remarks += [_NO_QUESTION] * _lacks_its_question(cells, reading)
        if len(cells.used) < len(row):
            unused = {name: row[name] for name in row if name not in cells.used}
            remarks.extend(_left_over(unused, example, seeks_images=self._config.images != "ignore"))
            remarks.extend(_beside_images(unused, reading) if self._has_images else ())
        return self._rows.normalise(example, remarks), beside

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


def _check_wanted(cells: Cells, reading: Reading, rows: RowKind) -> None:
    """Unpaired preference data marks its bad examples, and some tools weigh whole rows."""
    if "label" in cells and reading.format.name != TEXT.name and not (reading.format.is_pair or rows.reads_label):
        label = cells.peek("label")
        if str(label.value).strip().lower() in ("true", "false"):
            if not cells["label"].number():
                raise UselessRow(f"its {label.column} is false")
        elif label.number() in (0, -1):
            label.note("is not used. If 0 marks a bad example, write it as false", is_warning=True)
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
    if "prompt" in reading.columns and reading.columns["prompt"].template == NO_TEXT:
        for name in (name for name, value in unused.items() if isinstance(value, str) and {" ", "?"} & set(value)):
            fix = f"If it is the question, add dataset.columns.prompt={shlex.quote(str(name))}"
            yield Remark(f"the column {name} is not used, and the image is the whole prompt. {fix}", is_warning=True)


def _left_over(unused: Mapping[Any, Any], example: Example, *, seeks_images: bool) -> Iterator[Remark]:
    """A column that only repeats part of the example, as many datasets' `prompt` does, is no loss."""
    for name, value in unused.items():
        advice = _advice(name) or (_IF_IMAGES if seeks_images and looks_like_an_image(value) else None)
        if advice is None or is_blank(value) or (isinstance(example, Tokens) and advice == _TO_MAP):
            continue
        if not (isinstance(value, str | int | float) and any(str(value).strip() in text for text in _texts(example))):
            yield Remark(f"the column {name} is not used. {advice}", is_warning=True)


@functools.lru_cache(1024)
def _advice(column: Any) -> str | None:
    return _MEANINGFUL.get(plain_name(column))


def _texts(example: Example) -> list[str]:
    if isinstance(example, Chat | Pair):
        messages = example.messages if isinstance(example, Chat) else example.prompt + example.chosen + example.rejected
        return [message["content"] for message in messages]
    if isinstance(example, TextPair):
        return [example.prompt + example.chosen, example.rejected]
    return [] if isinstance(example, Tokens) else [example.text]
