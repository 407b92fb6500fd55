"""The sentence that says whether tuning beat the best baseline."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from recipes.evaluate.intervals import Comparison, Estimate
from recipes.evaluate.measures import FROM_CHANCE
from recipes.evaluate.verdict import ENOUGH_ROWS
from recipes.run_folder.schema import Worth

BASELINE_NAMES = {
    "base": "the base model",
    "commonest": "the commonest answer",
    "tfidf": "TF-IDF with a linear model",
    "few_shot": "the prompted base model",
}
_WIDEST_USEFUL_INTERVAL = 0.1  # of a difference between two shares
_WORST_FIRST = ("worse", "within noise", "better")


def judge_worth(figure: str, baselines: Mapping[str, Comparison], *, better: int = 1) -> Worth:
    """Return whether the tuned model beats the best of the baselines, each of which is a comparison's `base`.

    It does only if it beats each beyond noise. `better` is -1 if less of the figure is better.
    """

    def lead_of_tuning(name: str) -> tuple[int, float]:
        return _WORST_FIRST.index(baselines[name].verdict), better * baselines[name].change.value

    best = min(baselines, key=lead_of_tuning)
    comparison = baselines[best]
    described = BASELINE_NAMES[best]
    figures = _describe_figures(comparison)
    lacks_rows = comparison.verdict == "within noise" and _has_too_few_rows(comparison)

    if comparison.verdict == "better" and len(baselines) == 1:
        text = f"Tuning beat {described}, and no other baseline was measured: {figures}."
    elif comparison.verdict == "better":
        text = f"Tuning beat the best baseline, {described}: {figures}."
    elif comparison.verdict == "worse":
        text = f"Tuning lost to {described}: {figures}."
    else:
        text = f"Too close to call between tuning and {described}: {figures}."
    if lacks_rows:
        text += " These rows are too few to tell."
    return Worth(figure=figure, best=best, verdict=comparison.verdict, lacks_rows=lacks_rows, text=text)


def named_after_baselines(baselines: Mapping[str, Comparison]) -> dict[str, Comparison]:
    """Return the comparisons, each with its baseline's name in words as its label."""
    return {name: replace(comparison, label=BASELINE_NAMES[name]) for name, comparison in baselines.items()}


def _has_too_few_rows(comparison: Comparison) -> bool:
    """Return whether a difference that matters could hide in the noise of so few rows."""
    change = comparison.change
    if change.low is None or change.high is None or comparison.rows < ENOUGH_ROWS:
        return True
    return comparison.unit == "share" and change.high - change.low > _WIDEST_USEFUL_INTERVAL


def _describe_figures(comparison: Comparison) -> str:
    """Return words such as `accuracy 90.0% against 80.0% on 200 rows (+10.0 points, 95% interval +4.0 to +16.0)`."""
    if comparison.label == FROM_CHANCE:  # the baseline ties on every pair
        comparison = replace(comparison, label="reward accuracy", base=Estimate(0.5))
    if comparison.unit == "share":
        values = f"{comparison.tuned.value:.1%} against {comparison.base.value:.1%}"
        change = _describe_change(comparison.change.transformed(lambda share: 100 * share), "+.1f", " points")
    else:
        values = f"{comparison.tuned.value:.3f} against {comparison.base.value:.3f}"
        change = _describe_change(comparison.change, "+.3f", "")
    noun = "row" if comparison.rows == 1 else "rows"
    return f"{comparison.label} {values} on {comparison.rows:,} {noun} ({change})"


def _describe_change(change: Estimate, number_format: str, unit: str) -> str:
    value = f"{change.value:{number_format}}{unit}"
    if change.low is None or change.high is None:
        return f"{value}, with no interval"
    return f"{value}, 95% interval {change.low:{number_format}} to {change.high:{number_format}}"
