"""Ways to start a run, and to read what it left."""

import functools
import itertools
import json
import math
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from recipes.cli.arguments import open_command
from recipes.config.compose import compose
from recipes.config.plugins import load_plugins
from recipes.config.recipes import find_recipe
from recipes.pipeline import execute
from recipes.planning.hardware import described_machine
from recipes.planning.planner import Planner
from recipes.planning.workload import assumed_workload
from recipes.run_folder.resume import with_resumed_settings

# Adam would hide a wrongly scaled gradient, and so would clipping.
PLAIN_SGD = [
    "train.optim=sgd",
    "train.learning_rate=0.05",
    "train.lr_scheduler_type=constant",
    "train.warmup_steps=0",
    "train.max_grad_norm=0",
]
PLAIN_DPO = "train.loss_type=sigmoid"  # whose loss is ln 2 for as long as the model equals its reference
_PORTS = range(30_000, 32_700)  # below those that the system hands out
_PORTS_PER_PROCESS = 100


@dataclass(frozen=True)
class Result:
    folder: Path

    @property
    def summary(self):
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def metrics(self):
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    @property
    def losses(self):
        return [step["loss"] for step in self.metrics if "loss" in step]

    @property
    def weights(self):
        from safetensors.torch import load_file

        (file,) = (self.folder / "model").glob("*.safetensors")
        return load_file(file)


def compose_run(recipe, arguments):
    """The config that the recipe's command makes of these arguments, which may name a run file."""
    with open_command(recipe, arguments) as (command, reader):
        return reader.read_without_running(command, command.for_hydra())


def train_here(recipe, *overrides, plugins=()):
    """A run of one rank in this process, as the command does it. It takes a second, since nothing is imported."""
    config = compose(chosen := find_recipe(recipe), overrides, resumed=with_resumed_settings)
    return Result(Path(execute(chosen, config, plugins=plugins)["output_dir"]))


@functools.cache
def reference(recipe, *overrides):
    """A run that is trained once and read by several tests. It may name no file of a single test's."""
    return train_here(recipe, *overrides, f"output_dir={tempfile.mkdtemp(dir=os.environ['HF_DATASETS_CACHE'])}/run")


def copy_of(result, folder):
    """A copy of a run's folder that a test may change."""
    shutil.copytree(result.folder, folder)
    return Result(Path(folder).resolve())


def copy_as_unfinished(folder, to, *, without):
    """Copy a finished run without its model, its summary, and the checkpoints that the pattern `without` matches."""
    assert "keep_optimizer: true" in Path(folder, "config.yaml").read_text(), "the copy could not be continued"
    return shutil.copytree(folder, to, ignore=shutil.ignore_patterns("model", "summary.json", without))


def make_plan(config, machine, launcher=None, model_type=""):
    return Planner(find_recipe(config.recipe), config, machine, launcher).outline(model_type)


def forecast(*overrides, launcher=None):
    """For a preset on described hardware, with rows of 2,048 tokens."""
    from transformers import AutoConfig

    config, recipe = compose("sft", overrides), find_recipe("sft")
    shape = AutoConfig.for_model(**{key: value for key, value in config.model.shape.items() if key != "name"})
    planner = Planner(recipe, config, described_machine(config), launcher, load_plugins(config, ()))
    return planner.plan(shape, assumed_workload(config, recipe.rows, 2048, continues=False))


def with_tests(env=None):
    """An environment in which a new process can import the plugins in tests.support."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path]), **(env or {})}


def plugin(name, **options):
    return [
        f"+plugins.{name}._target_=tests.support.probes.{name}",
        *(f"+plugins.{name}.{key}={value}" for key, value in options.items()),
    ]


def torchrun(ranks, *flags):
    return ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", f"--master-port={free_port()}", *flags]


def python(*arguments, code=0, env=None):
    environment = with_tests(env)
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=400, env=environment
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done


def free_port():
    """A port that stays free until the test binds it. One that the system chose could go to any new connection."""
    _, ports = _own_ports()
    for port in itertools.islice(ports, _PORTS_PER_PROCESS):
        with socket.socket() as listener, suppress(OSError):
            listener.bind(("127.0.0.1", port))
            return port
    raise OSError("all of this process's ports are in use")


@functools.cache
def _own_ports():
    """Claim a block of ports by holding its first, so that no other pytest process takes the block."""
    claim = socket.socket()
    for first in _PORTS[::_PORTS_PER_PROCESS]:
        with suppress(OSError):
            claim.bind(("127.0.0.1", first))
            return claim, itertools.cycle(range(first + 1, first + _PORTS_PER_PROCESS))
    raise OSError("every block of ports is taken")


def assert_same_training(one, other, tolerance=1e-4):
    """Every logged figure but the timings, and every saved weight."""
    import torch

    def figures(step):
        timings = ("runtime", "per_second", "preparation_time")
        kept = {name: value for name, value in step.items() if not name.endswith(timings)}
        return {name: math.nan if value is None else value for name, value in kept.items()}

    for ours, theirs in zip(one.metrics, other.metrics, strict=True):
        assert figures(ours) == pytest.approx(figures(theirs), abs=tolerance, rel=1e-6, nan_ok=True)  # fp32's digits
    assert one.summary["train_loss"] == pytest.approx(other.summary["train_loss"], abs=tolerance)
    torch.testing.assert_close(one.weights, other.weights, atol=tolerance, rtol=0)
