"""List the runs below a folder, the newest first.

Usage: python -m recipes.runs [folder=runs] [tag=TAG] [json=true]

Each run is shown with its state, the held-out figure that its recipe is ranked by, its size and its tags. The jobs of
sweeps are listed too. tag=TAG leaves out the runs that lack this tag. Nothing is written.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from rich.filesize import decimal
from rich.text import Text

from recipes.cli.tool import run_tool
from recipes.core.config import expand_home
from recipes.core.errors import UserError, did_you_mean, missing_path
from recipes.run_folder.identity import RUNS
from recipes.run_folder.listing import DAMAGED, FAILED, FINISHED, RUNNING, ListedRun, list_runs
from recipes.terminal.console import console, plain, say, warn

_STYLE_OF_STATE = {FINISHED: "green", RUNNING: "cyan", FAILED: "red", DAMAGED: "red"}
_STYLE_OF_OTHER_STATES = "yellow"
_INDENT = "  "
_STATE_WIDTH = len("interrupted")
_SIZE_WIDTH = len("999.9 MB")
_NARROWEST_TEXT = 20


def runs(options: dict[str, str], _: list[str]) -> dict[str, Any]:
    """Show the runs below `folder=`, and return the object that `json=true` prints."""
    folder = _find_folder(options["folder"])
    listed = list_runs(folder) if folder.exists() else []
    if not listed:
        say(f"There is no run in {folder}. Name another folder with folder=DIR.")
    elif options["tag"]:
        listed = _with_tag(listed, options["tag"])

    if listed and options["json"] == "false":
        _show(listed)
    return {"folder": str(folder.resolve()), "runs": [_as_json(run) for run in listed]}


def _find_folder(given: str) -> Path:
    """Return the folder that `folder=` names. Only the default, runs/, may be missing, as it is before a first run."""
    folder = Path(expand_home(given)) if given else RUNS
    try:
        if given and not folder.exists():
            raise UserError(missing_path("folder", str(folder)))
        if folder.is_file():
            raise UserError(f"folder={folder} is a file. Name the folder that holds your runs.")
    except OSError as error:
        raise UserError(f"cannot read folder={folder}: {error.strerror}.") from None
    return folder


def _with_tag(listed: Sequence[ListedRun], tag: str) -> list[ListedRun]:
    """Return the runs that have a tag. Say so if there are none, or if the tags of some runs are unknown."""
    tagged = [run for run in listed if tag in run.outline.tags]
    if not tagged:
        all_tags = sorted({other for run in listed for other in run.outline.tags})
        say(f"No run has the tag {tag}.{did_you_mean(tag, all_tags)}")

    unread = [run for run in listed if not run.outline.recipe]
    if unread:
        warn(f"the tags of {len(unread):,} of the runs cannot be read. Leave out tag= to see those runs.")
    return tagged


def _show(listed: Sequence[ListedRun]) -> None:
    """Print each run's path on a line of its own, so that it can be copied, and the run's columns below it."""
    figure_width = max(len(_shown_figure(run)) for run in listed)
    lines = []
    for run in listed:
        lines.append(plain(_on_one_line(str(run.folder)), "bold"))
        lines.extend(_lines_about(run, figure_width))
    console.print(Text("\n").join(lines), soft_wrap=True)

    states = ", ".join(f"{count:,} {state}" for state, count in Counter(run.state for run in listed).most_common())
    total_size = decimal(sum(run.size_bytes for run in listed))
    console.print(plain(f"\n{states}; {total_size} in all"))


def _lines_about(run: ListedRun, figure_width: int) -> list[Text]:
    """Return the line with a run's state, figure, size and tags, and any further lines for its tags and its cause."""
    style = _STYLE_OF_STATE.get(run.state, _STYLE_OF_OTHER_STATES)
    columns = plain(_INDENT) + plain(run.state.ljust(_STATE_WIDTH), style)
    columns += plain(f"  {_shown_figure(run):{figure_width}}  {decimal(run.size_bytes):>{_SIZE_WIDTH}}")

    lines = [columns]
    indent_of_tags = " " * len(columns) + _INDENT
    tag_lines = _wrapped(", ".join(run.outline.tags), indent_of_tags)
    if tag_lines:
        lines = [columns + tag_lines[0][len(columns) :], *tag_lines[1:]]

    if run.cause:
        lines.extend(_wrapped(run.cause, _INDENT))
    elif run.margins_near_zero:
        lines.extend(_wrapped("Its reward margins are near zero, so its accuracy says little.", _INDENT))
    return lines


def _wrapped(text: str, indent: str) -> list[Text]:
    """Return a user's text as indented lines that fit the terminal."""
    if not text:
        return []
    width = max(console.width - len(indent), _NARROWEST_TEXT)
    return [Text(indent + line.plain.rstrip()) for line in plain(text).wrap(console, width)]


def _on_one_line(text: str) -> str:
    return text.replace("\n", "\\n")


def _shown_figure(run: ListedRun) -> str:
    """Return a run's figure with its name, such as `loss 1.2345` or `reward accuracy 75.0%`."""
    if run.figure is None or run.figure_name is None:
        return "-"
    number_format = ".1%" if run.figure_name.endswith("accuracy") else ".4f"
    return f"{run.figure_name.replace('_', ' ')} {run.figure:{number_format}}"


def _as_json(run: ListedRun) -> dict[str, Any]:
    """Return one entry of `runs` in the command's JSON."""
    provenance = ("tags", "notes", "experiment", "swept", "command", "commit", "uncommitted_changes")
    return {
        "output_dir": str(run.folder.resolve()),
        "state": run.state,
        "cause": run.cause,
        "recipe": run.outline.recipe or None,
        "figure_name": run.figure_name,
        "figure": run.figure,
        "size_bytes": run.size_bytes,
        "started": datetime.fromtimestamp(run.started).astimezone().isoformat(timespec="seconds"),
        **{name: getattr(run.outline, name) for name in provenance},
    }


def _naming_bare_folder(argument: str) -> str:
    """Return `folder=DIR` for an argument that is only DIR, and any other argument as it is."""
    if "=" in argument or argument.startswith("-"):
        return argument
    return f"folder={argument}"


if __name__ == "__main__":
    arguments = [_naming_bare_folder(argument) for argument in sys.argv[1:]]
    sys.exit(run_tool(runs, __doc__, {"folder": "", "tag": ""}, arguments, overrides=()))
