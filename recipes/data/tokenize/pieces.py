"""Check that a template writes every piece of a chat once and in order: each thought, text, call and result.

A row's own words cannot show that, since they may repeat and a template may escape them. So the row's outline is
rendered too, with a numbered marker for each piece. Most rows share a few outlines.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from recipes.data.examples import IMAGE, BrokenRow, MarkedText, Message, Remark
from recipes.data.tokenize.thinking import thought_and_text

_MARKER = re.compile(r"ProbePiece(\d+)End")
_FIX = "model.chat_template=chatml keeps it"
# The kinds of piece, in the words that warnings use for them.
_TEXT_BY_ROLE = {"system": "a system message", "user": "a question", "assistant": "a reply", "tool": "a tool's result"}
_THOUGHT = "the reasoning"
_CALL = "a call"


class Outline(NamedTuple):
    """The pieces that a message has, without their words."""

    role: str
    thought: str  # where the thought is: "key" for `reasoning_content`, "inline" for <think> tags, or "" for none
    has_text: bool
    calls: int

    @classmethod
    def of(cls, message: Message) -> Outline:
        """Return the outline of a message."""
        thought, text = _thought_and_text_of_any_role(message)
        if not thought:
            thought_place = ""
        elif "</think>" in message["content"]:
            thought_place = "inline"
        else:
            thought_place = "key"
        return cls(message["role"], thought_place, bool(text), len(message.get("tool_calls", ())))


class ProbeChat:
    """A chat with the given outlines, in which each piece is a numbered marker.

    `prompt` has the messages before `first_reply`, and `reply` has the others, which are learnt.
    """

    def __init__(self, outlines: Sequence[Outline], first_reply: int) -> None:
        self._kinds: list[str] = []  # the kind of each piece, by the number of its marker
        self._unanswered_call_ids: list[str] = []
        self.prompt = [self._build_message(outline) for outline in outlines[:first_reply]]
        self._first_learnt_piece = len(self._kinds)
        self.reply = [self._build_message(outline) for outline in outlines[first_reply:]]

    def faults(self, rendered: MarkedText) -> list[Remark]:
        """Return a warning for each piece that a rendering of this chat loses, repeats or puts out of order.

        Raise `BrokenRow` if a call or a result is lost, since a row without one would teach nonsense.
        """
        reply_start = rendered.spans[0][0]
        in_prompt = _marker_numbers(rendered.text[:reply_start])
        in_reply = _marker_numbers(rendered.text[reply_start:])
        written = in_prompt + in_reply

        faults = []
        for number, kind in enumerate(self._kinds):
            if number >= self._first_learnt_piece:
                is_lost = number not in in_reply
            else:
                # A template may drop the thoughts of earlier replies.
                is_lost = number not in in_prompt and kind != _THOUGHT

            if is_lost:
                if kind in (_CALL, _TEXT_BY_ROLE["tool"]):
                    raise BrokenRow(f"the chat template leaves out {kind}. Mend the row; {_FIX}.")
                faults.append(_lost(kind))
            elif written.count(number) > 1:
                faults.append(Remark(f"the chat template writes {kind} twice; {_FIX} once", is_warning=True))
        return faults + self._order_faults(written)

    def _order_faults(self, written: list[int]) -> list[Remark]:
        """Return a warning for each place where the marker numbers in `written` go down instead of up."""
        # Templates put a system prompt where they like.
        order = [number for number in dict.fromkeys(written) if self._kinds[number] != _TEXT_BY_ROLE["system"]]
        faults = []
        for number, next_number in itertools.pairwise(order):
            if number > next_number:
                swapped = f"{self._kinds[number]} before {self._kinds[next_number]} that precedes it"
                faults.append(Remark(f"the chat template writes {swapped}; {_FIX} in order", is_warning=True))
        return faults

    def _build_message(self, outline: Outline) -> Message:
        """Return a message with a new marker for each piece in the outline. A result answers the oldest open call."""
        thought = ""
        if outline.thought:
            thought = self._new_marker(_THOUGHT)
        content = ""
        if outline.has_text:
            content = self._new_marker(_TEXT_BY_ROLE[outline.role])
        if outline.thought == "inline":
            content = f"<think>\n{thought}\n</think>\n\n{content}"
        message: Message = {"role": outline.role, "content": content}

        if outline.role == "tool":
            call_id = self._unanswered_call_ids.pop(0) if self._unanswered_call_ids else "000000000"
            return message | {"name": "f", "tool_call_id": call_id}

        calls = [self._build_call() for _ in range(outline.calls)]
        self._unanswered_call_ids = [str(call["id"]) for call in calls]
        if outline.thought == "key":
            message["reasoning_content"] = thought
        if calls:
            message["tool_calls"] = calls
        return message

    def _build_call(self) -> dict[str, object]:
        """Return a tool call whose argument is a new marker, and whose id is that marker's number in nine digits."""
        call_id = f"{len(self._kinds):09}"
        function = {"name": "f", "arguments": {"n": self._new_marker(_CALL)}}
        return {"id": call_id, "type": "function", "function": function}

    def _new_marker(self, kind: str) -> str:
        """Record another piece of this kind, and return the numbered text that stands for it."""
        self._kinds.append(kind)
        return f"ProbePiece{len(self._kinds) - 1}End"


def changed_words(prompt: Sequence[Message], reply: Message, rendered: MarkedText) -> Iterator[Remark]:
    """Yield a warning for each of a row's own texts that the template changed or left out of `rendered`.

    The texts checked are the reply, its thought, and the prompt's messages since the previous reply.
    """
    rendered_reply = rendered.text[rendered.spans[0][0] :]
    thought, text = _thought_and_text_of_any_role(reply)
    if thought not in rendered_reply:
        yield _lost(_THOUGHT)
    if text not in rendered_reply:
        yield _lost(_TEXT_BY_ROLE["assistant"])

    for message in reversed(prompt):
        if message["role"] == "assistant":
            break
        for words in map(str.strip, message["content"].split(IMAGE)):
            if words not in rendered.text and _json_escaped(words) not in rendered.text:
                yield _lost(_TEXT_BY_ROLE[message["role"]])


def _marker_numbers(text: str) -> list[int]:
    return [int(number) for number in _MARKER.findall(text)]


def _json_escaped(text: str) -> str:
    """Return a text as it stands between the quotes of a JSON string, which is how some templates write it."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _thought_and_text_of_any_role(message: Message) -> tuple[str, str]:
    """Return a message's thought and its text, both stripped. Only the assistant's messages have a thought."""
    if message["role"] == "assistant":
        return thought_and_text(message)
    return "", message["content"].strip()


def _lost(kind: str) -> Remark:
    """Return the warning that the template loses a piece of this kind, such as "a question"."""
    return Remark(f"the chat template changes or leaves out {kind}. {_FIX}", is_warning=True)
