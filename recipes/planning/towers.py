"""What becomes of a vision tower in a run on images, and what it adds to the memory model."""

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

_COPIES_OF_PIXELS = 3  # in fp32: the processor's, with its mask, and the model's own


def with_towers(config: Config, model: BaseModel, data: PreparedData, layout: ParallelLayout) -> BaseModel:
    """An adapter that is continued keeps all that it has in the towers."""
    is_trained, trusted = config.adapter.vision, config.model.trust_remote_code
    if is_trained and not (data.vision or model.adapter):
        raise UserError("no row has an image, so the vision tower would learn nothing. Set adapter.vision=false.")
    if data.vision and model.adapter and not is_trained:
        shape = empty_model(model_config(model, trusted), trusted, source=model)
        is_trained = bool(adapted_tower(vision_towers_of(shape), model.adapter))
    # DeepSpeed's ranks must meet the same weights in the same order, whichever of them have an image.
    if (is_trained and layout.uses_deepspeed) or (data.vision and layout.gathers_on_call):
        what = "train a vision tower" if is_trained else "take images"
        raise UserError(f"parallel={layout.name} cannot {what}. Use parallel=fsdp, which shards as much.")
    return replace(model, vision="attached" if is_trained else "frozen" if data.vision else "dropped")


@dataclass(frozen=True)
class Towers:
    """Their layers depend on values, so they cannot be run on the meta device as the decoder's are."""

    parameters: int
    lora_widths: int  # the inputs and outputs of all linear layers
    depth: int
    width: int
    widest: int  # the middle of an MLP
    patch_values: int

    @classmethod
    def of(cls, model: Any) -> Towers:
        from torch import nn

        towers = nn.ModuleList(map(model.get_submodule, vision_towers_of(model)))
        linear = [module for module in towers.modules() if isinstance(module, nn.Linear)]
        layers = max((one for one in towers.modules() if isinstance(one, nn.ModuleList)), key=_size_of_a_stack)
        of_layer = [size for one in layers[:1].modules() if isinstance(one, nn.Linear) for size in one.weight.shape]
        patches = (weight[0].numel() for weight in towers.parameters() if weight.ndim > 3)
        return cls(
            parameters=sum(weight.numel() for weight in towers.parameters()),
            lora_widths=sum(layer.in_features + layer.out_features for layer in linear),
            depth=len(layers),
            width=min(of_layer, default=0),
            widest=max(of_layer, default=0),
            patch_values=next(patches, 3 * 16 * 16),
        )

    def trained(self, adapter: AdapterConfig) -> int:
        """The number of parameters."""
        return adapter.vision * (adapter.r * self.lora_widths if adapter.enabled else self.parameters)

    def activations(self, values: float, itemsize: int, *, is_trained: bool) -> float:
        """For so many values of pixels. A frozen tower holds one layer's, and a trained one also each one's input."""
        layer = 6 * self.width + 2 * self.widest
        of_a_patch = 2 * layer + self.depth * self.width if is_trained else layer
        return values * (4 * _COPIES_OF_PIXELS + itemsize * of_a_patch / self.patch_values)


def _size_of_a_stack(layers: nn.ModuleList) -> int:
    return len(layers) * (len({type(layer) for layer in layers}) == 1)
