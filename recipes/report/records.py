"""A run's folder, read back as data. A file that is missing or damaged costs only what it would have told."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import Field, ValidationError
from pydantic_core import from_json

from recipes.core.errors import first_line
from recipes.run_folder.folder import (
    AUDIT,
    CONFIG,
    EVALUATIONS,
    METRICS,
    SAMPLES,
    SUMMARY,
    first_problem,
    is_in_use,
    read_outline,
)
from recipes.run_folder.migrate import migrated_summary
from recipes.run_folder.schema import DataCounts, RunOutline, RunVerdict, Stored, Summary

_LARGEST = 1e100  # beyond this a figure has overflowed in all but name, and its sums would do so in earnest
_DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError, yaml.YAMLError)


S = TypeVar("S", bound=Stored)


class Picture(Stored):
    name: str
    width: int
    height: int
    thumbnail: str = Field(pattern=r"^data:image/jpeg;base64,[\w+/=]*$")


class Example(Stored):
    tokens: int
    pieces: list[tuple[str, str]]  # a role (context, trained, chosen or rejected) and its text
    images: list[Picture] = Field(default_factory=list)


class Audit(Stored):
    """audit.json"""

    source: str
    counts: DataCounts
    max_length: int
    lengths: list[tuple[int, int, int]]  # the shortest and longest of a bin, and its rows
    held_out_digest: str | None
    notes: list[str]
    warnings: list[str]
    examples: list[Example]


class Estimate(Stored):
    value: float | None
    low: float | None = None
    high: float | None = None


class Comparison(Stored):
    label: str
    unit: str = "number"
    rows: int | None = None
    base: Estimate
    tuned: Estimate
    change: Estimate
    verdict: str


class Sample(Stored):
    prompt: str
    reference: str | None = None
    base: str
    tuned: str
    origin: str | None = None
    is_right: bool | None = None
    images: list[Picture] = Field(default_factory=list)
    drift: float | None = None


class Label(Stored):
    rows: int
    precision: dict[str, Estimate]
    recall: dict[str, Estimate]


class Labels(Stored):
    each: dict[str, Label]
    confusion: dict[str, list[list[int]]]


class Evaluation(Stored):
    """A file in evaluations/"""

    data: str
    rows: int
    base: str
    metrics: dict[str, Comparison]
    samples: list[Sample] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)
    step: int | None = None
    against: str | None = None
    differences: dict[str, tuple[Any, Any]] = Field(default_factory=dict)
    not_shown: list[str] = Field(default_factory=list)
    labels: Labels | None = None
    fields: dict[str, Comparison] = Field(default_factory=dict)
    general_samples: list[Sample] = Field(default_factory=list)
    errors: list[str] = Field(default_factory=list)


class Rewarded(Stored):
    reward: float
    text: str


class Group(Stored):
    """A line of samples.jsonl"""

    step: int
    origin: str
    prompt: str
    best: Rewarded
    worst: Rewarded


@dataclass
class Series:
    """One figure of metrics.jsonl."""

    steps: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    gaps: list[int] = field(default_factory=list)  # the steps at which it was not finite


@dataclass(frozen=True)
class ReportedRun:
    """What could be read of a run's folder."""

    folder: Path
    status: str  # the summary's, or without one `running` or `unfinished`
    outline: RunOutline
    settings: dict[str, Any]  # by dotted keys
    summary: Summary | None
    audit: Audit | None
    damage: list[str]

    @property
    def verdict(self) -> RunVerdict | None:
        return self.summary.verdict if self.summary else None


def read_run(folder: Path) -> ReportedRun:
    damage: list[str] = []
    try:
        outline, settings = read_outline(folder)
    except _DAMAGE as error:
        outline, settings = RunOutline(), {}
        damage.append(_unreadable(CONFIG, error))
    summary = read_stored(migrated_summary, folder / SUMMARY, damage)
    audit = read_stored(Audit.model_validate, folder / AUDIT, damage)

    if summary:
        status = summary.status
    elif is_in_use(folder):
        status = "running"
    else:
        status = "unfinished"
    return ReportedRun(folder, status, outline, settings, summary, audit, damage)


def read_evaluations(folder: Path, damage: list[str]) -> dict[str, Evaluation]:
    read = {
        path.stem: read_stored(Evaluation.model_validate, path, damage)
        for path in sorted(folder.glob(f"{EVALUATIONS}/*.json"))
    }
    return {name: evaluation for name, evaluation in read.items() if evaluation}


def read_groups(folder: Path, damage: list[str]) -> list[Group]:
    try:
        return [Group.model_validate(json.loads(line)) for line in (folder / SAMPLES).read_bytes().splitlines()]
    except FileNotFoundError:
        return []
    except _DAMAGE as error:
        damage.append(_unreadable(SAMPLES, error))
        return []


def read_stored(parse: Callable[[Any], S], path: Path, damage: list[str]) -> S | None:
    try:
        return parse(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return None
    except _DAMAGE as error:
        damage.append(_unreadable(path.name, error))
        return None


def read_metrics(folder: Path, is_wanted: Callable[[str], bool], damage: list[str]) -> dict[str, Series]:
    """The figures that were logged, by name."""
    found: dict[str, Series] = defaultdict(Series)
    broken = 0
    try:
        with (folder / METRICS).open("rb") as file:
            for line in filter(bytes.strip, file):
                try:
                    _add(from_json(line), is_wanted, found)  # several times as fast as json.loads
                except _DAMAGE:
                    broken += line.endswith(b"\n")  # one without its end is still being written
    except FileNotFoundError:
        pass
    except OSError as error:
        damage.append(_unreadable(METRICS, error))
    if broken:
        damage.append(f"{METRICS} has lines that cannot be read, {broken:,} in all. The curves lack them.")
    return dict(found)


def _add(entry: dict[str, Any], is_wanted: Callable[[str], bool], found: dict[str, Series]) -> None:
    if type(step := entry["step"]) is not int:
        raise TypeError(step)
    for name in filter(is_wanted, entry):
        series, value = found[name], entry[name]
        if isinstance(value, int | float) and abs(value) < _LARGEST:
            series.steps.append(step)
            series.values.append(value)
        else:
            series.gaps.append(step)


def _unreadable(name: str, error: BaseException) -> str:
    cause = getattr(error, "strerror", None) or first_line(error)
    if isinstance(error, ValidationError):
        cause = first_problem(error)
    return f"{name} cannot be read ({cause}), so what it holds is left out."
