"""Chooses the layers that a LoRA adapter trains, and makes an adapter's files loadable by PEFT."""

from __future__ import annotations

import json
import re
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recipes.core.config import AdapterConfig
from recipes.core.errors import UserError
from recipes.models.mixers import is_mamba
from recipes.models.towers import attached_towers, towers_of

if TYPE_CHECKING:
    from torch import Tensor, nn

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# PEFT's names for the two parts of a layer of which only some tokens' rows are trained.
_TOKEN_ADAPTER_BASE = ".token_adapter.base_layer"
_TOKEN_ADAPTER_ROWS = ".token_adapter.trainable_tokens_delta"


def lora_arguments(adapter: AdapterConfig) -> dict[str, Any]:
    """Return the adapter's settings as keyword arguments for PEFT's `LoraConfig`."""
    return adapter.passed_on | {
        "r": adapter.r,
        "lora_alpha": adapter.alpha,
        "target_modules": adapter.target_modules,
        "lora_dropout": adapter.dropout,
        "use_dora": adapter.name == "dora",
    }


def lora_config(model: nn.Module, adapter: AdapterConfig, **overrides: Any) -> Any:
    """Return the `LoraConfig` for this model. It skips layers that must not be adapted, and adds attached towers."""
    from peft import LoraConfig

    from recipes.compat.adapters import exclude_routers

    arguments = lora_arguments(adapter)
    excluded = _modules_to_exclude(model, adapter)
    if excluded:
        arguments["exclude_modules"] = _exclusion_pattern(excluded, adapter.passed_on.get("exclude_modules") or [])
    lora = LoraConfig(**arguments | overrides)

    _target_attached_towers(lora, model)
    if adapter.target_modules == "all-linear" and "target_parameters" not in adapter.passed_on:
        exclude_routers(lora, model)
    return lora


def _modules_to_exclude(model: nn.Module, adapter: AdapterConfig) -> list[str]:
    """Return the names of the modules that get no adapter.

    These are a multimodal model's towers. Under "all-linear" they are also the routers of experts; Mamba's output
    layers, whose weights its kernels read without calling the layer, and so would bypass an adapter; and grouped linear
    layers, which PEFT mistakes for plain ones.
    """
    excluded = list(towers_of(model))
    if adapter.target_modules != "all-linear":
        return excluded

    excluded += _routers_of(model)
    for name, module in model.named_modules():
        if is_mamba(module):
            excluded.append(f"{name}.out_proj")
        if type(module).__name__.endswith("GroupedLinear"):
            excluded.append(name)
    return excluded


def _routers_of(model: nn.Module) -> list[str]:
    """Return the names of the modules that choose among experts: each `router` or `gate` that has experts beside it."""
    routers = []
    for path, block in model.named_modules():
        children = dict(block.named_children())
        if any("expert" in f"{name}{type(child).__name__}".lower() for name, child in children.items()):
            routers += [f"{path}.{name}" for name in children if name in ("router", "gate")]
    return routers


def _exclusion_pattern(modules: list[str], users_own: str | Sequence[str]) -> str:
    """Return a regular expression for `exclude_modules` that matches `modules`, all inside them, and `users_own`.

    `users_own` is the user's `exclude_modules`: a regular expression, or a list of the endings of modules' names.
    """
    # Each layer number becomes \d+, so that all layers share one pattern.
    patterns = sorted({re.sub(r"\d+(?=\\\.)", r"\\d+", re.escape(name)) for name in modules})
    ours = rf"({'|'.join(patterns)})(\..*)?"
    if isinstance(users_own, str):
        return f"{users_own}|{ours}"
    theirs = [rf"(.*\.)?{re.escape(name)}" for name in users_own]
    return "|".join([*theirs, ours])


def _target_attached_towers(lora: Any, model: nn.Module) -> None:
    """Add every linear layer of each attached tower to the `LoraConfig`, whichever layers it names for the text.

    A tower that has no linear layer is trained whole.
    """
    from torch.nn import Linear

    for tower in attached_towers(model):
        modules = model.get_submodule(tower).named_modules(prefix=tower)
        layers = [name for name, module in modules if isinstance(module, Linear)]
        if not layers:
            lora.modules_to_save = [*(lora.modules_to_save or ()), _last_name(tower)]
        elif not isinstance(lora.target_modules, str):
            lora.target_modules |= set(layers)
        elif lora.target_modules != "all-linear":  # a regular expression
            lora.target_modules = "|".join([lora.target_modules, *map(re.escape, layers)])


def _last_name(module_path: str) -> str:
    """Return "c" for "a.b.c"."""
    return module_path.rpartition(".")[2]


def adapted_tower(towers: Iterable[str], folder: Path) -> str | None:
    """Return the last name of one of `towers` that the adapter in `folder` has trained, or None if it trained none.

    The values decide, because the first release's runs have an adapter on the towers too, which text has left at zero.
    """
    from safetensors import safe_open

    tower_names = {_last_name(tower) for tower in towers}
    with safe_open(folder / ADAPTER_WEIGHTS, "pt") as stored:
        for key in stored.keys():  # noqa: SIM118
            if "lora_A" in key:  # it starts with random values, so it shows nothing
                continue
            towers_in_key = tower_names.intersection(key.split("."))
            if towers_in_key and stored.get_tensor(key).any():
                return min(towers_in_key)
    return None


