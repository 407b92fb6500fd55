"""What a model was trained on, in all its stages, so that none of it is taken for held out."""

from __future__ import annotations

import dataclasses
from contextlib import suppress
from pathlib import Path

from recipes.config.compose import compose
from recipes.core.errors import UserError
from recipes.core.run import PreparedData, Recipe
from recipes.data.prepare import prepare_data
from recipes.run_folder.earlier_run import Start
from recipes.run_folder.finished_run import FinishedRun
from recipes.run_folder.folder import has_steps, is_run_folder
from recipes.run_folder.foreign_adapter import ForeignAdapter
from recipes.run_folder.opening import open_run
from recipes.run_folder.prompts import Prompts, SeenPrompts, read_prompts

_PACKING_SETTINGS = ("packing", "packing_strategy")


def seen_before(start: Start) -> SeenPrompts:
    """Return the prompts that were trained on by the stages that a run continues.

    A run that has begun keeps what it knew at its start, so that its held-out rows stay the same.
    """
    config = start.config
    if start.earlier is None:
        return SeenPrompts.nothing()

    if config.output_dir and not config.fresh:
        own_folder = Path(config.output_dir)
        if is_run_folder(own_folder) and has_steps(own_folder):
            prompts = read_prompts(own_folder)
            if prompts is None:
                return SeenPrompts.nothing(is_complete=False)
            return prompts.earlier
    return _seen_by(start.earlier, allows_code=config.model.trust_remote_code)


def prompts_of(run: FinishedRun, later_stages: frozenset[Path] = frozenset()) -> Prompts | None:
    """Return the digests of a run's prompts, or None if they cannot be known.

    If the run's folder does not keep them, its data is read again. `later_stages` are the folders of the runs whose
    history led to this one, so that a circle of runs ends.
    """
    if isinstance(run, ForeignAdapter):
        return None
    stored = read_prompts(run.folder)
    if stored:
        return stored

    try:
        data = prepare_rows_again(run)
        if data is None:
            return None
        return dataclasses.replace(data.prompts, earlier=_seen_by_earlier_stage(run, later_stages))
    except UserError:
        return None


def prepare_rows_again(run: FinishedRun, recipe: Recipe | None = None) -> PreparedData | None:
    """Prepare a run's rows from its data again. Return None if the data has changed by more than rows at its end.

    `recipe` is the run's, if the caller has found it already.
    """
    recipe = recipe or run.trained_by()
    defaults = compose(recipe, names_data=True)

    dataset = run.dataset
    is_one_local_source = not (dataset.mix or dataset.eval_path or dataset.revision)
    if is_one_local_source and run.summary.data:
        dataset = dataset.model_copy(update={"max_rows": run.summary.data.rows_read})
    packing = {key: value for key, value in run.record.train_settings.items() if key in _PACKING_SETTINGS}
    train = defaults.train.model_copy(update=packing)
    config = defaults.with_values({"model": run.model, "adapter": run.adapter, "dataset": dataset, "train": train})

    stored = read_prompts(run.folder)
    seen = stored.earlier if stored else None  # those rows were not held out
    data = prepare_data(config, run.starting_model(with_weights=False), {}, recipe.rows, seen=seen)
    if data.digest != run.record.run.data_fingerprint:
        return None
    return data


def _seen_by_earlier_stage(run: FinishedRun, later_stages: frozenset[Path]) -> SeenPrompts:
    """Return the prompts that were trained on by the run which this one continued, and by the stages before that."""
    earlier = run.earlier_stage
    if earlier is None:
        return SeenPrompts.nothing()
    visited = later_stages | {run.folder.resolve()}
    if earlier.resolve() in visited:
        return SeenPrompts.nothing(is_complete=False)
    return _seen_by(earlier, run.allows_code, visited)


def _seen_by(folder: Path, allows_code: bool, later_stages: frozenset[Path] = frozenset()) -> SeenPrompts:
    """Return the prompts that were trained on by the run in a folder and its earlier stages, as far as is known."""
    prompts = read_prompts(folder)
    if prompts is None:
        with suppress(UserError):
            run = open_run({"run": str(folder), "base": "", "allow_code": str(allows_code).lower()})
            prompts = prompts_of(run, later_stages)

    if prompts is None:
        return SeenPrompts.nothing(is_complete=False)
    return prompts.seen
