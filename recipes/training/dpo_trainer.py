"""TRL's DPO trainer, in exact steps and on pairs that are tokenized already."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from trl import DPOTrainer

from recipes.core.errors import RunError, UserError
from recipes.core.folders.durable import write_whole
from recipes.core.folders.folder import CHECKPOINTS
from recipes.core.ranks.group import from_all_ranks
from recipes.core.run import Run
from recipes.core.steps.transfer import to_device
from recipes.training.reference import ReferenceSwitch
from recipes.training.step_trainer import StepTrainer
from recipes.training.steps import Pass, Step

_PAIR = "pair"  # a pair's number among the training and held-out pairs
_SCORES = "reference_logprobs.json"


class StepDPOTrainer(StepTrainer, DPOTrainer):
    """The reference scores each pair once, unless `speed=off` leaves that to TRL.

    With `precompute_ref_log_probs`, the model scores the pairs itself before its first step, and is the only one. TRL
    would do that in its constructor, where a sharded model cannot run yet, through a cache file that crashes on two
    ranks, and into columns that DeepSpeed would round to 16 bits. Otherwise an adapter's reference is always at hand,
    and scores a pair when it first comes up, so training begins at once.
    """

    ref_model: Any

    def __init__(self, run: Run, model: torch.nn.Module, **arguments: Any) -> None:
        self._pairs_numbered = 0
        self._reference_logprobs: dict[int, tuple[float, float]] = {}
        self._unshared: dict[int, tuple[float, float]] = {}  # which other ranks do not have yet
        super().__init__(run, model, **arguments)
        self._scores_as_it_goes = (
            run.config.speed == "auto" and run.config.adapter.enabled and not self.args.precompute_ref_log_probs
        )
        if self._scores_as_it_goes:
            self.precompute_ref_logps: bool = True  # so TRL takes the scores from the batch
            self.train_dataset: Any = self._precompute_ref_logps(self.train_dataset)
            self.eval_dataset: Any = self.eval_dataset and self._precompute_ref_logps(self.eval_dataset)
        if self.precompute_ref_logps:
            self.data_collator: Any = _KeepingNumbers(self.data_collator)

    def training_step(self, model: torch.nn.Module, inputs: Step, num_items_in_batch: None = None) -> torch.Tensor:
        loss = super().training_step(model, inputs)
        self._share_new_scores()
        return loss

    def prediction_step(self, model: torch.nn.Module, inputs: Step, *_: Any, **__: Any) -> tuple[None, None, None]:
        nothing = super().prediction_step(model, inputs)
        self._share_new_scores()
        return nothing

    def try_pass(self, batch: dict[str, Any]) -> None:
        if batch.pop(_PAIR, None):  # they have no scores yet, and with made-up ones some losses overflow
            with self._as_own_reference():
                scores = self.compute_ref_log_probs(self.model, self._prepare_inputs(batch))
            batch["ref_chosen_logps"], batch["ref_rejected_logps"] = scores
        super().try_pass(batch)

    def compute_loss(self, model: torch.nn.Module, inputs: dict[str, Any], **options: Any) -> torch.Tensor:
        if _PAIR in inputs:
            scores = torch.tensor([self._reference_logprobs[pair] for pair in inputs.pop(_PAIR)])
            inputs["ref_chosen_logps"], inputs["ref_rejected_logps"] = to_device(scores, self.args.device).unbind(1)
        return super().compute_loss(model, inputs, **options)

    def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
        """DPO has no setting, as SFT has, to say that the rows are ready."""
        return dataset

    def _precompute_ref_logps(self, dataset: Dataset, *_: Any) -> _Numbered:
        first, self._pairs_numbered = self._pairs_numbered, self._pairs_numbered + len(dataset)
        return _Numbered(dataset, first)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if self.args.precompute_ref_log_probs:  # the run may have begun in a layout that kept a reference model instead
            self._score_reference()
        elif (file := Path(resume_from_checkpoint, _SCORES)).exists():
            self._reference_logprobs = dict(json.loads(file.read_bytes()))
        super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _save_own_state(self, checkpoint: Path) -> None:
        if self._scores_as_it_goes:  # scored again beside other pairs, they would differ in their last digits
            (checkpoint / _SCORES).write_text(json.dumps(list(self._reference_logprobs.items())), encoding="utf-8")

    def _begin(self) -> None:
        super()._begin()
        if self.args.precompute_ref_log_probs:
            self._score_reference()

    def _prepare_passes(self, passes: list[Pass]) -> None:
        if not self._scores_as_it_goes:
            return
        if new := [one for one in passes if not self._reference_logprobs.keys() >= {*one.batch[_PAIR]}]:
            with self._reference_switch.turned():
                scores = self._score(new)
            self._reference_logprobs |= scores
            self._unshared |= {pair: scores[pair] for one in new if one.rows for pair in one.batch[_PAIR]}

    @functools.cached_property
    def _reference_switch(self) -> ReferenceSwitch:
        return ReferenceSwitch(self.model)

    def _share_new_scores(self) -> None:
        if self._scores_as_it_goes:
            self._share_scores(self._unshared)
            self._unshared = {}

    def _share_scores(self, mine: dict[int, tuple[float, float]]) -> None:
        for scores in from_all_ranks(mine):
            self._reference_logprobs |= scores

    def _score_reference(self) -> None:
        """The scores are kept with the checkpoints, since a model that has been trained is no longer the reference."""
        file = self._run.folder / CHECKPOINTS / _SCORES
        if all(from_all_ranks(file.exists() and self.is_continued)):
            self._reference_logprobs = dict(json.loads(file.read_bytes()))
            met = itertools.islice(self.get_train_dataloader().batch_sampler, self._run.steps)
            if not self._reference_logprobs.keys() >= {pair for step in met for pair in step}:
                raise UserError("this run scored only the pairs of its first steps, so it cannot be made longer.")
            return
        if self.state.global_step > 0:
            raise RunError(f"{file} is missing, so the run cannot continue. Add fresh=true to start anew.")
        self.model.eval()
        steps = self.args.max_steps if self.args.max_steps > 0 else None  # a short run does not meet every pair
        held_out = () if self.eval_dataset is None else self.get_eval_dataloader()
        every_step = itertools.chain(itertools.islice(self.get_train_dataloader(), steps), held_out)
        mine: dict[int, tuple[float, float]] = {}
        for passes in (step["passes"] for step in every_step):
            scores = self._score(passes)
            mine |= {pair: scores[pair] for one in passes if one.rows for pair in one.batch[_PAIR]}
        self._share_scores(mine)
        if self.args.should_save:
            file.parent.mkdir(exist_ok=True)
            write_whole(file, json.dumps(list(self._reference_logprobs.items())))

    def _score(self, passes: list[Pass]) -> dict[int, tuple[float, float]]:
        """By the model as it is now. The scores are read from the device once, after the last pass."""
        scores, passes = [], sorted(passes, key=lambda one: bool(one.rows))  # a real pass's score replaces a filler's
        with self._as_own_reference():
            for one in passes:
                batch = self._prepare_inputs({name: value for name, value in one.batch.items() if name != _PAIR})
                scores.append(torch.stack(self.compute_ref_log_probs(self.model, batch), 1))
        pairs = (pair for one in passes for pair in one.batch[_PAIR])
        return dict(zip(pairs, map(tuple, torch.cat(scores).tolist()), strict=True))

    @contextmanager
    def _as_own_reference(self) -> Iterator[None]:
        """Or TRL would turn the adapter off, although it may be an earlier run's."""
        reference, self.ref_model = self.ref_model, self.model
        try:
            yield
        finally:
            self.ref_model = reference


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
