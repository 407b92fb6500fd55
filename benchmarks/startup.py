"""How soon does the command answer, and how soon does it take its first step beside a bare TRL script?

    python benchmarks/startup.py

Each figure is the median of several new processes, started in turn. Exits with 1 if a target is missed.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from recipes.data.readers.selection import SAMPLE_FOLDER

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = SAMPLE_FOLDER / "examples.jsonl"
REPEATS = 5
SFT = ["-m", "recipes.sft"]


def seconds_until(marker: str, arguments: list[str]) -> float:
    """From the start of a new Python, in an empty folder, until it prints the marker."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        command = [sys.executable, "-u", *arguments]
        with subprocess.Popen(
            command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process:
            times = [time.perf_counter() - began for line in process.stdout if marker in line]
    if not times:
        sys.exit(f"{command} never printed {marker!r}")
    return times[0]


def main() -> int:
    met = []
    for marker, argument in (
        ("Usage", "--help"),
        ("unknown key", "train.lerning_rate=1"),
        ("not exist", "dataset.path=a.csv"),
    ):
        seconds = statistics.median(seconds_until(marker, [*SFT, argument]) for _ in range(REPEATS))
        print(f"{argument:24} {seconds:5.2f} s; target 3 s")
        met.append(seconds <= 3)

    ours = [*SFT, f"dataset.path={ROWS}", "dataset.eval_fraction=0", "train.batch_size=4", "train.max_steps=1"]
    bare = [str(Path(__file__).resolve().with_name("bare_trl.py")), MODEL, str(ROWS)]
    rounds = [[seconds_until("step 1/", command) for command in (ours, bare)] for _ in range(1 + REPEATS)]
    our_time, bare_time = map(statistics.median, zip(*rounds[1:], strict=True))  # the first round fills the caches
    print(f"{'first step':24} {our_time:5.2f} s, bare TRL {bare_time:.2f} s: {our_time / bare_time:.2f}x; target 1.25x")
    return 0 if all(met) and our_time <= 1.25 * bare_time else 1


if __name__ == "__main__":
    sys.exit(main())
