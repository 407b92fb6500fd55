"""The rows that a finished run is scored on: its own held-out ones, or any others, tokenized as its own were."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recipes.core.config import Config, DatasetConfig, ModelConfig
from recipes.core.errors import UserError
from recipes.core.rows import RowKind
from recipes.core.run import PreparedData
from recipes.data.examples import TokenRow
from recipes.data.formats.images import notes_on_ignored_images
from recipes.data.general import everyday_chat_rows
from recipes.data.history import prepare_rows_again, prompts_of
from recipes.data.prepare import DEFAULT_MAX_LENGTH, prepare_data
from recipes.data.row_kinds import COMPLETIONS, PAIRS
from recipes.data.rules_of_run import prompt_rules_of
from recipes.data.tokenize.tokenizer import load_vocabulary
from recipes.images.locator import bytes_of
from recipes.images.references import BadImage, images_of
from recipes.run_folder.finished_run import FinishedRun, reading_saved_files
from recipes.run_folder.foreign_adapter import ForeignAdapter
from recipes.run_folder.held_out import HELD_OUT, read_held_out, read_origins
from recipes.run_folder.prompts import Prompts

if TYPE_CHECKING:
    from numpy.typing import NDArray

SEEN_ROWS_FLATTER = "so the scores flatter it"  # ends the note on rows that the run was trained on
_OWN_ROWS = "the run's held-out rows"
_NAME_OTHER_ROWS = "Name rows to score with dataset.path=FILE."
_TRAINING_ONLY_KEYS = {"dataset.eval_path", "dataset.eval_split", "dataset.eval_fraction", "dataset.eval_rows"}
# The `dataset.*` settings that choose a part of a source, and those that say what its columns mean.
_PART_SETTINGS = {"split", "subset", "data_dir", "sheet"}
COLUMN_SETTINGS = ("format", "columns", "prompt", "completion", "train_on", "ignore_columns", "keep", "explode")


@dataclass(frozen=True)
class ScoredRows:
    """Tokenized rows to score a run on, with what is known about them."""

    name: str  # for the name of the evaluation's file
    described: str  # for the user
    kind: RowKind
    rows: list[TokenRow]
    seen: int | None  # how many have a prompt that the run or an earlier stage was trained on, if that is known
    notes: tuple[str, ...]
    origins: list[str]  # where each row is in its file
    prompts: NDArray[Any] | None  # a digest of each row's prompt, if those are known

    def only(self, positions: Sequence[int]) -> ScoredRows:
        """Return a copy that has only the rows at these positions."""
        rows = [self.rows[position] for position in positions]
        origins = [self.origins[position] for position in positions]
        prompts = self.prompts
        if prompts is not None:
            prompts = prompts[positions]
        return replace(self, rows=rows, origins=origins, prompts=prompts)


def command_names_rows(config: Config) -> bool:
    """Return whether a command sets any `dataset` key, and so asks for other rows than the run's held-out ones."""
    return any(key.startswith("dataset") for key in config.given)


def check_rows(run: FinishedRun, config: Config) -> None:
    """Refuse a command that leaves no rows to score, or that sets a `dataset` key which would have no effect."""
    if command_names_rows(config) and config.given.isdisjoint(("dataset", "dataset.path", "dataset.mix")):
        raise UserError(f"{_OWN_ROWS} are scored as they are, so a dataset.* key has no effect. {_NAME_OTHER_ROWS}")
    for_training = config.given & _TRAINING_ONLY_KEYS
    if for_training:
        raise UserError(f"{min(for_training)} is for training. {_NAME_OTHER_ROWS}")
    if "dataset.max_pixels" in config.given:
        raise UserError("dataset.max_pixels is for training. Images are scaled as the run's were, so leave it out.")

    if command_names_rows(config) or run.holds_rows_out:
        return
    if isinstance(run, ForeignAdapter):
        raise UserError(f"{run.folder} held no rows out. {_NAME_OTHER_ROWS}")
    raise UserError(f"the run in {run.folder} held no rows out. {_NAME_OTHER_ROWS}")


