"""TRL's KTO trainer, with one KL term for a whole step."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any

import torch

from recipes.compat.preferences import GivenKlKTOTrainer
from recipes.core.rows import Row
from recipes.core.run import NO_LOSS, Run
from recipes.data.row_kinds.labelled import LABELLED, is_good
from recipes.run_folder.identity import digest_of
from recipes.training.batches import padded_batch
from recipes.training.reference import ReferenceScores, settle_reference_adapter
from recipes.training.scoring import TokenScores
from recipes.training.step_trainer import StepTrainer


class StepKTOTrainer(StepTrainer, GivenKlKTOTrainer):
    """As in TRL, the KL is estimated on each prompt with the reply of the row before it. Held-out rows take 0.

    The reference scores a row's own reply once, when the row first comes up.
    """

    def __init__(self, run: Run, model: torch.nn.Module, **arguments: Any) -> None:
        super().__init__(run, model, data_collator=_collate, **arguments)
        settle_reference_adapter(run, model)
        # By a digest of the row's tokens. Every rank has the same.
        self._reference_scores = ReferenceScores[str, float]("reference_scores.json")
        self.checkpointer.extras.append(self._reference_scores)

    def complete_rows(self, rows: list[Row], *, trains: bool) -> list[Row]:
        """Return the step's rows, each with the reference's log-probability of its reply and the step's KL term."""
        digests = [digest_of([row["input_ids"], row["labels"]]) for row in rows]
        new = {digest: row for digest, row in zip(digests, rows, strict=True) if digest not in self._reference_scores}
        mismatched = []
        if trains and self.calculate_KL:
            mismatched = [self._with_reply_of(rows[index - 1], row) for index, row in enumerate(rows)]

        kl = 0.0
        if new or mismatched:
            # In one call, so that the fast path computes each prompt once for both its replies.
            of_reference = _sums(self.reference.score(self.scorer, [*new.values(), *mismatched]))
            self._reference_scores.update(zip(new, of_reference[: len(new)], strict=True))
        if mismatched:
            of_model = _sums(self.scorer.score(mismatched))
            kl = statistics.fmean(of_model) - statistics.fmean(of_reference[len(new) :])

        completed: list[Row] = []
        for digest, row in zip(digests, rows, strict=True):
            completed.append({**row, "of_reference": self._reference_scores[digest], "kl": kl})
        return completed

    def take_metrics(self, mode: str) -> dict[str, float]:
        """Leave out a micro-batch's margin, which `derived` gives for the whole step, and the held-out KL of 0."""
        metrics = super().take_metrics(mode)
        metrics.pop("rewards/margins", None)
        if mode == "eval":
            metrics.pop("kl", None)
        return metrics

    def derived(self, means: dict[str, float]) -> dict[str, float]:
        """Return the margin between the mean rewards of the good and the bad rows, if there were both."""
        if "rewards/chosen" in means and "rewards/rejected" in means:
            return {"rewards/margins": means["rewards/chosen"] - means["rewards/rejected"]}
        return {}

    def _with_reply_of(self, other: Row, row: Row) -> Row:
        """Return a sequence of `row`'s prompt and `other`'s reply, cut to the run's `max_length`."""
        prompt = LABELLED.prompt(row)
        reply = other["input_ids"][len(LABELLED.prompt(other)) :]
        ids = (prompt + reply)[: self.run.data.max_length]
        return {"input_ids": ids, "labels": [NO_LOSS] * len(prompt) + ids[len(prompt) :]}


def _sums(scores: Sequence[TokenScores]) -> list[float]:
    """Return the log-probability of each whole reply, summed in double precision."""
    return [sum(score.log_probs.tolist()) for score in scores]


def _collate(rows: list[Row]) -> dict[str, Any]:
    """Return the batch that `GivenKlKTOTrainer` takes. Rows that are not completed yet get scores of 0."""
    batch = padded_batch(rows)
    return {
        "completion_mask": (batch["labels"] != NO_LOSS).long(),
        "input_ids": batch["input_ids"],
        "attention_mask": batch["attention_mask"],
        "label": torch.tensor([is_good(row) for row in rows]),
        "ref_logps": torch.tensor([row.get("of_reference", 0.0) for row in rows]),
        "ref_KL_logps": -torch.tensor([rows[0].get("kl", 0.0)]),
    }
