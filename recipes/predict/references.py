"""Finds the reference answer in an input row, if the row has one: the reply that training would have learnt from it."""

from __future__ import annotations

from typing import Any

from recipes.config.recipes import find_recipe
from recipes.core.config import RECIPES, DatasetConfig
from recipes.core.rows import RowKind
from recipes.data.examples import AmbiguousRow, BrokenRow, Chat, Message, UselessRow, split_chat
from recipes.data.formats.interpreter import Interpreter
from recipes.data.row_kinds import COMPLETIONS
from recipes.data.tokenize.labels import is_empty


class ReferenceReader:
    """Reads the references of one source's rows."""

    def __init__(self, config: DatasetConfig, recipe_name: str) -> None:
        """Rows are read as the run's recipe reads them if it is a built-in one, and else as SFT does.

        They are read by `config`, and else without its `prompt`, since their question may be in another column.
        """
        kinds: list[RowKind] = [COMPLETIONS]
        if recipe_name in RECIPES:
            kinds.insert(0, find_recipe(recipe_name).rows)
        config = config.model_copy(update={"keep": {}})
        attempts = [config, config.model_copy(update={"prompt": None})]
        self._readers = [(kind, Interpreter(attempt, kind)) for kind in dict.fromkeys(kinds) for attempt in attempts]

    def read(self, row: dict[Any, Any]) -> Message | None:
        """Return a row's last reply. Return None if it has none, or one that is blank or marked as a bad example."""
        for kind, interpreter in self._readers:
            values = kind.with_own_columns(row)
            try:
                reading = interpreter.detect_format(values)
                example, beside_tokens, _ = interpreter.build_example(values, reading, remarks=[], used=set())
            except (BrokenRow, UselessRow, AmbiguousRow):
                continue
            if beside_tokens.get("label") == [0]:
                return None
            example = COMPLETIONS.normalise(example, [])
            if not isinstance(example, Chat):
                continue
            replies = split_chat(example).replies
            if replies and not is_empty(replies[-1]):
                return replies[-1]
        return None
