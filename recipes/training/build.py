"""The trainer's arguments and the model, as the config and the plugins have them. The arguments must come first."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from transformers import set_seed

from recipes.compat.adapters import expose_head_bias
from recipes.compat.library_fields import imported, library_fields
from recipes.compat.models import outside_deepspeed
from recipes.config.plugins import merge_arguments
from recipes.config.reference import NEUTRAL_INITS
from recipes.config.trl_settings import explaining_refusals
from recipes.core.config import AdapterConfig
from recipes.core.errors import UserError, did_you_mean
from recipes.core.layout import ParallelLayout
from recipes.core.run import Run
from recipes.models import loading
from recipes.models.vocabulary import AddedTokens
from recipes.run_folder.folder import CHECKPOINTS
from recipes.run_folder.stored_adapter import with_adapter
from recipes.terminal.console import say
from recipes.training.images import prepare_towers
from recipes.training.memory import note_stage

_DYNAMO_BACKEND = "ACCELERATE_DYNAMO_BACKEND"


def trainer_arguments(run: Run, **of_recipe: Any) -> Any:
    """A plugin's argument replaces a default of ours, but must agree with what the command itself says."""
    settings = run.config.trainer_settings
    if run.config.speed == "auto":
        settings = _without_compiling(settings)
    of_plugins = {f"the plugin {name}": plugin.trainer_arguments(run) or {} for name, plugin in run.plugins.items()}
    _check_names(of_plugins, run.recipe.config_class)
    fixed = {
        "output_dir": str(run.folder / CHECKPOINTS),
        "gradient_accumulation_steps": 1,  # a step's micro-batches are made by the loader
        "per_device_train_batch_size": run.config.train.batch_size,
        "save_on_each_node": not run.folder_is_shared,
        **run.recipe.arguments(run.config),
        **of_recipe,
    }
    if "max_length" in library_fields(run.recipe.config_class):  # rows were cut, and counted, when they were prepared
        fixed.setdefault("max_length", None)
    given = {key: value for key, value in settings.items() if f"train.{key}" in run.config.given}
    defaults = {"logging_nan_inf_filter": False, "disable_tqdm": True, "run_name": run.folder.name}
    for source, arguments in of_plugins.items():  # the opening panel showed the config's values
        if changed := [f"{key}={value}" for key, value in arguments.items() if settings.get(key, value) != value]:
            say(f"note: {source} sets {', '.join(changed)}")
    if run.steps == 1:  # a warm-up begins at a rate of 0, so a run of one step would learn nothing
        settings["warmup_steps"] = 0
    merged = merge_arguments({"the recipe": fixed, "the command": given, **of_plugins})
    never_pushes = {"push_to_hub": False}  # the trainer would upload its whole folder, so the pipeline uploads model/
    with explaining_refusals():
        return imported(run.recipe.config_class)(**defaults | settings | merged | never_pushes)


def load_model(run: Run) -> torch.nn.Module:
    """The base model, on this rank's device."""
    fixed = {"revision": run.model.revision, "trust_remote_code": run.config.model.trust_remote_code}
    of_plugins = {f"the plugin {name}": plugin.model_arguments(run) or {} for name, plugin in run.plugins.items()}
    with explaining_refusals():
        model = loading.load_model(run.model, **merge_arguments({"the config": fixed, **of_plugins}))
    AddedTokens(run.data.tokenizer, run.data.added_token_ids, run.data.stop_token_id).grow_embeddings(model)
    return model


def load_reference(run: Run) -> torch.nn.Module:
    """A frozen copy, which no layout shards."""
    with outside_deepspeed():
        return load_model(_whole_on_each_rank(run)).eval().requires_grad_(False)


def load_teacher(run: Run, student: Any) -> torch.nn.Module:
    """On this rank's own device. Its head is cut or filled to the student's, as a family pads them unequally."""
    assert run.teacher
    source, quantizer, frozen = run.teacher.model, run.teacher.quantizer, AdapterConfig(name="lora")
    plan, data = replace(run.plan, quantizer=quantizer), replace(run.data, added_token_ids=())
    model = load_reference(
        replace(run, model=source, plan=plan, data=data, config=run.config.model_copy(update={"adapter": frozen}))
    )
    known, size = (one.config.get_text_config().vocab_size for one in (model, student))
    with outside_deepspeed():
        if known != size:
            model.resize_token_embeddings(size, mean_resizing=False)
            head = model.get_output_embeddings().weight.data
            head[known:] = head[:known].mean(0)
        quantizer.mend(model, under_dora=bool(source.adapter))
        teacher = with_adapter(model, source.adapter)
    expose_head_bias(teacher)
    return teacher.eval().requires_grad_(False)


def settle_reference_adapter(run: Run, model: Any, *, is_needed: bool = True) -> None:
    """TRL freezes a copy of the adapter as the reference. For a new adapter, turning it off is the same and faster."""
    if "ref" not in getattr(model, "peft_config", ()):
        return
    if not is_needed or (run.model.adapter is None and run.config.adapter.start in NEUTRAL_INITS):
        model.delete_adapter("ref")
        return
    for name, weight in model.named_parameters():  # its copy misses what belongs to the embeddings
        if name.endswith(".default"):
            model.get_parameter(f"{name.removesuffix('default')}ref").data.copy_(weight.data)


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


def _whole_on_each_rank(run: Run) -> Run:
    alone = ParallelLayout("whole", "a copy on this rank's device")
    return run if run.plan.layout.spans_devices else replace(run, plan=replace(run.plan, layout=alone))


def adapted_model(run: Run) -> torch.nn.Module:
    """The model to train."""
    model = load_model(run)
    note_stage("loaded")
    stops = model.generation_config.eos_token_id
    stops = [] if stops is None else [stops] if isinstance(stops, int) else stops
    model.generation_config.eos_token_id = list(dict.fromkeys([run.data.stop_token_id, *stops]))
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


def _check_names(contributions: Mapping[str, Mapping[str, Any]], config_class: str | type) -> None:
    known = library_fields(config_class)
    for source, arguments in contributions.items():
        if unknown := [name for name in arguments if name not in known]:
            raise UserError(
                f"{source} sets {unknown[0]}, which the trainer does not take.{did_you_mean(unknown[0], known)}"
            )
