"""The data of a run, from its config to tokenized training and held-out sets."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recipes.core.config import Config
from recipes.core.errors import Problems, UserError
from recipes.core.plugin import Plugin
from recipes.core.run import BaseModel, DataAudit, PreparedData
from recipes.data.formats import check_format
from recipes.data.holdout import held_out_prompts
from recipes.data.intake import Intake, Kept
from recipes.data.labels import TOO_LONG, Labeller
from recipes.data.readers import SAMPLE, find_files, read, read_table
from recipes.data.tokenizer import find_template, load_tokenizer

if TYPE_CHECKING:
    from datasets import Dataset

_DEFAULT_MAX_LENGTH = 2048
_LARGE_SHARE = 0.1


def check_data(config: Config, *, has_table: bool) -> None:
    """What can be said of the data without reading it."""
    problems = Problems()
    problems.add(check_format(config.dataset))
    for key, path in (("dataset.path", config.dataset.path), ("dataset.eval_path", config.dataset.eval_path)):
        with problems.collecting():
            if path:
                find_files(key, path, config.dataset.split)
    with problems.collecting():
        if config.model.chat_template:
            find_template(config.model.chat_template)
    if config.dataset.eval_path and "dataset.eval_fraction" in config.given and config.dataset.eval_fraction != 0:
        problems.add(["both dataset.eval_path and dataset.eval_fraction choose the held-out rows. Leave one out."])
    if has_table and config.dataset.path:
        problems.add([f"both dataset= and dataset.path={config.dataset.path} name the rows. Leave one out."])
    problems.raise_if_any()


def prepare_data(
    config: Config, model: BaseModel, plugins: Mapping[str, Plugin], *, pairs: bool, table: Any = None
) -> PreparedData:
    settings = config.dataset
    max_length = _max_length(config, model)
    tokenizer, template = load_tokenizer(config.model, model)
    labeller = Labeller(tokenizer, settings, max_length)
    intake = Intake(labeller, settings, plugins, pairs=pairs)

    path = settings.path or str(SAMPLE / ("pairs.jsonl" if pairs else "examples.jsonl"))
    name = "table" if table is not None else Path(path).resolve().stem if settings.path else "sample"
    rows = read("dataset.path", path, settings) if table is None else read_table(table)
    train = _some(intake.take(itertools.islice(rows, settings.max_rows)), settings.path or "the table", intake.audit)
    warnings = intake.warnings
    if settings.eval_path and settings.eval_fraction != 0:
        rows = read("dataset.eval_path", settings.eval_path, settings)
        held_out = _some(intake.take(itertools.islice(rows, settings.max_rows)), settings.eval_path, intake.audit)
        seen = {kept.prompt for kept in train}
        if shared := sum(kept.prompt in seen for kept in held_out):
            warnings.append(f"{shared} held-out rows share their prompt with a training row, which flatters the score.")
    else:
        held = held_out_prompts([kept.prompt for kept in train], settings.eval_fraction, settings.seed)
        train, held_out = ([kept for kept in train if (kept.prompt in held) == side] for side in (False, True))

    audit, notes = intake.audit, intake.notes
    if table is None and not Path(path).is_file() and (files := find_files("dataset.path", path, settings.split)):
        more = f" and {len(files) - 3:,} more" if files[3:] else ""
        notes.append(f"files: {', '.join(file.name for file in files[:3])}{more}")
    if template:
        notes.append(f"chat template: {template}" + ("" if config.model.chat_template else ", as the model has none"))
    if (lost := audit.rows_read - audit.rows_kept + audit.truncated) > _LARGE_SHARE * audit.rows_read:
        fix = f" Raise dataset.max_length from {max_length}." if audit.truncated or TOO_LONG in audit.dropped else ""
        warnings.append(f"{lost:,} of {audit.rows_read:,} rows were dropped or cut short.{fix}")
    training_set = _dataset(train)
    if config.trainer_settings.get("packing"):
        training_set = _packed(training_set, max_length, config.trainer_settings.get("packing_strategy", "bfd"))
        notes.append(f"{len(train):,} training rows were packed into {len(training_set):,} sequences")
    return PreparedData(
        name=name,
        train=training_set,
        held_out=_dataset(held_out) if held_out else None,
        tokenizer=tokenizer,
        stop_token_id=labeller.stop_token_id,
        max_length=max_length,
        audit=audit,
        digest=_digest(train, held_out),
        notes=tuple(notes),
        warnings=tuple(warnings),
    )


def _max_length(config: Config, model: BaseModel) -> int:
    asked, limit = config.dataset.max_length, model.max_positions
    if asked == "auto":
        return min(_DEFAULT_MAX_LENGTH, limit or _DEFAULT_MAX_LENGTH)
    if limit and asked > limit:
        raise UserError(f"dataset.max_length={asked} is more than the model's {limit} positions. Use {limit} or less.")
    return asked


def _some(kept: list[Kept], source: str, audit: DataAudit) -> list[Kept]:
    if kept:
        return kept
    if not audit.dropped:
        raise UserError(f"{source} has no rows. Check the data.")
    reasons = ", ".join(f"{reason} ({count:,})" for reason, count in audit.dropped.items())
    fix = "Raise dataset.max_length." if TOO_LONG in audit.dropped else "Check the data."
    raise UserError(f"every row of {source} was dropped: {reasons}. {fix}")


def _dataset(rows: Sequence[Kept]) -> Dataset:
    import numpy
    from datasets import Dataset

    return Dataset.from_dict({name: [numpy.asarray(row.columns[name]) for row in rows] for name in rows[0].columns})


def _packed(dataset: Dataset, length: int, strategy: str) -> Dataset:
    from trl import pack_dataset

    return pack_dataset(dataset, length, strategy, map_kwargs={"keep_in_memory": True})


def _digest(*sets: Sequence[Kept]) -> str:
    digest = hashlib.sha256()
    for rows in sets:
        digest.update(b"%d rows" % len(rows))
        for ids in (ids for row in rows for ids in row.columns.values()):
            digest.update(b"%d ids%b" % (len(ids), ids.tobytes()))
    return digest.hexdigest()[:16]
