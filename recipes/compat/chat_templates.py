"""Renders a chat of plain messages without the copying and checking that `apply_chat_template` does on each call.

For a short chat those take longer than the template does. A test holds the two ways to the same text.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class TemplateRenderer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        from transformers import PreTrainedTokenizerBase

        self._tokenizer, self._special_tokens = tokenizer, tokenizer.special_tokens_map
        self._has_own_way = type(tokenizer).apply_chat_template is not PreTrainedTokenizerBase.apply_chat_template

    def render(self, source: str, messages: Sequence[Mapping[str, Any]], tools: Any, options: Mapping[str, Any]) -> str:
        are_switches = all(type(value) is bool for value in options.values())
        if self._has_own_way or tools is not None or not (are_switches and messages and all(map(_is_plain, messages))):
            return self._tokenizer.apply_chat_template(messages, tools, chat_template=source, tokenize=False, **options)
        variables = {"messages": messages, "tools": None, "documents": None, "add_generation_prompt": False}
        return _compiled(source)(variables | self._special_tokens | dict(options))


@functools.lru_cache(32)
def _compiled(source: str) -> Callable[[dict[str, Any]], str]:
    """In transformers' own sandbox."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    template = _compile_jinja_template(source)
    of_jinja = dict(template.globals)  # which `render` would gather anew each time
    return lambda variables: "".join(template.root_render_func(template.new_context(of_jinja | variables, shared=True)))


def _is_plain(message: Mapping[str, Any]) -> bool:
    return len(message) == 2 and type(message.get("role")) is type(message.get("content")) is str
