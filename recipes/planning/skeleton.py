"""A model on the meta device, where its tensors have shapes but take no memory.

Only one layer of each kind is kept, with the number that it stands for. The adapter is PEFT's own.
"""

from __future__ import annotations

import copy
import functools
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from recipes.compat.models import layer_classes, quantizable_layers, stored_quantization
from recipes.core.config import AdapterConfig
from recipes.core.errors import UserError
from recipes.models.adapters import lora_config, tied_twin
from recipes.models.experts import stacks_of
from recipes.models.hub import cache_only

# With these, an adapter may differ between layers that are alike.
_BY_LAYER = {"layers_to_transform", "rank_pattern", "alpha_pattern", "exclude_modules", "layer_replication"}
_NOT_ON_EXPERTS = (
    "an adapter on this model's experts takes neither DoRA nor dropout, nor a start such as PiSSA. Leave those out, "
    "or adapt the attention alone: 'adapter.target_modules=[q_proj,k_proj,v_proj,o_proj]'"
)


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    times: int
    is_trained: bool
    is_quantizable: bool
    is_stack: bool  # of experts
    is_in_layer: bool
    is_embedding: bool

    @property
    def size(self) -> int:
        return torch.Size(self.shape).numel()


class Skeleton:
    def __init__(self, whole: nn.Module, adapter: AdapterConfig, *, adds_tokens: bool = False) -> None:
        kinds = layer_classes(whole)
        lists = [module for module in whole.modules() if isinstance(module, nn.ModuleList) and len(module)]
        stack = max((one for one in lists if type(one[0]).__name__ in kinds or not kinds), key=len)
        names = adapter.target_modules if isinstance(adapter.target_modules, list) else [adapter.target_modules]
        differs = not _BY_LAYER.isdisjoint(adapter.passed_on) or any(map(str.isdigit, "".join(names)))
        first_alike: dict[object, str] = {}
        # For each layer, the number of the one that stands for it.
        self.order = [
            first_alike.setdefault(number if differs else _kind(layer), number)
            for number, layer in stack.named_children()
        ]
        counts = Counter(self.order)
        spared = {id(layer): None for number, layer in stack.named_children() if number not in counts}
        self.model = copy.deepcopy(whole, memo := dict[int, Any](spared))
        self.stack = memo[id(stack)]
        self.stack._modules = {number: self.stack._modules[number] for number in counts}
        self.layers: dict[nn.Module, int] = {self.stack._modules[number]: count for number, count in counts.items()}
        self.depth, self.config = len(stack), self.model.config.get_text_config()
        listed = stored_quantization(whole.config).get("llm_int8_skip_modules") or ()
        self._quantizable = {id(layer.weight) for _, layer in quantizable_layers(self.model, listed)}
        if adapter.enabled:
            with cache_only():  # PEFT imports bitsandbytes, which would ask the hub for a kernel
                _add_adapter(self.model, adapter, adds_tokens)

    @functools.cached_property
    def weights(self) -> list[Weight]:
        times = {id(weight): count for layer, count in self.layers.items() for weight in layer.parameters()}
        embeddings = {id(module.weight) for module in self.model.modules() if isinstance(module, nn.Embedding)}
        stacks = set(map(id, stacks_of(self.model).values()))
        return [
            Weight(
                tuple(one.shape),
                times.get(id(one), 1),
                one.requires_grad,
                id(one) in self._quantizable,
                id(one) in stacks,
                id(one) in times,
                id(one) in embeddings,
            )
            for one in self.model.parameters()
        ]

    @functools.cached_property
    def adapted(self) -> tuple[list[str], list[str]]:
        """The names of the linear layers that have an adapter, and of the stacks of experts."""
        wrappers = [(name, module) for name, module in self.model.named_modules() if hasattr(module, "lora_A")]
        stacks = {module.parameter_name for _, module in wrappers if hasattr(module, "parameter_name")}
        layers = (name.rpartition(".")[2] for name, module in wrappers if not hasattr(module, "parameter_name"))
        return list(dict.fromkeys(layers)), sorted(stacks)


def _kind(layer: nn.Module) -> object:
    switches = (value for module in layer.modules() for value in vars(module).values() if isinstance(value, bool))
    return *switches, *((name, weight.shape) for name, weight in layer.named_parameters())


def _add_adapter(model: nn.Module, adapter: AdapterConfig, adds_tokens: bool) -> None:
    from peft import inject_adapter_in_model

    lora = lora_config(model, adapter, init_lora_weights=True)
    if adds_tokens and isinstance(lora.modules_to_save, list):
        lora.modules_to_save = lora.modules_to_save + tied_twin(model, lora.modules_to_save)
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        try:
            inject_adapter_in_model(lora, model)
        except ValueError as error:
            if "ParamWrapper does not work with" not in str(error):
                raise
            raise UserError(_NOT_ON_EXPERTS) from error
    if adapter.reads_base_weights and any(hasattr(module, "parameter_name") for module in model.modules()):
        raise UserError(_NOT_ON_EXPERTS)
