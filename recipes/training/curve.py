"""Scores the held-out rows along the run, and keeps the weights of the best point so far."""

from __future__ import annotations

import shutil
from typing import Any

from transformers import TrainerCallback

from recipes.core.errors import DiskError
from recipes.core.run import Run
from recipes.distributed.group import from_all_ranks
from recipes.planning.curve import curve_steps
from recipes.run_folder.curve import Curve, read_curve, write_curve
from recipes.run_folder.durable import PARTIAL, explaining_disk_trouble
from recipes.run_folder.folder import BEST, checkpoint_folder, checkpoint_steps, keep_best
from recipes.terminal.console import warn
from recipes.training.checkpoints import seal


class HeldOutCurve(TrainerCallback):
    def __init__(self, trainer: Any, run: Run) -> None:
        self._trainer, self._run, self.steps, self._curve = trainer, run, curve_steps(run), Curve()
        self._keeps_best = trainer.args.save_strategy != "no" and not trainer.args.load_best_model_at_end

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """After a resume, the steps that came after the checkpoint are about to be taken again."""
        step = state.global_step
        self._curve = from_all_ranks(read_curve(self._run.folder) if args.should_save and step else Curve())[0]
        self._curve.sums = {point: sums for point, sums in self._curve.sums.items() if point <= step}
        if step and not self._curve.sums:  # an earlier release began the run, so there is no start to compare with
            self.steps = set()
        if args.should_save:
            earlier = (best for best in checkpoint_steps(self._run.folder, BEST) if best <= step)
            keep_best(self._run.folder, next(earlier, None))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step in self.steps and not self._trainer.nan_guard.doubts_weights:
            is_logged = control.should_log  # logging the scores would count as the step's own entry
            self._trainer.log(self._trainer.score_held_out())
            control.should_log = is_logged

    def add(self, groups: list[tuple[float, float]]) -> None:
        """The sum of the loss and its weight, for each group of held-out rows. Any scoring of them comes here."""
        trainer, step = self._trainer, self._trainer.state.global_step
        # Sampled replies differ in length from one point to the next, so each group keeps its first weight.
        self._curve.weights = weights = self._curve.weights or [weight for _, weight in groups]
        each = zip(groups, weights, strict=True)
        self._curve.sums[step] = [total * first / (weight or 1) for (total, weight), first in each]
        if trainer.args.should_save:
            write_curve(self._run.folder, self._curve)
        if self._keeps_best and 0 < step < trainer.state.max_steps and step == self._curve.lowest(range(1, step + 1)):
            self._keep(step)

    def _keep(self, step: int) -> None:
        run, folder = self._run, checkpoint_folder(self._run.folder, step, BEST)
        partial = run.folder / f".{BEST}{PARTIAL}"
        try:
            with explaining_disk_trouble(run.folder, advice=f"The weights of step {step:,} are not kept."):
                self._trainer.write_model(partial)
                if self._trainer.args.should_save:
                    folder.parent.mkdir(exist_ok=True)
                    seal(run, partial, folder)
                    keep_best(run.folder, step)
        except DiskError as error:  # the run itself does not need them
            shutil.rmtree(partial, ignore_errors=True)
            warn(error)
