"""Replies in the terminal, as they are written."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.live import Live
from rich.table import Table

from recipes.terminal.console import console, plain

Show = Callable[[str, str], None]  # takes a model's name, and the next piece of its reply
_TWO_COLUMNS = 80


@contextmanager
def showing_replies(sides: Sequence[str]) -> Iterator[Show]:
    """Side by side where a terminal has room, and otherwise one after another. A single reply has no label."""
    texts: dict[str, str] = {}

    def in_turn(side: str, piece: str) -> None:
        if side not in texts and sides[1:]:
            console.print(plain("\n" * bool(texts) + f"{side}: ", "bold"), end="")
        texts[side] = ""
        console.print(plain(piece), end="", soft_wrap=True)

    def in_columns(side: str, piece: str) -> None:
        texts[side] = texts.get(side, "") + piece

    if sides[1:] and console.is_terminal and console.width >= _TWO_COLUMNS:
        with Live(get_renderable=lambda: side_by_side({side: texts.get(side, "") for side in sides}), console=console):
            yield in_columns
        return
    try:
        yield in_turn
    finally:
        console.print()


def side_by_side(texts: dict[str, str]) -> Table:
    """It leaves room for the echo of Ctrl-C, which would otherwise wrap and shift a live display."""
    table = Table(box=None, width=console.width - len("^C "), header_style="bold", padding=(0, 2, 0, 0))
    for name in texts:
        table.add_column(name, ratio=1, overflow="fold")
    table.add_row(*map(plain, texts.values()))
    return table
