"""Decides whether a row's answer is right, as `evaluate` would, but one row at a time."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from recipes.answers.comparing import is_exact_match
from recipes.answers.thoughts import split_thought
from recipes.data.examples import BrokenRow, Chat, Message
from recipes.evaluate.replies import grade_replies
from recipes.evaluate.tasks.answers import grade_final_numbers
from recipes.evaluate.tasks.calls import FindCalls, ToolCall, call_finder, grade_tool_calls
from recipes.evaluate.tasks.findings import Answered, Findings
from recipes.evaluate.tasks.objects import grade_json
from recipes.inference.prompting import Prompter
from recipes.predict.inputs import InputRow, Result
from recipes.run_folder.finished_run import FinishedRun


class Task(NamedTuple):
    """A way to grade: the name of its figure, and whether an answer is right, or None if its reference does not fit."""

    label: str
    is_right: Callable[[Answered], bool | None]


class RowGrader:
    """Puts rows into the form that `evaluate` grades, and finds the way of grading that fits their references."""

    def __init__(self, run: FinishedRun, prompter: Prompter, classes: Sequence[str]) -> None:
        """`classes` are the labels that the answers were held to, if any."""
        self._run = run
        self._prompter = prompter
        self._classes = classes
        self._has_calls = False

    def answered(self, row: InputRow, result: Result) -> Answered:
        """Return a row's reference and its answer, both without thoughts. There is no base model, so no reply of it."""
        assert row.reference
        assert isinstance(row.prompt, Chat)
        if "tool_calls" in row.reference:
            self._has_calls = True
            reference = self._as_written(row.prompt, row.reference)
        else:
            reference = split_thought(row.reference["content"]).answer
        return Answered(row.origin, prompt="", reference=reference, base="", tuned=result["prediction"])

    def task_for(self, sample: Sequence[Answered]) -> Task | None:
        """Return the way in which `evaluate` grades this sample of the rows, or None if it has no right and wrong."""
        if self._classes:
            return Task("accuracy", _is_exact)

        grades = grade_replies(sample, [], self._find_calls, self._find_calls, {})
        grade_calls = functools.partial(
            grade_tool_calls, find_base_calls=self._find_calls, find_tuned_calls=self._find_calls
        )
        tasks_by_figure = {
            "argument_accuracy": Task("right tool and arguments", functools.partial(_is_right_by, grade_calls)),
            "field_accuracy": Task("right in every field", functools.partial(_is_right_by, grade_json)),
            "accuracy": Task("accuracy", _is_exact),
            "final_number_match": Task("final-number match", functools.partial(_is_right_by, grade_final_numbers)),
        }
        for figure, task in tasks_by_figure.items():
            if figure in grades.metrics:
                return task
        if grades.have_short_references:
            return Task("exact match", _is_exact)
        return None

    def _as_written(self, prompt: Chat, reply: Message) -> str:
        """Return a reply that calls tools as the chat template writes it, or "" if the template cannot."""
        try:
            before = self._prompter.text(prompt)
            whole = self._prompter.text(replace(prompt, messages=[*prompt.messages, reply]), awaits_reply=False)
        except BrokenRow:
            return ""
        shared = os.path.commonprefix([before, whole])  # noqa: RUF071 (these are no paths)
        return split_thought(whole.removeprefix(shared), shared).answer

    def _find_calls(self, prompt: str, reply: str) -> list[ToolCall]:
        """Return the tool calls in a reply. Until some reference has one, none is looked for."""
        if not self._has_calls:
            return []
        return self._call_finder(prompt, reply)

    @functools.cached_property
    def _call_finder(self) -> FindCalls:
        return call_finder(self._run, self._prompter)


def _is_exact(answer: Answered) -> bool:
    return is_exact_match(answer.tuned, answer.reference)


def _is_right_by(grade: Callable[[Sequence[Answered]], Findings | None], answer: Answered) -> bool | None:
    """Return what one of `evaluate`'s ways of grading makes of a single answer, or None if it does not apply."""
    findings = grade([answer])
    if findings is None:
        return None
    return findings.is_right.get(0)
