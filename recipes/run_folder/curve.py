"""curve.json: the held-out loss along a run, group of rows by group, from which a change gets its interval."""

from __future__ import annotations

import math
from collections.abc import Container
from pathlib import Path

from pydantic import BaseModel, ValidationError

from recipes.run_folder.durable import write_whole

CURVE = "curve.json"


class Curve(BaseModel, defer_build=True, ser_json_inf_nan="strings"):
    weights: list[float] = []  # of each group: the tokens or rows that its loss is a mean of
    sums: dict[int, list[float]] = {}  # by step: each group's loss, times its weight

    def loss(self, step: int) -> float:
        return sum(self.sums[step]) / sum(self.weights)

    def lowest(self, among: Container[int] | None = None) -> int | None:
        """The step with the lowest loss that is a number."""
        steps = (step for step in self.sums if (among is None or step in among) and math.isfinite(self.loss(step)))
        return min(steps, key=self.loss, default=None)


def read_curve(folder: Path) -> Curve:
    """Empty for a run that an earlier release began."""
    try:
        return Curve.model_validate_json((folder / CURVE).read_bytes())
    except (OSError, ValidationError):
        return Curve()


def write_curve(folder: Path, curve: Curve) -> None:
    write_whole(folder / CURVE, curve.model_dump_json() + "\n")
