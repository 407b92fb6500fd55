"""Pairs: a row is a prompt with a better and a worse reply."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator
from typing import NamedTuple

from recipes.core.config import DatasetConfig
from recipes.core.rows import Decode, Row, RowKind, Section
from recipes.core.run import NO_LOSS, PAIR_COLUMNS
from recipes.data.examples import Example, Marked, Pair, Remark, Remarks, TextPair, Tokens, UselessRow, images_in
from recipes.data.formats.definitions import Format
from recipes.data.row_kinds.completions import COMPLETIONS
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


class _Sides(NamedTuple):
    chosen: list[int]  # each with the prompt
    rejected: list[int]
    start: int  # of the replies
    controls: set[str]


class Pairs(RowKind):
    name, columns, sample = "pairs", PAIR_COLUMNS, "pairs.jsonl"
    formats, fields = ("pairs",), ("prompt", "chosen", "rejected")
    first_sequence, also_scored_on = "chosen", (COMPLETIONS,)

    def check(self, config: DatasetConfig) -> Iterator[str]:
        if config.train_on != "replies":
            yield f"dataset.train_on={config.train_on} is for SFT. A pair is judged by its replies, so leave it out."

    def prefers(self, row_format: Format, fields: Collection[str]) -> bool:
        return row_format.is_pair

    def refusal(self, row_format: Format, fields: Collection[str]) -> str | None:
        other = "recipes.kto" if "label" in fields else "recipes.sft"
        fix = f"Use {other}, or name the columns: 'dataset.columns={{chosen:YOURS,rejected:YOURS}}'"
        return None if row_format.is_pair else f"a recipe such as DPO needs a chosen and a rejected reply. {fix}"

    def tokenize(self, example: Example, labeller: Labeller, config: DatasetConfig, remarks: Remarks) -> Tokenized:
        match example:
            case Pair():
                sides = _pair(labeller, example, config, remarks)
            case TextPair():
                sides = _text_pair(labeller, example)
            case _:
                assert isinstance(example, Tokens)
                prompt, chosen, rejected = example.columns.values()
                if not (prompt and chosen and rejected):
                    raise UselessRow("empty reply" if prompt else "empty prompt")
                sides = _Sides(prompt + chosen, prompt + rejected, len(prompt), set())
        if (excess := sides.start - (config.max_prompt_length or sides.start)) > 0:
            if images_in(example):
                raise UselessRow("a prompt with an image is longer than max_prompt_length")
            remarks.append(Remark("a prompt longer than dataset.max_prompt_length loses its start"))
            sides = _Sides(sides.chosen[excess:], sides.rejected[excess:], sides.start - excess, sides.controls)
        return _cut_pair(labeller, sides, config)

    def prompt(self, row: Row) -> list[int]:
        return row["prompt_ids"]

    def sequences(self, row: Row) -> list[Row]:
        prompt, *sides = (row[name] for name in self.columns)
        images = {IMAGE_REFS: row[IMAGE_REFS]} if IMAGE_REFS in row else {}
        return [{"input_ids": prompt + side, "labels": [NO_LOSS] * len(prompt) + side, **images} for side in sides]

    def metric_weights(self, row: Row) -> dict[str, int]:
        _, chosen, rejected = self.parts(row)
        of_sides = {"logits/chosen": chosen, "logits/rejected": rejected}
        return {"entropy": chosen + rejected, "mean_token_accuracy": chosen, **of_sides}

    def sections(self, row: Row, decode: Decode) -> list[Section]:
        return [
            Section(f"{name}, {length:,} tokens", [(name.replace("prompt", "context"), text)])
            for (name, text), length in zip(self.texts(row, decode).items(), self.parts(row), strict=True)
        ]

    def texts(self, row: Row, decode: Decode) -> dict[str, str]:
        return {name.removesuffix("_ids"): decode(row[name]) for name in self.columns}


PAIRS = Pairs()


def _pair(labeller: Labeller, pair: Pair, config: DatasetConfig, remarks: Remarks) -> _Sides:
    if not has_prompt(pair.prompt):
        raise UselessRow("empty prompt")
    if all(map(is_empty, pair.chosen)) or all(map(is_empty, pair.rejected)):
        raise UselessRow("empty reply")
    renderer = labeller.renderer(config)
    prompt, options = labeller.opened(pair.prompt, pair.tools, config, remarks), pair.options
    remarks += [BRIDGED[feature] for feature in labeller.template.bridged(pair.chosen + pair.rejected, None)]
    sides = [renderer.reply(prompt, side, pair.tools, options, remarks) for side in (pair.chosen, pair.rejected)]
    if len({side.text[: side.spans[0][0]] for side in sides}) > 1:  # only one thinks, but they need one prompt
        options = {**labeller.template.thinking.on, **options}
        sides = [renderer.reply(prompt, side, pair.tools, options, []) for side in (pair.chosen, pair.rejected)]
    (chosen, chosen_spans), (rejected, rejected_spans) = (labeller.encoded(side, images_in(pair)) for side in sides)
    controls = labeller.encoder.controls_in(texts_of(pair.prompt + pair.chosen + pair.rejected))
    return _Sides(chosen, rejected, min(chosen_spans[0][0], rejected_spans[0][0]), controls)


def _text_pair(labeller: Labeller, pair: TextPair) -> _Sides:
    if not pair.chosen.strip() or not pair.rejected.strip():
        raise UselessRow("empty reply")
    (chosen, chosen_spans), (rejected, rejected_spans) = (
        labeller.framed(Marked(pair.prompt + side, ((len(pair.prompt), len(pair.prompt + side)),)))
        for side in (pair.chosen, pair.rejected)
    )
    controls = labeller.encoder.controls_in(dataclasses.astuple(pair))
    return _Sides(chosen, rejected, min(chosen_spans[0][0], rejected_spans[0][0]), controls)


def _cut_pair(labeller: Labeller, sides: _Sides, config: DatasetConfig) -> Tokenized:
    chosen, rejected, start, controls = sides
    if chosen == rejected:
        raise UselessRow("chosen equals rejected")
    # A token can straddle the start of a reply on one side only; the prompt is what both sides share.
    start = next((index for index in range(start) if chosen[index] != rejected[index]), start)
    if start == 0:
        raise UselessRow("empty prompt")
    limit, length = labeller.max_length, max(len(chosen), len(rejected))
    if chosen[:limit] == rejected[:limit]:
        raise DoesNotFit(TOO_LONG if start >= limit else SAME_WHEN_CUT, length)
    if length > limit and config.long_replies == "drop":
        raise DoesNotFit(REPLY_TOO_LONG, length)
    pair = {"prompt_ids": chosen[:start], "chosen_ids": chosen[start:limit], "rejected_ids": rejected[start:limit]}
    return Tokenized([pair], length, controls)
