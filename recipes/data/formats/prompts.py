"""Read a row as a question to a model: all that training would have put before the reply. The row needs no reply."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from recipes.core.config import DatasetConfig
from recipes.data.examples import (
    BrokenRow,
    Chat,
    Document,
    Example,
    MarkedText,
    Pair,
    TextPair,
    Tokens,
    UselessRow,
    split_chat,
)
from recipes.data.formats.advice import format_column_names
from recipes.data.formats.columns import Cells, field_of, match_columns, plain_name
from recipes.data.formats.detection import CAPTIONS, TEXT_LABEL, Reading, detect
from recipes.data.formats.images import find_image_column, with_images

Prompt = Chat | Document  # a chat that awaits its reply, or text to go on from
_STAND_IN_REPLY = "tunewright reply"  # a column that is added to each row, so that it fits a format with a reply
_REPLY_FIELDS = ("completion", "chosen", "rejected", "reasoning", "label", "label_name", "category", "weight")


def text_in(prompt: Prompt) -> str:
    """Return a prompt's own text, without any chat template."""
    if isinstance(prompt, Document):
        return prompt.text
    return "".join(message["content"] for message in prompt.messages)


class PromptReader:
    """Turns rows into prompts in the way that a finished run read its training rows."""

    def __init__(self, config: DatasetConfig, *, learnt: str, is_templated_later: bool = False) -> None:
        """`learnt` names the format of the rows that the model was trained on.

        `is_templated_later` says that the caller applies `dataset.prompt` to each question afterwards. A row may then
        have its question in another column than `dataset.prompt` names.
        """
        self._config = config
        self._trained_format = learnt
        self._is_templated_later = is_templated_later
        self._cached_detect = functools.lru_cache(1024)(self._detect)

    def read(self, row: Mapping[Any, Any]) -> Prompt:
        """Return a row's prompt. Raise `BrokenRow` if no column holds one, and `UselessRow` if it is empty."""
        reading = self._cached_detect(tuple(row), find_image_column(row))
        cells = Cells({**row, _STAND_IN_REPLY: "?"}, reading.columns, [])
        example = with_images(reading.format.build(cells), cells, ignore_column=self._config.images == "ignore")

        prompt = _without_reply(example)
        if not text_in(prompt).strip():
            raise UselessRow("empty prompt")
        return prompt

    def _detect(self, names: tuple[Any, ...], image_column: Any) -> Reading:
        """Return how to read rows with these columns. If `dataset.prompt` is applied later, try without it too."""
        try:
            return self._detect_with(self._config, names, image_column)
        except BrokenRow as error:
            if not self._is_templated_later:
                raise
            without_template = self._config.model_copy(update={"prompt": None})
            with suppress(BrokenRow):  # the first error is the one to show: it names the column that the run expects
                return self._detect_with(without_template, names, image_column)
            raise BrokenRow(f"{error} Name the column with the message: dataset.columns.prompt=YOURS") from None

    def _detect_with(self, config: DatasetConfig, names: tuple[Any, ...], image_column: Any) -> Reading:
        """Return how to read rows with these columns under `config`, or raise `BrokenRow` if none holds a prompt.

        The rows are tried with a stand-in in place of their reply, and then as they are. For a model that was trained
        on plain text, the order is the other way round.
        """
        columns = _mapped_prompt_columns(config, names)
        as_given = config.model_copy(update={"completion": None, "columns": columns})
        match_columns(names, columns, as_given.templates)  # fails here, so that the error does not list the stand-in

        if self._trained_format == TEXT_LABEL and not config.prompt:  # such a text may stand beside a question
            with_stand_in = as_given.model_copy(update={"columns": columns | {"label_name": _STAND_IN_REPLY}})
        else:
            with_stand_in = as_given.model_copy(update={"completion": f"{{{_STAND_IN_REPLY}}}"})
        reply_columns = self._reply_columns(config, names)
        other_columns = [name for name in names if name not in reply_columns]

        attempts = [([*other_columns, _STAND_IN_REPLY], with_stand_in), (list(names), as_given)]
        if self._trained_format == "text":
            attempts.reverse()
        for tried_names, tried_config in attempts:
            reading = detect(tried_names, tried_config, image_column=image_column)
            if reading:
                return reading
        raise BrokenRow(
            f"none of its columns is a prompt: {format_column_names(names)}. Name one, as in dataset.prompt='{{YOURS}}'"
        )

    def _reply_columns(self, config: DatasetConfig, names: tuple[Any, ...]) -> set[Any]:
        """Return the columns that hold reference answers, which must not be taken for a part of the prompt."""
        mapping = {field: name for field, name in config.columns.items() if field_of(field) in _REPLY_FIELDS}
        try:
            found = match_columns(names, mapping, config.templates)
        except BrokenRow:
            return set()

        reply_fields = list(_REPLY_FIELDS)
        if self._trained_format == CAPTIONS:
            reply_fields += ["text", "caption"]

        columns = set()
        for field in reply_fields:
            if field in found:
                columns.update(found[field].names)
        if "prompt" in found:
            columns.difference_update(found["prompt"].names)
        return columns


def _mapped_prompt_columns(config: DatasetConfig, names: tuple[Any, ...]) -> dict[str, str]:
    """Return `dataset.columns` without the fields of the reply, and without the columns that these rows lack."""
    present = set(map(plain_name, names))
    columns = {}
    for field, name in config.columns.items():
        outer_name = name.split(".")[0]
        is_present = plain_name(name) in present or plain_name(outer_name) in present
        if is_present and field_of(field) not in _REPLY_FIELDS:
            columns[field] = name
    return columns


def _without_reply(example: Example) -> Prompt:
    """Return the part of an example that comes before its last reply. A document is returned whole."""
    match example:
        case Chat():
            messages, opening, _ = split_chat(example)
            return replace(example, messages=messages, opening=opening)
        case Pair():
            return Chat(example.prompt, example.tools, example.options)
        case MarkedText(text, spans):
            if spans:
                last_span_start, _ = spans[-1]
                if last_span_start:
                    return Document(text[:last_span_start])
            return Document(text)
        case TextPair(text) | Document(text):
            return Document(text)
        case Tokens():
            raise BrokenRow("it is tokenized already. Give the prompt as text.")