def rows_to_score(run: FinishedRun, config: Config, own: RowKind) -> ScoredRows:
    """Return the rows that the command names, or else the run's held-out rows. `own` is the run's kind of rows.

    Named rows are read in the first way that works: as the run's kind and then as each kind that it can also be
    scored on, and for each kind with the run's column settings and then without. If none works, the first error counts.
    """
    prompts_of_run = prompts_of(run)
    if not command_names_rows(config):
        return _own_rows(run, own, prompts_of_run)

    errors = []
    for kind in (own, *own.also_scored_on):
        for dataset in _dataset_settings_to_try(run, config):
            try:
                data = _prepare_for(run, config, dataset, kind)
            except UserError as error:
                errors.append(error)
            else:
                return _named_rows(run, config, dataset, kind, data, prompts_of_run)
    raise errors[0]


def rows_for_drift(run: FinishedRun) -> list[TokenRow]:
    """Return the general chats on which drift is measured, tokenized with the run's tokenizer."""
    with reading_saved_files(run.model_folder):
        vocabulary = load_vocabulary(_model_as_saved(run), run.tuned_model)
    return everyday_chat_rows("drift", vocabulary, run.tuned_model, run.dataset)


def _own_rows(run: FinishedRun, kind: RowKind, prompts_of_run: Prompts | None) -> ScoredRows:
    """Return the run's held-out rows, ready to be scored."""
    prompts = prompts_of_run.held_out if prompts_of_run else None
    seen, notes = _count_seen(prompts_of_run, prompts)
    rows = _held_out_rows(run)
    origins = read_origins(run.folder, len(rows))
    return ScoredRows("held-out", _OWN_ROWS, kind, rows, seen, tuple(notes), origins, prompts)


def _named_rows(
    run: FinishedRun,
    config: Config,
    dataset: DatasetConfig,
    kind: RowKind,
    data: PreparedData,
    prompts_of_run: Prompts | None,
) -> ScoredRows:
    """Return the rows that were prepared with the settings in `dataset`, with notes on what may bias their scores."""
    seen, notes = _count_seen(prompts_of_run, data.prompts.train)
    if seen is None and _is_the_runs_data(run, dataset):
        notes.append("the run was trained on this data, so these figures flatter it")
    notes += _notes_on_lost_rows(data)
    notes += data.warnings
    if dataset.images == "ignore" and "dataset.images" not in config.given:
        notes += notes_on_ignored_images(data.audit.unused_columns)

    assert data.origins
    rows = data.train.to_list()
    origins = list(data.origins.train["origin"])
    return ScoredRows(data.name, data.described, kind, rows, seen, tuple(notes), origins, data.prompts.train)


def _held_out_rows(run: FinishedRun) -> list[TokenRow]:
    """Return the held-out rows in the run's folder. If those or their images are gone, prepare them from its data."""
    with reading_saved_files(run.folder / HELD_OUT):
        rows = read_held_out(run.folder)

    if rows:
        lost_image = _first_lost_image(rows)
        if lost_image is None:
            return rows
        problem = str(lost_image)
        data = None
        with suppress(UserError):  # the images may have moved, along with the data
            data = prepare_rows_again(run)
    else:
        problem = f"{run.folder} lacks {HELD_OUT}, and its data no longer gives the same rows."
        data = prepare_rows_again(run)

    if data is None or data.held_out is None:
        raise UserError(f"{problem} {_NAME_OTHER_ROWS}")
    return data.held_out.to_list()


def _first_lost_image(rows: list[TokenRow]) -> BadImage | None:
    """Return the error for the first image of these rows that cannot be read. A run keeps only where its images are."""
    try:
        for row in rows:
            for image in images_of(row):
                bytes_of(image)
    except BadImage as error:
        return error
    return None


