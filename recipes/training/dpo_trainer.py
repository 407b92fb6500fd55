"""TRL's DPO trainer, in exact steps and on pairs that are tokenized already."""

from __future__ import annotations

from typing import Any

from datasets import Dataset
from trl import DPOTrainer

from recipes.core.launcher import from_all_ranks
from recipes.training.step_trainer import StepTrainer


class StepDPOTrainer(StepTrainer, DPOTrainer):
    def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
        """DPO has no setting, as SFT has, to say that the rows are ready."""
        return dataset

    def _precompute_ref_logps(self, dataset: Dataset, *_: Any) -> Dataset:
        """TRL's own passes the scores through a cache file, which crashes on two ranks if the rows are in memory."""
        loader = self.get_eval_dataloader(dataset)
        mine = {}
        for rows, step in zip(loader.batch_sampler, loader, strict=True):
            for one in step["passes"]:
                chosen, rejected = self.compute_ref_log_probs(
                    self.ref_model or self.model, self._prepare_inputs(one.batch)
                )
                for index, position in enumerate(one.rows):
                    mine[rows[position]] = chosen[index].item(), rejected[index].item()
        scores = {row: pair for rank in from_all_ranks(mine) for row, pair in rank.items()}
        for side, column in enumerate(("ref_chosen_logps", "ref_rejected_logps")):
            dataset = dataset.add_column(column, [scores[row][side] for row in range(len(dataset))])
        return dataset
