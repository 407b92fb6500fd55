"""How soon, and in how much memory, is input past a limit refused?

    python benchmarks/refusals.py

Each line is a new process that runs the real command. Exits with 1 if a target is missed.
"""

import gzip
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SECONDS, GIGABYTES = 15, 4
HEADER = b"prompt,completion\nWhy?,Because.\n"
LOOPS = b"{% for a in range(99999) %}{% for b in range(99999) %}x{% endfor %}{% endfor %}"
TOO_LONG, BLANK = "line 3: it is longer than 16,000,000", "line 1: from there on, more than 16,000,000"


def inputs() -> list[tuple[str, str, bytes, str]]:
    """The key, the file's name and content, and what the refusal must say."""
    blank, letters = (gzip.compress(one * 20_000_000) * 100 for one in (b"\n", b"a"))
    return [
        ("dataset.path", "line-of-17-MB.csv", HEADER + b"why " * 2_000_000 + b"," + b"so " * 3_000_000, TOO_LONG),
        ("dataset.path", "line-of-50-MB.csv", HEADER + b"why so much," * 4_200_000, TOO_LONG),
        ("dataset.path", "line-of-2-GB.csv.gz", gzip.compress(HEADER) + letters, TOO_LONG),
        *(("dataset.path", f"blank-2-GB.{suffix}.gz", blank, BLANK) for suffix in ("jsonl", "csv", "txt")),
        ("model.chat_template", "nested-loops.jinja", LOOPS, "over 2 s on one chat, and was at its line 1"),
    ]


def is_refused_in_time(key: str, name: str, content: bytes, expected: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(content)
        command, began = [sys.executable, "-m", "recipes.sft", f"{key}={name}"], time.perf_counter()
        with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
            said = process.stderr.read()
            _, status, usage = os.wait4(process.pid, 0)
    seconds, gigabytes = time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e9
    is_refused = os.waitstatus_to_exitcode(status) == 2 and expected in said
    print(f"{name:24} {seconds:5.1f} s {gigabytes:5.2f} GB", "" if is_refused else f"said: {said}")
    return is_refused and seconds <= SECONDS and gigabytes <= GIGABYTES


if __name__ == "__main__":
    print(f"Targets: {SECONDS} s and {GIGABYTES} GB of resident memory")
    met = [is_refused_in_time(*one) for one in inputs()]
    sys.exit(0 if all(met) else 1)
