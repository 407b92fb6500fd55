"""A chat template in Go's language, which is the only one that Ollama takes.

Jinja cannot be translated, but it can be observed. A prompt is the chat's pieces with some fixed text between each two,
and that text depends only on the kinds of the two. It is read off chats whose pieces are known.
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
from recipes.inference.prompting import Prompter

Glue = dict[tuple[str, str], str]  # by the kinds of the piece before and the piece after
_CONTENT = "{{ .Content }}"
_ARGUMENTS = '{"n": "ProbeCall"}'
_SECOND_TOOL = TOOL | {"function": TOOL["function"] | {"name": "g"}}  # type: ignore[operator]
_CALL = re.compile(r'\{"name": "f", "(arguments|parameters)": ' + re.escape(_ARGUMENTS) + r"\}")
_ROLES = {"S": "system", "U": "user", "A": "assistant", "R": "tool"}
# Each letter is a message. C is a reply of one call, D one of two, and E one with text and a call.
_ABILITIES = {
    "plain chats": (["U"], 0),
    "system prompts": (["SU"], 0),
    "several turns": (["UAUAU", "SUAU"], 0),
    "tools": (["U", "SU", "UCRAUCRCR"], 2),
}
_IF_POSSIBLE = ["UDRR", "UER", "UCRU"]


@dataclass
class GoTemplate:
    text: str = ""
    lacks: dict[str, str] = field(default_factory=dict)  # each ability that is not carried over, and why
    has: list[str] = field(default_factory=list)


def go_template(of_run: Prompter, *, without: str) -> GoTemplate:
    """`without` is the BOS that Ollama adds by itself."""
    prompter, learnt_options = Prompter(of_run.tokenizer, replace(of_run.rules, template=None)), of_run.rules.switches
    made, thinking = GoTemplate(), prompter.template.thinking
    channel = thinking.channel if thinking.channel and not (thinking.off and thinking.off == learnt_options) else None
    modes = [thinking.on, thinking.off] if channel and thinking.on else [{}]
    glues: list[Glue] = [{} for _ in modes]
    calls: list[str] = []
    for ability, (outlines, tools) in _ABILITIES.items():
        found = [_learnt(glue, outlines, tools, mode, prompter, calls) for glue, mode in zip(glues, modes, strict=True)]
        if None in found:
            made.lacks[ability] = "the chat template writes them in a way that Ollama's language cannot follow"
        else:
            glues = list(filter(None, found))
            made.has.append(ability)
    for outline in _IF_POSSIBLE if "tools" in made.has else ():
        glues = [
            _learnt(glue, [outline], 2, mode, prompter, calls) or glue for glue, mode in zip(glues, modes, strict=True)
        ]
    if channel:
        made.has.append("thinking")
    elif thinking.channel:
        made.lacks["thinking"] = "the run learnt with it switched off"
    elif "reasoning" not in prompter.template.lacks:
        made.lacks["thinking"] = "Ollama would not tell this model's thoughts from its replies"
    glues = [
        {(a, b): text.removeprefix(without) if "start" in a else text for (a, b), text in glue.items()}
        for glue in glues
    ]
    question = _question(of_run.rules.template)
    bodies = [_body(glue, question, calls[0] if "tools" in made.has else None) for glue in glues]
    made.text = _hints(glues[0], channel) + (
        f"{{{{ if .Think }}}}{bodies[0]}{{{{ else }}}}{bodies[1]}{{{{ end }}}}" if bodies[1:] else bodies[0]
    )
    return made


def _learnt(
    known: Glue, outlines: list[str], tools: int, mode: Mapping[str, Any], prompter: Prompter, calls: list[str]
) -> Glue | None:
    """What is known, with what these chats show. None if they contradict it."""
    glue = dict(known)
    for outline in outlines:
        chat = Chat(
            [_message(letter, at) for at, letter in enumerate(outline)],
            [TOOL, _SECOND_TOOL][:tools] or None,
            dict(mode),
        )
        try:
            text = prompter.text(chat)
        except BrokenRow:
            return None
        before = "start, with tools" if tools else "start"
        for kind, pattern in (*_pieces(chat), ("end", re.compile(r"\Z"))):
            if (
                not (match := pattern.search(text))
                or glue.setdefault((before, kind), text[: match.start()]) != text[: match.start()]
            ):
                return None
            calls += [match[1]] if kind == "call" else []
            before, text = kind, text[match.end() :]
    return glue


def _message(letter: str, number: int) -> Message:
    if letter in _ROLES:
        return {"role": _ROLES[letter], "content": f"Probe{number}Words"}
    call = {"type": "function", "function": {"name": "f", "arguments": json.loads(_ARGUMENTS)}}
    return {
        "role": "assistant",
        "content": f"Probe{number}Words" * (letter == "E"),
        "tool_calls": [call] * (1 + (letter == "D")),
    }


def _pieces(chat: Chat) -> Iterator[tuple[str, re.Pattern[str]]]:
    """In the order in which the Go template writes them."""
    system = [message for message in chat.messages if message["role"] == "system"]
    yield from (("system", re.compile(message["content"])) for message in system)
    for tool in chat.tools or ():
        yield "declaration", re.compile("|".join(re.escape(json.dumps(tool, indent=indent)) for indent in (None, 4)))
    for message in chat.messages[len(system) :]:
        yield from [(message["role"], re.compile(message["content"]))] * bool(message["content"])
        yield from [("call", _CALL)] * len(message.get("tool_calls", ()))


def _question(template: PromptTemplate | None) -> str:
    """A user's message, inside `dataset.prompt` unless it has those words already."""
    if template is None:
        return _CONTENT
    has_ending = " ".join(_has_text(ending, at_end=True) for ending in template.endings)
    has_words = f"and {_has_text(template.opening, at_end=False)} (or {has_ending})"
    filled = _CONTENT.join(f"{{{{ {_go(piece)} }}}}" for piece in template.pieces)
    return f"{{{{ if {has_words} }}}}{_CONTENT}{{{{ else }}}}{filled}{{{{ end }}}}"


