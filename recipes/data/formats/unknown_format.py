"""Write the message for a row whose columns fit no format, with the settings for each likely meaning."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from recipes.core.config import DatasetConfig
from recipes.core.rows import RowKind
from recipes.data.formats.advice import (
    MAX_WORDS_IN_A_LABEL,
    Suggestion,
    format_column_names,
    json_template,
    names_a_fault,
    suggest_headers,
    suggest_reply,
    text_template,
)
from recipes.data.formats.bookkeeping import is_bookkeeping, is_number, words_of
from recipes.data.formats.cells import verdict_in
from recipes.data.formats.columns import field_of, match_columns
from recipes.data.formats.detection import FORMATS_BY_NAME, HeadedRow
from recipes.data.formats.nesting import exploded, path_to_rows, path_to_text
from recipes.data.formats.unused_columns import is_named_as_a_verdict

_MAX_WORDS_IN_A_NAME = 3


def explain_unknown_format(row: Mapping[Any, Any], config: DatasetConfig, rows: RowKind) -> str:
    """Return the error message for a row whose columns fit no format: what a row needs, and the settings to try."""
    if config.format in FORMATS_BY_NAME:
        wanted_formats = [FORMATS_BY_NAME[config.format]]
        fields = wanted_formats[0].needs
    else:
        wanted_formats = [FORMATS_BY_NAME[name] for name in rows.formats]
        fields = rows.fields
    if config.templates:
        return _explain_incomplete_templates(row, config, fields)

    suggestions = []
    if not _header_looks_like_data(row):
        suggestions = list(_suggest_readings(row, fields))

    needs = ", or ".join(" and ".join(row_format.needs) for row_format in wanted_formats)
    problem = f"its columns are {format_column_names(row) or 'none'}, but a row needs {needs}."
    blank_mapping = ",".join(f"{field}:YOURS" for field in fields)
    columns_setting = f"'dataset.columns={{{blank_mapping}}}'"
    if suggestions:
        lines = [problem, "Add the settings that say what is meant:", *map(str, suggestions)]
        lines.append(f"Or name others: {columns_setting}")
    else:
        lines = [f"{problem} Mend the row, or say which column is which: {columns_setting}"]

    if "prompt" in match_columns(row, {}) and not rows.own_formats and not suggestions:
        lines.append("Prompts without replies are for recipes.grpo and recipes.distill.")
    if list(row) == ["image"]:
        lines.append("To train on a folder of images, add a metadata.csv with a column file_name and one of replies.")
    if isinstance(row, HeadedRow):
        lines += _header_advice(row, fields)
    return "\n".join(lines)


def _explain_incomplete_templates(row: Mapping[Any, Any], config: DatasetConfig, fields: Sequence[str]) -> str:
    """Return the message for a row that lacks one of `fields`, even with `dataset.prompt` or `dataset.completion`."""
    missing = [field for field in fields if field not in config.templates and field in ("prompt", "completion")]
    fix = f"A row needs {' and '.join(fields)}."
    if missing:
        fix = f"Add dataset.{missing[0]}='{{YOURS}}'"
    given = " and ".join(f"dataset.{field}" for field in config.templates)
    return f"its columns are {format_column_names(row)}, and with {given} they make no whole row. {fix}"


def _header_advice(row: HeadedRow, fields: Sequence[str]) -> Iterator[str]:
    """Yield the lines of advice for a table whose header may be missing or further down.

    Names in `dataset.header` would turn a real header into a row. So they are suggested only if the first line may
    be data.
    """
    yield "If the table's header is further down, name its line, as in dataset.header=3."
    has_a_known_name = any(field_of(name) or is_bookkeeping(name, "1", has_reply=True) for name in row)
    if _header_looks_like_data(row) or (len(row) <= 2 and not has_a_known_name):
        yield "If the table has no header, name its columns in order:"
        yield from suggest_headers(list(row.values()), fields)
    else:
        yield "If the table has no header, list its columns' names in dataset.header."


def _header_looks_like_data(row: Mapping[Any, Any]) -> bool:
    """Return whether the line taken for a table's header holds a sentence, a number, or the same value as this row."""
    if not isinstance(row, HeadedRow):
        return False
    return any(
        len(name.split()) > _MAX_WORDS_IN_A_NAME or is_number(name) or name == cell for name, cell in row.items()
    )


def _suggest_readings(row: Mapping[Any, Any], fields: Sequence[str]) -> Iterator[Suggestion]:
    """Yield the likely ways to get the `fields` that a recipe needs from a row's columns."""
    path = path_to_rows(row)
    if path:
        yield from _suggest_flattening(row, path, fields)
        return

    field_by_column = {column.name: field for field, column in match_columns(row, {}).items()}
    content = {}  # the cells that could be a part of the example
    for name, value in row.items():
        if name in field_by_column or not is_bookkeeping(name, value, has_reply=False):
            content[str(name)] = value
    if not content or set(fields) <= set(field_by_column.values()):
        return

    if tuple(fields) == ("prompt", "completion"):
        yield from _suggest_exchanges_with_verdict(content, field_by_column)
    elif tuple(fields) == ("prompt",):
        question = text_template(_question_columns(content, field_by_column))
        yield Suggestion("that is the prompt", [f"dataset.prompt={question}"])
    elif "chosen" in fields:
        yield from _suggest_pairs(content, field_by_column)


def _suggest_flattening(row: Mapping[Any, Any], path: str, fields: Sequence[str]) -> Iterator[Suggestion]:
    """Yield `dataset.explode=path` combined with each likely reading of the first row that the path leads to."""
    inner_suggestions = list(_suggest_readings(exploded(row, path)[0], fields))
    if not inner_suggestions:
        inner_suggestions = [Suggestion("its columns are known", [])]
    for inner in inner_suggestions:
        yield Suggestion(f"flatten {path} into rows; {inner.meaning}", [f"dataset.explode={path}", *inner.settings])


