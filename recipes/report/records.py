"""A run's folder, read back as data. A file that is missing or damaged costs only what it would have told."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from recipes.core.errors import first_line
from recipes.run_folder.folder import (
    AUDIT,
    CONFIG,
    EVALUATIONS,
    METRICS,
    SAMPLES,
    SUMMARY,
    flat,
    is_in_use,
    read_record,
)

_LARGEST = 1e100  # beyond this a figure has overflowed in all but name, and its sums would do so in earnest
_DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError, yaml.YAMLError)


class Stored(BaseModel):
    """Unknown fields are passed over, since a later release may add some within this format version."""

    model_config = ConfigDict(frozen=True, defer_build=True)


S = TypeVar("S", bound=Stored)


class Counts(Stored):
    format: str
    rows_read: int
    train_rows: int
    held_out_rows: int
    dropped: dict[str, int] = {}
    truncated: int = 0
    control_tokens: dict[str, int] = {}
    unused_columns: list[str] = []


class Rank(Stored):
    rank: int
    peak_memory_gib: float
    memory_gib: dict[str, dict[str, float]] = {}


class FastPath(Stored):
    on: list[str]
    off: dict[str, str]


class Verdict(Stored):
    kind: str
    text: str
    next: str
    failed: bool = False
    margins_near_zero: bool = False
    notes: list[str] = []


class Results(Stored):
    """summary.json"""

    status: str
    steps: int = 0
    error: str | None = None
    train_loss: float | None = None
    eval_after: dict[str, float | None] | None = None
    tokens_per_second: float | None = None
    predicted_peak_memory_gib: float | None = None
    fast_path: FastPath | None = None
    ranks: list[Rank] = []
    data: Counts | None = None
    model_step: int | None = None
    best_step: int | None = None
    drift: float | None = None
    verdict: Verdict | None = None


class Picture(Stored):
    name: str
    width: int
    height: int
    thumbnail: str = Field(pattern=r"^data:image/jpeg;base64,[\w+/=]*$")


class Example(Stored):
    tokens: int
    pieces: list[tuple[str, str]]  # a role (context, trained, chosen or rejected) and its text
    images: list[Picture] = []


class Audit(Stored):
    """audit.json"""

    source: str
    counts: Counts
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
    images: list[Picture] = []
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
    samples: list[Sample] = []
    notes: list[str] = []
    step: int | None = None
    against: str | None = None
    differences: dict[str, tuple[Any, Any]] = {}
    not_shown: list[str] = []
    labels: Labels | None = None
    fields: dict[str, Comparison] = {}
    general_samples: list[Sample] = []
    errors: list[str] = []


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


class Identity(Stored):
    """What config.yaml has under `run`."""

    recipe: str = ""
    ranked_by: Literal["loss", "reward_accuracy"] | None = None  # of a recipe whose file is not to be run for it
    steps: int | None = None
    data_fingerprint: str | None = None
    swept: dict[str, str] = {}
    versions: dict[str, str | None] = {}


@dataclass
class Series:
    """One figure of metrics.jsonl."""

    steps: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    gaps: list[int] = field(default_factory=list)  # the steps at which it was not finite


@dataclass(frozen=True)
class RunRecord:
    folder: Path
    status: str  # the summary's, or without one `running` or `unfinished`
    identity: Identity
    settings: dict[str, Any]  # by dotted keys
    results: Results | None
    audit: Audit | None
    damage: list[str]

    @property
    def verdict(self) -> Verdict | None:
        return self.results.verdict if self.results else None


def read_run(folder: Path) -> RunRecord:
    damage: list[str] = []
    try:
        record = read_record(folder)
        identity, settings = Identity.model_validate(record.pop("run")), flat(record)
    except _DAMAGE as error:
        identity, settings = Identity(), {}
        damage.append(_unreadable(CONFIG, error))
    results, audit = read_stored(Results, folder / SUMMARY, damage), read_stored(Audit, folder / AUDIT, damage)
    status = results.status if results else "running" if is_in_use(folder) else "unfinished"
    return RunRecord(folder, status, identity, settings, results, audit, damage)


def read_evaluations(folder: Path, damage: list[str]) -> dict[str, Evaluation]:
    read = {path.stem: read_stored(Evaluation, path, damage) for path in sorted(folder.glob(f"{EVALUATIONS}/*.json"))}
    return {name: evaluation for name, evaluation in read.items() if evaluation}


def read_groups(folder: Path, damage: list[str]) -> list[Group]:
    try:
        return [Group.model_validate(json.loads(line)) for line in (folder / SAMPLES).read_bytes().splitlines()]
    except FileNotFoundError:
        return []
    except _DAMAGE as error:
        damage.append(_unreadable(SAMPLES, error))
        return []


def read_stored(kind: type[S], path: Path, damage: list[str]) -> S | None:
    try:
        return kind.model_validate(json.loads(path.read_bytes()))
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
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc'])) or 'its content'}: {first['msg']}"
    return f"{name} cannot be read ({cause}), so what it holds is left out."
