"""Find a chat template, render chats with it, and work out which features it has a place for.

Many templates drop or refuse system prompts, tools or reasoning. For those, a preamble in Jinja, called the bridge,
writes them into the text of the messages. The bridge is saved with the tokenizer, so inference sees what training saw.
"""

from __future__ import annotations

import datetime
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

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
# Opens a template that a model has taken from another, whose role it names.
BORROWED_TEMPLATE = "{{#- The {lender}'s template. -#}}"
BORROWED_TEMPLATE_PATTERN = re.compile(r"\{#- The (?P<lender>\w+)'s template\. -#\}")

_OUR_TEMPLATES = Path(__file__).parents[1] / "templates"
_MEND_OR_SWITCH = "Mend the row, or name another template with model.chat_template=."
_TODAYS_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])([^"']*)\1\s*\)""")

# Probes: made-up messages whose words can be looked for in what a template writes.
QUESTION: Message = {"role": "user", "content": "ProbeQuestion"}
REPLY: Message = {"role": "assistant", "content": "ProbeReply"}
_PARAMETERS = {"type": "object", "properties": {"n": {"type": "integer", "description": "n"}}, "required": ["n"]}
TOOL = {"type": "function", "function": {"name": "f", "description": "ProbeTool", "parameters": _PARAMETERS}}
_CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"n": "ProbeCall"}}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
RESULT = {"role": "tool", "name": "f", "tool_call_id": _CALL["id"], "content": "ProbeResult"}
_REPLY_WITH_THOUGHT_KEY = REPLY | {"reasoning_content": "ProbeThought"}
_REPLY_WITH_INLINE_THOUGHT = REPLY | {"content": "<think>ProbeThought</think>ProbeReply"}


class _FeatureProbe(NamedTuple):
    """A chat that uses one feature, and the words that a template with that feature must write."""

    messages: list[Message]
    tools: Tools
    expected_words: tuple[str, ...]


_PROBE_BY_FEATURE = {
    "system": _FeatureProbe([{"role": "system", "content": "ProbeSystem"}, QUESTION], None, ("ProbeSystem",)),
    "tools": _FeatureProbe([QUESTION, CALLING, RESULT], [TOOL], ("ProbeTool", "ProbeCall", "ProbeResult")),
    "reasoning": _FeatureProbe([QUESTION, _REPLY_WITH_THOUGHT_KEY], None, ("ProbeThought",)),
}
_FEATURE_BY_ROLE_OR_KEY = {"system": "system", "tool": "tools", "tool_calls": "tools", "reasoning_content": "reasoning"}


def template_source(named: str) -> str:
    """Return the Jinja that `model.chat_template` gives: a file, a known template's name, or the Jinja itself."""
    if is_jinja(named):
        return named
    try:
        return find_template(named).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"model.chat_template={named} cannot be read as UTF-8: {first_line(error)}") from None


def is_jinja(named: str) -> bool:
    """Return whether a value of `model.chat_template` is a template's source, rather than its name or path."""
    return "{%" in named


def find_template(name: str) -> Path:
    """Return the file that `model.chat_template` names: the user's own, or one that we or TRL ship. Ours come first."""
    if Path(name).is_file():
        return Path(name)
    if Path(name).suffix or "/" in name:
        raise UserError(missing_path("model.chat_template", name))

    trl_folder = package_folder("trl") / "chat_templates"
    ours = {file.stem: file for file in _OUR_TEMPLATES.glob("*.jinja")}
    known = {file.stem: file for file in trl_folder.glob("*.jinja")} | ours
    if name not in known:
        raise UserError(
            f"model.chat_template={name} is not a template.{did_you_mean(name, known)} "
            f"Name a Jinja file, {', '.join(sorted(ours))}, or one of TRL's in {trl_folder}, such as llama3 or qwen3."
        )
    return known[name]


