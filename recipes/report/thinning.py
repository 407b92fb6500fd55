"""Fewer points for a curve: one set that keeps its extremes, and one that shows its trend."""

from __future__ import annotations

import itertools
import math

from recipes.report.records import Series

Points = list[tuple[int, float]]
_WINDOWS = 25  # the trend's window is this part of the run
_TREND_POINTS = 300
_MOST_SORTED = 1000


def extremes(series: Series, most: int) -> Points:
    """The first and last point, and the lowest and highest of each stretch, so that a spike of one step survives."""
    values = series.values
    if len(values) <= most:
        return list(zip(series.steps, values, strict=True))
    width, kept = math.ceil(len(values) / (most // 2 - 1)), {0, len(values) - 1}
    for start in range(0, len(values), width):
        stretch = values[start : start + width]
        kept |= {start + stretch.index(min(stretch)), start + stretch.index(max(stretch))}
    return [(series.steps[index], values[index]) for index in sorted(kept)]


def trend(series: Series, *, trimmed: bool) -> Points:
    """A moving mean, or nothing for a curve that is too short. It is centred, so it follows the first steep fall.

    A trimmed one leaves out the tenth at each end of a window's values, or one spike would look like a long plateau.
    """
    count = len(series.values)
    if (reach := count // (2 * _WINDOWS)) == 0:
        return []
    points = []
    for index in dict.fromkeys(itertools.chain(range(0, count, math.ceil(count / _TREND_POINTS)), [count - 1])):
        half = min(reach + 1, index)
        window = series.values[index - half : index + half + 1]
        if trimmed and len(window) > 2:
            window = sorted(window[:: math.ceil(len(window) / _MOST_SORTED)])
            spared = math.ceil(len(window) / 10)
            window = window[spared:-spared]
        points.append((series.steps[index], sum(window) / len(window)))
    return points
