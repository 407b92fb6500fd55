"""What `recipes.plan` shows: the choices, a bar of memory for each device, the verdict and the ways out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from rich.text import Text

from recipes.cli.opening import Line, layout_in_words, show_panel
from recipes.core.run import Plan
from recipes.terminal.console import console, say, warn

# Each has a letter, for where there is no colour.
_PARTS = {"weights": "blue", "gradients": "magenta", "optimizer": "cyan", "activations": "green", "other": "yellow"}
_LETTERS = dict(zip(_PARTS, "WGOA+", strict=True))
_WIDTH, _MOST_BARS = 50, 8


def show_plan(report: Mapping[str, Any], plan: Plan) -> None:
    show_panel("Tunewright plan", _lines(report, plan))
    if memory := report["memory_gib"]:
        kind = "GPU" if plan.placement.kind == "cuda" else "rank"
        bars = 1 if plan.placement.stages > 1 else min(report["devices"], _MOST_BARS)  # the first stage is the fullest
        for number in range(bars):
            console.print(Text(f"{kind} {number} ") + _bar(memory, report["free_gib"]), soft_wrap=True)
        legend = (Text(_LETTERS[name], colour) + f" {name} {memory[name]:.1f}" for name, colour in _PARTS.items())
        console.print(Text("  ").join(legend), "", sep="\n", soft_wrap=True)
    for warning in plan.placement.warnings:
        warn(warning)
    if report["fits"]:
        say("It fits.", "bold green")
    for problem in report["problems"]:
        say(problem[0].upper() + problem[1:], "bold red" if memory else "bold")
    if report["suggestions"]:
        say("Each of these would fit:")
        for overrides, note in zip(report["suggestions"], report["suggestion_notes"], strict=True):
            console.print(Text(f"  {overrides}", "cyan") + Text(f"  ({note})", "dim"), soft_wrap=True)


def _lines(report: Mapping[str, Any], plan: Plan) -> Iterator[Line]:
    yield "model", report["model"], f"{report['parameters']:,} parameters" if "parameters" in report else ""
    yield "devices", plan.placement.label, ""
    yield "parallel", layout_in_words(plan), plan.parallel.reason
    for name in ("precision", "quantization"):
        yield name, getattr(plan, name).value, getattr(plan, name).reason
    if report["memory_gib"]:
        yield "planned for", report["planned_for"], ""
        rows, tokens, layers = (report[key] for key in ("micro_batch_size", "tokens_per_pass", "recomputed_layers"))
        yield (
            "worst micro-batch",
            f"{tokens:,} tokens in {rows} row{'s' * (rows > 1)}",
            f"{layers or 'no'} layers checkpointed" + ", MLPs in tiles" * plan.tiles_mlp,
        )
        yield (
            "longest row",
            f"{report['longest_row']:,} tokens would fit",
            "a forecast; the model may allow fewer",
        )
        yield "besides", f"{report['host_gib']:.1f} GiB of host memory, {report['disk_gib']:.1f} GiB of disk", ""


def _bar(memory: Mapping[str, float], free: float) -> Text:
    """`|` is where the device's memory ends."""
    scale, bar, filled = _WIDTH / max(free, memory["total"]), Text(), 0.0
    for name, colour in _PARTS.items():
        filled += memory[name]
        bar.append(_LETTERS[name] * (round(filled * scale) - len(bar)), f"reverse {colour}")
    bar.append("." * (_WIDTH - len(bar)), "dim")
    end = round(free * scale)
    return bar[:end] + Text("|", "bold") + bar[end:] + f" {memory['total']:.1f} of {free:.1f} GiB"
