"""Adds a LoRA or DoRA adapter, or continues an earlier run's."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recipes.config.trl_settings import explaining_refusals
from recipes.core.config import Config
from recipes.core.errors import UserError, did_you_mean
from recipes.core.plugin import Plugin
from recipes.core.run import Run
from recipes.core.trainer import PluginTrainer
from recipes.models.adapters import (
    ADAPTER_CONFIG,
    adapted_tower,
    checking_adapter_fits,
    is_tied,
    loadable_adapter,
    lora_arguments,
    lora_config,
    matches_module_names,
    tied_layer_to_train,
    vocabulary_layers,
)
from recipes.models.experts import adapting_packed_experts
from recipes.run_folder.finished_run import adapter_config, reading_saved_files
from recipes.run_folder.folder import CHECKPOINTS
from recipes.terminal.console import command_line, say, warn

if TYPE_CHECKING:
    from torch import Tensor, nn

_WHOLE = "modules_to_save"  # PEFT's setting for layers that are trained whole
_ROWS = "trainable_token_indices"  # and the one for rows of the embeddings that are trained
_KEYS_WITHOUT_AN_ADAPTER = ("adapter.name", "adapter.vision")


class AdapterPlugin(Plugin):
    def check(self, config: Config) -> Iterator[str]:
        """Yield the `adapter.*` settings that would have no effect or cannot be trained, each with its fix."""
        if not config.adapter.enabled:
            for key in sorted(config.given):
                if key.startswith("adapter.") and key not in _KEYS_WITHOUT_AN_ADAPTER:
                    yield f"{key} has no effect without an adapter. Leave it out, or use adapter=lora."
        elif str(config.adapter.start).startswith("pissa_niter"):
            yield "pissa_niter is random, so the saved adapter would load as another model. Use plain pissa."
        elif "lm_head" in config.adapter.target_modules:
            yield "TRL cannot train an adapter on lm_head. Move it to adapter.modules_to_save=[lm_head]."

    def adapt_model(self, model: nn.Module, run: Run) -> nn.Module:
        """Return the model with a new adapter, or with the earlier run's that this run continues."""
        if not run.config.adapter.enabled:
            return model
        from recipes.compat.adapters import expose_head_bias

        with adapting_packed_experts(model):
            if run.model.adapter:
                model = _with_earlier_adapter(model, run.model.adapter, run)
            else:
                model = _with_new_adapter(model, run)
        expose_head_bias(model)
        return model

    def attach(self, trainer: PluginTrainer, run: Run) -> None:
        """Have the trainer load a checkpoint's adapter through the host. PEFT would use GPU 0 in every rank."""
        from recipes.compat.patching import keeping_adapter_names

        if run.config.adapter.enabled:
            load = functools.partial(trainer.model.load_adapter, torch_device="cpu")
            trainer.model.load_adapter = keeping_adapter_names()(load)


def _with_new_adapter(model: nn.Module, run: Run) -> nn.Module:
    """Return the model wrapped by PEFT, with an adapter as the `adapter.*` settings describe it."""
    from peft import LoraConfig, get_peft_model

    adapter = run.config.adapter
    for key in ("target_modules", _WHOLE):
        _check_modules(model, key, getattr(adapter, key, None))
    with explaining_refusals():
        more = {"task_type": "CAUSAL_LM", **_settings_for_added_tokens(model, run)}
        if run.model.keeps_towers:  # its checkpoints have an adapter on every layer that PEFT itself chooses
            lora = LoraConfig(**lora_arguments(adapter) | more)
        else:
            lora = lora_config(model, adapter, **more)

        if adapter.reads_base_weights:
            return get_peft_model(model, lora, revision=run.model.revision)
        with _unrounded_start():
            return get_peft_model(model, lora, revision=run.model.revision)


