"""Chooses the charts of a page, and thins their curves to a few points.

The charts go into the page as JSON, which page/charts.js hands to Bokeh. Bokeh's Python side would add a second to
every run.
"""

from __future__ import annotations

import functools
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from recipes.report.records import Series
from recipes.run_folder.metric_names import LOSS_TERM, SCORES, is_plugins_score
from recipes.run_folder.objective import Objective

Metrics = Mapping[str, Series]
Points = list[tuple[float, float]]  # a step, and the value at that step

_MAX_POINTS = 2000  # more than a chart has pixels. The jobs of a sweep share this many
_MIN_POINTS_PER_JOB = 100
_MAX_GAPS = 200
# A value this many times the median would flatten the rest of its curve, so its chart gets a log scale.
_LOG_SCALE_RATIO = 20

_TREND_WINDOWS = 25  # the window of the moving mean fits into the run this many times
_MAX_TREND_POINTS = 300
_MAX_SORTED_VALUES = 1000  # a larger window is sampled before it is trimmed


@dataclass(frozen=True)
class ChartedMetric:
    """A logged metric that gets a chart.

    The kind decides how it is drawn. A `magnitude` is positive and may have spikes, a `share` is shown as a
    percentage, a `schedule` has no noise to smooth, and a `signed` metric may have any value.
    """

    key: str  # the name in metrics.jsonl
    title: str
    kind: Literal["magnitude", "share", "schedule", "signed"]

    @property
    def held_out_key(self) -> str:
        return f"eval_{self.key}"


_LOSS = ChartedMetric("loss", "Loss", "magnitude")
_TOKEN_ACCURACY = ChartedMetric("mean_token_accuracy", "Token accuracy", "share")
_LEARNING_RATE = ChartedMetric("learning_rate", "Learning rate", "schedule")
_GRADIENT_NORM = ChartedMetric("grad_norm", "Gradient norm", "magnitude")

# Logged by runs that learn from preferences.
_PREFERENCE_REWARDS = ChartedMetric("rewards", "Rewards", "signed")  # has a curve for chosen and for rejected replies
_REWARD_ACCURACY = ChartedMetric("rewards/accuracies", "Reward accuracy", "share")
_REWARD_MARGIN = ChartedMetric("rewards/margins", "Reward margin", "signed")

# Logged by runs that sample replies and score them.
_TOTAL_REWARD = ChartedMetric("reward", "Reward", "signed")
_SAMPLING_METRICS = (
    ChartedMetric("frac_reward_zero_std", "Groups with no signal", "share"),
    ChartedMetric("completions/clipped_ratio", "Replies cut short", "share"),
    ChartedMetric("completions/mean_length", "Tokens in a reply", "magnitude"),
)
_REWARD_FUNCTION_KEY = re.compile(r"rewards/(.+)/mean")

_KNOWN_METRICS = (
    _LOSS,
    _TOKEN_ACCURACY,
    _LEARNING_RATE,
    _GRADIENT_NORM,
    _REWARD_ACCURACY,
    _REWARD_MARGIN,
    _TOTAL_REWARD,
    *_SAMPLING_METRICS,
)
_KNOWN_KEYS = {
    *(metric.key for metric in _KNOWN_METRICS),
    *(metric.held_out_key for metric in _KNOWN_METRICS),
    "rewards/chosen",
    "rewards/rejected",
    "num_tokens",
}


@dataclass(frozen=True)
class Curve:
    """One line of a chart. page/charts.js reads these fields by name."""

    label: str
    colour: str  # the name of a variable in page/style.css
    points: Points
    trend: Points  # a moving mean, if the curve is smoothed
    is_held_out: bool
    gaps: list[int]  # steps at which the value was not finite


@dataclass(frozen=True)
class Chart:
    """One chart of a page. page/charts.js reads these fields by name."""

    title: str
    kind: str  # as in `ChartedMetric`
    curves: list[Curve]
    is_log: bool  # whether the y axis has a log scale
    steps_axis: int = 0  # charts with the same number show the same range of steps, and are zoomed together


@functools.lru_cache(maxsize=1024)
def is_charted(name: str) -> bool:
    """Return whether a page uses the logged metric of this name, in a chart or in a headline tile."""
    return name in _KNOWN_KEYS or bool(_REWARD_FUNCTION_KEY.fullmatch(name)) or _is_plugin_metric(name)


def _is_plugin_metric(name: str) -> bool:
    """Return whether a logged name is that of a separate term of the loss, or of a plugin's held-out score."""
    return name.startswith(LOSS_TERM) or is_plugins_score(name)


def run_charts(metrics: Metrics) -> list[Chart]:
    """Return the charts of one run's page. A metric with no finite value gets no chart."""
    charts = []
    for metric in _metrics_to_chart(metrics):
        chart = _make_chart(metric.title, metric, _run_curves(metrics, metric))
        if chart:
            charts.append(chart)
    return charts


