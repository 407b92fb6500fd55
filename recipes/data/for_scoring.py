"""The rows that a finished run is scored on: its own held-out ones, or any others, tokenized as its own were."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recipes.core.config import Config, DatasetConfig, ModelConfig
from recipes.core.errors import UserError
from recipes.core.rows import RowKind
from recipes.core.run import PreparedData
from recipes.data.examples import TokenRow
from recipes.data.formats.images import passed_over
from recipes.data.general import general_rows
from recipes.data.history import prepared_again, prompts_of
from recipes.data.prepare import DEFAULT_MAX_LENGTH, prepare_data
from recipes.data.row_kinds import COMPLETIONS, PAIRS
from recipes.data.rules_of_run import prompt_rules_of
from recipes.data.tokenize.tokenizer import load_vocabulary
from recipes.images.locator import bytes_of
from recipes.images.references import BadImage, images_of
from recipes.run_folder.finished_run import FinishedRun, reading_result
from recipes.run_folder.held_out import HELD_OUT, read_held_out, read_origins
from recipes.run_folder.prompts import Prompts

if TYPE_CHECKING:
    from numpy.typing import NDArray

_OWN = "the run's held-out rows"
_OTHERS = "Name rows to score with dataset.path=FILE."
_PART = {"split", "subset", "data_dir", "sheet"}
_OF_THE_FILE = ("format", "columns", "prompt", "completion", "train_on", "ignore_columns", "keep", "explode")


@dataclass(frozen=True)
class ScoredRows:
    name: str
    described: str
    kind: RowKind
    rows: list[TokenRow]
    seen: int | None  # how many have a prompt that the run or an earlier stage was trained on, if that is known
    notes: tuple[str, ...]
    origins: list[str]
    prompts: NDArray[Any] | None  # a digest of each, unless the run is too old to tell

    def only(self, positions: Sequence[int]) -> ScoredRows:
        rows, origins = [self.rows[at] for at in positions], [self.origins[at] for at in positions]
        return replace(
            self, rows=rows, origins=origins, prompts=None if self.prompts is None else self.prompts[positions]
        )


def names_rows(config: Config) -> bool:
    return any(key.startswith("dataset") for key in config.given)


def check_rows(run: FinishedRun, config: Config) -> None:
    if names_rows(config) and config.given.isdisjoint(("dataset", "dataset.path", "dataset.mix")):
        raise UserError(f"{_OWN} are scored as they are, so a dataset.* key has no effect. {_OTHERS}")
    owned = config.given & {f"dataset.eval_{key}" for key in ("path", "split", "fraction", "rows")}
    if owned:
        raise UserError(f"{min(owned)} is for training. {_OTHERS}")
    if "dataset.max_pixels" in config.given:
        raise UserError("dataset.max_pixels is for training. Images are scaled as the run's were, so leave it out.")
    if not names_rows(config) and not run.holds_rows_out:
        raise UserError(f"{'the run in ' * bool(run.record.train_settings)}{run.folder} held no rows out. {_OTHERS}")


def rows_to_score(run: FinishedRun, config: Config, own: RowKind) -> ScoredRows:
    of_run = prompts_of(run)
    if not names_rows(config):
        count, notes = _seen(of_run, prompts := of_run.held_out if of_run else None)
        rows = _held_out(run)
        origins = read_origins(run.folder) or [f"held-out row {number + 1}" for number in range(len(rows))]
        return ScoredRows("held-out", _OWN, own, rows, count, tuple(notes), origins, prompts)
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
        assert data.origins
        rows, origins = data.train.to_list(), list(data.origins.train["origin"])
        notes += _notes(data)
        if dataset.images == "ignore" and "dataset.images" not in config.given:
            notes += passed_over(data.audit.unused_columns)
        return ScoredRows(data.name, data.described, kind, rows, count, tuple(notes), origins, data.prompts.train)
    assert first_error
    raise first_error


def rows_for_drift(run: FinishedRun) -> list[TokenRow]:
    with reading_result(run.model_folder):
        vocabulary = load_vocabulary(_as_saved(run), run.tuned_model)
    return general_rows("drift", vocabulary, run.tuned_model, run.dataset)


def _held_out(run: FinishedRun) -> list[TokenRow]:
    with reading_result(run.folder / HELD_OUT):
        rows = read_held_out(run.folder)
    if rows and not (lost := _lost_image(rows)):
        return rows
    with suppress(UserError) if rows else nullcontext():  # the images may have moved, along with the data
        if (data := prepared_again(run)) and data.held_out is not None:
            return data.held_out.to_list()
    problem = lost if rows else f"{run.folder} lacks {HELD_OUT}, and its data no longer gives the same rows."
    raise UserError(f"{problem} {_OTHERS}")


def _lost_image(rows: list[TokenRow]) -> BadImage | None:
    """A run keeps only their places."""
    try:
        for image in (image for row in rows for image in images_of(row)):
            bytes_of(image)
    except BadImage as error:
        return error
    return None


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
    given = config.given_in("dataset")
    # A reference that is cut is still scored by its loss, and no row is learnt from here.
    always: dict[str, Any] = {"long_replies": "cut", "max_pixels": run.dataset.max_pixels}
    if run.dataset.images == "ignore":
        always["images"] = "ignore"
    if _is_same(config.dataset.path, run.dataset.eval_path):  # the run's own held-out file gives the rows that it gave
        always |= {"max_length": run.dataset.max_length, "long_replies": run.dataset.long_replies}
    elif isinstance(run.dataset.max_length, int) and run.dataset.max_length > DEFAULT_MAX_LENGTH:
        always["max_length"] = run.dataset.max_length
    of_the_file = {key: getattr(run.dataset, key) for key in _OF_THE_FILE}
    for settings in (always | of_the_file, always):
        inherited = {key: value for key, value in settings.items() if key not in given}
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
    config = config.model_copy(update={"model": _as_saved(run), "dataset": dataset})
    rules, takes_images = prompt_rules_of(run, config), kind in (COMPLETIONS, PAIRS)
    return prepare_data(config, run.tuned_model, {}, kind, takes_images=takes_images, rules=rules)


def _as_saved(run: FinishedRun) -> ModelConfig:
    return run.model.model_copy(update={"chat_template": None, "add_tokens": []})  # the saved tokenizer has both
