"""Reads the files of a run's folder for its report.

A missing or damaged file does not stop the report. The page leaves out what the file held, and each reader here
describes the damage in a list of warnings.
"""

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
    read_outline,
)
from recipes.run_folder.listing import DAMAGED, judge_run
from recipes.run_folder.migrate import migrated_summary
from recipes.run_folder.schema import DataCounts, RunOutline, RunVerdict, Stored, Summary, Worth

# A logged value of this size counts as not finite. It has as good as overflowed, and sums of such values really would.
_TOO_LARGE = 1e100
# What reading a damaged file may raise.
_READ_ERRORS = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError, yaml.YAMLError)


StoredT = TypeVar("StoredT", bound=Stored)


class Picture(Stored):
    """An image of a row, with a thumbnail that the page can embed."""

    name: str
    width: int
    height: int
    thumbnail: str = Field(pattern=r"^data:image/jpeg;base64,[\w+/=]*$")


class Example(Stored):
    """One of the first training rows, decoded from its tokens."""

    tokens: int
    pieces: list[tuple[str, str]]  # a role (context, trained, chosen or rejected) and its text
    images: list[Picture] = Field(default_factory=list)


class Audit(Stored):
    """A run's audit.json, which describes the data that the run trained on."""

    source: str
    counts: DataCounts
    max_length: int
    lengths: list[tuple[int, int, int]]  # for each bin: its shortest and longest length, and its number of rows
    held_out_digest: str | None
    notes: list[str]
    warnings: list[str]
    examples: list[Example]


class Estimate(Stored):
    """A measured value, with the ends of its 95% interval if it has one."""

    value: float | None
    low: float | None = None
    high: float | None = None


class Comparison(Stored):
    """One metric of an evaluation, for the base model and for the tuned model."""

    label: str
    unit: str = "number"
    rows: int | None = None
    base: Estimate
    tuned: Estimate
    change: Estimate
    verdict: str


class Sample(Stored):
    """A prompt of an evaluation, with the replies of the base model and the tuned model."""

    prompt: str
    reference: str | None = None
    base: str
    tuned: str
    origin: str | None = None
    is_right: bool | None = None
    images: list[Picture] = Field(default_factory=list)
    drift: float | None = None
    probability: float | None = None  # of the tuned model's label
    change: float = 0  # the share of the two replies' words that differ


class Changes(Stored):
    """How many free replies differ from the base model's, and their mean number of tokens by model."""

    replies: int
    changed: int
    tokens: dict[str, Estimate]


class LabelScores(Stored):
    """The precision and recall of one label, each for the models `base` and `tuned`."""

    rows: int
    precision: dict[str, Estimate]
    recall: dict[str, Estimate]


class ClassificationScores(Stored):
    """The scores of each label, and the confusion matrix of each model."""

    each: dict[str, LabelScores]
    confusion: dict[str, list[list[int]]]


class Evaluation(Stored):
    """A file in evaluations/, which holds the result of one `evaluate` command."""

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
    labels: ClassificationScores | None = None
    fields: dict[str, Comparison] = Field(default_factory=dict)
    general_samples: list[Sample] = Field(default_factory=list)
    errors: list[str] = Field(default_factory=list)
    baselines: dict[str, Comparison] = Field(default_factory=dict)
    worth: Worth | None = None
    changes: Changes | None = None


class RewardedReply(Stored):
    """A reply that was sampled in training, with the reward that it got."""

    reward: float
    text: str


class SampledGroup(Stored):
    """A line of samples.jsonl: the best and the worst of the replies that were sampled for one prompt."""

    step: int
    origin: str
    prompt: str
    best: RewardedReply
    worst: RewardedReply


@dataclass
class Series:
    """The finite values that metrics.jsonl has for one metric, and the step of each."""

    steps: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    gaps: list[int] = field(default_factory=list)  # the steps at which the metric was not finite


@dataclass(frozen=True)
class ReportedRun:
    """What could be read of a run's folder."""

    folder: Path
    status: str  # the state that `runs` shows
    outline: RunOutline
    settings: dict[str, Any]  # by dotted keys
    summary: Summary | None
    audit: Audit | None
    damage: list[str]  # a warning for each file that is lost or could not be read

    @property
    def training_status(self) -> str:
        """How far training came, whether or not the folder was damaged since."""
        if self.status != DAMAGED:
            return self.status
        if self.summary is None:
            return "unfinished"
        return "failed" if self.error else self.summary.status

    @property
    def error(self) -> str | None:
        """Why the run failed, by an error or by its verdict, or None if it did not."""
        if self.summary is None:
            return None
        return self.summary.error or self.summary.failure

    @property
    def verdict(self) -> RunVerdict | None:
        if self.summary is None:
            return None
        return self.summary.verdict

    @property
    def margins_near_zero(self) -> bool:
        """Whether this is a preference run whose reward margins are too small for its accuracy to count."""
        return self.summary is not None and self.summary.margins_near_zero

    @property
    def held_out_digest(self) -> str | None:
        """The digest of the run's held-out rows, if it had any and its audit could be read."""
        if self.audit is None:
            return None
        return self.audit.held_out_digest

    def final_score(self, name: str) -> float | None:
        """Return a held-out score of the weights that the run kept, which need not be those of the last step."""
        if self.summary is None:
            return None
        return self.summary.score_after(name)


