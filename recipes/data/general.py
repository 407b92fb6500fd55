"""Everyday chats that are unlike anyone's data. Drift is measured on one set, and `train.retain` uses the other."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import Literal

from recipes.core.config import DatasetConfig
from recipes.core.run import BaseModel
from recipes.data.examples import BrokenRow, Chat, TokenRow, UselessRow
from recipes.data.row_kinds import COMPLETIONS
from recipes.data.tokenize.labels import Labeller
from recipes.data.tokenize.tokenizer import Vocabulary

_LONGEST = 2048  # tokens, which only a long system prompt reaches


def general_rows(
    name: Literal["drift", "retain"], vocabulary: Vocabulary, model: BaseModel, config: DatasetConfig
) -> list[TokenRow]:
    """With the run's template and system prompt. A chat that the model has no room for is left out."""
    labeller = Labeller(vocabulary, model, min(_LONGEST, model.max_positions or _LONGEST))
    # These rows are compared with the base model token by token, so one that is cut teaches nothing wrong.
    config, rows = config.model_copy(update={"train_on": "replies", "format": "auto", "long_replies": "cut"}), []
    for chat in map(json.loads, (Path(__file__).with_name("sample") / f"{name}.jsonl").read_bytes().splitlines()):
        messages = [{"role": "user", "content": chat["prompt"]}, {"role": "assistant", "content": chat["completion"]}]
        with suppress(BrokenRow, UselessRow):
            rows += labeller.tokenize(COMPLETIONS, Chat(messages), config, []).sequences
    return rows
