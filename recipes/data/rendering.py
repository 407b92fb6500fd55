"""Renders chats through the tokenizer's template, and finds the replies in the text.

A reply is whatever the template adds after the prompt that it would give the model at inference, up to the token
that ends the turn. That holds for any template, so none needs markers.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jinja2 import TemplateError

from recipes.core.errors import UserError, first_line
from recipes.data.examples import BrokenRow, Message, Tools

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Span = tuple[int, int]
_PROBE = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Probe"}]


@dataclass(frozen=True)
class Rendered:
    """Text that ends with its last reply, and where in it each reply lies."""

    text: str
    replies: tuple[Span, ...]


class Renderer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._end_of_turn = self._find_end_of_turn()

    @property
    def stop_token(self) -> str:
        return self._end_of_turn or self._tokenizer.eos_token

    def chat(self, messages: Sequence[Message], replies: Sequence[int], tools: Tools) -> list[Rendered]:
        """One text for all the replies at these positions, or several if the template rewrites earlier turns."""
        texts: list[Rendered] = []
        for index in replies:
            rendered = self.reply(messages[:index], messages[index : index + 1], tools)
            if texts and rendered.text.startswith(texts[-1].text):
                rendered = Rendered(rendered.text, texts.pop().replies + rendered.replies)
            texts.append(rendered)
        return texts

    def reply(self, prompt: Sequence[Message], reply: Sequence[Message], tools: Tools) -> Rendered:
        text = self._render([*prompt, *reply], tools)
        start = len(os.path.commonprefix([self._render(prompt, tools, add_generation_prompt=True), text]))  # noqa: RUF071
        if self._end_of_turn is None:
            text = text.rstrip() + self.stop_token
        elif (end := text.rfind(self._end_of_turn, start)) >= 0:
            text = text[: end + len(self._end_of_turn)]
        return Rendered(text, ((start, len(text)),))

    def _render(self, messages: Sequence[Message], tools: Tools, *, add_generation_prompt: bool = False) -> str:
        try:
            template = self._tokenizer.get_chat_template(tools=tools)
            calls = any("tool_calls" in message for message in messages)
            if (tools and "tools" not in template) or (calls and "tool_calls" not in template):
                raise BrokenRow(
                    "it has tools, which the chat template would leave out. "
                    "Use a model whose template shows them, or name such a template with model.chat_template=."
                )
            return self._tokenizer.apply_chat_template(
                list(messages), tools=tools, add_generation_prompt=add_generation_prompt, tokenize=False
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise BrokenRow(f"the chat template refuses it: {first_line(error)}") from error

    def _find_end_of_turn(self) -> str | None:
        """The first control token that the template writes after a reply."""
        try:
            _, reply, tail = self._render(_PROBE, None).rpartition(_PROBE[-1]["content"])
        except BrokenRow as error:
            problem = first_line(error.__cause__ or error)
            raise UserError(f"the chat template fails: {problem}. Name another with model.chat_template=.") from error
        if not reply:
            raise UserError("the chat template leaves out the replies. Name another with model.chat_template=.")
        controls = (token.content for token in self._tokenizer.added_tokens_decoder.values())
        written = [token for token in controls if token.strip() and token in tail]
        return min(written, key=lambda token: (tail.index(token), -len(token)), default=None)