def _with_earlier_adapter(model: nn.Module, folder: Path, run: Run) -> nn.Module:
    """Return the model wrapped by PEFT, with the adapter in this folder made trainable."""
    from peft import PeftModel

    from recipes.compat.adapters import loading_into_shards

    trained_whole = run.config.adapter.passed_on.get(_WHOLE) or ()
    if run.model.resized_to and not all(
        matches_module_names(layer, trained_whole) for layer in vocabulary_layers(model)
    ):
        export = command_line("export", f"run={run.config.model.name}")
        raise UserError(f"this adapter has resized embeddings that it does not train. Name the result of: {export}")

    with reading_saved_files(folder), ExitStack() as stack:
        files = folder
        if not _config_in_checkpoints(run).get(_ROWS):
            files = stack.enter_context(loadable_adapter(folder, lambda: model.get_input_embeddings().weight))
        earlier = adapter_config(files)
        earlier.lora_dropout = run.config.adapter.dropout
        tower = adapted_tower(getattr(model, "detached_towers", ()), files)
        if tower:
            warn(f"this run trains on text, so its adapter leaves out what {run.config.model.name} has for {tower}.")
        with checking_adapter_fits(folder), loading_into_shards(model):
            return PeftModel.from_pretrained(model, str(files), config=earlier, is_trainable=True, torch_device="cpu")


def _settings_for_added_tokens(model: nn.Module, run: Run) -> dict[str, Any]:
    """Return PEFT's settings that train the added tokens' rows of the embeddings and the head.

    A layer that is trained whole needs no such setting.
    """
    adapter = run.config.adapter
    if not run.data.added_token_ids:
        return {}
    if adapter.passed_on.get(_ROWS):
        raise UserError(f"the run adds tokens, so it sets adapter.{_ROWS} itself. Name yours in model.add_tokens.")
    layers = vocabulary_layers(model)
    if isinstance(adapter.target_modules, list) and matches_module_names(layers[0], adapter.target_modules):
        name = layers[0].rpartition(".")[2]
        raise UserError(
            f"PEFT cannot train added tokens, or a new end token, under an adapter on {name}. "
            f"Take that out of adapter.target_modules. To train all of it, add 'adapter.{_WHOLE}=[{name}]'."
        )

    trained_whole = list(adapter.passed_on.get(_WHOLE) or ())
    twin = tied_layer_to_train(model, trained_whole)
    if twin and _config_in_checkpoints(run).get(_WHOLE) != trained_whole:
        say(f"note: {' and '.join(layers)} are tied and have added tokens, so both are trained whole")
        trained_whole += twin

    if is_tied(model):  # PEFT gives the head the rows of the embeddings
        layers = layers[:1]
    rows = {layer: list(run.data.added_token_ids) for layer in layers if not matches_module_names(layer, trained_whole)}
    return {_WHOLE: trained_whole or None, _ROWS: rows or None}


def _config_in_checkpoints(run: Run) -> dict[str, Any]:
    """Return the adapter's config in the run's checkpoints, or nothing. A continued run's adapter must match it."""
    for file in (run.folder / CHECKPOINTS).glob(f"checkpoint-*/{ADAPTER_CONFIG}"):
        with suppress(OSError, ValueError):  # a damaged one is passed over
            return json.loads(file.read_bytes())
    return {}


@contextmanager
def _unrounded_start() -> Iterator[None]:
    """Give an adapter that is made in this block its first values back, as they were before PEFT rounded them.

    PEFT rounds a new adapter to the base weights' type, so its start would depend on how those were loaded.
    """
    from torch.nn.modules.module import register_module_parameter_registration_hook

    first_values: dict[tuple[nn.Module, str], Tensor] = {}

    def note(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        first_values.setdefault((module, name), parameter.data)  # it is filled in place, and replaced when rounded

    with register_module_parameter_registration_hook(note):
        yield
    for (module, name), first in first_values.items():
        parameter = getattr(module, name)
        if parameter.requires_grad and (first.dtype, first.shape) == (parameter.dtype, parameter.shape):
            parameter.data = first.to(parameter.device)


def _check_modules(model: nn.Module, key: str, wanted: object) -> None:
    """Raise `UserError` if a setting names a module that the model lacks. PEFT would, only if none of them matched."""
    if isinstance(wanted, str) and wanted.isidentifier():  # PEFT would take it for a pattern over whole paths
        raise UserError(f"adapter.{key} takes a list: 'adapter.{key}=[{wanted}]'")
    if not isinstance(wanted, list):
        return
    names = [name for name, module in model.named_modules()]
    layers = sorted({name.rpartition(".")[2] for name, module in model.named_modules() if hasattr(module, "weight")})
    for target in wanted:
        # PEFT itself finds the experts' projections, which are parameters rather than modules.
        if not any(f".{name}".endswith(f".{target}") or name.endswith(".experts") for name in names):
            hint = did_you_mean(str(target), layers)
            raise UserError(f"adapter.{key} names {target}, which the model lacks.{hint} It has {', '.join(layers)}.")
