"""How long does the report of a 100,000-step DPO run take, and how large is it?

    python -m benchmarks.report

It times the whole command, and the page that ends a short run. Exits with 1 at 5 s or 5 MB.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from recipes.report.writing import write_report
from tests.support.folders import logged, write_run


def seconds(call, *arguments, **named):
    times = []
    for _ in range(5):
        began = time.perf_counter()
        call(*arguments, **named)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        short = seconds(write_report, write_run(Path(scratch, "short")))
        folder = write_run(Path(scratch, "long"), "dpo", metrics=logged(100_000, "dpo"))
        command = [sys.executable, "-m", "recipes.report", f"run={folder}"]
        long = seconds(subprocess.run, command, check=True, capture_output=True)
        megabytes = (folder / "report.html").stat().st_size / 1e6
    print(f"100,000 steps: {long:.1f} s and {megabytes:.1f} MB; the targets are 5 s and 5 MB")
    print(f"60 steps, at the end of a run: {short:.2f} s")
    sys.exit(int(long >= 5 or megabytes >= 5))
