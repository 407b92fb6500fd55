"""Write the messages that ask what some columns mean. Each offers settings that work exactly as they are printed.

This module covers unused columns and tables without a header. `unknown_format` covers rows that fit no format.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from recipes.config.overrides import to_hydra_value
from recipes.core.config import DatasetConfig
from recipes.core.rows import RowKind
from recipes.data.formats.bookkeeping import words_of
from recipes.data.formats.cells import verdict_in
from recipes.data.formats.columns import field_of
from recipes.data.formats.unused_columns import UnusedColumn, is_named_as_a_verdict, sample_of

MAX_WORDS_IN_A_LABEL = 2
_MAX_SAMPLES = 5
_MAX_FILTER_COLUMNS = 2
_MAX_NAMES_LISTED = 20
_FAULT_WORDS = {"flagged", "bad", "rejected", "toxic", "unsafe", "harmful", "spam", "error", "wrong", "deleted", "skip"}


class Suggestion(NamedTuple):
    """One possible meaning of a row's columns, and the settings that make the rows be read that way."""

    meaning: str
    settings: Sequence[str]

    def __str__(self) -> str:
        """Return an indented line with the settings, quoted for the shell, and then their meaning."""
        return f"  {' '.join(map(shlex.quote, self.settings))}  {self.meaning}"


def explain_unused_columns(columns: Mapping[str, UnusedColumn], config: DatasetConfig, rows: RowKind) -> str:
    """Return the message that stops a run whose unused columns could matter, with a setting for each likely meaning."""
    first = next(iter(columns.values()))
    subject = (
        f"the columns {format_column_names(columns)} are"
        if len(columns) > 1
        else f"the column {format_column_names(columns)} is"
    )
    if "text" in first.read_as:
        understood = f"{first.read_as['text']} is plain text, with no question and no reply"
    else:
        understood = ", ".join(f"{column} is the {field}" for field, column in first.read_as.items())

    lines = [
        f"{first.origin}: {subject} not used, and could change what is asked or learnt.",
        f"As the rows are read now, {understood}.",
    ]
    for name, column in list(columns.items())[:_MAX_SAMPLES]:
        lines.append(f"{sample_of(name)} has: {column.sample}")

    lines.append("Add the setting that says what is meant:")
    for suggestion in _suggest_uses(columns, first.read_as, config, rows):
        lines.append(str(suggestion))
    lines.append(str(Suggestion("it plays no part", [_ignore_setting(list(columns), config)])))
    lines.append("To learn only the rows with some values in a column, write as in 'dataset.keep={stars:[4,5]}'.")
    return "\n".join(lines)


def suggest_headers(cells: Sequence[Any], fields: Sequence[str]) -> list[str]:
    """Return the lines that suggest a `dataset.header` for a row of cells without names.

    The longest cells are taken for the `fields`. A prompt and a completion are offered in both orders, since a label
    may come before its text.
    """
    if len(cells) == 1:
        if len(fields) > 1:
            return ["  'dataset.header=[text]'"]
        return [f"  'dataset.header=[{fields[0]}]'"]

    longest_first = sorted(range(len(cells)), key=lambda index: len(str(cells[index])), reverse=True)
    positions = sorted(longest_first[: len(fields)])
    orders = [positions]
    if tuple(fields) == ("prompt", "completion"):
        orders.append(positions[::-1])
        words_in_first, words_in_second = (len(str(cells[index]).split()) for index in positions)
        if words_in_first <= MAX_WORDS_IN_A_LABEL and words_in_first < words_in_second:
            orders.reverse()

    lines = []
    for order in orders:
        field_by_position = dict(zip(order, fields, strict=False))
        header = [field_by_position.get(index, f"unused{index + 1}") for index in range(len(cells))]
        meaning = f'the {fields[0]} is such as "{sample_of(cells[order[0]])}"'
        lines.append(str(Suggestion(meaning, [f"dataset.header={_list_setting(header)}"])))
    return lines


def format_column_names(names: Iterable[Any]) -> str:
    """Return the first column names joined by commas, followed by a count of any others."""
    shown = [sample_of(name) for name in names]
    text = ", ".join(shown[:_MAX_NAMES_LISTED])
    if len(shown) > _MAX_NAMES_LISTED:
        text += f" and {len(shown) - _MAX_NAMES_LISTED:,} more"
    return text


def suggest_reply(question_columns: Sequence[str], reply_column: str) -> Suggestion:
    """Return the suggestion that one column is the reply to a question made of the others."""
    settings = [f"dataset.prompt={text_template(question_columns)}", f"dataset.completion={{{reply_column}}}"]
    return Suggestion(f"{reply_column} is the reply to {format_column_names(question_columns)}", settings)


def names_a_fault(name: str) -> bool:
    """Return whether a column is named like `flagged` or `spam`, under which a yes marks a bad row."""
    return not _FAULT_WORDS.isdisjoint(words_of(name))


def text_template(names: Sequence[str]) -> str:
    """Return a `dataset.prompt` made of these columns. Where there are several, each gets a line with its name."""
    if len(names) == 1:
        return f"{{{names[0]}}}"
    return r"\n".join(f"{name}: {{{name}}}" for name in names)


