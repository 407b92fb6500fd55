"""Does a real model learn from a real file? Trains SmolLM2-135M-Instruct with LoRA, and checks the held-out scores.

    python benchmarks/learning.py sft instructions.json
    python benchmarks/learning.py dpo preferences.json

docs/benchmarks.md says where the two files come from. Exits with 1 if a target is missed.
"""

import argparse
import json
import math
import sys
import tempfile
from pathlib import Path

import recipes

LEARNING_RATES = {"sft": 2e-4, "dpo": 1e-4}


def targets(recipe: str, summary: dict, first_loss: float) -> list[tuple[str, bool]]:
    before, after = summary["eval_before"], summary["eval_after"]
    if recipe == "sft":
        fall = 1 - after["loss"] / before["loss"]
        return [
            (f"held-out loss {before['loss']:.3f} -> {after['loss']:.3f}, down {fall:.1%}; target 15%", fall >= 0.15)
        ]
    return [
        (f"first loss {first_loss:.4f}; target ln 2", math.isclose(first_loss, math.log(2), abs_tol=5e-4)),
        (f"held-out reward accuracy {after['reward_accuracy']:.3f}; target 0.70", after["reward_accuracy"] >= 0.70),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", choices=LEARNING_RATES)
    parser.add_argument("file")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        settings = ["train.max_steps=60", "train.batch_size=8", f"train.learning_rate={LEARNING_RATES[options.recipe]}"]
        summary = recipes.train(
            options.recipe, [f"dataset.path={options.file}", f"output_dir={folder}", *settings, *options.overrides]
        )
        steps = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        first_loss = next(step["loss"] for step in steps if "loss" in step)
    results = targets(options.recipe, summary, first_loss)
    print(f"\n{summary['data']['held_out_rows']} held-out rows, {summary['tokens_per_second']:.0f} tokens/s")
    for line, met in results:
        print(f"{'met' if met else 'MISSED'}: {line}")
    return 0 if all(met for _, met in results) else 1


if __name__ == "__main__":
    sys.exit(main())
