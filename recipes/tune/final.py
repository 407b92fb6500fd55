"""The end of a search: ordinary runs of the winner and of the default settings, compared on the test rows."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path

from recipes.cli.sweep import SweepJob
from recipes.core.config import Config
from recipes.core.errors import RunError
from recipes.core.run import Recipe, Run
from recipes.evaluate.intervals import Estimate, Sample, wilson_interval
from recipes.pipeline.stages import run_recipe
from recipes.planning.curve import scoring_order
from recipes.report.jobs import Job
from recipes.report.records import read_run
from recipes.report.search import Outcome, TestResult
from recipes.run_folder.curve import read_curve
from recipes.run_folder.folder import is_run_folder
from recipes.run_folder.objective import CHANCE_ACCURACY, Objective
from recipes.run_folder.set_aside import set_aside
from recipes.terminal.console import say, show_error


def train_ordinary_run(recipe: Recipe, config: Config, settings: Mapping[str, str], folder: Path) -> Job:
    """Carry out the run of these settings in a folder, or find it finished there. Return it even if it diverges.

    The folder may hold the winner of a search with another budget or objective. That run is moved aside.
    """
    if is_run_folder(folder) and read_run(folder).outline.swept != settings:
        say(f"The run that was in {folder} is now in {set_aside(folder)}.")
    job = SweepJob(folder.parent, dict(settings), named_folder=folder, ends_a_search=True)
    try:
        run_recipe(recipe, config, job=job)
    except RunError as error:
        if not (is_run_folder(folder) and read_run(folder).verdict):
            raise
        show_error(error)
    run = read_run(folder)
    return Job(dict(settings), run.status, run.error, run, folder.name)


def compare_on_test_rows(prepared: Run, objective: Objective, winner: Job, default: Job | None) -> TestResult:
    """Compare the two ordinary runs on their held-out rows, which are those of `prepared`.

    `default` is None if the default settings were left out, and is `winner` itself if they won.
    """
    if any(job and job.outline.data_fingerprint != prepared.data.digest for job in (winner, default)):
        raise RunError("the rows changed during the search, so it has no fair test. Add fresh=true to search again.")

    score = winner.counted_score(objective)
    default_score = default.counted_score(objective) if default else None
    change = None
    outcome: Outcome
    if score is None:
        outcome = "winner_failed"
    elif default is None:
        outcome = "not_compared"
    elif default is winner:
        outcome = "default_won"
    elif default_score is None:
        outcome = "default_failed"
    else:
        change = _change(prepared, objective, default, winner) or Estimate(score - default_score)
        outcome = _outcome_of(change, objective)

    return TestResult(
        outcome=outcome,
        rows=len(prepared.data.prompts.held_out),
        before=_score_before(winner, objective),
        winner=score,
        default=default_score,
        low=change.low if change else None,
        high=change.high if change else None,
        flattered=[job.name for job in dict.fromkeys([winner, default]) if job and _went_back(job)],
    )


def _outcome_of(change: Estimate, objective: Objective) -> Outcome:
    """Return what the winner's score minus the default's says of the winner."""
    if change.low is None:
        return "unknown"
    if not change.is_significant:
        return "within_noise"
    if objective.cost(change.value) < 0:
        return "better"
    return "worse"


def _change(prepared: Run, objective: Objective, default: Job, winner: Job) -> Estimate | None:
    """Return the winner's score minus the default's with its interval, or None if the runs keep too little for that.

    A run keeps its loss and its exact matches for each group of held-out rows, so those are compared group by group.
    """
    prompts = prepared.data.prompts.held_out
    if objective.name == "reward_accuracy":
        return _change_of_share(len(prompts), default.counted_score(objective), winner.counted_score(objective))

    before = _totals_by_group(default, objective)
    after = _totals_by_group(winner, objective)
    if not (before and after and winner.run):
        return None
    changes = [ours - theirs for ours, theirs in zip(after, before, strict=True)]
    curve = read_curve(winner.run.folder)
    group_size = scoring_order(len(prompts), prepared.config.train.batch_size).batch_size
    groups = prompts[::group_size].tolist()
    if objective.name == "exact_match":
        return Sample(groups, curve.rows, are_groups=True).mean(changes, with_pseudocounts=True)
    return Sample(groups, curve.weights).mean(changes)


def _totals_by_group(job: Job, objective: Objective) -> list[float]:
    """Return the figure's total in each group of held-out rows for a run's model, or nothing if the run lacks them."""
    if job.run is None or job.run.summary is None:
        return []
    curve = read_curve(job.run.folder)
    step = job.run.summary.step_of_model
    losses = curve.sums.get(step, [])
    totals = {
        "loss": losses,
        "reward": [-loss for loss in losses],  # a run that learns from rewards keeps them as its loss
        "exact_match": curve.exact_matches.get(step, []),
    }
    return totals.get(objective.name, [])


def _change_of_share(rows: int, before: float | None, after: float | None) -> Estimate | None:
    """Return the change between two shares of the same rows, with Newcombe's interval for independent shares.

    A run does not keep which rows were right. Two models mostly agree on those, so this interval errs on the wide side.
    """
    if before is None or after is None:
        return None
    first = wilson_interval(before, rows)
    second = wilson_interval(after, rows)
    if first.low is None or first.high is None or second.low is None or second.high is None:
        return None
    change = after - before
    below = math.hypot(after - second.low, first.high - before)
    above = math.hypot(second.high - after, before - first.low)
    return Estimate(change, change - below, change + above)


def _score_before(job: Job, objective: Objective) -> float | None:
    """Return the score of the model that a run began with, if the run has it."""
    if objective.name == "reward_accuracy":
        return CHANCE_ACCURACY  # that model is its own reference, so every pair is a tie
    if job.run is None or job.run.summary is None:
        return None
    curve = read_curve(job.run.folder)
    if objective.name == "exact_match" and 0 in curve.exact_matches:
        return curve.exact_match(0)
    return job.run.summary.score_before(objective.name)


def _went_back(job: Job) -> bool:
    """Return whether a run's held-out rows chose the weights of an earlier step for its model."""
    summary = job.run.summary if job.run else None
    return summary is not None and summary.step_of_model != summary.steps
