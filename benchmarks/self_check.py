"""Does the start-up check keep a correct fast path on a real model in bf16 and FP8, and refuse a faulty one?

    python -m benchmarks.self_check alpaca_en_demo.json dpo_en_demo.json [--rows 20] [--model NAME]

Each run begins with another row of the files, and ends once its check has. Exits with 1 on a wrong verdict.
"""

import argparse
import contextlib
import io
import json
import os
import sys
import tempfile
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"  # for the kernels, which a CPU does not get by itself
os.environ["CUDA_VISIBLE_DEVICES"] = ""

from recipes import Plugin, RunError
from tests.support.fast import also
from tests.support.faults import FAULTS
from tests.support.runs import train_here

APPLY = ["padding-free", "attention by row", "shared prompts", "fused LoRA"]
RUNS = {"SFT": ("sft",), "SFT, packed": ("sft", "train.packing=true"), "DPO": ("dpo",)}


class Checked(RunError):
    pass


class UntilChecked(Plugin):
    def attach(self, trainer, run):
        def stop():
            raise Checked(trainer.fast_path.report())

        trainer.when_ready.append(stop)


def verdict(recipe: str, *overrides: str, rows: list) -> dict:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        Path(folder, "rows.json").write_text(json.dumps(rows))
        where = [f"dataset.path={folder}/rows.json", f"output_dir={folder}/run", "dataset.eval_fraction=0"]
        try:
            train_here(recipe, *where, *overrides, "force=true", plugins=[UntilChecked()])
        except Checked as done:
            return done.args[0]
    raise AssertionError("the check did not run")


def with_window(model: str, folder: str) -> str:
    """The same weights as a Mistral, with a window as long as real ones are."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    loaded = AutoModelForCausalLM.from_pretrained(model)
    loaded.save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    changes = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 1024}
    Path(folder, "config.json").write_text(json.dumps(loaded.config.to_dict() | changes))
    return folder


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sft", type=Path)
    parser.add_argument("dpo", type=Path)
    parser.add_argument("--rows", type=int, default=20)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="of the Llama family")
    options, met = parser.parse_args(), []
    files = {recipe: json.loads(getattr(options, recipe).read_bytes()) for recipe in ("sft", "dpo")}
    for precision, parts in (("bf16", APPLY), ("fp8", [*APPLY, "FP8 matmuls"])):
        for name, (recipe, *more) in RUNS.items():
            run = [recipe, *more, f"model.name={options.model}", f"precision={precision}"]
            kept = [verdict(*run, rows=files[recipe][row : row + 2])["on"] == parts for row in range(options.rows)]
            print(f"{name} in {precision}: every part is kept for {sum(kept)} of {len(kept)} first rows", flush=True)
            met += kept
    with tempfile.TemporaryDirectory() as folder:
        run = ["sft", f"model.name={with_window(options.model, folder)}", "precision=bf16"]
        met.append(verdict(*run, *also("KERNELS"), rows=files["sft"][:2])["on"] == [*APPLY, "Triton kernels"])
        print(f"With a window and the kernels, every part is {'kept' if met[-1] else 'NOT kept'}")
        for name, (part, planted) in FAULTS.items():
            with planted():
                off = verdict(*run, *also(*["KERNELS"] * (part.name == "KERNELS")), rows=files["sft"][:2])["off"]
            met.append(part in off)
            print(f"{name}: {f'without {part}: {off[part]}' if met[-1] else 'NOT CAUGHT'}", flush=True)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
