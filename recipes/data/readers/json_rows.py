"""Reads rows from JSON.

A file may hold an array of rows, or objects one after another (on a line each or not). It may also be one object that
wraps an array of rows, or that stores a table in one of pandas' layouts.
"""

from __future__ import annotations

import itertools
import re
from typing import Any

from recipes.core.errors import UserError
from recipes.data.examples import BrokenRow
from recipes.data.formats.advice import format_column_names
from recipes.data.formats.columns import field_of
from recipes.data.formats.messages import is_message
from recipes.data.limits import TooLong
from recipes.data.readers.data_file import DataFile, Records, number_rows
from recipes.data.readers.json_scanner import JsonScanner
from recipes.data.readers.splits import is_split_name, is_unwanted_split

# The keys under which a wrapping object commonly holds its rows.
_WRAPPER_KEYS = ("data", "rows", "examples", "instances", "items", "records", "samples", "dataset", "train")


def looks_like_json(file: DataFile) -> bool:
    """Return whether a file begins with a JSON object, or an array of them, after any comments and code fences."""
    head = re.sub(r"\A(\s*(//|```).*)*", "", file.text_head)
    return bool(re.match(r'\s*(\[\s*)*\{\s*"[^"\n]*"\s*:', head))


def read_json(file: DataFile) -> Records:
    """Yield the rows of a JSON or JSON Lines file. An array of messages is one row, and any other array holds rows."""
    scanner = JsonScanner(file.blocks())
    if scanner.next_character() == "{":
        yield from _rows_inside_first_object(scanner, file)

    for character in iter(scanner.next_character, ""):
        if character == "[" and not is_message(_peek_first_item(scanner)):
            yield from _read_array(scanner, file)
        else:
            yield _read_row(scanner, file, in_array=False)


def _rows_inside_first_object(scanner: JsonScanner, file: DataFile) -> Records:
    """Yield the rows inside the file's first object, if that object is a table or a wrapper around rows.

    Otherwise yield nothing and leave the scanner where it is, so that the object is read as a row.
    """
    try:
        first_object = scanner.peek()
    except TooLong:  # for a row, so it can only be a wrapper
        yield from _read_wrapper(scanner, file)
        return
    if not first_object:
        return

    is_only_object = not re.search(r"\}\s*\n\{", file.text_head)
    if is_only_object:
        rows = _rows_of_table(first_object, file)
        if rows is not None:
            scanner.take()
            yield from number_rows(rows)
            return

    if _is_wrapper(first_object, file):
        yield from _read_wrapper(scanner, file)


def _is_wrapper(json_object: dict[str, Any], file: DataFile) -> bool:
    """Return whether an object only wraps a list of rows, and is no row itself."""
    for key, value in json_object.items():
        if not (isinstance(value, list) and value and _holds_rows(key, value[0], file)):
            continue
        if _is_chat(value[0]) or not file.has_known_columns(json_object):
            return True
    return False


def _holds_rows(key: str, first_item: Any, file: DataFile) -> bool:
    """Return whether the list under an object's `key` is a list of rows, judging by the key and the first item."""
    field = field_of(key)
    if field:  # such as `conversations`, which is one row's column unless its items are whole chats
        return field == "messages" and _is_chat(first_item)
    if isinstance(first_item, list):  # rows without column names
        return key in _WRAPPER_KEYS or is_split_name(key)
    if isinstance(first_item, dict):
        return key in _WRAPPER_KEYS or file.has_known_columns(first_item)
    return False


def _is_chat(value: Any) -> bool:
    """Return whether a value is an object with a column of messages, under any of that column's known names."""
    return isinstance(value, dict) and any(field_of(key) == "messages" for key in value)


def _read_wrapper(scanner: JsonScanner, file: DataFile) -> Records:
    """Yield the rows inside an object such as {"version": 1, "data": [...]} or {"train": [...], "test": [...]}.

    The user is told which keys were read and which were skipped.
    """
    has_rows = False
    skipped_keys = []
    scanner.skip_character()  # the {
    try:
        while scanner.next_character() != "}":
            key = str(scanner.take())
            scanner.next_character()
            scanner.skip_character()  # the colon
            if scanner.next_character() != "[" or not _holds_rows(key, _peek_first_item(scanner), file):
                scanner.take()
                skipped_keys.append(key)
            elif is_unwanted_split(key, file.config.split, held_out=file.held_out):
                for _ in _read_array(scanner, file):
                    pass  # row by row, since the whole array may be too long to take as one value
                skipped_keys.append(key)
            else:
                file.note(f'the rows are those under "{key}"')
                has_rows = True
                yield from _read_array(scanner, file)
    except BrokenRow as error:
        raise UserError(f"{file}, line {scanner.line}: {error}") from None
    scanner.skip_character()  # the }

    if skipped_keys:
        file.note(
            f"not read: {format_column_names(skipped_keys)}", is_warning=any(field_of(key) for key in skipped_keys)
        )
    if not has_rows:
        raise UserError(f"{file} has no list of rows for this split. Save it with one object a line.")


