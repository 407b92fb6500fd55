"""Sets a tokenizer up to find the thought and the tool calls in a reply of the run's model."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from recipes.answers.thoughts import preamble_after
from recipes.data.examples import BrokenRow, Chat
from recipes.data.tokenize.template import CALLING, QUESTION, REPLY, TOOL
from recipes.inference.prompting import Prompter

_TAGGED_CALL = re.compile(r'<tool_call>\s*\{"name": "f", "arguments"')
# A reply begins where the prompt ends, or at a <think> with which the prompt ends.
_REPLY_START = r"(?=<think>\s*\Z)|(?<!<think>)(?<!<think>\n)\Z"


def set_response_template(
    prompter: Prompter, stops: list[int], known_template: Callable[[], object] | None = None
) -> bool:
    """Give the tokenizer a response template, with which transformers parses replies. Return whether it finds calls.

    The tokenizer's own response template comes first, then one that TRL ships, and last one that is built here by
    probing the chat template. `known_template` returns the one that transformers has for the model's type, if any.
    """
    from trl.chat_template_utils import add_response_schema

    tokenizer = prompter.tokenizer
    thought_field = _thought_field(prompter)
    writes_tagged_calls = _writes_tagged_calls(prompter)

    # Tagged calls from a chat template that lacks tools are in our own format, which no library's parser expects.
    calls_are_ours = writes_tagged_calls and "tools" in prompter.template.lacks
    if not calls_are_ours:
        if not tokenizer.response_template:
            with suppress(ValueError):  # TRL knows only the chat templates that it ships
                add_response_schema(tokenizer)
        if not tokenizer.response_template and not writes_tagged_calls and known_template:
            tokenizer.response_template = known_template()
        if tokenizer.response_template:
            tokenizer.response_template = _with_thought_field(tokenizer.response_template, thought_field)
            return True

    fields: dict[str, Any] = {"content": {"close": tokenizer.convert_ids_to_tokens(stops), "content": "text"}}
    if thought_field:
        fields["reasoning_content"] = thought_field
    if writes_tagged_calls:
        fields["tool_calls"] = {
            "open_pattern": r"\s*<tool_call>",
            "close": "</tool_call>",
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": "{content}"},
        }
    tokenizer.response_template = {
        "defaults": {"role": "assistant"},
        "start_anchor_pattern": _REPLY_START,
        "fields": fields,
    }
    return writes_tagged_calls


def _thought_field(prompter: Prompter) -> dict[str, str] | None:
    """Return the field for a thought, if the chat template puts known markers around one or opens one in a prompt."""
    prompt = prompter.text(Chat([QUESTION]))
    reply = REPLY | {"reasoning_content": "ProbeThought"}
    with_thought = prompter.text(Chat([QUESTION, reply]), awaits_reply=False)
    markers = preamble_after("", prompt + with_thought, thinks=True)
    if not markers.opener:
        return None
    return {"open": markers.opener, "close": markers.closer, "content": "text"}


def _with_thought_field(template: dict[str, Any], thought_field: dict[str, str] | None) -> dict[str, Any]:
    """Return a library's response template with a field for a thought, which a run may have learnt anew."""
    has_own_field = template["fields"].keys() - {"content", "tool_calls"}
    if has_own_field or not thought_field:
        return template
    return template | {"fields": template["fields"] | {"reasoning_content": thought_field}}


def _writes_tagged_calls(prompter: Prompter) -> bool:
    """Return whether a tool call is written as JSON inside <tool_call> tags."""
    try:
        with_call = prompter.text(Chat([QUESTION, CALLING], [TOOL]), awaits_reply=False)
    except BrokenRow:
        return False
    return bool(_TAGGED_CALL.search(with_call))
