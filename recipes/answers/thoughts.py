"""Splits what a model wrote into its thought and its answer. A thought is never the answer."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import NamedTuple

_ANSWER_CHANNEL = "<|channel|>final<|message|>"  # opens every answer of gpt-oss, also one without a thought
# The marker that opens a thought, with the marker that closes it.
_THOUGHT_MARKERS = {
    "<think>": "</think>",  # Qwen, DeepSeek and most others
    "<|channel>thought": "<channel|>",  # Gemma
    "<|channel|>analysis<|message|>": _ANSWER_CHANNEL,  # gpt-oss
    "[THINK]": "[/THINK]",  # Magistral
    "<seed:think>": "</seed:think>",  # Seed
}
_OPENER = re.compile("|".join(re.escape(opener) for opener in _THOUGHT_MARKERS))
_CLOSER = re.compile("|".join(re.escape(closer) for closer in _THOUGHT_MARKERS.values()))
_NEXT_MESSAGE = "<|end|><|start|>assistant"  # gpt-oss writes its thought as a message of its own
PROMPT_TAIL_TOKENS = 32  # how many of a prompt's last tokens are enough to show whether it opens a thought


class PartedReply(NamedTuple):
    """A reply's thought, without its markers, and its answer. Either may be empty."""

    thought: str
    answer: str


class Preamble(NamedTuple):
    """What a reply may have before its answer. The default allows nothing."""

    opener: str = ""  # of a thought
    closer: str = ""
    is_open: bool = False  # the prompt has opened the thought, so the reply must close it
    must_be_empty: bool = False  # the model writes the markers, but does not think
    instead: str = ""  # what a reply without a thought begins with


def preamble_after(prompt: str, template: str, *, thinks: bool) -> Preamble:
    """Return what a reply may have before its answer, given the end of its prompt.

    `template` is any text that shows the model's markers, such as its chat template.
    """
    prompt = prompt.rstrip()
    for opener, closer in _THOUGHT_MARKERS.items():
        if prompt.endswith(closer):
            return Preamble()
        if prompt.endswith(opener):
            return _preamble_with(opener)._replace(is_open=True)

    for opener, closer in _THOUGHT_MARKERS.items():
        if opener in template or closer in template:
            return _preamble_with(opener)._replace(must_be_empty=not thinks)
    return Preamble()


def _preamble_with(opener: str) -> Preamble:
    """Return the preamble that allows a thought with this opening marker."""
    closer = _THOUGHT_MARKERS[opener]
    if closer == _ANSWER_CHANNEL:
        return Preamble(opener, _NEXT_MESSAGE + closer, instead=closer)
    return Preamble(opener, closer)


def split_thought(reply: str, prompt: str = "") -> PartedReply:
    """Split a reply into its thought and the answer that follows. A thought that was cut short leaves no answer.

    Some templates open the thought in the prompt, so that the reply begins inside it. The end of `prompt` shows that.
    """
    start = _start_of_json_with_markers(reply, prompt)
    if start is not None:
        return PartedReply(split_thought(reply[:start], prompt).thought, reply[start:].lstrip())

    *thoughts, answer = _CLOSER.split(reply)
    if not thoughts and _ends_inside_a_thought(prompt):
        thoughts = [answer]
        answer = ""

    answer, *unclosed_thoughts = _OPENER.split(answer)
    thoughts += unclosed_thoughts
    if not thoughts:
        return PartedReply("", reply)

    without_markers = [_OPENER.sub("", thought).removesuffix(_NEXT_MESSAGE).strip() for thought in thoughts]
    whole_thought = "\n\n".join(thought for thought in without_markers if thought)
    return PartedReply(whole_thought, answer.lstrip())


def _start_of_json_with_markers(reply: str, prompt: str) -> int | None:
    """Return where the answer starts if it is JSON that has a marker inside a string, where it marks nothing."""
    starts = []
    if not _ends_inside_a_thought(prompt):
        starts.append(0)
    first_closer = _CLOSER.search(reply)
    if first_closer:
        starts.append(first_closer.end())

    for start in starts:
        if not (_OPENER.search(reply, start) or _CLOSER.search(reply, start)):
            continue
        with suppress(ValueError, RecursionError):
            json.loads(reply[start:])
            return start
    return None


def _ends_inside_a_thought(prompt: str) -> bool:
    """Return whether a prompt ends with a marker that opens a thought, such as <think>."""
    return prompt.rstrip().endswith(tuple(_THOUGHT_MARKERS))
