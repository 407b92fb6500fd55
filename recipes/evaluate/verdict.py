"""What a run's held-out curve shows, in plain words. A change counts only if its 95% interval leaves out 0."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from recipes.evaluate.history import WORTH_TELLING, TrainingHistory, is_far_above
from recipes.evaluate.intervals import Estimate
from recipes.run_folder.curve import DAMAGE

Kind = Literal["learnt", "still_learning", "overfitted", "unstable", "diverged", "damaged", "unclear"]
ENOUGH_ROWS, _FEWEST_ROWS, _FEW_STEPS = 30, 5, 20
_ROSE = 0.1  # of a loss
_FAR_DRIFT = 1.0  # nats a token
_LAST_STRETCH = 0.1  # the least share of the schedule's summed rate
_STILL_STEEP = 0.4  # of the whole run's pace
_LARGEST_EXPONENT = 700


@dataclass(frozen=True)
class Verdict:
    kind: Kind
    text: str
    lacks_rows: bool = False


def judge(history: TrainingHistory) -> Verdict:
    """The verdict on how training went, up to its last step."""
    curve, end = history.curve, history.steps
    if history.has_both_ends and not math.isfinite(curve.loss(end)):
        return Verdict("diverged", "Diverged: the held-out loss is no longer finite.")
    if ruin := _damage(history) or _divergence_in_training(history):
        return ruin
    if not history.held_out_rows:
        text = "No rows were held out, so nothing shows what the model does on new ones."
        return Verdict("unclear", text, lacks_rows=True)
    if not history.has_both_ends:
        return Verdict("unclear", "The run has no record of its first scores, so their change has no interval.")
    if better := history.better_steps():
        return _after_a_rise(history, better[0])
    return _without_a_rise(history)


def has_failed(history: TrainingHistory, verdict: Verdict, model_step: int) -> bool:
    """Whether the run ended far worse than it began. One that only overfitted is saved by weights that had gained."""
    if verdict.kind in ("diverged", "damaged"):
        return True
    if not (history.has_both_ends and history.ends_far_worse()):
        return False
    return history.curve.best({0, model_step}) == 0


def _damage(history: TrainingHistory) -> Verdict | None:
    """A preference loss also falls where both replies become less likely, and the model then writes neither."""
    curve, end = history.curve, history.steps
    has_held_out = {0, end} <= curve.chosen_losses.keys()
    if has_held_out and curve.is_damaged(end):
        before, after = (_perplexity(curve.chosen_losses[step]) for step in (0, end))
        rise = f"the perplexity of the held-out chosen replies went from {before:,.1f} to {after:,.1f}"
    elif not has_held_out and history.training_damage >= DAMAGE:
        rise = f"the perplexity of the chosen replies in training grew {_perplexity(history.training_damage):,.1f}-fold"
    else:
        return None
    return Verdict("damaged", f"Damaged: {rise}, so the last weights are unlikely to write such replies.")


def _divergence_in_training(history: TrainingHistory) -> Verdict | None:
    """For a run with too few held-out rows for an interval. One step's loss is noisy, so a second sign is needed."""
    first, last = history.training_loss(0), history.training_loss(history.steps)
    if history.by_reward or history.held_out_rows >= _FEWEST_ROWS or not is_far_above(last, first):
        return None
    if history.has_both_ends:
        is_confirmed = is_far_above(history.curve.loss(history.steps), history.curve.loss(0))
    else:
        is_confirmed = (history.drift or 0) >= _FAR_DRIFT
    if not is_confirmed:
        return None
    return Verdict("diverged", f"Diverged: the training loss went from {first:.3g} to {last:.3g}.")


