"""Finds the evaluators of a finished run. `evaluate` knows them only as `Evaluator`."""

from __future__ import annotations

from recipes.methods.evaluator import Evaluator
from recipes.methods.rewards.evaluator import RewardEvaluator
from recipes.methods.teacher.evaluator import TeacherEvaluator
from recipes.run_folder.finished_run import FinishedRun

EVALUATORS: tuple[type[Evaluator], ...] = (TeacherEvaluator, RewardEvaluator)


def find_evaluators(run: FinishedRun) -> list[Evaluator]:
    """Return an evaluator for each component in the run's record. Nothing is loaded, and no user's code runs."""
    return [kind(run) for kind in EVALUATORS if kind.applies_to(run.record)]
