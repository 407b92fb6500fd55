"""Builds a chat template in Go's template language, which is the only one that a Modelfile takes.

A Jinja template cannot be translated, but it can be observed. A prompt is made of the chat's pieces: the system prompt,
the tools' declarations, the messages' texts and the tool calls. Between two pieces the template writes a fixed
separator, which depends only on the kinds of the two. This module renders probe chats whose pieces are known, reads the
separators off the result, and writes a Go template that puts the same separators between the same kinds of piece.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from recipes.data.examples import BrokenRow, Chat, Message
from recipes.data.prompt_rules import PromptTemplate
from recipes.data.tokenize.template import TOOL
from recipes.export.gguf.server_variables import has_thinking_off
from recipes.inference.prompting import Prompter

Separators = dict[tuple[str, str], str]  # by the kinds of the piece before and the piece after
_START = "start"  # the kind of "piece" that comes before the first real one
_START_WITH_TOOLS = "start, with tools"

_CONTENT = "{{ .Content }}"
_END = "{{ end }}"
_ARGUMENTS = '{"n": "ProbeCall"}'
_SECOND_TOOL = TOOL | {"function": TOOL["function"] | {"name": "g"}}  # type: ignore[operator]
_CALL = re.compile(r'\{"name": "f", "(arguments|parameters)": ' + re.escape(_ARGUMENTS) + r"\}")

# A probe chat is given as an outline, in which each letter is a message. Beside the roles here, C is a reply of one
# tool call, D a reply of two calls, and E a reply with both text and a call.
_ROLES = {"S": "system", "U": "user", "A": "assistant", "R": "tool"}
_OUTLINES_BY_FEATURE = {
    "plain chats": ["U"],
    "system prompts": ["SU"],
    "several turns": ["UAUAU", "SUAU"],
    "tools": ["U", "SU", "UCRAUCRCR"],
}
_OPTIONAL_TOOL_OUTLINES = ["UDRR", "UER", "UCRU"]  # tools count as supported even if these cannot be followed


@dataclass
class GoTemplate:
    """A template for Ollama, and which features of the Jinja chat template it carries over."""

    text: str = ""
    missing: dict[str, str] = field(default_factory=dict)  # each feature that is not carried over, and why
    features: list[str] = field(default_factory=list)


def go_template(run_prompter: Prompter, *, added_bos: str) -> GoTemplate:
    """Return a Go template that writes the prompts that `run_prompter` writes, as far as Go's language allows.

    `added_bos` is the BOS token that Ollama puts before a prompt by itself, or "". The template leaves it out.
    """
    prompter = Prompter(run_prompter.tokenizer, replace(run_prompter.rules, template=None))
    thinking = prompter.template.thinking
    thought_tags = thinking.channel
    if has_thinking_off(run_prompter):  # Ollama would switch it on for a request that does not mention it
        thought_tags = None
    modes: list[Mapping[str, Any]] = [{}]
    if thought_tags and thinking.on:
        modes = [thinking.on, thinking.off]

    template = GoTemplate()
    prober = _Prober(prompter)
    separators_by_mode = _probe_features(prober, modes, template)
    if thought_tags:
        template.features.append("thinking")
    elif thinking.channel:
        template.missing["thinking"] = "the run learnt with it switched off"
    elif "reasoning" not in prompter.template.lacks:
        template.missing["thinking"] = "Ollama would not tell this model's thoughts from its replies"

    separators_by_mode = [_without_bos(separators, added_bos) for separators in separators_by_mode]
    user_content = _user_content(run_prompter.rules.template)
    arguments_key = None
    if "tools" in template.features:
        arguments_key = prober.arguments_key
    bodies = [_body(separators, user_content, arguments_key) for separators in separators_by_mode]

    template.text = _parser_hints(separators_by_mode[0], thought_tags)
    if len(bodies) == 1:
        template.text += bodies[0]
    else:
        template.text += _if_else(".Think", bodies[0], bodies[1])
    return template


def _probe_features(prober: _Prober, modes: list[Mapping[str, Any]], template: GoTemplate) -> list[Separators]:
    """Return the separators for each mode, and list each feature in `template.features` or in `template.missing`.

    A mode is a set of options for the chat template, such as thinking on or off. A feature must work in every mode.
    """
    separators_by_mode: list[Separators] = [{} for _ in modes]
    for feature, outlines in _OUTLINES_BY_FEATURE.items():
        extended_by_mode = []
        for known, mode in zip(separators_by_mode, modes, strict=True):
            extended = prober.extend(known, outlines, mode, with_tools=feature == "tools")
            if extended is not None:
                extended_by_mode.append(extended)
        if len(extended_by_mode) == len(modes):
            separators_by_mode = extended_by_mode
            template.features.append(feature)
        else:
            template.missing[feature] = "the chat template writes them in a way that Ollama's language cannot follow"

    if "tools" in template.features:
        for outline in _OPTIONAL_TOOL_OUTLINES:
            for index, mode in enumerate(modes):
                extended = prober.extend(separators_by_mode[index], [outline], mode, with_tools=True)
                if extended is not None:
                    separators_by_mode[index] = extended
    return separators_by_mode


class _Prober:
    """Renders probe chats with the Jinja chat template, and reads off the separators between their pieces."""

    def __init__(self, prompter: Prompter) -> None:
        self._prompter = prompter
        self.arguments_key: str | None = None  # "arguments" or "parameters", as in the first tool call that was found

    def extend(
        self, known: Separators, outlines: list[str], mode: Mapping[str, Any], *, with_tools: bool
    ) -> Separators | None:
        """Return the `known` separators together with the new ones in the chats that `outlines` describe.

        Return None if the template refuses a chat, leaves out a piece, or contradicts a separator that is known.
        """
        separators = dict(known)
        for outline in outlines:
            messages = [_probe_message(letter, number) for number, letter in enumerate(outline)]
            tools = None
            if with_tools:
                tools = [TOOL, _SECOND_TOOL]
            if not self._read_separators(Chat(messages, tools, dict(mode)), separators):
                return None
        return separators

    def _read_separators(self, chat: Chat, separators: Separators) -> bool:
        """Add the separators in one chat's prompt to `separators`. Return whether the prompt fits those known."""
        try:
            remaining = self._prompter.text(chat)
        except BrokenRow:
            return False

        previous_kind = _START_WITH_TOOLS if chat.tools else _START
        for kind, pattern in _pieces(chat):
            match = pattern.search(remaining)
            if not match:
                return False
            separator = remaining[: match.start()]
            known_separator = separators.setdefault((previous_kind, kind), separator)
            if separator != known_separator:
                return False
            if kind == "call" and self.arguments_key is None:
                self.arguments_key = match[1]
            previous_kind = kind
            remaining = remaining[match.end() :]
        return True


