"""How a chat template switches thinking on and off, and what it writes around a thought."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from recipes.data.examples import Message, Remark

Options = Mapping[str, Any]

_INLINE = re.compile(r"\s*(?:<think>)?(.*?)</think>(.*)", re.DOTALL)
_TAGS = ("<think>\n", "\n</think>\n\n")
_GEMMA_CHANNEL = ("<|channel>thought\n", "\n<channel|>")


@dataclass(frozen=True)
class Thinking:
    on: Options = field(default_factory=dict)  # both are empty where the template has no switch
    off: Options = field(default_factory=dict)
    channel: tuple[str, str] | None = None  # what opens and closes a thought, if the template names that

    @classmethod
    def of(cls, source: str, prompt_under: Callable[[Options], str | None]) -> Thinking:
        """`prompt_under` renders one question, or gives None if the template refuses those options."""
        channel = next((pair for pair in (_GEMMA_CHANNEL, _TAGS) if pair[1].strip() in source), None)
        channel = channel or (_TAGS if "<think>" in source else None)
        if "enable_thinking" in source:
            return cls({"enable_thinking": True}, {"enable_thinking": False}, channel)
        for name, on, off in (("thinking", True, False), ("reasoning_effort", "high", "none")):
            usual, when_on, when_off = (prompt_under(options) for options in ({}, {name: on}, {name: off}))
            # Some templates print any effort that they are given, so "none" counts only as their own default.
            if when_on and when_off and when_on != when_off and (usual == when_off or name == "thinking"):
                return cls({name: on}, {name: off}, channel)
        return cls(channel=channel)

    @property
    def has_own_channel(self) -> bool:
        return self.channel not in (None, _TAGS)

    def remark(self, thinks: bool) -> Remark:
        """For replies that are learnt after another prompt than the template's usual one."""
        setting = ", ".join(f"{name}={value!r}" for name, value in (self.on if thinks else self.off).items())
        which = "with" if thinks else "without"
        return Remark(f"replies {which} reasoning are learnt as with {setting}, so pass that at inference")

    def for_inference(self, notes: Collection[str]) -> Options:
        """The setting that the rows were learnt under, given what was remarked of them."""
        return self.off if self.remark(False).text in notes else self.on if self.remark(True).text in notes else {}

    def restored(self, prompt: str, thought: str, reply: str) -> str:
        """Many templates strip the thought from a reply, as from those before it, but the model must write one."""
        if self.channel is None:
            return reply
        opener, closer = self.channel
        if thought:  # DeepSeek's keeps the end of a thought that it has stripped
            reply = re.sub(rf"\A\s*{re.escape(closer.strip())}", "", reply)
        if closer.strip() in reply:
            return reply
        if prompt.rstrip().endswith(opener.strip()):
            return thought + closer + reply.lstrip()
        return opener + thought + closer + reply.lstrip() if thought else reply


def thought_and_text(message: Message) -> tuple[str, str]:
    """A thought has a key of its own, or stands between <think> and </think>."""
    inline = _INLINE.fullmatch(message["content"]) if "</think>" in message["content"] else None
    thought, text = inline.groups() if inline else (message.get("reasoning_content", ""), message["content"])
    return thought.strip(), text.strip()


def with_thought_apart(message: Message) -> Message:
    if message["role"] != "assistant" or "</think>" not in message["content"] or "reasoning_content" in message:
        return message
    thought, text = thought_and_text(message)
    return message | {"content": text} | ({"reasoning_content": thought} if thought else {})
