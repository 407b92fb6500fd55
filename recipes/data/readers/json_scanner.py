"""Takes JSON values from a stream one at a time, so that memory holds a row and not the file.

`json` decodes each. The streaming parsers cannot go on after a broken row or say its line, and refuse what real files
have: NaN, raw tabs, half an emoji, a comma after the last row.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from recipes.data.examples import BrokenRow
from recipes.data.limits import MAX_CHARACTERS, TooDeep, TooLong

_CHUNK = 1 << 20
# Between rows: commas, the BOMs of joined files, comment lines, and the fences around a chatbot's answer.
_FILLER = re.compile(r"(?:[\s,\ufeff\x00\x1a]+|(?://|#|```)[^\n]*)*")
# A literal or an escape that the buffer's end has cut in two is reported at its start.
_LONGEST_LITERAL = 16


class JsonScanner:
    def __init__(self, blocks: Iterator[str]) -> None:
        self._blocks = blocks
        self._decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)
        self._buffer, self._at = "", 0
        self._line, self._counted = 1, 0

    @property
    def line(self) -> int:
        self._line += self._buffer.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def next_character(self) -> str:
        """Move on to the next value or bracket, and return how it begins, or nothing at the end."""
        while (end := _filler_end(self._buffer, self._at)) >= len(self._buffer) - 2 and self._read_more():
            pass
        self._at = end
        return self._buffer[end : end + 1]

    def step(self) -> None:
        self._at += 1

    def take(self) -> Any:
        value, self._at = self._decode(inside=False)
        return value

    def peek(self, *, inside: bool = False) -> Any:
        """The next value, or the first one inside the next bracket. None if that is not valid."""
        try:
            return self._decode(inside=inside)[0]
        except TooLong:
            raise
        except BrokenRow:
            return None

    def skip_row(self, *, in_array: bool) -> bool:
        """Pass over a broken row, to the next line that begins as it does. False if rows have no lines of their own."""
        indent = self._buffer[self._buffer.rfind("\n", 0, self._at) + 1 : self._at]
        if in_array and indent.strip():
            return False
        is_object = self._buffer.startswith("{", self._at)
        inner = rf"{re.escape(indent)}\{{|\]" if in_array else r" ?\{|\[" if is_object else r"[^\S\n]*[{\[]"
        pattern = re.compile(rf"\n(?={inner})")
        while not (found := pattern.search(self._buffer, self._at)):
            self._at = max(self._at, len(self._buffer) - len(indent) - 2)
            if not self._read_more():
                break
        self._at = found.end() if found else len(self._buffer)
        return True

    def _decode(self, *, inside: bool) -> tuple[Any, int]:
        while True:
            start = _filler_end(self._buffer, self._at + 1) if inside else self._at
            try:
                value, end = self._decoder.raw_decode(self._buffer, start)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - _LONGEST_LITERAL
                if may_go_on and len(self._buffer) - self._at > MAX_CHARACTERS:
                    raise TooLong from None
                if not (may_go_on and self._read_more()):
                    raise self._not_json(error) from None
            except RecursionError:
                raise TooDeep from None
            except ValueError:
                raise BrokenRow("it holds a number of thousands of digits. Put that in quotes.") from None
            else:
                if end < len(self._buffer) or not self._read_more():
                    return value, end

    def _not_json(self, error: json.JSONDecodeError) -> BrokenRow:
        line = self.line + self._buffer.count("\n", self._at, error.pos)
        before = self._buffer[max(self._at, error.pos - 30) : error.pos + 10]
        return BrokenRow(
            f"it is not valid JSON: {error.msg.removesuffix(' at')} at line {line}, column {error.colno}, "
            f"near `{' '.join(before.split())}`. Mend it there."
        )

    def _read_more(self) -> bool:
        """At least doubles what is left, so that a long value is not decoded over and over."""
        more = "".join(itertools.islice(self._blocks, 1 + (len(self._buffer) - self._at) // _CHUNK))
        if more:
            # The start of the current line stays if it is near, since columns and indents are counted from it.
            keep = max(self._buffer.rfind("\n", 0, self._at) + 1, self._at - _CHUNK, 0)
            self._line, self._counted = self.line, self._at - keep
            self._buffer, self._at = self._buffer[keep:] + more, self._at - keep
        return bool(more)


def _filler_end(text: str, start: int) -> int:
    found = _FILLER.match(text, start)
    return found.end() if found else start


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json` would keep the last of two values, and so lose half of a chat that was written as one object."""
    values = dict(pairs)
    if len(values) < len(pairs):
        for key, value in pairs:
            if values[key] != value:
                raise BrokenRow(f'it has the key "{key}" twice in one object. Keep one.')
    return values
