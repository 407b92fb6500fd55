"""Holds a reply to one call of a tool, with arguments that fit the tool's schema, and reads that call back.

The call is written as the chat template writes one, if that has the arguments in JSON. Otherwise it is plain JSON.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from recipes.answers.thoughts import split_thought
from recipes.core.errors import UserError
from recipes.data.examples import BrokenRow, Chat
from recipes.data.tokenize.template import CALLING, QUESTION, TOOL
from recipes.inference.grammars import Grammars
from recipes.inference.prompting import Prompter
from recipes.inference.schemas import json_rule
from recipes.serve.reading import Call, Ending, Piece

_NAME = "ProbeName"
_PROBE_ARGUMENTS = re.compile(r'\{\s*"n"\s*:\s*"ProbeCall"\s*\}')
_COMBINING_KEYWORDS = {"allOf", "anyOf", "oneOf", "$ref"}


@dataclass(frozen=True)
class CallFormat:
    """The text before and after the arguments of a call."""

    before: str = f'{{"name": "{_NAME}", "arguments": '
    after: str = "}"

    @classmethod
    def of(cls, prompter: Prompter, stop_ids: Sequence[int]) -> CallFormat:
        """Return the format of the run's chat template, or that of plain JSON if the template's has no JSON."""
        call = {"id": "123456789", "type": "function", "function": {"name": _NAME, "arguments": {"n": "ProbeCall"}}}
        calling = CALLING | {"tool_calls": [call]}
        try:
            prompt = prompter.text(Chat([QUESTION], [TOOL]))
            chat = prompter.text(Chat([QUESTION, calling], [TOOL]), awaits_reply=False)
        except BrokenRow:
            return cls()

        reply = split_thought(chat.removeprefix(prompt), prompt).answer
        for stop_text in prompter.tokenizer.convert_ids_to_tokens(stop_ids):
            reply = reply.partition(stop_text)[0]
        parts = _PROBE_ARGUMENTS.split(reply.strip())
        if not chat.startswith(prompt) or len(parts) != 2 or _NAME not in parts[0]:
            return cls()
        return cls(*parts)

    def for_tool(self, name: str) -> CallFormat:
        """Return the format with a tool's name filled in."""
        return CallFormat(self.before.replace(_NAME, name), self.after.replace(_NAME, name))


def arguments_rule(function: Mapping[str, Any]) -> str:
    """Return the Lark expression for a function's arguments. Raise `UserError` if its schema cannot be enforced.

    A function takes no other arguments than those that it lists, unless its schema says so.
    """
    schema = function.get("parameters") or {"properties": {}}
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise UserError("a function's parameters must be the schema of an object.")
    defaults: dict[str, Any] = {"type": "object"}
    if "properties" in schema and not _COMBINING_KEYWORDS & schema.keys():
        defaults["additionalProperties"] = False
    return json_rule(defaults | schema)


def call_rule(grammars: Grammars, call_format: CallFormat, functions: Sequence[Mapping[str, Any]]) -> str:
    """Return the Lark expression for one call of any of the functions."""
    alternatives = []
    for function in functions:
        own_format = call_format.for_tool(function["name"])
        before = grammars.text_rule(own_format.before)
        after = grammars.text_rule(own_format.after)
        alternatives.append(f"{before} {arguments_rule(function)} {after}")
    return " | ".join(alternatives)


class ForcedCallReader:
    """Reads a reply that was held to `call_rule`, or to that or a JSON answer. It returns nothing until the end."""

    has_enough = False

    def __init__(self, call_format: CallFormat, names: Sequence[str], prompt: str) -> None:
        self._formats = {name: call_format.for_tool(name) for name in names}
        self._prompt = prompt
        self._text = ""

    def read(self, text: str) -> list[Piece]:
        """Take the reply's next text."""
        self._text += text
        return []

    def finish(self, stop_text: str | None) -> Ending:
        """Return the thought and the call, or the thought and the answer if the reply does not end with a call."""
        calls_by_start = {}
        for name, own_format in self._formats.items():
            for opening in re.finditer(re.escape(own_format.before), self._text):
                arguments = self._text[opening.end() :].rstrip().removesuffix(own_format.after)
                if stop_text is not None and _is_json(arguments):
                    calls_by_start[opening.start()] = Call(name, arguments)

        start = min(calls_by_start, default=len(self._text))
        thought, answer = split_thought(self._text[:start], self._prompt)
        if calls_by_start and not answer.strip():
            return Ending([Piece("reasoning_content", thought)], [calls_by_start[start]])
        thought, answer = split_thought(self._text, self._prompt)
        return Ending([Piece("reasoning_content", thought), Piece("content", answer.strip())])


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
