"""Prints the first suspects in the terminal, and what to do with the list."""

from __future__ import annotations

from recipes.data.correction_list import HOW_TO_DECIDE
from recipes.report.suspects import ShownSuspect, Suspects
from recipes.terminal.console import console, plain, say

_MOST_SHOWN = 5
_CHARACTERS = 200


def show_suspects(suspects: Suspects) -> None:
    """Print the most suspect rows, what each check found, and the notes."""
    for suspect in suspects.first[:_MOST_SHOWN]:
        _show_suspect(suspect)

    say(suspects.headline, "bold")
    for check in suspects.checks:
        say(f"  {check.name}: {check.in_words}")
    for reason, count in suspects.left_out.items():
        say(f"  not checked ({reason}): {count:,}")
    for note in suspects.notes:
        say(f"note: {note}", "dim")

    say(f"The list is {suspects.to}")
    if suspects.suspects:
        say(HOW_TO_DECIDE)
        say(f"Then train with {suspects.setting}. The data itself is never changed.")


def _show_suspect(suspect: ShownSuspect) -> None:
    console.rule(plain(suspect.source_row), align="left", style="dim")
    texts = {"prompt": suspect.prompt, "reply": suspect.reply}
    if suspect.rejected is not None:
        texts = {"prompt": suspect.prompt, "chosen": suspect.reply, "rejected": suspect.rejected}
    if suspect.suggestion:
        texts["suggestion"] = suspect.suggestion

    for name, text in texts.items():
        line = " ".join(text.split())
        if len(line) > _CHARACTERS:
            line = line[:_CHARACTERS] + " [...]"
        console.print(plain(f"{name:12}", "dim") + plain(line))
    console.print(plain(suspect.reason, "yellow"), "\n")
