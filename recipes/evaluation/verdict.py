"""What a run's held-out curve shows, in plain words. A change counts only if its 95% interval leaves out 0."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from recipes.evaluation.intervals import Estimate, Sample
from recipes.run_folder.curve import Curve

Kind = Literal["learnt", "still_learning", "overfitted", "diverged", "unclear"]
ENOUGH_ROWS, _FEWEST_ROWS, _FEW_STEPS = 30, 5, 20
_WORTH_TELLING = 0.02  # of the loss
_FOR_EACH_POINT = 0.18  # times the log of their number, which comes close to Bonferroni's correction
_TRAINING_ROSE = 0.1
_LAST_STRETCH = 0.1  # the least share of the schedule's summed rate
_STILL_STEEP = 0.4  # of the whole run's pace


@dataclass(frozen=True)
class Course:
    """What a run leaves to be judged by."""

    curve: Curve
    prompts: Sequence[int]  # a digest for each of the curve's groups
    log: Sequence[Mapping[str, Any]]
    steps: int
    held_out_rows: int
    epochs: float
    by_reward: bool = False  # the loss is then the reward with its sign turned

    @property
    def figure(self) -> str:
        return "reward" if self.by_reward else "loss"


@dataclass(frozen=True)
class Verdict:
    kind: Kind
    text: str
    better_steps: Sequence[int] = ()  # clearly so, than the end. The best comes first, and 0 is the base model
    lacks_rows: bool = False

    @property
    def best_step(self) -> int | None:
        return next(iter(self.better_steps), None)


def judge(course: Course) -> Verdict:
    curve, end, rows = course.curve, course.steps, course.held_out_rows
    if not rows:
        return Verdict(
            "unclear", "No rows were held out, so nothing shows what the model does on new ones.", lacks_rows=True
        )
    if not {0, end} <= curve.sums.keys():
        return Verdict("unclear", "The run has no record of its first scores, so their change has no interval.")
    if not math.isfinite(curve.loss(end)):
        finite = sorted((step for step in curve.sums if math.isfinite(curve.loss(step))), key=curve.loss)
        return Verdict("diverged", "Diverged: the held-out loss is no longer finite.", finite)
    rises = {step: _change(course, step, end) for step in curve.sums if step < end}
    if better := sorted((step for step in rises if _is_more_than_luck(rises[step], len(rises))), key=curve.loss):
        return Verdict(*_after_a_rise(course, better[0], rises[better[0]]), better)
    fall = _change(course, 0, end)
    changed = f"on {_count(rows)} the held-out {course.figure} changed by {_in_words(course, fall)}"
    if fall.is_clear and fall.value < -_WORTH_TELLING and rows >= _FEWEST_ROWS:
        return _after_a_fall(course, changed)
    lacks_rows = rows < (_FEWEST_ROWS if fall.is_clear else ENOUGH_ROWS)
    opening = "Too few held-out rows to tell" if lacks_rows else "Little change" if fall.is_clear else "No clear change"
    return Verdict("unclear", f"{opening}: {changed}.", lacks_rows=lacks_rows)


def _is_more_than_luck(rise: Estimate, points: int) -> bool:
    """The lowest of several points is always a little lucky, so its interval must clear 0 by more."""
    if rise.low is None or rise.value < _WORTH_TELLING:
        return False
    return rise.low > _FOR_EACH_POINT * math.log(points) * (rise.value - rise.low)


def _after_a_rise(course: Course, best: int, rise: Estimate) -> tuple[Kind, str]:
    then, now = _training_loss(course, best), _training_loss(course, course.steps)
    when, since = (f"after step {best:,}", "from there") if best else ("from the start", "over the run,")
    worse = f"{since} the held-out {course.figure} changed by {_in_words(course, rise)}"
    sign = -1 if course.by_reward else 1
    training = f"the training {course.figure} went from {sign * then:.3g} to {sign * now:.3g}"
    if now - then > _TRAINING_ROSE * abs(then):
        return "diverged", f"Diverged {when}: {worse}, and {training}."
    if best or then - now > _WORTH_TELLING * abs(then):
        return "overfitted", f"Overfitted {when}: {worse}, while {training}."
    return "unclear", f"Worse, with nothing learnt: {worse}, and {training}. Are the two sets of rows alike?"


def _after_a_fall(course: Course, fell: str) -> Verdict:
    """Any curve flattens as its learning rate decays, so the last stretch is measured by the rate that it had."""
    curve, end = course.curve, course.steps
    late = [step for step in curve.sums if 0 < step < end and _rate_left(course, step) >= _LAST_STRETCH]
    if not late and course.epochs < 1:
        return Verdict(
            "still_learning", f"Still learning: {fell}, and the run ended after {course.epochs:.0%} of its rows."
        )
    if not late and end < _FEW_STEPS:
        return Verdict("still_learning", f"Still learning: {fell}, and the run ended after step {end}.")
    if not late:
        return Verdict("learnt", f"Learnt: {fell}. The run has no curve to show whether more steps would help.")
    last = _change(course, step := max(late), end)
    share = (curve.loss(step) - curve.loss(end)) / (curve.loss(0) - curve.loss(end))
    if not (last.is_clear and last.value < 0):
        return Verdict("learnt", f"Learnt: {fell}. After step {step:,} it no longer clearly improved.")
    if share < _STILL_STEEP * _rate_left(course, step):
        return Verdict("learnt", f"Learnt: {fell}. Only {share:.0%} of that came after step {step:,}.")
    return Verdict("still_learning", f"Still learning: {fell}, and after step {step:,} it was still improving fast.")


def _change(course: Course, first: int, last: int) -> Estimate:
    """As a share of the loss at the first. A reward may well begin at 0, so its change is left as it is."""
    sums, scale = course.curve.sums, 1.0 if course.by_reward else abs(course.curve.loss(first)) or 1.0
    steps = [after - before for before, after in zip(sums[first], sums[last], strict=True)]
    return Sample(course.prompts, course.curve.weights).mean(steps).through(lambda change: change / scale)


def _training_loss(course: Course, step: int) -> float:
    """Over the tenth of the run before a step. At the start it is the first step's, if that was logged by itself."""
    name, sign = course.figure, -1 if course.by_reward else 1
    losses = {entry["step"]: sign * entry[name] for entry in course.log if entry.get(name) is not None}
    earlier = [at for at in losses if at <= max(step, 1)]
    recent = [at for at in earlier if at > step - course.steps / 10] or earlier[-1:]
    return statistics.mean(losses[at] for at in recent) if recent else course.curve.loss(0)


def _rate_left(course: Course, step: int) -> float:
    rates = {entry["step"]: entry["learning_rate"] for entry in course.log if entry.get("learning_rate")}
    left = sum(rate for at, rate in rates.items() if at > step)
    return left / sum(rates.values()) if rates else 1 - step / course.steps


def _in_words(course: Course, change: Estimate) -> str:
    form, sign = ("+.3f", -1) if course.by_reward else ("+,.1%", 1)
    if change.low is None or change.high is None:
        return f"{sign * change.value + 0:{form}}, with no interval"
    low, high = sorted((sign * change.low + 0, sign * change.high + 0))
    low = low if course.by_reward else max(low, min(-1.0, change.value))  # a loss cannot fall by more than it is
    return f"{sign * change.value + 0:{form}} (95% interval {low:{form}} to {high:{form}})"


def _count(rows: int) -> str:
    return f"{rows:,} row{'s' * (rows != 1)}"
