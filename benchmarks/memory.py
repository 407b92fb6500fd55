"""How soon does the plan answer, and in how much memory?

    python benchmarks/memory.py

Exits with 1 if a target is missed. On a GPU, borrowed_gpu.py sets the plan against the real peaks.
"""

import os
import statistics
import subprocess
import sys
import time


def cost(*arguments: str) -> tuple[float, float]:
    """Seconds, and GiB of resident memory."""
    began = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL).pid, 0)
    return (time.perf_counter() - began, usage.ru_maxrss / 2**20) if status == 0 else sys.exit(f"{arguments} failed")


def answers() -> list[bool]:
    imports, met = ("-c", "from transformers import AutoModelForCausalLM, LlamaForCausalLM"), []
    for overrides in ("model=llama3_1_70b hardware=rtx4090 devices=4", "model=llama3_1_70b adapter=none hardware=t4"):
        rounds = [(*cost("-m", "recipes.plan", *overrides.split()), cost(*imports)[0]) for _ in range(3)]
        seconds, gib, bare = map(statistics.median, zip(*rounds, strict=True))
        print(f"{overrides}: {seconds:.1f} s, {seconds / bare:.2f}x the imports, {gib:.2f} GiB; targets 1.5x, 2 GiB")
        met.append(seconds <= 1.5 * bare and gib < 2)
    return met


if __name__ == "__main__":
    sys.exit(0 if all(answers()) else 1)
