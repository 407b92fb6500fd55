"""Divides the sources' sequences into a training set and a held-out set, and mixes and packs the training set.

Splitting and mixing copy no tokens. They only choose indices into the sequences of all sources, end to end.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy
import xxhash
from datasets import Dataset, concatenate_datasets
from numpy.typing import NDArray

from recipes.compat.datasets import select_rows
from recipes.core.config import DatasetConfig
from recipes.core.errors import UserError
from recipes.core.run import Origins
from recipes.data.cache import cached
from recipes.data.examples import Remark, Remarks
from recipes.data.held_out_share import hold_out_a_share
from recipes.data.holdout import among, scramble
from recipes.data.readers.source import Source
from recipes.data.store import TokenizedSource
from recipes.data.stratify import RowClasses, remarks_on_coverage
from recipes.run_folder.identity import digest_of
from recipes.run_folder.prompts import Prompts, SeenPrompts

_REPEATS_TO_WARN_OF = 4
_ROWS_PER_PROMPT_TO_WARN_OF = 10
_MAX_ROWS_PER_EPOCH = 200_000_000
_UNKNOWN_EARLIER_ROWS = Remark(
    "the rows of an earlier stage are not known, so it may have been trained on some that are held out here. "
    "For a score that is sure, give new rows to recipes.evaluate.",
    is_warning=True,
)


@dataclass(frozen=True)
class DataSplit:
    """A run's training and held-out sequences, before any are packed."""

    train: Dataset
    held_out: Dataset | None
    in_file_order: Dataset  # every sequence once
    digest: str  # of the tokens, and of which sequences are on each side. It is part of a stored run's identity
    prompts: Prompts
    origins: Origins
    remarks: Remarks = field(default_factory=list)


def split_data(
    sources: Sequence[Source],
    training: Sequence[TokenizedSource],
    evaluation: TokenizedSource | None,
    config: DatasetConfig,
    seen: SeenPrompts,
    class_names: Sequence[str] = (),
    left_out: Sequence[int] = (),
) -> DataSplit:
    """Choose the held-out sequences, and mix the rest by the sources' weights.

    `training` has the tokens of each of `sources`. The held-out sequences come from `evaluation` if it is given, and
    else from `training`. None is held out whose prompt an earlier stage has `seen`. `class_names` are the replies,
    if those are a closed set. Where no `evaluation` is given, rows whose prompts are `left_out` are on neither side.
    """
    tokenized = list(training)
    if evaluation:
        tokenized.append(evaluation)
    prompts_by_source = [source.prompt_digests() for source in tokenized]
    prompts = numpy.concatenate(prompts_by_source)
    source_ends = numpy.cumsum([len(digests) for digests in prompts_by_source[: len(training)]])
    training_end = source_ends[-1]
    classes = None
    if class_names:
        class_digests = numpy.concatenate([source.class_digests() for source in tokenized])
        classes = RowClasses.from_digests(class_names, class_digests)

    remarks = Remarks()
    if evaluation:
        contexts = numpy.concatenate([source.context_digests() for source in tokenized])
        is_held = _hold_out_given_rows(prompts, contexts, training_end, config, seen, remarks)
        is_trained_on = ~is_held
    else:
        is_used = ~among(prompts, numpy.array(left_out, prompts.dtype))
        strata = None
        if classes and config.stratify:
            strata = RowClasses(classes.names, classes.of_rows[is_used])
        is_held = numpy.zeros(len(prompts), bool)
        is_held[is_used] = hold_out_a_share(prompts[is_used], strata, config, seen, remarks)
        is_trained_on = is_used & ~is_held
    train_indices = numpy.flatnonzero(is_trained_on[:training_end])
    held_indices = numpy.flatnonzero(is_held)

    if classes and len(held_indices):
        remarks += remarks_on_coverage(classes, held_indices, train_indices)
    if len(held_indices) and not seen.is_complete:
        remarks.append(_UNKNOWN_EARLIER_ROWS)
    for source, tokens in zip(sources, training, strict=True):
        _warn_of_few_prompts(source, tokens, remarks)
    if len(sources) > 1:
        indices_by_source = numpy.split(train_indices, train_indices.searchsorted(source_ends[:-1]))
        train_indices = _mix(sources, indices_by_source, config.seed, remarks)

    split_prompts = Prompts(prompts[train_indices], prompts[held_indices], seen)
    return _select_sequences(tokenized, train_indices, held_indices, split_prompts, remarks)


def pack(train: Dataset, digest: str, length: int, strategy: str) -> Dataset:
    """Return the training set packed by TRL into sequences of up to `length` tokens. It is cached under `digest`."""
    import trl

    def build(folder: Path) -> None:
        trl.pack_dataset(train, length, strategy, map_kwargs={"cache_file_name": str(folder / "packed.arrow")})

    entry = cached(digest_of([digest, length, strategy, trl.__version__]), build)
    return Dataset.from_file(str(entry / "packed.arrow"))


