"""Turns a conversation into a prompt, in the way that the run's training rows were built."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from recipes.core.errors import UserError, first_line
from recipes.data.examples import IMAGE, BrokenRow, Chat, Document, Message
from recipes.images.references import Image, PromptIds
from recipes.inference.prompting import Prompter, PromptTooLong


@dataclass
class Conversation:
    """The questions and replies so far, from which the prompt for the next question is built."""

    prompter: Prompter
    is_chat: bool  # otherwise the model continues the question as plain text
    max_prompt: int | None = None  # in tokens
    images: Sequence[Image] = ()  # they go at the start of the first question that fits in the prompt
    turns: list[tuple[str, str]] = field(default_factory=list)  # each earlier question, with its reply

    def prompt(self, question: str) -> tuple[PromptIds, int]:
        """Return the prompt's tokens, and how many of the oldest turns had to be left out to fit `max_prompt`."""
        for left_out in range(len(self.turns) + 1):
            prompt = self._chat(self.turns[left_out:], question) if self.is_chat else Document(question)
            try:
                return self._tokenize(prompt), left_out
            except PromptTooLong as error:
                problem = str(error)
        raise UserError(f"{problem} Shorten it.")

    def _chat(self, turns: list[tuple[str, str]], question: str) -> Chat:
        """Return a chat of the earlier turns and the new question, with the images in its first message."""
        messages: list[Message] = []
        for earlier_question, reply in turns:
            messages.append({"role": "user", "content": earlier_question})
            messages.append({"role": "assistant", "content": reply})
        messages.append({"role": "user", "content": question})
        if self.images:
            messages[0]["content"] = IMAGE * len(self.images) + messages[0]["content"]
            messages[0]["images"] = self.images
        return Chat(messages)

    def _tokenize(self, prompt: Chat | Document) -> PromptIds:
        """Return the prompt's tokens. Raise a `UserError` if the chat template or the prompt rules refuse it."""
        try:
            return self.prompter.with_images(prompt, self.max_prompt)
        except PromptTooLong:
            raise
        except BrokenRow as error:
            if error.__cause__:  # show the template's own error, since the advice in `error` is about training
                raise UserError(f"the chat template refuses that: {first_line(error.__cause__)}") from error
            raise UserError(f"that cannot be asked: {error}") from error
