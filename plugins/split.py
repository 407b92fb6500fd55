"""`parallel=split`: one process, with the layers spread over several GPUs that work in turn."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from plugins.layers import repeated_layers
from recipes.core.errors import UserError
from recipes.core.hub import reading_model
from recipes.core.plugin import Plugin
from recipes.core.run import Run

if TYPE_CHECKING:
    from torch import nn
    from transformers import Trainer


class SplitPlugin(Plugin):
    def model_arguments(self, run: Run) -> dict[str, Any]:
        if run.plan.parallel.value != "split":
            return {}
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        name, revision, trusted = run.model.name, run.model.revision, run.config.model.trust_remote_code
        with reading_model(name, revision, has_own_code=trusted):
            config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trusted)
            with torch.device("meta"):
                skeleton = AutoModelForCausalLM.from_config(config, trust_remote_code=trusted)
        return {"device_map": map_of_layers(skeleton, range(run.plan.placement.stages))}

    def attach(self, trainer: Trainer, run: Run) -> None:
        if run.plan.parallel.value == "split":
            return_outputs_to(trainer.model, trainer.args.device)


def map_of_layers(model: nn.Module, devices: Sequence[int | str]) -> dict[str, int | str]:
    """Equal runs of layers. What comes before them is on the first device, and what comes after on the last.

    transformers' own "auto" leaves a GPU idle or moves layers to the CPU, depending on what is free.
    """
    layers = list(repeated_layers(model))
    if len(layers) < len(devices):
        raise UserError(f"the model's {len(layers)} layers cannot be split over {len(devices)} devices. Use fewer.")
    placed = {name: devices[index * len(devices) // len(layers)] for index, name in enumerate(layers)}
    device_map: dict[str, int | str] = {}
    homes: dict[int, int | str] = {}  # a head that is tied to the embedding must lie with it
    current = devices[0]
    for name, tensor in itertools.chain(model.named_parameters(remove_duplicate=False), model.named_buffers()):
        layer = next((layer for layer in layers if name.startswith(f"{layer}.")), None)
        current = placed[layer] if layer else current
        owner = name.rpartition(".")[0]
        is_leaf = owner and not any(other.startswith(f"{owner}.") for other in layers)
        device_map.setdefault(layer or (owner if is_leaf else name), homes.setdefault(id(tensor), current))
    return device_map


def return_outputs_to(model: nn.Module, device: Any) -> None:
    """TRL's fused head leaves its outputs on the head's device, while the trainer works on the first."""
    from accelerate.utils import send_to_device

    model.register_forward_hook(lambda module, inputs, outputs: send_to_device(outputs, device))
