"""TRL's DPO trainer, in exact steps and on pairs that are tokenized already."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from datasets import Dataset

from recipes.compat.preferences import LateScoringDPOTrainer
from recipes.compat.trainer import Batch
from recipes.core.errors import RunError
from recipes.core.rows import Row
from recipes.core.run import Run
from recipes.distributed.group import from_all_ranks
from recipes.methods.dpo.reference import FILE_NAME, PairScores
from recipes.run_folder.folder import CHECKPOINTS
from recipes.system.transfer import to_device
from recipes.training.reference import settle_reference_adapter
from recipes.training.step_trainer import StepTrainer
from recipes.training.steps import NUMBER, MicroBatch, NumberedRows, Step, StepLoader


class StepDPOTrainer(StepTrainer, LateScoringDPOTrainer):
    """The reference scores each pair once, unless `speed=off` leaves that to TRL.

    With `precompute_ref_log_probs`, the model scores the pairs itself before its first step, and is the only one.
    Otherwise an adapter's reference is always at hand, and scores a pair when it first comes up, so training begins at
    once.

    The `sft` loss is a mean over the chosen tokens of a whole step, or of all held-out pairs.
    """

    def __init__(self, run: Run, model: torch.nn.Module, **arguments: Any) -> None:
        super().__init__(run, model, **arguments)
        self._precomputes = self.args.precompute_ref_log_probs
        self._scores_as_it_goes = not self._precomputes and run.config.speed == "auto" and run.config.adapter.enabled
        settle_reference_adapter(run, model, is_needed=not self._precomputes)

        self._mean_chosen_length = 1.0  # of all pairs that the loss is averaged over
        self._pairs_numbered = 0
        self._scores = PairScores(self.args.ld_alpha)
        if self._scores_as_it_goes:
            self.checkpointer.extras.append(self._scores.known)
        if self._keeps_scores:
            self.take_reference_scores_from_batches()
            self.data_collator = _KeepingNumbers(self.data_collator)
            self.train_dataset = self._numbered(self.train_dataset)
            if self.eval_dataset is not None:
                self.eval_dataset = self._numbered(self.eval_dataset)

    def before_first_step(self) -> None:
        if self._precomputes:
            self._precompute_scores()

    def load_weights(self, checkpoint: str) -> None:
        """Get the reference's scores first, since the run may have begun in a layout that kept a second model."""
        if self._precomputes:
            self._precompute_scores()
        super().load_weights(checkpoint)

    def training_step(self, model: torch.nn.Module, inputs: Step, num_items_in_batch: None = None) -> torch.Tensor:
        self._mean_chosen_length = _mean_chosen_length(inputs["rows"])
        loss = super().training_step(model, inputs)
        if self._scores_as_it_goes:
            self._scores.share()
        return loss

    def get_eval_dataloader(self, eval_dataset: Dataset | None = None) -> StepLoader:
        if self._keeps_scores and isinstance(eval_dataset, Dataset):
            eval_dataset = self._numbered(eval_dataset)
        return super().get_eval_dataloader(eval_dataset)

    def before_held_out(self, rows: Sequence[Row]) -> None:
        self._mean_chosen_length = _mean_chosen_length(rows[index] for index in range(len(rows)))

    def prediction_step(self, model: torch.nn.Module, inputs: Step, *_: Any, **__: Any) -> tuple[None, None, None]:
        nothing = super().prediction_step(model, inputs)
        if self._scores_as_it_goes:
            self._scores.share()
        return nothing

    def before_micro_batches(self, micro_batches: list[MicroBatch]) -> None:
        """Have the reference score the micro-batches with a pair that comes up for the first time."""
        if not self._scores_as_it_goes:
            return
        unscored = self._scores.lacking(micro_batches)
        if unscored:
            with self.reference.scoring(self.scorer) as of_reference:
                self._scores.compute(of_reference, unscored)

    def try_micro_batch(self, batch: Batch, rows: list[Row]) -> None:
        """Try a micro-batch with the model's own scores as the reference's. With made-up ones some losses overflow."""
        if NUMBER in batch:
            batch["ref_chosen_logps"], batch["ref_rejected_logps"] = self._scores.of_batch(self.scorer, batch).unbind(1)
            del batch[NUMBER]
        super().try_micro_batch(batch, rows)

    def compute_loss(self, model: torch.nn.Module, inputs: Batch, **options: Any) -> torch.Tensor:
        """Return TRL's loss, given the reference's known scores and with the `sft` loss weighted by tokens.

        A micro-batch's loss counts by its share of the step's pairs. TRL's `sft` loss is a mean over tokens, so it is
        scaled by how long this micro-batch's chosen replies are beside those of the whole step.
        """
        if NUMBER in inputs:
            scores = torch.tensor([self._scores.known[pair] for pair in inputs.pop(NUMBER)])
            inputs["ref_chosen_logps"], inputs["ref_rejected_logps"] = to_device(scores, self.args.device).unbind(1)
        chosen_mask, _ = inputs["completion_mask"].chunk(2)
        with self.scaling_sft_loss(chosen_mask.sum() / len(chosen_mask) / self._mean_chosen_length):
            return super().compute_loss(model, inputs, **options)

    @property
    def _keeps_scores(self) -> bool:
        """Whether we compute the reference's scores, and so must tell the pairs apart by their numbers."""
        return self._precomputes or self._scores_as_it_goes

    def _numbered(self, dataset: Dataset) -> NumberedRows:
        """Return the dataset with numbers that no pair of an earlier dataset has."""
        numbered = NumberedRows(dataset, first=self._pairs_numbered)
        self._pairs_numbered += len(dataset)
        return numbered

    def _precompute_scores(self) -> None:
        """Score every pair that the run will meet with the untrained model, or read the scores of a continued run.

        They are kept beside the checkpoints, since a model that has been trained is no longer the reference.
        """
        folder = self.run.folder / CHECKPOINTS
        loader = self.get_train_dataloader()
        if all(from_all_ranks(self.is_continued and (folder / FILE_NAME).exists())):
            steps = itertools.islice(loader.batch_sampler, self.run.steps)
            self._scores.load_precomputed(folder, needed=itertools.chain.from_iterable(steps))
            return
        if self.state.global_step > 0:
            raise RunError(
                f"{folder / FILE_NAME} is missing, so the run cannot continue. Add fresh=true to start anew."
            )

        self.model.eval()
        most_steps = self.args.max_steps if self.args.max_steps > 0 else None  # a short run does not meet every pair
        for step in itertools.islice(loader, most_steps):
            self._scores.compute(self.scorer, step["micro_batches"])
        if self.eval_dataset is not None:
            for step in self.get_eval_dataloader():
                self._scores.compute(self.scorer, step["micro_batches"])
        self._scores.share()
        if self.args.should_save:
            folder.mkdir(exist_ok=True)
            self._scores.known.save(folder)


def _mean_chosen_length(pairs: Iterable[Row]) -> float:
    return statistics.fmean(len(pair["chosen_ids"]) for pair in pairs)


@dataclass(frozen=True)
class _KeepingNumbers:
    """Wraps TRL's collator, and adds the pairs' numbers to its batches."""

    collate: Callable[[list[Row]], Batch]

    def __call__(self, rows: list[Row]) -> Batch:
        return {**self.collate(rows), NUMBER: [row[NUMBER] for row in rows]}
