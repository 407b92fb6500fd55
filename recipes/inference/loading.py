"""What `evaluate` and `chat` do before the first token: choose devices for a finished run, and get its models."""

from __future__ import annotations

import dataclasses
import os
from typing import TYPE_CHECKING

from recipes.compat.models import quantizable_layers
from recipes.core.config import Config
from recipes.core.errors import UserError
from recipes.distributed.spawn import device_environment
from recipes.models.loading import empty_model, model_config
from recipes.planning.inference import in_the_runs_precision, on_one_gpu_if_it_fits
from recipes.planning.machine import inspect_machine
from recipes.planning.placement import place
from recipes.planning.precision import choose_precision
from recipes.planning.torch_support import torch_problem
from recipes.run_folder.finished_run import FinishedRun

if TYPE_CHECKING:
    from recipes.inference.models import Models


def load_models(
    run: FinishedRun, config: Config, *, with_base: bool, keeps_both: bool = False
) -> tuple[Models, list[str]]:
    """The models, and notes on how they differ from what was trained. Call it before torch is imported."""
    if config.precision == "fp8":
        raise UserError("precision=fp8 is for training. Use bf16.")
    placement = place(config, None, machine := inspect_machine(), None)
    choose_precision(config, machine, placement)  # so that one which the devices lack is refused at once
    if placement.gpus and (problem := torch_problem(machine, placement.gpus)):
        raise UserError(problem)
    os.environ.update(device_environment(placement))

    from recipes.inference.models import Models

    source, trusted, notes = run.tuned_model, run.model.trust_remote_code, []
    precision = in_the_runs_precision(config, machine, placement, run.precision, source.model_type)
    storage = dataclasses.replace(run.storage, precision=precision.value)
    if placement.gpus[1:] and config.devices == "auto":
        shape = empty_model(model_config(source, trusted), trusted)
        copies = 2 if keeps_both and not run.adapter.shares_base_weights else 1
        quantizable = copies * sum(layer.weight.numel() for _, layer in quantizable_layers(shape))
        placement = on_one_gpu_if_it_fits(machine, placement, storage, copies * shape.num_parameters(), quantizable)
    if precision.value != run.precision:
        notes.append(f"it was trained in {run.precision} and runs in {precision.value}: {precision.reason}")
    if run.plugins:
        notes.append(f"no code in a run's folder is run, so its plugins play no part here: {', '.join(run.plugins)}")
    return Models(run, placement, storage, with_base=with_base, keeps_both=keeps_both), notes