def _probe_message(letter: str, number: int) -> Message:
    """Return the message for one letter of an outline. Its text includes `number`, to be found again in the prompt."""
    text = f"Probe{number}Words"
    if letter in _ROLES:
        return {"role": _ROLES[letter], "content": text}

    call = {"type": "function", "function": {"name": "f", "arguments": json.loads(_ARGUMENTS)}}
    if letter == "C":
        return {"role": "assistant", "content": "", "tool_calls": [call]}
    if letter == "D":
        return {"role": "assistant", "content": "", "tool_calls": [call, call]}
    return {"role": "assistant", "content": text, "tool_calls": [call]}


def _pieces(chat: Chat) -> Iterator[tuple[str, re.Pattern[str]]]:
    """Yield the kind of each piece of a probe chat, and a pattern that finds the piece in the rendered prompt.

    The pieces come in the order in which the Go template writes them. The last is the end of the prompt.
    """
    system_messages = [message for message in chat.messages if message["role"] == "system"]
    for message in system_messages:
        yield "system", re.compile(message["content"])
    for tool in chat.tools or ():
        on_one_line = re.escape(json.dumps(tool))
        indented = re.escape(json.dumps(tool, indent=4))
        yield "declaration", re.compile(f"{on_one_line}|{indented}")
    for message in chat.messages[len(system_messages) :]:
        if message["content"]:
            yield message["role"], re.compile(message["content"])
        for _ in message.get("tool_calls", ()):
            yield "call", _CALL
    yield "end", re.compile(r"\Z")


def _without_bos(separators: Separators, bos: str) -> Separators:
    """Return a copy of the separators in which those that open a prompt do not begin with `bos`."""
    result = dict(separators)
    for (before, after), text in separators.items():
        if before in (_START, _START_WITH_TOOLS):
            result[before, after] = text.removeprefix(bos)
    return result


def _user_content(template: PromptTemplate | None) -> str:
    """Return Go code that writes a user's message inside the run's `dataset.prompt`, unless it has those words."""
    if template is None:
        return _CONTENT
    has_opening = _content_starts_with(template.opening)
    ending_tests = " ".join(_content_ends_with(ending) for ending in template.endings)
    inside_prompt = _CONTENT.join(_literal(piece) for piece in template.pieces)
    return _if_else(f"and {has_opening} (or {ending_tests})", _CONTENT, inside_prompt)


def _content_starts_with(text: str) -> str:
    """Return a Go condition that a message starts with `text`. Go's templates have no such test, only slices."""
    size = len(text.encode())
    return f"(and (ge (len .Content) {size}) (eq (slice .Content 0 {size}) {_quoted(text)}))"