def _select_sequences(
    tokenized: Sequence[TokenizedSource],
    train_indices: NDArray[Any],
    held_indices: NDArray[Any],
    prompts: Prompts,
    remarks: Remarks,
) -> DataSplit:
    """Build the two sets from their indices into the sequences of all sources, and take the digest of that split."""
    source_digests = [source.digest for source in tokenized]
    digest = digest_of(
        [source_digests, xxhash.xxh3_128_hexdigest(train_indices), xxhash.xxh3_128_hexdigest(held_indices)]
    )

    all_sequences = _concatenate([source.sequences() for source in tokenized])
    train = select_rows(all_sequences, train_indices, f"{digest}-0")
    held_out = None
    if len(held_indices):
        held_out = select_rows(all_sequences, held_indices, f"{digest}-1")

    all_origins = _concatenate([source.origins() for source in tokenized])
    origins = Origins(
        train=select_rows(all_origins, train_indices, f"{digest}-origins-0"),
        held_out=select_rows(all_origins, held_indices, f"{digest}-origins-1"),
    )
    return DataSplit(train, held_out, all_sequences, digest, prompts, origins, remarks)


def _concatenate(datasets: list[Dataset]) -> Dataset:
    if len(datasets) == 1:
        return datasets[0]
    return concatenate_datasets(datasets)


def _warn_of_few_prompts(source: Source, tokenized: TokenizedSource, remarks: Remarks) -> None:
    """Warn if many rows share a few prompts. Most often a column of labels has then been taken for the prompts."""
    rows = tokenized.counts.kept
    prompts = len(numpy.unique(tokenized.context_digests()))
    if "prompt_completion" in tokenized.counts.formats and 1 < prompts <= rows / _ROWS_PER_PROMPT_TO_WARN_OF:
        warning = (
            f"the {rows:,} rows of {source} have {prompts:,} different prompts. "
            "If those are labels, the prompt and the reply have changed places."
        )
        remarks.append(Remark(warning, is_warning=True))


def _hold_out_given_rows(
    prompts: NDArray[Any],
    contexts: NDArray[Any],
    eval_start: int,
    config: DatasetConfig,
    seen: SeenPrompts,
    remarks: Remarks,
) -> NDArray[Any]:
    """Return a mask that holds out the rows of `dataset.eval_path`, which are the rows from `eval_start` on.

    A row is left out, with a warning, if an earlier stage was trained on its prompt. Under `eval_overlap=drop`, so is a
    row whose whole context, all that comes before its last reply, is also a training row's.
    """
    given = len(prompts) - eval_start
    is_held = numpy.zeros(len(prompts), bool)
    is_held[eval_start:] = ~among(prompts[eval_start:], seen.digests)
    seen_earlier = given - is_held.sum()
    if seen_earlier:
        warning = (
            f"{seen_earlier:,} of the {given:,} rows of dataset.eval_path are left out, "
            "since an earlier stage was trained on their prompts."
        )
        remarks.append(Remark(warning, is_warning=True))

    is_trained_on = is_held & among(contexts, contexts[:eval_start])
    if is_trained_on.any() and config.eval_overlap == "drop":
        is_held &= ~is_trained_on
        warning = (
            f"{is_trained_on.sum():,} of the {given:,} rows of dataset.eval_path are left out, "
            "since a training row has the same prompt. dataset.eval_overlap=keep scores them even so."
        )
        remarks.append(Remark(warning, is_warning=True))

    sharing_a_prompt = among(prompts[is_held], prompts[:eval_start]).sum()
    if sharing_a_prompt:
        warning = (
            f"{sharing_a_prompt:,} held-out rows share their first question or image with a training row, "
            "which may flatter the score."
        )
        remarks.append(Remark(warning, is_warning=True))
    return is_held


def _mix(sources: Sequence[Source], indices_by_source: list[NDArray[Any]], seed: int, remarks: Remarks) -> NDArray[Any]:
    """Return the indices of one epoch, in which each source repeats as often as its weight needs.

    Append each source's share to `remarks`, with a warning if the source repeats many times.
    """
    counts = _rows_per_epoch(sources, [len(indices) for indices in indices_by_source])
    mixed = []
    for source, indices, count in zip(sources, indices_by_source, counts, strict=True):
        repeats = count / max(1, len(indices))
        note = f"{source}: {count / sum(counts):.0%} of the mix, {len(indices):,} rows"
        if repeats > 1:
            note += f", each {repeats:.3g} times an epoch"
        remarks.append(Remark(note))
        if repeats > _REPEATS_TO_WARN_OF:
            warning = (
                f"{source} repeats {repeats:,.0f} times an epoch, and may be learnt by heart. "
                "Lower its weight, or give the larger sources a max_rows."
            )
            remarks.append(Remark(warning, is_warning=True))

        # `resize` repeats the rows in turn, so shuffling them decides which rows are in the last, partial pass.
        shuffled = indices[scramble(indices, seed).argsort()]
        mixed.append(numpy.sort(numpy.resize(shuffled, count)))
    return numpy.concatenate(mixed)


def _rows_per_epoch(sources: Sequence[Source], sizes: list[int]) -> list[int]:
    """Return how many rows each source gives to an epoch, given how many training rows each has.

    Weights are shares of an epoch. The source that is largest for its weight is seen once, and the others repeat.
    """
    weights = [source.weight or size for source, size in zip(sources, sizes, strict=True)]
    rows_per_weight = max(size / weight for size, weight in zip(sizes, weights, strict=True) if size)
    counts = []
    for size, weight in zip(sizes, weights, strict=True):
        if size:
            counts.append(round(rows_per_weight * weight))
        else:
            counts.append(0)

    if sum(counts) > max(_MAX_ROWS_PER_EPOCH, sum(sizes)):
        raise UserError(f"the weights in dataset.mix would make an epoch of {sum(counts):,} rows. Even them out.")
    return counts
