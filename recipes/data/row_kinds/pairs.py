"""Pairs: a row is a prompt with a better and a worse reply."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator
from typing import NamedTuple

from recipes.core.config import DatasetConfig
from recipes.core.rows import Decode, Row, RowKind, Section
from recipes.core.run import PAIR_COLUMNS
from recipes.data.examples import Example, MarkedText, Pair, Remark, Remarks, TextPair, Tokens, UselessRow, images_in
from recipes.data.formats.definitions import Format
from recipes.data.row_kinds.completions import COMPLETIONS, prompt_and_reply, with_loss_on_reply
from recipes.data.tokenize.labels import (
    BRIDGED,
    REPLY_TOO_LONG,
    TOO_LONG,
    DoesNotFit,
    Labeller,
    Tokenized,
    has_prompt,
    is_empty,
    texts_of,
)
from recipes.images.references import IMAGE_REFS

SAME_WHEN_CUT = "chosen equals rejected within max_length"


class _EncodedPair(NamedTuple):
    """The tokens of a pair's two sides before they are cut to `max_length`. Each side begins with the prompt."""

    chosen: list[int]
    rejected: list[int]
    reply_start: int
    controls: set[str]  # the control tokens that the row's own text spells out


class Pairs(RowKind):
    """Rows with the columns `prompt_ids`, `chosen_ids` and `rejected_ids`, as DPO trains on them."""

    name = "pairs"
    columns = PAIR_COLUMNS
    sample = "pairs.jsonl"
    formats = ("pairs",)
    fields = ("prompt", "chosen", "rejected")
    first_sequence = "chosen"
    also_scored_on = (COMPLETIONS,)

    def check(self, config: DatasetConfig) -> Iterator[str]:
        """Yield a message for each dataset setting that has no meaning for pairs."""
        if config.train_on != "replies":
            yield f"dataset.train_on={config.train_on} is for SFT. A pair is judged by its replies, so leave it out."

    def prefers(self, row_format: Format, fields: Collection[str]) -> bool:
        """Prefer a format of pairs, for a row that fits several formats."""
        return row_format.is_pair

    def refusal(self, row_format: Format, fields: Collection[str]) -> str | None:
        """Return why a row that is no pair cannot be used, with a recipe that could use it. Return None for a pair."""
        if row_format.is_pair:
            return None
        other_recipe = "recipes.kto" if "label" in fields else "recipes.sft"
        fix = f"Use {other_recipe}, or name the columns: 'dataset.columns={{chosen:YOURS,rejected:YOURS}}'"
        return f"a recipe such as DPO needs a chosen and a rejected reply. {fix}"

    def tokenize(self, example: Example, labeller: Labeller, config: DatasetConfig, remarks: Remarks) -> Tokenized:
        """Turn a pair into one row that fits the length limits. Raise `UselessRow` if the pair teaches nothing."""
        if isinstance(example, Pair):
            encoded = _encode_chat_pair(labeller, example, config, remarks)
        elif isinstance(example, TextPair):
            encoded = _encode_text_pair(labeller, example)
        else:
            assert isinstance(example, Tokens)
            encoded = _join_token_pair(example)

        if config.max_prompt_length and encoded.reply_start > config.max_prompt_length:
            if images_in(example):
                raise UselessRow("a prompt with an image is longer than max_prompt_length")
            remarks.append(Remark("a prompt longer than dataset.max_prompt_length loses its start"))
            encoded = _keep_end_of_prompt(encoded, config.max_prompt_length)
        return _cut_to_max_length(labeller, encoded, config)

    def prompt(self, row: Row) -> list[int]:
        return row["prompt_ids"]

    def sequences(self, row: Row) -> list[Row]:
        """Return the chosen and the rejected side as labelled sequences, each with the prompt and the row's images."""
        prompt_column, *reply_columns = self.columns
        sequences: list[Row] = []
        for column in reply_columns:
            sequence = prompt_and_reply(row[prompt_column], row[column])
            if IMAGE_REFS in row:
                sequence[IMAGE_REFS] = row[IMAGE_REFS]
            sequences.append(sequence)
        return sequences

    def metric_weights(self, row: Row) -> dict[str, int]:
        """Return, for each metric that is a mean over tokens, the number of the row's tokens that it covers."""
        _, chosen_tokens, rejected_tokens = self.parts(row)
        return {
            "entropy": chosen_tokens + rejected_tokens,
            "mean_token_accuracy": chosen_tokens,
            "logits/chosen": chosen_tokens,
            "logits/rejected": rejected_tokens,
        }

    def sections(self, row: Row, decode: Decode) -> list[Section]:
        """Return a preview's sections for the prompt, the chosen reply and the rejected reply."""
        sections = []
        for (part, text), length in zip(self.texts(row, decode).items(), self.parts(row), strict=True):
            role = part.replace("prompt", "context")
            sections.append(Section(f"{part}, {length:,} tokens", [(role, text)]))
        return sections

    def texts(self, row: Row, decode: Decode) -> dict[str, str]:
        """Return the texts of the row's `prompt`, `chosen` and `rejected`, for a preview's JSON."""
        return {column.removesuffix("_ids"): decode(row[column]) for column in self.columns}