def _content_ends_with(text: str) -> str:
    """Return a Go condition that a message ends with `text`.

    Go's templates have no such test, and cannot subtract. The length of a slice gives the offset of the ending instead.
    """
    size = len(text.encode())
    offset = f"(len (slice .Content {size}))"
    return f"(and (ge (len .Content) {size}) (eq (slice .Content {offset}) {_quoted(text)}))"


def _body(separators: Separators, user_content: str, arguments_key: str | None) -> str:
    """Return Go code that writes a whole prompt: each piece of the chat, with the right separator before it.

    `user_content` is the code for a user's message. `arguments_key` is the JSON key of a tool call's arguments, or None
    to leave tools out.
    """
    code = '{{ $last := "start" }}'
    if arguments_key:
        code += _if(".Tools", '{{ $last = "start, with tools" }}')
    code += _gather_system_messages()
    code += _if("$system", _piece(separators, "system", "{{ $system }}"))
    if arguments_key:
        code += _range(".Tools", _piece(separators, "declaration", "{{ json . }}"))

    message = _if('eq .Role "user"', _piece(separators, "user", user_content))
    message += _if('and (eq .Role "assistant") .Content', _piece(separators, "assistant", _CONTENT))
    message += _if('eq .Role "tool"', _piece(separators, "tool", _CONTENT))
    if arguments_key:
        call = '{{ "{" }}"name": {{ json .Function.Name }}, "' + arguments_key + '": {{ .Function.Arguments }}}'
        message += _range(".ToolCalls", _piece(separators, "call", call))
    return code + _range(".Messages", message) + _piece(separators, "end", "")


def _gather_system_messages() -> str:
    """Return Go code that joins the system and developer messages in `$system`. Ollama's `.System` lacks the latter."""
    append = _if("$system", r'{{ $system = print $system "\n\n" }}') + "{{ $system = print $system .Content }}"
    return '{{ $system := "" }}' + _range(".Messages", _if('eq .Role "system" "developer"', append))


def _piece(separators: Separators, kind: str, content: str) -> str:
    """Return Go code that writes the separator before a piece of this kind, and then the piece's `content`.

    The separator depends on the kind of the previous piece, which the code keeps in the Go variable `$last`.
    """
    code = ""
    keyword = "if"
    for (before, after), separator in separators.items():
        if after == kind:
            code += _action(f"{keyword} eq $last {_quoted(before)}") + _literal(separator)
            keyword = "else if"
    if code:
        code += _END
    return code + content + _action(f"$last = {_quoted(kind)}")


def _parser_hints(separators: Separators, thought_tags: tuple[str, str] | None) -> str:
    """Return Go code that never runs, but shows Ollama the tags around the model's tool calls and thoughts.

    Ollama finds those tags by reading a template's source, even in a branch that is never reached.
    """
    hints = ""
    if ("user", "call") in separators:
        reply_opening = separators.get(("user", "assistant"), "")
        call_tag = separators["user", "call"].removeprefix(reply_opening).strip()
        if not re.fullmatch(r"[^{\"]+", call_tag):  # the model writes a call as bare JSON
            call_tag = '{"'
        hints += _if(".ToolCalls", call_tag)
    if thought_tags:
        opening, closing = thought_tags
        hints += _if("true", opening.strip() + "{{ .Thinking }}" + closing.strip())
    if not hints:
        return ""
    return _if("false", _range(".Messages", hints))


def _action(code: str) -> str:
    """Return the Go code between double braces, which is how a template marks it as code."""
    return "{{ " + code + " }}"


def _if(condition: str, body: str) -> str:
    """Return Go template code that writes `body` if the condition holds."""
    return _action(f"if {condition}") + body + _END


def _if_else(condition: str, body: str, otherwise: str) -> str:
    """Return Go template code that writes `body` if the condition holds, and `otherwise` if it does not."""
    return _if(condition, body + "{{ else }}" + otherwise)


def _range(items: str, body: str) -> str:
    """Return Go template code that writes `body` once for each of the items."""
    return _action(f"range {items}") + body + _END


def _literal(text: str) -> str:
    """Return Go template code that writes exactly this text."""
    return _action(_quoted(text))


def _quoted(text: str) -> str:
    """Return the text as a Go string, in ASCII and with no quote inside, so that a Modelfile holds it unchanged."""
    escaped = []
    for character in text:
        if " " <= character <= "~" and character not in '"\\':
            escaped.append(character)
        elif character == "\n":
            escaped.append(r"\n")
        else:
            escaped.append(f"\\U{ord(character):08x}")
    return '"' + "".join(escaped) + '"'
