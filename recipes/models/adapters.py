"""Which layers an adapter trains whole, and its files in a form that PEFT can load."""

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

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_INSIDE, _ROWS = ".token_adapter.base_layer", ".token_adapter.trainable_tokens_delta"


def lora_arguments(adapter: AdapterConfig) -> dict[str, Any]:
    """Under `LoraConfig`'s names."""
    shape = {"r": adapter.r, "lora_alpha": adapter.alpha, "target_modules": adapter.target_modules}
    return adapter.passed_on | shape | {"lora_dropout": adapter.dropout, "use_dora": adapter.name == "dora"}


def routers_of(model: nn.Module) -> list[str]:
    """The modules that choose among experts."""
    return [
        f"{prefix}.{name}"
        for prefix, block in model.named_modules()
        if any("expert" in f"{name}{type(child).__name__}".lower() for name, child in block.named_children())
        for name, _ in block.named_children()
        if name in ("router", "gate")
    ]


def lora_config(model: nn.Module, adapter: AdapterConfig, **more: Any) -> Any:
    from peft import LoraConfig

    from recipes.compat.adapters import leave_routers

    lora = LoraConfig(**lora_arguments(adapter) | _spared(model, adapter) | more)
    _add_towers(lora, model)
    if adapter.target_modules == "all-linear" and "target_parameters" not in adapter.passed_on:
        leave_routers(lora, model)
    return lora


def _add_towers(lora: Any, model: nn.Module) -> None:
    """Every linear layer of an attached tower, whatever is named for the text. One that has none is trained whole."""
    from torch.nn import Linear

    for tower in attached_towers(model):
        layers = [
            name for name, one in model.get_submodule(tower).named_modules(prefix=tower) if isinstance(one, Linear)
        ]
        if not layers:
            lora.modules_to_save = [*(lora.modules_to_save or ()), tower.rpartition(".")[2]]
        elif not isinstance(lora.target_modules, str):
            lora.target_modules |= set(layers)
        elif lora.target_modules != "all-linear":
            lora.target_modules = "|".join([lora.target_modules, *map(re.escape, layers)])


def adapted_tower(towers: Iterable[str], folder: Path) -> str | None:
    """The first release's runs have an adapter there too, which text has left at zero."""
    from safetensors import safe_open

    names = {tower.rpartition(".")[2] for tower in towers}
    with safe_open(folder / ADAPTER_WEIGHTS, "pt") as stored:
        learnt = (key for key in stored.keys() if "lora_A" not in key and names & {*key.split(".")})  # noqa: SIM118
        return next((min(names & {*key.split(".")}) for key in learnt if stored.get_tensor(key).any()), None)


def _spared(model: nn.Module, adapter: AdapterConfig) -> dict[str, Any]:
    """What `LoraConfig` must exclude: a wrapper's towers; and, unless they are named, routers and Mamba's output.

    Mamba's kernels read that layer's weight without calling it, so they would pass its adapter by. And PEFT takes a
    grouped linear layer for a plain one.
    """
    of_mamba = [f"{name}.out_proj" for name, module in model.named_modules() if is_mamba(module)]
    grouped = [name for name, module in model.named_modules() if type(module).__name__.endswith("GroupedLinear")]
    unnamed = routers_of(model) + of_mamba + grouped if adapter.target_modules == "all-linear" else []
    patterns = sorted({re.sub(r"\d+(?=\\\.)", r"\\d+", re.escape(name)) for name in (*towers_of(model), *unnamed)})
    if not patterns:
        return {}
    asked = adapter.passed_on.get("exclude_modules") or []
    own = [asked] if isinstance(asked, str) else [rf"(.*\.)?{re.escape(name)}" for name in asked]
    return {"exclude_modules": "|".join([*own, rf"({'|'.join(patterns)})(\..*)?"])}


@contextmanager
def loading_whole(folder: Path) -> Iterator[None]:
    """Around `PeftModel.from_pretrained`, which only warns where it finds no values for a layer's adapter."""
    from recipes.compat.patching import keeping_adapter_names

    fix = f"Check its {ADAPTER_CONFIG}, and that this is the model that it was made for."
    with warnings.catch_warnings(), keeping_adapter_names():
        warnings.filterwarnings("error", ".*missing adapter keys")
        try:
            yield
        except UserWarning as warning:
            lacking = re.search(r"base_model\.model\.([\w.]+?)\.lora", str(warning))
            raise UserError(f"{folder} has no values for {lacking[1] if lacking else 'some layers'}. {fix}") from None
        except RuntimeError as error:
            if not (misfit := re.search(r"size mismatch for (?:base_model\.model\.)?(\S+):", str(error))):
                raise
            raise UserError(f"{folder} does not fit the model: {misfit[1]} has another shape. {fix}") from None


def vocabulary_layers(model: nn.Module) -> list[str]:
    """The names of the embeddings and of the head."""
    names = {module: name for name, module in model.named_modules()}
    return [names[model.get_input_embeddings()], names[model.get_output_embeddings()]]


def is_tied(model: nn.Module) -> bool:
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def is_among(layer: str, modules: Sequence[str]) -> bool:
    """As PEFT matches a list of names."""
    return any(f".{layer}".endswith(f".{module}") for module in modules)


def tied_twin(model: nn.Module, whole: Sequence[str]) -> list[str]:
    """The layer that added tokens need trained whole as well, if it is tied to one that is.

    PEFT cannot load an adapter that has the whole of a tied head and only some rows of the embeddings.
    """
    others = [layer for layer in vocabulary_layers(model) if not is_among(layer, whole)]
    return others if is_tied(model) and len(others) == 1 else []


@contextmanager
def loadable(folder: Path, embeddings: Callable[[], Tensor]) -> Iterator[Path]:
    """The folder itself, unless it has the adapter that PEFT cannot load, as the first release could write it.

    Then a copy that computes the same with two whole layers. `embeddings` gives the base model's, grown to size.
    """
    from safetensors import safe_open
    from safetensors.torch import load_file, save_file

    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    with safe_open(folder / ADAPTER_WEIGHTS, "pt") as stored:
        keys = stored.keys()
    head = next((key.partition(_INSIDE)[0] for key in keys if _INSIDE in key), None)
    if not (head and config["modules_to_save"]):
        yield folder
        return
    weights = {key.replace(_INSIDE, ""): value for key, value in load_file(folder / ADAPTER_WEIGHTS).items()}
    ((layer, ids),) = config["trainable_token_indices"].items()
    (of_rows,) = (key for key in keys if key.endswith(_ROWS))
    rows, of_embeddings = weights.pop(of_rows), of_rows.replace(_ROWS, ".weight")
    weights[of_embeddings] = embeddings().detach().to("cpu", rows.dtype, copy=True)
    for name in (of_embeddings, f"{head}.weight"):
        weights[name][ids] = rows
    config |= {"modules_to_save": [*config["modules_to_save"], layer], "trainable_token_indices": None}
    with tempfile.TemporaryDirectory(prefix="tunewright-") as copy:
        save_file(weights, Path(copy, ADAPTER_WEIGHTS), metadata={"format": "pt"})
        Path(copy, ADAPTER_CONFIG).write_text(json.dumps(config), encoding="utf-8")
        yield Path(copy)
