"""What does one step ask of a GPU? It is counted on the tests' stand-in, which knows no times.

    python -m benchmarks.gpu_work alpaca_en_demo.json dpo_en_demo.json [--only NAME] [--details] [OVERRIDE ...]

It needs g++ and no GPU. Exits with 1 if a target is missed.
"""

import argparse
import contextlib
import json
import math
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.shapes import TOKENIZER, config_of
from tests.support.standin import on_standin, own_waits, own_waits_in_passes
from tests.support.standin.hollow import write_hollow_model

COMMON = ["hardware=h100", "train.max_steps=2", "train.save_strategy=no", "dataset.eval_fraction=0"]


class Step(NamedTuple):
    shape: str
    recipe: str
    overrides: str
    most_launches: float = math.inf
    most_gb: float = math.inf
    lacks: tuple[str, ...] = ("FP8 matmuls",)  # the parts of the fast path that may be off


STEPS = {
    "sft": Step("llama-8b", "sft", "quantization=nf4 train.batch_size=40", 2947, 322),
    "fp8": Step("llama-8b", "sft", "quantization=nf4 train.batch_size=40 precision=fp8", 3776, 392.5, lacks=()),
    "dpo": Step("llama-8b", "dpo", "quantization=nf4 train.batch_size=8", 3749, 448.5),
    "t4": Step(
        "llama-8b", "sft", "quantization=nf4 train.batch_size=8 hardware=t4", lacks=("FP8 matmuls", "flash attention")
    ),
    "small-model": Step("qwen3-0.6b", "sft", "train.batch_size=80", 2700),
    "small-steps": Step("qwen3-0.6b", "sft", "train.batch_size=4", 2225),
    "grpo": Step(
        "llama-8b",
        "grpo",
        "quantization=nf4 train.batch_size=8 rewards=length:8 train.max_completion_length=16 "
        "train.mask_truncated_completions=false",
    ),
}


def count_step(name: str, options: argparse.Namespace) -> bool:
    """Print the counts of the run's second step. Returns whether they meet its targets."""
    from transformers import AutoTokenizer

    step, model = STEPS[name], Path(STEPS[name].shape)
    if not model.exists():
        write_hollow_model(model, config_of(step.shape), AutoTokenizer.from_pretrained(TOKENIZER))
    rows = options.dpo if step.recipe == "dpo" else options.sft
    where = [f"model.name={model}", f"dataset.path={rows}", f"output_dir={name}"]
    report = on_standin(step.recipe, *where, *COMMON, *step.overrides.split(), *options.overrides, has_values=False)
    ledger, off = report["step"], report["summary"]["fast_path"]["off"]

    launches, gb = sum(ledger["launches"].values()), sum(ledger["bytes"].values()) / 1e9
    waits, ours = sum(wait["times"] for wait in ledger["waits"]), sum(own_waits(ledger).values())
    in_passes = len(own_waits_in_passes(ledger))
    counts = f"{launches:>9,}{gb:>10.1f}{waits:>7}{ours:>6}{in_passes:>11}{ledger['tokens']:>8,}{ledger['passes']:>8}"
    print(f"{name:14}{counts}", flush=True)
    missing = off.keys() - set(step.lacks)
    for part in missing:
        print(f"  without {part}: {off[part]}")
    is_within = launches <= step.most_launches and gb <= step.most_gb
    if not is_within:
        print(f"  missed: at most {step.most_launches:,} launches and {step.most_gb} GB")
    if options.details:
        for operation, size in sorted(ledger["bytes"].items(), key=lambda item: -item[1]):
            print(f"  {operation:36}{ledger['launches'][operation]:>9,}{size / 1e9:>10.1f}")
        print(*(f"  {json.dumps(wait)}" for wait in ledger["waits"]), sep="\n")
    return is_within and not missing and not in_passes


def main() -> int:
    os.environ["TRITON_INTERPRET"] = "1"  # for the runs
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sft", type=lambda name: Path(name).resolve())
    parser.add_argument("dpo", type=lambda name: Path(name).resolve())
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--only", action="append", choices=STEPS)
    parser.add_argument("--details", action="store_true", help="each operation, and each place that waits")
    options = parser.parse_intermixed_args()
    print(f"{'':14}{'launches':>9}{'GB moved':>10}{'waits':>7}{'ours':>6}{'in a pass':>11}{'tokens':>8}{'passes':>8}")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        are_met = [count_step(name, options) for name in options.only or STEPS]
    return 0 if all(are_met) else 1


if __name__ == "__main__":
    sys.exit(main())
