"""A row as a question to a model: all that training would have put before its reply, which it need not have."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from recipes.core.config import DatasetConfig
from recipes.data.examples import BrokenRow, Chat, Document, Marked, Pair, TextPair, Tokens, UselessRow, split_chat
from recipes.data.formats.advice import listed
from recipes.data.formats.columns import Cells, field_of, match_columns, plain_name
from recipes.data.formats.detection import CAPTIONS, Reading, detect
from recipes.data.formats.images import image_column, with_images

Prompt = Chat | Document  # a chat that awaits its reply, or text to go on from
_REPLY = "tunewright reply"  # a column that stands in for it
_OF_THE_REPLY = ("completion", "chosen", "rejected", "reasoning", "label", "label_name", "category", "weight")


def text_in(prompt: Prompt) -> str:
    """Without any template."""
    return prompt.text if isinstance(prompt, Document) else "".join(said["content"] for said in prompt.messages)


class PromptReader:
    def __init__(self, config: DatasetConfig, *, learnt: str, is_templated_later: bool = False) -> None:
        """`learnt` is the format of the rows that the model was trained on.

        If a question `is_templated_later`, a row may have it in another column than `dataset.prompt` names.
        """
        self._config, self._learnt, self._is_templated_later = config, learnt, is_templated_later
        self._reading = functools.lru_cache(1024)(self._detect)

    def read(self, row: Mapping[Any, Any]) -> Prompt:
        reading = self._reading(tuple(row), image_column(row))
        cells = Cells({**row, _REPLY: "?"}, reading.columns, [])
        match with_images(reading.format.build(cells), cells, ignores=self._config.images == "ignore"):
            case Chat() as chat:
                asked, opening, _ = split_chat(chat)
                prompt: Prompt = replace(chat, messages=asked, opening=opening)
            case Pair(messages, _, _, tools, options):
                prompt = Chat(messages, tools, options)
            case Marked(text, spans):
                prompt = Document(text[: spans[-1][0]] if spans and spans[-1][0] else text)
            case TextPair(text) | Document(text):
                prompt = Document(text)
            case Tokens():
                raise BrokenRow("it is tokenized already. Give the prompt as text.")
        if not text_in(prompt).strip():
            raise UselessRow("empty prompt")
        return prompt

    def _detect(self, names: tuple[Any, ...], images: Any) -> Reading:
        try:
            return self._detect_under(self._config, names, images)
        except BrokenRow as error:
            if not self._is_templated_later:
                raise
            with suppress(BrokenRow):  # the first error names the column that the run expects
                return self._detect_under(self._config.model_copy(update={"prompt": None}), names, images)
            raise BrokenRow(f"{error} Name the column with the message: dataset.columns.prompt=YOURS") from None

    def _detect_under(self, config: DatasetConfig, names: tuple[Any, ...], images: Any) -> Reading:
        present = set(map(plain_name, names))
        columns = {
            field: name
            for field, name in config.columns.items()
            if field_of(field) not in _OF_THE_REPLY and {plain_name(name), plain_name(name.split(".")[0])} & present
        }
        answers = self._answer_columns(config, names)
        asking = [name for name in names if name not in answers]
        as_given = config.model_copy(update={"completion": None, "columns": columns})
        match_columns(names, columns, as_given.templates)  # so that an error lists the row's own columns alone
        answered = as_given.model_copy(update={"completion": f"{{{_REPLY}}}"})
        if self._learnt == "text_label" and not config.prompt:  # whose text may stand beside a question
            answered = as_given.model_copy(update={"columns": columns | {"label_name": _REPLY}})
        attempts = [([*asking, _REPLY], answered), (list(names), as_given)]
        for tried, settings in reversed(attempts) if self._learnt == "text" else attempts:
            found = detect(tried, settings, images=images)
            if found:
                return found
        raise BrokenRow(f"none of its columns is a prompt: {listed(names)}. Name one, as in dataset.prompt='{{YOURS}}'")

    def _answer_columns(self, config: DatasetConfig, names: tuple[Any, ...]) -> set[Any]:
        """Where the rows have references, those must not be taken for a part of the prompt."""
        of_reply = {field: name for field, name in config.columns.items() if field_of(field) in _OF_THE_REPLY}
        try:
            found = match_columns(names, of_reply, config.templates)
        except BrokenRow:
            return set()
        asked = set(found["prompt"].names) if "prompt" in found else set()
        fields = (*_OF_THE_REPLY, *("text", "caption") * (self._learnt == CAPTIONS))
        return {name for field in fields if field in found for name in found[field].names} - asked