def fix_date(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Replace today's date in the chat template with `FIXED_DATE`, and return whether the template used the date.

    With today's date in every row, the same settings would give another run tomorrow.
    """

    def fixed_date_literal(call: re.Match[str]) -> str:
        date_format = call[2]
        return repr(FIXED_DATE.strftime(date_format))

    before = tokenizer.chat_template
    rewrite_template(tokenizer, lambda source: _TODAYS_DATE_CALL.sub(fixed_date_literal, source))
    return tokenizer.chat_template != before


def rewrite_template(tokenizer: PreTrainedTokenizerBase, change: Callable[[str], str]) -> None:
    """Apply `change` to the source of the tokenizer's chat template, or to each if it has several named ones."""
    old = tokenizer.chat_template
    if isinstance(old, Mapping):
        tokenizer.chat_template = {name: change(source) for name, source in old.items()}
    else:
        tokenizer.chat_template = change(old)


class ChatTemplate:
    """A tokenizer's chat template, with the bridge for whatever it lacks.

    `lacks` names the features that need the bridge: "system", "tools" or "reasoning". `takes_inline_thoughts` says
    whether <think> tags inside a reply will do, or the template wants a thought under `reasoning_content`.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, vision: Vision | None = None) -> None:
        """Probe the template. If it needs its content in another form, change the tokenizer's template to convert."""
        self._tokenizer = tokenizer
        self._image_token = vision.token if vision else None
        self._renderer = TemplateRenderer(tokenizer)
        self.lacks: frozenset[str] = frozenset()  # so that the probes below are rendered without a bridge

        self._adapt_to_content_form(vision)
        self._check_renders()
        self.thinking = Thinking.of(tokenizer.get_chat_template(), lambda options: self._probe([QUESTION], **options))

        lacks = {feature for feature, probe in _PROBE_BY_FEATURE.items() if not self._supports(probe)}
        if self.thinking.has_own_channel:
            lacks.discard("reasoning")
            self.takes_inline_thoughts = False
        else:
            self.takes_inline_thoughts = "reasoning" in lacks or self._writes_inline_thoughts_alike()
        self.lacks = frozenset(lacks)

        self._bridge = _load_preamble("bridge", LACKS=sorted(self.lacks))
        if vision:  # the bridge works on text, so images become placeholders before it, and parts again after it
            to_text = _load_preamble("images_to_text", PLACEHOLDER=IMAGE)
            to_parts = _load_preamble("images_to_parts", PLACEHOLDER=IMAGE)
            self._bridge = to_text + self._bridge + to_parts

    def render(self, messages: Sequence[Message], tools: Tools = None, **options: Any) -> str:
        """Return a chat's text, through the bridge if the chat needs it. Raise `BrokenRow` if the template fails."""
        bridge = ""
        if self.missing_features(messages, tools):
            bridge = self._bridge

        with TimeLimit(bridge.count("\n")):
            try:
                source = bridge + self._tokenizer.get_chat_template(tools=tools)
                text = self._renderer.render(source, list(map(_with_image_parts, messages)), tools, options)
            except Exception as error:  # a template is a program, and may raise anything
                problem = first_line(error).rstrip(".")
                raise BrokenRow(f"the chat template refuses it: {problem}. {_MEND_OR_SWITCH}") from error

        if self._image_token:
            _check_image_count(text, messages, self._image_token)
        return text

    def missing_features(self, messages: Sequence[Message], tools: Tools) -> frozenset[str]:
        """Return the features of this chat that the template lacks. Without any, the bridge would change nothing."""
        roles_and_keys = set()
        if tools:
            roles_and_keys.add("tool")
        for message in messages:
            roles_and_keys.add(message["role"])
            roles_and_keys.update(message)
        return self.lacks.intersection(map(_FEATURE_BY_ROLE_OR_KEY.get, roles_and_keys))

    def default_thinking_options(self) -> Mapping[str, Any]:
        """Return the setting of the thinking switch that the template assumes when it is given none."""
        if self._probe([QUESTION]) == self._probe([QUESTION], **self.thinking.off):
            return self.thinking.off
        return self.thinking.on

    def keep_bridge(self) -> None:
        """Make the bridge a part of the tokenizer's own template, so that it is saved with the tokenizer."""
        self._prepend(self._bridge)
        self.lacks = frozenset()

    def _adapt_to_content_form(self, vision: Vision | None) -> None:
        """Prepend a conversion if the template takes content only as a list of parts, or cannot take image parts."""
        in_parts = [
            message | {"content": [{"type": "text", "text": message["content"]}]} for message in (QUESTION, REPLY)
        ]
        takes_text = REPLY["content"] in (self._probe([QUESTION, REPLY]) or "")
        takes_parts = REPLY["content"] in (self._probe(in_parts) or "")
        if takes_parts and not takes_text:
            self._prepend(_load_preamble("parts"))

        question_with_image = QUESTION | {"content": f"{IMAGE}ProbeQuestion", "images": [None]}
        if vision and self._probe([question_with_image]) is None:
            self._prepend(_load_preamble("images_to_text", PLACEHOLDER=vision.placeholder))

    def _check_renders(self) -> None:
        """Raise `UserError` if the template cannot render even one question and its reply."""
        try:
            self.render([QUESTION, REPLY])
        except BrokenRow as error:
            problem = first_line(error.__cause__ or error)
            raise UserError(f"the chat template fails: {problem}. Name another with model.chat_template=.") from error

    def _supports(self, probe: _FeatureProbe) -> bool:
        """Return whether the template accepts the probe's chat and writes all its expected words."""
        text = self._probe(probe.messages, probe.tools, **self.thinking.on)
        return text is not None and all(word in text for word in probe.expected_words)

    def _writes_inline_thoughts_alike(self) -> bool:
        """Return whether a thought in <think> tags and one in `reasoning_content` render alike, but for white space."""
        from_key = self._probe([QUESTION, _REPLY_WITH_THOUGHT_KEY], **self.thinking.on) or ""
        from_tags = self._probe([QUESTION, _REPLY_WITH_INLINE_THOUGHT], **self.thinking.on) or ""
        return "".join(from_key.split()) == "".join(from_tags.split())

    def _probe(self, messages: list[Message], tools: Tools = None, **options: Any) -> str | None:
        """Render a chat, with the generation prompt unless it ends on a reply. Return None if the template fails."""
        try:
            return self.render(messages, tools, add_generation_prompt=messages[-1]["role"] != "assistant", **options)
        except BrokenRow:
            return None

    def _prepend(self, preamble: str) -> None:
        """Put some Jinja before the tokenizer's chat template."""
        rewrite_template(self._tokenizer, lambda source: preamble + source)


def _load_preamble(name: str, **constants: Any) -> str:
    """Return the Jinja file of this name from this folder, with each constant's name replaced by its value."""
    source = Path(__file__).with_name(f"{name}.jinja").read_text(encoding="utf-8")
    for constant, value in constants.items():
        source = source.replace(constant, repr(value))
    return source


def _with_image_parts(message: Message) -> Message:
    """Return a message with images in the form that templates take, its content a list of text and image parts."""
    if "images" not in message:
        return message

    parts = []
    for piece in re.split(f"({IMAGE})", message["content"]):
        if piece == IMAGE:
            parts.append({"type": "image"})
        elif piece:
            parts.append({"type": "text", "text": piece})

    converted = message | {"content": parts}
    del converted["images"]
    return converted


def _check_image_count(text: str, messages: Sequence[Message], image_token: str) -> None:
    """Raise `BrokenRow` unless a chat's rendered text has the model's image token once for each of its images."""
    images = sum(len(message.get("images", ())) for message in messages)
    written = text.count(image_token)
    if written > images:
        raise BrokenRow(f"its text spells {image_token}, which this model reads as an image. Take that out.")
    if written < images:
        raise BrokenRow(f"the chat template leaves out an image. {_MEND_OR_SWITCH}")
