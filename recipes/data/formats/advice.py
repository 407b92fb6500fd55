"""Where it is unclear what a row's columns mean, gives the settings for each likely meaning. Each works as it is."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from recipes.config.overrides import spelt
from recipes.core.config import DatasetConfig
from recipes.core.rows import RowKind
from recipes.data.examples import BrokenRow
from recipes.data.formats.bookkeeping import is_bookkeeping, is_number, words_of
from recipes.data.formats.cells import verdict_in
from recipes.data.formats.columns import field_of, match_columns
from recipes.data.formats.detection import FORMATS_BY_NAME, HeadedRow
from recipes.data.formats.nesting import exploded, path_to_rows, path_to_text
from recipes.data.formats.unused_columns import UnusedColumn, is_named_as_a_verdict, sample_of

_MOST_NAMED, _MOST_MARKS = 20, 2
_OF_A_FAULT = {"flagged", "bad", "rejected", "toxic", "unsafe", "harmful", "spam", "error", "wrong", "deleted", "skip"}
_WORDS_IN_A_LABEL, _WORDS_IN_A_NAME = 2, 3


class Meaning(NamedTuple):
    words: str
    settings: Sequence[str]

    def __str__(self) -> str:
        return f"  {' '.join(map(shlex.quote, self.settings))}  {self.words}"


def listed(names: Iterable[Any]) -> str:
    """Name some columns, and count the rest."""
    shown = [sample_of(name) for name in names]
    rest = f" and {len(shown) - _MOST_NAMED:,} more" if shown[_MOST_NAMED:] else ""
    return ", ".join(shown[:_MOST_NAMED]) + rest


def about_unused_columns(columns: Mapping[str, UnusedColumn], config: DatasetConfig, rows: RowKind) -> str:
    """The message that stops a run."""
    first = next(iter(columns.values()))
    subject = f"the columns {listed(columns)} are" if len(columns) > 1 else f"the column {listed(columns)} is"
    understood = ", ".join(f"{column} is the {field}" for field, column in first.read_as.items())
    if "text" in first.read_as:
        understood = f"{first.read_as['text']} is plain text, with no question and no reply"
    ignored = [*config.ignore_columns, *columns]
    meanings = [
        *_meanings_of_unused(columns, first.read_as, config, rows),
        Meaning("it plays no part", [f"dataset.ignore_columns={_as_list(ignored)}"]),
    ]
    return "\n".join(
        [
            f"{first.origin}: {subject} not used, and could change what is asked or learnt.",
            f"As the rows are read now, {understood}.",
            *(f"{sample_of(name)} has: {column.sample}" for name, column in list(columns.items())[:5]),
            "Add the setting that says what is meant:",
            *map(str, meanings),
            "To learn only the rows with some values in a column, write as in 'dataset.keep={stars:[4,5]}'.",
        ]
    )


def _meanings_of_unused(
    columns: Mapping[str, UnusedColumn], read_as: Mapping[str, str], config: DatasetConfig, rows: RowKind
) -> Iterator[Meaning]:
    names, numeric = list(columns), [name for name, column in columns.items() if column.are_numbers]
    if "text" in read_as:
        yield from _meanings_beside_text(read_as["text"], names, numeric)
        return
    marks = [name for name in names if columns[name].has_bad_verdicts or is_named_as_a_verdict(name)]
    may_choose_rows = names if len(names) == 1 else marks[:_MOST_MARKS]
    for name in may_choose_rows:
        yield from _meanings_as_mark(name, columns[name], _ignoring(names, name, config), rows)
    if "chosen" in read_as and marks:  # a judge's verdict is no part of the question
        return
    if "prompt" in read_as and not config.prompt and "prompt" not in map(field_of, config.columns):
        asked = r"\n\n".join(f"{{{read_as[field]}}}" for field in ("prompt", "context") if field in read_as)
        yield Meaning("it is part of the question", [f"dataset.prompt={asked}\\n\\n{_as_text(names)}"])
    if read_as.keys() == {"completion"}:  # an image has been the whole prompt
        yield Meaning("it is the question", [f"dataset.prompt={_as_text(names)}"])
    if "completion" in read_as and not config.completion and "completion" not in map(field_of, config.columns):
        whole = _as_object([read_as["completion"], *names], numeric)
        yield Meaning("it is part of the reply, which is learnt as JSON", [f"dataset.completion={whole}"])
    if len(names) == 1 and not marks and not numeric:
        yield Meaning("it is the system prompt", [f"dataset.columns.system={names[0]}"])
        if "completion" in read_as and rows.imitates:
            yield Meaning("it is the reasoning before the reply", [f"dataset.columns.reasoning={names[0]}"])


def _meanings_as_mark(name: str, column: UnusedColumn, for_others: list[str], rows: RowKind) -> Iterator[Meaning]:
    """Under a name such as `flagged`, a yes is the bad mark, so there each value is offered."""
    if column.has_bad_verdicts and not _names_a_fault(name) and rows.imitates and "chosen" not in column.read_as:
        bad = " or ".join(value for value in column.values if not verdict_in(value))
        yield Meaning(f"the rows whose {name} is {bad} are left out", [f"dataset.columns.label={name}", *for_others])
    elif column.is_a_choice:
        for value in sorted(column.values):
            keep = f"dataset.keep={spelt({name: [value]})}"
            if not re.search("['\"]", value):  # double quotes need no escaping inside the shell's single ones
                keep = keep.replace("'", '"')
            yield Meaning(f"only the rows whose {name} is {value} are learnt", [keep, *for_others])


def _meanings_beside_text(text: str, names: Sequence[str], numeric: Sequence[str]) -> Iterator[Meaning]:
    if names[1:]:
        fields = [f"dataset.prompt={{{text}}}", f"dataset.completion={_as_object(names, numeric)}"]
        yield Meaning(f"they are the fields of {text}, to give as JSON", fields)
    yield _reply_to([text], names[-1])
    yield _reply_to(names, text)


def unknown_shape(row: Mapping[Any, Any], config: DatasetConfig, rows: RowKind) -> BrokenRow:
    """The error of a row whose columns fit no format."""
    named = FORMATS_BY_NAME.get(config.format)
    wanted = [named] if named else [FORMATS_BY_NAME[name] for name in rows.formats]
    fields = named.needs if named else rows.fields
    if config.templates:
        return _lacking_beside_templates(row, config, fields)
    lines = [
        f"its columns are {listed(row) or 'none'}, but a row needs "
        f"{', or '.join(' and '.join(shape.needs) for shape in wanted)}."
    ]
    as_columns = f"'dataset.columns={{{','.join(f'{field}:YOURS' for field in fields)}}}'"
    meanings = [] if _is_headed_by_data(row) else list(_meanings_of_row(row, fields))
    if meanings:
        lines += ["Add the settings that say what is meant:", *map(str, meanings), f"Or name others: {as_columns}"]
    else:
        lines[0] += f" Mend the row, or say which column is which: {as_columns}"
    if "prompt" in match_columns(row, {}, {}) and not (rows.own_formats or meanings):
        lines.append("Prompts without replies are for recipes.grpo and recipes.distill.")
    if list(row) == ["image"]:
        lines.append("To train on a folder of images, add a metadata.csv with a column file_name and one of replies.")
    if isinstance(row, HeadedRow):
        lines += _about_the_header(row, fields)
    return BrokenRow("\n".join(lines))


def _about_the_header(row: HeadedRow, fields: Sequence[str]) -> Iterator[str]:
    """Names given in `dataset.header` would make a row of a real header, so they are offered only if it may be none."""
    yield "If the table's header is further down, name its line, as in dataset.header=3."
    has_a_known_name = any(field_of(name) or is_bookkeeping(name, "1", has_reply=True) for name in row)
    if _is_headed_by_data(row) or (len(row) <= 2 and not has_a_known_name):
        yield "If the table has no header, name its columns in order:"
        yield from headers_for(list(row.values()), fields)
    else:
        yield "If the table has no header, list its columns' names in dataset.header."


def _is_headed_by_data(row: Mapping[Any, Any]) -> bool:
    """Whether the line that was taken for a table's header has a sentence, a number or the next row's label."""
    if not isinstance(row, HeadedRow):
        return False
    return any(len(name.split()) > _WORDS_IN_A_NAME or is_number(name) or name == cell for name, cell in row.items())


def headers_for(cells: Sequence[Any], fields: Sequence[str]) -> list[str]:
    """The lines that offer `dataset.header` for a row without names. A label may come before its text."""
    if len(cells) == 1:
        return ["  'dataset.header=[text]'" if fields[1:] else f"  'dataset.header=[{fields[0]}]'"]
    by_length = sorted(range(len(cells)), key=lambda at: len(str(cells[at])), reverse=True)
    places = sorted(by_length[: len(fields)])
    orders = [places]
    if tuple(fields) == ("prompt", "completion"):
        first, second = (len(str(cells[at]).split()) for at in places)
        orders = [places[::-1], places] if first <= _WORDS_IN_A_LABEL and first < second else [places, places[::-1]]
    lines = []
    for order in orders:
        field_at = dict(zip(order, fields, strict=False))
        header = [field_at.get(at, f"unused{at + 1}") for at in range(len(cells))]
        words = f'the {fields[0]} is such as "{sample_of(cells[order[0]])}"'
        lines.append(str(Meaning(words, [f"dataset.header={_as_list(header)}"])))
    return lines


def _lacking_beside_templates(row: Mapping[Any, Any], config: DatasetConfig, fields: Sequence[str]) -> BrokenRow:
    lacking = [field for field in fields if field not in config.templates and field in ("prompt", "completion")]
    fix = f"Add dataset.{lacking[0]}='{{YOURS}}'" if lacking else f"A row needs {' and '.join(fields)}."
    built = " and ".join(f"dataset.{field}" for field in config.templates)
    return BrokenRow(f"its columns are {listed(row)}, and with {built} they make no whole row. {fix}")


def _meanings_of_row(row: Mapping[Any, Any], fields: Sequence[str]) -> Iterator[Meaning]:
    path = path_to_rows(row)
    if path:
        flatten = f"dataset.explode={path}"
        inner = list(_meanings_of_row(exploded(row, path)[0], fields)) or [Meaning("its columns are known", [])]
        yield from (Meaning(f"flatten {path} into rows; {one.words}", [flatten, *one.settings]) for one in inner)
        return
    known = {column.name: field for field, column in match_columns(row, {}).items()}
    content = {
        str(name): value
        for name, value in row.items()
        if name in known or not is_bookkeeping(name, value, has_reply=False)
    }
    if not content or {*fields} <= {*known.values()}:
        return
    if tuple(fields) == ("prompt", "completion"):
        yield from _with_any_mark(content, known)
    elif tuple(fields) == ("prompt",):
        yield Meaning("that is the prompt", [f"dataset.prompt={_as_text(_asked_among(content, known))}"])
    elif "chosen" in fields:
        yield from _meanings_as_pair(content, known)


def _with_any_mark(content: Mapping[str, Any], known: Mapping[Any, str]) -> Iterator[Meaning]:
    """Beside a column that is named as a reply, a thumb or a rating of 0 says whether to learn that reply."""
    marks = [name for name, value in content.items() if _is_a_mark_of_good(name) and verdict_in(value) is not None]
    rest = {name: value for name, value in content.items() if name not in marks[:1]}
    if not (marks and any(map(_names_a_reply, rest))):
        yield from _meanings_as_exchange(content, known)
        return
    for words, settings in _meanings_as_exchange(rest, known):
        yield Meaning(f"{words}, unless {marks[0]} marks it as bad", [*settings, f"dataset.columns.label={marks[0]}"])


def _is_a_mark_of_good(name: str) -> bool:
    return is_named_as_a_verdict(name) and not _names_a_fault(name)


def _names_a_fault(name: str) -> bool:
    return not _OF_A_FAULT.isdisjoint(words_of(name))


def _meanings_as_exchange(content: Mapping[str, Any], known: Mapping[Any, str]) -> Iterator[Meaning]:
    if len(content) == 1:
        yield from _meanings_of_one_column(*next(iter(content.items())), is_known=bool(known))
        return
    asking = _asked_among(content, known)
    named_as_replies = [name for name in content if known.get(name) in ("completion", "label") or _names_a_reply(name)]
    if named_as_replies:
        reply = named_as_replies[0]
    else:
        sentences = [name for name, value in content.items() if len(str(value).split()) > _WORDS_IN_A_LABEL]
        if len(content) > 2 and sentences[1:] and not known:
            yield _reply_to(sentences[:1], sentences[1])
        yield from _as_message_and_fields(content, asking)
        reply = [name for name in content if known.get(name) != "prompt"][-1]
    all_others = [name for name in content if name not in (reply, *named_as_replies)]
    for question in dict.fromkeys(map(tuple, (all_others, asking))):
        if question and reply not in question:
            yield _reply_to(question, ".".join([reply, *path_to_text(content[reply])]))
    if len(content) == 2 and not known:  # which may stand in either order
        yield _reply_to([reply], next(name for name in content if name != reply))


def _meanings_of_one_column(name: str, value: Any, *, is_known: bool) -> Iterator[Meaning]:
    if isinstance(value, Mapping) and len(value) > 1:  # as a corpus of translations has its languages
        yield from _meanings_as_exchange({f"{name}.{key}": inner for key, inner in value.items()}, {})
    elif not is_known:
        yield Meaning("it is plain text", [f"dataset.columns.text={name}"])


def _as_message_and_fields(content: Mapping[str, Any], message: Sequence[str]) -> Iterator[Meaning]:
    fields = [name for name in content if name not in message]
    if len(fields) > 1:
        as_object = _as_object(fields, [name for name in fields if is_number(content[name])])
        settings = [f"dataset.prompt={_as_text(message)}", f"dataset.completion={as_object}"]
        yield Meaning(f"the others are the fields of {message[0]}, to give as JSON", settings)


def _meanings_as_pair(content: Mapping[str, Any], known: Mapping[Any, str]) -> Iterator[Meaning]:
    prompt = next((name for name in content if known.get(name) == "prompt"), next(iter(content)))
    sides = [name for name in content if name != prompt]
    if len(sides) != 2:
        return
    for chosen, rejected in (sides, sides[::-1]):
        columns = {"prompt": prompt, "chosen": chosen, "rejected": rejected}
        yield Meaning(f"{chosen} is the better reply", [f"dataset.columns.{one}={columns[one]}" for one in columns])


def _names_a_reply(name: str) -> bool:
    """As answerKey and canonical_solution do."""
    return any(word == "answers" or field_of(word) == "completion" for word in words_of(name))


def _asked_among(content: Mapping[str, Any], known: Mapping[Any, str]) -> list[str]:
    """The columns that are known to ask, or else the longest."""
    asking = [name for name in content if known.get(name) in ("prompt", "context")]
    return asking or [max(content, key=lambda name: len(str(content[name])))]


def _reply_to(asking: Sequence[str], reply: str) -> Meaning:
    settings = [f"dataset.prompt={_as_text(asking)}", f"dataset.completion={{{reply}}}"]
    return Meaning(f"{reply} is the reply to {listed(asking)}", settings)


def _ignoring(names: Sequence[str], used: str, config: DatasetConfig) -> list[str]:
    others = [name for name in names if name != used]
    if others:
        return [f"dataset.ignore_columns={_as_list([*config.ignore_columns, *others])}"]
    return []


def _as_text(names: Sequence[str]) -> str:
    """A template of these columns. Where there are several, each gets a line with its name."""
    if len(names) == 1:
        return f"{{{names[0]}}}"
    return r"\n".join(f"{name}: {{{name}}}" for name in names)


def _as_object(names: Sequence[str], numeric: Sequence[str]) -> str:
    return _as_list([f"{name}:number" if name in numeric else name for name in names])


def _as_list(names: Sequence[str]) -> str:
    is_plain = not any(re.search(r"""[,'"{}\[\]\n]""", name) for name in names)
    return f"[{','.join(names)}]" if is_plain else spelt(list(names))
