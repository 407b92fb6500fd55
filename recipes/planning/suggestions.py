"""Finds the smallest changes to a config that make its run fit. They are only ever suggested, never applied."""

from __future__ import annotations

import itertools
import shlex
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from recipes.core.config import AdapterConfig, Config
from recipes.core.errors import UserError
from recipes.core.layout import ParallelLayout
from recipes.core.quantizer import Quantizer
from recipes.core.run import Plan
from recipes.planning.workload import Workload

_MOST_CHANGES_COMBINED = 3
_MOST_SUGGESTIONS = 5
_SHORTEST_MAX_LENGTH = 256


@dataclass(frozen=True)
class Change:
    """One way to save memory."""

    overrides: str  # as the user would type them
    settings: dict[str, Any]  # the same values, by dotted key
    cost: str = ""  # the drawback, in words
    changes_result: bool = False


# Alternatives of which a suggestion takes at most one, such as 2, 4 or 8 times the GPUs. The mildest comes first.
Family = list[Change]


@dataclass(frozen=True)
class Suggestion:
    """Changes that together make a run fit."""

    changes: tuple[Change, ...]

    @property
    def overrides(self) -> str:
        """Return the overrides to paste into the command."""
        return " ".join(change.overrides for change in self.changes)

    @property
    def changes_result(self) -> bool:
        return any(change.changes_result for change in self.changes)

    @property
    def drawbacks(self) -> str:
        """Return the drawbacks in words, as in "the same result; more GPUs"."""
        result = "changes the result" if self.changes_result else "the same result"
        costs = [change.cost for change in self.changes if change.cost]
        return "; ".join([result, *costs])


def suggest(
    config: Config, workload: Workload, families: Sequence[Family], fits: Callable[[Config, Workload], bool]
) -> list[Suggestion]:
    """Return, for each family, the mildest change with which the run `fits`. Those that keep the result come first.

    Families are combined only if none is enough alone.
    """
    found = []
    for count in range(1, _MOST_CHANGES_COMBINED + 1):
        for combination in itertools.combinations(families, count):
            suggestion = _mildest_that_fits(config, workload, combination, fits)
            if suggestion:
                found.append(suggestion)
        if found:
            break

    found.sort(key=lambda suggestion: suggestion.changes_result)
    return found[:_MOST_SUGGESTIONS]


def _mildest_that_fits(
    config: Config, workload: Workload, families: Sequence[Family], fits: Callable[[Config, Workload], bool]
) -> Suggestion | None:
    """Return the first choice of one change from each family with which the run `fits`, if there is one."""
    for changes in itertools.product(*families):
        settings: dict[str, Any] = {}
        for change in changes:
            settings.update(change.settings)

        truncated = workload.truncated(settings.get("dataset.max_length", workload.longest))
        with suppress(UserError):  # these changes do not go together, or not on this machine
            if fits(config.with_values(settings), truncated):
                return Suggestion(changes)
    return None


def possible_changes(
    config: Config,
    plan: Plan,
    workload: Workload,
    layouts: Collection[ParallelLayout],
    quantizers: Collection[Quantizer],
    targets_without_experts: list[str],
) -> list[Family]:
    """Return every family of changes that could save memory in this run."""
    families = [
        *_micro_batch_changes(config),
        *_device_changes(plan, layouts),
        *_weight_changes(config, plan, quantizers),
        _shorter_rows(workload),
        _adapter_without_experts(targets_without_experts),
    ]
    return [family for family in families if family]


def _micro_batch_changes(config: Config) -> Iterator[Family]:
    """Yield the changes that undo a setting of the user's which makes a micro-batch take more memory."""
    if config.speed == "off":
        yield [_change("speed", "auto")]
    if config.train.micro_batch_size != "auto":
        yield [_change("train.micro_batch_size", "auto")]
    if config.trainer_settings.get("activation_checkpointing") is False:
        yield [_change("train.activation_checkpointing", True)]


def _device_changes(plan: Plan, layouts: Collection[ParallelLayout]) -> Iterator[Family]:
    """Yield the changes to the layout, the number of devices, offloading and the precision."""
    devices = plan.placement.world_size * plan.placement.stages
    if plan.placement.kind != "cuda":
        if devices > 1:  # the ranks share the host's memory
            yield [_change("devices", 1)]
        return

    for layout in layouts:
        if layout.suggested is None:
            continue
        use_layout = _change("parallel.name", layout.name, cost=layout.suggested)

        family = []
        if devices > 1 and layout != plan.layout:
            family.append(use_layout)
        if layout.shards_weights:
            for factor in (2, 4, 8):
                family.append(_combine(_change("devices", factor * devices, cost="more GPUs"), use_layout))
        yield family

        if layout.shards_weights and not plan.offload:
            yield [_combine(use_layout, _change("parallel.offload", True, cost="slow"))]

    if plan.precision.value == "fp32":
        yield [_change("precision", "auto", changes_result=True)]


def _weight_changes(config: Config, plan: Plan, quantizers: Collection[Quantizer]) -> Iterator[Family]:
    """Yield the changes that shrink the weights or the optimizer's state: quantization, LoRA and 8-bit AdamW."""
    quantizations = []
    for quantizer in quantizers:
        if quantizer.is_suggested and quantizer != plan.quantizer:
            quantizations.append(_change("quantization.name", quantizer.name, changes_result=True))
    if config.adapter.enabled:
        yield quantizations
        return

    lora = Change("adapter=lora", {"adapter": AdapterConfig(name="lora")}, changes_result=True)
    yield [lora, *(_combine(lora, quantization) for quantization in quantizations)]
    if plan.placement.kind == "cuda" and config.trainer_settings["optim"].startswith("adamw_torch"):
        yield [_change("train.optim", "adamw_bnb_8bit", changes_result=True)]


def _shorter_rows(workload: Workload) -> Family:
    """Return a `dataset.max_length` for each power of two below the longest row's length, longest first."""
    if workload.pixel_values_per_token:  # a row is not cut inside an image, but dropped
        return []

    family: Family = []
    length = _SHORTEST_MAX_LENGTH
    while length < workload.longest:
        family.insert(0, _change("dataset.max_length", length, cost="cuts long rows", changes_result=True))
        length *= 2
    return family


def _adapter_without_experts(targets: list[str]) -> Family:
    """Return the change that adapts only the modules in `targets`, or no change if there are none."""
    if not targets:
        return []
    overrides = shlex.quote(f"adapter.target_modules=[{','.join(targets)}]")
    return [Change(overrides, {"adapter.target_modules": targets}, "no adapter on the experts", changes_result=True)]


def _change(key: str, value: Any, cost: str = "", *, changes_result: bool = False) -> Change:
    """Return the change that sets one key. A key such as `parallel.name` is shown in its short form, `parallel`."""
    overrides = f"{key.removesuffix('.name')}={str(value).lower()}"
    return Change(overrides, {key: value}, cost, changes_result)


def _combine(first: Change, second: Change) -> Change:
    """Return a change that makes both changes. Where they differ in cost or effect, it names the first's."""
    return Change(
        overrides=f"{first.overrides} {second.overrides}",
        settings=first.settings | second.settings,
        cost=first.cost or second.cost,
        changes_result=first.changes_result,
    )
