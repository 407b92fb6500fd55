"""One rank's part in a run: build the trainer, train, score the held-out rows, and save."""

from __future__ import annotations

import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import PrinterCallback, ProgressCallback, Trainer

from recipes.core.errors import RunError
from recipes.core.run import Outcome, Run, Scores
from recipes.distributed.group import from_all_ranks
from recipes.models.experts import packed_stacks
from recipes.run_folder.durable import PARTIAL, publish
from recipes.run_folder.folder import METRICS, MODEL
from recipes.run_folder.held_out import write_held_out
from recipes.run_folder.metric_names import SCORES, is_plugins_score
from recipes.terminal.console import say
from recipes.training.checkpoint_timer import CheckpointTimer
from recipes.training.checkpoints import as_it_began, last_checkpoint
from recipes.training.memory import MemoryTable, note_stage, rank_report
from recipes.training.metrics import LogLastStep, MetricsFile
from recipes.training.out_of_memory import explaining_lack_of_memory
from recipes.training.progress import ProgressBar


def fit(run: Run) -> Outcome:
    run = as_it_began(run, checkpoint := last_checkpoint(run))
    with ProgressBar(run.steps) as progress, ExitStack() as stack:
        stack.enter_context(explaining_lack_of_memory())
        trainer = run.recipe.build_trainer(run)
        progress.throughput = trainer.throughput
        for callback in (PrinterCallback, ProgressCallback):
            trainer.remove_callback(callback)
        for plugin in run.plugins.values():
            plugin.attach(trainer, run)
        trainer.when_ready.insert(0, lambda: note_stage("adapted"))
        timer = CheckpointTimer(trainer, run)
        for callback in (LogLastStep(), MemoryTable(trainer), progress, timer):
            trainer.add_callback(callback)
        if trainer.args.should_save:
            trainer.add_callback(MetricsFile(run.folder / METRICS))

        if checkpoint:
            say(f"Continuing from {checkpoint}.")
        trainer.is_continued = checkpoint is not None
        trainer.args.eval_on_start = run.data.held_out is not None and checkpoint is None
        stack.enter_context(explaining_lack_of_memory(trainer))
        with timer:
            trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)

        history, steps = trainer.state.log_history, trainer.state.global_step
        train_loss = _mean_loss(history)
        if not _is_finite(trainer):
            raise RunError("training diverged, and the weights are no longer finite. Lower train.learning_rate.")
        if trainer.args.load_best_model_at_end:
            trainer.remove_callback(MetricsFile)  # the best model's score is not the last step's
        if run.data.held_out is not None and (trainer.args.load_best_model_at_end or not _scores(history, steps)):
            trainer.evaluate()
        trainer.nan_guard.check_end((_scores(history, steps) or {}).get("loss"))
        progress.show("saving")
        if trainer.args.should_save and run.data.held_out is not None:
            write_held_out(run.folder, run.data.held_out)
        _publish_model(trainer, run.folder / MODEL)
    return Outcome(
        steps=steps,
        train_loss=train_loss,
        eval_before=_scores(history, 0),
        eval_after=_scores(history, steps),
        tokens_per_second=trainer.throughput.tokens_per_second,
        fast_path=trainer.fast_path.report() if trainer.fast_path else {"on": [], "off": {}},
        quantized_experts=any(map(packed_stacks, trainer.model.modules())),
        ranks=tuple(from_all_ranks(rank_report(trainer))),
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


def _scores(history: list[dict[str, Any]], step: int) -> Scores | None:
    logged = {name: value for entry in history if entry["step"] == step for name, value in entry.items()}
    if "eval_loss" not in logged:
        return None
    scores = {ours: logged[theirs] for theirs, ours in SCORES.items() if theirs in logged}
    of_plugins = {name.removeprefix("eval_"): value for name, value in logged.items() if is_plugins_score(name)}
    return scores | {name: value for name, value in of_plugins.items() if name not in scores}


def _publish_model(trainer: Trainer, folder: Path) -> None:
    """The folder appears whole or not at all."""
    partial = folder.with_name(f".{folder.name}{PARTIAL}")
    trainer.save_model(str(partial))
    if trainer.args.should_save:
        if not (partial / "generation_config.json").exists():  # PEFT saves none, and it names the stop token
            trainer.model.generation_config.to_json_file(partial / "generation_config.json")
        publish(partial, folder)