def _suggest_exchanges_with_verdict(
    content: Mapping[str, Any], field_by_column: Mapping[Any, str]
) -> Iterator[Suggestion]:
    """Yield the likely splits of `content` into a question and a reply, with a good-or-bad column as the label.

    Beside a column that is named as a reply, a thumb or a rating of 0 says whether to learn that reply.
    """
    verdict_column = _find_verdict_column(content)
    others = {name: value for name, value in content.items() if name != verdict_column}
    if verdict_column is None or not any(map(_is_named_as_a_reply, others)):
        yield from _suggest_exchanges(content, field_by_column)
        return

    for meaning, settings in _suggest_exchanges(others, field_by_column):
        label_setting = f"dataset.columns.label={verdict_column}"
        yield Suggestion(f"{meaning}, unless {verdict_column} marks it as bad", [*settings, label_setting])


def _find_verdict_column(content: Mapping[str, Any]) -> str | None:
    """Return the first column whose name and value both judge the reply, with yes meaning good, or else None."""
    for name, value in content.items():
        if is_named_as_a_verdict(name) and not names_a_fault(name) and verdict_in(value) is not None:
            return name
    return None


def _suggest_exchanges(content: Mapping[str, Any], field_by_column: Mapping[Any, str]) -> Iterator[Suggestion]:
    """Yield the likely splits of a row's cells into a question and a reply, the likeliest first.

    `field_by_column` has the columns whose names are known. The reply is the first column that is named like a reply,
    or else the last column that is not the prompt.
    """
    if len(content) == 1:
        ((name, value),) = content.items()
        yield from _suggest_for_one_column(name, value, is_known=bool(field_by_column))
        return

    question_columns = _question_columns(content, field_by_column)
    reply_columns = [
        name for name in content if field_by_column.get(name) in ("completion", "label") or _is_named_as_a_reply(name)
    ]
    if reply_columns:
        reply = reply_columns[0]
    else:
        if len(content) > 2 and not field_by_column:
            yield from _suggest_first_two_sentences(content)
        yield from _suggest_extraction(content, question_columns)
        reply = [name for name in content if field_by_column.get(name) != "prompt"][-1]

    reply_path = ".".join([reply, *path_to_text(content[reply])])
    other_columns = [name for name in content if name != reply and name not in reply_columns]
    if other_columns:
        yield suggest_reply(other_columns, reply_path)
    if question_columns != other_columns and reply not in question_columns:
        yield suggest_reply(question_columns, reply_path)

    if len(content) == 2 and not field_by_column:  # two unknown columns may stand in either order
        (other,) = content.keys() - {reply}
        yield suggest_reply([reply], other)


def _suggest_for_one_column(name: str, value: Any, *, is_known: bool) -> Iterator[Suggestion]:
    """Yield the likely readings of a row's only column: as an object with a question and a reply, or as plain text."""
    if isinstance(value, Mapping) and len(value) > 1:  # a corpus of translations keeps its languages this way
        inner_cells = {f"{name}.{key}": inner for key, inner in value.items()}
        yield from _suggest_exchanges(inner_cells, {})
    elif not is_known:
        yield Suggestion("it is plain text", [f"dataset.columns.text={name}"])


def _suggest_first_two_sentences(content: Mapping[str, Any]) -> Iterator[Suggestion]:
    """If two or more cells are too long to be labels, suggest that the second is the reply to the first."""
    sentences = [name for name, value in content.items() if len(str(value).split()) > MAX_WORDS_IN_A_LABEL]
    if len(sentences) > 1:
        yield suggest_reply([sentences[0]], sentences[1])


def _suggest_extraction(content: Mapping[str, Any], question_columns: Sequence[str]) -> Iterator[Suggestion]:
    """If several columns stand beside the question, suggest that the reply is a JSON object of all of them."""
    fields = [name for name in content if name not in question_columns]
    if len(fields) > 1:
        numeric = [name for name in fields if is_number(content[name])]
        settings = [
            f"dataset.prompt={text_template(question_columns)}",
            f"dataset.completion={json_template(fields, numeric)}",
        ]
        yield Suggestion(f"the others are the fields of {question_columns[0]}, to give as JSON", settings)


def _suggest_pairs(content: Mapping[str, Any], field_by_column: Mapping[Any, str]) -> Iterator[Suggestion]:
    """If a row has a prompt and exactly two other columns, suggest each of the two as the chosen reply.

    The first column is taken for the prompt if no column is named as one.
    """
    prompt_columns = [name for name in content if field_by_column.get(name) == "prompt"] or list(content)
    prompt = prompt_columns[0]
    sides = [name for name in content if name != prompt]
    if len(sides) != 2:
        return

    for chosen, rejected in (sides, sides[::-1]):
        settings = [
            f"dataset.columns.prompt={prompt}",
            f"dataset.columns.chosen={chosen}",
            f"dataset.columns.rejected={rejected}",
        ]
        yield Suggestion(f"{chosen} is the better reply", settings)


def _is_named_as_a_reply(name: str) -> bool:
    """Return whether a word in a column's name means a reply, as in `answerKey` and `canonical_solution`."""
    return any(word == "answers" or field_of(word) == "completion" for word in words_of(name))


def _question_columns(content: Mapping[str, Any], field_by_column: Mapping[Any, str]) -> list[str]:
    """Return the columns that are named as a prompt or its context, or else the one with the longest value."""
    named = [name for name in content if field_by_column.get(name) in ("prompt", "context")]
    if named:
        return named
    return [max(content, key=lambda name: len(str(content[name])))]
