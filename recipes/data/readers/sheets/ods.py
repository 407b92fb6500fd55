"""Reads OpenDocument's .ods, which stores each cell's text as it is shown."""

from __future__ import annotations

import functools
import zipfile
from collections.abc import Iterator
from xml.etree.ElementTree import Element, iterparse

from recipes.data.formats.cells import SheetError, ShownNumber, Uncomputed
from recipes.data.readers.sheets.sheet import Sheet, SheetRow

# XML namespaces, as ElementTree writes them before a tag or an attribute.
_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_TEXT = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}"
_OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"
_STYLE = "{urn:oasis:names:tc:opendocument:xmlns:style:1.0}"
_LIBRE_OFFICE = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}"

_WHITE_SPACE_BY_TAG = {f"{_TEXT}s": " ", f"{_TEXT}tab": "\t", f"{_TEXT}line-break": "\n"}
# The size of a sheet. These also bound how often a row, a cell or a space is repeated.
_MAX_COLUMNS = 1 << 14
_MAX_ROWS = 1 << 20


def ods_sheets(archive: zipfile.ZipFile) -> list[Sheet]:
    """Return the sheets of an .ods file. A sheet is hidden if its style says that it is not displayed."""
    sheets: list[Sheet] = []
    hidden_styles = set()
    for element in _stream_elements(archive):
        if element.find(f"{_STYLE}table-properties[@{_TABLE}display='false']") is not None:
            hidden_styles.add(element.get(f"{_STYLE}name"))
        elif element.tag == f"{_TABLE}table":
            is_hidden = element.get(f"{_TABLE}style-name") in hidden_styles
            read_rows = functools.partial(_read_rows, archive, sheet_index=len(sheets))
            sheets.append(Sheet(element.get(f"{_TABLE}name", ""), is_hidden, read_rows))
    return sheets


def _stream_elements(archive: zipfile.ZipFile) -> Iterator[Element]:
    """Yield each style, row and table of an .ods file once its end is parsed, and then free it.

    A table is therefore yielded after its rows.
    """
    with archive.open("content.xml") as content:
        for _, element in iterparse(content):
            if element.tag in (f"{_TABLE}table-row", f"{_TABLE}table", f"{_STYLE}style"):
                yield element
                element.clear()


def _read_rows(archive: zipfile.ZipFile, sheet_index: int) -> Iterator[SheetRow]:
    """Yield the filled rows of one sheet of an .ods file, expanding rows that are stored once with a repeat count."""
    current_sheet = 0
    row_number = 1
    for element in _stream_elements(archive):
        if element.tag == f"{_TABLE}table":  # the end of a sheet
            if current_sheet == sheet_index:
                return
            current_sheet += 1
        elif element.tag == f"{_TABLE}table-row" and current_sheet == sheet_index:
            cells, merged_down = _read_cells(element, row_number)
            is_hidden = element.get(f"{_TABLE}visibility", "visible") != "visible"
            repeats = _count_attribute(element, f"{_TABLE}number-rows-repeated", _MAX_ROWS)
            if cells:
                for repeat in range(repeats):
                    yield SheetRow(row_number + repeat, list(cells), is_hidden, merged_down)
            row_number += repeats


def _read_cells(row: Element, row_number: int) -> tuple[list[str], dict[int, int]]:
    """Return a row's cells up to the last filled one, and by column the last row that each filled cell spans."""
    cells: list[str] = []
    merged_down = {}
    column = 0
    for cell in row:
        repeats = _count_attribute(cell, f"{_TABLE}number-columns-repeated", _MAX_COLUMNS - column)
        if cell.tag == f"{_TABLE}table-cell":  # and not a cell that a merged cell covers
            text = _cell_text(cell)
            if text:
                cells += [""] * (column - len(cells))
                cells += [text] * repeats
                rows_spanned = _count_attribute(cell, f"{_TABLE}number-rows-spanned", _MAX_ROWS)
                merged_down[column] = row_number + rows_spanned - 1
        column += repeats
    return cells, merged_down


def _cell_text(cell: Element) -> str:
    """Return what an .ods cell shows. An error, a number and a formula without a value each get a subclass of str."""
    paragraphs = cell.findall(f"{_TEXT}p")
    text = "\n".join(_inner_text(paragraph) for paragraph in paragraphs)
    if cell.get(f"{_LIBRE_OFFICE}value-type") == "error":
        return SheetError(text)

    number = cell.get(f"{_OFFICE}value")
    if number is not None:
        if paragraphs:
            return ShownNumber.of(text.strip(), float(number))
        return ShownNumber.of(number, float(number))

    if not paragraphs and cell.get(f"{_TABLE}formula") and cell.get(f"{_OFFICE}value-type") is None:
        return Uncomputed("=")
    return text or cell.get(f"{_OFFICE}string-value") or cell.get(f"{_OFFICE}date-value") or ""


def _inner_text(element: Element) -> str:
    """Return all the text inside an element, with the elements for spaces, tabs and line breaks spelt out."""
    if element.tag in _WHITE_SPACE_BY_TAG:
        return _WHITE_SPACE_BY_TAG[element.tag] * _count_attribute(element, f"{_TEXT}c", _MAX_COLUMNS)

    pieces = [element.text or ""]
    for child in element:
        pieces.append(_inner_text(child))
        pieces.append(child.tail or "")
    return "".join(pieces)


def _count_attribute(element: Element, attribute: str, limit: int) -> int:
    """Return the count in an element's attribute, or 1 if the attribute is missing, but at most `limit`."""
    return min(int(element.get(attribute, 1)), limit)
