"""The rows that a finished run is scored on: its own held-out ones, or any others, tokenized as its own were."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recipes.core.config import Config, DatasetConfig
from recipes.core.errors import UserError
from recipes.core.rows import RowKind
from recipes.core.run import PreparedData
from recipes.data.examples import TokenRow
from recipes.data.history import prepared_again, prompts_of
from recipes.data.prepare import prepare_data
from recipes.run_folder.finished_run import FinishedRun, reading_result
from recipes.run_folder.held_out import HELD_OUT, read_held_out
from recipes.run_folder.prompts import Prompts

if TYPE_CHECKING:
    from numpy.typing import NDArray

_OWN = "the run's held-out rows"
_OTHERS = "Name rows to score with dataset.path=FILE."
_PART = {"split", "subset", "data_dir", "sheet"}
_OF_THE_FILE = ("format", "columns", "train_on")


@dataclass(frozen=True)
class ScoredRows:
    name: str
    described: str
    kind: RowKind
    rows: list[TokenRow]
    seen: int | None  # how many have a prompt that the run or an earlier stage was trained on, if that is known
    notes: tuple[str, ...] = ()


def names_rows(config: Config) -> bool:
    return any(key.startswith("dataset") for key in config.given)


def check_rows(run: FinishedRun, config: Config) -> None:
    if names_rows(config) and config.given.isdisjoint(("dataset", "dataset.path", "dataset.mix")):
        raise UserError(f"{_OWN} are scored as they are, so a dataset.* key has no effect. {_OTHERS}")
    if owned := config.given & {"dataset.eval_path", "dataset.eval_fraction"}:
        raise UserError(f"{min(owned)} is for training. {_OTHERS}")
    if not names_rows(config) and not run.summary["eval_after"]:
        raise UserError(f"{'the run in ' * bool(run.record['train'])}{run.folder} held no rows out. {_OTHERS}")


def rows_to_score(run: FinishedRun, config: Config, own: RowKind) -> ScoredRows:
    of_run = prompts_of(run)
    if not names_rows(config):
        count, notes = _seen(of_run, of_run.held_out if of_run else None)
        return ScoredRows("held-out", _OWN, own, _held_out(run), count, tuple(notes))
    first_error = None
    for kind, dataset in itertools.product((own, *own.also_scored_on), _readings(run, config)):
        try:
            data = _prepared(run, config, dataset, kind)
        except UserError as error:
            first_error = first_error or error
            continue
        count, notes = _seen(of_run, data.prompts.train)
        if count is None and _is_the_runs_data(run, dataset):
            notes.append("the run was trained on this data, so these figures flatter it")
        return ScoredRows(data.name, data.described, kind, data.train.to_list(), count, (*notes, *_notes(data)))
    assert first_error
    raise first_error


def _held_out(run: FinishedRun) -> list[TokenRow]:
    with reading_result(run.folder / HELD_OUT):
        if rows := read_held_out(run.folder):
            return rows
    data = prepared_again(run)
    if data is None or data.held_out is None:
        raise UserError(f"{run.folder} lacks {HELD_OUT}, and its data no longer gives the same rows. {_OTHERS}")
    return data.held_out.to_list()


def _seen(of_run: Prompts | None, prompts: NDArray[Any] | None) -> tuple[int | None, list[str]]:
    from recipes.data.holdout import among

    if of_run is None or prompts is None:
        return None, ["the run does not list the rows that it was trained on, so some of these may be among them"]
    count, notes = int(among(prompts, of_run.seen.digests).sum()), []
    if count:
        stages = "the run or an earlier stage" if len(of_run.earlier.digests) else "the run"
        notes.append(
            f"{stages} was trained on the prompts of {count:,} of these {len(prompts):,} rows, so the scores flatter it"
        )
    if not of_run.earlier.is_complete:
        notes.append("the rows of an earlier stage are not known, so it may have been trained on some of these")
    return count, notes


def _readings(run: FinishedRun, config: Config) -> Iterator[DatasetConfig]:
    """Rows are most likely shaped as the run's were."""
    given = {key.split(".")[1] for key in config.given if key.startswith("dataset.")}
    # Only the run's own held-out file is cut as it was. A short max_length would take the end off other answers.
    always = ("system_prompt", *["max_length"] * _is_same(config.dataset.path, run.dataset.eval_path))
    for keys in (always + _OF_THE_FILE, always):
        inherited = {key: getattr(run.dataset, key) for key in keys if key not in given}
        yield config.dataset.model_copy(update=inherited | {"eval_fraction": 0})


def _notes(data: PreparedData) -> Iterator[str]:
    lost = [f"dropped, as {reason}: {count:,}" for reason, count in data.audit.dropped.items()]
    lost += [f"cut to {data.max_length:,} tokens: {data.audit.truncated:,}"] * bool(data.audit.truncated)
    if lost:
        yield f"of {data.audit.rows_read:,} rows read; {'; '.join(lost)}"
    yield from data.warnings


def _is_the_runs_data(run: FinishedRun, dataset: DatasetConfig) -> bool:
    is_same_part = dataset.model_dump(include=_PART) == run.dataset.model_dump(include=_PART)
    return is_same_part and _is_same(dataset.path, run.dataset.path)


def _is_same(path: str | None, other: str | None) -> bool:
    return bool(path and other and Path(path).resolve() == Path(other).resolve())


def _prepared(run: FinishedRun, config: Config, dataset: DatasetConfig, kind: RowKind) -> PreparedData:
    model = run.model.model_copy(update={"chat_template": None, "add_tokens": []})  # the saved tokenizer has both
    return prepare_data(config.model_copy(update={"model": model, "dataset": dataset}), run.tuned_model, {}, kind)
