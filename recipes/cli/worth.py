"""Prints whether tuning was worth it, after a run and after `evaluate`."""

from __future__ import annotations

from recipes.run_folder.schema import Worth
from recipes.terminal.console import say

VERDICT_COLOURS = {"better": "bold green", "worse": "bold red", "within noise": "yellow"}


def show_worth(worth: Worth) -> None:
    """Print the sentence on the best baseline, how the baselines were had, and what to try."""
    say(worth.text, VERDICT_COLOURS[worth.verdict])
    for note in worth.notes:
        say(f"note: {note}", "dim")
    if worth.advice:
        say("What to try:", "bold")
    for advice in worth.advice:
        say(f"  {advice.text}:")
        say(f"    {advice.command}", "cyan")
