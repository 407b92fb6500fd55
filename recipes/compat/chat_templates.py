"""Renders a chat of plain messages without the copying and checking that `apply_chat_template` does on each call.

For a short chat, that overhead takes longer than the template does. A test checks that both ways give the same text.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class TemplateRenderer:
    """Renders chats to the same text as one tokenizer's `apply_chat_template`, and faster where they are plain."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        from transformers import PreTrainedTokenizerBase

        self._tokenizer = tokenizer
        self._special_tokens = tokenizer.special_tokens_map
        self._has_own_method = type(tokenizer).apply_chat_template is not PreTrainedTokenizerBase.apply_chat_template

    def render(self, source: str, messages: Sequence[Mapping[str, Any]], tools: Any, options: Mapping[str, Any]) -> str:
        """Return the text of a chat under the Jinja template in `source`. `options` are variables for the template."""
        if self._has_own_method or tools is not None or not _is_plain_chat(messages, options):
            return self._tokenizer.apply_chat_template(messages, tools, chat_template=source, tokenize=False, **options)
        defaults = {"messages": messages, "tools": None, "documents": None, "add_generation_prompt": False}
        return _compiled(source)(defaults | self._special_tokens | dict(options))


@functools.lru_cache(32)
def _compiled(source: str) -> Callable[[dict[str, Any]], str]:
    """Compile a chat template in transformers' own sandbox, and return a function from its variables to its text."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    template = _compile_jinja_template(source)
    jinja_globals = dict(template.globals)  # Jinja's own `render` would gather them anew for each chat

    def render(variables: dict[str, Any]) -> str:
        context = template.new_context(jinja_globals | variables, shared=True)
        return "".join(template.root_render_func(context))

    return render


def _is_plain_chat(messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]) -> bool:
    """Return whether the chat has messages, each of only a role and a text, and every option is true or false."""
    if not messages:
        return False
    for value in options.values():
        if type(value) is not bool:
            return False
    for message in messages:
        if len(message) != 2 or type(message.get("role")) is not str or type(message.get("content")) is not str:
            return False
    return True
