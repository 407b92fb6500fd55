"""The chart of an evaluation's accuracy against its coverage: what is gained by answering only the surest rows."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from recipes.answers.coverage import Covered, Graded, coverage_curve
from recipes.report.charts import Chart, Curve
from recipes.report.records import Sample

_FEWEST_ROWS = 10
_MAX_POINTS = 500
_SHARES_IN_TABLE = (0.25, 0.5, 0.75, 0.9, 1.0)


@dataclass(frozen=True)
class Coverage:
    """What page/coverage.html.jinja shows."""

    rows: int
    chart: dict[str, Any]  # a `Chart` for page/charts.js. Its points have the share answered in place of a step
    table: list[Covered]


def coverage_of(samples: Sequence[Sample]) -> Coverage | None:
    """Return the accuracy at each threshold, or None if too few samples have both a probability and a grade."""
    answers = [
        Graded(sample.probability, sample.is_right)
        for sample in samples
        if sample.probability is not None and sample.is_right is not None
    ]
    rows = len(answers)
    if rows < _FEWEST_ROWS:
        return None

    curve = coverage_curve(answers)
    drawn = _first_to_cover(curve, [number / _MAX_POINTS for number in range(1, _MAX_POINTS + 1)])
    points = [(round(point.rows / rows, 4), round(point.accuracy, 4)) for point in drawn]
    line = Curve("right", "series-1", points, trend=[], is_held_out=False, gaps=[])
    chart = Chart("Accuracy against coverage", "share", [line], is_log=False)
    return Coverage(rows, asdict(chart), _first_to_cover(curve, _SHARES_IN_TABLE))


def _first_to_cover(curve: Sequence[Covered], shares: Sequence[float]) -> list[Covered]:
    """Return for each share of the rows the first point of the curve that covers it. No point is returned twice."""
    covered_rows = [point.rows for point in curve]
    positions = {bisect.bisect_left(covered_rows, math.ceil(share * covered_rows[-1])) for share in shares}
    return [curve[position] for position in sorted(positions)]
