"""Prints an evaluation in the terminal, from its JSON."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.table import Table
from rich.text import Text

from recipes.cli.worth import VERDICT_COLOURS, show_worth
from recipes.inference.display import side_by_side
from recipes.run_folder.schema import Worth
from recipes.terminal.console import console, plain, say

_TITLE_BY_IS_RIGHT = {True: "right: ", False: "wrong: ", None: ""}
_PROMPT_CHARACTERS = 400
_REPLY_CHARACTERS = 600
_MOST_GENERAL_SAMPLES = 2
_MOST_LABELS = 12
_MOST_ORIGINS = 5


def show_evaluation(evaluation: Mapping[str, Any], sample_count: int) -> None:
    """Print up to `sample_count` of the replies, then the figures and the notes, and last the baselines."""
    base_heading = "against" if evaluation["against"] else "base"
    changes = evaluation["changes"]

    for sample in evaluation["general_samples"][: min(sample_count, _MOST_GENERAL_SAMPLES)]:
        _show_sample(f"a general prompt whose reply changed much: drift {sample['drift']:.3f}", sample, base_heading)
    for title, sample in _titled_samples(evaluation["samples"], are_free=changes is not None)[:sample_count]:
        _show_sample(title, sample, base_heading)

    _show_differences(evaluation["differences"])
    _show_what_was_compared(evaluation)
    _show_figures(evaluation, base_heading)
    if changes:
        _show_changes(changes)
    else:
        _show_origins_of_wrong_replies([sample for sample in evaluation["samples"] if sample["is_right"] is False])
    for note in evaluation["notes"]:
        say(f"note: {note}", "dim")

    if evaluation["worth"]:
        _show_baselines(evaluation)


def _titled_samples(samples: Sequence[Mapping[str, Any]], *, are_free: bool) -> list[tuple[str, Mapping[str, Any]]]:
    """Return the samples with a title each: of free replies the most changed first, and otherwise the wrong ones."""
    if are_free:
        by_change = sorted(samples, key=lambda sample: -sample["change"])
        return [(f"{sample['change']:.0%} of the words changed: {sample['origin']}", sample) for sample in by_change]
    wrong_first = sorted(samples, key=lambda sample: sample["is_right"] is not False)
    return [(_TITLE_BY_IS_RIGHT[sample["is_right"]] + sample["origin"], sample) for sample in wrong_first]


def _show_changes(changes: Mapping[str, Any]) -> None:
    """Print how many of the free replies changed, and their mean length before and after."""
    tokens = changes["tokens"]
    say(
        f"Replies that changed: {changes['changed']:,} of {changes['replies']:,} ({changes['share']['value']:.0%}). "
        f"The mean length went from {tokens['base']['value']:,.1f} to {tokens['tuned']['value']:,.1f} tokens.",
        "bold",
    )


def _show_baselines(evaluation: Mapping[str, Any]) -> None:
    """Print the task's figure for each baseline beside the tuned model's, and whether tuning beat the best."""
    worth = Worth.model_validate(evaluation["worth"])
    say("")
    if evaluation["baselines"]:
        heading = f"{evaluation['metrics'][worth.figure]['label']}, beside"
        _show_metrics(heading, evaluation["baselines"].values(), "baseline")
    show_worth(worth)


def _show_sample(title: str, sample: Mapping[str, Any], base_heading: str) -> None:
    """Print the end of a prompt, and under it the start of the reference and of both models' replies."""
    console.rule(plain(title), align="left", style="dim")
    prompt = sample["prompt"].rstrip()
    if len(prompt) > _PROMPT_CHARACTERS:
        prompt = "[...] " + prompt[-_PROMPT_CHARACTERS:]
    console.print(plain(prompt, "dim"))

    columns = {}
    for key, heading in (("reference", "reference"), ("base", base_heading), ("tuned", "tuned")):
        text = sample.get(key)
        if text is None:
            continue
        if len(text) > _REPLY_CHARACTERS:
            text = text[:_REPLY_CHARACTERS] + " [...]"
        columns[heading] = text
    console.print(side_by_side(columns), "")


def _show_differences(settings: Mapping[str, Sequence[Any]]) -> None:
    """Print a table of the settings in which the two runs differ, if there are any."""
    if not settings:
        return
    table = _table("setting", "against", "tuned")
    for key, (theirs, ours) in settings.items():
        table.add_row(plain(key), plain(theirs), plain(ours))
    console.print(table, "")


