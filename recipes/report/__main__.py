"""Write one HTML page for a run, for a sweep, or to compare the runs below any folder.

Usage: python -m recipes.report run=DIR [objective=FIGURE] [json=true]

The page is DIR/report.html, and opens offline. A run may have failed or be running still. Only DIR is read.

objective=  the figure that ranks several runs: loss, token_accuracy, exact_match, reward_accuracy, reward_margin,
            reward, drift, tokens_per_second or peak_memory_gib, or max:NAME or min:NAME for a figure of your own.
            By default it is the one that the sweep ran with, or else the recipe's.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from recipes.cli.tool import run_tool
from recipes.core.config import expand_home
from recipes.core.errors import UserError, missing_path
from recipes.report.comparison import Comparison
from recipes.report.facts import comparison_facts
from recipes.report.ranking import Ranking
from recipes.report.sweep import ranking_facts, show_comparison, show_ranking
from recipes.report.writing import read_folder, write_report
from recipes.run_folder.folder import CONFIG, REPORT, has_runs, is_run_folder, is_sweep_folder
from recipes.terminal.console import say, warn


def report(options: dict[str, str], _: list[str]) -> dict[str, Any]:
    """Write the page of the folder that `run=` names, and return the object that `json=true` prints."""
    try:
        folder = _find_folder(options["run"])
        if options["objective"] and is_run_folder(folder):
            raise UserError(f"objective= ranks several runs, and {folder} is one run. Name the folder that holds it.")
        contents = read_folder(folder, options["objective"])
    except OSError as error:
        raise UserError(f"cannot read run={options['run']}: {error.strerror}.") from None

    try:
        warnings = write_report(folder, contents)
    except OSError as error:
        raise UserError(
            f"cannot write {folder / REPORT}: {error.strerror}. Make the file writable, or report on a copy of the "
            "folder. The copy needs neither model/ nor checkpoints/."
        ) from None

    if isinstance(contents, Ranking):
        show_ranking(contents)
        facts = ranking_facts(contents)
        already_shown = contents.warnings
    elif isinstance(contents, Comparison):
        show_comparison(contents)
        facts = comparison_facts(contents)
        already_shown = []
    else:
        facts = {"kind": "run", "status": contents.training_status}
        already_shown = []

    for warning in warnings:
        if warning not in already_shown:
            warn(warning)
    say(f"The report is {folder / REPORT}")
    return {"report": str(folder.resolve() / REPORT), **facts, "warnings": warnings}


def _find_folder(given: str) -> Path:
    """Return the folder that the value of `run=` names. Raise `UserError` unless it is a run's or has runs below it."""
    if not given:
        raise UserError("name the folder of a run, of a sweep or of several runs, as run=DIR.")
    folder = Path(expand_home(given))
    if not folder.exists():
        raise UserError(missing_path("run", str(folder)))
    if is_run_folder(folder) or has_runs(folder):
        return folder

    nearby = [parent for parent in folder.resolve().parents[:2] if is_run_folder(parent) or is_sweep_folder(parent)]
    if nearby:
        advice = f"Did you mean run={nearby[0]}?"
    else:
        advice = f"A run's folder has a {CONFIG} and logs/, and is by default in runs/."
    raise UserError(f"run={folder} is not the folder of a run, and has no run below it. {advice}")


def main(argv: list[str]) -> int:
    return run_tool(report, __doc__, {"run": "", "objective": ""}, argv, overrides=())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
