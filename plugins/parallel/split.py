"""`parallel=split`: one process, with the layers spread over several GPUs that work in turn."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from recipes.compat.models import repeated_layers
from recipes.core.errors import UserError
from recipes.core.layout import ParallelLayout
from recipes.core.plugin import Plugin
from recipes.core.run import Run
from recipes.models.loading import empty_model, model_config
from recipes.models.towers import is_inside, towers_of

if TYPE_CHECKING:
    from torch import nn

SPLIT = ParallelLayout(
    "split",
    "the layers are spread over the devices, which work in turn",
    plugin="split",
    needs_group=False,
    spans_devices=True,
    suggested="no faster than one GPU",
    loads_on="own",
)


class SplitPlugin(Plugin):
    provides = (SPLIT,)

    def model_arguments(self, run: Run) -> dict[str, Any]:
        """Return a `device_map` that spreads the layers over the run's GPUs."""
        if run.plan.layout != SPLIT:
            return {}
        trusted = run.config.model.trust_remote_code
        shape = empty_model(model_config(run.model, trusted), trusted, source=run.model)
        return {"device_map": map_of_layers(shape, range(run.plan.placement.stages))}


def map_of_layers(model: nn.Module, devices: Sequence[int | str]) -> dict[str, int | str]:
    """Return a `device_map` with an equal run of layers on each device, and all else on the first.

    The head is there too, because that is where the trainer works and where TRL launches its fused head's kernel.
    transformers' own "auto" leaves a GPU idle or moves layers to the CPU, depending on what is free.
    """
    towers = towers_of(model)
    layers = [layer for layer in repeated_layers(model) if not is_inside(layer, towers)]
    if len(layers) < len(devices):
        raise UserError(f"the model's {len(layers)} layers cannot be split over {len(devices)} devices. Use fewer.")

    device_map = {}
    for name, _ in itertools.chain(model.named_parameters(remove_duplicate=False), model.named_buffers()):
        if any(name.startswith(f"{layer}.") for layer in layers):
            continue
        owner = name.rpartition(".")[0]
        if not owner or any(layer.startswith(f"{owner}.") for layer in layers):
            device_map[name] = devices[0]  # the tensor alone, since its module holds layers too
        else:
            device_map[owner] = devices[0]
    for index, layer in enumerate(layers):
        device_map[layer] = devices[index * len(devices) // len(layers)]
    return device_map
