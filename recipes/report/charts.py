"""Which curves a page has. They go into it as data, which page/charts.js hands to Bokeh."""

from __future__ import annotations

import functools
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from recipes.report.records import Series
from recipes.report.thinning import Points, extremes, trend
from recipes.run_folder.metric_names import LOSS_TERM, is_plugins_score

Metrics = Mapping[str, Series]
_POINTS = 2000  # of a chart, over all its curves; more than its pixels
_FEWEST_POINTS = 100
_MOST_GAPS = 200
_LOG_SCALE_FROM = 20  # times the median; one such spike would flatten the rest of the curve


@dataclass(frozen=True)
class Figure:
    key: str
    title: str
    kind: Literal["magnitude", "share", "schedule", "signed"]


_LOSS = Figure("loss", "Loss", "magnitude")
_ACCURACY = Figure("mean_token_accuracy", "Token accuracy", "share")
_REWARD_ACCURACY = Figure("rewards/accuracies", "Reward accuracy", "share")
_REWARDS = Figure("rewards", "Rewards", "signed")
_MARGIN = Figure("rewards/margins", "Reward margin", "signed")
_RATE = Figure("learning_rate", "Learning rate", "schedule")
_NORM = Figure("grad_norm", "Gradient norm", "magnitude")
_OF_SAMPLES = (
    Figure("reward", "Reward", "signed"),
    Figure("frac_reward_zero_std", "Groups with no signal", "share"),
    Figure("completions/clipped_ratio", "Replies cut short", "share"),
    Figure("completions/mean_length", "Tokens in a reply", "magnitude"),
)
_EACH_REWARD = re.compile(r"rewards/(.+)/mean")
_SIDES = ("chosen", "rejected")
_KEYS = [figure.key for figure in (_LOSS, _ACCURACY, _REWARD_ACCURACY, _MARGIN, _RATE, _NORM, *_OF_SAMPLES)]
_USUAL = {*_KEYS, *(f"eval_{key}" for key in _KEYS), *(f"rewards/{side}" for side in _SIDES), "num_tokens"}


@dataclass(frozen=True)
class Curve:
    label: str
    colour: str  # the name of a variable in page/style.css
    points: Points
    trend: Points
    is_held_out: bool
    gaps: list[int]


@dataclass(frozen=True)
class Chart:
    title: str
    kind: str
    curves: list[Curve]
    is_log: bool


@functools.lru_cache(maxsize=1024)
def is_charted(name: str) -> bool:
    return name in _USUAL or bool(_EACH_REWARD.fullmatch(name)) or _is_a_plugins(name)


def run_charts(metrics: Metrics) -> list[Chart]:
    def curves(figure: Figure) -> Iterator[Curve]:
        named = [(figure.key, "training", "series-1"), (f"eval_{figure.key}", "held-out", "series-2")]
        if figure is _REWARDS:
            named = [(f"rewards/{side}", side, side) for side in _SIDES]
        return (_curve(metrics, key, label, colour, figure, _POINTS) for key, label, colour in named if key in metrics)

    middle = (_REWARDS, _REWARD_ACCURACY, _MARGIN) if "rewards/chosen" in metrics else (_ACCURACY,)
    figures = [_LOSS, *middle]
    if each := [
        Figure(match[0], f"Reward: {match[1]}", "signed") for match in map(_EACH_REWARD.fullmatch, metrics) if match
    ]:
        figures = [_OF_SAMPLES[0], *each * (len(each) > 1), *_OF_SAMPLES[1:]]
    known = {figure.key for figure in (_LOSS, *figures, *each)}
    keys = dict.fromkeys(name.removeprefix("eval_") for name in metrics if _is_a_plugins(name))
    figures += [_RATE, _NORM, *(Figure(key, key, "signed") for key in keys if key not in known)]
    charts = (_chart(figure.title, figure, list(curves(figure))) for figure in figures)
    return [chart for chart in charts if chart]


def job_curves(metrics: Metrics, label: str, colour: str, jobs: int) -> dict[str, Curve]:
    """One job's part in a sweep's charts, by key. It is small, so that one job's metrics are held at a time."""
    most = max(_FEWEST_POINTS, _POINTS // jobs)
    return {
        key: _curve(metrics, key, label, colour, figure, most)
        for figure in (_LOSS, _REWARD_ACCURACY, _RATE, _NORM)
        for key in (figure.key, f"eval_{figure.key}")
        if key in metrics
    }


def sweep_charts(jobs: Sequence[Mapping[str, Curve]]) -> list[Chart]:
    wanted = [
        ("Training loss", _LOSS, ""),
        ("Held-out reward accuracy", _REWARD_ACCURACY, "eval_"),
        ("Held-out loss", _LOSS, "eval_"),
        *((figure.title, figure, "") for figure in (_REWARD_ACCURACY, _RATE, _NORM)),
    ]
    charts = (
        _chart(title, figure, [job[prefix + figure.key] for job in jobs if prefix + figure.key in job])
        for title, figure, prefix in wanted
    )
    return [chart for chart in charts if chart]


def _is_a_plugins(name: str) -> bool:
    return name.startswith(LOSS_TERM) or is_plugins_score(name)


def _curve(metrics: Metrics, key: str, label: str, colour: str, figure: Figure, most: int) -> Curve:
    series, is_held_out = metrics[key], key.startswith("eval_")
    smooth = [] if is_held_out or figure.kind == "schedule" else trend(series, trimmed=figure.kind == "magnitude")
    gaps = series.gaps[:: len(series.gaps) // _MOST_GAPS + 1]
    return Curve(label, colour, _rounded(extremes(series, most)), _rounded(smooth), is_held_out, gaps)


def _chart(title: str, figure: Figure, curves: list[Curve]) -> Chart | None:
    values = [value for curve in curves for _, value in curve.points]
    if not values:
        return None
    is_log = (
        figure.kind == "magnitude" and min(values) > 0 and max(values) > _LOG_SCALE_FROM * statistics.median(values)
    )
    return Chart(title, figure.kind, curves, is_log)


def _rounded(points: Points) -> Points:
    return [(step, float(f"{value:.6g}")) for step, value in points]
