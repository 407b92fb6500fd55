"""Shows replies in the terminal while they are being generated."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.live import Live
from rich.table import Table

from recipes.terminal.console import console, plain

Show = Callable[[str, str], None]  # takes a model's name, and the next piece of its reply
_MIN_WIDTH_FOR_COLUMNS = 80


@contextmanager
def showing_replies(sides: Sequence[str]) -> Iterator[Show]:
    """Yield a function that shows the next piece of a reply from one of the models named in `sides`.

    Several replies stand side by side if the terminal has room, and otherwise one after another under their names.
    """
    is_comparison = len(sides) > 1
    if is_comparison and console.is_terminal and console.width >= _MIN_WIDTH_FOR_COLUMNS:
        texts = dict.fromkeys(sides, "")

        def add_to_column(side: str, piece: str) -> None:
            texts[side] += piece

        with Live(get_renderable=lambda: side_by_side(texts), console=console):
            yield add_to_column
        return

    labelled: set[str] = set()

    def print_piece(side: str, piece: str) -> None:
        """Print the piece. In a comparison, put the model's name on a new line before the first piece of its reply."""
        if is_comparison and side not in labelled:
            label = f"{side}: "
            if labelled:
                label = "\n" + label
            console.print(plain(label, "bold"), end="")
            labelled.add(side)
        console.print(plain(piece), end="", soft_wrap=True)

    try:
        yield print_piece
    finally:
        console.print()


def side_by_side(texts: dict[str, str]) -> Table:
    """Return a table with one column for each text, headed by the text's key.

    The table leaves room for the terminal's echo of Ctrl-C, which would otherwise wrap and shift a live display.
    """
    table = Table(box=None, width=console.width - len("^C "), header_style="bold", padding=(0, 2, 0, 0))
    for name in texts:
        table.add_column(name, ratio=1, overflow="fold")
    table.add_row(*[plain(text) for text in texts.values()])
    return table
