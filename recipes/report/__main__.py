"""Write one HTML page for a run or a sweep.

Usage: python -m recipes.report run=DIR [json=true]

The page is DIR/report.html, and opens offline. A run may have failed or be running still. Only its folder is read.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from recipes.cli.tool import run_tool
from recipes.core.config import expand_home
from recipes.core.errors import UserError, missing_path
from recipes.report.ranking import Ranking
from recipes.report.sweep import show_ranking
from recipes.report.writing import read_folder, write_report
from recipes.run_folder.folder import CONFIG, REPORT, is_run_folder, is_sweep_folder
from recipes.terminal.console import say, warn


def report(options: dict[str, str], _: list[str]) -> dict[str, Any]:
    """Write the page of the run or sweep that `run=` names, and return the object that `json=true` prints."""
    try:
        folder = _find_folder(options["run"])
        contents = read_folder(folder)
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
        facts = _sweep_facts(contents)
        already_shown = contents.warnings
    else:
        facts = {"kind": "run", "status": contents.status}
        already_shown = []

    for warning in warnings:
        if warning not in already_shown:
            warn(warning)
    say(f"The report is {folder / REPORT}")
    return {"report": str(folder.resolve() / REPORT), **facts, "warnings": warnings}


def _find_folder(given: str) -> Path:
    """Return the folder that the value of `run=` names. Raise `UserError` unless it holds a run or a sweep."""
    if not given:
        raise UserError("name the folder of a run or a sweep, as run=DIR.")
    folder = Path(expand_home(given))
    if not folder.exists():
        raise UserError(missing_path("run", str(folder)))
    if _is_run_or_sweep(folder):
        return folder

    nearby = _nearby_run_or_sweep(folder)
    if nearby:
        advice = f"Did you mean run={nearby}?"
    else:
        advice = f"A run's folder has a {CONFIG} and logs/, and is by default in runs/."
    raise UserError(f"run={folder} is not the folder of a run or a sweep. {advice}")


def _nearby_run_or_sweep(path: Path) -> Path | None:
    """Return the first folder of a run or a sweep among a path's parent, its grandparent and its children."""
    candidates = list(path.resolve().parents[:2])
    if path.is_dir():
        candidates.extend(sorted(path.iterdir()))
    for candidate in candidates:
        if _is_run_or_sweep(candidate):
            return candidate
    return None


def _is_run_or_sweep(folder: Path) -> bool:
    return is_run_folder(folder) or is_sweep_folder(folder)


def _sweep_facts(ranking: Ranking) -> dict[str, Any]:
    """Return what `json=true` prints about a sweep: the metric that ranks it, and its jobs, the best first."""
    jobs = []
    for job in ranking.jobs:
        output_dir = str(job.run.folder.resolve()) if job.run else None
        jobs.append(
            {
                "place": ranking.place(job),
                "settings": {key: job.setting(key) for key in ranking.keys},
                "score": job.score(ranking.metric),
                "status": job.status,
                "error": job.error,
                "output_dir": output_dir,
            }
        )
    return {"kind": "sweep", "metric": ranking.metric, "jobs": jobs}


def main(argv: list[str]) -> int:
    return run_tool(report, __doc__, {"run": ""}, argv, overrides=())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
