"""`checkpoint=`: which of a run's weights a command takes, be the run finished, stopped or still training."""

from __future__ import annotations

import atexit
import json
import os
import shutil
import socket
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from recipes.core.errors import UserError, first_line
from recipes.run_folder.curve import read_curve
from recipes.run_folder.folder import (
    AUDIT,
    BEST,
    CHECKPOINTS,
    MODEL,
    OPTIMIZER,
    SEAL,
    checkpoint_folder,
    checkpoint_steps,
    delete_other_best_checkpoints,
    is_in_use,
    read_log,
    remove,
)
from recipes.run_folder.metric_names import scores_at
from recipes.run_folder.migrate import checkpoint_has_earlier_model, migrated_summary
from recipes.run_folder.schema import Summary

_OPTIMIZER_STATE = (OPTIMIZER, "global_step*")  # the second is DeepSpeed's
_MOST_DIGITS = 18  # of a step. Python refuses to convert a very long number


def saved_weights(folder: Path, finished: Summary | None) -> dict[int, Path]:
    """Return the folders that hold a run's weights, by step and in order. `finished` is None for an unfinished run.

    Where a step has several folders, model/ counts before best-STEP/, and that before checkpoint-STEP/.
    """
    by_step = {}
    for kind in ("checkpoint", BEST):
        for step in checkpoint_steps(folder, kind):
            by_step[step] = checkpoint_folder(folder, step, kind)
    if finished:
        by_step[finished.step_of_model] = folder / MODEL
    return dict(sorted(by_step.items()))


def choose_step(folder: Path, finished: Summary | None, option: str) -> int:
    """Return the saved step that the value of `checkpoint=` means: `last`, `best` or a number."""
    saved = saved_weights(folder, finished)
    if not saved:
        raise UserError(f"the run in {folder} has saved no weights yet. It does so every checkpoint_minutes.")

    if option.lower() == "last":
        return max(saved)
    if option.lower() == BEST:
        if finished is None:
            return read_curve(folder).best(among=saved) or max(saved)
        if finished.best_step is not None and finished.best_step in saved:
            return finished.best_step
        return finished.step_of_model
    if option.isdecimal() and len(option) <= _MOST_DIGITS and int(option) in saved:
        return int(option)

    steps = ", ".join(str(step) for step in saved)
    raise UserError(f"checkpoint={option}: expected best, last, or a step that {folder} has: {steps}.")


def summary_at(folder: Path, finished: Summary | None, step: int, weights: Path) -> Summary:
    """Return a summary as if the run had ended at the checkpoint `weights`, with the scores logged at its step."""
    try:
        log = read_log(folder)
        quantized_experts = not checkpoint_has_earlier_model(weights / SEAL)
        if finished:
            of_run = finished.stored
        else:
            of_run = {"status": "unfinished", "data": _counts_in_audit(folder), "quantized_experts": quantized_experts}
        of_step = {
            "steps": step,
            "model_step": step,
            "eval_before": scores_at(log, 0),
            "eval_after": scores_at(log, step),
            "drift": None,
            "verdict": None,
        }
        return migrated_summary(of_run | of_step)
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"{weights} cannot be used: {first_line(error)}. Name another checkpoint=.") from None


def hold_weights(folder: Path, weights: Path) -> Path:
    """Return a folder with a checkpoint's weights that lasts until this command ends.

    A run that is still training deletes its older checkpoints, so for such a run this is a folder of hard links.
    """
    _release_abandoned_holds(folder)
    if not is_in_use(folder):
        return weights

    with suppress(OSError):  # someone else's run may be read-only
        links = tempfile.mkdtemp(prefix=f".{weights.name}.", suffix=f".{os.getpid()}{_hold_suffix()}", dir=folder)
        atexit.register(shutil.rmtree, links, ignore_errors=True)
        training_state = shutil.ignore_patterns("*.pt", "*.pth", "global_step*")
        shutil.copytree(weights, links, symlinks=True, ignore=training_state, copy_function=os.link, dirs_exist_ok=True)
        return Path(links)
    return weights


def tidy_checkpoints(folder: Path, finished: Summary, *, keeps_optimizer: bool) -> None:
    """Delete what a finished run no longer needs: each best-STEP/ but the very best, and the optimizer's state."""
    delete_other_best_checkpoints(folder, [finished.best_step])
    _release_abandoned_holds(folder)
    if keeps_optimizer:
        return
    for pattern in _OPTIMIZER_STATE:
        for path in (folder / CHECKPOINTS).glob(f"checkpoint-*/{pattern}"):
            remove(path)


def _release_abandoned_holds(folder: Path) -> None:
    """Delete the folders that `hold_weights` made on this machine for commands that have since been killed."""
    for links in folder.glob(f".*{_hold_suffix()}"):
        process_id = links.name.split(".")[-2]
        if process_id.isdecimal() and not psutil.pid_exists(int(process_id)):
            shutil.rmtree(links, ignore_errors=True)


def _hold_suffix() -> str:
    """Return the end of the name of each folder that `hold_weights` makes on this machine."""
    host = socket.gethostname().partition(".")[0]
    return f".held-on-{host}"


def _counts_in_audit(folder: Path) -> dict[str, Any]:
    """Return the `data` section of a summary from audit.json, which a run writes before its first step."""
    counts = json.loads((folder / AUDIT).read_bytes())["counts"]
    counts["rows_kept"] = counts["rows_read"] - sum(counts["dropped"].values())
    return counts
