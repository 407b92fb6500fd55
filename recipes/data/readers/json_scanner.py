"""Takes JSON values from a stream one at a time, so that memory holds a row and not the whole file.

The `json` module decodes each value. The streaming parsers are not used, because they cannot go on after a broken row
or say its line, and they refuse what real files have: NaN, raw tabs, half an emoji, a comma after the last row.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from recipes.data.examples import BrokenRow
from recipes.data.limits import MAX_CHARACTERS, TooDeep, TooLong

_BLOCK_SIZE = 1 << 20
# What may stand between rows: commas, the BOMs of joined files, comment lines, the fences around a chatbot's answer.
_FILLER = re.compile(r"(?:[\s,\ufeff\x00\x1a]+|(?://|#|```)[^\n]*)*")
# When the buffer's end cuts a literal or an escape in two, `json` reports the error at the start of that literal.
_LONGEST_LITERAL = 16


class JsonScanner:
    """A cursor over JSON text that arrives in blocks. It decodes one value at a time, and knows its line."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self._blocks = blocks
        self._decoder = json.JSONDecoder(object_pairs_hook=_dict_without_conflicts, strict=False)
        self._buffer = ""
        self._position = 0  # of the cursor in the buffer
        # Line ends are counted only when asked for. `_line` is the line at the buffer's index `_counted_up_to`.
        self._line = 1
        self._counted_up_to = 0

    @property
    def line(self) -> int:
        """The number of the line that the cursor is on, from 1."""
        self._line += self._buffer.count("\n", self._counted_up_to, self._position)
        self._counted_up_to = self._position
        return self._line

    def next_character(self) -> str:
        """Move past white space, commas and comments, and return the character there, or "" at the end of the text."""
        while True:
            end = _skip_filler(self._buffer, self._position)
            # The buffer's last two characters may be the start of a comment or a fence.
            if end < len(self._buffer) - 2 or not self._read_more():
                break
        self._position = end
        return self._buffer[end : end + 1]

    def skip_character(self) -> None:
        """Move past the bracket or colon that `next_character` has just returned."""
        self._position += 1

    def take(self) -> Any:
        """Return the value at the cursor and move past it. Raise `BrokenRow` if it is invalid."""
        value, self._position = self._decode(inside=False)
        return value

    def peek(self, *, inside: bool = False) -> Any:
        """Return the value at the cursor without moving, or with `inside` the first item of the array there.

        Return None if the value is invalid, but raise `TooLong` if it is too long.
        """
        try:
            value, _ = self._decode(inside=inside)
        except TooLong:
            raise
        except BrokenRow:
            return None
        return value

    def skip_broken_row(self, *, in_array: bool) -> bool:
        """Move from the broken row at the cursor to the next line that begins as a row does, or to the text's end.

        Return False, without moving, if the rows of an array do not begin on lines of their own.
        """
        line_start = self._buffer.rfind("\n", 0, self._position) + 1
        indent = self._buffer[line_start : self._position]
        if in_array and indent.strip():
            return False

        if in_array:
            row_start = rf"{re.escape(indent)}\{{|\]"  # an object with the same indent, or the array's end
        elif self._buffer.startswith("{", self._position):
            row_start = r" ?\{|\["  # a line that is indented further is a part of the broken object
        else:
            row_start = r"[^\S\n]*[{\[]"
        pattern = re.compile(rf"\n(?={row_start})")

        while True:
            match = pattern.search(self._buffer, self._position)
            if match:
                self._position = match.end()
                return True
            # Stay just far enough back to find a match that the buffer's end has cut in two.
            self._position = max(self._position, len(self._buffer) - len(indent) - 2)
            if not self._read_more():
                self._position = len(self._buffer)
                return True

    def _decode(self, *, inside: bool) -> tuple[Any, int]:
        """Decode the value at the cursor, reading more text as needed, and return it with its end in the buffer.

        With `inside`, decode the first value after the bracket at the cursor. Raise `BrokenRow` for an invalid value.
        """
        while True:
            start = self._position
            if inside:
                start = _skip_filler(self._buffer, start + 1)
            try:
                value, end = self._decoder.raw_decode(self._buffer, start)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - _LONGEST_LITERAL
                if may_be_cut and len(self._buffer) - self._position > MAX_CHARACTERS:
                    raise TooLong from None
                if not may_be_cut or not self._read_more():
                    raise self._syntax_error(error) from None
            except RecursionError:
                raise TooDeep from None
            except ValueError:
                raise BrokenRow("it holds a number with thousands of digits. Put the number in quotes.") from None
            else:
                # A value that reaches the buffer's end, such as a number, may go on in the next block.
                if end < len(self._buffer) or not self._read_more():
                    return value, end

    def _syntax_error(self, error: json.JSONDecodeError) -> BrokenRow:
        """Return a `BrokenRow` that gives a decoding error's line and column in the file, and the text around it."""
        line = self.line + self._buffer.count("\n", self._position, error.pos)
        excerpt = self._buffer[max(self._position, error.pos - 30) : error.pos + 10]
        return BrokenRow(
            f"it is not valid JSON: {error.msg.removesuffix(' at')} at line {line}, column {error.colno}, "
            f"near `{' '.join(excerpt.split())}`. Mend it there."
        )

    def _read_more(self) -> bool:
        """Append more text to the buffer and drop what has been consumed. Return False if no text is left.

        The unread part of the buffer is at least doubled, so that a long value is not decoded over and over.
        """
        block_count = 1 + (len(self._buffer) - self._position) // _BLOCK_SIZE
        more = "".join(itertools.islice(self._blocks, block_count))
        if not more:
            return False

        # The start of the current line is kept if it is near, since columns and indents are counted from there.
        line_start = self._buffer.rfind("\n", 0, self._position) + 1
        keep_from = max(line_start, self._position - _BLOCK_SIZE)
        self._line = self.line  # count the line ends before they are dropped
        self._buffer = self._buffer[keep_from:] + more
        self._position -= keep_from
        self._counted_up_to = self._position
        return True


def _skip_filler(text: str, start: int) -> int:
    """Return the first index from `start` on that is not white space, a comma, a comment or a code fence."""
    filler = _FILLER.match(text, start)
    if filler is None:
        return start
    return filler.end()


def _dict_without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return a JSON object's pairs as a dict. Raise `BrokenRow` if one key has two different values.

    `json` would keep the last value, and so lose half of a chat that was written as one object.
    """
    values = dict(pairs)
    if len(values) < len(pairs):
        for key, value in pairs:
            if values[key] != value:
                raise BrokenRow(f'it has the key "{key}" twice in one object. Keep one.')
    return values
