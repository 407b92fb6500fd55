"""What does one step ask of a GPU? It is counted on the tests' stand-in, which knows no times.

    python -m benchmarks.gpu_work alpaca_en_demo.json dpo_en_demo.json [--only NAME] [--details] [OVERRIDE ...]

The run is QLoRA at Llama-3.1-8B's shape on an H100. It needs g++ and no GPU. Exits with 1 if a target is missed.
"""

import argparse
import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.speed import LLAMA_8B, SMALL
from tests.support.standin import on_standin, own_waits_in_passes
from tests.support.standin.hollow import write_hollow_model

COMMON = ["hardware=h100", "quantization=nf4", "train.max_steps=2", "train.save_strategy=no", "dataset.eval_fraction=0"]
RUNS = {
    "sft": ["sft", "train.batch_size=40"],
    "fp8": ["sft", "train.batch_size=40", "precision=fp8"],
    "dpo": ["dpo", "train.batch_size=8"],
}
MOST_LAUNCHES, MOST_GB = 3000, 330  # for sft


def main() -> int:
    from transformers import AutoTokenizer, LlamaConfig

    os.environ["TRITON_INTERPRET"] = "1"  # for the runs
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sft", type=lambda name: Path(name).resolve())
    parser.add_argument("dpo", type=lambda name: Path(name).resolve())
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--only", action="append", choices=RUNS)
    parser.add_argument("--details", action="store_true", help="each operation, and each place that waits")
    options, met = parser.parse_intermixed_args(), []
    print(f"{'':28}{'launches':>9}{'GB moved':>10}{'waits':>7}{'ours, in a pass':>17}{'tokens':>8}{'passes':>8}")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        model = write_hollow_model(
            Path("model"), LlamaConfig(**LLAMA_8B), AutoTokenizer.from_pretrained(f"{SMALL}-Instruct")
        )
        for name in options.only or RUNS:
            recipe, *settings = RUNS[name]
            where = [f"model.name={model}", f"dataset.path={getattr(options, recipe)}", f"output_dir={name}"]
            report = on_standin(recipe, *where, *COMMON, *settings, *options.overrides, has_values=False)
            step, off = report["step"], report["summary"]["fast_path"]["off"]
            launches, gb = sum(step["launches"].values()), sum(step["bytes"].values()) / 1e9
            waits, ours = sum(wait["times"] for wait in step["waits"]), len(own_waits_in_passes(step))
            print(f"{name:28}{launches:>9,}{gb:>10.1f}{waits:>7}{ours:>17}{step['tokens']:>8,}{step['passes']:>8}")
            met.append(not ours and (name != "sft" or (launches <= MOST_LAUNCHES and gb <= MOST_GB)))
            for part in off.keys() - {"FP8 matmuls"}:
                print(f"  without {part}: {off[part]}")
                met.append(False)
            if options.details:
                for op, size in sorted(step["bytes"].items(), key=lambda item: -item[1]):
                    print(f"  {op:26}{step['launches'][op]:>9,}{size / 1e9:>10.1f}")
                print(*(f"  {json.dumps(wait)}" for wait in step["waits"]), sep="\n")
    print(f"Targets: at most {MOST_LAUNCHES:,} launches and {MOST_GB} GB for sft, and no wait of ours in a pass.")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
