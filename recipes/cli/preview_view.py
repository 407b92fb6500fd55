"""Prints the result of `tunewright preview`: rows with their trained tokens marked, and a histogram of lengths."""

from __future__ import annotations

import bisect
import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence

from rich.table import Table
from rich.text import Text

from recipes.cli.opening import data_lines, schedule_lines, show_panel
from recipes.core.config import Config
from recipes.core.rows import Decode, Row, RowKind, Section
from recipes.core.run import PreparedData
from recipes.images.references import images_of
from recipes.images.vision import IMAGE_LABEL_PREFIX
from recipes.terminal.console import console, plain, say, warn

_STYLES = {"context": "dim", "trained": "bold green", "chosen": "bold green", "rejected": "bold red"}
_BAR_WIDTH = 40


def exact_decoder(data: PreparedData) -> Decode:
    """Return a function that turns token ids into their exact text, with the special tokens."""
    return functools.partial(data.tokenizer.decode, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def sections_of(row: Row, data: PreparedData, kind: RowKind) -> list[Section]:
    """Return a tokenized row as sections of text to show. Each image's tokens are replaced by the image's size."""
    sections = kind.sections(row, exact_decoder(data))
    remaining_images = images_of(row)
    if not remaining_images:
        return sections
    for section in sections:
        for index, (role, text) in enumerate(section.pieces):
            abridged = data.vision.abbreviate_images(text, remaining_images)
            section.pieces[index] = (role, abridged)
            remaining_images = remaining_images[abridged.count(IMAGE_LABEL_PREFIX) :]
    return sections


def length_bins(lengths: Mapping[int, int], max_length: int) -> list[tuple[int, int, int]]:
    """Return a histogram of row lengths, as the shortest length, the longest length and the row count of each bin.

    `lengths` gives the number of rows of each length. The bins end at the powers of two from 16 up, and at
    `max_length`. Empty bins at either end are left out.
    """
    powers_of_two = [2**power for power in range(4, max(lengths).bit_length() + 1)]
    ends = sorted({16, max_length, *powers_of_two})
    starts = [1, *(end + 1 for end in ends)]

    rows_in_bin: Counter[int] = Counter()
    for length, rows in lengths.items():
        rows_in_bin[bisect.bisect_left(ends, length)] += rows
    shown = range(min(rows_in_bin), max(rows_in_bin) + 1)
    return [(starts[index], ends[index], rows_in_bin[index]) for index in shown]


def show_preview(config: Config, data: PreparedData, kind: RowKind, rows: Sequence[Row]) -> None:
    """Print `rows` as the trainer gets them, then the histogram of lengths, a summary of the data, and its warnings."""
    _show_rows(data, kind, rows)
    console.print(_histogram(data.lengths, data.max_length))
    model = ("model", config.model.name, "")
    show_panel("Tunewright preview", [model, *data_lines(config, data, kind), *schedule_lines(config, len(data.train))])
    for warning in data.warnings:
        warn(warning)


def _show_rows(data: PreparedData, kind: RowKind, rows: Sequence[Row]) -> None:
    """Print each row's text. Trained tokens are green, or between [[ and ]] on a terminal without colour."""
    has_colour = console.color_system is not None and not console.no_color
    shown_roles = set()
    for number, row in enumerate(rows, 1):
        for heading, pieces in sections_of(row, data, kind):
            console.rule(f"{number}: {heading}", align="left", style="dim")
            text = Text()
            for role, piece in pieces:
                if role == "trained" and not has_colour:
                    piece = f"[[{piece}]]"
                text += plain(piece, _STYLES[role])
                shown_roles.add(role)
            console.print(text, soft_wrap=True)
        console.print()

    if "trained" in shown_roles:
        marking = "green" if has_colour else "between [[ and ]]"
        say(f"Trained tokens are {marking}.\n", "dim")


def _histogram(lengths: Mapping[int, int], max_length: int) -> Table:
    """Return a table with a bar for each bin of row lengths. Bins over `max_length` are yellow."""
    bins = length_bins(lengths, max_length)
    most_rows = max(rows for _, _, rows in bins)
    block = "#" if console.options.ascii_only else "\u2588"

    table = Table(box=None, header_style="bold")
    for heading in ("tokens", "rows"):
        table.add_column(heading, justify="right", no_wrap=True)
    for shortest, longest, rows in bins:
        bar = block * math.ceil(_BAR_WIDTH * rows / most_rows)
        colour = "cyan"
        if longest > max_length:
            colour = "yellow"
            if rows > 0:
                bar += " over max_length"
        table.add_row(f"{shortest:,}-{longest:,}", f"{rows:,}", Text(bar, colour))
    return table
