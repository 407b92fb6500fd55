"""A chat template, and what it has a place for.

Many templates drop or refuse system prompts, tools or reasoning. For those, a preamble in Jinja writes them into the
text of the messages. It is saved with the tokenizer, so inference sees what training saw.
"""

from __future__ import annotations

import datetime
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recipes.compat.chat_templates import TemplateRenderer
from recipes.compat.library_fields import package_folder
from recipes.core.errors import UserError, did_you_mean, first_line, missing_path
from recipes.data.examples import IMAGE, BrokenRow, Message, Tools
from recipes.data.tokenize.thinking import Thinking
from recipes.images.vision import Vision
from recipes.models.chat_template import TimeLimit

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

FIXED_DATE = datetime.datetime(2025, 1, 1)
QUESTION: Message = {"role": "user", "content": "ProbeQuestion"}
REPLY: Message = {"role": "assistant", "content": "ProbeReply"}
TEACHERS_TEMPLATE = "{#- The teacher's template. -#}"  # opens one that a student has taken over

_OURS = Path(__file__).parents[1] / "templates"
_OTHER = "Mend the row, or name another template with model.chat_template=."
_TODAY = re.compile(r"""strftime_now\(\s*(["'])([^"']*)\1\s*\)""")
_NUMBER = {"type": "object", "properties": {"n": {"type": "integer", "description": "n"}}, "required": ["n"]}
TOOL = {"type": "function", "function": {"name": "f", "description": "ProbeTool", "parameters": _NUMBER}}
_CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"n": "ProbeCall"}}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
RESULT = {"role": "tool", "name": "f", "tool_call_id": _CALL["id"], "content": "ProbeResult"}
_THINKING = [
    REPLY | {"reasoning_content": "ProbeThought"},
    REPLY | {"content": "<think>ProbeThought</think>ProbeReply"},
]
# The roles and keys that give a feature away.
_FEATURES = {"system": "system", "tool": "tools", "tool_calls": "tools", "reasoning_content": "reasoning"}
# For each feature, a chat that uses it, and the words that must come through.
_PROBES: dict[str, tuple[list[Message], Tools, tuple[str, ...]]] = {
    "system": ([{"role": "system", "content": "ProbeSystem"}, QUESTION], None, ("ProbeSystem",)),
    "tools": ([QUESTION, CALLING, RESULT], [TOOL], ("ProbeTool", "ProbeCall", "ProbeResult")),
    "reasoning": ([QUESTION, _THINKING[0]], None, ("ProbeThought",)),
}


def template_source(named: str) -> str:
    """Of `model.chat_template`, which may also be the Jinja itself."""
    if is_jinja(named):
        return named
    try:
        return find_template(named).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"model.chat_template={named} cannot be read as UTF-8: {first_line(error)}") from None


def is_jinja(named: str) -> bool:
    return "{%" in named


def find_template(name: str) -> Path:
    """The file of `model.chat_template`: the user's own, or one that we or TRL ship."""
    if Path(name).is_file():
        return Path(name)
    if Path(name).suffix or "/" in name:
        raise UserError(missing_path("model.chat_template", name))
    theirs = package_folder("trl") / "chat_templates"
    known = {file.stem: file for folder in (theirs, _OURS) for file in folder.glob("*.jinja")}
    if name not in known:
        ours = ", ".join(sorted(file.stem for file in _OURS.glob("*.jinja")))
        raise UserError(
            f"model.chat_template={name} is not a template.{did_you_mean(name, known)} "
            f"Name a Jinja file, {ours}, or one of TRL's in {theirs}, such as llama3 or qwen3."
        )
    return known[name]


