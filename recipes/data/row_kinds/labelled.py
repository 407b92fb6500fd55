"""Labelled rows: a prompt and one reply, which is marked good or bad. A pair gives one of each."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator

from recipes.core.config import DatasetConfig
from recipes.core.rows import Decode, Row, Section
from recipes.core.run import NO_LOSS, PAIR_COLUMNS
from recipes.data.examples import Chat, Example, Pair, Remark, Remarks, TextPair, Tokens
from recipes.data.formats.columns import Cells
from recipes.data.formats.definitions import TEXT, Format
from recipes.data.row_kinds.completions import COMPLETIONS, Completions
from recipes.data.row_kinds.pairs import PAIRS
from recipes.data.tokenize.labels import Labeller, Tokenized

_FROM_PAIRS = Remark("the rows are pairs, so each gives a good row and a bad one")


class Labelled(Completions):
    name, sample, can_pack, reads_label = "labelled", "pairs.jsonl", False, True
    formats, fields = ("prompt_completion", "messages", "pairs"), ("prompt", "completion", "label")
    usually_averages_over, also_scored_on, imitates = "rows", (COMPLETIONS,), False

    def check(self, config: DatasetConfig) -> Iterator[str]:
        yield from super().check(config)
        if config.train_on != "replies":
            yield f"dataset.train_on={config.train_on} is for SFT. A label is of a row's last reply, so leave it out."

    def prefers(self, row_format: Format, fields: Collection[str]) -> bool:
        return row_format.is_pair == ("label" not in fields or "chosen" in fields)

    def refusal(self, row_format: Format, fields: Collection[str]) -> str | None:
        if row_format.is_pair or ("label" in fields and row_format.name != TEXT.name):
            return None
        fix = "Use recipes.sft, or name the columns: 'dataset.columns={completion:YOURS,label:YOURS}'"
        return f"KTO needs a prompt, a reply and a label that says whether the reply is good. {fix}"

    def beside_tokens(self, example: Example, cells: Cells) -> Row:
        if _is_pair(example):
            return {}
        return {"label": [int(cells["label"].verdict())]}

    def normalise(self, example: Example, remarks: Remarks) -> Example:
        return (
            dataclasses.replace(example, completion=example.completion or 1) if isinstance(example, Chat) else example
        )

    def tokenize(self, example: Example, labeller: Labeller, config: DatasetConfig, remarks: Remarks) -> Tokenized:
        if not _is_pair(example):
            return super().tokenize(example, labeller, config, remarks)
        remarks.append(_FROM_PAIRS)
        pair = PAIRS.tokenize(example, labeller, config, remarks)
        good, bad = PAIRS.sequences(pair.sequences[0])
        return dataclasses.replace(pair, sequences=[{**good, "label": [1]}, {**bad, "label": [0]}])

    def metric_weights(self, row: Row) -> dict[str, int]:
        tokens, sides = sum(label != NO_LOSS for label in row["labels"]), {"chosen": is_good(row)}
        sides["rejected"] = not is_good(row)
        each = {"rewards": 1, "logps": 1, "logits": tokens}
        return {"entropy": tokens} | {f"{name}/{side}": each[name] * sides[side] for name in each for side in sides}

    def shows_a_good_reply(self, row: Row) -> bool:
        return is_good(row)

    def loss_on(self, config: DatasetConfig, row_format: str) -> str | None:
        return None

    def sections(self, row: Row, decode: Decode) -> list[Section]:
        ((heading, pieces),) = super().sections(row, decode)
        word, role = ("good", "chosen") if is_good(row) else ("bad", "rejected")
        return [Section(f"{word}, {heading}", [(role if was == "trained" else was, text) for was, text in pieces])]


LABELLED = Labelled()


def is_good(row: Row) -> bool:
    return bool(row["label"][0])


def _is_pair(example: Example) -> bool:
    return isinstance(example, Pair | TextPair) or (isinstance(example, Tokens) and PAIR_COLUMNS[0] in example.columns)
