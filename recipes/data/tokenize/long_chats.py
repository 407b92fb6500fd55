"""Render a long chat reply by reply, in time that grows with its length and not with the square of its length.

Each reply needs the text of everything before it, as the template writes that text while the reply is the last. Most
templates write a message alike wherever it stands, and treat only the last few in another way. So a reply is rendered
after the chat's opening and a short window of recent messages, and the text between the two is taken from an earlier
rendering.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

from recipes.data.examples import MarkedText, Message

# Takes a prompt and the index of the reply that is to follow it, and returns their text with the reply's span.
Render = Callable[[list[Message], int], MarkedText]

_WINDOW = 6  # messages, after which the window moves on at the next question
_LONGEST_WINDOW = 16  # messages, after which the window moves on even among the calls that answer one question


class WindowedChat:
    """Renders the replies of one chat in order, giving the template only the opening and the recent messages."""

    def __init__(self, messages: list[Message], first_reply: int, render: Render, thinks: Sequence[bool]) -> None:
        """`thinks` says for each message how the thinking switch is set, which may change every message's text."""
        self._messages = messages
        self._opening = messages[:first_reply]
        self._render = render
        self._thinks = thinks

        self._window_start = first_reply  # always the index of a reply
        # The text before the window, in a rendering that skips from the opening to the window, and in the whole chat.
        self._short_prefix = ""
        self._full_prefix = ""

        self._last_index = first_reply
        self._last_text = MarkedText("", ())
        self._has_agreed = True

    def render_reply(self, index: int) -> MarkedText:
        """Return the chat's text up to the end of the reply at `index`. Replies must be asked for in order."""
        if self._thinks[index] != self._thinks[self._last_index] or self._has_question_after_skipped_calls(index):
            self._reset_window()
        elif self._should_move(index):
            self._move_window()

        self._last_text = self._render_through_window(index)
        self._last_index = index
        return self._last_text

    def agrees_with_whole(self) -> bool:
        """Return whether the texts so far equal renderings of the whole chat. They differ if turns are numbered.

        A fault in one text is handed on to the next, so only the last text before each reset need be compared.
        """
        self._reset_window()
        return self._has_agreed

    def _reset_window(self) -> None:
        """Widen the window to the whole chat. If it had moved, first compare the last text with a whole rendering."""
        if self._window_start > len(self._opening):
            whole = self._render(self._messages[: self._last_index], self._last_index)
            if self._last_text != whole:
                self._has_agreed = False

        self._window_start = len(self._opening)
        self._short_prefix = ""
        self._full_prefix = ""

    def _should_move(self, index: int) -> bool:
        """Return whether the window is so long by the reply at `index` that it should move up to the last reply."""
        if self._last_index <= self._window_start:
            return False
        window_length = index - self._window_start
        last_reply_follows_a_question = self._messages[self._last_index - 1]["role"] == "user"
        if last_reply_follows_a_question:
            return window_length > _WINDOW
        return window_length > _LONGEST_WINDOW

    def _has_question_after_skipped_calls(self, index: int) -> bool:
        """Return whether the window begins amid tool calls, and a new question comes before the reply at `index`.

        A template may then take out the thoughts of the calls before the window, so their saved text is out of date.
        """
        if self._window_start == len(self._opening) or self._messages[self._window_start - 1]["role"] == "user":
            return False
        return any(message["role"] == "user" for message in self._messages[self._window_start : index])

    def _move_window(self) -> None:
        """Make the window begin at the last rendered reply, whose text in the whole chat is known.

        That reply is rendered straight after the opening too. The two texts end alike, and what precedes that shared
        ending in each becomes its prefix.
        """
        short = self._render(self._opening, self._last_index).text
        full = self._last_text.text
        shared_ending = len(os.path.commonprefix([short[::-1], full[-len(short) :][::-1]]))  # noqa: RUF071

        self._window_start = self._last_index
        self._short_prefix = short[: len(short) - shared_ending]
        self._full_prefix = full[: len(full) - shared_ending]

    def _render_through_window(self, index: int) -> MarkedText:
        """Render the opening, the window and the reply at `index`, and swap the short prefix for the full one.

        If the rendering does not begin with the short prefix, reset the window and render the whole chat instead.
        """
        short = self._render(self._opening + self._messages[self._window_start : index], index)
        ((reply_start, reply_end),) = short.spans
        prefix_length = len(self._short_prefix)
        if reply_start < prefix_length or not short.text.startswith(self._short_prefix):
            self._reset_window()
            return self._render(self._messages[:index], index)

        shift = len(self._full_prefix) - prefix_length
        return MarkedText(self._full_prefix + short.text[prefix_length:], ((reply_start + shift, reply_end + shift),))
