"""List the rows that are probably wrong, the most suspect first.

Usage: python -m recipes.suspects run=DIR to=FILE
       python -m recipes.suspects dataset.path=FILE to=FILE [KEY=VALUE ...]

  run=DIR           checks the rows that the run was given, and adds the result to its report
  dataset.*         the rows, and how they are read; no run is needed
  to=FILE           a new .xlsx, .csv, .tsv, .jsonl or .parquet file: the rows, each with a reason and a suggestion
  decision=none     drop or accept fills in that decision for every suspect
  recipe=           reads the rows as this recipe does, such as kto; by default as the run did, or as dpo or sft would
  allow_code=true   for a run of a recipe or a model that brings code of its own
  json=true         print one JSON object

It looks for wrong classes, conflicting replies to one prompt, swapped pairs, and replies that belong to another prompt.
Write keep, drop or accept under `decision` in the list, and train with dataset.corrections=FILE.
"""

from __future__ import annotations

import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from recipes.cli.tool import RUN_OPTIONS, Option, run_tool
from recipes.core.config import expand_home
from recipes.core.errors import UserError
from recipes.data.correction_list import ACCEPT, DROP
from recipes.data.corrections import Corrections
from recipes.report.suspects import SUSPECTS, Check, ShownSuspect, Suspects
from recipes.report.writing import write_report
from recipes.run_folder.durable import write_whole
from recipes.run_folder.folder import REPORT, to_json
from recipes.suspects.display import show_suspects
from recipes.suspects.findings import CheckResult
from recipes.suspects.inputs import Inputs, find_inputs
from recipes.suspects.listing import Line, check_place_of_list, write_list
from recipes.suspects.rows import DataRow, ReadRows, read_rows
from recipes.system.permissions import keep_as_private_as
from recipes.system.secrets import hide_in_text
from recipes.terminal.console import say, warn
from recipes.terminal.progress import busy

_NO_DECISION = "none"
_OPTIONS: dict[str, Option] = {
    "run": "",
    "to": "",
    "decision": (_NO_DECISION, DROP, ACCEPT),
    "recipe": "",
    "allow_code": RUN_OPTIONS["allow_code"],
}
_MOST_IN_REPORT = 20
_CHARACTERS_IN_REPORT = 500


def list_suspects(options: dict[str, str], overrides: list[str]) -> dict[str, Any]:
    """Check the rows, write the suspects to `to=`, and return the command's JSON object."""
    inputs = find_inputs(options, overrides)
    sources = inputs.selection.training
    to = Path(expand_home(options["to"]))
    check_place_of_list(to, sources)
    corrections = Corrections.of(inputs.dataset)
    keep_as_private_as(file for source in sources for file in source.local_files)

    with busy("checking the rows"):
        read = read_rows(sources, inputs.kind)
        undecided, decided = _apart_from_decided(read.rows.values(), corrections)

        from recipes.suspects.checks import ranked_suspects, run_checks  # imports scikit-learn

        results = run_checks(undecided)

    decision = options["decision"].replace(_NO_DECISION, "")
    lines = [Line.of(suspect, decision) for suspect in ranked_suspects(results)]
    warnings = write_list(to, lines + decided, read.rows.values())
    if corrections:
        warnings += corrections.warnings()

    suspects = _describe(inputs, to, read, results, lines, decided)
    show_suspects(suspects)
    for warning in warnings:
        warn(warning)
    result = {"run": None, **suspects.model_dump(), "warnings": warnings}
    if inputs.run:
        result["run"] = str(inputs.run.folder.resolve())
        _add_to_report(inputs.run.folder, result)
    return result


def _apart_from_decided(rows: Iterable[DataRow], corrections: Corrections | None) -> tuple[list[DataRow], list[Line]]:
    """Return the rows that are still to be checked, and a line for each row that `dataset.corrections` has decided.

    Those lines are carried over, so that the new list can take the place of the earlier one.
    """
    if corrections is None:
        return list(rows), []
    undecided = []
    decided = []
    for row in rows:
        earlier = corrections.line_for(row.values)
        if earlier and earlier.decision:
            decided.append(Line(row, earlier.reason, earlier.suggestion, earlier.decision))
        else:
            undecided.append(row)
    return undecided, decided


def _describe(
    inputs: Inputs, to: Path, read: ReadRows, results: Sequence[CheckResult], lines: list[Line], decided: list[Line]
) -> Suspects:
    """Return what the terminal, the JSON and the report show."""
    notes = list(inputs.notes)
    for source in inputs.selection.training:
        notes += [remark.text for remark in (*source.file_remarks, *source.remarks)]
    if read.first_problem:
        notes.append(f"the first row that was not checked is {read.first_problem}")
    if decided:
        notes.append(f"the list ends with the decisions of {inputs.dataset.corrections}, {len(decided):,} in all")

    checks = []
    for result in results:
        checks.append(Check(name=result.name, rows=result.rows, found=len(result.findings), agreement=result.agreement))
        notes += result.notes

    return Suspects(
        data=inputs.selection.description,
        format=" + ".join(read.formats),
        to=str(to.resolve()),
        setting=shlex.quote(f"dataset.corrections={to}"),
        rows=read.read,
        suspects=len(lines),
        checks=checks,
        left_out=dict(read.left_out),
        notes=list(dict.fromkeys(notes)),
        first=[_as_shown(line) for line in lines[:_MOST_IN_REPORT]],
    )


def _as_shown(line: Line) -> ShownSuspect:
    texts = line.row.texts
    return ShownSuspect(
        source_row=line.source_row,
        prompt=_shortened(texts.prompt),
        reply=_shortened(texts.reply),
        rejected=texts.rejected and _shortened(texts.rejected),
        reason=line.reason,
        suggestion=_shortened(line.suggestion),
    )


def _shortened(text: str) -> str:
    """Return the text, without its middle if it is long."""
    text = hide_in_text(text)  # first, since a secret that is cut is not recognised
    if len(text) <= _CHARACTERS_IN_REPORT:
        return text
    half = _CHARACTERS_IN_REPORT // 2
    return f"{text[:half]} [...] {text[-half:]}"


def _add_to_report(folder: Path, result: dict[str, Any]) -> None:
    """Keep the result in the run's folder, and write the run's report again."""
    try:
        write_whole(folder / SUSPECTS, to_json(result, indent=2) + "\n")
        write_report(folder)
        say(f"The first suspects are in {folder / REPORT} too.")
    except (OSError, UserError) as error:  # someone else's run may be read-only
        warn(f"the suspects could not be added to the run's report: {error}")


if __name__ == "__main__":
    sys.exit(run_tool(list_suspects, __doc__, _OPTIONS, sys.argv[1:], overrides=("dataset",)))
