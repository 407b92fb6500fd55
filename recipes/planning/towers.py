"""Decides whether a run drops, freezes or trains a model's vision towers, and measures them for the memory model."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from recipes.core.config import AdapterConfig, Config
from recipes.core.errors import UserError
from recipes.core.layout import ParallelLayout
from recipes.core.run import BaseModel, PreparedData
from recipes.models.adapters import adapted_tower
from recipes.models.loading import empty_model, model_config
from recipes.models.towers import vision_towers_of

if TYPE_CHECKING:
    from torch import nn

_BYTES_PER_PIXEL_VALUE = 3 * 4  # three copies in fp32: the processor's, its mask, and the model's own
_USUAL_PATCH_VALUES = 3 * 16 * 16


def with_towers(config: Config, model: BaseModel, data: PreparedData, layout: ParallelLayout) -> BaseModel:
    """Return the model with `vision` set to say whether its vision towers are trained, frozen or dropped.

    In a run on images, an earlier run's adapter goes on training whatever it has in the towers.
    """
    is_trained = config.adapter.vision
    if is_trained and not (data.vision or model.adapter):
        raise UserError("no row has an image, so the vision tower would learn nothing. Set adapter.vision=false.")
    if data.vision and model.adapter and not is_trained:
        trusted = config.model.trust_remote_code
        meta_model = empty_model(model_config(model, trusted), trusted, source=model)
        is_trained = bool(adapted_tower(vision_towers_of(meta_model), model.adapter))

    # DeepSpeed's ranks must meet the same weights in the same order, whichever of the ranks have an image.
    if (is_trained and layout.uses_deepspeed) or (data.vision and layout.gathers_on_call):
        what = "train a vision tower" if is_trained else "take images"
        raise UserError(f"parallel={layout.name} cannot {what}. Use parallel=fsdp, which shards as much.")

    if is_trained:
        return replace(model, vision="attached")
    if data.vision:
        return replace(model, vision="frozen")
    return replace(model, vision="dropped")


@dataclass(frozen=True)
class VisionTowerSize:
    """The dimensions of a model's vision towers, from which their memory is estimated.

    Their layers depend on the values of their inputs, so they cannot be run on the meta device as the decoder's are.
    """

    parameters: int
    lora_parameters_per_rank: int  # the inputs plus the outputs of all linear layers
    depth: int
    hidden_size: int
    mlp_size: int
    values_per_patch: int

    @classmethod
    def of(cls, model: Any) -> VisionTowerSize:
        """Measure the vision towers of a model. A model that has none gets zero parameters."""
        from torch import nn

        towers = nn.ModuleList(model.get_submodule(name) for name in vision_towers_of(model))
        linear_layers = [module for module in towers.modules() if isinstance(module, nn.Linear)]
        module_lists = [module for module in towers.modules() if isinstance(module, nn.ModuleList)]
        layers = max(module_lists, key=_length_if_uniform)

        widths_in_a_layer: list[int] = []
        for module in layers[:1].modules():
            if isinstance(module, nn.Linear):
                widths_in_a_layer.extend(module.weight.shape)

        patch_sizes = (weight[0].numel() for weight in towers.parameters() if weight.ndim > 3)  # of convolutions
        return cls(
            parameters=sum(weight.numel() for weight in towers.parameters()),
            lora_parameters_per_rank=sum(layer.in_features + layer.out_features for layer in linear_layers),
            depth=len(layers),
            hidden_size=min(widths_in_a_layer, default=0),
            mlp_size=max(widths_in_a_layer, default=0),
            values_per_patch=next(patch_sizes, _USUAL_PATCH_VALUES),
        )

    def trained_parameters(self, adapter: AdapterConfig) -> int:
        """Return how many parameters are trained in the towers: none, a LoRA adapter's, or all."""
        if not adapter.vision:
            return 0
        if adapter.enabled:
            return adapter.r * self.lora_parameters_per_rank
        return self.parameters

    def activation_bytes(self, pixel_values: float, itemsize: int, *, is_trained: bool) -> float:
        """Return the bytes that images with so many pixel values take, as pixels and as the towers' activations.

        A frozen tower holds one layer's activations at a time. A trained tower also keeps every layer's input.
        """
        one_layer = 6 * self.hidden_size + 2 * self.mlp_size
        activations_per_patch = one_layer
        if is_trained:
            layer_inputs = self.depth * self.hidden_size
            activations_per_patch = 2 * one_layer + layer_inputs
        return pixel_values * (_BYTES_PER_PIXEL_VALUE + itemsize * activations_per_patch / self.values_per_patch)


def _length_if_uniform(modules: nn.ModuleList) -> int:
    """Return the length of a list whose modules are all of one class, as a tower's layers are, and otherwise 0."""
    if len({type(module) for module in modules}) == 1:
        return len(modules)
    return 0