def read_run(folder: Path) -> ReportedRun:
    """Read the config, the summary and the audit of a run, as far as they are there and undamaged."""
    damage: list[str] = []
    try:
        outline, settings = read_outline(folder)
    except _READ_ERRORS as error:
        outline = RunOutline()
        settings = {}
        damage.append(_unreadable_warning(CONFIG, error))
    summary = read_stored(migrated_summary, folder / SUMMARY, damage)
    audit = read_stored(Audit.model_validate, folder / AUDIT, damage)

    judged = judge_run(folder)
    if judged.state == DAMAGED and judged.cause:
        damaged_file = judged.cause.split()[0]
        if not any(warning.startswith(damaged_file) for warning in damage):
            damage.append(judged.cause)
    return ReportedRun(folder, judged.state, outline, settings, summary, audit, damage)


def read_evaluations(folder: Path, damage: list[str]) -> dict[str, Evaluation]:
    """Return a run's evaluations by the stem of their file names. Add a warning to `damage` for each damaged file."""
    evaluations = {}
    for path in sorted(folder.glob(f"{EVALUATIONS}/*.json")):
        evaluation = read_stored(Evaluation.model_validate, path, damage)
        if evaluation:
            evaluations[path.stem] = evaluation
    return evaluations


def read_sampled_groups(folder: Path, damage: list[str]) -> list[SampledGroup]:
    """Return the lines of a run's samples.jsonl. If the file is damaged, return none and add a warning to `damage`."""
    try:
        lines = (folder / SAMPLES).read_bytes().splitlines()
        return [SampledGroup.model_validate(json.loads(line)) for line in lines]
    except FileNotFoundError:
        return []
    except _READ_ERRORS as error:
        damage.append(_unreadable_warning(SAMPLES, error))
        return []


def read_stored(parse: Callable[[Any], StoredT], path: Path, damage: list[str]) -> StoredT | None:
    """Return what `parse` makes of a JSON file, or None if the file is missing or damaged.

    A damaged file also adds a warning to `damage`.
    """
    try:
        return parse(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return None
    except _READ_ERRORS as error:
        damage.append(_unreadable_warning(path.name, error))
        return None


def read_metrics(folder: Path, is_wanted: Callable[[str], bool], damage: list[str]) -> dict[str, Series]:
    """Return the series of each metric in a run's metrics.jsonl whose name passes `is_wanted`.

    Lines that cannot be read are skipped, and add one warning to `damage`.
    """
    metrics: dict[str, Series] = defaultdict(Series)
    broken_lines = 0
    try:
        with (folder / METRICS).open("rb") as file:
            for line in file:
                if line.isspace():
                    continue
                try:
                    entry = from_json(line)  # several times as fast as json.loads
                    _add_log_entry(entry, is_wanted, metrics)
                except _READ_ERRORS:
                    if line.endswith(b"\n"):  # a line without its newline is still being written
                        broken_lines += 1
    except FileNotFoundError:
        pass
    except OSError as error:
        damage.append(_unreadable_warning(METRICS, error))

    if broken_lines:
        damage.append(f"{METRICS} has lines that cannot be read, {broken_lines:,} in all. The curves leave them out.")
    return dict(metrics)


def _add_log_entry(entry: dict[str, Any], is_wanted: Callable[[str], bool], metrics: dict[str, Series]) -> None:
    """Append the wanted values of one line of metrics.jsonl to their series in `metrics`, which is a defaultdict.

    A value that is not a finite number is recorded as a gap in its series.
    """
    step = entry["step"]
    if type(step) is not int:
        raise TypeError(step)

    for name in filter(is_wanted, entry):
        series = metrics[name]
        value = entry[name]
        if isinstance(value, int | float) and abs(value) < _TOO_LARGE:
            series.steps.append(step)
            series.values.append(value)
        else:
            series.gaps.append(step)


def _unreadable_warning(file_name: str, error: BaseException) -> str:
    """Return the warning that a file could not be read, with the cause that `error` gives."""
    if isinstance(error, ValidationError):
        cause = first_problem(error)
    else:
        cause = getattr(error, "strerror", None) or first_line(error)
    return f"{file_name} cannot be read ({cause}), so what it holds is left out."
