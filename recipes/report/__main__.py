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
    try:
        folder = _folder(options["run"])
        read = read_folder(folder)
    except OSError as error:
        raise UserError(f"cannot read run={options['run']}: {error.strerror}.") from None
    try:
        warnings = write_report(folder, read)
    except OSError as error:
        raise UserError(
            f"cannot write {folder / REPORT}: {error.strerror}. Mend that, or report on a copy of the folder, "
            "which needs neither model/ nor checkpoints/."
        ) from None
    if isinstance(read, Ranking):
        show_ranking(read)
        facts, shown = _sweep_facts(read), read.warnings
    else:
        facts, shown = {"kind": "run", "status": read.status}, []
    for warning in warnings:
        if warning not in shown:
            warn(warning)
    say(f"The report is {folder / REPORT}")
    return {"report": str(folder.resolve() / REPORT), **facts, "warnings": warnings}


def _folder(given: str) -> Path:
    if not given:
        raise UserError("name the folder of a run or a sweep, as run=DIR.")
    folder = Path(expand_home(given))
    if not folder.exists():
        raise UserError(missing_path("run", str(folder)))
    if is_run_folder(folder) or is_sweep_folder(folder):
        return folder
    near = [*folder.resolve().parents[:2], *(sorted(folder.iterdir()) if folder.is_dir() else ())]
    meant = next((other for other in near if is_run_folder(other) or is_sweep_folder(other)), None)
    raise UserError(
        f"run={folder} is not the folder of a run or a sweep. "
        + (f"Did you mean run={meant}?" if meant else f"A run's has a {CONFIG} and logs/, and is by default in runs/.")
    )


def _sweep_facts(ranking: Ranking) -> dict[str, Any]:
    jobs = [
        {
            "place": ranking.place(job),
            "settings": {key: job.setting(key) for key in ranking.keys},
            "score": job.score(ranking.metric),
            "status": job.status,
            "error": job.error,
            "output_dir": str(job.run.folder.resolve()) if job.run else None,
        }
        for job in ranking.jobs
    ]
    return {"kind": "sweep", "metric": ranking.metric, "jobs": jobs}


def main(argv: list[str]) -> int:
    return run_tool(report, __doc__, {"run": ""}, argv, overrides=())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
