"""What a run's held-out curve shows, in plain words. A change counts only if its 95% interval leaves out 0."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

from recipes.core.figures import MainFigure
from recipes.evaluate.history import LEAST_CHANGE, TrainingHistory, is_far_above
from recipes.evaluate.intervals import Estimate
from recipes.run_folder.curve import DAMAGE

Kind = Literal["learnt", "still_learning", "overfitted", "unstable", "diverged", "damaged", "unclear"]
ENOUGH_ROWS = 30  # held out, to say that there was no change
_FEWEST_ROWS = 5  # held out, to say that there was one
_FEW_STEPS = 20
_LARGE_RISE = 0.1  # as a share of a loss
_FAR_DRIFT = 1.0  # nats a token
_LAST_STRETCH = 0.1  # the least share of the summed learning rate that the last stretch of a run has
_STILL_STEEP = 0.4  # of the whole run's pace
_FEW_EXACT = 0.5  # a share of exact replies below which a fall in the loss is not yet success
_LARGEST_EXPONENT = 700


@dataclass(frozen=True)
class Verdict:
    """How training went, as one word and as a sentence for the user."""

    kind: Kind
    text: str
    lacks_rows: bool = False  # whether it is unclear because too few rows were held out


def judge(history: TrainingHistory) -> Verdict:
    """Return the verdict on how training went, up to its last step."""
    if history.has_both_ends and not math.isfinite(history.curve.loss(history.steps)):
        return Verdict("diverged", "Diverged: the held-out loss is no longer finite.")
    damage = _judge_damage(history)
    if damage:
        return damage
    divergence = _judge_training_loss(history)
    if divergence:
        return divergence

    if not history.held_out_rows:
        text = "No rows were held out, so nothing shows what the model does on new ones."
        return Verdict("unclear", text, lacks_rows=True)
    if not history.has_both_ends:
        return Verdict("unclear", "The run has no record of its first scores, so their change has no interval.")

    better_steps = history.better_steps()
    if better_steps:
        return _judge_rise(history, better_steps[0])
    verdict = _judge_without_rise(history)
    if verdict.kind == "learnt" and history.shows_exact_match and history.curve.exact_match(history.steps) < _FEW_EXACT:
        return replace(verdict, text=f"{verdict.text} Yet most held-out replies are still not exactly right.")
    return verdict


def has_failed(history: TrainingHistory, verdict: Verdict, model_step: int) -> bool:
    """Return whether the run diverged, was damaged, or ended far worse than it began.

    A run that ended far worse has not failed if the weights in model/, those of `model_step`, beat the first ones.
    """
    if verdict.kind in ("diverged", "damaged"):
        return True
    if not (history.has_both_ends and history.ends_far_worse()):
        return False
    return history.curve.best({0, model_step}) == 0


def _judge_damage(history: TrainingHistory) -> Verdict | None:
    """Return the verdict "damaged" if a preference run has made its chosen replies much less likely, or else None.

    A preference loss also falls where both replies become less likely, and the model then writes neither.
    """
    curve = history.curve
    has_held_out = 0 in curve.chosen_losses and history.steps in curve.chosen_losses
    if has_held_out and curve.is_damaged(history.steps):
        before = _perplexity(curve.chosen_losses[0])
        after = _perplexity(curve.chosen_losses[history.steps])
        rise = f"the perplexity of the held-out chosen replies went from {before:,.1f} to {after:,.1f}"
    elif not has_held_out and history.training_damage >= DAMAGE:
        rise = f"the perplexity of the chosen replies in training grew {_perplexity(history.training_damage):,.1f}-fold"
    else:
        return None
    return Verdict("damaged", f"Damaged: {rise}, so the last weights are unlikely to write such replies.")


def _judge_training_loss(history: TrainingHistory) -> Verdict | None:
    """Return the verdict "diverged" if the training loss rose far in a run with too few held-out rows, or else None.

    One step's loss is noisy, so the held-out loss, or without one the drift, must confirm the rise.
    """
    if not history.main_figure.reveals_divergence or history.held_out_rows >= _FEWEST_ROWS:
        return None
    first = history.training_loss(0)
    last = history.training_loss(history.steps)
    if not is_far_above(last, first):
        return None

    if history.has_both_ends:
        is_confirmed = is_far_above(history.curve.loss(history.steps), history.curve.loss(0))
    else:
        is_confirmed = history.drift is not None and history.drift >= _FAR_DRIFT
    if not is_confirmed:
        return None
    return Verdict("diverged", f"Diverged: the training loss went from {first:.3g} to {last:.3g}.")


def _judge_rise(history: TrainingHistory, best_step: int) -> Verdict:
    """Judge a run whose held-out scores got worse after `best_step`, by what its training loss did meanwhile."""
    figure = history.main_figure
    then = history.training_loss(best_step)
    now = history.training_loss(history.steps)
    rise = history.loss_change(best_step, history.steps)

    if best_step:
        when = f"after step {best_step:,}"
        since = "from there"
    else:
        when = "from the start"
        since = "over the run,"
    worse = f"{since} the held-out {figure.name} changed by {_describe_change(figure, rise)}"
    worse += _describe_exact_match(history, best_step)
    training = f"the training {figure.name} went from {figure.sign * then:.3g} to {figure.sign * now:.3g}"

    # A loss near 0 can double by chance, so its rise is measured against the loss that the run began with.
    training_rose = now - then > _LARGE_RISE * max(abs(then), abs(history.training_loss(0)))
    if training_rose and rise.value >= _LARGE_RISE:
        overall = history.loss_change(0, history.steps)
        if overall.is_significant and overall.value >= _LARGE_RISE:
            return Verdict("diverged", f"Diverged {when}: {worse}, and {training}.")
        return Verdict("unstable", f"Unstable {when}: {worse}, and {training}.")

    training_fell = then - now > LEAST_CHANGE * abs(then)
    if best_step or training_fell:
        return Verdict("overfitted", f"Overfitted {when}: {worse}, while {training}.")
    return Verdict("unclear", f"Worse, with nothing learnt: {worse}, and {training}. Are the two sets of rows alike?")


def _judge_without_rise(history: TrainingHistory) -> Verdict:
    """Judge a run in which no step beats the last, by how its held-out scores changed from the start to the end."""
    figure = history.main_figure
    rows = history.held_out_rows
    change = history.loss_change(0, history.steps)
    noun = "row" if rows == 1 else "rows"
    changed = f"on {rows:,} {noun} the held-out {figure.name} changed by {_describe_change(figure, change)}"
    changed += _describe_exact_match(history, 0)

    if rows >= _FEWEST_ROWS and change.is_significant and change.value < -LEAST_CHANGE:
        return _judge_fall(history, changed)
    if rows >= _FEWEST_ROWS and history.curve.has_right_answers:
        gain = history.exact_match_change(0, history.steps)
        if gain.is_significant and gain.value > 0:
            return Verdict("learnt", f"Learnt: {changed}.")

    if change.is_significant and rows >= _FEWEST_ROWS:
        return Verdict("unclear", f"Little change: {changed}.")
    if rows >= ENOUGH_ROWS:
        return Verdict("unclear", f"No clear change: {changed}.")
    if rows >= _FEWEST_ROWS:  # a larger change would have shown
        text = f"Too few held-out rows to tell a change of this size from noise: {changed}."
        return Verdict("unclear", text, lacks_rows=True)
    return Verdict("unclear", f"Too few held-out rows to tell: {changed}.", lacks_rows=True)


def _judge_fall(history: TrainingHistory, fell: str) -> Verdict:
    """Judge whether a run whose held-out loss fell was still learning at its end. `fell` describes the fall.

    Any curve flattens as its learning rate decays, so the last stretch is measured by the rate that it had.
    """
    curve = history.curve
    end = history.steps
    starts = [
        step for step in curve.sums if 0 < step < end and history.learning_rate_share_after(step) >= _LAST_STRETCH
    ]
    if not starts:
        return _judge_fall_without_curve(history, fell)

    step = max(starts)  # at which the last stretch begins
    late_change = history.loss_change(step, end)
    late_share = (curve.loss(step) - curve.loss(end)) / (curve.loss(0) - curve.loss(end))
    if not (late_change.is_significant and late_change.value < 0):
        return Verdict("learnt", f"Learnt: {fell}. After step {step:,} it no longer clearly improved.")
    if late_share < _STILL_STEEP * history.learning_rate_share_after(step):
        return Verdict("learnt", f"Learnt: {fell}. {1 - late_share:.0%} of that had come by step {step:,}.")
    return Verdict("still_learning", f"Still learning: {fell}, and after step {step:,} it was still improving fast.")


def _judge_fall_without_curve(history: TrainingHistory, fell: str) -> Verdict:
    """Judge a run whose held-out loss fell, but which was not scored midway, by how short the run was."""
    if history.epochs < 1:
        text = f"Still learning: {fell}, and the run ended after {history.epochs:.0%} of its rows."
        return Verdict("still_learning", text)
    if history.steps < _FEW_STEPS:
        return Verdict("still_learning", f"Still learning: {fell}, and the run ended after step {history.steps}.")
    return Verdict("learnt", f"Learnt: {fell}. The run has no curve to show whether more steps would help.")


def _describe_exact_match(history: TrainingHistory, first: int) -> str:
    """Return a clause on how exact match changed from a step to the end, or "" if the task has no right answers."""
    curve = history.curve
    if not history.shows_exact_match:
        return ""
    return f" and exact match from {curve.exact_match(first):.0%} to {curve.exact_match(history.steps):.0%}"


def _describe_change(figure: MainFigure, loss_change: Estimate) -> str:
    """Return a change of the held-out loss in terms of the main figure, as in `-5.0% (95% interval -7.0% to -3.0%)`."""
    number_format = "+,.1%" if figure.is_relative else "+.3f"

    def as_figure(change: float) -> float:
        return figure.sign * change + 0  # adding 0 turns -0.0 into 0.0

    value = as_figure(loss_change.value)
    if loss_change.low is None or loss_change.high is None:
        return f"{value:{number_format}}, with no interval"

    low, high = sorted((as_figure(loss_change.low), as_figure(loss_change.high)))
    if figure.is_relative:  # it cannot fall by more than it is
        low = max(low, min(-1.0, value))
    return f"{value:{number_format}} (95% interval {low:{number_format}} to {high:{number_format}})"


def _perplexity(loss: float) -> float:
    """Return the perplexity of a loss in nats a token, without overflowing."""
    return math.exp(min(loss, _LARGEST_EXPONENT))
