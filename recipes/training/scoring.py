"""How likely a model finds each token that carries loss. DPO, KTO, GRPO and `evaluate` all ask the one `Scorer`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recipes.core.rows import Row
from recipes.core.run import NO_LOSS, MicroBatchLimit
from recipes.core.trainer import RankState
from recipes.distributed.group import from_all_ranks
from recipes.distributed.watchdog import pulse
from recipes.images.vision import Vision
from recipes.planning.micro_batches import split_step
from recipes.system.transfer import to_device
from recipes.training.batches import on_device, padded_batch
from recipes.training.images import with_images
from recipes.training.logit_pieces import logits_in_chunks, predicts_loss


class TokenScores(NamedTuple):
    """A model's scores of tokens. The fused head gives only the log-probabilities."""

    log_probs: Tensor
    is_top1: Tensor | None = None  # whether the token is the likeliest
    log_sum_sq_probs: Tensor | None = None  # of the whole distribution at that token


@dataclass(frozen=True)
class Scorer:
    """Scores tokens without gradients, and without ever holding the logits of a whole long row.

    A model in training is read through TRL's fused head, as its loss reads it, so that the scores of equal weights are
    equal to the last digit. A finished model has no such head, and is read through its own logits, a chunk at a time.
    """

    model: torch.nn.Module
    device: torch.device
    limit: MicroBatchLimit
    has_fused_head: bool = False
    vision: Vision | None = None
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
    # The rows are dealt among this many ranks, of which this is one.
    data_ranks: int = 1
    data_rank: int = 0

    @classmethod
    def on_rank(cls, rank: RankState, limit: MicroBatchLimit) -> Scorer:
        """Return the scorer of the model that a rank trains."""
        return cls(
            model=rank.running_model,
            device=rank.device,
            limit=limit,
            has_fused_head=True,
            vision=rank.run.data.vision,
            autocast=rank.autocast,
            data_ranks=rank.run.plan.data_ranks,
            data_rank=rank.data_rank,
        )

    def score(self, sequences: Sequence[Row], on_progress: Callable[[int], None] | None = None) -> list[TokenScores]:
        """Return the scores of each sequence's tokens with loss, on the host and with dropout off.

        All ranks call this together. Each scores a share of the sequences, and gets the scores of all.
        `on_progress` is told how many sequences this rank has scored.
        """
        if self.model.training:
            self.model.eval()
        lengths = [len(sequence["input_ids"]) for sequence in sequences]
        own_scores: dict[int, TokenScores] = {}
        for positions in split_step(lengths, self.data_ranks, self.limit)[self.data_rank]:
            pulse()
            if on_progress:
                on_progress(len(own_scores))
            if positions:
                scores = self._score_micro_batch([sequences[position] for position in positions])
                own_scores.update(zip(positions, scores, strict=True))
            else:  # ranks that talk during a forward pass must all make as many
                self._score_micro_batch([sequences[0]])

        all_scores: dict[int, TokenScores] = {}
        for of_rank in from_all_ranks(own_scores):
            all_scores.update(of_rank)
        return [all_scores[position] for position in range(len(sequences))]

    def score_batch(self, batch: dict[str, Any]) -> TokenScores:
        """Return the scores of a padded batch with `labels`, on the device and without waiting for it.

        Each tensor has a value for every token but a row's first, which is 0 where the token carries no loss.
        """
        with torch.no_grad(), self.autocast():
            if self.has_fused_head:
                output = self.model(**on_device(batch, self.device), use_cache=False, fused_lm_head=True)
                return TokenScores(output.log_probs)
            return self._score_by_logits(batch)

    def _score_micro_batch(self, sequences: list[Row]) -> list[TokenScores]:
        """Score these sequences in one forward pass, and return the scores of each one's tokens with loss."""
        batch = padded_batch(sequences)
        if self.vision:
            batch = with_images(batch, sequences, self.vision)
        has_loss = batch["labels"][:, 1:] != NO_LOSS
        padded = [tensor.cpu() for tensor in self.score_batch(batch) if tensor is not None]

        scores = []
        for row in range(len(sequences)):
            scores.append(TokenScores(*(tensor[row][has_loss[row]] for tensor in padded)))
        return scores

    def _score_by_logits(self, batch: dict[str, Any]) -> TokenScores:
        """Return `score_batch`'s result from the model's own logits, in fp32."""
        has_loss = predicts_loss(batch["labels"])[:, :-1]
        labels = batch["labels"][:, 1:][has_loss]
        chunks = []
        scored = 0
        for logits in logits_in_chunks(self.model, batch):
            log_probs = logits.float().log_softmax(1)
            targets = to_device(labels[scored : scored + len(logits)], logits.device)
            of_targets = log_probs.gather(1, targets[:, None])[:, 0]
            is_top1 = log_probs.argmax(1) == targets
            log_sum_sq_probs = log_probs.mul_(2).logsumexp(1)
            chunks.append(torch.stack([of_targets, is_top1, log_sum_sq_probs]))
            scored += len(logits)

        values = torch.cat(chunks, 1)
        padded = values.new_zeros(len(values), *has_loss.shape).masked_scatter(
            to_device(has_loss, values.device), values
        )
        return TokenScores(log_probs=padded[0], is_top1=padded[1].bool(), log_sum_sq_probs=padded[2])
