"""Labelled rows: a prompt and one reply, which is marked good or bad. A pair gives one row of each."""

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
    """Completions with a further column, `label`, which is `[1]` for a good reply and `[0]` for a bad reply."""

    name = "labelled"
    sample = "pairs.jsonl"
    can_pack = False
    reads_label = True
    formats = ("prompt_completion", "messages", "pairs")
    fields = ("prompt", "completion", "label")
    usually_averages_over = "rows"
    also_scored_on = (COMPLETIONS,)
    imitates = False

    def check(self, config: DatasetConfig) -> Iterator[str]:
        """Yield a message for each dataset setting that has no meaning for labelled rows."""
        yield from super().check(config)
        if config.train_on != "replies":
            yield f"dataset.train_on={config.train_on} is for SFT. A label is of a row's last reply, so leave it out."

    def prefers(self, row_format: Format, fields: Collection[str]) -> bool:
        """Prefer a format of pairs for a row that has no label or has a chosen reply, and else any other format."""
        row_is_pair = "label" not in fields or "chosen" in fields
        return row_format.is_pair == row_is_pair

    def refusal(self, row_format: Format, fields: Collection[str]) -> str | None:
        """Return why the row cannot be used, or None if it is a pair, or a prompt and reply with a label."""
        if row_format.is_pair or ("label" in fields and row_format.name != TEXT.name):
            return None
        fix = "Use recipes.sft, or name the columns: 'dataset.columns={completion:YOURS,label:YOURS}'"
        return f"KTO needs a prompt, a reply and a label that says whether the reply is good. {fix}"

    def beside_tokens(self, example: Example, cells: Cells) -> Row:
        """Return the row's `label` column. A pair has none yet, as `tokenize` labels each of its sides."""
        if _is_pair(example):
            return {}
        return {"label": [int(cells["label"].verdict())]}

    def normalise(self, example: Example, remarks: Remarks) -> Example:
        """Make a chat's last message its completion, unless the chat has one, as the label is of that reply alone."""
        if isinstance(example, Chat):
            return dataclasses.replace(example, completion=example.completion or 1)
        return example

    def tokenize(self, example: Example, labeller: Labeller, config: DatasetConfig, remarks: Remarks) -> Tokenized:
        """Tokenize a pair as a good row and a bad row, and any other example as a completion."""
        if not _is_pair(example):
            return super().tokenize(example, labeller, config, remarks)
        remarks.append(_FROM_PAIRS)
        pair = PAIRS.tokenize(example, labeller, config, remarks)
        good, bad = PAIRS.sequences(pair.sequences[0])
        return dataclasses.replace(pair, sequences=[{**good, "label": [1]}, {**bad, "label": [0]}])

    def metric_weights(self, row: Row) -> dict[str, int]:
        """Return the row's weight in each metric. A good row counts only for "chosen", a bad row for "rejected"."""
        tokens = sum(label != NO_LOSS for label in row["labels"])
        side = _side_of(row)
        weights = {"entropy": tokens}
        for metric, weight in (("rewards", 1), ("logps", 1), ("logits", tokens)):
            weights[f"{metric}/chosen"] = 0
            weights[f"{metric}/rejected"] = 0
            weights[f"{metric}/{side}"] = weight
        return weights

    def shows_a_good_reply(self, row: Row) -> bool:
        return is_good(row)

    def loss_on(self, config: DatasetConfig, row_format: str) -> str | None:
        """Return None, because no setting chooses which tokens of a labelled row carry loss."""
        return None

    def sections(self, row: Row, decode: Decode) -> list[Section]:
        """Return the row's text for a preview, headed "good" or "bad", with its reply marked as chosen or rejected."""
        (section,) = super().sections(row, decode)
        pieces = []
        for role, text in section.pieces:
            if role == "trained":
                role = _side_of(row)
            pieces.append((role, text))
        verdict = "good" if is_good(row) else "bad"
        return [Section(f"{verdict}, {section.heading}", pieces)]


LABELLED = Labelled()


def is_good(row: Row) -> bool:
    """Return whether a tokenized row is labelled as having a good reply."""
    return bool(row["label"][0])


def _side_of(row: Row) -> str:
    """Return the side of a pair that a labelled row corresponds to."""
    return "chosen" if is_good(row) else "rejected"


def _is_pair(example: Example) -> bool:
    """Return whether the example has a chosen and a rejected reply, as messages, as text or as tokens."""
    if isinstance(example, Tokens):
        return PAIR_COLUMNS[0] in example.columns
    return isinstance(example, Pair | TextPair)