def _metrics_to_chart(metrics: Metrics) -> list[ChartedMetric]:
    """Return what a run's page charts, in order. The names that the run logged decide which charts come first."""
    reward_functions = _reward_function_metrics(metrics)
    if reward_functions:
        charted = [_TOTAL_REWARD]
        if len(reward_functions) > 1:  # the chart of a single function would repeat that of the total
            charted.extend(reward_functions)
        charted.extend(_SAMPLING_METRICS)
    elif "rewards/chosen" in metrics:
        charted = [_LOSS, _PREFERENCE_REWARDS, _REWARD_ACCURACY, _REWARD_MARGIN]
    else:
        charted = [_LOSS, _TOKEN_ACCURACY]

    covered_keys = {metric.key for metric in (_LOSS, *charted, *reward_functions)}
    charted.extend([_LEARNING_RATE, _GRADIENT_NORM])
    for name in metrics:
        key = name.removeprefix("eval_")
        if _is_plugin_metric(name) and key not in covered_keys:
            charted.append(ChartedMetric(key, key, "signed"))
            covered_keys.add(key)
    return charted


def _reward_function_metrics(metrics: Metrics) -> list[ChartedMetric]:
    """Return a metric for each reward function whose mean was logged, as `rewards/NAME/mean`."""
    found = []
    for name in metrics:
        match = _REWARD_FUNCTION_KEY.fullmatch(name)
        if match:
            found.append(ChartedMetric(name, f"Reward: {match[1]}", "signed"))
    return found


def _run_curves(metrics: Metrics, metric: ChartedMetric) -> list[Curve]:
    """Return the curves that a run logged for one chart: training and held-out, or chosen and rejected."""
    if metric is _PREFERENCE_REWARDS:
        wanted = [("rewards/chosen", "chosen", "chosen"), ("rewards/rejected", "rejected", "rejected")]
    else:
        wanted = [(metric.key, "training", "series-1"), (metric.held_out_key, "held-out", "series-2")]

    curves = []
    for key, label, colour in wanted:
        if key in metrics:
            curves.append(_make_curve(metrics[key], key, metric, label, colour, _MAX_POINTS))
    return curves


@dataclass(frozen=True)
class Overlay:
    """A chart that has one curve for each of several runs."""

    title: str
    metric: ChartedMetric
    key: str  # the name under which the curve is logged


def sweep_overlays(objective: Objective, *, samples_replies: bool) -> list[Overlay]:
    """Return the charts for the jobs of a sweep. An objective that they would not show gets one too, as the first.

    Where runs sample replies, the reward takes the place of the loss, which says nothing of how good a policy is.
    """
    overlays = [
        Overlay("Training loss", _LOSS, _LOSS.key),
        Overlay("Held-out reward accuracy", _REWARD_ACCURACY, _REWARD_ACCURACY.held_out_key),
        Overlay("Held-out loss", _LOSS, _LOSS.held_out_key),
        Overlay(_REWARD_ACCURACY.title, _REWARD_ACCURACY, _REWARD_ACCURACY.key),
    ]
    if samples_replies:
        overlays = [
            Overlay(_TOTAL_REWARD.title, _TOTAL_REWARD, _TOTAL_REWARD.key),
            Overlay("Held-out reward", _TOTAL_REWARD, _TOTAL_REWARD.held_out_key),
        ]
    overlays.extend(Overlay(metric.title, metric, metric.key) for metric in (_LEARNING_RATE, _GRADIENT_NORM))

    own = _objective_overlay(objective, samples_replies=samples_replies)
    if objective.is_held_out and all(overlay.key != own.key for overlay in overlays):
        overlays.insert(0, own)
    return overlays


def comparison_overlays(objective: Objective, *, samples_replies: bool) -> list[Overlay]:
    """Return the two charts for a set of runs in a comparison: how training went, and the figure that ranks them."""
    training = Overlay("Training loss", _LOSS, _LOSS.key)
    if samples_replies:
        training = Overlay(_TOTAL_REWARD.title, _TOTAL_REWARD, _TOTAL_REWARD.key)
    return [training, _objective_overlay(objective, samples_replies=samples_replies)]


def _objective_overlay(objective: Objective, *, samples_replies: bool) -> Overlay:
    """Return the chart of an objective's held-out figure. For one that has no curve, return that of the loss."""
    name = objective.name if objective.is_held_out else "loss"
    if name == "loss" and samples_replies:
        name = _TOTAL_REWARD.key
    if name == "loss":
        return Overlay("Held-out loss", _LOSS, _LOSS.held_out_key)

    logged_names = {ours: logged for logged, ours in SCORES.items()}
    title = f"Held-out {name.replace('_', ' ')}"
    metric = ChartedMetric(name, title, "share" if objective.is_share else "signed")
    return Overlay(title, metric, logged_names.get(name, metric.held_out_key))


