"""The figure by which a run's progress is judged."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class MainFigure:
    """What a run's held-out loss stands for, and how it is shown."""

    name: str  # as the trainer logs it, with `eval_` before it for held-out rows
    # The figure is the held-out loss times this. A figure that should rise is the loss with its sign turned.
    sign: int
    # Whether a change is told as a share of the first value. A figure that may begin at 0 is told as it is.
    is_relative: bool
    step_format: str  # of a step's logged metrics, on the progress bar


LOSS = MainFigure("loss", sign=1, is_relative=True, step_format="loss {loss:.4f}")
# A policy's loss says nothing of how good the policy is.
REWARD = MainFigure(
    "reward",
    sign=-1,
    is_relative=False,
    step_format="reward {reward:.3f}  no signal {frac_reward_zero_std:.0%}  cut {completions/clipped_ratio:.0%}",
)
