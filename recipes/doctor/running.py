"""Trains the trials, as many as can in one set of processes, since starting one costs more than a trial."""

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
from recipes.distributed.group import GroupRules
from recipes.distributed.spawn import rank_log, spawn_ranks
from recipes.doctor import materials
from recipes.doctor.conditions import LowLossScale
from recipes.doctor.predicting import predict_both_ways
from recipes.doctor.trials import SCRATCH, Trial
from recipes.pipeline import execute
from recipes.run_folder.folder import read_summary
from recipes.terminal.console import STDERR, STDOUT, diverted

# Adam would hide a wrongly scaled gradient, and so would clipping. `force` lets a CPU emulate fp16 and FP8.
_SETTINGS = ["train.optim=sgd", "train.learning_rate=0.02", "train.lr_scheduler_type=constant", "train.warmup_steps=0"]
_SETTINGS += ["train.max_grad_norm=0", "train.max_steps=2", "train.save_strategy=no", "dataset.eval_fraction=0"]
_SETTINGS += ["model.chat_template=plain", "force=true"]
_USERS_OWN = re.compile(r"[+~]*(plugins\.|parallel\.\w+_timeout|train\.ddp_)")


def folder_of(trial_name: str, scratch: Path) -> Path:
    return scratch / re.sub(r"\W+", "-", trial_name)


def run_trials(trials: Sequence[Trial], config: Config, scratch: Path) -> Iterator[tuple[Trial, str | None]]:
    """Each trial, with the error that ended it if one did. New processes then go on with the next."""
    rows = max(5, *(trial.placement.world_size + 1 for trial in trials))  # some for each rank, and not equally many
    settings = [*_SETTINGS, f"train.batch_size={rows}", f"dataset.max_rows={2 * rows}"]
    settings += filter(_USERS_OWN.match, config.overrides)
    for (placement, as_group), alike in itertools.groupby(trials, lambda trial: (trial.placement, trial.as_group)):
        rules, waiting = GroupRules.of(config, placement), list(alike)
        while waiting:
            error = None
            try:
                work = functools.partial(_run_all, waiting, settings, scratch, 2 * rows)
                spawn_ranks(work, rules, scratch, as_group=as_group)
            except Interrupted:
                raise Interrupted(f"interrupted. The trials' runs and logs are in {scratch}") from None
            except TunewrightError as failure:
                error = str(failure)
            # An error is that of the last trial to have begun, even if rank 0 had finished it.
            begun = sum(_mark_of(trial, scratch).exists() for trial in waiting) or 1
            (*earlier, last), waiting = waiting[:begun], waiting[begun:]
            yield from ((trial, None) for trial in earlier)
            yield last, error and ((read_summary(folder_of(last.name, scratch)) or {}).get("error") or error)


def _mark_of(trial: Trial, scratch: Path) -> Path:
    return folder_of(trial.name, scratch).with_suffix(".begun")


def _run_all(trials: Sequence[Trial], settings: list[str], scratch: Path, rows: int) -> None:
    """In each rank."""
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_CACHE=str(scratch / "cache"))
    environment = dict(os.environ)
    import torch

    torch.set_num_threads(1)  # more would only wait for each other
    with diverted(rank_log(scratch, int(os.environ.get("RANK", 0))), STDOUT, STDERR, speaks=False):
        if not (scratch / materials.MODEL).exists():  # the first trial has one rank
            materials.write_materials(scratch, rows)
        for trial in trials:
            _mark_of(trial, scratch).touch()
            if trial.predicts:
                run = folder_of(str(trial.against), scratch)
                predict_both_ways(run, scratch / materials.PROMPTS, folder_of(trial.name, scratch))
            else:
                _train(trial, settings, scratch)
            os.environ.clear()  # of the trainer's settings
            os.environ.update(environment)


def _train(trial: Trial, settings: list[str], scratch: Path) -> None:
    where = [f"model.name={scratch / materials.MODEL}", f"output_dir={folder_of(trial.name, scratch)}"]
    own = [override.replace(SCRATCH, str(scratch)) for override in trial.overrides]
    config = compose(trial.recipe, [*where, *settings, *own])
    plugins = [LowLossScale(), *(condition() for condition in trial.conditions)]
    execute(find_recipe(trial.recipe), config, plugins=plugins, keep_process_clean=trial.as_group)
