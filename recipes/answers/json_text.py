"""Reads JSON strictly, and knows the ways of writing it that a reply may use when it is held to a schema."""

from __future__ import annotations

import json
import re
from typing import Any

# What may stand between two parts of a JSON text. It is bounded, because small models write white space without end.
WHITE_SPACE = r"(?: ?\r?\n[ \t]{0,64}| {1,2})"
# What may stand before and after the whole answer. Chat templates put such white space there.
MARGIN = r"[ \r\n]{1,4}"

_ESCAPE = r'\\["\\bfnrt]|\\u(?i:d[89ab]..)\\u(?i:d[c-f]..)|\\u(?!(?i:d[89a-f]))'
_STRING = rf'"(?:[^"\\\x7f]++|{_ESCAPE})*+"'
_ALLOWED_TEXT = re.compile(rf'(?:{MARGIN})?+(?:{_STRING}|[^\s"]++|{WHITE_SPACE}(?=\S))*+(?:{MARGIN})?')
_STRING_AND_COLON = re.compile(rf"({_STRING})(\s*:)?")


class RepeatedKey(ValueError):
    """An object has the same key twice. Programs differ in which of its values they take."""

    def __init__(self, key: str) -> None:
        super().__init__(f"the key {key!r} is repeated")
        self.key = key


def parse_strictly(text: str) -> Any:
    """Parse JSON. Raise `RepeatedKey` for a key that an object has twice, and `ValueError` for any other fault."""
    try:
        return _STRICT_DECODER.decode(text)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def is_written_as_allowed(text: str) -> bool:
    """Return whether a reply that is held to a schema could have the white space and escapes of this valid JSON."""
    if not _ALLOWED_TEXT.fullmatch(text):
        return False
    if "\\u" not in text:
        return True
    keys = [string for string, colon in _STRING_AND_COLON.findall(text) if colon]
    return all(map(_has_usual_escapes, keys))


def _has_usual_escapes(quoted_key: str) -> bool:
    """Return whether a key is spelt plainly, or with an escape for each character that is not ASCII."""
    key = json.loads(quoted_key)
    return quoted_key in (json.dumps(key, ensure_ascii=False), json.dumps(key))


def _with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    parsed = {}
    for key, value in pairs:
        if key in parsed:
            raise RepeatedKey(key)
        parsed[key] = value
    return parsed


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_STRICT_DECODER = json.JSONDecoder(object_pairs_hook=_with_unique_keys, parse_constant=_refuse_constant)
