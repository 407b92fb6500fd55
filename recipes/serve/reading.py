"""Tells a reply's thought, answer and tool calls apart while its text arrives."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from transformers.utils.chat_parsing import ResponseParser

from recipes.compat.serving import unparsed_text
from recipes.data.examples import Tools
from recipes.serve.text_filters import Trimmer

TextField = Literal["content", "reasoning_content"]
# What the parser raises for a call that is no JSON, or JSON of another shape. Python's parser of JSON recurses.
_UNREADABLE = (ValueError, KeyError, TypeError, AttributeError, RecursionError)


class Piece(NamedTuple):
    """Some text of a reply, and the field of the message to which it belongs."""

    field: TextField
    text: str


class Call(NamedTuple):
    """A call of a tool."""

    name: str
    arguments: str  # a JSON object


@dataclass
class Ending:
    """What is known of a reply only once it has ended."""

    pieces: list[Piece] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    broken_calls: str = ""  # the text from the first call on, if a call was cut short or cannot be parsed


class Reader(Protocol):
    """Makes sense of the text of one reply."""

    has_enough: bool  # whether the rest of the reply is not wanted

    def read(self, text: str) -> list[Piece]:
        """Take the reply's next text, and return the pieces that are now certain."""

    def finish(self, stop_text: str | None) -> Ending:
        """Return the rest. `stop_text` is that of the stop token, or None if the reply reached its limit."""


class PlainReader:
    """Takes all of a reply as its answer, with its white space, as suits a run that continues plain text."""

    has_enough = False

    def read(self, text: str) -> list[Piece]:
        """Return the text as it is."""
        return [Piece("content", text)]

    def finish(self, stop_text: str | None) -> Ending:
        """Return nothing, since nothing is held back."""
        return Ending()


class TemplateReader:
    """Reads a reply in a chat by a response template of transformers."""

    def __init__(self, template: Mapping[str, Any], prompt: str, tools: Tools, *, wants_one_call: bool = False) -> None:
        self.has_enough = False
        self._has_tools = bool(tools)
        self._wants_one_call = wants_one_call
        self._parser = ResponseParser(_for_request(template, tools), prefix=prompt, tools=tools)
        self._trimmer = Trimmer()
        self._unread = ""  # the text that is neither a piece nor a marker so far
        self._call_events: list[dict[str, Any]] = []  # the parser's events from the first call on
        self._is_broken = False  # the parser has failed on a call
        self._rest_is_answer = False

    def read(self, text: str) -> list[Piece]:
        """Take the reply's next text, and return the pieces that are now certain. Calls wait for `finish`."""
        pieces: list[Piece] = []
        for position, character in enumerate(text):  # one by one, to know where a call begins
            if self._rest_is_answer:
                return [*pieces, self._piece("content", text[position:])]
            pieces += self._parse(character)
        return pieces

    def finish(self, stop_text: str | None) -> Ending:
        """Return the last pieces and the calls."""
        if self._rest_is_answer:
            return Ending()
        events = self._call_events + self._last_events(stop_text or "")
        if not self._is_broken and not _have_call(events):
            if not events:  # the template has found no field for the rest, if there is any
                return Ending([self._piece("content", self._unread)])
            return Ending(self._pieces_of(events))

        calls = _calls_in(events)
        if self._wants_one_call:
            calls = calls[:1]
        is_whole = self.has_enough or (stop_text is not None and not self._is_broken)
        if not is_whole or not calls or None in calls:
            return Ending(broken_calls=self._trimmer.passed(self._unread))
        return Ending(self._pieces_of(events), [call for call in calls if call])

    def _parse(self, character: str) -> list[Piece]:
        """Give the parser one character, and return the pieces that it completes."""
        self._unread += character
        events = self._events_of(character)
        if self._call_events or _have_call(events):
            self._call_events += events
            if self._wants_one_call and _calls_in(events):
                self.has_enough = True
            return []

        if events:
            self._unread = unparsed_text(self._parser)
        pieces = self._pieces_of(events)
        if not self._has_tools and any(piece.field == "content" and piece.text for piece in pieces):
            # The answer has begun and no call can follow. So a marker from here on is text, as inside a JSON string.
            self._rest_is_answer = True
            pieces.append(self._piece("content", self._unread))
        return pieces

    def _events_of(self, text: str) -> list[dict[str, Any]]:
        """Give the parser some text, and return its events. It is given no more after a call that it cannot parse."""
        if not self._is_broken:
            try:
                return self._parser.feed(text)
            except _UNREADABLE:
                self._is_broken = True
        return []

    def _last_events(self, stop_text: str) -> list[dict[str, Any]]:
        """Tell the parser that the reply has ended, and return its last events."""
        events = []
        last_event = self._call_events[-1] if self._call_events else {}
        if last_event.get("field") == "tool_calls" and last_event["type"] != "region_close":
            # Some calls close with the stop token. Where they close before it, it is no part of the answer.
            events = self._events_of(stop_text)
        if not self._is_broken:
            try:
                events += self._parser.finalize()[1]
            except _UNREADABLE:
                self._is_broken = True
        return [event for event in events if event.get("text") != stop_text]

    def _pieces_of(self, events: Sequence[Mapping[str, Any]]) -> list[Piece]:
        """Return the thought and the answer in some of the parser's events."""
        pieces = []
        for event in events:
            if event["type"] != "region_chunk":
                if event["field"] != "content":
                    self._trimmer.begin_part()
            elif event["field"] == "content":
                pieces.append(self._piece("content", event["text"]))
            elif event["field"] != "tool_calls":  # templates have several names for a thought
                pieces.append(self._piece("reasoning_content", event["text"]))
        return pieces

    def _piece(self, text_field: TextField, text: str) -> Piece:
        return Piece(text_field, self._trimmer.passed(text))


def _for_request(template: Mapping[str, Any], tools: Tools) -> dict[str, Any]:
    """Return a response template that looks for calls only if the request has tools."""
    fields = dict(template["fields"])
    if not tools:
        fields.pop("tool_calls", None)
    return {**template, "fields": fields}


def _have_call(events: Sequence[Mapping[str, Any]]) -> bool:
    return any(event["field"] == "tool_calls" for event in events)


def _calls_in(events: Sequence[Mapping[str, Any]]) -> list[Call | None]:
    """Return the calls that the parser has closed in these events, with None for each that has another shape."""
    calls = []
    for event in events:
        if event["type"] == "region_close" and event["field"] == "tool_calls":
            values = event["value"] if isinstance(event["value"], list) else [event["value"]]
            calls += [_as_call(value) for value in values]
    return calls


def _as_call(value: Any) -> Call | None:
    """Return the call in a value that the parser found, or None unless it has a name and an object of arguments."""
    try:
        function = value["function"]
        arguments = function.get("arguments") or {}
        if isinstance(arguments, str):  # some templates write them as a string of JSON
            arguments = json.loads(arguments)
        if isinstance(function["name"], str) and isinstance(arguments, dict):
            return Call(function["name"], json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    except _UNREADABLE:
        return None
    return None
