"""Runs the trials. As many as possible share one set of processes, since starting these takes longer than a trial."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from recipes.config.compose import compose
from recipes.config.recipes import find_recipe
from recipes.core.config import Config
from recipes.core.errors import Interrupted, TunewrightError
from recipes.distributed.group import GroupSettings
from recipes.distributed.spawn import rank_log, spawn_ranks
from recipes.doctor import materials
from recipes.doctor.conditions import LowLossScale
from recipes.doctor.predicting import predict_both_ways
from recipes.doctor.trials import SCRATCH, Trial
from recipes.pipeline import execute
from recipes.run_folder.folder import read_summary
from recipes.terminal.console import STDERR, STDOUT, divert_to_log

# The overrides of every trial.
_COMMON_SETTINGS = (
    "train.optim=sgd",  # Adam would hide a wrongly scaled gradient
    "train.learning_rate=0.02",
    "train.lr_scheduler_type=constant",
    "train.warmup_steps=0",
    "train.max_grad_norm=0",  # clipping would hide a wrongly scaled gradient too
    "train.max_steps=2",
    "train.save_strategy=no",
    "dataset.eval_fraction=0",
    "model.chat_template=plain",
    "force=true",  # lets a CPU emulate fp16 and FP8
)
# Those of the user's overrides that are passed on to the trials.
_FORWARDED_OVERRIDE = re.compile(r"[+~]*(plugins\.|parallel\.\w+_timeout|train\.ddp_)")


def trial_folder(trial_name: str, scratch: Path) -> Path:
    """Return the folder in `scratch` that holds a trial's output."""
    return scratch / re.sub(r"\W+", "-", trial_name)


def run_trials(trials: Sequence[Trial], config: Config, scratch: Path) -> Iterator[tuple[Trial, str | None]]:
    """Run the trials in order, and yield each with the error that ended it, or with None.

    Consecutive trials on the same devices share their processes. After an error, new processes go on with the next
    trial.
    """
    # Each rank gets some rows of a batch, and not all ranks get equally many.
    most_ranks = max(trial.placement.world_size for trial in trials)
    batch_size = max(5, most_ranks + 1)
    row_count = 2 * batch_size
    settings = [*_COMMON_SETTINGS, f"train.batch_size={batch_size}", f"dataset.max_rows={row_count}"]
    settings.extend(override for override in config.overrides if _FORWARDED_OVERRIDE.match(override))

    by_processes = itertools.groupby(trials, lambda trial: (trial.placement, trial.as_group, trial.has_own_process))
    for (placement, as_group, _), similar in by_processes:
        rules = GroupSettings.of(config, placement)
        waiting = list(similar)
        while waiting:
            error = None
            work = functools.partial(_run_in_this_rank, waiting, settings, scratch, row_count)
            try:
                spawn_ranks(work, rules, scratch, as_group=as_group)
            except Interrupted:
                raise Interrupted(f"interrupted. The trials' runs and logs are in {scratch}") from None
            except TunewrightError as failure:
                error = str(failure)

            # An error belongs to the last trial that began, even if rank 0 had finished that trial.
            # If the processes failed before any trial began, the error belongs to the first.
            begun_count = max(1, sum(_begun_marker(trial, scratch).exists() for trial in waiting))
            *succeeded, last = waiting[:begun_count]
            waiting = waiting[begun_count:]
            for trial in succeeded:
                yield trial, None
            if error:
                error = _recorded_error(last, scratch) or error
            yield last, error


def _recorded_error(trial: Trial, scratch: Path) -> str | None:
    """Return the error that a trial's run wrote into its summary, if it wrote one."""
    summary = read_summary(trial_folder(trial.name, scratch))
    if summary is None:
        return None
    return summary.error


def _begun_marker(trial: Trial, scratch: Path) -> Path:
    """Return the empty file that a rank creates when it begins a trial."""
    return trial_folder(trial.name, scratch).with_suffix(".begun")


def _run_in_this_rank(trials: Sequence[Trial], settings: list[str], scratch: Path, row_count: int) -> None:
    """Run the trials one after another in this process, offline and with the output in the rank's log.

    Every rank calls this. `settings` are the overrides that all trials share.
    """
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_CACHE=str(scratch / "cache"))
    environment = dict(os.environ)
    import torch

    torch.set_num_threads(1)  # more threads would only wait for each other
    rank = int(os.environ.get("RANK", 0))
    with divert_to_log(rank_log(scratch, rank), STDOUT, STDERR, speaks=False):
        if not (scratch / materials.MODEL).exists():  # the first trial has one rank, so only one process writes these
            materials.write_materials(scratch, row_count)

        for trial in trials:
            _begun_marker(trial, scratch).touch()
            if trial.predicts:
                run_folder = trial_folder(str(trial.reference), scratch)
                predict_both_ways(run_folder, scratch / materials.PROMPTS, trial_folder(trial.name, scratch))
            else:
                _train(trial, settings, scratch)

            # The trainer leaves its settings in the environment, and the next trial must not inherit them.
            os.environ.clear()
            os.environ.update(environment)


def _train(trial: Trial, settings: list[str], scratch: Path) -> None:
    """Train a trial's run in this process, with the shared `settings` and then the trial's own overrides."""
    paths = [f"model.name={scratch / materials.MODEL}", f"output_dir={trial_folder(trial.name, scratch)}"]
    own_overrides = [override.replace(SCRATCH, str(scratch)) for override in trial.overrides]
    config = compose(trial.recipe, [*paths, *settings, *own_overrides])
    plugins = [LowLossScale(), *(condition() for condition in trial.conditions)]
    execute(find_recipe(trial.recipe), config, plugins=plugins, keep_process_clean=trial.as_group)
