"""A conversation, put to the model as its training rows were."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from recipes.core.errors import UserError, first_line
from recipes.data.examples import IMAGE, BrokenRow, Chat, Document, Message
from recipes.images.references import Image, PromptIds
from recipes.inference.prompting import Prompter


@dataclass
class Conversation:
    prompter: Prompter
    is_chat: bool  # otherwise the model goes on from the text
    max_prompt: int | None = None  # in tokens
    images: Sequence[Image] = ()  # they open the first question that there is room for
    turns: list[tuple[str, str]] = field(default_factory=list)

    def prompt(self, question: str) -> tuple[PromptIds, int]:
        """The tokens, and how many of the first turns had to be left out."""
        for left_out in range(len(self.turns) + 1):
            ids = self._ids(self._chat(self.turns[left_out:], question) if self.is_chat else Document(question))
            if self.max_prompt is None or len(ids) <= self.max_prompt:
                return ids, left_out
        raise UserError(
            f"that comes to {len(ids):,} tokens, and the model has room for {self.max_prompt:,}. Shorten it."
        )

    def _chat(self, turns: list[tuple[str, str]], question: str) -> Chat:
        messages: list[Message] = []
        for asked, answered in turns:
            messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
        messages.append({"role": "user", "content": question})
        if self.images:
            messages[0] |= {"content": IMAGE * len(self.images) + messages[0]["content"], "images": self.images}
        return Chat(messages)

    def _ids(self, prompt: Chat | Document) -> PromptIds:
        try:
            return self.prompter.with_images(prompt)
        except BrokenRow as error:
            if error.__cause__:  # without the advice, which is for training
                raise UserError(f"the chat template refuses that: {first_line(error.__cause__)}") from error
            raise UserError(f"that cannot be asked: {error}") from error