def _show_what_was_compared(evaluation: Mapping[str, Any]) -> None:
    """Print a line that names the rows, the other model, and the step of the tuned weights."""
    line = f"{evaluation['rows']:,} rows: {evaluation['data']}."
    if evaluation["against"]:
        line += f" It is set against {evaluation['base']}."
    else:
        line += f" The base model is {evaluation['base']}."
    if evaluation["step"]:
        line += f" The tuned weights are those of step {evaluation['step']:,}."
    say(line, "bold")


def _show_figures(evaluation: Mapping[str, Any], base_heading: str) -> None:
    """Print the table of figures, and those of each JSON field or each label where the task has such."""
    shown = [metric for name, metric in evaluation["metrics"].items() if name not in evaluation["not_shown"]]
    _show_metrics("", shown, base_heading)
    if "fields" in evaluation:
        _show_metrics("field", evaluation["fields"].values(), base_heading)
    if "labels" in evaluation:
        _show_labels(evaluation["labels"]["each"])
    say("Under each figure is its 95% interval.", "dim")


def _show_metrics(heading: str, metrics: Iterable[Mapping[str, Any]], base_heading: str) -> None:
    """Print a table with each figure's verdict, its value for both models, and its change."""
    table = _table(plain(heading), base_heading, "tuned", "change")
    for metric in metrics:
        label = plain(metric["label"])
        is_drift_from_base = metric["label"] == "drift" and not metric["base"]["value"]
        if not is_drift_from_base:  # any tuning drifts a little, so that gets no verdict
            label += Text(f"\n  {metric['verdict']}", VERDICT_COLOURS[metric["verdict"]])
        unit = metric["unit"]
        table.add_row(
            label, _cell(metric["base"], unit), _cell(metric["tuned"], unit), _cell(metric["change"], unit, sign="+")
        )
    console.print(table)


def _show_labels(labels: Mapping[str, Any]) -> None:
    """Print the tuned model's precision and recall on the commonest labels. The report has all, for both models."""
    heading = "label"
    if len(labels) > _MOST_LABELS:
        heading += ", the commonest"

    table = _table(heading, "rows", "precision", "recall")
    commonest = sorted(labels, key=lambda name: -labels[name]["rows"])[:_MOST_LABELS]
    for name in commonest:
        label = labels[name]
        precision = _cell(label["precision"]["tuned"], "share")
        recall = _cell(label["recall"]["tuned"], "share")
        table.add_row(plain(name), f"{label['rows']:,}", precision, recall)
    console.print(table)


def _show_origins_of_wrong_replies(wrong: Sequence[Mapping[str, Any]]) -> None:
    """Print how many replies were wrong, and where the first few of their rows are in the user's file."""
    if not wrong:
        return
    origins = "; ".join(sample["origin"] for sample in wrong[:_MOST_ORIGINS])
    if len(wrong) > _MOST_ORIGINS:
        origins += "; and more"
    say(f"Replies that are not the reference's: {len(wrong):,}. A reference may be wrong too, so look at {origins}")


def _table(first_heading: str | Text, *other_headings: str) -> Table:
    """Return an empty table without borders. All columns but the first are aligned right."""
    table = Table(box=None, header_style="bold", pad_edge=False)
    table.add_column(first_heading, overflow="fold")
    for heading in other_headings:
        table.add_column(heading, justify="right", overflow="fold")
    return table


def _cell(estimate: Mapping[str, float | None], unit: str, sign: str = "") -> Text:
    """Return a table cell with an estimate's value, and its interval under that. `sign="+"` marks positive numbers."""
    value = estimate["value"]
    if value is None:
        return plain("none", "dim")

    if unit == "share":
        value_format = interval_format = sign + ".1%"
    elif 1e3 <= abs(value) < 1e9:
        value_format = interval_format = sign + ",.0f"
    else:
        value_format = sign + "#.4g"
        interval_format = sign + ".3g"

    interval = ""
    if estimate["low"] is not None and estimate["high"] is not None:
        interval = f"{estimate['low']:{interval_format}} to {estimate['high']:{interval_format}}"
    return plain(f"{value:{value_format}}\n") + plain(interval, "dim")