@contextmanager
def checking_adapter_fits(folder: Path) -> Iterator[None]:
    """Wrap `PeftModel.from_pretrained`, and raise a `UserError` if the adapter in `folder` does not fit the model.

    PEFT itself only warns when it finds no values for a layer's adapter.
    """
    from recipes.compat.patching import keeping_adapter_names

    fix = f"Check its {ADAPTER_CONFIG}, and that this is the model that it was made for."
    with warnings.catch_warnings(), keeping_adapter_names():
        warnings.filterwarnings("error", ".*missing adapter keys")
        try:
            yield
        except UserWarning as warning:
            missing = re.search(r"base_model\.model\.([\w.]+?)\.lora", str(warning))
            layer = missing[1] if missing else "some layers"
            raise UserError(f"{folder} has no values for {layer}. {fix}") from None
        except RuntimeError as error:
            mismatch = re.search(r"size mismatch for (?:base_model\.model\.)?(\S+):", str(error))
            if not mismatch:
                raise
            raise UserError(f"{folder} does not fit the model: {mismatch[1]} has another shape. {fix}") from None


def vocabulary_layers(model: nn.Module) -> list[str]:
    """Return the names of the input embeddings and of the output head, in that order."""
    names = {module: name for name, module in model.named_modules()}
    return [names[model.get_input_embeddings()], names[model.get_output_embeddings()]]


def is_tied(model: nn.Module) -> bool:
    """Return whether the output head shares its weight with the input embeddings."""
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def matches_module_names(layer: str, modules: Sequence[str]) -> bool:
    """Return whether a layer's full name is or ends with one of `modules`, as PEFT matches a list of names."""
    return any(f".{layer}".endswith(f".{module}") for module in modules)


def tied_layer_to_train(model: nn.Module, whole: Sequence[str]) -> list[str]:
    """If `whole` names just one of the tied embeddings and head, return the other's name in a list. Else return [].

    `whole` lists the modules that are trained in full. With added tokens, the other layer must be trained in full too,
    because PEFT cannot load an adapter that has the whole of a tied head and only some rows of the embeddings.
    """
    others = [layer for layer in vocabulary_layers(model) if not matches_module_names(layer, whole)]
    if is_tied(model) and len(others) == 1:
        return others
    return []


@contextmanager
def loadable_adapter(folder: Path, embeddings: Callable[[], Tensor]) -> Iterator[Path]:
    """Yield a folder from which PEFT can load the adapter in `folder`. That is nearly always `folder` itself.

    The first release could write an adapter with the whole of a tied head and only some rows of the embeddings, which
    PEFT cannot load. For such an adapter, yield a temporary copy that computes the same with two whole layers.
    `embeddings` returns the base model's input embeddings, already grown for any added tokens.
    """
    from safetensors import safe_open
    from safetensors.torch import save_file

    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    with safe_open(folder / ADAPTER_WEIGHTS, "pt") as stored:
        keys = stored.keys()
    head = next((key.partition(_TOKEN_ADAPTER_BASE)[0] for key in keys if _TOKEN_ADAPTER_BASE in key), None)
    if not head or not config["modules_to_save"]:
        yield folder
        return

    ((embedding_layer, token_ids),) = config["trainable_token_indices"].items()
    weights = _weights_with_whole_layers(folder, head, token_ids, embeddings)
    config["modules_to_save"].append(embedding_layer)
    config["trainable_token_indices"] = None
    with tempfile.TemporaryDirectory(prefix="tunewright-") as copy:
        save_file(weights, Path(copy, ADAPTER_WEIGHTS), metadata={"format": "pt"})
        Path(copy, ADAPTER_CONFIG).write_text(json.dumps(config), encoding="utf-8")
        yield Path(copy)


def _weights_with_whole_layers(
    folder: Path, head: str, token_ids: list[int], embeddings: Callable[[], Tensor]
) -> dict[str, Tensor]:
    """Return the adapter's weights with whole embeddings and a whole `head`, each with the trained rows written in."""
    from safetensors.torch import load_file

    stored = load_file(folder / ADAPTER_WEIGHTS)
    weights = {key.replace(_TOKEN_ADAPTER_BASE, ""): value for key, value in stored.items()}
    (rows_key,) = (key for key in stored if key.endswith(_TOKEN_ADAPTER_ROWS))
    trained_rows = weights.pop(rows_key)

    embeddings_key = rows_key.replace(_TOKEN_ADAPTER_ROWS, ".weight")
    weights[embeddings_key] = embeddings().detach().to("cpu", trained_rows.dtype, copy=True)
    weights[embeddings_key][token_ids] = trained_rows
    weights[f"{head}.weight"][token_ids] = trained_rows
    return weights
