"""Ranks as real processes that start in a second, since they are forked from one that has done the imports."""

import multiprocessing
import os
import runpy
import sys
from pathlib import Path

from tests.support.runs import free_port

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload([__name__, "trl.trainer.sft_trainer", "trl.trainer.dpo_trainer", "recipes.training.fit"])


def start(recipe, overrides, ranks=1):
    """What they print goes to said.txt."""
    group = {
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    own = [group | {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {} for rank in range(ranks)]
    Path("said.txt").write_text("")
    processes = [
        _SERVER.Process(target=_run, args=(recipe, overrides, Path.cwd(), {**os.environ, **one})) for one in own
    ]
    for process in processes:
        process.start()
    return processes


def run(recipe, overrides, ranks=1):
    """The exit codes, and what was printed."""
    processes = start(recipe, overrides, ranks)
    try:
        for process in processes:
            process.join(300)
        return [process.exitcode for process in processes], Path("said.txt").read_text()
    finally:
        for process in processes:
            process.kill()


def _run(recipe, overrides, folder, environment):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    said = os.open("said.txt", os.O_WRONLY | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(said, descriptor)
    sys.argv = [recipe, *overrides]
    sys.modules.pop(f"recipes.{recipe}", None)
    runpy.run_module(f"recipes.{recipe}", run_name="__main__")
