"""What training put around every question: a system message, the words of `dataset.prompt`, and switches."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from recipes.data.examples import IMAGE, AnExample, Chat, Message, Pair, asked_in, with_asked, with_system_prompt
from recipes.data.formats.column_templates import IMAGE_MARKER, ColumnTemplate

_OPENING_IMAGES = re.compile(rf"\A(?:{IMAGE_MARKER}\n?)+")


@dataclass(frozen=True)
class PromptTemplate:
    """A `dataset.prompt` that has one field. A user's message takes that field's place."""

    pieces: tuple[str, ...]  # the text before, between and after the places of the field

    @classmethod
    def of(cls, template: ColumnTemplate[Any] | None) -> PromptTemplate | None:
        """None if the template has several fields, which no message could fill, or adds no words to its one."""
        if template is None or template.around is None or len({source for _, source in template.fields}) != 1:
            return None
        pieces = (_OPENING_IMAGES.sub("", template.around[0]), *template.around[1:])
        if not "".join(pieces).strip():
            return None
        return cls(pieces)

    @property
    def opening(self) -> str:
        return self.pieces[0].rstrip()

    @property
    def endings(self) -> Sequence[str]:
        """A terminal or a client may have taken the white space off a message's end."""
        return tuple(dict.fromkeys([self.pieces[-1], self.pieces[-1].rstrip()]))

    def is_in(self, text: str) -> bool:
        """Whether a message has the template's words already. An export's templates apply the same test."""
        text = text.lstrip(IMAGE)
        return text.startswith(self.opening) and text.endswith(tuple(self.endings))

    def applied_once(self, content: str) -> str:
        """The message inside the template. Images that open it stay in front."""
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


def parsed_without_rows(setting: str) -> ColumnTemplate[str]:
    """A `dataset.prompt`, in which only what looks like a column's name is a field."""
    return ColumnTemplate.parse(setting, find=str, is_column=lambda name: False)


def adds_words(setting: str | None) -> bool:
    """Whether a `dataset.prompt` does more than name columns."""
    return bool("".join(parsed_without_rows(setting or "").around or ()).strip())


@dataclass(frozen=True)
class PromptRules:
    system_prompt: str | None = None  # for a chat that has none of its own
    template: PromptTemplate | None = None
    switches: Mapping[str, Any] = field(default_factory=dict)  # of the chat template, unless the caller sets them

    def applied(self, example: AnExample) -> AnExample:
        """The chat or pair as training would have put it. Any other example is left as it is."""
        if not isinstance(example, Chat | Pair):
            return example
        messages = with_system_prompt(list(map(self._templated, asked_in(example))), self.system_prompt)
        return replace(with_asked(example, messages), options={**self.switches, **example.options})

    def _templated(self, message: Message) -> Message:
        if self.template is None or message["role"] != "user":
            return message
        return message | {"content": self.template.applied_once(message["content"])}
