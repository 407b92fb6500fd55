"""Shares a run's GPUs among the trials that train at the same time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from recipes.core.config import Config
from recipes.core.run import Plan

Devices = list[int] | int | Literal["auto"]  # a value of `devices=`


@dataclass(frozen=True)
class DevicePool:
    """The ways to divide the devices into equal groups, each of which can train a trial."""

    divisions: list[list[Devices]]  # the one with the fewest groups first

    @classmethod
    def of(cls, config: Config, plan: Plan, fits_on: Callable[[list[int]], bool]) -> DevicePool:
        """Return the pool of the devices that one run would take. `fits_on` tells whether some GPUs can train it.

        A CPU is not divided, since one trial keeps all its cores busy.
        """
        numbers = [number for number, gpu in enumerate(plan.machine.gpus) if gpu.uuid in plan.placement.gpus]
        if not numbers:
            return cls([[config.devices]])

        divisions: list[list[Devices]] = [[numbers]]
        sizes = {len(numbers) // count for count in range(2, len(numbers) + 1)}
        for size in sorted(sizes, reverse=True):
            groups = [numbers[first : first + size] for first in range(0, len(numbers) - size + 1, size)]
            usable: list[Devices] = [group for group in groups if fits_on(group)]
            if len(usable) > len(divisions[-1]):
                divisions.append(usable)
        return cls(divisions)

    @property
    def most_at_once(self) -> int:
        return len(self.divisions[-1])

    def groups_for(self, trial_count: int) -> list[Devices]:
        """Return the largest groups of which there is one for each trial, or else as many groups as there can be."""
        for groups in self.divisions:
            if len(groups) >= trial_count:
                return list(groups)
        return list(self.divisions[-1])
