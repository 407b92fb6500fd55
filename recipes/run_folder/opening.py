"""`run=`: finds what that names, and reads it as data. No code in a folder runs."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path

from pydantic import TypeAdapter

from recipes.config.compose import compose
from recipes.config.presets import is_built_in
from recipes.config.recipes import DEFAULT_RECIPE
from recipes.core.config import (
    RECIPES,
    AdapterConfig,
    Config,
    DatasetConfig,
    ModelConfig,
    Precision,
    QuantizationConfig,
    expand_home,
)
from recipes.core.errors import UserError, missing_path
from recipes.models.peft_folder import find_peft_folder
from recipes.run_folder.checkpoint import choose_step, held, saved_weights, summary_at
from recipes.run_folder.curve import read_curve
from recipes.run_folder.finished_run import IF_TRUSTED, FinishedRun
from recipes.run_folder.folder import (
    CONFIG,
    MODEL,
    checkpoint_named,
    finished_summary,
    is_run_folder,
    read_record,
    reading_record,
)
from recipes.run_folder.foreign_adapter import open_foreign_adapter
from recipes.run_folder.paths import find_paths
from recipes.system.permissions import keep_as_private_as
from recipes.terminal.console import aside, command_line


def open_run(options: Mapping[str, str]) -> FinishedRun:
    """A run's own folder needs neither torch nor the base model."""
    named, moved = expand_home(options["run"]), Path(expand_home(options["base"])) if options["base"] else None
    if moved and not moved.is_dir():
        raise UserError(f"base={moved} is not a folder. Name the one that holds the model which the run began from.")
    checkpoint = options.get("checkpoint", "")
    inside = checkpoint_named(Path(named))
    if inside:
        named, checkpoint = str(inside[0]), checkpoint or inside[1]
    allows_code, is_ours = options["allow_code"] == "true", any(map(is_run_folder, (Path(named), Path(named).parent)))
    if named and not is_ours and (theirs := find_peft_folder(named, None)):
        if checkpoint:
            raise UserError(f"{named} is an adapter and not a run, so it has no checkpoints. Leave checkpoint= out.")
        run: FinishedRun = open_foreign_adapter(named, theirs, moved, _defaults(), allows_code=allows_code)
        if not Path(named).is_dir():  # the cache consists of links
            return run
    else:
        with reading_record(folder := _find(named)):
            run = _read(folder, moved, checkpoint, allows_code=allows_code)
    if run.model.trust_remote_code and not run.allows_code:
        raise UserError(f"the model of {run.folder} runs code of its own. {IF_TRUSTED}")
    strays = (file for file in run.result.rglob("*") if not file.resolve().is_relative_to(run.result.resolve()))
    if not run.allows_code and (link := next(strays, None)):  # what it leads to could end up in an export
        raise UserError(f"{link} is a link to {link.resolve()}. {IF_TRUSTED}")
    return run


def _find(named: str) -> Path:
    folder = Path(expand_home(named))
    if not named:
        raise UserError("name the run's folder, as in run=runs/sft-... Training prints it.")
    if not folder.exists():
        raise UserError(missing_path("run", str(folder)))
    if is_run_folder(folder):
        return folder
    if folder.name == MODEL and is_run_folder(folder.parent):
        return folder.parent
    fix = f"That is the one with {CONFIG} and {MODEL}/."
    if (folder / "config.json").is_file():
        fix = "It is a model's, such as an export. Name the run that it came from."
    elif folder.is_dir() and (inside := sorted(filter(is_run_folder, folder.iterdir()))):
        fix = f"Name one of the runs in it, such as {inside[0]}. A sweep's report ranks them."
    raise UserError(f"run={named} is not a run's folder. {fix}")


def _read(folder: Path, moved: Path | None, checkpoint: str, *, allows_code: bool) -> FinishedRun:
    record, summary = read_record(folder), finished_summary(folder)
    run = record["run"]
    keep_as_private_as([folder / CONFIG])
    if run["recipe"] not in RECIPES and "recipe_file" not in run:
        raise ValueError(f"its recipe is {run['recipe']}")
    result, step = folder / MODEL, None
    if checkpoint:
        chosen = choose_step(folder, summary, checkpoint)
        weights = saved_weights(folder, summary)[chosen]
        if weights != result:
            result, step, summary = held(folder, weights), chosen, summary_at(folder, summary, chosen, weights)
        aside(f"note: checkpoint={checkpoint} is {weights}, with the weights of step {chosen:,}")
        if checkpoint.lower() == "best" and (best := read_curve(folder).best()) not in (None, chosen):
            where = f"at step {best:,}, whose weights were not kept" if best else "before the first step"
            aside(f"note: the held-out score was better {where}")
    if summary is None:
        command = command_line(run.get("recipe_file", run["recipe"]), f"resume={folder}")
        saved = saved_weights(folder, None)
        meanwhile = f"\nOr name a checkpoint in its place, such as {saved[max(saved)]}" if saved else ""
        raise UserError(
            f"the run in {folder} has no model yet. Wait for it, or if it has stopped, finish it:\n{command}{meanwhile}"
        )
    TypeAdapter(list[str]).validate_python([run["base_model"], run["base_digest"], run["result"]["model"]])
    find_paths(record, folder)
    return FinishedRun(
        folder=folder,
        result=result,
        record=record,
        summary=summary,
        model=ModelConfig.model_validate(_defaults().model.model_dump() | record["model"]),
        dataset=DatasetConfig.model_validate(_defaults().dataset.model_dump() | record["dataset"]),
        adapter=AdapterConfig.model_validate(record["adapter"]),
        precision=TypeAdapter(Precision).validate_python(record["precision"]),
        quantization=QuantizationConfig.model_validate(record["quantization"]),
        plugins=tuple(name for name, entry in record["plugins"].items() if entry and not is_built_in(entry)),
        allows_code=allows_code,
        moved_base=moved,
        step=step,
    )


@functools.cache
def _defaults() -> Config:
    """For the keys that an older release did not record."""
    return compose(DEFAULT_RECIPE, names_data=True)
