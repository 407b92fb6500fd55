"""`python -m tests.support.searching GPUS ...` is `tune` on a described machine, and its plugins for the trials.

Each rank is a real process that is shown the GPUs which it was given, and computes on the CPU.
"""

import fcntl
import functools
import os
import runpy
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

from transformers import TrainerCallback

from recipes import Plugin
from recipes.distributed import spawn
from recipes.distributed.spawn import device_environment
from recipes.pipeline import checks, stages
from recipes.planning.machine import Gpu, Machine

_GIB = 2**30


def search_plugin(name):
    return f"+plugins.{name}._target_=tests.support.searching.{name}"


def note(file, line):
    with Path(file).open("a") as opened:
        opened.write(f"{line}\n")


def noted(file):
    return Path(file).read_text().splitlines()


class HoldsItsGpu(Plugin):
    """Locks the rank's GPU, which fails if another rank has it. No trial goes on until two have begun."""

    def attach(self, trainer, run):
        visible = os.environ["CUDA_VISIBLE_DEVICES"]
        own = visible.split(",")[int(os.environ.get("LOCAL_RANK", 0))]
        self._lock = Path(own).open("w")  # noqa: SIM115
        fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        note("gpus", f"{run.folder.name} {visible}")

        deadline = time.monotonic() + 120
        while len(set(noted("gpus"))) < 2:
            assert time.monotonic() < deadline, "no other trial has begun"
            time.sleep(0.05)


class _AtEachStep(TrainerCallback):
    def __init__(self, deed):
        self._deed = deed

    def on_step_end(self, args, state, control, **_):
        self._deed(state.global_step)


class NotesSteps(Plugin):
    """Notes every step of every run. A file `signal`, as in "SIGKILL 9", has the command sent that after 9 steps."""

    def attach(self, trainer, run):
        trainer.add_callback(_AtEachStep(functools.partial(self._after_step, run.folder.name)))

    def _after_step(self, run_name, step):
        note("steps", f"{run_name} {step}")
        if not Path("signal").exists():
            return
        name, steps = Path("signal").read_text().split()
        if len(noted("steps")) == int(steps):
            Path("signal").unlink()
            os.kill(os.getppid(), signal.Signals[name])
            time.sleep(2)  # in which the command ends this rank, or asks it to stop


class DivergesAbove(Plugin):
    """Spoils the weights of a run whose rate is above 0.005."""

    def attach(self, trainer, run):
        def spoil(step):
            for weight in trainer.model.parameters():
                if weight.requires_grad:
                    weight.data.fill_(float("nan"))

        if run.config.learning_rate > 0.005:
            trainer.add_callback(_AtEachStep(spoil))


class CountsRows(Plugin):
    """Notes every row that is read from the user's file."""

    def transform_row(self, row):
        note("rows_read", row["prompt"])
        return row


class Crashes(Plugin):
    """Ends every rank with an error, unless a file named `calm` exists."""

    def attach(self, trainer, run):
        if not Path("calm").exists():
            raise RuntimeError("<b>a crash</b>")


def _on_the_cpu(work, rules, logs, *, as_group, spawn_ranks=stages.spawn_ranks):
    (run,) = work.args
    visible = device_environment(run.plan.placement)["CUDA_VISIBLE_DEVICES"]
    placement = replace(run.plan.placement, kind="cpu", gpus=(), label=visible)
    run = replace(run, plan=replace(run.plan, placement=placement))
    spawn_ranks(functools.partial(work.func, run), replace(rules, placement=placement), logs, as_group=as_group)


if __name__ == "__main__":
    used = [{"free": 0, "busy": 20 * _GIB}[state] for state in sys.argv[1].split(",")]
    machine = Machine(tuple(Gpu(f"GPU-{at}", "A10", (8, 6), 24 * _GIB, size) for at, size in enumerate(used)))
    checks.inspect_machine = lambda: machine
    checks.torch_problem = lambda *_: None
    spawn.device_environment = lambda placement: {"CUDA_VISIBLE_DEVICES": placement.label}
    stages.spawn_ranks = _on_the_cpu
    del sys.argv[1]
    runpy.run_module("recipes.tune", run_name="__main__")