def _has_text(text: str, *, at_end: bool) -> str:
    """Go's templates can neither test a string's ends nor subtract. The length of a slice gives the difference."""
    size = len(text.encode())
    bounds = f"(len (slice .Content {size}))" if at_end else f"0 {size}"
    return f"(and (ge (len .Content) {size}) (eq (slice .Content {bounds}) {_go(text)}))"


def _body(glue: Glue, question: str, arguments_key: str | None) -> str:
    def piece(kind: str, value: str) -> str:
        cases = [
            f"if eq $last {_go(before)} }}}}{{{{ {_go(text)} }}}}"
            for (before, after), text in glue.items()
            if after == kind
        ]
        between = "{{ " + "{{ else ".join(cases) + "{{ end }}" if cases else ""
        return f"{between}{value}{{{{ $last = {_go(kind)} }}}}"

    text = '{{ $last := "start" }}'
    if arguments_key:
        text += '{{ if .Tools }}{{ $last = "start, with tools" }}{{ end }}'
    text += "{{ if .System }}" + piece("system", "{{ .System }}") + "{{ end }}"
    if arguments_key:
        text += "{{ range .Tools }}" + piece("declaration", "{{ json . }}") + "{{ end }}"
    text += "{{ range .Messages }}"
    for role in ("user", "assistant", "tool"):
        condition = f"eq .Role {_go(role)}" if role != "assistant" else 'and (eq .Role "assistant") .Content'
        text += f"{{{{ if {condition} }}}}" + piece(role, question if role == "user" else _CONTENT) + "{{ end }}"
    if arguments_key:
        call = (
            f'{{{{ "{{" }}}}"name": {{{{ json .Function.Name }}}}, "{arguments_key}": {{{{ .Function.Arguments }}}}}}'
        )
        text += "{{ range .ToolCalls }}" + piece("call", call) + "{{ end }}"
    return text + "{{ end }}" + piece("end", "")


def _hints(glue: Glue, channel: tuple[str, str] | None) -> str:
    """Ollama finds the tags of calls and thoughts by looking at a template's text, even where that is never reached."""
    hints = ""
    if ("user", "call") in glue:
        tag = glue["user", "call"].removeprefix(glue.get(("user", "assistant"), "")).strip()
        hints += "{{ if .ToolCalls }}" + (tag if re.fullmatch(r"[^{\"]+", tag) else '{"') + "{{ end }}"
    if channel:
        hints += f"{{{{ if true }}}}{channel[0].strip()}{{{{ .Thinking }}}}{channel[1].strip()}{{{{ end }}}}"
    return "{{ if false }}{{ range .Messages }}" + hints + "{{ end }}{{ end }}" if hints else ""


def _go(text: str) -> str:
    """In ASCII, and without a quote inside, so that a Modelfile holds it unchanged."""
    escaped = (
        one if " " <= one <= "~" and one not in '"\\' else r"\n" if one == "\n" else f"\\U{ord(one):08x}"
        for one in text
    )
    return f'"{"".join(escaped)}"'
