"""Keeps a step that is not finite from the weights, and stops a run that cannot learn."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from recipes.compat.datasets import row_numbers
from recipes.core.errors import DIVERGED, RunError, UserError
from recipes.core.run import Run
from recipes.distributed.group import from_all_ranks
from recipes.planning.step_order import StepOrder
from recipes.run_folder.summary import with_a_lower_rate
from recipes.terminal.console import warn

_PATIENCE = 3  # steps in a row
_PATIENCE_IN_FP16 = 30  # its loss scale halves at each, from 65,536
_ROWS_SHOWN = 16


class NanGuard:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.bad_steps = 0  # since the last good one
        self._bad_losses = 0  # in a row
        self._last_trouble = ""
        self._losses: Sequence[tuple[list[int], torch.Tensor]] = ()

    @property
    def doubts_weights(self) -> bool:
        """In fp16 an overflow is routine, and the loss scaler skips its step. Losses that stay infinite are not."""
        return self._bad_losses > 1 if self._run.plan.precision.value == "fp16" else self.bad_steps > 0

    def note(self, losses: Sequence[tuple[list[int], torch.Tensor]]) -> None:
        """The positions of each micro-batch's rows in the step, and its loss."""
        self._losses = losses

    def check(self, model: torch.nn.Module, step: int, grad_norm: Any, *, may_be_zero: bool = False) -> None:
        """Just before the optimizer's step, on every rank. Steps count from 1."""
        norm = None if grad_norm is None else float(grad_norm.item() if torch.is_tensor(grad_norm) else grad_norm)
        are_finite = torch.stack([loss for _, loss in self._losses]).isfinite().tolist()
        mine = [
            row for (rows, _), is_finite in zip(self._losses, are_finite, strict=True) if not is_finite for row in rows
        ]
        ranks = from_all_ranks((mine, norm is None or math.isfinite(norm)))
        culprits = sorted({position for rows, _ in ranks for position in rows})
        self._bad_losses = self._bad_losses + 1 if culprits else 0
        if not culprits and all(is_finite for _, is_finite in ranks):
            if step == 1 and norm == 0 and not may_be_zero:
                raise UserError(
                    "every gradient is zero, so nothing could be learnt. Check the adapter and the plugins."
                )
            self.bad_steps = 0
            return

        plan, is_scaled = self._run.plan, self._run.plan.precision.value == "fp16"
        self.bad_steps += 1
        figure = "loss" if culprits else "gradient"
        what = f"the {figure} of step {step:,} is not finite, with {self._rows(step, culprits)}"
        # DeepSpeed has taken the step already, and skips one only in fp16.
        patience = _PATIENCE_IN_FP16 if is_scaled else 1 if plan.uses_deepspeed else _PATIENCE
        self._last_trouble = what + f", as in the {self.bad_steps - 1} before it" * (self.bad_steps > 1)
        if self.bad_steps >= patience:
            raise self._diverged()
        if not is_scaled:
            warn(f"{what}. The step is skipped.")
            model.zero_grad()

    def check_end(self, held_out_loss: float | None) -> None:
        """Bad last steps may be the rows' fault or the weights'. Only a held-out loss can clear the weights."""
        is_cleared = self._run.plan.precision.value == "fp16" if held_out_loss is None else math.isfinite(held_out_loss)
        if self.bad_steps and (not is_cleared or self.bad_steps >= self._run.steps):
            raise self._diverged()

    def _diverged(self) -> RunError:
        return RunError(
            f"{DIVERGED}: {self._last_trouble}. Any earlier checkpoint is kept. Look at those rows with "
            "recipes.preview, or start anew with a lower train.learning_rate."
            + " Some models overflow fp16, and need precision=fp32." * (self._run.plan.precision.value == "fp16")
            + f"\nNext: {with_a_lower_rate(self._run)}"
        )

    def _rows(self, step: int, positions: list[int]) -> str:
        """By the numbers that `recipes.preview` gives them, unless they are packed."""
        train = self._run.data.train
        order = StepOrder.of_training(self._run.config, len(train))
        order.epoch, order.skipped_steps = divmod(step - 1, len(order))
        rows = next(iter(order))
        each = self._run.recipe.memory(self._run.config, self._run.plan).samples
        rows = list({rows[position // each] for position in positions}) or rows
        in_file = row_numbers(train)
        numbers = sorted(1 + int(row if in_file is None else in_file[row]) for row in rows)
        kind = "packed rows" if in_file is None else "rows"
        return f"{kind} {', '.join(map(str, numbers[:_ROWS_SHOWN]))}" + " and more" * (len(numbers) > _ROWS_SHOWN)
