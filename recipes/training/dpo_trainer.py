"""TRL's DPO trainer, in exact steps and on pairs that are tokenized already."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from datasets import Dataset
from trl import DPOTrainer

from recipes.core.errors import RunError
from recipes.core.folder import CHECKPOINTS, write_whole
from recipes.core.group import from_all_ranks
from recipes.core.run import Run
from recipes.training.step_trainer import StepTrainer
from recipes.training.steps import StepLoader

_PAIR = "pair"  # a pair's number among the training and held-out pairs


class StepDPOTrainer(StepTrainer, DPOTrainer):
    """With `precompute_ref_log_probs`, the model scores the pairs itself before its first step, and is the only one.

    TRL would do that in its constructor, where a sharded model cannot run yet, through a cache file that crashes on
    two ranks, and into columns that DeepSpeed would round to 16 bits.
    """

    def __init__(self, run: Run, model: torch.nn.Module, **arguments: Any) -> None:
        self._pairs_numbered = 0
        self._reference_logprobs: dict[int, tuple[float, float]] = {}
        super().__init__(run, model, **arguments)
        if self.precompute_ref_logps:
            self.data_collator: Any = _KeepingNumbers(self.data_collator)
            self.when_ready.append(self._score_reference)

    def compute_loss(self, model: torch.nn.Module, inputs: dict[str, Any], **options: Any) -> torch.Tensor:
        if _PAIR in inputs:
            scores = torch.tensor(
                [self._reference_logprobs[pair] for pair in inputs.pop(_PAIR)], device=self.args.device
            )
            inputs["ref_chosen_logps"], inputs["ref_rejected_logps"] = scores.unbind(1)
        return super().compute_loss(model, inputs, **options)

    def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
        """DPO has no setting, as SFT has, to say that the rows are ready."""
        return dataset

    def _precompute_ref_logps(self, dataset: Dataset, *_: Any) -> _Numbered:
        first, self._pairs_numbered = self._pairs_numbered, self._pairs_numbered + len(dataset)
        return _Numbered(dataset, first)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if self.precompute_ref_logps:  # the run may have begun in a layout that kept a reference model instead
            self._score_reference()
        super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _score_reference(self) -> None:
        """The scores are kept with the checkpoints, since a model that has been trained is no longer the reference."""
        file = self._run.folder / CHECKPOINTS / "reference_logprobs.json"
        if all(from_all_ranks(file.exists() and any(file.parent.glob("checkpoint-*")))):
            self._reference_logprobs = dict(json.loads(file.read_text(encoding="utf-8")))
            return
        if self.state.global_step > 0:
            raise RunError(f"{file} is missing, so the run cannot continue. Add fresh=true to start anew.")
        self.model.eval()
        self.ref_model: Any = self.model  # or TRL would turn the adapter off, although it may be an earlier run's
        steps = self.args.max_steps if self.args.max_steps > 0 else None  # a short run does not meet every pair
        mine = self._score(self.get_train_dataloader(), steps)
        if self.eval_dataset is not None:
            mine |= self._score(self.get_eval_dataloader())
        self.ref_model = None
        self._reference_logprobs = {pair: scores for rank in from_all_ranks(mine) for pair, scores in rank.items()}
        if self.args.should_save:
            write_whole(file, json.dumps(list(self._reference_logprobs.items())))

    def _score(self, loader: StepLoader, steps: int | None = None) -> dict[int, tuple[float, float]]:
        scores: dict[int, tuple[float, float]] = {}
        for step in itertools.islice(loader, steps):
            for one in step["passes"]:
                pairs = one.batch.pop(_PAIR)
                chosen, rejected = self.compute_ref_log_probs(self.model, self._prepare_inputs(one.batch))
                if one.rows:
                    scores |= dict(zip(pairs, zip(chosen.tolist(), rejected.tolist(), strict=True), strict=True))
        return scores


@dataclass(frozen=True)
class _Numbered:
    """`Dataset.add_column` would copy every row."""

    pairs: Dataset
    first: int

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.pairs[index] | {_PAIR: self.first + index}


@dataclass(frozen=True)
class _KeepingNumbers:
    collate: Callable[[list[dict[str, Any]]], dict[str, Any]]

    def __call__(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        return {**self.collate(rows), _PAIR: [row[_PAIR] for row in rows]}