def json_template(names: Sequence[str], numeric: Sequence[str]) -> str:
    """Return a `dataset.completion` that builds a JSON object of these columns, with the `numeric` ones as numbers."""
    entries = []
    for name in names:
        if name in numeric:
            entries.append(f"{name}:number")
        else:
            entries.append(name)
    return _list_setting(entries)


def _list_setting(names: Sequence[str]) -> str:
    """Return a list as a setting's value, such as `[a,b]`. The names are quoted only if one of them needs it."""
    if any(re.search(r"""[,'"{}\[\]\n]""", name) for name in names):
        return to_hydra_value(list(names))
    return f"[{','.join(names)}]"


def _suggest_uses(
    columns: Mapping[str, UnusedColumn], read_as: Mapping[str, str], config: DatasetConfig, rows: RowKind
) -> Iterator[Suggestion]:
    """Yield the likely uses of unused columns. `read_as` gives the column of each field that is read already."""
    names = list(columns)
    numeric = [name for name, column in columns.items() if column.are_numbers]
    if "text" in read_as:
        yield from _suggest_beside_text(read_as["text"], names, numeric)
        return

    verdict_columns = [name for name in names if columns[name].has_bad_verdicts or is_named_as_a_verdict(name)]
    filter_columns = names if len(names) == 1 else verdict_columns[:_MAX_FILTER_COLUMNS]
    for name in filter_columns:
        other_names = [other for other in names if other != name]
        other_settings = []
        if other_names:
            other_settings.append(_ignore_setting(other_names, config))
        yield from _suggest_filters(name, columns[name], other_settings, rows)
    if "chosen" in read_as and verdict_columns:  # a judge's verdict is no part of the question
        return

    yield from _suggest_in_question_or_reply(names, numeric, read_as, config)
    if len(names) == 1 and not verdict_columns and not numeric:
        yield Suggestion("it is the system prompt", [f"dataset.columns.system={names[0]}"])
        if "completion" in read_as and rows.imitates:
            yield Suggestion("it is the reasoning before the reply", [f"dataset.columns.reasoning={names[0]}"])


def _suggest_in_question_or_reply(
    names: Sequence[str], numeric: Sequence[str], read_as: Mapping[str, str], config: DatasetConfig
) -> Iterator[Suggestion]:
    """Yield the ways to add unused columns to the question or to the reply, where the user has not set those."""
    mapped_fields = set(map(field_of, config.columns))
    if "prompt" in read_as and not config.prompt and "prompt" not in mapped_fields:
        parts = [f"{{{read_as[field]}}}" for field in ("prompt", "context") if field in read_as]
        question = r"\n\n".join([*parts, text_template(names)])
        yield Suggestion("it is part of the question", [f"dataset.prompt={question}"])
    if read_as.keys() == {"completion"}:  # an image has been the whole prompt
        yield Suggestion("it is the question", [f"dataset.prompt={text_template(names)}"])
    if "completion" in read_as and not config.completion and "completion" not in mapped_fields:
        reply = json_template([read_as["completion"], *names], numeric)
        yield Suggestion("it is part of the reply, which is learnt as JSON", [f"dataset.completion={reply}"])


def _suggest_filters(name: str, column: UnusedColumn, other_settings: list[str], rows: RowKind) -> Iterator[Suggestion]:
    """Yield the ways to choose rows by a column: as a good-or-bad label, or else with `dataset.keep` for each value.

    Under a name such as `flagged`, a yes is the bad mark, so such a column is never offered as a label.
    `other_settings` are added to each suggestion.
    """
    if column.has_bad_verdicts and not names_a_fault(name) and rows.imitates and "chosen" not in column.read_as:
        bad_values = " or ".join(value for value in column.values if not verdict_in(value))
        settings = [f"dataset.columns.label={name}", *other_settings]
        yield Suggestion(f"the rows whose {name} is {bad_values} are left out", settings)
    elif column.is_categorical:
        for value in sorted(column.values):
            keep = f"dataset.keep={to_hydra_value({name: [value]})}"
            if not re.search("['\"]", value):  # double quotes need no escaping inside the shell's single ones
                keep = keep.replace("'", '"')
            yield Suggestion(f"only the rows whose {name} is {value} are learnt", [keep, *other_settings])


def _suggest_beside_text(text_column: str, names: Sequence[str], numeric: Sequence[str]) -> Iterator[Suggestion]:
    """Yield the ways to make a question and a reply of a plain text and the unused columns `names` beside it."""
    if len(names) > 1:
        settings = [f"dataset.prompt={{{text_column}}}", f"dataset.completion={json_template(names, numeric)}"]
        yield Suggestion(f"they are the fields of {text_column}, to give as JSON", settings)
    yield suggest_reply([text_column], names[-1])
    yield suggest_reply(names, text_column)


def _ignore_setting(names: Sequence[str], config: DatasetConfig) -> str:
    """Return a `dataset.ignore_columns` setting that adds `names` to the columns that are ignored already."""
    return f"dataset.ignore_columns={_list_setting([*config.ignore_columns, *names])}"
