"""What a run's held-out rows helped to choose, and what that costs a promise that rests on the same rows.

Weights that were chosen for their score on some rows were partly lucky on them. So the risk of a promise is divided
among all the weights that could have been chosen, and then holds for whichever were (a union bound).
"""

from __future__ import annotations

from dataclasses import dataclass

from recipes.run_folder.curve import read_curve
from recipes.run_folder.finished_run import FinishedRun, reading_saved_files
from recipes.run_folder.folder import find_runs, is_sweep_folder, read_log

_SHARE_OF_LAST_STEP = 0.8  # most runs end with it. The earlier steps divide the rest


@dataclass(frozen=True)
class Choice:
    """The candidates among which the held-out rows chose a run's weights."""

    steps: int  # of this run that were scored
    is_earlier_step: bool  # whether the weights are those of a scored step other than the last
    runs: int | None  # that were compared, this one among them. None if there were others, but their number is lost

    @property
    def share_of_risk(self) -> float:
        """The part of a promise's risk that these weights may take. It is 0 if the candidates cannot be counted."""
        if self.runs is None:
            return 0.0
        if self.is_earlier_step:
            return (1 - _SHARE_OF_LAST_STEP) / (self.steps - 1) / self.runs
        if self.steps > 1:
            return _SHARE_OF_LAST_STEP / self.runs
        return 1 / self.runs

    @property
    def described(self) -> str | None:
        """Words for what the rows chose, or None for the last weights of a run that was compared with no other."""
        choices = []
        if self.is_earlier_step:
            choices.append(f"this checkpoint among {self.steps:,} steps")
        if self.runs is None:
            choices.append("this run among those of a sweep that is no longer around it")
        elif self.runs > 1:
            choices.append(f"this run among {self.runs:,}")
        return " and ".join(choices) or None


def choice_behind(run: FinishedRun) -> Choice:
    """Return the candidates among which the held-out rows could have chosen the weights that the run was opened at."""
    with reading_saved_files(run.folder):
        logged = {entry["step"] for entry in read_log(run.folder) if "eval_loss" in entry}
    scored = (logged | read_curve(run.folder).sums.keys()) - {0}
    step = run.summary.step_of_model
    steps = len(scored)
    is_earlier_step = step in scored and step < max(scored)
    if step < run.summary.steps and not is_earlier_step:  # the scores that chose it are lost, so any step may have won
        steps = run.summary.steps
        is_earlier_step = True
    return Choice(steps, is_earlier_step, _runs_compared(run))


def _runs_compared(run: FinishedRun) -> int | None:
    """Return the number of runs in the run's sweep, 1 if it is in none, or None if it was moved out of its sweep."""
    if run.record.run.ends_a_search:
        return 1
    for folder in run.folder.resolve().parents:
        if is_sweep_folder(folder):
            return len(list(find_runs(folder)))
    if run.record.run.swept:
        return None
    return 1
