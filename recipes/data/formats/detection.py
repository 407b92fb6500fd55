"""Tell a row's format from its column names."""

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
from recipes.data.formats.images import possible_image_columns
from recipes.data.formats.trl_rows import as_trl_reads

FORMATS_BY_NAME = {
    name: row_format for row_format in FORMATS for name in (row_format.name, *row_format.known_as.values())
}
# As `dataset.format`, this makes a reader look for a header that need not name a reply.
ONLY_PROMPTS = "only prompts"
CAPTIONS = "captions"  # the name for rows with an image and a reply, but no question
TEXT_LABEL = "text_label"  # the name for rows with a text and its class
_CLASS_FIELDS = ("label_name", "label", "category")
_FIELDS_OF_OTHER_FORMATS = ("messages", "chosen", "input_ids", "chosen_ids", "segments")


class HeadedRow(dict[str, Any]):
    """A table's row whose column names come from a line that was guessed to be the header, and may really be data."""


@dataclass(frozen=True)
class Reading:
    """How to read some rows: their format, and the column of each field."""

    format: Format
    columns: Mapping[str, Column]

    @functools.cached_property
    def needed_columns(self) -> list[list[Any]]:
        """The column names behind each field that the format needs. A field that is made of no column is left out."""
        names_by_field = [self.columns[field].names for field in self.format.needs]
        return [names for names in names_by_field if names]

    @functools.cached_property
    def name(self) -> str:
        """The name that people know such rows by, such as `alpaca`, or else the format's own name."""
        if any(self.columns[field].is_class for field in self.format.needs):
            return TEXT_LABEL
        if self.format.needs == ("prompt", "completion") and self.columns["prompt"].template == NO_TEXT:
            return CAPTIONS

        column_names = {plain_name(self.columns[field].name) for field in self.format.needs}
        for telltale_columns, name in self.format.known_as.items():
            if column_names.issuperset(plain_name(telltale_columns).split("+")):
                return name
        return self.format.name


def check_format(config: DatasetConfig) -> Iterator[str]:
    """Yield a message, with its fix, for each mistake in the settings for a dataset's format and columns."""
    if config.format not in ("auto", "trl", *FORMATS_BY_NAME):
        hint = did_you_mean(config.format, FORMATS_BY_NAME)
        yield f"dataset.format={config.format} is not a format.{hint} The formats are {', '.join(FORMATS_BY_NAME)}."
    if config.train_on == "completion" and config.format != "trl":
        yield "dataset.train_on=completion is TRL's rule, for dataset.format=trl. Use replies, last_reply or all."

    for field, template in config.templates.items():
        if isinstance(template, str) and not names_a_column(template):
            fix = "Put one in single braces: {text}"
            if field == "prompt":
                fix += f", or {IMAGE_MARKER} for the row's image"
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
    names: Iterable[Any], config: DatasetConfig, rows: RowKind | None = None, image_column: Any = None
) -> Reading | None:
    """Return how to read rows with these column names, or None if they fit no format.

    Some rows fit both a pair and a single example. `rows`, the recipe's kind of row, then settles which is taken.
    `image_column` names a column that was seen to hold an image, although its name does not say so.
    """
    found = _match_fields(list(names), config, rows, image_column)
    fitting = [row_format for row_format in _candidates(config, rows) if _fits(row_format, found, config)]
    if not fitting:
        return None

    named_fields = fields_named_by_user(config)

    def priority(row_format: Format) -> tuple[bool, bool]:
        """Put first the formats that use a field which the user named, and among those the recipe's preference."""
        templated_fields = config.templates.keys() & row_format.may_build
        uses_a_named_field = not named_fields.isdisjoint((*row_format.needs, *templated_fields))
        is_preferred = rows is not None and rows.prefers(row_format, found)
        return uses_a_named_field, bool(is_preferred)

    return Reading(max(fitting, key=priority), found)


def fields_named_by_user(config: DatasetConfig) -> set[str | None]:
    """Return the fields that `dataset.columns`, `dataset.prompt` or `dataset.completion` give."""
    return {*map(field_of, config.columns), *config.templates}


