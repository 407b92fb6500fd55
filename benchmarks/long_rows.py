"""How long a row does QLoRA of Llama-3.1-8B take on one GPU, and is the plan right?

    python -m benchmarks.long_rows [TOKENS ...]

Each row trains for a step on the tests' stand-in for an RTX 4090, which counts the bytes of every tensor and computes
no values. It needs g++ and no GPU.
"""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.shapes import config_of
from recipes.plan import plan
from tests.support.standin import on_standin
from tests.support.standin.hollow import write_hollow_model
from tests.support.tiny import make_tokenizer, write_rows

RUN = ["model.name=model", "dataset.path=rows.jsonl", "hardware=rtx4090", "quantization=nf4", "dataset.eval_fraction=0"]
RUN += ["train.batch_size=1", "train.max_steps=2", "train.save_strategy=no", "fresh=true", "force=true"]


def main() -> None:
    os.environ["TRITON_INTERPRET"] = "1"  # for the runs
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_hollow_model(Path("model"), config_of("llama-8b", max_position_embeddings=2**20), make_tokenizer())
        for tokens in map(int, sys.argv[1:] or ["40000", "80000", "130000"]):
            write_rows(Path("rows.jsonl"), [{"prompt": "go", "completion": "red " * (tokens - 32)}])
            run = [*RUN, f"dataset.max_length={tokens}"]
            planned = plan({"recipe": "sft", "json": "true"}, run)
            summary = on_standin("sft", *run, has_values=False)["summary"]
            peak, tiles = summary["ranks"][0]["peak_memory_gib"], "tiled MLP" in summary["fast_path"]["on"]
            print(
                f"{planned['tokens_per_pass']:,} tokens, MLPs {'in tiles' if tiles else 'whole'}: tensors peak at "
                f"{peak:.2f} GiB, planned {summary['predicted_peak_memory_gib']:.2f}; "
                f"{planned['host_gib']:.0f} GiB of host memory; the longest row would be {planned['longest_row']:,}"
            )


if __name__ == "__main__":
    main()
