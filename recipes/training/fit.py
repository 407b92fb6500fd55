"""One rank's part in a run: build the trainer, train, score the held-out rows, and save."""

from __future__ import annotations

import json
import math
import resource
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback, ProgressCallback, Trainer

from recipes.core.errors import RunError
from recipes.core.folder import CHECKPOINTS, METRICS, MODEL
from recipes.core.launcher import from_all_ranks
from recipes.core.run import Outcome, RankReport, Run, Scores
from recipes.core.terminal import say
from recipes.training.metrics import LogLastStep, MetricsFile
from recipes.training.progress import ProgressBar

_SCORES = {"eval_loss": "loss", "eval_rewards/accuracies": "reward_accuracy", "eval_rewards/margins": "reward_margin"}
_SCORES |= {"eval_mean_token_accuracy": "token_accuracy"}


def fit(run: Run) -> Outcome:
    with ProgressBar(run.steps) as progress:
        trainer = run.recipe.build_trainer(run)
        progress.throughput = trainer.throughput
        for callback in (PrinterCallback, ProgressCallback):
            trainer.remove_callback(callback)
        for plugin in run.plugins.values():
            plugin.attach(trainer, run)
        trainer.add_callback(LogLastStep())
        if trainer.is_world_process_zero():
            trainer.add_callback(MetricsFile(run.folder / METRICS))
            trainer.add_callback(progress)

        checkpoint = last_checkpoint(run.folder)
        if checkpoint:
            say(f"Continuing from {checkpoint}.")
        trainer.args.eval_on_start = run.data.held_out is not None and checkpoint is None
        trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)

        history, steps = trainer.state.log_history, trainer.state.global_step
        train_loss = _mean_loss(history)
        if not all(parameter.isfinite().all() for parameter in trainer.model.parameters() if parameter.requires_grad):
            raise RunError("training diverged, and the weights are no longer finite. Lower train.learning_rate.")
        if trainer.args.load_best_model_at_end:
            trainer.remove_callback(MetricsFile)  # the best model's score is not the last step's
        if run.data.held_out is not None and (trainer.args.load_best_model_at_end or not _scores(history, steps)):
            trainer.evaluate()
        progress.show("saving")
        _save(trainer, run.folder / MODEL)
    return Outcome(
        steps=steps,
        train_loss=train_loss,
        eval_before=_scores(history, 0),
        eval_after=_scores(history, steps),
        tokens_per_second=trainer.throughput.tokens_per_second,
        ranks=tuple(from_all_ranks(_report(trainer))),
    )


def last_checkpoint(folder: Path) -> Path | None:
    """The trainer writes its state last, so a checkpoint that has it is whole."""
    whole = {}
    for state in (folder / CHECKPOINTS).glob("checkpoint-*/trainer_state.json"):
        try:
            whole[json.loads(state.read_text(encoding="utf-8"))["global_step"]] = state.parent
        except ValueError:
            continue
    return whole[max(whole)] if whole else None


def _mean_loss(history: list[dict[str, Any]]) -> float:
    """Over all steps, those before a resume too. Each entry is the mean of the steps since the one before."""
    total, step = 0.0, 0
    for entry in history:
        if "loss" in entry:
            total, step = total + entry["loss"] * (entry["step"] - step), entry["step"]
    return total / step if step else math.nan


def _scores(history: list[dict[str, Any]], step: int) -> Scores | None:
    entry = next((entry for entry in reversed(history) if entry["step"] == step and "eval_loss" in entry), None)
    return None if entry is None else {ours: entry[theirs] for theirs, ours in _SCORES.items() if theirs in entry}


def _save(trainer: Trainer, folder: Path) -> None:
    """The folder appears whole or not at all."""
    partial = folder.with_name(f".{folder.name}.partial")
    trainer.save_model(str(partial))
    if trainer.args.should_save:
        if not (partial / "generation_config.json").exists():  # PEFT saves none, and it names the stop token
            trainer.model.generation_config.to_json_file(partial / "generation_config.json")
        shutil.rmtree(folder, ignore_errors=True)  # left by a run that was killed just before its summary
        partial.rename(folder)


def _report(trainer: Trainer) -> RankReport:
    device = trainer.args.device
    if device.type == "cuda":
        peak = torch.cuda.max_memory_reserved(device)
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    # Where the weights are, in the form of a `device_map`, rather than where they were asked to go.
    places = {name: parameter.device for name, parameter in trainer.model.named_parameters()}
    if len(set(places.values())) == 1:
        places = {"": next(iter(places.values()))}
    return RankReport(
        rank=trainer.args.process_index,
        device=str(device) if device.type == "cuda" else device.type,
        device_map={name: place.index if place.type == "cuda" else place.type for name, place in places.items()},
        peak_memory_gib=round(peak / 2**30, 3),
    )
