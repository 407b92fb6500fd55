"""A conversation, put to the model as its training rows were."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from recipes.core.errors import UserError, first_line
from recipes.models.chat_template import time_limit

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass
class Conversation:
    tokenizer: PreTrainedTokenizerBase
    system_prompt: str | None
    template_options: Mapping[str, Any]
    is_chat: bool  # otherwise the model goes on from the text
    max_prompt: int | None  # for a prompt, in tokens
    turns: list[tuple[str, str]] = field(default_factory=list)

    def prompt(self, question: str) -> tuple[list[int], int]:
        """The tokens, and how many of the first turns had to be left out."""
        for left_out in range(len(self.turns) + 1):
            ids = self._tokens(self.turns[left_out:], question)
            if self.max_prompt is None or len(ids) <= self.max_prompt:
                return ids, left_out
        raise UserError(
            f"that comes to {len(ids):,} tokens, and the model has room for {self.max_prompt:,}. Shorten it."
        )

    def _tokens(self, turns: list[tuple[str, str]], question: str) -> list[int]:
        if not self.is_chat:
            return self.tokenizer.encode(question, verbose=False)
        messages = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        for asked, answered in turns:
            messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
        messages.append({"role": "user", "content": question})
        with time_limit():
            try:
                text = self.tokenizer.apply_chat_template(
                    messages, add_generation_prompt=True, tokenize=False, **self.template_options
                )
            except Exception as error:  # a template is a program, and may raise anything
                raise UserError(f"the chat template refuses that: {first_line(error)}") from error
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
