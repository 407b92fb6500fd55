"""Parts what a model wrote into its thought and its answer. A thought is never the answer."""

from __future__ import annotations

import re
from typing import NamedTuple

# What opens and what closes a thought: in Qwen, DeepSeek and most others, then in Gemma, gpt-oss, Magistral and Seed.
_MARKS = {
    "<think>": "</think>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
}
_OPENER = re.compile("|".join(map(re.escape, _MARKS)))
_CLOSER = re.compile("|".join(map(re.escape, _MARKS.values())))
_NEXT_MESSAGE = "<|end|><|start|>assistant"  # gpt-oss writes its thought as a message of its own
END_OF_PROMPT = 32  # tokens, which are enough to show whether a prompt opens a thought


class PartedReply(NamedTuple):
    thought: str
    answer: str


def part_reply(reply: str, prompt: str = "") -> PartedReply:
    """Return the reply's thought and what follows it. A thought that was cut short leaves no answer.

    Some templates open the thought in the prompt, so that the reply begins inside it.
    """
    *thoughts, rest = _CLOSER.split(reply)
    if not thoughts and _ends_inside_a_thought(prompt):
        thoughts, rest = [rest], ""
    rest, *unfinished = _OPENER.split(rest)
    thoughts += unfinished
    if not thoughts:
        return PartedReply("", reply)
    without_marks = (_OPENER.sub("", thought).removesuffix(_NEXT_MESSAGE).strip() for thought in thoughts)
    return PartedReply("\n\n".join(filter(None, without_marks)), rest.lstrip())


def _ends_inside_a_thought(prompt: str) -> bool:
    return prompt.rstrip().endswith(tuple(_MARKS))
