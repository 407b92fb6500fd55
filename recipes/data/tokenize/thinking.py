"""How a chat template switches thinking on and off, and what it writes around a thought."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from recipes.data.examples import Message, Remark

Options = Mapping[str, Any]  # variables for a chat template

_INLINE_THOUGHT = re.compile(r"\s*(?:<think>)?(.*?)</think>(.*)", re.DOTALL)
# What opens and what closes a thought.
_THINK_TAGS = ("<think>\n", "\n</think>\n\n")
_GEMMA_CHANNEL = ("<|channel>thought\n", "\n<channel|>")


@dataclass(frozen=True)
class Thinking:
    """A chat template's thinking switch, and the text that it puts around a thought."""

    on: Options = field(default_factory=dict)  # `on` and `off` are both empty where the template has no switch
    off: Options = field(default_factory=dict)
    channel: tuple[str, str] | None = None  # what opens and closes a thought, if the template's source shows that

    @classmethod
    def of(cls, source: str, render_question: Callable[[Options], str | None]) -> Thinking:
        """Work out how the template with this Jinja source handles thinking.

        `render_question` renders one question under some options, or gives None if the template refuses them.
        """
        channel = _find_channel(source)
        if "enable_thinking" in source:
            return cls({"enable_thinking": True}, {"enable_thinking": False}, channel)

        for name, on, off in (("thinking", True, False), ("reasoning_effort", "high", "none")):
            by_default = render_question({})
            when_on = render_question({name: on})
            when_off = render_question({name: off})
            if not when_on or not when_off or when_on == when_off:
                continue
            # Some templates print any effort that they are given, so "none" counts only if it is their own default.
            if name == "thinking" or by_default == when_off:
                return cls({name: on}, {name: off}, channel)
        return cls(channel=channel)

    @property
    def has_own_channel(self) -> bool:
        """Whether the template puts a thought between other markers than <think> and </think>."""
        return self.channel not in (None, _THINK_TAGS)

    def remark(self, thinks: bool) -> Remark:
        """Return the note that replies are learnt with the switch on or off, which is not the template's default."""
        if thinks:
            replies = "replies with reasoning"
            options = self.on
        else:
            replies = "replies without reasoning"
            options = self.off
        setting = ", ".join(f"{name}={value!r}" for name, value in options.items())
        return Remark(f"{replies} are learnt as with {setting}, so pass that at inference")

    def for_inference(self, notes: Collection[str]) -> Options:
        """Return the switch's setting that the rows were learnt under, going by their notes, or {} for the default."""
        if self.remark(thinks=False).text in notes:
            return self.off
        if self.remark(thinks=True).text in notes:
            return self.on
        return {}

    def restore_thought(self, prompt_text: str, thought: str, reply_text: str) -> str:
        """Return a rendered reply with its thought put back, if the template stripped it.

        Many templates strip the thought from the last reply as they do from earlier ones, but the model must learn to
        write it. If the prompt has opened a thought, the reply closes it even when the thought is empty.
        """
        if self.channel is None:
            return reply_text

        opener, closer = self.channel
        if thought:  # DeepSeek's template keeps the closer of a thought that it has stripped
            reply_text = re.sub(rf"\A\s*{re.escape(closer.strip())}", "", reply_text)
        if closer.strip() in reply_text:
            return reply_text
        if prompt_text.rstrip().endswith(opener.strip()):
            return thought + closer + reply_text.lstrip()
        if thought:
            return opener + thought + closer + reply_text.lstrip()
        return reply_text


def thought_and_text(message: Message) -> tuple[str, str]:
    """Return a reply's thought and its text, both stripped. The thought is in <think> tags or `reasoning_content`."""
    content = message["content"]
    if "</think>" in content:
        inline = _INLINE_THOUGHT.fullmatch(content)
        if inline:
            return inline[1].strip(), inline[2].strip()
    return message.get("reasoning_content", "").strip(), content.strip()


def with_thought_apart(message: Message) -> Message:
    """Return a reply with the thought in its <think> tags moved to `reasoning_content`, or any other message as is."""
    if message["role"] != "assistant" or "</think>" not in message["content"] or "reasoning_content" in message:
        return message

    thought, text = thought_and_text(message)
    if thought:
        return message | {"content": text, "reasoning_content": thought}
    return message | {"content": text}


def _find_channel(source: str) -> tuple[str, str] | None:
    """Return what opens and closes a thought according to a template's source, or None if it names no such marker."""
    _, gemma_closer = _GEMMA_CHANNEL
    if gemma_closer.strip() in source:
        return _GEMMA_CHANNEL
    if "<think>" in source or "</think>" in source:
        return _THINK_TAGS
    return None