def _after_a_rise(history: TrainingHistory, best: int) -> Verdict:
    then, now = history.training_loss(best), history.training_loss(history.steps)
    rise = history.loss_change(best, history.steps)
    when, since = (f"after step {best:,}", "from there") if best else ("from the start", "over the run,")
    worse = f"{since} the held-out {history.figure} changed by {_in_words(history, rise)}{_matches(history, best)}"
    sign = -1 if history.by_reward else 1
    training = f"the training {history.figure} went from {sign * then:.3g} to {sign * now:.3g}"
    # A loss near 0 can double by chance, so its rise is measured against the loss that the run began with.
    if now - then > _ROSE * max(abs(then), abs(history.training_loss(0))) and rise.value >= _ROSE:
        overall = history.loss_change(0, history.steps)
        if overall.is_clear and overall.value >= _ROSE:
            return Verdict("diverged", f"Diverged {when}: {worse}, and {training}.")
        return Verdict("unstable", f"Unstable {when}: {worse}, and {training}.")
    if best or then - now > WORTH_TELLING * abs(then):
        return Verdict("overfitted", f"Overfitted {when}: {worse}, while {training}.")
    return Verdict("unclear", f"Worse, with nothing learnt: {worse}, and {training}. Are the two sets of rows alike?")


def _without_a_rise(history: TrainingHistory) -> Verdict:
    rows, fall = history.held_out_rows, history.loss_change(0, history.steps)
    changed = f"on {_count(rows)} the held-out {history.figure} changed by {_in_words(history, fall)}"
    changed += _matches(history, 0)
    if rows >= _FEWEST_ROWS and fall.is_clear and fall.value < -WORTH_TELLING:
        return _after_a_fall(history, changed)
    if rows >= _FEWEST_ROWS and history.curve.has_right_answers:
        gain = history.exact_match_change(0, history.steps)
        if gain.is_clear and gain.value > 0:
            return Verdict("learnt", f"Learnt: {changed}.")
    lacks_rows = rows < (_FEWEST_ROWS if fall.is_clear else ENOUGH_ROWS)
    opening = "Too few held-out rows to tell" if lacks_rows else "Little change" if fall.is_clear else "No clear change"
    return Verdict("unclear", f"{opening}: {changed}.", lacks_rows=lacks_rows)


def _after_a_fall(history: TrainingHistory, fell: str) -> Verdict:
    """Any curve flattens as its learning rate decays, so the last stretch is measured by the rate that it had."""
    curve, end = history.curve, history.steps
    late = [step for step in curve.sums if 0 < step < end and history.rate_left(step) >= _LAST_STRETCH]
    if not late and history.epochs < 1:
        return Verdict(
            "still_learning", f"Still learning: {fell}, and the run ended after {history.epochs:.0%} of its rows."
        )
    if not late and end < _FEW_STEPS:
        return Verdict("still_learning", f"Still learning: {fell}, and the run ended after step {end}.")
    if not late:
        return Verdict("learnt", f"Learnt: {fell}. The run has no curve to show whether more steps would help.")
    step = max(late)
    last = history.loss_change(step, end)
    share = (curve.loss(step) - curve.loss(end)) / (curve.loss(0) - curve.loss(end))
    if not (last.is_clear and last.value < 0):
        return Verdict("learnt", f"Learnt: {fell}. After step {step:,} it no longer clearly improved.")
    if share < _STILL_STEEP * history.rate_left(step):
        return Verdict("learnt", f"Learnt: {fell}. {1 - share:.0%} of that had come by step {step:,}.")
    return Verdict("still_learning", f"Still learning: {fell}, and after step {step:,} it was still improving fast.")


def _matches(history: TrainingHistory, first: int) -> str:
    """The words on the task's own figure from a step to the end, if it has one."""
    curve = history.curve
    if not curve.has_right_answers:
        return ""
    return f" and exact match from {curve.exact_match(first):.0%} to {curve.exact_match(history.steps):.0%}"


def _in_words(history: TrainingHistory, change: Estimate) -> str:
    form, sign = ("+.3f", -1) if history.by_reward else ("+,.1%", 1)
    if change.low is None or change.high is None:
        return f"{sign * change.value + 0:{form}}, with no interval"
    low, high = sorted((sign * change.low + 0, sign * change.high + 0))
    low = low if history.by_reward else max(low, min(-1.0, change.value))  # a loss cannot fall by more than it is
    return f"{sign * change.value + 0:{form}} (95% interval {low:{form}} to {high:{form}})"


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, _LARGEST_EXPONENT))


def _count(rows: int) -> str:
    return f"{rows:,} row{'s' * (rows != 1)}"
