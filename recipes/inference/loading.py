"""Chooses the devices and the precision for a finished run, and prepares its models for loading."""

from __future__ import annotations

import dataclasses
import os
from typing import TYPE_CHECKING

from recipes.config.plugins import provided
from recipes.core.config import Config
from recipes.core.errors import UserError
from recipes.core.layout import ParallelLayout
from recipes.distributed.spawn import device_environment
from recipes.planning.inference import ModelSize, choose_devices, choose_inference_precision, has_room_for_two
from recipes.planning.machine import inspect_machine
from recipes.planning.placement import choose_placement
from recipes.planning.precision import choose_precision
from recipes.planning.torch_support import torch_problem
from recipes.run_folder.failure import failure_note
from recipes.run_folder.finished_run import FinishedRun
from recipes.system.memory import free_host_bytes

if TYPE_CHECKING:
    from recipes.inference.models import Models


def load_models(
    run: FinishedRun, config: Config, *, with_base: bool, keeps_both: bool = False, may_replicate: bool = False
) -> tuple[Models, list[str]]:
    """Return the run's `Models`, and notes for the user on how they differ from what was trained.

    Call it before torch is imported, since it sets which GPUs the process sees. `with_base` also offers the model that
    the run began from, and `keeps_both` lets both stay in memory. With `may_replicate`, each device may get its own
    copy of the model, which suits a command with many prompts.
    """
    if config.precision == "fp8":
        raise UserError("precision=fp8 is for training. Use bf16.")
    if config.parallel.name not in ("auto", "split"):
        raise UserError(f"parallel={config.parallel.name} is for training. Leave it out, or use parallel=split.")

    machine = inspect_machine()
    placement = choose_placement(config, provided(ParallelLayout).get(config.parallel.name), machine, None)
    choose_precision(config, machine, placement)  # refuses at once a precision that the devices lack
    if placement.gpus:
        problem = torch_problem(machine, placement.gpus)
        if problem:
            raise UserError(problem)
    os.environ.update(device_environment(placement))

    from recipes.inference.models import Models

    source = run.tuned_model
    precision = choose_inference_precision(config, machine, placement, run.precision, source.model_type)
    storage = dataclasses.replace(run.storage, precision=precision.value)
    weight_bytes = 0.0  # needed only where there is something to choose
    if len(placement.gpus) > 1 or keeps_both:
        weight_bytes = ModelSize.of(source, storage, trusted=run.model.trust_remote_code).weight_bytes
    copies = 2 if keeps_both and not run.adapter.shares_base_weights else 1
    devices = choose_devices(config, machine, placement, copies * weight_bytes, may_replicate=may_replicate)
    can_merge = storage.quantizer.name == "none"
    merges = keeps_both and can_merge and has_room_for_two(devices, weight_bytes, free_host_bytes())

    notes = []
    if precision.value != run.precision:
        notes.append(f"it was trained in {run.precision} and runs in {precision.value}: {precision.reason}")
    failure = failure_note(run.folder)
    if failure:
        notes.append(failure)
    if run.plugins:
        notes.append(f"no code in a run's folder is run, so its plugins play no part here: {', '.join(run.plugins)}")
    return Models(run, devices, storage, with_base=with_base, keeps_both=keeps_both, merges_into_a_copy=merges), notes
