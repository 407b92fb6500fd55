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

from recipes.compat.library_fields import package_folder
from recipes.core.errors import UserError, did_you_mean, first_line, missing_path
from recipes.data.examples import BrokenRow, Message, Tools
from recipes.models.chat_template import time_limit

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

FIXED_DATE = datetime.datetime(2025, 1, 1)
QUESTION: Message = {"role": "user", "content": "ProbeQuestion"}
REPLY: Message = {"role": "assistant", "content": "ProbeReply"}

_OURS = Path(__file__).parents[1] / "templates"
_BRIDGE = Path(__file__).with_name("bridge.jinja")
_OTHER = "Mend the row, or name another template with model.chat_template=."
_TODAY = re.compile(r"""strftime_now\(\s*(["'])([^"']*)\1\s*\)""")
_NUMBER = {"type": "object", "properties": {"n": {"type": "integer", "description": "n"}}, "required": ["n"]}
TOOL = {"type": "function", "function": {"name": "f", "description": "ProbeTool", "parameters": _NUMBER}}
_CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"n": "ProbeCall"}}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
RESULT = {"role": "tool", "name": "f", "tool_call_id": _CALL["id"], "content": "ProbeResult"}
# The roles and keys that give a feature away.
_FEATURES = {"system": "system", "tool": "tools", "tool_calls": "tools", "reasoning_content": "reasoning"}
# For each feature, a chat that uses it, and the words that must come through.
_PROBES: dict[str, tuple[list[Message], Tools, tuple[str, ...]]] = {
    "system": ([{"role": "system", "content": "ProbeSystem"}, QUESTION], None, ("ProbeSystem",)),
    "tools": ([QUESTION, CALLING, RESULT], [TOOL], ("ProbeTool", "ProbeCall", "ProbeResult")),
    "reasoning": ([QUESTION, REPLY | {"reasoning_content": "ProbeThought"}], None, ("ProbeThought",)),
}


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
    _rewrite(tokenizer, lambda source: _TODAY.sub(lambda call: repr(FIXED_DATE.strftime(call[2])), source))
    return tokenizer.chat_template != before


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self.lacks: frozenset[str] = frozenset()
        try:
            self.render([QUESTION, REPLY])
        except BrokenRow as error:
            problem = first_line(error.__cause__ or error)
            raise UserError(f"the chat template fails: {problem}. Name another with model.chat_template=.") from error
        self.has_modes = "enable_thinking" in tokenizer.get_chat_template()
        self.lacks = frozenset(feature for feature, probe in _PROBES.items() if not self._shows(*probe))
        self._bridge = _BRIDGE.read_text(encoding="utf-8").replace("LACKS", repr(sorted(self.lacks)))

    def render(self, messages: Sequence[Message], tools: Tools = None, **options: Any) -> str:
        bridge = self._bridge if self.bridged(messages, tools) else ""
        with time_limit(bridge.count("\n")):
            try:
                source = bridge + self._tokenizer.get_chat_template(tools=tools)
                return self._tokenizer.apply_chat_template(
                    list(messages), tools=tools, chat_template=source, tokenize=False, **options
                )
            except Exception as error:  # a template is a program, and may raise anything
                raise BrokenRow(f"the chat template refuses it: {first_line(error).rstrip('.')}. {_OTHER}") from error

    def bridged(self, messages: Sequence[Message], tools: Tools) -> frozenset[str]:
        """What this chat has that the template has no place for. If nothing, the bridge would change nothing."""
        used = {_FEATURES.get(name) for message in messages for name in (message["role"], *message)}
        return self.lacks & (used | {"tools"} if tools else used)

    def keep_bridge(self) -> None:
        """Make it part of the tokenizer's template."""
        _rewrite(self._tokenizer, lambda source: self._bridge + source)
        self.lacks = frozenset()

    def _shows(self, messages: list[Message], tools: Tools, words: Sequence[str]) -> bool:
        options = {"add_generation_prompt": messages[-1]["role"] != "assistant"}
        try:
            text = self.render(messages, tools, **options, **({"enable_thinking": True} if self.has_modes else {}))
        except BrokenRow:
            return False
        return all(word in text for word in words)


def _rewrite(tokenizer: PreTrainedTokenizerBase, change: Callable[[str], str]) -> None:
    """Some tokenizers have several templates, by name."""
    old = tokenizer.chat_template
    tokenizer.chat_template = {name: change(old[name]) for name in old} if isinstance(old, Mapping) else change(old)