PAIRS = Pairs()


def _encode_chat_pair(labeller: Labeller, pair: Pair, config: DatasetConfig, remarks: Remarks) -> _EncodedPair:
    """Render both sides of a pair with the chat template, after the same prompt, and encode them."""
    if not has_prompt(pair.prompt):
        raise UselessRow("empty prompt")
    if all(map(is_empty, pair.chosen)) or all(map(is_empty, pair.rejected)):
        raise UselessRow("empty reply")

    renderer = labeller.renderer(config)
    prompt = labeller.with_system_prompt(pair.prompt, pair.tools, config, remarks)
    remarks += [BRIDGED[feature] for feature in labeller.template.missing_features(pair.chosen + pair.rejected, None)]
    chosen = renderer.reply(prompt, pair.chosen, pair.tools, pair.options, remarks)
    rejected = renderer.reply(prompt, pair.rejected, pair.tools, pair.options, remarks)
    if _text_before_reply(chosen) != _text_before_reply(rejected):
        # Only one reply has reasoning, but both need the same prompt. So turn thinking on for both.
        options = {**labeller.template.thinking.on, **pair.options}
        chosen = renderer.reply(prompt, pair.chosen, pair.tools, options, [])
        rejected = renderer.reply(prompt, pair.rejected, pair.tools, options, [])

    images = images_in(pair)
    chosen_ids, chosen_spans = labeller.encode_chat(chosen, images)
    rejected_ids, rejected_spans = labeller.encode_chat(rejected, images)
    reply_start = min(chosen_spans[0][0], rejected_spans[0][0])
    controls = labeller.encoder.controls_in(texts_of(pair.prompt + pair.chosen + pair.rejected))
    return _EncodedPair(chosen_ids, rejected_ids, reply_start, controls)


def _text_before_reply(rendered: MarkedText) -> str:
    """Return the text up to the first span that carries loss."""
    reply_start, _ = rendered.spans[0]
    return rendered.text[:reply_start]


def _encode_text_pair(labeller: Labeller, pair: TextPair) -> _EncodedPair:
    """Encode both sides of a pair of plain texts, with BOS and EOS where they are due."""
    if not pair.chosen.strip() or not pair.rejected.strip():
        raise UselessRow("empty reply")
    chosen_ids, chosen_spans = labeller.encode_plain_text(with_loss_on_reply(pair.prompt, pair.chosen))
    rejected_ids, rejected_spans = labeller.encode_plain_text(with_loss_on_reply(pair.prompt, pair.rejected))
    reply_start = min(chosen_spans[0][0], rejected_spans[0][0])
    controls = labeller.encoder.controls_in(dataclasses.astuple(pair))
    return _EncodedPair(chosen_ids, rejected_ids, reply_start, controls)


def _join_token_pair(pair: Tokens) -> _EncodedPair:
    """Put the prompt before each reply of a pair that came tokenized. Raise `UselessRow` if any part is empty."""
    prompt, chosen, rejected = pair.columns.values()
    if not prompt:
        raise UselessRow("empty prompt")
    if not chosen or not rejected:
        raise UselessRow("empty reply")
    return _EncodedPair(prompt + chosen, prompt + rejected, len(prompt), controls=set())


def _keep_end_of_prompt(pair: _EncodedPair, prompt_length: int) -> _EncodedPair:
    """Drop tokens from the start of both sides, so that only the prompt's last `prompt_length` tokens remain."""
    excess = pair.reply_start - prompt_length
    return _EncodedPair(pair.chosen[excess:], pair.rejected[excess:], prompt_length, pair.controls)


def _cut_to_max_length(labeller: Labeller, pair: _EncodedPair, config: DatasetConfig) -> Tokenized:
    """Separate the shared prompt from the two replies, and cut each side to `max_length`.

    Raise `UselessRow` if the sides do not differ within that length, or if a reply would be cut and may not be.
    """
    chosen = pair.chosen
    rejected = pair.rejected
    if chosen == rejected:
        raise UselessRow("chosen equals rejected")
    start = _shared_prompt_length(pair)
    if start == 0:
        raise UselessRow("empty prompt")

    limit = labeller.max_length
    uncut_length = max(len(chosen), len(rejected))
    if chosen[:limit] == rejected[:limit]:
        if start >= limit:
            raise DoesNotFit(TOO_LONG, uncut_length)
        raise DoesNotFit(SAME_WHEN_CUT, uncut_length)
    if uncut_length > limit and config.long_replies == "drop":
        raise DoesNotFit(REPLY_TOO_LONG, uncut_length)

    row = {"prompt_ids": chosen[:start], "chosen_ids": chosen[start:limit], "rejected_ids": rejected[start:limit]}
    return Tokenized([row], uncut_length, pair.controls)


def _shared_prompt_length(pair: _EncodedPair) -> int:
    """Return how many tokens before the replies are the same on both sides.

    That can be fewer than `reply_start`, because a token can straddle the start of the reply on one side only.
    """
    chosen = pair.chosen
    rejected = pair.rejected
    for index in range(pair.reply_start):
        if chosen[index] != rejected[index]:
            return index
    return pair.reply_start
