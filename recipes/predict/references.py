"""Finds the reference answer in an input row, if the row has one: the reply that training would have learnt from it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from recipes.core.config import DatasetConfig
from recipes.data.examples import AmbiguousRow, BrokenRow, Chat, Message, UselessRow, split_chat
from recipes.data.formats.interpreter import Interpreter
from recipes.data.row_kinds import COMPLETIONS
from recipes.data.tokenize.labels import is_empty


class ReferenceReader:
    """Reads the references of one source's rows."""

    def __init__(self, config: DatasetConfig) -> None:
        """Rows are read by `config`, and else without its `prompt`, since their question may be in another column."""
        config = config.model_copy(update={"keep": {}})
        attempts = [config, config.model_copy(update={"prompt": None})]
        self._interpreters = [Interpreter(attempt, COMPLETIONS) for attempt in attempts]

    def read(self, row: Mapping[Any, Any]) -> Message | None:
        """Return a row's last reply. Return None if it has none, or one that is blank or marked as a bad example."""
        for interpreter in self._interpreters:
            try:
                reading = interpreter.detect_format(row)
                example = interpreter.build_example(row, reading, remarks=[], used=set()).example
            except (BrokenRow, UselessRow, AmbiguousRow):
                continue
            example = COMPLETIONS.normalise(example, [])
            if not isinstance(example, Chat):
                continue
            replies = split_chat(example).replies
            if replies and not is_empty(replies[-1]):
                return replies[-1]
        return None
