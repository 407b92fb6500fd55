"""The trainer's arguments and the model, as the config and the plugins have them.

The arguments must be made first. Loading a model calls `PartialState()`, which would fix the back end and the timeout.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from transformers import set_seed

from recipes.compat.library_fields import import_config_class, library_fields
from recipes.compat.models import outside_deepspeed
from recipes.config.plugins import merge_arguments
from recipes.config.trl_settings import explaining_refusals
from recipes.core.errors import UserError, did_you_mean
from recipes.core.layout import ParallelLayout
from recipes.core.run import Run
from recipes.models import loading
from recipes.models.vocabulary import AddedTokens
from recipes.run_folder.folder import CHECKPOINTS
from recipes.terminal.console import say
from recipes.training.images import prepare_towers
from recipes.training.memory import note_stage

_DYNAMO_BACKEND = "ACCELERATE_DYNAMO_BACKEND"
_WHOLE_COPY = ParallelLayout("whole", "a copy on this rank's device")


def trainer_arguments(run: Run, **of_recipe: Any) -> Any:
    """Return the recipe's config class, such as `SFTConfig`, filled from `train.*`, the plugins and `of_recipe`.

    A plugin's argument replaces a default of ours, but must agree with the recipe and with what the command says.
    """
    settings = run.config.trainer_settings
    if run.config.speed == "auto":
        settings = _without_compiling(settings)
    of_command = {key: value for key, value in settings.items() if f"train.{key}" in run.config.given}

    of_plugins = {f"the plugin {name}": plugin.trainer_arguments(run) or {} for name, plugin in run.plugins.items()}
    _check_names(of_plugins, run.recipe.config_class)
    _tell_of_changed_settings(of_plugins, settings)
    fixed = _fixed_arguments(run) | of_recipe

    arguments = {"logging_nan_inf_filter": False, "disable_tqdm": True, "run_name": run.folder.name, **settings}
    if run.steps == 1:  # a warm-up begins at a rate of 0, so a run of one step would learn nothing
        arguments["warmup_steps"] = 0
    arguments |= merge_arguments({"the recipe": fixed, "the command": of_command, **of_plugins})
    arguments["push_to_hub"] = False  # the trainer would upload its whole folder, so the pipeline uploads model/
    with explaining_refusals():
        return import_config_class(run.recipe.config_class)(**arguments)


def adapted_model(run: Run) -> torch.nn.Module:
    """Load the base model, and return it as the plugins have changed it for training, such as with an adapter."""
    model = load_model(run)
    note_stage("loaded")
    _add_stop_token(model, run.data.stop_token_id)

    set_seed(run.config.train.seed)  # so that an adapter starts the same on every rank and device
    for plugin in run.plugins.values():
        model = plugin.adapt_model(model, run)
        if not isinstance(model, torch.nn.Module):
            raise UserError(f"{type(plugin).__name__}.adapt_model returned {model!r}. End it with `return model`.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("no parameter is trainable, so nothing could be learnt. Check the adapter and the plugins.")

    if run.model.vision != "dropped":
        prepare_towers(model)
    return model


def load_model(run: Run) -> torch.nn.Module:
    """Load the base model where the plugins put it, with embeddings for any tokens that the run adds."""
    of_config = {"revision": run.model.revision, "trust_remote_code": run.config.model.trust_remote_code}
    of_plugins = {f"the plugin {name}": plugin.model_arguments(run) or {} for name, plugin in run.plugins.items()}
    with explaining_refusals():
        model = loading.load_model(run.model, **merge_arguments({"the config": of_config, **of_plugins}))
    AddedTokens(run.data.tokenizer, run.data.added_token_ids, run.data.stop_token_id).grow_embeddings(model)
    return model


def load_frozen_copy(run: Run) -> torch.nn.Module:
    """Load the base model once more, frozen and whole on this rank. No layout shards it."""
    if not run.plan.layout.spans_devices:
        run = replace(run, plan=replace(run.plan, layout=_WHOLE_COPY))
    with outside_deepspeed():
        return load_model(run).eval().requires_grad_(False)


def load_reference(run: Run) -> torch.nn.Module | None:
    """Load a frozen copy to serve as the reference. Return None under an adapter, whose base weights serve as it."""
    if run.config.adapter.enabled:
        return None
    return load_frozen_copy(run)


def _fixed_arguments(run: Run) -> dict[str, Any]:
    """Return the trainer's arguments that follow from the run and its recipe, and that no one may set otherwise."""
    fixed: dict[str, Any] = {
        "output_dir": str(run.folder / CHECKPOINTS),
        "gradient_accumulation_steps": 1,  # a step's micro-batches are made by the loader
        "per_device_train_batch_size": run.config.train.batch_size,
        "save_on_each_node": not run.folder_is_shared,
    }
    if "max_length" in library_fields(run.recipe.config_class):  # rows were cut, and counted, when they were prepared
        fixed["max_length"] = None
    fixed.update(run.recipe.arguments(run.config))
    return fixed


def _without_compiling(settings: dict[str, Any]) -> dict[str, Any]:
    """Leave out `torch.compile`, which cannot trace the fast path, whether the settings or accelerate ask for it."""
    compiling = {key for key, value in settings.items() if key.startswith("torch_compile") and value}
    askers = [f"train.{key}" for key in sorted(compiling)]
    if os.environ.get(_DYNAMO_BACKEND, "no").lower() != "no":
        askers.append("accelerate's dynamo_backend")
        os.environ[_DYNAMO_BACKEND] = "NO"
    if askers:
        say(f"note: {askers[0]} gives way to the fast path, and nothing is compiled. To compile, add speed=off.")
    return {key: value for key, value in settings.items() if key not in compiling}


def _check_names(arguments_by_source: Mapping[str, Mapping[str, Any]], config_class: str | type) -> None:
    """Raise `UserError` if a plugin gives an argument that the config class does not have."""
    known = library_fields(config_class)
    for source, arguments in arguments_by_source.items():
        for name in arguments:
            if name not in known:
                raise UserError(f"{source} sets {name}, which the trainer does not take.{did_you_mean(name, known)}")


def _tell_of_changed_settings(arguments_by_source: Mapping[str, Mapping[str, Any]], settings: dict[str, Any]) -> None:
    """Print a note for each plugin that changes a setting, since the opening panel showed the config's values."""
    for source, arguments in arguments_by_source.items():
        changed = [f"{key}={value}" for key, value in arguments.items() if key in settings and settings[key] != value]
        if changed:
            say(f"note: {source} sets {', '.join(changed)}")


def _add_stop_token(model: torch.nn.Module, token: int) -> None:
    """Make the token that the rows' replies end on the first of those at which the model stops generating."""
    stops = model.generation_config.eos_token_id
    if stops is None:
        stops = []
    elif isinstance(stops, int):
        stops = [stops]
    model.generation_config.eos_token_id = list(dict.fromkeys([token, *stops]))
