"""The reference's log-probabilities of each pair's two replies, computed once."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from recipes.core.errors import UserError
from recipes.core.run import NO_LOSS
from recipes.distributed.group import from_all_ranks
from recipes.system.transfer import to_device
from recipes.training.reference import ReferenceScores
from recipes.training.scoring import Scorer
from recipes.training.steps import NUMBER, MicroBatch

FILE_NAME = "reference_logprobs.json"


class PairScores:
    """The scores of the chosen and the rejected reply, by the pair's number. `ld_alpha` is TRL's setting."""

    def __init__(self, ld_alpha: float | None) -> None:
        self._ld_alpha = ld_alpha
        self.known = ReferenceScores[int, Sequence[float]](FILE_NAME)
        self._unshared: dict[int, Sequence[float]] = {}  # which other ranks do not have yet

    def of_batch(self, scorer: Scorer, batch: dict[str, Any]) -> Tensor:
        """Score a batch of TRL's collator, and return a row of two scores for each pair, on the device.

        The sum is taken as TRL's loss takes it, so that an untrained model has a margin of exactly 0.
        """
        inputs = {name: value for name, value in batch.items() if name not in (NUMBER, "completion_mask")}
        inputs["labels"] = batch["input_ids"].masked_fill(batch["completion_mask"] == 0, NO_LOSS)
        log_probs = scorer.score_batch(inputs).log_probs
        if self._ld_alpha is None:
            sums = log_probs.sum(1)
        else:  # the tokens by which a reply is longer than the other count for less
            is_reply = to_device(batch["completion_mask"][:, 1:], log_probs.device)
            chosen_lengths, rejected_lengths = is_reply.sum(1).chunk(2)
            is_tail = is_reply.cumsum(1) > torch.minimum(chosen_lengths, rejected_lengths).repeat(2)[:, None]
            sums = log_probs.masked_fill(is_tail, 0).sum(1) + self._ld_alpha * log_probs.masked_fill(~is_tail, 0).sum(1)
        return torch.stack(sums.chunk(2), 1)

    def lacking(self, micro_batches: Iterable[MicroBatch]) -> list[MicroBatch]:
        """Return the micro-batches that have a pair without scores."""
        return [one for one in micro_batches if any(pair not in self.known for pair in one.batch[NUMBER])]

    def compute(self, scorer: Scorer, micro_batches: list[MicroBatch]) -> None:
        """Score this rank's micro-batches, and keep the scores. They are read from the device once, at the end."""
        # Fillers come first, so that a pair's real score replaces the one that it got as a filler.
        micro_batches = sorted(micro_batches, key=lambda one: bool(one.positions))
        scores = torch.cat([self.of_batch(scorer, one.batch) for one in micro_batches]).tolist()
        pairs = [pair for one in micro_batches for pair in one.batch[NUMBER]]
        self.known.update(zip(pairs, scores, strict=True))
        for micro_batch in micro_batches:
            if micro_batch.positions:
                self._unshared.update({pair: self.known[pair] for pair in micro_batch.batch[NUMBER]})

    def share(self) -> None:
        """Give every rank the scores that any has computed since the last call. All ranks call this together."""
        for of_rank in from_all_ranks(self._unshared):
            self.known.update(of_rank)
        self._unshared = {}

    def load_precomputed(self, folder: Path, needed: Iterable[int]) -> None:
        """Read the scores from before the first step, and raise `UserError` if they lack a pair that is needed."""
        self.known.load(folder)
        if any(pair not in self.known for pair in needed):
            raise UserError("this run scored only the pairs of its first steps, so it cannot be made longer.")
