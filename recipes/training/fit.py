"""One rank's part in a run: build the trainer, train, score the held-out rows, and save."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import PrinterCallback, ProgressCallback, Trainer

from recipes.compat.triton import avoid_broken_triton
from recipes.core.errors import DIVERGED, RunError
from recipes.core.run import Outcome, Run
from recipes.distributed.group import from_all_ranks
from recipes.models.experts import packed_stacks
from recipes.planning.torch_support import TRITON_NEEDS
from recipes.run_folder.curve import Curve
from recipes.run_folder.durable import PARTIAL, publish
from recipes.run_folder.folder import BEST, METRICS, MODEL, checkpoint_folder
from recipes.run_folder.metric_names import scores_at
from recipes.terminal.console import say, warn
from recipes.training.checkpoint_timer import CheckpointTimer
from recipes.training.checkpoints import as_it_began, last_checkpoint
from recipes.training.curve import HeldOutCurve
from recipes.training.drift import Drift
from recipes.training.memory import MemoryTable, note_stage, rank_report
from recipes.training.metrics import LogLastStep, MetricsFile
from recipes.training.out_of_memory import explaining_lack_of_memory
from recipes.training.progress import ProgressBar
from recipes.training.trackers import tracker_runs

# Takes the curve, the last step and the steps whose weights were kept. Returns the step to end with.
ChooseStep = Callable[[Curve, int, Collection[int]], int]


def fit(run: Run, choose_step: ChooseStep) -> Outcome:
    run = as_it_began(run, checkpoint := last_checkpoint(run))
    with ProgressBar(run.steps) as progress, ExitStack() as stack:
        stack.enter_context(explaining_lack_of_memory())
        trainer = run.recipe.build_trainer(run)
        _do_without_broken_triton(trainer)
        progress.throughput = trainer.throughput
        for callback in (PrinterCallback, ProgressCallback):
            trainer.remove_callback(callback)
        for plugin in run.plugins.values():
            plugin.attach(trainer, run)
        trainer.when_ready.insert(0, lambda: note_stage("adapted"))
        timer, curve, drift = CheckpointTimer(trainer, run), HeldOutCurve(trainer, run), Drift(trainer, run)
        trainer.when_ready.append(drift.begin)
        trainer.on_held_out = curve.add
        for callback in (LogLastStep(), MemoryTable(trainer), progress, curve, timer):
            trainer.add_callback(callback)
        if trainer.args.should_save:
            trainer.add_callback(MetricsFile(run.folder / METRICS))

        if checkpoint:
            say(f"Continuing from {checkpoint}.")
        trainer.is_continued = checkpoint is not None
        trainer.args.eval_on_start = run.data.held_out is not None and checkpoint is None
        stack.enter_context(explaining_lack_of_memory(trainer))
        stack.enter_context(tracker_runs(trainer.args, run.folder, is_continued=trainer.is_continued))
        with timer:
            trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)

        history, steps = trainer.state.log_history, trainer.state.global_step
        train_loss = _mean_loss(history)
        if not _is_finite(trainer):
            raise RunError(f"{DIVERGED}, and the weights are no longer finite. Lower train.learning_rate.")
        model_step = _settle_final_weights(trainer, run, curve, choose_step)
        progress.show("measuring drift")
        drifted = drift.measure()
        progress.show("saving")
        _publish_model(trainer, run.folder / MODEL)
    return Outcome(
        steps=steps,
        train_loss=train_loss,
        eval_before=scores_at(history, 0),
        eval_after=scores_at(history, steps),
        tokens_per_second=trainer.throughput.tokens_per_second,
        fast_path=trainer.fast_path.report() if trainer.fast_path else {"on": [], "off": {}},
        quantized_experts=any(map(packed_stacks, trainer.model.modules())),
        ranks=tuple(from_all_ranks(rank_report(trainer))),
        model_step=model_step,
        drift=drifted,
    )


def _settle_final_weights(trainer: Trainer, run: Run, curve: HeldOutCurve, choose_step: ChooseStep) -> int:
    """Leave the model with the weights that model/ is to have, score those, and return their step."""
    history, steps = trainer.state.log_history, trainer.state.global_step
    if trainer.args.load_best_model_at_end:  # the trainer has loaded them
        _score_earlier_weights(trainer)
    elif run.data.held_out is not None and (steps in curve.steps or not scores_at(history, steps)):
        trainer.evaluate()
    trainer.nan_guard.check_end((scores_at(history, steps) or {}).get("loss"))
    if trainer.args.load_best_model_at_end:
        return trainer.state.best_global_step or steps

    step = choose_step(curve.curve, steps, curve.kept)
    if step != steps:
        trainer.save_between_steps()  # for checkpoint=last
        trainer.load_kept_weights(checkpoint_folder(run.folder, step, BEST))
        _score_earlier_weights(trainer)
    return step


def _score_earlier_weights(trainer: Trainer) -> None:
    """Their scores go into the summary, and must not replace the last step's in metrics.jsonl and the curve."""
    trainer.remove_callback(MetricsFile)
    trainer.on_held_out = lambda groups: None
    trainer.evaluate()


def _do_without_broken_triton(trainer: Trainer) -> None:
    """Nodes may differ, so rank 0 tells of any rank's trouble."""
    reasons = [reason for reason in from_all_ranks(avoid_broken_triton(trainer.args.device)) if reason]
    if reasons:
        warn(
            f"Triton cannot run here ({reasons[0]}). The loss and the fast path do without its kernels, which is "
            f"slower and takes more memory. The result is the same. {TRITON_NEEDS}"
        )


def _is_finite(trainer: Trainer) -> bool:
    trained = (parameter for parameter in trainer.model.parameters() if parameter.requires_grad)
    return all((trainer.shards.gather(weight) if trainer.shards else weight).isfinite().all() for weight in trained)


def _mean_loss(history: list[dict[str, Any]]) -> float:
    """Over all steps but skipped ones, also before a resume. An entry is the mean of the steps since the one before."""
    total, steps, last = 0.0, 0, 0
    for entry in (entry for entry in history if "loss" in entry):
        count, last = entry["step"] - last, entry["step"]
        if math.isfinite(entry["loss"]):
            total, steps = total + entry["loss"] * count, steps + count
    return total / steps if steps else math.nan


def _publish_model(trainer: Trainer, folder: Path) -> None:
    """The folder appears whole or not at all."""
    partial = folder.with_name(f".{folder.name}{PARTIAL}")
    trainer.save_model(str(partial))
    if trainer.args.should_save:
        publish(partial, folder)