def _count_seen(prompts_of_run: Prompts | None, prompts: NDArray[Any] | None) -> tuple[int | None, list[str]]:
    """Return how many of these prompts the run was trained on, or None if that is unknown, with notes that say so."""
    from recipes.data.holdout import among

    if prompts_of_run is None or prompts is None:
        return None, ["the run does not list the rows that it was trained on, so some of these may be among them"]

    count = int(among(prompts, prompts_of_run.seen.digests).sum())
    notes = []
    if count:
        stages = "the run or an earlier stage" if len(prompts_of_run.earlier.digests) else "the run"
        notes.append(
            f"{stages} was trained on the prompts of {count:,} of these {len(prompts):,} rows, {SEEN_ROWS_FLATTER}"
        )
    if not prompts_of_run.earlier.is_complete:
        notes.append("the rows of an earlier stage are not known, so it may have been trained on some of these")
    return count, notes


def _dataset_settings_to_try(run: FinishedRun, config: Config) -> Iterator[DatasetConfig]:
    """Yield settings for reading the named rows: first with the run's column settings, and then without them.

    Rows are most likely shaped as the run's were. Whatever the command sets counts in both.
    """
    # A reference that is cut is still scored by its loss, and no row is learnt from here.
    always: dict[str, Any] = {"long_replies": "cut", "max_pixels": run.dataset.max_pixels}
    if run.dataset.images == "ignore":
        always["images"] = "ignore"
    if _is_same_path(config.dataset.path, run.dataset.eval_path):  # that file must give the rows that it gave the run
        always["max_length"] = run.dataset.max_length
        always["long_replies"] = run.dataset.long_replies
    elif isinstance(run.dataset.max_length, int) and run.dataset.max_length > DEFAULT_MAX_LENGTH:
        always["max_length"] = run.dataset.max_length

    given = config.given_in("dataset")
    column_settings = {key: getattr(run.dataset, key) for key in COLUMN_SETTINGS}
    for settings in (always | column_settings, always):
        inherited = {key: value for key, value in settings.items() if key not in given}
        yield config.dataset.model_copy(update=inherited | {"eval_fraction": 0})


def _notes_on_lost_rows(data: PreparedData) -> list[str]:
    """Return one note that counts the rows which were dropped or cut, or no note if there were none."""
    losses = [f"dropped, as {reason}: {count:,}" for reason, count in data.audit.dropped.items()]
    if data.audit.truncated:
        losses.append(f"cut to {data.max_length:,} tokens: {data.audit.truncated:,}")
    if not losses:
        return []
    return [f"of {data.audit.rows_read:,} rows read; {'; '.join(losses)}"]


def _is_the_runs_data(run: FinishedRun, dataset: DatasetConfig) -> bool:
    """Return whether these settings name the same part of the same source that the run was trained on."""
    is_same_part = dataset.model_dump(include=_PART_SETTINGS) == run.dataset.model_dump(include=_PART_SETTINGS)
    return is_same_part and _is_same_path(dataset.path, run.dataset.path)


def _is_same_path(path: str | None, other: str | None) -> bool:
    if not path or not other:
        return False
    return Path(path).resolve() == Path(other).resolve()


def _prepare_for(run: FinishedRun, config: Config, dataset: DatasetConfig, kind: RowKind) -> PreparedData:
    """Read the rows that `dataset` names, and tokenize them with the run's tokenizer and prompt rules."""
    config = config.with_values({"model": _model_as_saved(run), "dataset": dataset})
    rules = prompt_rules_of(run, config)
    return prepare_data(config, run.tuned_model, {}, kind, takes_images=kind in (COMPLETIONS, PAIRS), rules=rules)


def _model_as_saved(run: FinishedRun) -> ModelConfig:
    """Return the run's `model.*` settings without a chat template or tokens to add. The saved tokenizer has both."""
    return run.model.model_copy(update={"chat_template": None, "add_tokens": []})
