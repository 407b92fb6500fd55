"""How to find the thought and the calls in what the run's model writes."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from recipes.data.examples import BrokenRow, Chat
from recipes.data.tokenize.template import CALLING, QUESTION, REPLY, TOOL
from recipes.inference.prompting import Prompter

_TAGGED_JSON = re.compile(r'<tool_call>\s*\{"name": "f", "arguments"')


def teach_parsing(prompter: Prompter, stops: list[int], is_known: Callable[[], object] = bool) -> bool:
    """Gives the tokenizer a response template, unless the caller knows one. Returns whether that finds calls."""
    from trl.chat_template_utils import add_response_schema

    tokenizer, waiting = prompter.tokenizer, prompter.text(Chat([QUESTION]))
    calling = ""
    with suppress(BrokenRow):
        calling = prompter.text(Chat([QUESTION, CALLING], [TOOL]), awaits_reply=False)
    thinking = prompter.text(Chat([QUESTION, REPLY | {"reasoning_content": "ProbeThought"}]), awaits_reply=False)
    is_tagged = bool(_TAGGED_JSON.search(calling))
    if not is_tagged or not prompter.template.lacks & {"tools"}:
        with suppress(ValueError):  # TRL knows the templates that it ships
            tokenizer.response_template or add_response_schema(tokenizer)
        if tokenizer.response_template or (not is_tagged and is_known()):
            return True
    fields: dict[str, Any] = {"content": {"close": tokenizer.convert_ids_to_tokens(stops), "content": "text"}}
    if "<think>" in thinking or waiting.rstrip().endswith("<think>"):
        fields["reasoning_content"] = {"open": "<think>", "close": "</think>", "content": "text"}
    if is_tagged:
        transform = {"type": "function", "function": "{content}"}
        fields["tool_calls"] = {"open_pattern": r"\s*<tool_call>", "close": "</tool_call>", "content": "json"}
        fields["tool_calls"] |= {"repeats": True, "transform": transform}
    # The reply begins where the prompt ends, or inside a thought that the prompt opens.
    start = r"(?=<think>\s*\Z)|(?<!<think>)(?<!<think>\n)\Z"
    tokenizer.response_template = {"defaults": {"role": "assistant"}, "start_anchor_pattern": start, "fields": fields}
    return is_tagged
