"""tune.json, which lists a search's trials and its result, and the sentences that tell the user of that result."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from pydantic import Field

from recipes.cli.sweep import describe_settings
from recipes.core.config import RATE
from recipes.report.jobs import Job, read_job
from recipes.report.records import read_stored
from recipes.run_folder.listing import FAILED, may_be_run
from recipes.run_folder.objective import Objective, parse_objective
from recipes.run_folder.schema import Stored

SEARCH_RECORD = "tune.json"
# The folders in a search's folder.
TRIALS = "trials"
BEST_RUN = "best"
DEFAULT_RUN = "default"

Outcome = Literal[
    "better", "worse", "within_noise", "unknown", "default_won", "default_failed", "winner_failed", "not_compared"
]
_HEADLINES: dict[Outcome, str] = {
    "better": "The winner beat the default settings.",
    "worse": "The winner lost to the default settings, so keep those.",
    "within_noise": "The winner is not clearly better or worse than the default settings.",
    "unknown": "Whether the winner beat the default settings is not known, since this figure has no interval.",
    "default_won": "The default settings won: no other trial did better.",
    "default_failed": "The winner beat the default settings, whose run failed.",
    "winner_failed": "The winner's run on all training rows failed.",
    "not_compared": "The default settings were left out, so the winner is not compared with them.",
}
_FEW_TEST_ROWS = 200


class TrialRecord(Stored):
    """A trial that the search has come to."""

    round: int
    settings: dict[str, str]
    name: str = Field(pattern=rf"^{TRIALS}/\w[\w.-]*$")  # its folder, from the search's
    error: str | None = None  # a trial may fail before it has a folder


class TestResult(Stored):
    """The objective's scores on the test rows, which played no part in choosing the winner."""

    outcome: Outcome
    rows: int
    before: float | None  # of the model that training began with
    winner: float | None
    default: float | None
    # The 95% interval of the winner's score minus the default's.
    low: float | None
    high: float | None
    flattered: list[str]  # the runs whose checkpoint the test rows chose


class SearchRecord(Stored):
    """A search's tune.json. Its settings are those of the searched keys, as they would be typed."""

    fingerprint: str
    objective: str = Field(pattern=r"^(max|min):.")
    validation_rows: int
    start: dict[str, str]
    default: dict[str, str] | None  # None if the default settings are left out
    trials: list[TrialRecord] = Field(default_factory=list)
    winner: dict[str, str] | None = None
    test: TestResult | None = None

    @property
    def figure(self) -> Objective:
        return parse_objective(self.objective, "loss")

    @property
    def headline(self) -> str:
        """One sentence on whether the search has found better settings than the default ones."""
        if self.test is None:
            return "The search has not finished. The same command continues it."
        return _HEADLINES[self.test.outcome]

    @property
    def sentences(self) -> list[str]:
        """The winner, the figures behind the headline, and what they leave open."""
        if self.winner is None:
            return []
        sentences = [f"The winner on {self.validation_rows:,} validation rows is {describe_settings(self.winner)}."]
        if self.test:
            sentences.extend(_about_the_test(self.test, self.figure))
        sentences.extend(self._about_the_edge(self.winner))
        for key in self.start:
            if len({trial.settings.get(key) for trial in self.trials}) == 1:
                sentences.append(f"The budget left no trial for another {key}. A larger trials= would try some.")
        return sentences

    def _about_the_edge(self, winner: dict[str, str]) -> list[str]:
        """Return a sentence if no trial had a higher rate than the winner, or none a lower one."""
        rates = sorted({trial.settings.get(RATE, "") for trial in self.trials}, key=_as_number)
        if not rates or winner.get(RATE) not in (rates[0], rates[-1]):
            return []
        side = "highest" if winner[RATE] == rates[-1] else "lowest"
        return [f"Its rate is the {side} that was tried. To look further, search again from {RATE}={winner[RATE]}."]


def read_search(folder: Path, damage: list[str]) -> SearchRecord | None:
    """Return the record of the search in a folder, or None if the folder has none or it is damaged."""
    return read_stored(SearchRecord.model_validate, folder / SEARCH_RECORD, damage)


def job_of_trial(folder: Path, trial: TrialRecord) -> Job:
    """Return a trial of the search in `folder` as a sweep's job."""
    run_folder = folder / trial.name
    if run_folder.is_dir() and may_be_run(run_folder):
        job = read_job(folder, run_folder)
        if job.error or not trial.error:
            return job
    if trial.error:
        return Job(trial.settings, FAILED, trial.error)
    return Job(trial.settings, "unfinished")


def _about_the_test(test: TestResult, objective: Objective) -> list[str]:
    """Return the sentences that give the scores on the test rows, and how far those can be trusted."""
    if test.winner is None:
        return []
    scores = (
        f"On {test.rows:,} test rows that did not choose it, its {objective.label} is {objective.show(test.winner)}"
    )
    if test.default is not None and test.outcome != "default_won":
        scores += f", against {objective.show(test.default)} with the default settings"
    if test.before is not None:
        scores += f". Before training it was {objective.show(test.before)}"
    sentences = [f"{scores}."]

    if test.default is not None and test.low is not None and test.high is not None:
        change, low, high = (objective.show(value) for value in (test.winner - test.default, test.low, test.high))
        sentences.append(f"The difference from the default settings is {change} (95% interval {low} to {high}).")
    if test.outcome == "within_noise" and test.rows < _FEW_TEST_ROWS:
        sentences.append("So few test rows show only a large difference. dataset.eval_rows or eval_path gives more.")
    for name in test.flattered:
        sentences.append(f"The test rows chose the checkpoint of the run in {name}/, which flatters its score.")
    return sentences


def _as_number(text: str) -> float:
    """Return a setting's value as a number, or 0 if a damaged file has something else there."""
    try:
        return float(text)
    except ValueError:
        return 0.0
