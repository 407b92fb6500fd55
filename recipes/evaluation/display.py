"""An evaluation in the terminal."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rich.table import Table
from rich.text import Text

from recipes.inference.display import side_by_side
from recipes.terminal.console import console, plain, say

_COLOURS = {"better": "bold green", "worse": "bold red", "within noise": "yellow"}
_PROMPT_CHARACTERS, _REPLY_CHARACTERS = 400, 600


def show_evaluation(evaluation: Mapping[str, Any], samples: int) -> None:
    for number, sample in enumerate(evaluation["samples"][:samples], 1):
        console.rule(f"sample {number}", align="left", style="dim")
        prompt = sample["prompt"].rstrip()
        console.print(plain("[...] " * (len(prompt) > _PROMPT_CHARACTERS) + prompt[-_PROMPT_CHARACTERS:], "dim"))
        console.print(side_by_side({name: _start(sample[name]) for name in ("reference", "base", "tuned")}), "")

    say(f"{evaluation['rows']:,} rows: {evaluation['data']}. The base model is {evaluation['base']}.", "bold")
    table = Table(box=None, header_style="bold", pad_edge=False)
    table.add_column(no_wrap=True)
    for heading in ("base", "tuned", "change"):
        table.add_column(heading, justify="right", overflow="fold")
    for metric in evaluation["metrics"].values():
        cells = (_cell(metric[name], metric["unit"], "+" * (name == "change")) for name in ("base", "tuned", "change"))
        table.add_row(plain(metric["label"]) + Text(f"\n  {metric['verdict']}", _COLOURS[metric["verdict"]]), *cells)
    console.print(table)
    say("Under each figure is its 95% interval.", "dim")
    for note in evaluation["notes"]:
        say(f"note: {note}", "dim")


def _cell(estimate: Mapping[str, float | None], unit: str, sign: str) -> Text:
    value, ends = estimate["value"], [estimate["low"], estimate["high"]]
    fine, coarse = (".1%", ".1%") if unit == "share" else ("#.4g", ".3g")
    interval = "" if None in ends else " to ".join(format(end, sign + coarse) for end in ends)
    return plain(f"{value:{sign}{fine}}\n") + plain(interval, "dim")


def _start(text: str) -> str:
    return text[:_REPLY_CHARACTERS] + " [...]" * (len(text) > _REPLY_CHARACTERS)
