"""Turns the `dataset.*` settings into the sources that a run reads."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from recipes.core.config import Config, DatasetConfig
from recipes.core.errors import Problems, UserError, did_you_mean
from recipes.data.readers.source import EVAL_PATH_KEY, Source

SAMPLE_FOLDER = Path(__file__).parents[1] / "sample"
# The `dataset.*` keys that are about the run as a whole. A source in a mix may set any other key for itself.
_HELD_OUT_KEYS = {"eval_path", "eval_split", "eval_fraction", "eval_rows", "min_eval_rows", "eval_overlap", "seed"}
RUN_WIDE_KEYS = frozenset({"mix", "corrections", "max_length", "max_pixels", "stratify", *_HELD_OUT_KEYS})
# The keys that choose a part of a source, each with the words that follow "has no" in a message.
_PART_KEYS = {"subset": "such subset", "data_dir": "such folder", "sheet": "sheets"}


@dataclass(frozen=True)
class Selection:
    """The sources of a run's training rows, and the source of its held-out rows if the config names one."""

    name: str  # for the run's folder
    description: str  # for messages, such as "a mix of 3"
    training: list[Source]
    held_out: Source | None

    @property
    def all(self) -> list[Source]:
        """The training sources, followed by the held-out source if there is one."""
        if self.held_out is None:
            return list(self.training)
        return [*self.training, self.held_out]


def select_sources(config: DatasetConfig, *, sample: str = "examples.jsonl", table: Any = None) -> Selection:
    """Return the sources to read: a `table` in memory, `dataset.path`, `dataset.mix`, or else the bundled `sample`."""
    _check_rows_are_named_once(config, table)
    held_out = _held_out_source(config)

    if table is not None:
        return Selection("table", "the table", [Source("dataset=", config, table=table)], held_out)
    if config.path:
        return Selection(Path(config.path).resolve().stem, config.path, [Source("dataset.path", config)], held_out)
    if config.mix:
        return Selection("mix", f"a mix of {len(config.mix)}", _mix_sources(config), held_out)
    sample_config = config.model_copy(update={"path": str(SAMPLE_FOLDER / sample)})
    return Selection("sample", "the sample", [Source("dataset.path", sample_config)], held_out)


def ineffective_settings(sources: Sequence[Source], config: Config) -> Iterator[str]:
    """Yield a message for each `dataset.subset`, `data_dir` or `sheet` that names a part which no source has.

    Such a setting would be ignored, and all of the data would be read. A value that comes from a preset is let
    through: it is meant for the preset's own data, and gives way to a file that the command names.
    """
    for key, missing_part in _PART_KEYS.items():
        exempt_values = [None, "default"]
        if f"dataset.{key}" not in config.given:
            exempt_values.append(getattr(config.dataset, key))

        sources_by_value: dict[str | None, list[Source]] = {}
        for source in sources:
            sources_by_value.setdefault(getattr(source.config, key), []).append(source)

        for value, sources_with_value in sources_by_value.items():
            if value in exempt_values or any(source.has_part(key) for source in sources_with_value):
                continue
            yield (
                f"dataset.{key}={value} chooses nothing, as {sources_with_value[0]} has no {missing_part}. "
                f"Set dataset.{key}=null."
            )


def _check_rows_are_named_once(config: DatasetConfig, table: Any) -> None:
    """Raise `UserError` if more than one of `dataset.path`, `dataset.mix` and a table in memory is given."""
    given = []
    if config.path:
        given.append(f"dataset.path={config.path}")
    if config.mix:
        given.append("dataset.mix")
    if table is not None:
        given.append("dataset=")
    if len(given) > 1:
        raise UserError(f"both {given[1]} and {given[0]} name the rows. Leave one out.")


def _held_out_source(config: DatasetConfig) -> Source | None:
    """Return the source that `dataset.eval_path` or `eval_split` names, or None if neither does or none is wanted."""
    path = config.eval_path or config.path
    if config.eval_split and not path:
        raise UserError("dataset.eval_split is a split of dataset.path or of dataset.eval_path. Name one of those.")
    if not (config.eval_path or config.eval_split) or config.eval_fraction == 0:
        return None

    settings = {"path": path, "split": config.eval_split or config.split, "corrections": None}
    if path != config.path:
        settings["revision"] = None  # the revision belongs to `dataset.path`
    return Source(EVAL_PATH_KEY, config.model_copy(update=settings))


def _mix_sources(config: DatasetConfig) -> list[Source]:
    """Return a source for each entry of `dataset.mix`. The mistakes in all entries are raised together."""
    problems = Problems()
    sources = []
    for index, entry in enumerate(config.mix):
        if isinstance(entry, str):
            entry = {"path": entry}
        with problems.collecting():
            sources.append(_mix_source(f"dataset.mix[{index}]", entry, config))

    weighted = [source for source in sources if source.weight is not None]
    if 0 < len(weighted) < len(sources):
        problems.add(["dataset.mix gives a weight to some sources only. Give each one its share, or none."])
    problems.raise_if_any()
    return sources


def _mix_source(key: str, entry: dict[str, Any], config: DatasetConfig) -> Source:
    """Check one entry of `dataset.mix`, and return its source, in which the entry's settings override `config`.

    `key` names the entry in messages, as in `dataset.mix[0]`.
    """
    fields = DatasetConfig.model_fields
    allowed = ["weight", *(name for name in fields if name not in RUN_WIDE_KEYS)]
    for name in entry:
        if name not in allowed:
            raise UserError(f"{key} cannot set {name}.{did_you_mean(name, allowed)} It takes {', '.join(allowed)}.")
    if not entry.get("path"):
        raise UserError(f"{key} has no path. Write it as {{path:FILE,weight:1}}.")

    overrides = dict(entry)
    weight = overrides.pop("weight", None)
    if weight is not None and not (type(weight) in (int, float) and 0 < weight < math.inf):
        raise UserError(f"{key} has the weight {weight}: expected a number above 0.")

    try:
        source_config = DatasetConfig.model_validate(config.model_dump() | overrides | {"mix": []})
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        raise UserError(f"{key}.{name}={overrides[name]}: expected {fields[name].description}.") from None
    return Source(f"{key}.path", source_config, weight)
