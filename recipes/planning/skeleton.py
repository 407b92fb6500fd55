"""A reduced model on the meta device, where its tensors have shapes but take no memory."""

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
from recipes.models.adapters import lora_config, tied_layer_to_train
from recipes.models.experts import stacks_of
from recipes.models.hub import cache_only

# With these options of PEFT, an adapter may differ between layers that are otherwise alike.
_PER_LAYER_OPTIONS = {"layers_to_transform", "rank_pattern", "alpha_pattern", "exclude_modules", "layer_replication"}
_UNSUPPORTED_ON_EXPERTS = (
    "an adapter on this model's experts takes neither DoRA nor dropout, nor a start such as PiSSA. Leave those out, "
    "or adapt the attention alone: 'adapter.target_modules=[q_proj,k_proj,v_proj,o_proj]'"
)


@dataclass(frozen=True)
class Weight:
    """One parameter of a skeleton."""

    shape: tuple[int, ...]
    count: int = 1  # how many such parameters the whole model has
    is_trained: bool = False
    is_quantizable: bool = False
    is_expert_stack: bool = False  # one matrix for each expert of a layer
    is_in_layer: bool = False
    is_embedding: bool = False

    @property
    def size(self) -> int:
        """Return the number of values in one instance of the weight."""
        return torch.Size(self.shape).numel()


class Skeleton:
    """A copy of a meta model that keeps only one layer of each kind, with the run's adapter added by PEFT itself.

    A layer that is kept is the representative of all the layers that are like it.
    """

    def __init__(self, meta_model: nn.Module, adapter: AdapterConfig, *, adds_tokens: bool = False) -> None:
        all_layers = _decoder_layers(meta_model)
        self.depth = len(all_layers)
        self.representatives = _representatives(all_layers, adapter)
        counts = Counter(self.representatives)

        # deepcopy takes what its memo has for copied already, so the other layers become None and cost no time.
        memo: dict[int, Any] = {id(layer): None for name, layer in all_layers.named_children() if name not in counts}
        self.model = copy.deepcopy(meta_model, memo)
        self.config = self.model.config.get_text_config()
        self.layer_list = memo[id(all_layers)]
        kept_layers = {name: self.layer_list._modules[name] for name in counts}
        self.layer_list._modules = kept_layers
        self.layer_counts: dict[nn.Module, int] = {kept_layers[name]: count for name, count in counts.items()}

        unquantized_names = stored_quantization(meta_model.config).get("llm_int8_skip_modules") or ()
        self._quantizable_ids = {id(layer.weight) for _, layer in quantizable_layers(self.model, unquantized_names)}
        if adapter.enabled:
            with cache_only():  # PEFT imports bitsandbytes, which would ask the hub for a kernel
                _add_adapter(self.model, adapter, adds_tokens)

    @functools.cached_property
    def weights(self) -> list[Weight]:
        """Return a description of each of the skeleton's parameters, the adapter's included."""
        counts_in_layers = {}
        for layer, count in self.layer_counts.items():
            for parameter in layer.parameters():
                counts_in_layers[id(parameter)] = count
        embedding_ids = {id(module.weight) for module in self.model.modules() if isinstance(module, nn.Embedding)}
        stack_ids = {id(stack) for stack in stacks_of(self.model).values()}

        return [
            Weight(
                shape=tuple(parameter.shape),
                count=counts_in_layers.get(id(parameter), 1),
                is_trained=parameter.requires_grad,
                is_quantizable=id(parameter) in self._quantizable_ids,
                is_expert_stack=id(parameter) in stack_ids,
                is_in_layer=id(parameter) in counts_in_layers,
                is_embedding=id(parameter) in embedding_ids,
            )
            for parameter in self.model.parameters()
        ]

    @functools.cached_property
    def adapted_linear_names(self) -> list[str]:
        """Return the short names, such as q_proj, of the linear layers that have an adapter. Each comes once."""
        names = []
        for path, module in self.model.named_modules():
            if hasattr(module, "lora_A") and not _wraps_expert_stack(module):
                names.append(path.rpartition(".")[2])
        return list(dict.fromkeys(names))

    @functools.cached_property
    def has_adapted_experts(self) -> bool:
        """Return whether any stack of experts has an adapter."""
        return any(hasattr(module, "lora_A") and _wraps_expert_stack(module) for module in self.model.modules())


def _decoder_layers(model: nn.Module) -> nn.ModuleList:
    """Return the longest list of modules that holds the model's layer class, or the longest of all if it names none."""
    class_names = layer_classes(model)
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module)]
    if class_names:
        lists = [layers for layers in lists if type(layers[0]).__name__ in class_names]
    return max(lists, key=len)


def _representatives(layers: nn.ModuleList, adapter: AdapterConfig) -> list[str]:
    """Return, for each layer, the name in `layers` of the first layer that will be like it once it has the adapter."""
    targets = "".join(adapter.target_modules)  # a list of names, or one pattern
    targets_numbered_layers = any(character.isdigit() for character in targets)
    if targets_numbered_layers or not _PER_LAYER_OPTIONS.isdisjoint(adapter.passed_on):
        return [name for name, _ in layers.named_children()]

    first_of_kind: dict[object, str] = {}
    return [first_of_kind.setdefault(_layer_kind(layer), name) for name, layer in layers.named_children()]


def _layer_kind(layer: nn.Module) -> object:
    """Return a key that is equal for layers with the same boolean attributes and the same shapes of weights."""
    flags: list[bool] = []
    for module in layer.modules():
        flags.extend(value for value in vars(module).values() if isinstance(value, bool))
    shapes = [(name, weight.shape) for name, weight in layer.named_parameters()]
    return tuple(flags), tuple(shapes)


def _wraps_expert_stack(module: nn.Module) -> bool:
    """Return whether the module is PEFT's ParamWrapper, through which it adapts a stack of experts."""
    return hasattr(module, "parameter_name")


def _add_adapter(model: nn.Module, adapter: AdapterConfig, adds_tokens: bool) -> None:
    """Have PEFT add the adapter to a meta model. Raise a UserError for options that do not work on experts."""
    from peft import inject_adapter_in_model

    lora = lora_config(model, adapter, init_lora_weights=True)
    if adds_tokens and isinstance(lora.modules_to_save, list):
        lora.modules_to_save = lora.modules_to_save + tied_layer_to_train(model, lora.modules_to_save)

    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        try:
            inject_adapter_in_model(lora, model)
        except ValueError as error:
            if "ParamWrapper does not work with" not in str(error):
                raise
            raise UserError(_UNSUPPORTED_ON_EXPERTS) from error

    if adapter.reads_base_weights and any(_wraps_expert_stack(module) for module in model.modules()):
        raise UserError(_UNSUPPORTED_ON_EXPERTS)
