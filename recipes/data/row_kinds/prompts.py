"""Prompts, for a recipe that samples its own replies. One without a reply is stored with only an end token."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator
from typing import Any

from recipes.core.config import DatasetConfig
from recipes.core.rows import Decode, Row, Section
from recipes.core.run import NO_LOSS
from recipes.data.examples import BrokenRow, Chat, Example, Message, Remarks, UselessRow, before_reply
from recipes.data.formats.columns import Cells
from recipes.data.formats.definitions import ONLY_A_PROMPT, Format
from recipes.data.row_kinds.completions import Completions
from recipes.data.tokenize.labels import TOO_LONG, DoesNotFit, Labeller, Tokenized, has_prompt, is_empty, texts_of

_OF_CHATS = ("messages", "prompt_completion", ONLY_A_PROMPT.name)


class CompletionsOrPrompts(Completions):
    name, can_pack, own_formats = "completions or prompts", False, (ONLY_A_PROMPT,)
    fields, imitates = ("prompt",), False

    def prefers(self, row_format: Format, fields: Collection[str]) -> bool:
        return row_format is not ONLY_A_PROMPT and super().prefers(row_format, fields)

    def tokenize(self, example: Example, labeller: Labeller, config: DatasetConfig, remarks: Remarks) -> Tokenized:
        if isinstance(example, Chat) and not _split(example)[1]:
            return _asked(example, labeller, config, remarks)
        return super().tokenize(example, labeller, config, remarks)

    def shows_a_good_reply(self, row: Row) -> bool:
        return has_reply(row)

    def sections(self, row: Row, decode: Decode) -> list[Section]:
        return super().sections(row, decode) if has_reply(row) else _as_question(row, decode)


class Prompts(CompletionsOrPrompts):
    """A reply is only a reference, for the rewards. They get the row's other columns too."""

    name = "prompts"

    def check(self, config: DatasetConfig) -> Iterator[str]:
        yield from super().check(config)
        if config.train_on != "replies":
            yield f"dataset.train_on={config.train_on} is for SFT. Only sampled replies are learnt, so leave it out."

    def prefers(self, row_format: Format, fields: Collection[str]) -> bool:
        return row_format.name in _OF_CHATS[:2]

    def refusal(self, row_format: Format, fields: Collection[str]) -> str | None:
        fix = f"Use recipes.{'dpo' if row_format.is_pair else 'sft'}, or name the column: dataset.columns.prompt=YOURS"
        return None if row_format.name in _OF_CHATS else f"a recipe such as GRPO needs a prompt. {fix}"

    def beside_tokens(self, example: Example, cells: Cells) -> Row:
        """A reward gets the prompt as text where the row has it so, and else as messages."""
        assert isinstance(example, Chat)
        (asked, reference), given = _split(example), cells.peek("prompt").value
        prompt = asked[-1]["content"] if isinstance(given, str) and "messages" not in cells and asked else asked
        kept = {str(name): value for name, value in cells.whole_row().items()}
        if reference is None and kept.get("reference") not in (None, ""):
            reference = str(kept["reference"])
        try:
            text = json.dumps(kept | {"prompt": prompt, "reference": reference}, default=str)
        except (TypeError, ValueError) as error:
            raise BrokenRow(f"its columns cannot be kept for the rewards: {error}") from None
        return {"cells": list(text.encode())}

    def tokenize(self, example: Example, labeller: Labeller, config: DatasetConfig, remarks: Remarks) -> Tokenized:
        assert isinstance(example, Chat)
        return _asked(example, labeller, config, remarks)

    def metric_weights(self, row: Row) -> dict[str, int]:
        return dict.fromkeys(("entropy", "kl"), super().metric_weights(row)["entropy"])

    def loss_on(self, config: DatasetConfig, row_format: str) -> str | None:
        return "sampled replies"

    def sections(self, row: Row, decode: Decode) -> list[Section]:
        reference = cells_of(row)["reference"]
        return [*_as_question(row, decode), *[Section("reference", [("chosen", str(reference))])] * bool(reference)]

    def texts(self, row: Row, decode: Decode) -> dict[str, str]:
        return {"prompt": decode(last_prompt(row)), "reference": cells_of(row)["reference"]}


COMPLETIONS_OR_PROMPTS, PROMPTS = CompletionsOrPrompts(), Prompts()


def last_prompt(row: Row) -> list[int]:
    """All that comes before a row's last reply."""
    return row["input_ids"][: len(row["labels"]) - row["labels"][::-1].index(NO_LOSS)]


def has_reply(row: Row) -> bool:
    return len(row["labels"]) - row["labels"].count(NO_LOSS) > 1


def cells_of(row: Row) -> dict[str, Any]:
    return json.loads(bytes(row["cells"]))


def _split(chat: Chat) -> tuple[list[Message], str | None]:
    """The messages that await a reply, and the text of the one that follows them."""
    asked = before_reply(chat.messages)
    replies = [message for message in chat.messages[len(asked) :] if not is_empty(message)]
    return asked, (replies[-1]["content"] or " ") if replies else None


def _asked(chat: Chat, labeller: Labeller, config: DatasetConfig, remarks: Remarks) -> Tokenized:
    asked, reference = _split(chat)
    if not has_prompt(asked):
        raise UselessRow("empty prompt")
    asked = labeller.opened(asked, chat.tools, config, remarks)
    prompt = labeller.encoder.ids(
        labeller.template.render(asked, chat.tools, add_generation_prompt=True, **chat.options)
    )
    if (length := len(prompt) + 1) > labeller.max_length:
        raise DoesNotFit(TOO_LONG, length)
    reply = [*labeller.encoder.ids((reference or "").strip()), labeller.stop_token_id][
        : labeller.max_length - len(prompt)
    ]
    row = {"input_ids": prompt + reply, "labels": [NO_LOSS] * len(prompt) + reply}
    return Tokenized([row], length, labeller.encoder.controls_in(texts_of(asked)))


def _as_question(row: Row, decode: Decode) -> list[Section]:
    return [Section(f"prompt, {len(last_prompt(row)):,} tokens", [("context", decode(last_prompt(row)))])]
