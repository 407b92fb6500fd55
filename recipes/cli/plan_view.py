"""Prints the result of `tunewright plan`: the choices, a bar of memory for each device, and whether the run fits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.table import Table
from rich.text import Text

from recipes.cli.opening import Line, layout_in_words, show_panel
from recipes.cli.sweep import describe_settings
from recipes.core.run import Plan
from recipes.terminal.console import console, plain, say, warn

# The parts of a memory bar. Each has a letter too, for a terminal without colour.
_COLOURS = {"weights": "blue", "gradients": "magenta", "optimizer": "cyan", "activations": "green", "other": "yellow"}
_LETTERS = {"weights": "W", "gradients": "G", "optimizer": "O", "activations": "A", "other": "+"}
_BAR_WIDTH = 50
_MAX_BARS = 8


def show_plan(report: Mapping[str, Any], plan: Plan) -> None:
    """Print a plan for a person. `report` is what `tunewright plan json=true` would print."""
    show_panel("Tunewright plan", _panel_lines(report, plan))
    if report["memory_gib"]:
        _show_memory(report, plan)
    for warning in plan.placement.warnings:
        warn(warning)

    if report["fits"]:
        say("It fits.", "bold green")
    problem_style = "bold red" if report["memory_gib"] else "bold"
    for problem in report["problems"]:
        say(problem[0].upper() + problem[1:], problem_style)
    if report["suggestions"]:
        say("Each of these would fit:")
        for overrides, note in zip(report["suggestions"], report["suggestion_notes"], strict=True):
            console.print(Text(f"  {overrides}", "cyan") + Text(f"  ({note})", "dim"), soft_wrap=True)


def show_plans(jobs: Sequence[Mapping[str, Any]]) -> None:
    """Print one table of what fits. `jobs` is that field of what `tunewright plan -m json=true` would print."""
    keys = list(dict.fromkeys(key for job in jobs for key in job["settings"]))
    table = Table(box=None, header_style="bold")
    for heading in [*keys, "layout"]:
        table.add_column(plain(heading), overflow="fold")
    for heading in ("GiB", "of", "fits"):
        table.add_column(heading, justify="right", no_wrap=True)

    for job in jobs:
        cells = [*(job["settings"].get(key, "") for key in keys), *_plan_cells(job)]
        table.add_row(*[plain(cell) for cell in cells], style="green" if job.get("fits") else "")
    console.print(table)

    fitting_count = sum(bool(job.get("fits")) for job in jobs)
    say(
        f"{fitting_count} of {len(jobs)} fit. For one job's memory, and for what would make it fit, plan it without -m."
    )
    for reason, alike in _jobs_by_reason(jobs).items():
        others = f" and {len(alike) - 1} more" if len(alike) > 1 else ""
        warn(f"{describe_settings(alike[0]['settings'])}{others}: {reason}")


def _plan_cells(job: Mapping[str, Any]) -> list[str]:
    """Return a job's layout, the memory that it needs and has on each device, and whether it fits."""
    if job["error"]:
        return ["", "", "", "error"]
    layout = job["parallel"]
    if job["devices"] > 1:
        layout += f" x{job['devices']}"
    if job["memory_gib"] is None:
        return [layout, "", "", "unknown"]
    return [layout, f"{job['memory_gib']['total']:.1f}", f"{job['free_gib']:.1f}", "yes" if job["fits"] else "no"]


def _jobs_by_reason(jobs: Sequence[Mapping[str, Any]]) -> dict[str, list[Mapping[str, Any]]]:
    """Return each error or shortage that the table's figures do not explain, with the jobs that have it."""
    by_reason = defaultdict(list)
    for job in jobs:
        if job["error"]:
            by_reason[job["error"]].append(job)
        elif job["memory_gib"] is None or job["memory_gib"]["total"] <= job["free_gib"]:
            for problem in job["problems"]:
                by_reason[problem].append(job)
    return by_reason


def _panel_lines(report: Mapping[str, Any], plan: Plan) -> Iterator[Line]:
    """Yield the label, value and remark of each line in the plan's panel."""
    model_size = ""
    if "parameters" in report:
        model_size = f"{report['parameters']:,} parameters"
    yield "model", report["model"], model_size
    yield "devices", plan.placement.label, ""
    yield "parallel", layout_in_words(plan), plan.parallel.reason
    yield "precision", plan.precision.value, plan.precision.reason
    yield "quantization", plan.quantization.value, plan.quantization.reason
    if not report["memory_gib"]:
        return

    yield "planned for", report["planned_for"], ""
    rows = report["micro_batch_size"]
    noun = "rows" if rows > 1 else "row"
    savings = f"{report['recomputed_layers'] or 'no'} layers checkpointed"
    if plan.tiles_mlp:
        savings += ", MLPs in tiles"
    yield "worst micro-batch", f"{report['tokens_per_pass']:,} tokens in {rows} {noun}", savings
    yield "longest row", f"{report['longest_row']:,} tokens would fit", "a forecast; the model may allow fewer"
    yield "besides", f"{report['host_gib']:.1f} GiB of host memory, {report['disk_gib']:.1f} GiB of disk", ""


def _show_memory(report: Mapping[str, Any], plan: Plan) -> None:
    """Print a bar of planned memory for each device, and a legend with the GiB of each part."""
    memory = report["memory_gib"]
    device_word = "GPU" if plan.placement.kind == "cuda" else "rank"
    bar_count = min(report["devices"], _MAX_BARS)
    if plan.placement.stages > 1:
        bar_count = 1  # of a model that is split over devices, only the first stage is shown, which is the fullest
    for index in range(bar_count):
        console.print(Text(f"{device_word} {index} ") + _memory_bar(memory, report["free_gib"]), soft_wrap=True)

    legend = [Text(_LETTERS[part], colour) + f" {part} {memory[part]:.1f}" for part, colour in _COLOURS.items()]
    console.print(Text("  ").join(legend), "", sep="\n", soft_wrap=True)


def _memory_bar(memory_gib: Mapping[str, float], free_gib: float) -> Text:
    """Return a bar with a run of letters for each part of the memory, and a `|` where the device's free memory ends."""
    cells_per_gib = _BAR_WIDTH / max(free_gib, memory_gib["total"])
    bar = Text()
    filled_gib = 0.0
    for part, colour in _COLOURS.items():
        filled_gib += memory_gib[part]
        cells = round(filled_gib * cells_per_gib) - len(bar)
        bar.append(_LETTERS[part] * cells, f"reverse {colour}")
    bar.append("." * (_BAR_WIDTH - len(bar)), "dim")

    limit = round(free_gib * cells_per_gib)
    return bar[:limit] + Text("|", "bold") + bar[limit:] + f" {memory_gib['total']:.1f} of {free_gib:.1f} GiB"
