"""Prints the result of `tunewright plan`: the choices, a bar of memory for each device, and whether the run fits."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from rich.text import Text

from recipes.cli.opening import Line, layout_in_words, show_panel
from recipes.core.run import Plan
from recipes.terminal.console import console, say, warn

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