def _rows_of_table(table: dict[str, Any], file: DataFile) -> list[Any] | None:
    """Return the rows of an object that stores a table as pandas or `Dataset.to_dict` does. Otherwise return None."""
    if _has_split_layout(table):
        return [dict(zip(table["columns"], cells, strict=True)) for cells in table["data"]]

    values = list(table.values())
    if all(isinstance(value, dict) and value for value in values):
        row_numbers = values[0].keys()
        if all(value.keys() == row_numbers for value in values) and all(key.isdigit() for key in row_numbers):
            # {"text": {"0": "a", "1": "b"}}
            return [{name: column[number] for name, column in table.items()} for number in row_numbers]
        if not file.has_known_columns(table) and all(file.has_known_columns(value) for value in values):
            # {"0": {"text": "a"}, "1": {"text": "b"}}
            return values

    if _has_list_per_column(table):
        return [{name: column[index] for name, column in table.items()} for index in range(len(values[0]))]
    return None


def _has_split_layout(table: dict[str, Any]) -> bool:
    """Return whether an object has pandas' "split" layout, as in {"columns": ["text"], "data": [["a"], ["b"]]}."""
    if table.keys() - {"index"} != {"columns", "data"}:
        return False
    names = table["columns"]
    rows = table["data"]
    if not (isinstance(names, list) and isinstance(rows, list)):
        return False
    if not all(isinstance(name, str) for name in names):
        return False
    return all(isinstance(row, list) and len(row) == len(names) for row in rows)


def _has_list_per_column(table: dict[str, Any]) -> bool:
    """Return whether an object holds several rows as one list for each column, as in {"text": ["a", "b"]}."""
    columns = list(table.values())
    if not all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return False
    return len(columns[0]) > 1 and any(_is_whole_cell(name, column[0]) for name, column in table.items())


def _is_whole_cell(column_name: str, item: Any) -> bool:
    """Return whether a list's item is a whole cell of that column, and not a part of one, such as a single message."""
    if field_of(column_name) == "messages":
        return isinstance(item, list) and any(is_message(part) for part in item)
    return isinstance(item, str)


def _read_array(scanner: JsonScanner, file: DataFile) -> Records:
    """Yield each item of the array at the scanner's position as a row, and move past the array's end."""
    scanner.skip_character()  # the [
    for number in itertools.count(1):
        character = scanner.next_character()
        if character == "]":
            break
        if not character:
            yield f"line {scanner.line}", BrokenRow("the file ends before its closing ]. It may have been cut short.")
            return
        place, row = _read_row(scanner, file, in_array=True)
        yield f"{place} (row {number})", row
    scanner.skip_character()  # the ]


def _read_row(scanner: JsonScanner, file: DataFile, *, in_array: bool) -> tuple[str, Any]:
    """Read the next value as a row, and return its place with the row, or with a `BrokenRow` if it is invalid.

    Raise `UserError` if reading cannot go on after an invalid row.
    """
    place = f"line {scanner.line}"
    try:
        row = scanner.take()
    except BrokenRow as error:
        # The end of a row that is too long may be gigabytes away, so it is looked for only if the user asks.
        must_stop = isinstance(error, TooLong) and not file.config.skip_broken
        if must_stop or not scanner.skip_broken_row(in_array=in_array):
            raise UserError(f"{file}, {place}: {error}") from None
        return place, error

    if isinstance(row, list) and row and is_message(row[0]):
        row = {"messages": row}
    return place, row


def _peek_first_item(scanner: JsonScanner) -> Any:
    """Return the first item of the array at the scanner's position, or None if that item is invalid or too long."""
    try:
        return scanner.peek(inside=True)
    except TooLong:
        return None
