"""Checks that a template writes every piece of a chat once and in order: each thought, text, call and result.

A row's own words cannot show that, since they may repeat and a template may escape them. So the row's outline is
rendered too, with a numbered marker for each piece. Most rows share a few outlines.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from recipes.data.examples import IMAGE, BrokenRow, Marked, Message, Remark
from recipes.data.tokenize.thinking import thought_and_text

_MARKER = re.compile(r"ProbePiece(\d+)End")
_FIX = "model.chat_template=chatml keeps it"
_TEXT_OF = {"system": "a system message", "user": "a question", "assistant": "a reply", "tool": "a tool's result"}
_THOUGHT, _CALL = "the reasoning", "a call"


class Outline(NamedTuple):
    """What a message has, without its words."""

    role: str
    thought: str  # "key", "inline", or "" for none
    has_text: bool
    calls: int

    @classmethod
    def of(cls, message: Message) -> Outline:
        thought, text = _parts(message)
        place = "inline" if "</think>" in message["content"] else "key"
        return cls(message["role"], place if thought else "", bool(text), len(message.get("tool_calls", ())))


class MarkedChat:
    """A chat of these outlines, whose last messages, from `first_reply` on, are learnt."""

    def __init__(self, outlines: Sequence[Outline], first_reply: int) -> None:
        self._kinds: list[str] = []
        self._unanswered: list[str] = []
        self.prompt = [self._message(outline) for outline in outlines[:first_reply]]
        self._first_learnt = len(self._kinds)
        self.reply = [self._message(outline) for outline in outlines[first_reply:]]

    def faults(self, rendered: Marked) -> list[Remark]:
        """A row without one of its calls or results would teach nonsense, so that breaks it."""
        start, faults = rendered.spans[0][0], []
        before, learnt = (
            list(map(int, _MARKER.findall(text))) for text in (rendered.text[:start], rendered.text[start:])
        )
        for number, kind in enumerate(self._kinds):
            is_learnt = number >= self._first_learnt
            if number not in (learnt if is_learnt else before) and (is_learnt or kind != _THOUGHT):
                if kind in (_CALL, _TEXT_OF["tool"]):
                    raise BrokenRow(f"the chat template leaves out {kind}. Mend the row; {_FIX}.")
                faults.append(_lost(kind))
            elif (before + learnt).count(number) > 1:
                faults.append(Remark(f"the chat template writes {kind} twice; {_FIX} once", is_warning=True))
        # Templates put a system prompt where they like.
        order = [number for number in dict.fromkeys(before + learnt) if self._kinds[number] != _TEXT_OF["system"]]
        for one, next_one in itertools.pairwise(order):
            if one > next_one:
                swapped = f"{self._kinds[one]} before {self._kinds[next_one]} that precedes it"
                faults.append(Remark(f"the chat template writes {swapped}; {_FIX} in order", is_warning=True))
        return faults

    def _message(self, outline: Outline) -> Message:
        thought = self._marker(_THOUGHT) if outline.thought else ""
        message = {"role": outline.role, "content": self._marker(_TEXT_OF[outline.role]) if outline.has_text else ""}
        if outline.thought == "inline":
            message["content"] = f"<think>\n{thought}\n</think>\n\n{message['content']}"
        if outline.role == "tool":
            return message | {"name": "f", "tool_call_id": self._unanswered.pop(0) if self._unanswered else "0" * 9}
        calls = [
            {"id": f"{len(self._kinds):09}", "type": "function", "function": self._call()} for _ in range(outline.calls)
        ]
        self._unanswered = [str(call["id"]) for call in calls]
        thinking = {"reasoning_content": thought} if outline.thought == "key" else {}
        return message | thinking | ({"tool_calls": calls} if calls else {})

    def _call(self) -> dict[str, object]:
        return {"name": "f", "arguments": {"n": self._marker(_CALL)}}

    def _marker(self, kind: str) -> str:
        self._kinds.append(kind)
        return f"ProbePiece{len(self._kinds) - 1}End"


def changed_words(prompt: Sequence[Message], reply: Message, rendered: Marked) -> Iterator[Remark]:
    """What a template does to this row's own words: of the reply, and of the messages since the one before."""
    start = rendered.spans[0][0]
    for kind, words in zip((_THOUGHT, _TEXT_OF["assistant"]), _parts(reply), strict=True):
        if words not in rendered.text[start:]:
            yield _lost(kind)
    for message in reversed(prompt):
        if message["role"] == "assistant":
            break
        for words in map(str.strip, message["content"].split(IMAGE)):
            if words not in rendered.text and json.dumps(words, ensure_ascii=False)[1:-1] not in rendered.text:
                yield _lost(_TEXT_OF[message["role"]])


def _parts(message: Message) -> tuple[str, str]:
    return thought_and_text(message) if message["role"] == "assistant" else ("", message["content"].strip())


def _lost(kind: str) -> Remark:
    return Remark(f"the chat template changes or leaves out {kind}. {_FIX}", is_warning=True)
