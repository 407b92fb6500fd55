"""OpenDocument's .ods, which stores each cell's text as it is shown."""

from __future__ import annotations

import functools
import zipfile
from collections.abc import Iterator
from xml.etree.ElementTree import Element, iterparse

from recipes.data.formats.cells import SheetError, ShownNumber, Uncomputed
from recipes.data.readers.sheets.sheet import Sheet, SheetRow

_TABLE, _TEXT, _OFFICE, _STYLE = (
    f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}" for name in ("table", "text", "office", "style")
)
_LIBRE_OFFICE = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}"
_CHARACTERS = {f"{_TEXT}s": " ", f"{_TEXT}tab": "\t", f"{_TEXT}line-break": "\n"}
_MOST_COLUMNS, _MOST_ROWS = 1 << 14, 1 << 20  # of a sheet, which also bound how often one thing is repeated


def ods_sheets(archive: zipfile.ZipFile) -> list[Sheet]:
    sheets, hidden_styles = list[Sheet](), set()
    for element in _elements(archive):
        if element.find(f"{_STYLE}table-properties[@{_TABLE}display='false']") is not None:
            hidden_styles.add(element.get(f"{_STYLE}name"))
        elif element.tag == f"{_TABLE}table":
            is_hidden = element.get(f"{_TABLE}style-name") in hidden_styles
            sheets.append(
                Sheet(element.get(f"{_TABLE}name", ""), is_hidden, functools.partial(_rows, archive, len(sheets)))
            )
    return sheets


def _elements(archive: zipfile.ZipFile) -> Iterator[Element]:
    """Yield each style, row and table once it is whole, and then free it."""
    with archive.open("content.xml") as content:
        for _, element in iterparse(content):
            if element.tag in (f"{_TABLE}table-row", f"{_TABLE}table", f"{_STYLE}style"):
                yield element
                element.clear()


def _rows(archive: zipfile.ZipFile, sheets_before: int) -> Iterator[SheetRow]:
    number = 1
    for element in _elements(archive):
        if element.tag == f"{_TABLE}table":
            if sheets_before == 0:
                return
            sheets_before -= 1
        elif element.tag == f"{_TABLE}table-row" and sheets_before == 0:
            cells, merged_down = _cells(element, number)
            is_hidden = element.get(f"{_TABLE}visibility", "visible") != "visible"
            repeats = _count(element, f"{_TABLE}number-rows-repeated", _MOST_ROWS)
            for repeat in range(repeats if cells else 0):
                yield SheetRow(number + repeat, list(cells), is_hidden, merged_down)
            number += repeats


def _cells(row: Element, number: int) -> tuple[list[str], dict[int, int]]:
    """A row's cells up to the last filled one, and where those end that are merged down."""
    cells: list[str] = []
    merged_down, column = {}, 0
    for cell in row:
        repeats = _count(cell, f"{_TABLE}number-columns-repeated", _MOST_COLUMNS - column)
        if cell.tag == f"{_TABLE}table-cell" and (text := _text(cell)):
            cells += [""] * (column - len(cells)) + [text] * repeats
            merged_down[column] = number - 1 + _count(cell, f"{_TABLE}number-rows-spanned", _MOST_ROWS)
        column += repeats
    return cells, merged_down


def _text(cell: Element) -> str:
    paragraphs, value = cell.findall(f"{_TEXT}p"), cell.get(f"{_OFFICE}value")
    text = "\n".join(map(_characters, paragraphs))
    if cell.get(f"{_LIBRE_OFFICE}value-type") == "error":
        return SheetError(text)
    if value is not None:
        return ShownNumber.of(text.strip() if paragraphs else value, float(value))
    if not paragraphs and cell.get(f"{_TABLE}formula") and cell.get(f"{_OFFICE}value-type") is None:
        return Uncomputed("=")
    return text or cell.get(f"{_OFFICE}string-value") or cell.get(f"{_OFFICE}date-value") or ""


def _characters(element: Element) -> str:
    if element.tag in _CHARACTERS:
        return _CHARACTERS[element.tag] * _count(element, f"{_TEXT}c", _MOST_COLUMNS)
    return (element.text or "") + "".join(_characters(child) + (child.tail or "") for child in element)


def _count(element: Element, attribute: str, most: int) -> int:
    return min(int(element.get(attribute, 1)), most)
