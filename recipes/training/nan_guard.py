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
from recipes.planning.micro_batches import StepOrder
from recipes.run_folder.summary import command_with_a_lower_rate
from recipes.terminal.console import warn
from recipes.training.step_runner import MicroBatchResult

_PATIENCE = 3  # bad steps in a row
_PATIENCE_IN_FP16 = 30  # its loss scale halves at each, from 65,536
_ROWS_SHOWN = 16


class NanGuard:
    """Counts the steps whose loss or gradient is not finite on some rank. All ranks come to the same counts."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._is_fp16 = run.plan.precision.value == "fp16"
        self._bad_steps = 0  # since the last good one
        self._bad_losses = 0  # the steps in a row whose loss itself was not finite
        self._last_trouble = ""
        # Of this rank's micro-batches in the last step: each one's loss, and the positions of its rows.
        self.losses: list[torch.Tensor] = []
        self._positions: list[list[int]] = []

    @property
    def weights_may_be_bad(self) -> bool:
        """Whether the latest steps suggest that the weights are ruined, and so should not be saved or scored.

        In fp16 an overflow is routine, and the loss scaler skips its step. Losses that stay infinite are not routine.
        """
        if self._is_fp16:
            return self._bad_losses > 1
        return self._bad_steps > 0

    def note(self, results: Sequence[MicroBatchResult]) -> None:
        """Keep the losses of a step's micro-batches for `check`."""
        self.losses = [result.loss for result in results]
        self._positions = [result.micro_batch.positions for result in results]

    def check(self, model: torch.nn.Module, step: int, grad_norm: Any, *, may_be_zero: bool = False) -> None:
        """Drop the gradients of a step that is not finite, and raise `RunError` after too many such steps in a row.

        Every rank calls this just before the optimizer's step. Steps count from 1.
        """
        if torch.is_tensor(grad_norm):
            grad_norm = grad_norm.item()
        norm_is_finite = grad_norm is None or math.isfinite(grad_norm)
        of_ranks = from_all_ranks((self._positions_with_bad_loss(), norm_is_finite))
        bad_positions = sorted({position for positions, _ in of_ranks for position in positions})

        if bad_positions:
            self._bad_losses += 1
            self._count_bad_step(model, "loss", step, bad_positions)
            return
        self._bad_losses = 0
        if not all(is_finite for _, is_finite in of_ranks):
            self._count_bad_step(model, "gradient", step, [])
            return
        if step == 1 and grad_norm == 0 and not may_be_zero:
            raise UserError("every gradient is zero, so nothing could be learnt. Check the adapter and the plugins.")
        self._bad_steps = 0

    def check_end(self, held_out_loss: float | None) -> None:
        """Raise `RunError` if the run ended on bad steps, unless a finite held-out loss shows the weights to be sound.

        Bad last steps may be the rows' fault or the weights'. In fp16 they are routine, so no held-out loss is needed.
        """
        if not self._bad_steps:
            return
        weights_are_sound = self._is_fp16 if held_out_loss is None else math.isfinite(held_out_loss)
        if not weights_are_sound or self._bad_steps >= self._run.steps:
            raise self._diverged()

    def _positions_with_bad_loss(self) -> list[int]:
        """Return the positions in the step of the rows in this rank's micro-batches whose loss is not finite."""
        are_finite = torch.stack(self.losses).isfinite().tolist()
        positions = []
        for of_micro_batch, is_finite in zip(self._positions, are_finite, strict=True):
            if not is_finite:
                positions += of_micro_batch
        return positions

    def _count_bad_step(self, model: torch.nn.Module, figure: str, step: int, positions: list[int]) -> None:
        """Skip a step whose loss or gradient is not finite, or raise `RunError` if there have been too many."""
        trouble = f"the {figure} of step {step:,} is not finite, with {self._name_rows(step, positions)}"
        self._last_trouble = trouble
        self._bad_steps += 1
        if self._bad_steps > 1:
            self._last_trouble += f". That makes {self._bad_steps} such steps in a row"

        if self._bad_steps >= self._patience():
            raise self._diverged()
        if not self._is_fp16:  # there the loss scaler skips the step
            warn(f"{trouble}. The step is skipped.")
            model.zero_grad()

    def _patience(self) -> int:
        """Return the number of bad steps in a row that ends the run."""
        if self._is_fp16:
            return _PATIENCE_IN_FP16
        if self._run.plan.layout.uses_deepspeed:  # it has taken the step already, and skips one only in fp16
            return 1
        return _PATIENCE

    def _diverged(self) -> RunError:
        """Return the error for a run that cannot go on, with the last bad step and a command that may do better."""
        message = (
            f"{DIVERGED}: {self._last_trouble}. Any earlier checkpoint is kept. Look at those rows with "
            "recipes.preview, or start anew with a lower train.learning_rate."
        )
        if self._is_fp16:
            message += " Some models overflow fp16, and need precision=fp32."
        return RunError(f"{message}\nNext: {command_with_a_lower_rate(self._run)}")

    def _name_rows(self, step: int, positions: list[int]) -> str:
        """Return words such as "rows 3, 17" for the rows at these positions of a step, or for all its rows if none.

        The numbers are those that `recipes.preview` gives the rows, unless they are packed.
        """
        run = self._run
        order = StepOrder.of_training(run.config, len(run.data.train))
        order.epoch, order.skipped_steps = divmod(step - 1, len(order))
        rows = next(iter(order))
        if positions:
            samples_per_row = run.recipe.memory(run.config, run.plan).samples
            rows = list({rows[position // samples_per_row] for position in positions})

        rows_in_file = row_numbers(run.data.train)
        if rows_in_file is None:
            kind = "packed rows"
        else:
            kind = "rows"
            rows = [int(rows_in_file[row]) for row in rows]
        shown = ", ".join(str(row + 1) for row in sorted(rows)[:_ROWS_SHOWN])
        if len(rows) > _ROWS_SHOWN:
            return f"{kind} {shown} and more"
        return f"{kind} {shown}"
