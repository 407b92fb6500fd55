"""Plugins that the benchmarks add to a run."""

from clock import Clock, cap_memory

from recipes import Plugin


class Capped(Plugin):
    def model_arguments(self, run):
        cap_memory()
        return {}


class Clocked(Capped):
    def attach(self, trainer, run):
        trainer.add_callback(Clock())
