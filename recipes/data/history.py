"""What a model was trained on, in all its stages, so that none of it is taken for held out."""

from __future__ import annotations

import dataclasses
from contextlib import suppress
from pathlib import Path

from recipes.config.compose import compose
from recipes.core.errors import UserError
from recipes.core.run import PreparedData
from recipes.data.prepare import prepare_data
from recipes.run_folder.earlier_run import Start
from recipes.run_folder.finished_run import FinishedRun
from recipes.run_folder.folder import has_steps, is_run_folder
from recipes.run_folder.foreign_adapter import ForeignAdapter
from recipes.run_folder.opening import open_run
from recipes.run_folder.prompts import Prompts, Seen, read_prompts

_PACKING = ("packing", "packing_strategy")


def seen_before(start: Start) -> Seen:
    """By the stages that a run continues. One that has begun keeps what it knew then, and so its held-out rows."""
    config = start.config
    if start.earlier is None:
        return Seen.nothing()
    if config.output_dir and not config.fresh and is_run_folder(own := Path(config.output_dir)) and has_steps(own):
        begun = read_prompts(own)
        return begun.earlier if begun else Seen.nothing(is_complete=False)
    return _seen_by(start.earlier, allows_code=config.model.trust_remote_code)


def prompts_of(run: FinishedRun, later: frozenset[Path] = frozenset()) -> Prompts | None:
    """The first release kept none, so its runs' data is read again. `later` are the stages that led here."""
    if isinstance(run, ForeignAdapter):
        return None
    if stored := read_prompts(run.folder):
        return stored
    with suppress(UserError):
        if data := prepared_again(run):
            earlier, later = run.earlier_stage, later | {run.folder.resolve()}
            if earlier is None or earlier.resolve() in later:
                return dataclasses.replace(data.prompts, earlier=Seen.nothing(is_complete=earlier is None))
            return dataclasses.replace(data.prompts, earlier=_seen_by(earlier, run.allows_code, later))
    return None


def prepared_again(run: FinishedRun) -> PreparedData | None:
    """The run's own rows, unless its data has changed by more than rows that were added at the end."""
    dataset, config = run.dataset, compose(recipe := run.trained_by(), names_data=True)
    if run.summary.data and not (dataset.mix or dataset.eval_path or dataset.revision):
        dataset = dataset.model_copy(update={"max_rows": run.summary.data.rows_read})
    train = config.train.model_copy(
        update={key: value for key, value in run.record.train_settings.items() if key in _PACKING}
    )
    config = config.model_copy(update={"model": run.model, "adapter": run.adapter, "dataset": dataset, "train": train})
    data = prepare_data(config, run.starting_model(with_weights=False), {}, recipe.rows)
    return data if data.digest == run.record.run.data_fingerprint else None


def _seen_by(folder: Path, allows_code: bool, later: frozenset[Path] = frozenset()) -> Seen:
    prompts = read_prompts(folder)
    with suppress(UserError):
        options = {"run": str(folder), "base": "", "allow_code": str(allows_code).lower()}
        prompts = prompts or prompts_of(open_run(options), later)
    return prompts.seen if prompts else Seen.nothing(is_complete=False)
