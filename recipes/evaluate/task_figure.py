"""Chooses the one figure that says best whether a model does its task. The baselines are compared by it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from recipes.evaluate.intervals import Comparison
from recipes.evaluate.replies import Grades
from recipes.evaluate.runner import EvaluationOptions
from recipes.methods.evaluator import Evaluator

_OF_RIGHT_ANSWERS = ("argument_accuracy", "accuracy", "field_accuracy", "final_number_match")
_OF_PREFERENCES = ("reward_accuracy", "ranking_accuracy")


@dataclass(frozen=True)
class TaskFigure:
    """A figure under `metrics`, and what it is measured on."""

    name: str
    measured_on: Literal["replies", "scores"]  # what a model writes, or how likely it finds the rows
    better: int = 1  # -1 if less is better
    evaluator: Evaluator | None = None  # that measures it, if one does

    @property
    def is_of_references(self) -> bool:
        """Whether the figure holds each reply to its reference, so that any text can stand for a reply."""
        return self.measured_on == "replies" and self.evaluator is None


def choose_task_figure(
    metrics: Mapping[str, Comparison],
    grades: Grades,
    by_evaluator: Mapping[Evaluator, Mapping[str, Comparison]],
    options: EvaluationOptions,
) -> TaskFigure | None:
    """Return the first of the figures that was measured, from the user's own metric down to the loss."""

    def in_order_of_preference() -> Iterator[TaskFigure]:
        for name in (*options.user_metrics, *_OF_RIGHT_ANSWERS):
            yield TaskFigure(name, "replies")
        for evaluator, figures in by_evaluator.items():
            for name in figures:
                yield TaskFigure(name, evaluator.measured_on, evaluator=evaluator)
        for name in _OF_PREFERENCES:
            yield TaskFigure(name, "scores")
        if grades.have_short_references:
            yield TaskFigure("exact_match", "replies")
        yield TaskFigure("loss", "scores", better=-1)

    return next((figure for figure in in_order_of_preference() if figure.name in metrics), None)


def are_free_replies(metrics: Mapping[str, Comparison], figure: TaskFigure | None) -> bool:
    """Return whether a reply can be good without matching its reference, whatever metric the user has added."""
    if figure and figure.name == "exact_match":
        return False
    return metrics.keys().isdisjoint(_OF_RIGHT_ANSWERS)
