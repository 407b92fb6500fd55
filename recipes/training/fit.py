"""One rank's part in a run: build the trainer, train, score the held-out rows, and save."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback, ProgressCallback

from recipes.compat.triton import avoid_broken_triton
from recipes.core.errors import DIVERGED, RunError
from recipes.core.run import FastPathReport, Outcome, Run
from recipes.core.trainer import RankState
from recipes.distributed.group import from_all_ranks
from recipes.models.experts import packed_stacks
from recipes.planning.torch_support import TRITON_NEEDS
from recipes.run_folder.curve import Curve
from recipes.run_folder.durable import PARTIAL, exists_on_shared_disk, publish_folder
from recipes.run_folder.folder import BEST, METRICS, MODEL, checkpoint_folder
from recipes.run_folder.metric_names import scores_at
from recipes.terminal.console import say, warn
from recipes.training import sharded
from recipes.training.checkpoint_timer import CheckpointTimer
from recipes.training.checkpoints import as_it_began, last_checkpoint
from recipes.training.curve import HeldOutCurve
from recipes.training.drift import Drift
from recipes.training.memory import MemoryTable, note_stage, rank_report
from recipes.training.metrics import LogLastStep, MetricsFile
from recipes.training.model_files import write_model
from recipes.training.out_of_memory import explaining_lack_of_memory, explaining_lack_of_memory_in_loading
from recipes.training.progress import ProgressBar
from recipes.training.step_trainer import StepTrainer
from recipes.training.trackers import tracker_runs

# Takes the curve, the last step and the steps whose weights were kept. Returns the step to end with.
ChooseStep = Callable[[Curve, int, Collection[int]], int]


def fit(run: Run, choose_step: ChooseStep) -> Outcome:
    """Train from the run's last whole checkpoint, if it has one, and write model/. All ranks call this together."""
    checkpoint = last_checkpoint(run)
    run = as_it_began(run, checkpoint)
    with ProgressBar(run.steps, run.config.main_figure) as progress:
        with explaining_lack_of_memory_in_loading():
            trainer = _trainer_with_plugins(run)
        drift = _add_drift(trainer, run)
        curve, timer = _add_callbacks(trainer, run, progress)

        if checkpoint:
            say(f"Continuing from {checkpoint}.")
        with (
            explaining_lack_of_memory(lambda: trainer.rank_state),
            tracker_runs(trainer.args, run.folder, is_continued=checkpoint is not None),
        ):
            with timer:
                trainer.train_from(checkpoint)
            if not _weights_are_finite(trainer.rank_state):
                raise RunError(f"{DIVERGED}, and the weights are no longer finite. Lower train.learning_rate.")
            model_step = _settle_final_weights(trainer, curve, choose_step)

            progress.show("measuring drift")
            drifted = drift.measure(trainer.rank_state)
            progress.show("saving")
            _publish_model(trainer, run.folder / MODEL)
    return _outcome(trainer, model_step, drifted)


def _trainer_with_plugins(run: Run) -> StepTrainer:
    """Have the recipe build its trainer, and each plugin attach itself to it."""
    trainer: StepTrainer = run.recipe.build_trainer(run)
    _do_without_broken_triton(trainer.args.device)
    trainer.remove_callback(PrinterCallback)
    trainer.remove_callback(ProgressCallback)
    for plugin in run.plugins.values():
        plugin.attach(trainer, run)
    trainer.when_ready.insert(0, lambda: note_stage("adapted"))
    return trainer


def _add_drift(trainer: StepTrainer, run: Run) -> Drift:
    """Have the base model answer the general chats once it can run, for measuring drift and for `train.retain`."""
    drift = Drift(run, is_saved=trainer.args.save_strategy != "no")

    def begin() -> None:
        drift.begin(trainer.rank_state, is_continued=trainer.is_continued)
        if run.data.retained_rows:
            trainer.retain(drift.retention())

    trainer.when_ready.append(begin)
    return drift


def _add_callbacks(trainer: StepTrainer, run: Run, progress: ProgressBar) -> tuple[HeldOutCurve, CheckpointTimer]:
    """Add the callbacks that every run has, and return the two that `fit` goes on using."""
    args = trainer.args
    curve = HeldOutCurve(
        run,
        trainer.nan_guard,
        score_and_log=lambda: trainer.log(trainer.score_held_out()),
        write_weights=lambda folder: write_model(trainer.rank_state, folder, is_checkpoint=True),
        writes=args.should_save,
        keeps_best=args.save_strategy != "no" and not args.load_best_model_at_end,
    )
    trainer.when_held_out_is_scored.append(curve.add)
    timer = CheckpointTimer(run, trainer.checkpointer, trainer.nan_guard)
    progress.throughput = trainer.throughput

    for callback in (LogLastStep(), MemoryTable(trainer.model), progress, curve, timer):
        trainer.add_callback(callback)
    if args.should_save:
        trainer.add_callback(MetricsFile(run.folder / METRICS))
    return curve, timer


