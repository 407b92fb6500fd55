"""Plugins that the benchmarks add to a run."""

from clock import Clock, cap_memory

from plugins.fast.parts import Part
from plugins.speed import SpeedPlugin
from recipes import Plugin


class Capped(Plugin):
    def model_arguments(self, run):
        cap_memory()
        return {}


class Clocked(Capped):
    def attach(self, trainer, run):
        trainer.add_callback(Clock())


class EmulatedFp8(SpeedPlugin):
    """Rounds as `precision=fp8` does, on a CPU."""

    def _parts(self, run):
        return [*super()._parts(run), Part.FP8]
