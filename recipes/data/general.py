"""Bundled everyday chats, unlike any user's data. Drift is measured on one set, and `train.retain` uses the other."""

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

_MAX_LENGTH = 2048  # tokens; these chats reach it only with a long system prompt


def everyday_chat_rows(
    name: Literal["drift", "retain"], vocabulary: Vocabulary, model: BaseModel, config: DatasetConfig
) -> list[TokenRow]:
    """Return the bundled chats called `name`, tokenized with the run's chat template and system prompt.

    A chat that the model has no room for is left out.
    """
    labeller = Labeller(vocabulary, model, min(_MAX_LENGTH, model.max_positions or _MAX_LENGTH))
    # These rows are compared with the base model token by token, so a reply that is cut short teaches nothing wrong.
    config = config.model_copy(update={"train_on": "replies", "format": "auto", "long_replies": "cut"})
    file = Path(__file__).with_name("sample") / f"{name}.jsonl"

    rows = []
    for line in file.read_bytes().splitlines():
        chat = json.loads(line)
        messages = [{"role": "user", "content": chat["prompt"]}, {"role": "assistant", "content": chat["completion"]}]
        with suppress(BrokenRow, UselessRow):
            rows += labeller.tokenize(COMPLETIONS, Chat(messages), config, remarks=[]).sequences
    return rows
