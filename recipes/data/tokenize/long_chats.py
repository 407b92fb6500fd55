"""Renders a long chat reply by reply, in time that grows with its length and not with the square of that.

Each reply needs the text of all before it, as the template writes that while the reply is the last. Most templates
write a message alike wherever it stands, and treat only the last few in another way. So a reply is rendered after
the chat's opening and a short window of recent messages, and the text between those is taken from the reply before.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

from recipes.data.examples import Marked, Message

# Takes some prompt, and the position of the reply that is to follow it.
Render = Callable[[list[Message], int], Marked]

_WINDOW = 6  # messages, after which it moves on at the next question
_LONGEST_WINDOW = 16  # after which it moves on among the calls that answer one


class WindowedChat:
    def __init__(self, messages: list[Message], first_reply: int, render: Render, thinks: Sequence[bool]) -> None:
        """`thinks` says for each message how the thinking switch is set, which may change every message's text."""
        self._thinks = thinks
        self._messages, self._opening, self._render = messages, messages[:first_reply], render
        self._start = first_reply  # of the window, which is always a reply
        # What stands before the window: in a rendering without the messages between, and in the whole chat.
        self._text_of_opening = self._text_before_window = ""
        self._last_index, self._last = first_reply, Marked("", ())
        self._has_agreed = True

    def reply(self, index: int) -> Marked:
        """The chat's text up to the end of this reply. Replies must be asked for in order."""
        if self._thinks[index] != self._thinks[self._last_index] or self._has_a_question_after_forgotten_calls(index):
            self._widen_to_whole()
        elif self._should_move(index):
            self._move_window()
        self._last_index, self._last = index, self._through_window(index)
        return self._last

    def agrees_with_whole(self) -> bool:
        """Whether the texts so far are the template's for the whole chat. They are not where it numbers the turns.

        A fault in one text is handed on to the next, so only the last before each widening need be compared.
        """
        self._widen_to_whole()
        return self._has_agreed

    def _widen_to_whole(self) -> None:
        if self._start > len(self._opening):
            self._has_agreed &= self._last == self._render(self._messages[: self._last_index], self._last_index)
        self._start = len(self._opening)
        self._text_of_opening = self._text_before_window = ""

    def _should_move(self, index: int) -> bool:
        opens_a_turn = self._messages[self._last_index - 1]["role"] == "user"
        return self._last_index > self._start and index - self._start > (_WINDOW if opens_a_turn else _LONGEST_WINDOW)

    def _has_a_question_after_forgotten_calls(self, index: int) -> bool:
        """A template may then take out the thoughts of those calls."""
        if self._start == len(self._opening) or self._messages[self._start - 1]["role"] == "user":
            return False
        return any(message["role"] == "user" for message in self._messages[self._start : index])

    def _move_window(self) -> None:
        """Let it begin at the last reply, whose whole text is known."""
        short, whole = self._render(self._opening, self._last_index).text, self._last.text
        shared_end = len(os.path.commonprefix([short[::-1], whole[-len(short) :][::-1]]))  # noqa: RUF071
        self._start = self._last_index
        self._text_of_opening = short[: len(short) - shared_end]
        self._text_before_window = whole[: len(whole) - shared_end]

    def _through_window(self, index: int) -> Marked:
        short = self._render(self._opening + self._messages[self._start : index], index)
        ((start, end),), replaced = short.spans, len(self._text_of_opening)
        if start < replaced or not short.text.startswith(self._text_of_opening):
            self._widen_to_whole()
            return self._render(self._messages[:index], index)
        shift = len(self._text_before_window) - replaced
        return Marked(self._text_before_window + short.text[replaced:], ((start + shift, end + shift),))