def _settle_final_weights(trainer: StepTrainer, curve: HeldOutCurve, choose_step: ChooseStep) -> int:
    """Leave the model with the weights that model/ is to have, score those, and return their step."""
    run = trainer.run
    history = trainer.state.log_history
    last_step = trainer.state.global_step
    if trainer.args.load_best_model_at_end:  # the trainer has loaded the best weights
        _score_earlier_weights(trainer, curve)
    elif run.data.held_out is not None and (last_step in curve.steps or not scores_at(history, last_step)):
        trainer.evaluate()
    last_scores = scores_at(history, last_step) or {}
    trainer.nan_guard.check_end(last_scores.get("loss"))
    if trainer.args.load_best_model_at_end:
        return trainer.state.best_global_step or last_step

    step = choose_step(curve.curve, last_step, curve.kept)
    if step != last_step:
        trainer.save_between_steps()  # for checkpoint=last
        best = checkpoint_folder(run.folder, step, BEST)
        trainer.checkpointer.check_whole(best)
        exists_on_shared_disk(best)
        sharded.load_weights(trainer.model, trainer.shards or sharded.Unsharded(), best)
        _score_earlier_weights(trainer, curve)
    return step


def _score_earlier_weights(trainer: StepTrainer, curve: HeldOutCurve) -> None:
    """Score the weights of an earlier step for the summary, and keep the last step's in metrics.jsonl and the curve."""
    trainer.remove_callback(MetricsFile)
    trainer.when_held_out_is_scored.remove(curve.add)
    trainer.evaluate()


def _publish_model(trainer: StepTrainer, folder: Path) -> None:
    """Write the model under another name and then rename it, so that the folder appears whole or not at all."""
    partial = folder.with_name(f".{folder.name}{PARTIAL}")
    trainer.save_model(str(partial))
    if trainer.args.should_save:
        publish_folder(partial, folder)


def _outcome(trainer: StepTrainer, model_step: int, drift: float | None) -> Outcome:
    """Collect what the summary tells of a finished training, with a report from every rank."""
    history = trainer.state.log_history
    steps = trainer.state.global_step
    fast_path = trainer.fast_path.report() if trainer.fast_path else FastPathReport(on=[], off={})
    report = rank_report(trainer.model, trainer.args.device, trainer.args.process_index)
    return Outcome(
        steps=steps,
        train_loss=_mean_loss(history),
        eval_before=scores_at(history, 0),
        eval_after=scores_at(history, steps),
        tokens_per_second=trainer.throughput.tokens_per_second,
        fast_path=fast_path,
        quantized_experts=any(packed_stacks(module) for module in trainer.model.modules()),
        ranks=tuple(from_all_ranks(report)),
        model_step=model_step,
        drift=drift,
    )


def _do_without_broken_triton(device: torch.device) -> None:
    """Turn Triton off on each rank where it cannot run. Nodes may differ, so rank 0 warns of any rank's trouble."""
    reasons = [reason for reason in from_all_ranks(avoid_broken_triton(device)) if reason]
    if reasons:
        warn(
            f"Triton cannot run here ({reasons[0]}). The loss and the fast path do without its kernels, which is "
            f"slower and takes more memory. The result is the same. {TRITON_NEEDS}"
        )


def _weights_are_finite(rank: RankState) -> bool:
    """Return whether every trained weight is finite. Each is gathered, so that all ranks find the same."""
    shards = rank.shards or sharded.Unsharded()
    trained = [parameter for parameter in rank.model.parameters() if parameter.requires_grad]
    return all(shards.gather(parameter).isfinite().all() for parameter in trained)


def _mean_loss(history: list[dict[str, Any]]) -> float:
    """Return the mean training loss of all steps but skipped ones, also of those before a resume.

    Each entry of the log has the mean of the steps since the entry before it.
    """
    total = 0.0
    counted_steps = 0
    previous_step = 0
    for entry in history:
        if "loss" not in entry:
            continue
        steps = entry["step"] - previous_step
        previous_step = entry["step"]
        if math.isfinite(entry["loss"]):
            total += entry["loss"] * steps
            counted_steps += steps
    if counted_steps == 0:
        return math.nan
    return total / counted_steps
