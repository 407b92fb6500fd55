"""The smallest changes that make a run fit. They are only ever suggested."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from recipes.core.config import AdapterConfig, Config
from recipes.core.errors import UserError
from recipes.planning.fitting import Fit
from recipes.planning.workload import Workload

_MOST_CHANGES, _MOST_SHOWN = 3, 5
_SHORTEST = 256


@dataclass(frozen=True)
class Change:
    overrides: str
    settings: dict[str, Any]  # by dotted key
    cost: str = ""
    changes_result: bool = False


@dataclass(frozen=True)
class Suggestion:
    changes: tuple[Change, ...]

    @property
    def overrides(self) -> str:
        return " ".join(change.overrides for change in self.changes)

    @property
    def price(self) -> str:
        result = "changes the result" if any(change.changes_result for change in self.changes) else "the same result"
        return "; ".join([result, *filter(None, (change.cost for change in self.changes))])


def suggest(
    config: Config, failed: Fit, workload: Workload, fit: Callable[[Config, Workload], Fit]
) -> list[Suggestion]:
    """Of each family of changes, the mildest that is enough. Families are combined only if none is enough alone."""
    families, found = list(filter(None, map(list, _families(config, failed, workload)))), list[Suggestion]()
    for count in range(1, _MOST_CHANGES + 1):
        for chosen in itertools.combinations(families, count):
            for changes in itertools.product(*chosen):
                settings = {key: value for change in changes for key, value in change.settings.items()}
                try:
                    tried = fit(
                        _changed(config, settings), workload.cut(settings.get("dataset.max_length", workload.longest))
                    )
                except UserError:  # these do not go together, or not on this machine
                    continue
                if tried.fits:
                    found.append(Suggestion(changes))
                    break
        if found:
            break
    return sorted(found, key=lambda one: any(change.changes_result for change in one.changes))[:_MOST_SHOWN]


def _families(config: Config, failed: Fit, workload: Workload) -> Iterator[list[Change]]:
    plan, settings = failed.plan, config.trainer_settings
    devices, on_gpu = plan.placement.world_size * plan.placement.stages, plan.placement.kind == "cuda"

    def change(key: str, value: Any, cost: str = "", *, result: bool = False) -> Change:
        return Change(f"{key.removesuffix('.name')}={str(value).lower()}", {key: value}, cost, result)

    yield [change("speed", "auto")] * (config.speed == "off")
    yield [change("train.micro_batch_size", "auto")] * (config.train.micro_batch_size != "auto")
    yield [change("train.activation_checkpointing", True)] * (settings.get("activation_checkpointing") is False)
    if on_gpu:
        sharded = {"parallel.name": "fsdp"}
        more = [
            Change(f"devices={n} parallel=fsdp", sharded | {"devices": n}, "more GPUs")
            for n in (2 * devices, 4 * devices, 8 * devices)
        ]
        yield [change("parallel.name", "fsdp")] * (devices > 1 and plan.parallel.value != "fsdp") + more
        yield [Change("parallel=fsdp parallel.offload=true", sharded | {"parallel.offload": True}, "slow")] * (
            not plan.offload
        )
        yield [change("parallel.name", "split", "no faster than one GPU")] * (
            devices > 1 and plan.parallel.value != "split"
        )
        yield [change("precision", "auto", result=True)] * (plan.precision.value == "fp32")
    else:
        yield [change("devices", 1)] * (devices > 1)
    nf4 = change("quantization.name", "nf4", result=True)
    if config.adapter.enabled:
        yield [nf4] * (plan.quantization.value != "nf4")
    else:
        lora = Change("adapter=lora", {"adapter": AdapterConfig(name="lora")}, changes_result=True)
        yield [lora, Change(f"{lora.overrides} {nf4.overrides}", lora.settings | nf4.settings, changes_result=True)]
        yield [change("train.optim", "adamw_bnb_8bit", result=True)] * (
            on_gpu and settings["optim"].startswith("adamw_torch")
        )
    lengths = range((workload.longest - 1).bit_length() - 1, _SHORTEST.bit_length() - 2, -1)
    yield [change("dataset.max_length", 2**power, "cuts long rows", result=True) for power in lengths]


def _changed(config: Config, settings: dict[str, Any]) -> Config:
    for key, value in settings.items():
        section, _, name = key.partition(".")
        config = config.model_copy(
            update={section: getattr(config, section).model_copy(update={name: value}) if name else value}
        )
    return config