def expected_columns(names: Iterable[Any], config: DatasetConfig) -> list[Any]:
    """Return the columns of a source that each row is taken to have: those that the user named, and a class label's.

    JSON rows often leave a key out where a table would have an empty cell.
    """
    try:
        found = _with_class_as_reply(match_columns(names, config.columns, config.templates), config)
        keep_columns = kept_columns(names, config.keep)
    except BrokenRow:
        return []

    named_fields = fields_named_by_user(config)
    expected = []
    for field, column in found.items():
        if field in named_fields or column.is_class:
            expected += column.names
    for column in keep_columns.values():
        expected += column.names
    return expected


def is_known_shape(names: Iterable[Any], config: DatasetConfig) -> bool:
    """Return whether rows with these column names fit a format, or have a prompt if only prompts are wanted."""
    names = tuple(names)
    try:
        if config.format == ONLY_PROMPTS:
            found = match_columns(names, {}, config.templates)
            return any(field in found for field in ("prompt", "messages", "text", "chosen", "images"))
        image_column = next(iter(possible_image_columns(names)), None)
        return detect(names, config, image_column=image_column) is not None
    except BrokenRow:
        return False


def _match_fields(
    names: list[Any], config: DatasetConfig, rows: RowKind | None, image_column: Any
) -> dict[str, Column]:
    """Return the column of each field, with class labels and the texts beside an image given their parts in a chat."""
    mapping = dict(config.columns)
    if rows and "completion" not in fields_named_by_user(config):
        reply_columns = [name for name in rows.reply_columns if name in names]
        if reply_columns:
            mapping["completion"] = reply_columns[0]

    found = match_columns(names, mapping, config.templates)
    if image_column is not None and all(image_column not in column.names for column in found.values()):
        found.setdefault("images", Column(image_column))
    if config.images == "ignore":
        found.pop("images", None)

    found = _with_class_as_reply(found, config)
    return _with_image_as_prompt(found, config)


def _with_class_as_reply(found: dict[str, Column], config: DatasetConfig) -> dict[str, Column]:
    """Return the fields rearranged for a table of texts and answers: the text is the prompt, and its class the reply.

    Rows that have a reply column, or that are in another format, keep their fields.
    """
    if config.format not in ("auto", "prompt_completion") or not found.keys().isdisjoint(_FIELDS_OF_OTHER_FORMATS):
        return found

    class_fields = [field for field in _CLASS_FIELDS if field in found]
    has_an_input = any(field in found for field in ("text", "prompt", "images"))
    is_wanted_as_text = "text" in map(field_of, config.columns) and not config.templates
    if class_fields and has_an_input and "completion" not in found and not is_wanted_as_text:
        found["completion"] = found[class_fields[0]]._replace(is_class=True)
        found = {field: column for field, column in found.items() if field not in _CLASS_FIELDS}
    if "completion" not in found or "text" not in found:
        return found

    reply_is_class = found["completion"].is_class
    if "prompt" not in found and (reply_is_class or config.completion):
        found["prompt"] = found.pop("text")
    elif reply_is_class and not config.prompt:
        found.setdefault("context", found.pop("text"))  # the text is what the question is about
    return found


def _with_image_as_prompt(found: dict[str, Column], config: DatasetConfig) -> dict[str, Column]:
    """Return the fields rearranged for a row with an image and no messages.

    A caption or a text is the reply if the row has none, and otherwise a text is the question. Without a question,
    the image is the whole prompt.
    """
    if "images" not in found or "messages" in found or config.format == "text":
        return found

    for field in ("caption", "text"):
        if field not in found:
            continue
        if "completion" not in found and "chosen" not in found:
            found["completion"] = found.pop(field)
        elif field == "text" and "prompt" not in found:
            found["prompt"] = found.pop(field)
    return {"prompt": Column(found["images"].name, template=NO_TEXT)} | found


def _candidates(config: DatasetConfig, rows: RowKind | None) -> Iterable[Format]:
    """Return the formats to try, in order: the one that `dataset.format` names, or else all that the recipe reads."""
    if config.format not in ("auto", "trl"):
        return [FORMATS_BY_NAME[config.format]]

    formats = list(FORMATS)
    if rows:
        formats = [*rows.own_formats, *formats]
    if config.format == "trl":
        return [as_trl_reads(row_format) for row_format in formats]
    return formats


def _fits(row_format: Format, found: Mapping[str, Column], config: DatasetConfig) -> bool:
    """Return whether the row has every field that the format needs, and the format uses all the user's templates."""
    has_needed_fields = all(field in found for field in row_format.needs)
    return has_needed_fields and config.templates.keys() <= {*row_format.needs, *row_format.may_build}
