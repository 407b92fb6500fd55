"""Answer every row of a file.

Usage: python -m recipes.predict run=DIR dataset.path=FILE to=FILE [KEY=VALUE ...]

  run=DIR               or an adapter that plain PEFT made, as a folder or a hub id
  dataset.*             how the rows are read; by default, as the run's were
  to=FILE               a new .jsonl, .csv, .tsv, .xlsx or .parquet file: the rows, with a column `prediction`
  min_accuracy=0.95     for a run that learnt labels: adds `is_sure`, and promises that share of sure answers is right
  calibration=FILE      labelled rows on which to pick the threshold for that; by default the run's held-out rows
  max_new_tokens=auto   512, or twice the longest reply that the run learnt
  batch_size=auto       the most rows that are answered at once: what a GPU holds, or else 64
  classes=auto          false lets a run that learnt a closed set of labels answer freely
  schema=auto           a JSON Schema file that replies must fit; auto is the shape that the run learnt, or false
  devices=, precision=  as in training; parallel=split spreads one model's layers over the GPUs
  checkpoint=best       or last, or a step; also of a run that has not finished
  base=DIR              where the base model or the earlier run is, if it has moved
  allow_code=true       for a model that brings code of its own
  json=true             print one JSON object

If the rows have references, their accuracy is given too. After Ctrl-C or a kill, the same command goes on.
"""

from __future__ import annotations

import json
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from recipes.cli.tool import CLASSES_OPTION, DEVICE_KEYS, RUN_OPTIONS, SCHEMA_OPTION, Option, number_or_auto, run_tool
from recipes.config.compose import compose
from recipes.config.recipes import DEFAULT_RECIPE
from recipes.core.config import expand_home
from recipes.data.rules_of_run import classes_of
from recipes.inference.responder import default_token_limit
from recipes.inference.schema_option import chosen_schema
from recipes.predict.accuracy import measure_accuracy, show_accuracy
from recipes.predict.answering import Limits, Predictor
from recipes.predict.calibration import read_calibration_rows
from recipes.predict.inputs import SpooledRows, spooled_rows
from recipes.predict.journal import Journal, opened_journal
from recipes.predict.promise import Promise, make_promise, parse_min_accuracy, show_promise
from recipes.predict.tables import check_destination, write_table
from recipes.run_folder.durable import explaining_disk_trouble
from recipes.run_folder.identity import digest_of
from recipes.run_folder.opening import open_run
from recipes.terminal.console import aside, say, warn
from recipes.terminal.progress import busy

_OPTIONS: dict[str, Option] = {
    **RUN_OPTIONS,
    "to": "",
    "min_accuracy": "",
    "calibration": "",
    "max_new_tokens": "auto",
    "batch_size": "auto",
    **CLASSES_OPTION,
    **SCHEMA_OPTION,
}
_MIN_TOKEN_LIMIT = 512
_FULL_DISK_ADVICE = "Make room, and the same command goes on."


def predict(options: dict[str, str], overrides: list[str]) -> dict[str, Any]:
    """Answer every input row, write the rows with their answers to `to=`, and return the command's JSON object."""
    run = open_run(options)
    config = compose(DEFAULT_RECIPE, overrides, names_data=True)
    to = Path(expand_home(options["to"]))
    check_destination(to)
    schema = chosen_schema(options["schema"], run)
    classes = []
    if options["classes"] == "auto" and schema is None:
        classes = classes_of(run)
    max_new_tokens = number_or_auto(options, "max_new_tokens") or default_token_limit(run, _MIN_TOKEN_LIMIT)
    limits = Limits(number_or_auto(options, "batch_size"), max_new_tokens)
    min_accuracy = parse_min_accuracy(options, has_classes=bool(classes))

    with explaining_disk_trouble(to.parent, advice=_FULL_DISK_ADVICE), spooled_rows(run, config, to) as rows:
        calibration = None
        if min_accuracy:
            with busy("reading the labelled rows"):
                calibration = read_calibration_rows(run, config, options["calibration"])

        # Earlier answers are reused only for the same job. That leaves out the batch size, which changes no more
        # than the rounding, and which the user may have to lower in order to go on. It leaves out `min_accuracy`
        # too, since which answers are sure is settled only when they are written.
        job = [run.weights_digest, rows.digest, limits.max_new_tokens, classes, config.precision]
        if schema is not None:
            job.append(json.dumps(schema))  # as text, since the order of its keys counts
        with opened_journal(to, digest_of(job)) as journal, busy("loading the model"):
            predictor = Predictor(
                run, config, rows, limits, takes_classes=bool(classes), schema=schema, calibration=calibration
            )
            for note in (*rows.notes, *predictor.notes, *journal.notes):
                aside(f"note: {note}")
            promise = None
            if min_accuracy and calibration:
                promise = make_promise(min_accuracy, calibration, predictor.grade(calibration))
                show_promise(promise)
            predictor.answer_all(journal)

            sure = None
            if promise:
                sure = promise.as_json(promise.count_sure(journal.windows()))
            file_warnings = _write(to, rows, journal, predictor.added_columns(marks_sure=bool(promise)), promise)
            accuracy = measure_accuracy(run, predictor.prompter, classes, rows, journal, promise)

    say(f"{predictor.counts['answered']:,} of {rows.count:,} rows are answered, in {to}", "bold")
    if sure:
        share = sure["rows"] / rows.count
        say(f"{sure['rows']:,} of them ({share:.0%}) are sure; see column {rows.unused_column_name('is_sure')}", "bold")
    if accuracy:
        show_accuracy(accuracy)
    for warning in (*predictor.warnings(), *file_warnings):
        warn(warning)
    return {
        "run": str(run.folder.resolve()),
        "to": str(to.resolve()),
        "rows": rows.count,
        **predictor.counts,
        "classes": classes,
        "schema": schema,
        "accuracy": accuracy and accuracy.as_json(),
        "sure": sure,
    }


def _write(
    to: Path, rows: SpooledRows, journal: Journal, added_columns: list[str], promise: Promise | None
) -> list[str]:
    """Write the input's rows with the columns that their answers add. Return warnings about values that changed."""

    def output_windows() -> Iterator[list[dict[str, Any]]]:
        if promise:
            return rows.with_results(promise.marked(journal.windows()), added_columns)
        return rows.with_results(journal.windows(), added_columns)

    columns = [*rows.columns, *(rows.unused_column_name(name) for name in added_columns)]
    return write_table(to, columns, output_windows)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(run_tool(predict, __doc__, _OPTIONS, sys.argv[1:], overrides=("dataset", *DEVICE_KEYS)))
