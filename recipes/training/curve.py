"""Scores the held-out rows along the run, and keeps the weights of the best point so far."""

from __future__ import annotations

import functools
import shutil
from collections.abc import Sequence
from typing import Any

from transformers import TrainerCallback

from recipes.core.errors import DiskError
from recipes.core.run import Run
from recipes.data.row_kinds.completions import learnt_ids
from recipes.distributed.group import from_all_ranks
from recipes.planning.curve import curve_steps
from recipes.run_folder.curve import Curve, read_curve, write_curve
from recipes.run_folder.durable import PARTIAL, explaining_disk_trouble
from recipes.run_folder.folder import BEST, checkpoint_folder, checkpoint_steps, keep_best
from recipes.terminal.console import warn
from recipes.training.checkpoints import seal
from recipes.training.exact_match import EXACT_MATCH
from recipes.training.weighted_means import WeightedMeans

_CHOSEN_LOG_PROB = "logps/chosen"  # as TRL logs it: of a whole reply


class HeldOutCurve(TrainerCallback):
    """Every rank holds the same curve, so all agree on when to save."""

    def __init__(self, trainer: Any, run: Run) -> None:
        self._trainer, self._run, self.steps, self.curve = trainer, run, curve_steps(run), Curve()
        self._keeps_best = trainer.args.save_strategy != "no" and not trainer.args.load_best_model_at_end
        self.kept: set[int] = set()  # the steps whose weights are in a `best-STEP` folder, on every node

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """After a resume, the steps that came after the checkpoint are about to be taken again."""
        step = state.global_step
        self.curve = from_all_ranks(read_curve(self._run.folder) if args.should_save and step else Curve())[0]
        self.curve.forget_after(step)
        if step and not self.curve.sums:  # an earlier release began the run, so there is no start to compare with
            self.steps = set()
        # Only the ranks that write look at their folders, and a point counts as kept if all of those have it.
        saved = from_all_ranks(checkpoint_steps(self._run.folder, BEST) if args.should_save else None)
        self.kept = set(self.curve.sums).intersection(*(steps for steps in saved if steps is not None))
        if args.should_save:
            keep_best(self._run.folder, self.kept)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step in self.steps and not self._trainer.nan_guard.doubts_weights:
            is_logged = control.should_log  # logging the scores would count as the step's own entry
            self._trainer.log(self._trainer.score_held_out())
            control.should_log = is_logged

    def add(self, groups: Sequence[WeightedMeans]) -> None:
        """Take the scores of each group of held-out rows. Any scoring of them comes here."""
        step = self._trainer.state.global_step
        self._record(step, groups)
        if self._trainer.args.should_save:
            write_curve(self._run.folder, self.curve)
        if not (self._keeps_best and 0 < step < self._trainer.state.max_steps):
            return
        wanted = self.curve.worth_keeping({*self.kept, step})
        if step in wanted and self._write_weights(step):
            self.kept = wanted
            if self._trainer.args.should_save:
                keep_best(self._run.folder, wanted)

    def _record(self, step: int, groups: Sequence[WeightedMeans]) -> None:
        curve, losses = self.curve, [group.total("loss") for group in groups]
        # Sampled replies differ in length from one point to the next, so each group keeps its first weight.
        curve.weights = curve.weights or [weight for _, weight in losses]
        each = zip(losses, curve.weights, strict=True)
        curve.sums[step] = [total * first / (weight or 1) for (total, weight), first in each]

        matches, rows = zip(*(group.total(EXACT_MATCH) for group in groups), strict=True)
        if all(rows):
            curve.rows, curve.exact_matches[step] = list(rows), list(matches)
        log_probs, replies = zip(*(group.total(_CHOSEN_LOG_PROB) for group in groups), strict=True)
        if any(replies):
            curve.chosen_losses[step] = -sum(log_probs) / self._chosen_tokens

    @functools.cached_property
    def _chosen_tokens(self) -> int:
        kind, rows = self._run.recipe.rows, self._run.data.held_out or ()
        return sum(len(learnt_ids(kind.sequences(row)[0])) for row in rows if kind.shows_a_good_reply(row)) or 1

    def _write_weights(self, step: int) -> bool:
        """Write this step's weights, and return whether every node has them. The run goes on without them."""
        run, folder = self._run, checkpoint_folder(self._run.folder, step, BEST)
        partial, is_saved = run.folder / f".{BEST}{PARTIAL}", True
        try:
            with explaining_disk_trouble(run.folder, advice=f"The weights of step {step:,} are not kept."):
                self._trainer.write_model(partial, is_checkpoint=True)
                if self._trainer.args.should_save:
                    folder.parent.mkdir(exist_ok=True)
                    seal(run, partial, folder)
        except DiskError as error:
            shutil.rmtree(partial, ignore_errors=True)
            warn(error)
            is_saved = False
        return all(from_all_ranks(is_saved))
