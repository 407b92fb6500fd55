"""Finds the run or the adapter that `run=` names, and reads it as data. No code in a folder runs."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from recipes.core.config import RECIPES, expand_home
from recipes.core.errors import UserError, missing_path
from recipes.models.peft_folder import find_peft_folder
from recipes.run_folder.checkpoint import choose_step, hold_weights, saved_weights, summary_at
from recipes.run_folder.curve import read_curve
from recipes.run_folder.finished_run import IF_TRUSTED, FinishedRun
from recipes.run_folder.folder import (
    CONFIG,
    MODEL,
    finished_summary,
    is_checkpoint_folder,
    is_run_folder,
    read_record,
    reading_record,
)
from recipes.run_folder.foreign_adapter import open_foreign_adapter
from recipes.run_folder.migrate import default_config
from recipes.run_folder.paths import with_current_paths
from recipes.run_folder.schema import RunRecord
from recipes.system.permissions import keep_as_private_as
from recipes.terminal.console import aside, command_line


def open_run(options: Mapping[str, str]) -> FinishedRun:
    """Open what a command's `run=`, `checkpoint=`, `base=` and `allow_code=` options name.

    Opening a run's own folder needs neither torch nor the base model.
    """
    name = expand_home(options["run"])
    checkpoint = options.get("checkpoint", "")
    moved_base = _base_folder(options["base"])
    allows_code = options["allow_code"] == "true"
    if is_checkpoint_folder(Path(name)):
        checkpoint = checkpoint or Path(name).name.partition("-")[2]
        name = str(Path(name).parent.parent)

    peft_folder = None
    if name and not is_run_folder(Path(name)) and not is_run_folder(Path(name).parent):
        peft_folder = find_peft_folder(name, None)

    run: FinishedRun
    if peft_folder:
        if checkpoint:
            raise UserError(f"{name} is an adapter and not a run, so it has no checkpoints. Leave checkpoint= out.")
        run = open_foreign_adapter(name, peft_folder, moved_base, default_config(), allows_code=allows_code)
        if not Path(name).is_dir():  # it is in the hub's cache, which consists of links
            return run
    else:
        folder = _find_run_folder(name)
        with reading_record(folder):
            run = _read_run(folder, moved_base, checkpoint, allows_code=allows_code)

    if not allows_code:
        _refuse_code_and_links(run)
    return run


def _base_folder(option: str) -> Path | None:
    """Return the folder that `base=` names, or None if the option is empty."""
    if not option:
        return None
    folder = Path(expand_home(option))
    if not folder.is_dir():
        raise UserError(f"base={folder} is not a folder. Name the one that holds the model which the run began from.")
    return folder


def _refuse_code_and_links(run: FinishedRun) -> None:
    """Refuse a model that has code of its own, or a link out of its folder, whose target could end up in an export."""
    if run.model.trust_remote_code:
        raise UserError(f"the model of {run.folder} runs code of its own. {IF_TRUSTED}")
    for file in run.model_folder.rglob("*"):
        if not file.resolve().is_relative_to(run.model_folder.resolve()):
            raise UserError(f"{file} is a link to {file.resolve()}. {IF_TRUSTED}")


def _find_run_folder(name: str) -> Path:
    """Return the run's folder that `run=` names, itself or by its model/. Otherwise say what to name instead."""
    if not name:
        raise UserError("name the run's folder, as in run=runs/sft-... Training prints it.")
    folder = Path(expand_home(name))
    if not folder.exists():
        raise UserError(missing_path("run", str(folder)))
    if is_run_folder(folder):
        return folder
    if folder.name == MODEL and is_run_folder(folder.parent):
        return folder.parent

    fix = f"That is the one with {CONFIG} and {MODEL}/."
    if (folder / "config.json").is_file():
        fix = "It is a model's, such as an export. Name the run that it came from."
    elif folder.is_dir():
        runs_inside = [child for child in folder.iterdir() if is_run_folder(child)]
        if runs_inside:
            fix = f"Name one of the runs in it, such as {min(runs_inside)}. A sweep's report ranks them."
    raise UserError(f"run={name} is not a run's folder. {fix}")


def _read_run(folder: Path, moved_base: Path | None, checkpoint: str, *, allows_code: bool) -> FinishedRun:
    """Read a run with its final weights, or with those that `checkpoint=` names if that option is not empty."""
    record = read_record(folder)
    summary = finished_summary(folder)
    keep_as_private_as([folder / CONFIG])
    if record.run.recipe not in RECIPES and record.run.recipe_file is None:
        raise ValueError(f"its recipe is {record.run.recipe}")

    model_folder = folder / MODEL
    checkpoint_step = None
    if checkpoint:
        step = choose_step(folder, summary, checkpoint)
        weights = saved_weights(folder, summary)[step]
        if weights != model_folder:
            model_folder = hold_weights(folder, weights)
            checkpoint_step = step
            summary = summary_at(folder, summary, step, weights)
        _tell_of_checkpoint(folder, checkpoint, weights, step)
    if summary is None:
        raise _no_model_yet(folder, record)

    record = with_current_paths(record, folder)
    return FinishedRun(
        folder=folder,
        model_folder=model_folder,
        record=record,
        summary=summary,
        model=record.model,
        dataset=record.dataset,
        adapter=record.adapter,
        precision=record.precision,
        quantization=record.quantization,
        plugins=tuple(record.own_plugins),
        allows_code=allows_code,
        moved_base=moved_base,
        step=checkpoint_step,
    )


def _tell_of_checkpoint(folder: Path, option: str, weights: Path, step: int) -> None:
    """Print which weights `checkpoint=` took, and for `best`, whether a step that was not kept scored better."""
    aside(f"note: checkpoint={option} is {weights}, with the weights of step {step:,}")
    if option.lower() != "best":
        return

    best_step = read_curve(folder).best()
    if best_step in (None, step):
        return
    if best_step == 0:
        aside("note: the held-out score was better before the first step")
    else:
        aside(f"note: the held-out score was better at step {best_step:,}, whose weights were not kept")


def _no_model_yet(folder: Path, record: RunRecord) -> UserError:
    """Return the error for a run that has not finished, with the ways to get a model from it."""
    command = command_line(record.run.recipe_command, f"resume={folder}")
    message = f"the run in {folder} has no model yet. Wait for it, or if it has stopped, finish it:\n{command}"
    saved = saved_weights(folder, None)
    if saved:
        message += f"\nOr name a checkpoint in its place, such as {saved[max(saved)]}"
    return UserError(message)
