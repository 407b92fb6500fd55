"""How long does `runs` take to list 200 runs?

    python -m benchmarks.listing [OVERRIDE ...]

It trains one run, with any overrides that are given, and lists 200 copies of it. The copies share the run's large files
by hard links. It times the whole command, beside the same command in an empty folder. Exits with 1 at 2 s.
"""

import json
import os
import shutil
import statistics
import sys
import time
from pathlib import Path

from benchmarks.commands import check_targets, tunewright

RUNS = 200
REPEATS = 5
LARGE_BYTES = 100_000


def copy_or_link(source, target):
    if Path(source).stat().st_size > LARGE_BYTES:
        os.link(source, target)
    else:
        shutil.copy(source, target)


def seconds(*arguments):
    began = time.perf_counter()
    tunewright("runs", *arguments)
    return time.perf_counter() - began


def results(overrides):
    tunewright("sft", "train.max_steps=2", "train.save_steps=1", "tags=[baseline,v2]", *overrides, "output_dir=run")
    for number in range(RUNS):
        shutil.copytree("run", f"runs/sweep-{number // 20}/job-{number}", copy_function=copy_or_link)
    Path("empty").mkdir()
    listed = json.loads(tunewright("runs", "json=true"))["runs"]
    assert [run["state"] for run in listed] == ["finished"] * RUNS

    rounds = [(seconds(), seconds("folder=empty")) for _ in range(REPEATS)]
    full, empty = map(statistics.median, zip(*rounds, strict=True))
    size = f"{listed[0]['size_bytes'] / 1e6:.0f} MB"
    yield f"{RUNS} runs of {size}: {full:.2f} s, {full / empty:.1f}x an empty folder's; the target is 2 s", full < 2


if __name__ == "__main__":
    sys.exit(check_targets(results(sys.argv[1:])))
