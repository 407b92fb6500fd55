"""What the commands that use a finished run do before the first token: choose devices, and get its models."""

from __future__ import annotations

import dataclasses
import os
from typing import TYPE_CHECKING

from recipes.config.plugins import provided
from recipes.core.config import Config
from recipes.core.errors import UserError
from recipes.core.layout import ParallelLayout
from recipes.distributed.spawn import device_environment
from recipes.planning.inference import ModelSize, choose_devices, in_the_runs_precision
from recipes.planning.machine import inspect_machine
from recipes.planning.placement import place
from recipes.planning.precision import choose_precision
from recipes.planning.torch_support import torch_problem
from recipes.run_folder.failure import failure_note
from recipes.run_folder.finished_run import FinishedRun

if TYPE_CHECKING:
    from recipes.inference.models import Models


def load_models(
    run: FinishedRun, config: Config, *, with_base: bool, keeps_both: bool = False, may_replicate: bool = False
) -> tuple[Models, list[str]]:
    """The models, and notes on how they differ from what was trained. Call it before torch is imported.

    A command that has many prompts `may_replicate` the model, with a copy on each device.
    """
    if config.precision == "fp8":
        raise UserError("precision=fp8 is for training. Use bf16.")
    if config.parallel.name not in ("auto", "split"):
        raise UserError(f"parallel={config.parallel.name} is for training. Leave it out, or use parallel=split.")
    machine = inspect_machine()
    placement = place(config, provided(ParallelLayout).get(config.parallel.name), machine, None)
    choose_precision(config, machine, placement)  # so that one which the devices lack is refused at once
    if placement.gpus and (problem := torch_problem(machine, placement.gpus)):
        raise UserError(problem)
    os.environ.update(device_environment(placement))

    from recipes.inference.models import Models

    source, notes = run.tuned_model, []
    precision = in_the_runs_precision(config, machine, placement, run.precision, source.model_type)
    storage = dataclasses.replace(run.storage, precision=precision.value)
    weights = 0.0  # which matter only where there are GPUs to choose from
    if len(placement.gpus) > 1:
        copies = 2 if keeps_both and not run.adapter.shares_base_weights else 1
        weights = copies * ModelSize.of(source, storage, trusted=run.model.trust_remote_code).weight_bytes
    devices = choose_devices(config, machine, placement, weights, may_replicate=may_replicate)
    if precision.value != run.precision:
        notes.append(f"it was trained in {run.precision} and runs in {precision.value}: {precision.reason}")
    if failure := failure_note(run.folder):
        notes.append(failure)
    if run.plugins:
        notes.append(f"no code in a run's folder is run, so its plugins play no part here: {', '.join(run.plugins)}")
    return Models(run, devices, storage, with_base=with_base, keeps_both=keeps_both), notes
