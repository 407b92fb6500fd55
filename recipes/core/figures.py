"""The figure by which a run's progress is judged, and what may stand in its way."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class ShownScore:
    """Held-out scores that the lines after training show, and the words for them."""

    pattern: str  # a regular expression for the whole of a score's name
    label: str  # which may refer to the pattern's groups, as in `\1`


@dataclass(frozen=True)
class MainFigure:
    """What a run's held-out loss stands for, and how it is shown."""

    name: str  # as the trainer logs it, with `eval_` before it for held-out rows
    # The figure is the held-out loss times this. A figure that should rise is the loss with its sign turned.
    sign: int
    # Whether a change is told as a share of the first value. A figure that may begin at 0 is told as it is.
    is_relative: bool
    # Whether a run whose training steps end on a far worse figure than they began with has diverged.
    reveals_divergence: bool
    step_format: str  # of a step's logged metrics, on the progress bar
    closing_scores: tuple[ShownScore, ...] = ()  # if there are any, the lines after training show no held-out loss


@dataclass(frozen=True)
class Obstacle:
    """What kept most of a run's training from teaching anything."""

    cause: str  # whole sentences, which follow the verdict
    overrides: tuple[str, ...] = ()  # with which to repeat the run, if a setting can help
    advice: str = ""  # a note on what else to try


LOSS = MainFigure("loss", sign=1, is_relative=True, reveals_divergence=True, step_format="loss {loss:.4f}")
# A policy's loss says nothing of how good the policy is.
REWARD = MainFigure(
    "reward",
    sign=-1,
    is_relative=False,
    reveals_divergence=False,
    step_format="reward {reward:.3f}  no signal {frac_reward_zero_std:.0%}  cut {completions/clipped_ratio:.0%}",
    closing_scores=(
        ShownScore(r"rewards/(.+)/mean", r"reward \1"),
        ShownScore(r"completions/clipped_ratio", "share of replies cut short"),
    ),
)
