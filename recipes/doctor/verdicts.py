"""Judges each trial by its run's files, and each part of the fast path by the trials that should have used it."""

from __future__ import annotations

import math
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from recipes.core.config import Config
from recipes.core.run import Placement
from recipes.doctor.predicting import count_same_replies
from recipes.doctor.running import run_trials, trial_folder
from recipes.doctor.trials import PARTS, Trial, trials_for
from recipes.planning.machine import Machine
from recipes.run_folder.folder import MODEL, finished_summary
from recipes.run_folder.schema import FastPathParts

# A difference in loss is taken as a share of at least this much, because GRPO's loss is 0 but for rounding.
_MIN_LOSS_SCALE = 0.1


@dataclass(frozen=True)
class Verdict:
    """The result of a trial, or of a part of the fast path. `json=true` prints these fields under `trials`."""

    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str


@dataclass(frozen=True)
class _TrainingResult:
    """What two trials are compared by."""

    loss: float  # the mean over the steps
    update: Any  # what training changed in the weights, as one numpy vector

    def difference_from(self, reference: _TrainingResult) -> float:
        """Return the relative difference from a reference in the weight update or in the loss, whichever is larger."""
        update_difference = _norm(self.update - reference.update) / _norm(reference.update)
        loss_difference = abs(self.loss - reference.loss) / max(abs(reference.loss), _MIN_LOSS_SCALE)
        return max(update_difference, loss_difference)


def try_training(config: Config, machine: Machine, placement: Placement) -> Iterator[Verdict]:
    """Run the machine's trials, and yield a verdict on each trial and then on each part of the fast path.

    If the first trial fails, all others are skipped. The runs' folders are kept if any trial fails.
    """
    trials = trials_for(machine, placement)
    scratch = Path(tempfile.mkdtemp(prefix="tunewright-doctor-"))
    judge = _Judge(scratch)
    # This is a generator, so trials run only when their outcome is asked for.
    outcomes = run_trials([trial for trial in trials if not trial.why_skipped], config, scratch)

    any_failed = False
    for trial in trials:
        if trial is not trials[0] and not judge.has_reference:
            verdict = Verdict(trial.name, "skipped", f"{trials[0].name} failed")
        elif trial.why_skipped:
            verdict = Verdict(trial.name, "skipped", trial.why_skipped)
        else:
            ended_trial, error = next(outcomes)
            verdict = judge.judge_trial(ended_trial, error)
        if verdict.status == "failed":
            any_failed = True
        yield verdict

    for part in PARTS:
        yield judge.judge_part(part)
    if not any_failed:
        shutil.rmtree(scratch)


class _Judge:
    """Judges trials in order, and remembers their results so that later trials can be compared with them."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._passed: dict[str, _TrainingResult] = {}  # by the name of the trial
        self._fast_paths: dict[Trial, FastPathParts] = {}  # of every trial that finished training

    @property
    def has_reference(self) -> bool:
        """Whether any trial has trained and passed, so that others can be compared with it."""
        return bool(self._passed)

    def judge_trial(self, trial: Trial, error: str | None) -> Verdict:
        """Return the verdict on a trial that has run. `error` is the error that ended it, if one did."""
        if error:
            return Verdict(trial.name, "failed", error)
        folder = trial_folder(trial.name, self._scratch)
        if trial.predicts:
            return _judge_predictions(trial, folder)
        return self._judge_training(trial, folder)

    def _judge_training(self, trial: Trial, folder: Path) -> Verdict:
        """Return the verdict on a trial whose run finished in `folder`, and remember its result if it passed.

        To pass, the run must have changed its weights, matched its reference, and used each part of the fast path
        that the trial expects.
        """
        summary = finished_summary(folder)
        assert summary is not None
        assert summary.fast_path is not None
        loss = math.nan if summary.train_loss is None else summary.train_loss  # JSON has null for a loss of NaN
        result = _TrainingResult(loss, _weight_update(folder))
        self._fast_paths[trial] = summary.fast_path

        on_ranks = _describe_ranks(trial, summary.world_size)
        if not 0 < _norm(result.update) < math.inf:
            return Verdict(trial.name, "failed", f"it learnt nothing{on_ranks}. Its run is in {folder}")

        if trial.reference is None:
            difference = 0.0
            detail = f"it learnt, with a loss of {result.loss:.4f}"
        elif trial.reference in self._passed:
            difference = result.difference_from(self._passed[trial.reference])
            detail = f"{difference:.3%} from {trial.reference}{on_ranks}; {trial.tolerance:.1%} is allowed"
        else:
            return Verdict(trial.name, "skipped", f"{trial.reference} failed")

        missing_parts = [part for part in PARTS if part in trial.parts and part not in summary.fast_path.on]
        if missing_parts:
            detail += f"; ran without {', '.join(missing_parts)}"
        is_close = difference <= trial.tolerance  # false for NaN too
        if missing_parts or not is_close:
            return Verdict(trial.name, "failed", f"{detail}. Its run is in {folder}")

        self._passed[trial.name] = result
        return Verdict(trial.name, "passed", detail)

    def judge_part(self, part: str) -> Verdict:
        """Return the verdict on a part of the fast path, which must have been on in every trial that expects it."""
        trials = [trial for trial in self._fast_paths if part in trial.parts]
        if not trials:
            return Verdict(part, "skipped", self._why_part_was_not_tried(part))

        for trial in trials:
            fast_path = self._fast_paths[trial]
            if part not in fast_path.on:
                reason = fast_path.off.get(part, "the speed plugin is not there")
                return Verdict(part, "failed", f"off in {trial.name}: {reason}")
        noun = "trials" if len(trials) > 1 else "trial"
        return Verdict(part, "passed", f"on in {len(trials)} {noun}")

    def _why_part_was_not_tried(self, part: str) -> str:
        """Return the reason why a part was off, from the latest trial with the fast path that recorded a reason."""
        for trial, fast_path in reversed(self._fast_paths.items()):
            reason = fast_path.off.get(part)
            if trial.parts and reason:
                return reason
        return "no trial that uses this part ran"


def _judge_predictions(trial: Trial, folder: Path) -> Verdict:
    """Return the verdict on the trial of `predict`, which passes if each of its replies equals the plain loop's."""
    same_count, count = count_same_replies(folder)
    detail = f"{same_count} of {count} replies are those of plain transformers"
    if same_count < count:
        return Verdict(trial.name, "failed", f"{detail}. Both sets of replies are in {folder}")
    return Verdict(trial.name, "passed", detail)


def _describe_ranks(trial: Trial, world_size: int) -> str:
    """Return words such as " on 2 CPU ranks" for a trial in a process group, and an empty string for any other."""
    if not trial.as_group:
        return ""
    noun = "ranks" if world_size > 1 else "rank"
    return f" on {world_size} {trial.placement.kind.upper()} {noun}"


def _weight_update(folder: Path) -> Any:
    """Return all the LoRA B matrices of a run's adapter as one numpy vector.

    B starts at zero, so after plain SGD it is a sum of gradients.
    """
    import numpy
    from safetensors.numpy import load_file

    weights = load_file(folder / MODEL / "adapter_model.safetensors")
    return numpy.concatenate([weights[name].ravel() for name in sorted(weights) if "lora_B" in name])


def _norm(vector: Any) -> float:
    """Return the Euclidean length of a numpy vector."""
    return float(vector @ vector) ** 0.5
