"""Rows in JSON: an array, objects one after another on a line each or not, or either inside a wrapping object."""

from __future__ import annotations

import itertools
import re
from typing import Any

from recipes.core.errors import UserError
from recipes.data.examples import BrokenRow
from recipes.data.formats.advice import listed
from recipes.data.formats.columns import field_of
from recipes.data.formats.messages import is_message
from recipes.data.limits import TooLong
from recipes.data.readers.data_file import DataFile, Records
from recipes.data.readers.json_scanner import JsonScanner
from recipes.data.readers.splits import is_a_split, is_other_split

_WRAPPERS = ("data", "rows", "examples", "instances", "items", "records", "samples", "dataset", "train")


def begins_as_json(file: DataFile) -> bool:
    head = re.sub(r"\A(\s*(//|```).*)*", "", file.text_head)
    return bool(re.match(r'\s*(\[\s*)*\{\s*"[^"\n]*"\s*:', head))


def read_json(file: DataFile) -> Records:
    scanner = JsonScanner(file.blocks())
    if scanner.next_character() == "{":
        yield from _first_object(scanner, file)
    while character := scanner.next_character():
        is_array = character == "[" and not is_message(_first_inside(scanner))
        yield from _array(scanner, file) if is_array else [_row(scanner, file, in_array=False)]


def _first_object(scanner: JsonScanner, file: DataFile) -> Records:
    """The rows inside the file's first object, if it is a whole table. Otherwise it is left to be read as a row."""
    try:
        first = scanner.peek()
    except TooLong:
        yield from _wrapper(scanner, file)
        return
    if not first:
        return
    is_alone = not re.search(r"\}\s*\n\{", file.text_head)
    if is_alone and (rows := _as_table(first, file)) is not None:
        scanner.take()
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
        return
    lists = {key: value[0] for key, value in first.items() if isinstance(value, list) and value}
    if any(_holds_rows(key, item, file) and (_is_chat(item) or not file.is_row(first)) for key, item in lists.items()):
        yield from _wrapper(scanner, file)


def _holds_rows(key: str, first: Any, file: DataFile) -> bool:
    if field_of(key):
        return field_of(key) == "messages" and _is_chat(first)
    if isinstance(first, list):  # rows without names
        return key in _WRAPPERS or is_a_split(key)
    return isinstance(first, dict) and (key in _WRAPPERS or file.is_row(first))


def _is_chat(value: Any) -> bool:
    return isinstance(value, dict) and "messages" in map(field_of, value)


def _wrapper(scanner: JsonScanner, file: DataFile) -> Records:
    """An object such as {"version": 1, "data": [...]} or {"train": [...], "test": [...]}."""
    read, unread = [], []
    scanner.step()
    try:
        while scanner.next_character() != "}":
            key = str(scanner.take())
            scanner.next_character()
            scanner.step()  # the colon
            if scanner.next_character() != "[" or not _holds_rows(key, _first_inside(scanner), file):
                scanner.take()
                unread.append(key)
            elif is_other_split(key, file.config.split, held_out=file.held_out):
                all(_array(scanner, file))
                unread.append(key)
            else:
                file.note(f'the rows are those under "{key}"')
                read.append(key)
                yield from _array(scanner, file)
    except BrokenRow as error:
        raise UserError(f"{file}, line {scanner.line}: {error}") from None
    scanner.step()
    if unread:
        file.note(f"not read: {listed(unread)}", is_warning=any(map(field_of, unread)))
    if not read:
        raise UserError(f"{file} has no list of rows for this split. Save it with one object a line.")


def _as_table(value: dict[str, Any], file: DataFile) -> list[Any] | None:
    """The rows of a table that is stored by column or by index, as pandas and `Dataset.to_dict` do."""
    if {"columns", "data"} <= set(value) <= {"columns", "data", "index"}:
        names, rows = value["columns"], value["data"]
        is_split = isinstance(names, list) and isinstance(rows, list) and all(isinstance(name, str) for name in names)
        if is_split and all(isinstance(row, list) and len(row) == len(names) for row in rows):
            return [dict(zip(names, row, strict=True)) for row in rows]
    columns = list(value.values())
    if all(isinstance(column, dict) and column for column in columns):
        if all(column.keys() == columns[0].keys() for column in columns) and all(map(str.isdigit, columns[0])):
            return [{name: column[index] for name, column in value.items()} for index in columns[0]]
        if not file.is_row(value) and all(map(file.is_row, columns)):
            return columns
    is_even = all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns)
    if is_even and len(columns[0]) > 1 and any(_is_cell(name, column[0]) for name, column in value.items()):
        return [dict(zip(value, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return None


def _is_cell(name: str, first: Any) -> bool:
    """Whether a list's first item is a whole cell of its column, as against part of one row's cell."""
    if field_of(name) == "messages":
        return isinstance(first, list) and any(map(is_message, first))
    return isinstance(first, str)


def _array(scanner: JsonScanner, file: DataFile) -> Records:
    scanner.step()
    for number in itertools.count(1):
        character = scanner.next_character()
        if character == "]":
            break
        if not character:
            yield f"line {scanner.line}", BrokenRow("the file ends before its closing ]. It may have been cut short.")
            return
        place, row = _row(scanner, file, in_array=True)
        yield f"{place} (row {number})", row
    scanner.step()


def _row(scanner: JsonScanner, file: DataFile, *, in_array: bool) -> tuple[str, Any]:
    place = f"line {scanner.line}"
    try:
        value = scanner.take()
    except BrokenRow as error:
        is_the_last = isinstance(error, TooLong) and not file.config.skip_broken  # its end may be gigabytes away
        if is_the_last or not scanner.skip_row(in_array=in_array):
            raise UserError(f"{file}, {place}: {error}") from None
        return place, error
    return place, {"messages": value} if isinstance(value, list) and value and is_message(value[0]) else value


def _first_inside(scanner: JsonScanner) -> Any:
    try:
        return scanner.peek(inside=True)
    except TooLong:
        return None