def fix_date(tokenizer: PreTrainedTokenizerBase) -> bool:
    """With today's date in every row, a run would be another run tomorrow. Returns whether there was one."""
    before = tokenizer.chat_template
    rewrite(tokenizer, lambda source: _TODAY.sub(lambda call: repr(FIXED_DATE.strftime(call[2])), source))
    return tokenizer.chat_template != before


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, vision: Vision | None = None) -> None:
        self._tokenizer, self._image_token = tokenizer, vision and vision.token
        self._renderer = TemplateRenderer(tokenizer)
        self.lacks: frozenset[str] = frozenset()
        parted = [said | {"content": [{"type": "text", "text": said["content"]}]} for said in (QUESTION, REPLY)]
        takes_text, takes_parts = (
            REPLY["content"] in (self._probe(chat) or "") for chat in ([QUESTION, REPLY], parted)
        )
        if takes_parts and not takes_text:
            rewrite(tokenizer, lambda source: _preamble("parts") + source)
        if vision and self._probe([QUESTION | {"content": f"{IMAGE}ProbeQuestion", "images": [None]}]) is None:
            rewrite(tokenizer, lambda source: _preamble("images_to_text", PLACEHOLDER=vision.placeholder) + source)
        try:
            self.render([QUESTION, REPLY])
        except BrokenRow as error:
            problem = first_line(error.__cause__ or error)
            raise UserError(f"the chat template fails: {problem}. Name another with model.chat_template=.") from error
        self.thinking = Thinking.of(tokenizer.get_chat_template(), lambda options: self._probe([QUESTION], **options))
        lacks = {feature for feature, probe in _PROBES.items() if not self._shows(*probe)}
        lacks -= {"reasoning"} if self.thinking.has_own_channel else set()
        # Whether <think> tags inside a reply will do, or the template wants the thought under its own key.
        apart, inline = (self._probe([QUESTION, reply], **self.thinking.on) or "" for reply in _THINKING)
        is_same = "".join(apart.split()) == "".join(inline.split())
        self.takes_inline_thoughts = "reasoning" in lacks or (is_same and not self.thinking.has_own_channel)
        self.lacks = frozenset(lacks)
        self._bridge = _preamble("bridge", LACKS=sorted(self.lacks))
        if vision:  # it works on text
            before, after = (_preamble(f"images_to_{form}", PLACEHOLDER=IMAGE) for form in ("text", "parts"))
            self._bridge = before + self._bridge + after

    def render(self, messages: Sequence[Message], tools: Tools = None, **options: Any) -> str:
        bridge = self._bridge if self.bridged(messages, tools) else ""
        with TimeLimit(bridge.count("\n")):
            try:
                source = bridge + self._tokenizer.get_chat_template(tools=tools)
                text = self._renderer.render(source, list(map(in_parts, messages)), tools, options)
            except Exception as error:  # a template is a program, and may raise anything
                raise BrokenRow(f"the chat template refuses it: {first_line(error).rstrip('.')}. {_OTHER}") from error
        token = self._image_token
        if token:
            images = sum(len(message.get("images", ())) for message in messages)
            if text.count(token) > images:
                raise BrokenRow(f"its text spells {token}, which this model reads as an image. Take that out.")
            if text.count(token) < images:
                raise BrokenRow(f"the chat template leaves out an image. {_OTHER}")
        return text

    def bridged(self, messages: Sequence[Message], tools: Tools) -> frozenset[str]:
        """What this chat has that the template has no place for. If nothing, the bridge would change nothing."""
        names = {"tool"} if tools else set()
        for message in messages:
            names.add(message["role"])
            names.update(message)
        return self.lacks.intersection(map(_FEATURES.get, names))

    def usual_switches(self) -> Mapping[str, Any]:
        """The setting of the thinking switch under which the template writes what it does without one."""
        if self._probe([QUESTION]) == self._probe([QUESTION], **self.thinking.off):
            return self.thinking.off
        return self.thinking.on

    def keep_bridge(self) -> None:
        """Make it part of the tokenizer's template."""
        rewrite(self._tokenizer, lambda source: self._bridge + source)
        self.lacks = frozenset()

    def _shows(self, messages: list[Message], tools: Tools, words: Sequence[str]) -> bool:
        text = self._probe(messages, tools, **self.thinking.on)
        return text is not None and all(word in text for word in words)

    def _probe(self, messages: list[Message], tools: Tools = None, **options: Any) -> str | None:
        try:
            return self.render(messages, tools, add_generation_prompt=messages[-1]["role"] != "assistant", **options)
        except BrokenRow:
            return None


def _preamble(name: str, **constants: Any) -> str:
    source = Path(__file__).with_name(f"{name}.jinja").read_text(encoding="utf-8")
    for constant, value in constants.items():
        source = source.replace(constant, repr(value))
    return source


def in_parts(message: Message) -> Message:
    if "images" not in message:
        return message
    pieces = filter(None, re.split(f"({IMAGE})", message["content"]))
    parts = [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]
    return {key: value for key, value in message.items() if key != "images"} | {"content": parts}


def rewrite(tokenizer: PreTrainedTokenizerBase, change: Callable[[str], str]) -> None:
    """Some tokenizers have several templates, by name."""
    old = tokenizer.chat_template
    tokenizer.chat_template = {name: change(old[name]) for name in old} if isinstance(old, Mapping) else change(old)
