"""`predict` killed halfway, and at ten times the rows.

    python benchmarks/predicting.py RUN PROMPTS.jsonl

It takes the first 200 prompts.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LIMIT = 48


def measured(line):
    """Its seconds, and its peak memory in MiB."""
    began = time.monotonic()
    with subprocess.Popen(line, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.monotonic() - began, usage.ru_maxrss / 1024


def main():
    run, rows = f"run={sys.argv[1]}", Path(sys.argv[2]).read_text().splitlines(keepends=True)[:200]
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "few.jsonl").write_text("".join(rows))
        Path(scratch, "many.jsonl").write_text("".join(rows * 10))

        def predict(source, to):
            files = [f"dataset.path={scratch}/{source}.jsonl", f"to={scratch}/{to}.jsonl"]
            return [sys.executable, "-m", "recipes.predict", run, *files, f"max_new_tokens={LIMIT}"]

        seconds, memory = measured(predict("few", "whole"))
        whole = Path(scratch, "whole.jsonl").read_text()
        print(f"predict takes {seconds:.0f} s")

        with subprocess.Popen(predict("few", "killed")) as process:
            time.sleep(0.6 * seconds)
            process.kill()
        assert not Path(scratch, "killed.jsonl").exists()
        rest = measured(predict("few", "killed"))[0]
        print(
            f"killed, it takes {rest:.0f} s more; the same file: {Path(scratch, 'killed.jsonl').read_text() == whole}"
        )
        print(f"peak memory: {memory:.0f} MiB, and {measured(predict('many', 'more'))[1]:.0f} at ten times the rows")


if __name__ == "__main__":
    main()
