"""Plugins that the benchmarks add to a run."""

import time

import torch
from clock import Clock, cap_memory
from transformers import TrainerCallback

from recipes import Plugin


class Capped(Plugin):
    def model_arguments(self, run):
        cap_memory()
        return {}


class Clocked(Capped):
    def attach(self, trainer, run):
        trainer.add_callback(Clock())


class Profiled(Plugin):
    """Prints where the time of the second step goes, on a CPU."""

    def attach(self, trainer, run):
        trainer.add_callback(_Profile())


class _Profile(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 1:
            self._profile = torch.profiler.profile()
            self._profile.start()

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 2:
            self._profile.stop()
            print(self._profile.key_averages().table("self_cpu_time_total", row_limit=20))


class TimedCurve(Plugin):
    """Writes how long each point of the held-out curve takes, with any saving of its weights."""

    def attach(self, trainer, run):
        score = trainer.score_held_out

        def timed():
            began, scores = time.monotonic(), score()
            with (run.folder / "seconds").open("a") as file:
                print(time.monotonic() - began, file=file)
            return scores

        trainer.score_held_out = timed
