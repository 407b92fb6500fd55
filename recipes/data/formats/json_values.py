"""A cell as a value of the JSON object that `dataset.completion=[name,age:number]` builds."""

from __future__ import annotations

import json
import re

from recipes.data.formats.cells import Cell, ShownNumber

JSON_TYPES = ("number", "boolean", "json", "text")
# Without separators, since 1,234 is a thousand in one country and just over one in another.
_NUMBER = re.compile(r"[-+]?(?P<whole>\d{1,300})(?P<rest>(\.\d+)?([eE][-+]?\d{1,2})?)")


def json_value(cell: Cell, json_type: str) -> object:
    """Return the cell as that type, or as the file has it if none is named. An empty cell of a named type is null."""
    if not json_type:
        return _as_stored(cell)
    if cell.is_blank:
        return None
    if json_type == "number":
        return _number(cell)
    if json_type == "boolean":
        return cell.verdict()
    if json_type == "json":
        return json.loads(cell.decoded().json())
    return cell.text().strip()


def _as_stored(cell: Cell) -> object:
    if isinstance(cell.value, bool | int | float | list | dict) and (cell.value == [] or not cell.is_blank):
        return json.loads(cell.json())
    if cell.is_blank and not isinstance(cell.value, str):
        return None
    text = cell.text().strip()
    if _NUMBER.fullmatch(text):
        cell.note(f"has numbers, which are learnt as JSON strings. {cell.column}:number makes them numbers")
    return text


def _number(cell: Cell) -> int | float:
    text = f"{cell.value.number:.15g}" if isinstance(cell.value, ShownNumber) else cell.text().strip()
    number = _NUMBER.fullmatch(text)
    if number is None:
        raise cell.broken("is not a plain number such as 1234.5", "Write it so, or leave :number out.")
    return float(text) if number["rest"] else int(text)
