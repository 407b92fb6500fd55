"""What training put around every question: a system message, the words of `dataset.prompt`, and template switches.

A trained model answers best when it is prompted in the same way, so inference and scoring apply the same rules.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from recipes.data.examples import IMAGE, AnExample, Chat, Message, Pair, messages_of, with_messages, with_system_prompt
from recipes.data.formats.column_templates import IMAGE_MARKER, ColumnTemplate

_OPENING_IMAGES = re.compile(rf"\A(?:{IMAGE_MARKER}\n?)+")


@dataclass(frozen=True)
class PromptTemplate:
    """A `dataset.prompt` with one field, such as "Translate: {text}". A user's message takes that field's place."""

    pieces: tuple[str, ...]  # the text before, between and after the places of the field

    @classmethod
    def of(cls, template: ColumnTemplate[Any] | None) -> PromptTemplate | None:
        """Return the prompt template for a parsed `dataset.prompt`, without any image markers that open it.

        Return None if it has several different fields, which one message cannot fill, or adds no words to its field.
        """
        if template is None or template.around is None:
            return None
        field_sources = {source for _, source in template.fields}
        if len(field_sources) != 1:
            return None
        pieces = (_OPENING_IMAGES.sub("", template.around[0]), *template.around[1:])
        if not "".join(pieces).strip():
            return None
        return cls(pieces)

    @property
    def opening(self) -> str:
        """The text before the field, without the white space at its end."""
        return self.pieces[0].rstrip()

    @property
    def endings(self) -> Sequence[str]:
        """The text after the field, with and without the final white space that a terminal or a client may strip."""
        ending = self.pieces[-1]
        trimmed = ending.rstrip()
        if trimmed == ending:
            return (ending,)
        return (ending, trimmed)

    def is_in(self, text: str) -> bool:
        """Return whether a message already starts and ends with the template's words.

        The chat templates that `export` writes apply the same test.
        """
        text = text.lstrip(IMAGE)
        return text.startswith(self.opening) and text.endswith(tuple(self.endings))

    def applied_once(self, content: str) -> str:
        """Return a message's content with the template's words around it exactly once. Opening images stay in front."""
        text = content.lstrip(IMAGE)
        images = content.removesuffix(text)
        if not self.is_in(text):
            return images + text.join(self.pieces)

        inner = text.removeprefix(self.pieces[0]).removesuffix(self.pieces[-1])
        if self.is_in(inner):  # a file's cell had the words, and reading the row added them again
            return images + inner
        return content

    def __str__(self) -> str:
        return "{message}".join(self.pieces)


def parse_prompt_setting(setting: str) -> ColumnTemplate[str]:
    """Parse a `dataset.prompt` when no columns are known. Only what looks like a column's name counts as a field."""
    return ColumnTemplate.parse(setting, find=str, is_column=lambda name: False)


def adds_words(setting: str | None) -> bool:
    """Return whether a `dataset.prompt` has any text of its own beside the names of columns."""
    own_text = parse_prompt_setting(setting or "").around
    if not own_text:
        return False
    return bool("".join(own_text).strip())


@dataclass(frozen=True)
class PromptRules:
    """How a run's questions were put in training."""

    system_prompt: str | None = None  # for a chat that has none of its own
    template: PromptTemplate | None = None
    # Variables of the chat template, such as `enable_thinking`. An example's own options take precedence.
    switches: Mapping[str, Any] = field(default_factory=dict)

    def applied(self, example: AnExample) -> AnExample:
        """Return a chat or pair with the system prompt, template and switches applied. Leave other examples alone."""
        if not isinstance(example, Chat | Pair):
            return example
        messages = [self._with_template(message) for message in messages_of(example)]
        messages = with_system_prompt(messages, self.system_prompt)
        return replace(with_messages(example, messages), options={**self.switches, **example.options})

    def _with_template(self, message: Message) -> Message:
        """Return a user's message inside the prompt template, and any other message unchanged."""
        if self.template is None or message["role"] != "user":
            return message
        return message | {"content": self.template.applied_once(message["content"])}
