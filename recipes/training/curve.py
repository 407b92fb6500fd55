"""Scores the held-out rows along the run, and keeps the weights of the best point so far."""

from __future__ import annotations

import functools
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from recipes.core.errors import DiskError
from recipes.core.run import Run
from recipes.data.row_kinds.completions import learnt_ids
from recipes.distributed.group import from_all_ranks
from recipes.planning.curve import curve_steps
from recipes.run_folder.curve import Curve, read_curve, write_curve
from recipes.run_folder.durable import PARTIAL, explaining_disk_trouble
from recipes.run_folder.folder import BEST, checkpoint_folder, checkpoint_steps, delete_other_best_checkpoints
from recipes.terminal.console import warn
from recipes.training.checkpoints import seal
from recipes.training.held_out import EXACT_MATCH
from recipes.training.nan_guard import NanGuard
from recipes.training.weighted_means import WeightedMeans

_CHOSEN_LOG_PROB = "logps/chosen"  # as TRL logs it: of a whole reply


class HeldOutCurve(TrainerCallback):
    """Has the held-out rows scored at the curve's steps, and records every scoring of them.

    Every rank holds the same curve, so all agree on when to save.
    """

    def __init__(
        self,
        run: Run,
        nan_guard: NanGuard,
        *,
        score_and_log: Callable[[], None],
        write_weights: Callable[[Path], None],
        writes: bool,
        keeps_best: bool,
    ) -> None:
        """Take the functions to call, on all ranks together. `score_and_log` must lead to a call of `add`."""
        self._run = run
        self._nan_guard = nan_guard
        self._score_and_log = score_and_log
        self._write_weights = write_weights
        self._writes = writes
        self._keeps_best = keeps_best
        self._last_step = run.steps
        self.steps = curve_steps(run)
        self.curve = Curve()
        self.kept: set[int] = set()  # the steps whose weights are in a `best-STEP` folder, on every node

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Take up a continued run's curve, without the points after its checkpoint, whose steps are taken again."""
        step = state.global_step
        self._last_step = state.max_steps
        stored = read_curve(self._run.folder) if self._writes and step else Curve()
        self.curve = from_all_ranks(stored)[0]
        self.curve.forget_after(step)
        if step and not self.curve.sums:  # without its first point, the curve has nothing to compare with
            self.steps = set()

        # Only the ranks that write look at their folders, and a point counts as kept if all of those have it.
        self.kept = set(self.curve.sums)
        saved_here = checkpoint_steps(self._run.folder, BEST) if self._writes else None
        for saved in from_all_ranks(saved_here):
            if saved is not None:
                self.kept.intersection_update(saved)
        if self._writes:
            delete_other_best_checkpoints(self._run.folder, self.kept)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Score the held-out rows if this is one of the curve's steps."""
        if state.global_step in self.steps and not self._nan_guard.weights_may_be_bad:
            should_log = control.should_log  # logging the scores would count as the step's own entry
            self._score_and_log()
            control.should_log = should_log

    def add(self, step: int, groups: Sequence[WeightedMeans]) -> None:
        """Record the scores of each group of held-out rows at a step, and keep its weights if they may be the best."""
        self._record(step, groups)
        if self._writes:
            write_curve(self._run.folder, self.curve)
        if not (self._keeps_best and 0 < step < self._last_step):
            return
        wanted = self.curve.worth_keeping({*self.kept, step})
        if step in wanted and self._keep_weights(step):
            self.kept = wanted
            if self._writes:
                delete_other_best_checkpoints(self._run.folder, wanted)

    def _record(self, step: int, groups: Sequence[WeightedMeans]) -> None:
        """Add a point to the curve: each group's summed loss and, where they are known, its exact replies."""
        curve = self.curve
        losses = [group.total("loss") for group in groups]
        # Sampled replies differ in length from one point to the next, so each group keeps its first weight.
        if not curve.weights:
            curve.weights = [loss.weight for loss in losses]
        curve.sums[step] = [
            loss.sum * first_weight / (loss.weight or 1)
            for loss, first_weight in zip(losses, curve.weights, strict=True)
        ]

        matches = [group.total(EXACT_MATCH) for group in groups]
        if all(match.weight for match in matches):
            curve.rows = [match.weight for match in matches]
            curve.exact_matches[step] = [match.sum for match in matches]

        chosen = [group.total(_CHOSEN_LOG_PROB) for group in groups]
        if any(log_prob.weight for log_prob in chosen):
            curve.chosen_losses[step] = -sum(log_prob.sum for log_prob in chosen) / self._chosen_tokens

    @functools.cached_property
    def _chosen_tokens(self) -> int:
        """The number of tokens with loss in the good replies of all held-out rows, and at least 1."""
        kind = self._run.recipe.rows
        good_rows = [row for row in self._run.data.held_out or () if kind.shows_a_good_reply(row)]
        return max(1, sum(len(learnt_ids(kind.sequences(row)[0])) for row in good_rows))

    def _keep_weights(self, step: int) -> bool:
        """Write this step's weights, and return whether every node has them. The run goes on without them."""
        folder = checkpoint_folder(self._run.folder, step, BEST)
        partial = self._run.folder / f".{BEST}{PARTIAL}"
        is_saved = True
        try:
            with explaining_disk_trouble(self._run.folder, advice=f"The weights of step {step:,} are not kept."):
                self._write_weights(partial)
                if self._writes:
                    folder.parent.mkdir(exist_ok=True)
                    seal(self._run, partial, folder)
        except DiskError as error:
            shutil.rmtree(partial, ignore_errors=True)
            warn(error)
            is_saved = False
        return all(from_all_ranks(is_saved))
