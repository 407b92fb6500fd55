"""The lines after training: what was learnt, where it is, and what to type next."""

from __future__ import annotations

import math
from pathlib import Path

from recipes.core.run import Recipe, Summary
from recipes.run_folder.folder import MODEL, REPORT
from recipes.terminal.console import command_line, say


def show_closing(recipe: Recipe, summary: Summary, folder: Path, *, suggests: bool) -> None:
    before, after = summary["eval_before"], summary["eval_after"]
    if before and after:
        say(f"Held-out loss: {_change(before['loss'], after['loss'])}", "bold")
        if "reward_accuracy" in after:
            accuracy, pairs = after["reward_accuracy"], summary["data"]["held_out_rows"]
            say(f"Held-out reward accuracy: {accuracy:.0%} of {pairs:,} pairs are ranked as labelled", "bold")
    else:
        say(f"Mean training loss: {_number(summary['train_loss'])}. No rows were held out.", "bold")
    peaks = (f"{rank['peak_memory_gib']:.2f}" for rank in summary["ranks"])
    say(f"Peak memory{' by rank' if summary['world_size'] > 1 else ''}: {', '.join(peaks)} GiB")
    say(f"The model is in {folder / MODEL}")
    if not suggests:
        return
    if (folder / REPORT).is_file():
        say(f"The report is {folder / REPORT}")
    say("\nNext:")
    for command in ("chat", "evaluate", "export") if after else ("chat", "export"):
        own = [f"recipe={recipe.file}"] * bool(recipe.file and command == "evaluate")
        say("  " + command_line(command, f"run={folder}", *own), "cyan")
    if recipe.next_step:
        command, words = recipe.next_step
        say(words)
        say("  " + command_line(command, f"model.name={folder}"), "cyan")


def _change(before: float | None, after: float | None) -> str:
    change = f" ({after / before - 1:+.1%})" if before and after else ""
    return f"{_number(before)} before, {_number(after)} after{change}"


def _number(value: float | None) -> str:
    return f"{math.nan if value is None else value:.4f}"
