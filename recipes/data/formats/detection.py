"""Tells a row's format from its columns."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from recipes.core.config import DatasetConfig
from recipes.core.errors import did_you_mean
from recipes.core.rows import RowKind
from recipes.data.examples import BrokenRow
from recipes.data.formats.column_templates import IMAGE_MARKER, names_a_column
from recipes.data.formats.columns import FIELDS, NO_TEXT, Column, field_of, kept_columns, match_columns, plain_name
from recipes.data.formats.definitions import FORMATS, Format
from recipes.data.formats.images import doubtful_columns
from recipes.data.formats.trl_rows import as_trl_reads

FORMATS_BY_NAME = {name: shape for shape in FORMATS for name in (shape.name, *shape.known_as.values())}
ONLY_PROMPTS = "only prompts"  # as `dataset.format`, has a reader look for a header that need not name a reply
CAPTIONS = "captions"
_CLASSES = ("label_name", "label", "category")
_OF_OTHER_FORMATS = ("messages", "chosen", "input_ids", "chosen_ids", "segments")


class HeadedRow(dict[str, Any]):
    """A row whose names come from a line that was taken for a header, and may be none."""


@dataclass(frozen=True)
class Reading:
    """A format, matched to the columns of some rows."""

    format: Format
    columns: Mapping[str, Column]

    @functools.cached_property
    def needed_columns(self) -> list[list[Any]]:
        """For each field that the format needs and that is made of columns, their names."""
        return [names for field in self.format.needs if (names := self.columns[field].names)]

    @functools.cached_property
    def name(self) -> str:
        """The name that people know these columns by."""
        if any(self.columns[field].is_class for field in self.format.needs):
            return "text_label"
        if self.format.needs == ("prompt", "completion") and self.columns["prompt"].template == NO_TEXT:
            return CAPTIONS
        needed = {plain_name(self.columns[field].name) for field in self.format.needs}
        known = (
            name for columns, name in self.format.known_as.items() if set(plain_name(columns).split("+")) <= needed
        )
        return next(known, self.format.name)


def check_format(config: DatasetConfig) -> Iterator[str]:
    if config.format not in ("auto", "trl", *FORMATS_BY_NAME):
        hint = did_you_mean(config.format, FORMATS_BY_NAME)
        yield f"dataset.format={config.format} is not a format.{hint} The formats are {', '.join(FORMATS_BY_NAME)}."
    if config.train_on == "completion" and config.format != "trl":
        yield "dataset.train_on=completion is TRL's rule, for dataset.format=trl. Use replies, last_reply or all."
    for field, template in config.templates.items():
        if isinstance(template, str) and not names_a_column(template):
            fix = "Put one in single braces: {text}" + f", or {IMAGE_MARKER} for the row's image" * (field == "prompt")
            yield f"dataset.{field} names no column, so all rows would be alike. {fix}"
        if field in map(field_of, config.columns):
            yield f"both dataset.{field} and dataset.columns give the {field}. Leave one out."
    for name in config.columns:
        if field_of(name) is None:
            yield (
                f"dataset.columns.{name} is not a field.{did_you_mean(name, FIELDS)} "
                f"Write dataset.columns.FIELD=YOUR_COLUMN, with one of {', '.join(FIELDS)}."
            )


def detect(
    names: Iterable[Any], config: DatasetConfig, rows: RowKind | None = None, images: Any = None
) -> Reading | None:
    """How to read rows with these columns. Some fit both a pair and an example; the recipe's kind settles that.

    `images` is a column that was seen to hold one, whatever its name says.
    """
    names, mapped = list(names), {*map(field_of, config.columns), *config.templates}
    mapping = dict(config.columns)
    replies = [name for name in (rows.reply_columns if rows else ()) if name in names]
    if replies and "completion" not in mapped:
        mapping["completion"] = replies[0]
    found = match_columns(names, mapping, config.templates)
    if images is not None and all(images not in column.names for column in found.values()):
        found.setdefault("images", Column(images))
    if config.images == "ignore":
        found.pop("images", None)
    found = _around_image(_with_class(found, config), config)
    fitting = [shape for shape in _candidates(config, rows) if set(shape.needs) <= set(found)]
    fitting = [shape for shape in fitting if config.templates.keys() <= {*shape.needs, *shape.may_build}]
    fitting.sort(
        key=lambda shape: (
            mapped.isdisjoint((*shape.needs, *(config.templates.keys() & shape.may_build))),
            not (rows and rows.prefers(shape, found)),
        )
    )
    return Reading(fitting[0], found) if fitting else None


def _with_class(found: dict[str, Column], config: DatasetConfig) -> dict[str, Column]:
    """In a table of inputs and answers, the text is the prompt, and its class the reply."""
    if config.format not in ("auto", "prompt_completion") or not found.keys().isdisjoint(_OF_OTHER_FORMATS):
        return found
    answer = next((field for field in _CLASSES if field in found), None)
    is_wanted_as_text = "text" in map(field_of, config.columns) and not config.templates
    if (
        "completion" not in found
        and answer
        and not is_wanted_as_text
        and not found.keys().isdisjoint(("text", "prompt", "images"))
    ):
        found["completion"] = found[answer]._replace(is_class=True)
        found = {field: column for field, column in found.items() if field not in _CLASSES}
    is_answered = "completion" in found and (found["completion"].is_class or config.completion)
    if is_answered and "text" in found and "prompt" not in found:
        found["prompt"] = found.pop("text")
    elif is_answered and "text" in found and found["completion"].is_class and not config.prompt:
        found.setdefault("context", found.pop("text"))  # it is what the question is about
    return found


def _around_image(found: dict[str, Column], config: DatasetConfig) -> dict[str, Column]:
    """A text beside an image is the question if the row has a reply, and else the reply. An image is a whole prompt."""
    if "images" not in found or "messages" in found or config.format == "text":
        return found
    for said in (field for field in ("caption", "text") if field in found):
        if "completion" not in found and "chosen" not in found:
            found["completion"] = found.pop(said)
        elif said == "text" and "prompt" not in found:
            found["prompt"] = found.pop(said)
    return {"prompt": Column(found["images"].name, template=NO_TEXT)} | found


def expected_columns(names: Iterable[Any], config: DatasetConfig) -> list[Any]:
    """Those among a source's columns that a row must be read by: the ones that the user named, and a class's.

    JSON rows often leave a key out where a table would have an empty cell.
    """
    try:
        found = _with_class(match_columns(names, config.columns, config.templates), config)
        deciding = kept_columns(names, config.keep)
    except BrokenRow:
        return []
    named = {*map(field_of, config.columns), *config.templates}
    expected = [column for field, column in found.items() if field in named or column.is_class]
    return [name for column in (*expected, *deciding.values()) for name in column.names]


def is_known_shape(names: Iterable[Any], config: DatasetConfig) -> bool:
    names = tuple(names)
    try:
        if config.format == ONLY_PROMPTS:
            return (
                not match_columns(names, {}, config.templates)
                .keys()
                .isdisjoint(("prompt", "messages", "text", "chosen", "images"))
            )
        return detect(names, config, images=next(iter(doubtful_columns(names)), None)) is not None
    except BrokenRow:
        return False


def _candidates(config: DatasetConfig, rows: RowKind | None) -> Iterable[Format]:
    if config.format not in ("auto", "trl"):
        return [FORMATS_BY_NAME[config.format]]
    every = (*rows.own_formats, *FORMATS) if rows else FORMATS
    if config.format == "trl":
        return map(as_trl_reads, every)
    return every
