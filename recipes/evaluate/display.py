"""An evaluation in the terminal."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.table import Table
from rich.text import Text

from recipes.inference.display import side_by_side
from recipes.terminal.console import console, plain, say

_COLOURS = {"better": "bold green", "worse": "bold red", "within noise": "yellow"}
_PROMPT_CHARACTERS, _REPLY_CHARACTERS = 400, 600
_GENERAL, _LABELS, _PLACES = 2, 12, 5
_MARKS = {True: "right: ", False: "wrong: ", None: ""}


def show_evaluation(evaluation: Mapping[str, Any], samples: int) -> None:
    other = "against" if evaluation["against"] else "base"
    for sample in evaluation["general_samples"][: min(samples, _GENERAL)]:
        _show_sample(f"a general prompt whose reply changed much: drift {sample['drift']:.3f}", sample, other)
    wrong = [sample for sample in evaluation["samples"] if sample["is_right"] is False]
    for sample in [*wrong, *(one for one in evaluation["samples"] if one["is_right"] is not False)][:samples]:
        _show_sample(_MARKS[sample["is_right"]] + sample["origin"], sample, other)

    _show_differences(evaluation["differences"])
    which = "It is set against" if evaluation["against"] else "The base model is"
    step = f" The tuned weights are those of step {evaluation['step']:,}." if evaluation["step"] else ""
    say(f"{evaluation['rows']:,} rows: {evaluation['data']}. {which} {evaluation['base']}.{step}", "bold")
    shown = [metric for name, metric in evaluation["metrics"].items() if name not in evaluation["not_shown"]]
    _show_metrics("", shown, other)
    if "fields" in evaluation:
        _show_metrics("field", evaluation["fields"].values(), other)
    if "labels" in evaluation:
        _show_labels(evaluation["labels"]["each"])
    say("Under each figure is its 95% interval.", "dim")
    if wrong:
        places = "; ".join(sample["origin"] for sample in wrong[:_PLACES]) + "; and more" * (len(wrong) > _PLACES)
        say(f"Replies that are not the reference's: {len(wrong):,}. A reference may be wrong too, so look at {places}")
    for note in evaluation["notes"]:
        say(f"note: {note}", "dim")


def _show_sample(title: str, sample: Mapping[str, Any], other: str) -> None:
    console.rule(plain(title), align="left", style="dim")
    prompt = sample["prompt"].rstrip()
    console.print(plain("[...] " * (len(prompt) > _PROMPT_CHARACTERS) + prompt[-_PROMPT_CHARACTERS:], "dim"))
    headings = {"reference": "reference", "base": other, "tuned": "tuned"}
    console.print(
        side_by_side({word: _start(sample[name]) for name, word in headings.items() if sample.get(name) is not None}),
        "",
    )


def _show_differences(settings: Mapping[str, Sequence[Any]]) -> None:
    table = _table("setting", "against", "tuned")
    for key, values in settings.items():
        table.add_row(*map(plain, (key, *values)))
    if settings:
        console.print(table, "")


def _show_metrics(heading: str, metrics: Iterable[Mapping[str, Any]], other: str) -> None:
    table = _table(heading, other, "tuned", "change")
    for metric in metrics:
        cells = (_cell(metric[name], metric["unit"], "+" * (name == "change")) for name in ("base", "tuned", "change"))
        is_a_distance = metric["label"] == "drift" and not metric["base"]["value"]  # any tuning has some
        verdict = Text("" if is_a_distance else f"\n  {metric['verdict']}", _COLOURS[metric["verdict"]])
        table.add_row(plain(metric["label"]) + verdict, *cells)
    console.print(table)


def _show_labels(labels: Mapping[str, Any]) -> None:
    """The report has them all, and the base model's too."""
    table = _table("label" + ", the commonest" * (len(labels) > _LABELS), "rows", "precision", "recall")
    for name in sorted(labels, key=lambda name: -labels[name]["rows"])[:_LABELS]:
        cells = (_cell(labels[name][figure]["tuned"], "share", "") for figure in ("precision", "recall"))
        table.add_row(plain(name), f"{labels[name]['rows']:,}", *cells)
    console.print(table)


def _table(first: str, *others: str) -> Table:
    table = Table(box=None, header_style="bold", pad_edge=False)
    table.add_column(first, overflow="fold")
    for heading in others:
        table.add_column(heading, justify="right", overflow="fold")
    return table


def _cell(estimate: Mapping[str, float | None], unit: str, sign: str) -> Text:
    value, ends = estimate["value"], [estimate["low"], estimate["high"]]
    if value is None:
        return plain("none", "dim")
    if unit == "share":
        fine = coarse = ".1%"
    elif 1e3 <= abs(value) < 1e9:
        fine = coarse = ",.0f"
    else:
        fine, coarse = "#.4g", ".3g"
    interval = "" if None in ends else " to ".join(format(end, sign + coarse) for end in ends)
    return plain(f"{value:{sign}{fine}}\n") + plain(interval, "dim")


def _start(text: str) -> str:
    return text[:_REPLY_CHARACTERS] + " [...]" * (len(text) > _REPLY_CHARACTERS)
