"""Judges each trial by what its run left, and each part of the fast path by the trials that should have had it."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from recipes.core.config import Config
from recipes.core.run import Placement
from recipes.doctor.predicting import count_same_replies
from recipes.doctor.running import folder_of, run_trials
from recipes.doctor.trials import PARTS, Trial, trials_for
from recipes.planning.machine import Machine
from recipes.run_folder.folder import MODEL, finished_summary
from recipes.run_folder.schema import FastPathParts

_LEAST_LOSS = 0.1  # that a difference is taken as a share of. GRPO's loss is 0 but for rounding


@dataclass(frozen=True)
class Verdict:
    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str


def try_training(config: Config, machine: Machine, placement: Placement) -> Iterator[Verdict]:
    """The runs' folders are kept if any fails."""
    trials, scratch = trials_for(machine, placement), Path(tempfile.mkdtemp(prefix="tunewright-doctor-"))
    judge, has_failed = _Judge(scratch), False
    ended = run_trials([trial for trial in trials if not trial.why_skipped], config, scratch)
    for trial in trials:
        if trial is not trials[0] and not judge.has_reference:
            verdict = Verdict(trial.name, "skipped", f"{trials[0].name} failed")
        elif trial.why_skipped:
            verdict = Verdict(trial.name, "skipped", trial.why_skipped)
        else:
            verdict = judge.of_trial(*next(ended))
        has_failed |= verdict.status == "failed"
        yield verdict
    yield from map(judge.of_part, PARTS)
    if not has_failed:
        shutil.rmtree(scratch)


class _Judge:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._results: dict[str, tuple[float, Any]] = {}  # the mean loss, and what was learnt
        self._fast_paths: dict[Trial, FastPathParts] = {}

    @property
    def has_reference(self) -> bool:
        return bool(self._results)

    def of_trial(self, trial: Trial, error: str | None) -> Verdict:
        if error:
            return Verdict(trial.name, "failed", error)
        folder = folder_of(trial.name, self._scratch)
        if trial.predicts:
            return _of_predictions(trial, folder)
        summary = finished_summary(folder)
        assert summary is not None
        assert summary.train_loss is not None
        assert summary.fast_path is not None
        loss, learnt, ranks = summary.train_loss, _learnt(folder), summary.world_size
        self._fast_paths[trial] = summary.fast_path
        where = f" on {ranks} {trial.placement.kind.upper()} rank{'s' * (ranks > 1)}" * trial.as_group
        if not 0 < _size(learnt) < float("inf"):
            return Verdict(trial.name, "failed", f"it learnt nothing{where}. Its run is in {folder}")
        if trial.against is None:
            miss, detail = 0.0, f"it learnt, with a loss of {loss:.4f}"
        elif trial.against not in self._results:
            return Verdict(trial.name, "skipped", f"{trial.against} failed")
        else:
            their_loss, theirs = self._results[trial.against]
            of_the_loss = abs(loss - their_loss) / max(abs(their_loss), _LEAST_LOSS)
            miss = max(_size(learnt - theirs) / _size(theirs), of_the_loss)
            detail = f"{miss:.3%} from {trial.against}{where}; {trial.tolerance:.1%} is allowed"
        missing = [part for part in PARTS if part in trial.parts and part not in summary.fast_path.on]
        if missing:
            detail += f"; ran without {', '.join(missing)}"
        if missing or not miss <= trial.tolerance:
            return Verdict(trial.name, "failed", f"{detail}. Its run is in {folder}")
        self._results[trial.name] = loss, learnt
        return Verdict(trial.name, "passed", detail)

    def of_part(self, part: str) -> Verdict:
        expected = {trial.name: path for trial, path in self._fast_paths.items() if part in trial.parts}
        if not expected:
            reasons = (path.off.get(part) for trial, path in reversed(self._fast_paths.items()) if trial.parts)
            return Verdict(part, "skipped", next(filter(None, reasons), "no trial that has it ran"))
        for name, path in expected.items():
            if part not in path.on:
                return Verdict(part, "failed", f"off in {name}: {path.off.get(part, 'the speed plugin is not there')}")
        return Verdict(part, "passed", f"on in {len(expected)} trial{'s' * (len(expected) > 1)}")


def _of_predictions(trial: Trial, folder: Path) -> Verdict:
    same, count = count_same_replies(folder)
    detail = f"{same} of {count} replies are those of plain transformers"
    if same < count:
        return Verdict(trial.name, "failed", f"{detail}. Both are in {folder}")
    return Verdict(trial.name, "passed", detail)


def _learnt(folder: Path) -> Any:
    """LoRA's B starts at zero, so after plain SGD it is a sum of gradients."""
    import numpy
    from safetensors.numpy import load_file

    weights = load_file(folder / MODEL / "adapter_model.safetensors")
    return numpy.concatenate([weights[name].ravel() for name in sorted(weights) if "lora_B" in name])


def _size(values: Any) -> float:
    return float(values @ values) ** 0.5
