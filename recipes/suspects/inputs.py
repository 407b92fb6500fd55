"""Works out which rows to check: those that a run was trained on, or those that the command names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from recipes.config.compose import compose
from recipes.config.recipes import DEFAULT_RECIPE, find_recipe
from recipes.core.config import Config, DatasetConfig
from recipes.core.errors import UserError
from recipes.core.rows import RowKind
from recipes.data.for_scoring import COLUMN_SETTINGS
from recipes.data.prepare import check_data
from recipes.data.readers.selection import RUN_WIDE_KEYS, Selection, select_sources
from recipes.report.records import read_run
from recipes.run_folder.finished_run import FinishedRun
from recipes.run_folder.foreign_adapter import ForeignAdapter
from recipes.run_folder.opening import open_run

_NAME_THE_ROWS = "Name the rows with dataset.path=FILE."
_TRAINING_ONLY_KEYS = RUN_WIDE_KEYS - {"mix", "corrections"}


@dataclass(frozen=True)
class Inputs:
    """The rows to check, and how to read them."""

    dataset: DatasetConfig
    selection: Selection
    kind: RowKind | None  # None if no run or recipe says
    run: FinishedRun | None  # if the rows are this run's own
    notes: list[str]


def find_inputs(options: Mapping[str, str], overrides: Sequence[str]) -> Inputs:
    """Return the rows that `run=`, `recipe=` and the `dataset.*` overrides mean."""
    config = compose(DEFAULT_RECIPE, overrides, names_data=True)
    for_training = config.given_in("dataset") & _TRAINING_ONLY_KEYS
    if for_training:
        raise UserError(f"dataset.{min(for_training)} is for training. Leave it out.")
    names_rows = bool(config.dataset.path or config.dataset.mix)
    if options["run"]:
        return _inputs_with_run(options, config, names_rows=names_rows)
    if not names_rows:
        raise UserError("name a run with run=DIR, or the rows with dataset.path=FILE.")

    kind = None
    if options["recipe"]:
        kind = find_recipe(options["recipe"]).rows
    dataset = _checked(config, config.dataset)
    return Inputs(dataset, select_sources(dataset), kind, None, [])


def _inputs_with_run(options: Mapping[str, str], config: Config, *, names_rows: bool) -> Inputs:
    """Return the run's own rows, or the rows that the command names, to be read as the run read its own."""
    run = open_run({**options, "base": ""})
    if isinstance(run, ForeignAdapter):
        raise UserError(f"{run.folder} is an adapter that does not record its data. Leave run= out. {_NAME_THE_ROWS}")
    kind = run.trained_by(options["recipe"]).rows
    notes = []
    if run.plugins:
        notes.append(f"the rows were checked as they are stored, without the run's plugins: {', '.join(run.plugins)}")

    given = config.given_in("dataset")
    if names_rows:
        inherited = {key: getattr(run.dataset, key) for key in (*COLUMN_SETTINGS, "images") if key not in given}
        if run.dataset.corrections and "corrections" not in given:
            notes.append(f"to carry the run's decisions over, add dataset.corrections={run.dataset.corrections}")
        dataset = _checked(config, config.dataset.model_copy(update=inherited))
        return Inputs(dataset, select_sources(dataset), kind, None, notes)

    dataset = _checked(config, run.dataset.model_copy(update={key: getattr(config.dataset, key) for key in given}))
    selection = select_sources(dataset, sample=kind.sample)
    if not (dataset.path or dataset.mix):  # it learnt from the bundled sample, or from a table
        audit = read_run(run.folder).audit
        if audit is None or audit.source != selection.description:
            raise UserError(f"the rows of {run.folder} were not read from a file. Save them to one. {_NAME_THE_ROWS}")
    return Inputs(dataset, selection, kind, run, notes)


def _checked(config: Config, dataset: DatasetConfig) -> DatasetConfig:
    """Return the settings without any source of held-out rows, which is not read. Raise `UserError` at a mistake."""
    dataset = dataset.model_copy(update={"eval_path": None, "eval_split": None})
    check_data(config.with_values({"dataset": dataset}), has_table=False)
    return dataset
