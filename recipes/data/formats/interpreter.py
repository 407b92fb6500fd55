"""Makes an example of a row for one recipe, and remarks on whatever of the row is left over."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from recipes.core.config import DatasetConfig
from recipes.core.rows import RowKind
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
)
from recipes.data.formats.cells import is_blank
from recipes.data.formats.columns import FIELDS, Cells, plain_name
from recipes.data.formats.definitions import TEXT
from recipes.data.formats.detection import Reading, detect, unknown_shape
from recipes.data.formats.messages import is_known_message

_TO_MAP = "If it should be, name it in dataset.columns, or add it to the prompt in a plugin"
# Columns that a row's meaning may hang on, with what to do about one that is not used.
_MEANINGFUL = {
    plain_name(name): advice
    for names, advice in (
        *((FIELDS[field], _TO_MAP) for field in ("prompt", "context", "completion", "reasoning", "system", "history")),
        (("tools", "choices", "options", "documents", "passage", "passages", "schema"), _TO_MAP),
        (("a", "option_a", "choice_a", "label", "summary", "translation"), _TO_MAP),
        (
            ("train", "loss", "masked", *FIELDS["completion_mask"]),
            "To turn loss off, give the row or the message weight: 0",
        ),
        (("image", "images", "image_url", "audio", "audios", "video", "videos"), "Only text is trained on"),
        (("position_ids", "seq_lengths"), "Give rows unpacked, with train.packing=true"),
        (("margin",), "Every pair counts alike"),
    )
    for name in names
}


class Interpreter:
    def __init__(self, config: DatasetConfig, rows: RowKind) -> None:
        self._config, self._rows = config, rows
        self._detect = functools.lru_cache(1024)(functools.partial(detect, config=config, rows=rows))

    def reading(self, row: Mapping[Any, Any]) -> Reading:
        reading = self._detect(tuple(row))
        if reading is None:
            raise unknown_shape(row, self._config, self._rows)
        if refusal := self._rows.refusal(reading.format):
            raise BrokenRow(f"it is in the {reading.name} format, but {refusal}")
        if reading.format is TEXT and is_known_message(row) and self._config.format == "auto":
            raise BrokenRow(
                'it is one message. Gather each conversation into a row, as in {"messages": [...]}, '
                "or train on the texts alone with dataset.format=text."
            )
        blank = [is_blank(row[reading.columns[field].name]) for field in reading.format.needs]
        return (self._by_filled_cells(row, may_be_text=all(blank)) if any(blank) else None) or reading

    def example(self, row: Mapping[Any, Any], reading: Reading, remarks: Remarks, used: set[Any]) -> Example:
        """Adds the columns that it reads to `used`."""
        cells = Cells(row, reading.columns, remarks)
        try:
            _check_wanted(cells, reading)
            example = reading.format.build(cells)
        except (BrokenRow, UselessRow):
            used.update(column.name for column in reading.columns.values())
            raise
        used |= cells.used
        if len(cells.used) < len(row):
            remarks.extend(_left_over({name: row[name] for name in row if name not in cells.used}, example))
        return self._rows.normalise(example, remarks)

    def _by_filled_cells(self, row: Mapping[Any, Any], *, may_be_text: bool) -> Reading | None:
        """A table that was merged from several has blanks where a row's own format has no such column."""
        try:
            other = self._detect(tuple(name for name, value in row.items() if not is_blank(value)))
        except BrokenRow:
            return None
        suits = other and not self._rows.refusal(other.format) and (may_be_text or other.format is not TEXT)
        return other if suits else None


def _check_wanted(cells: Cells, reading: Reading) -> None:
    """Unpaired preference data marks its bad examples, and some tools weigh whole rows."""
    if "label" in cells and reading.format is not TEXT and not reading.format.is_pair:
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


def _left_over(unused: Mapping[Any, Any], example: Example) -> Iterator[Remark]:
    """A column that only repeats part of the example, as many datasets' `prompt` does, is no loss."""
    for name, value in unused.items():
        advice = _advice(name)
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