def job_curves(
    metrics: Metrics, overlays: Sequence[Overlay], label: str, colour: str, job_count: int
) -> dict[str, Curve]:
    """Return one job's curves for these charts, by the names under which they were logged.

    The curves are small, so the caller needs to hold the whole metrics of only one job at a time.
    """
    max_points = max(_MIN_POINTS_PER_JOB, _MAX_POINTS // job_count)
    curves = {}
    for overlay in overlays:
        key = overlay.key
        if key in metrics:
            curves[key] = _make_curve(metrics[key], key, overlay.metric, label, colour, max_points)
    return curves


def overlaid_charts(overlays: Sequence[Overlay], curves_of_jobs: Sequence[Mapping[str, Curve]]) -> list[Chart]:
    """Return those of these charts that have any curve, given the result of `job_curves` for each job."""
    charts = []
    for overlay in overlays:
        curves = [curves_of_job[overlay.key] for curves_of_job in curves_of_jobs if overlay.key in curves_of_job]
        chart = _make_chart(overlay.title, overlay.metric, curves)
        if chart:
            charts.append(chart)
    return charts


def _make_chart(title: str, metric: ChartedMetric, curves: list[Curve]) -> Chart | None:
    """Return a chart of these curves, or None if they have no points. A large spike gives the chart a log scale."""
    values: list[float] = []
    for curve in curves:
        values.extend(value for _, value in curve.points)
    if not values:
        return None

    may_be_log = metric.kind == "magnitude" and min(values) > 0
    is_log = may_be_log and max(values) > _LOG_SCALE_RATIO * statistics.median(values)
    return Chart(title, metric.kind, curves, is_log)


def _make_curve(series: Series, key: str, metric: ChartedMetric, label: str, colour: str, max_points: int) -> Curve:
    """Return the series that was logged under `key` as a curve of at most `max_points` points.

    The curve of a noisy training metric also gets a moving mean.
    """
    is_held_out = key.startswith("eval_")
    points = _thin_keeping_extremes(series, max_points)

    trend: Points = []
    if not is_held_out and metric.kind != "schedule":
        trend = _moving_mean(series, trimmed=metric.kind == "magnitude")

    gap_stride = len(series.gaps) // _MAX_GAPS + 1
    return Curve(label, colour, _round_values(points), _round_values(trend), is_held_out, series.gaps[::gap_stride])


def _thin_keeping_extremes(series: Series, max_points: int) -> Points:
    """Return at most `max_points` points of a series: the first, the last, and the lowest and highest of each stretch.

    A spike of a single step therefore survives.
    """
    values = series.values
    if len(values) <= max_points:
        return list(zip(series.steps, values, strict=True))

    stretch_count = max_points // 2 - 1
    stretch_length = math.ceil(len(values) / stretch_count)
    kept = {0, len(values) - 1}
    for start in range(0, len(values), stretch_length):
        stretch = values[start : start + stretch_length]
        kept.add(start + stretch.index(min(stretch)))
        kept.add(start + stretch.index(max(stretch)))
    return [(series.steps[index], values[index]) for index in sorted(kept)]


def _moving_mean(series: Series, *, trimmed: bool) -> Points:
    """Return the moving mean of a series at evenly spaced steps, or no points if the series is too short.

    The window is centred, and narrower near the start, so that the mean follows the first steep fall. With `trimmed`,
    each window's highest and lowest values are left out, or one spike would look like a long plateau.
    """
    count = len(series.values)
    half_window = count // (2 * _TREND_WINDOWS)
    if half_window == 0:
        return []

    centres = list(range(0, count, math.ceil(count / _MAX_TREND_POINTS)))
    if centres[-1] != count - 1:
        centres.append(count - 1)

    points: Points = []
    for centre in centres:
        radius = min(half_window + 1, centre)
        window = series.values[centre - radius : centre + radius + 1]
        if trimmed and len(window) > 2:
            window = _without_outliers(window)
        points.append((series.steps[centre], sum(window) / len(window)))
    return points


def _without_outliers(values: list[float]) -> list[float]:
    """Return the values sorted, without their lowest and highest tenth. A long list is sampled first, for speed."""
    stride = math.ceil(len(values) / _MAX_SORTED_VALUES)
    ordered = sorted(values[::stride])
    tenth = math.ceil(len(ordered) / 10)
    return ordered[tenth:-tenth]


def _round_values(points: Points) -> Points:
    """Round each value to six significant digits, which keeps the page small."""
    return [(step, float(f"{value:.6g}")) for step, value in points]
