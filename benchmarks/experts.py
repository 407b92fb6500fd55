"""Does Qwen3-30B-A3B train in NF4 on 24 GB, and what did the plan say?

    python -m benchmarks.experts [OVERRIDE ...]

The whole model trains for two steps on the tests' stand-in for an RTX 4090, which counts the bytes of every tensor and
computes no values. It needs g++ and no GPU.
"""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

import yaml

from recipes.config.presets import CONF
from recipes.plan import plan
from tests.support.standin import on_standin
from tests.support.standin.hollow import write_hollow_model
from tests.support.tiny import make_tokenizer, words, write_rows

RUN = ["model.name=model", "dataset.path=rows.jsonl", "hardware=rtx4090", "quantization=nf4", "dataset.eval_fraction=0"]
RUN += ["train.batch_size=1", "train.max_steps=2", "train.save_strategy=no", "fresh=true", "force=true"]
ADAPTERS = {"the attention": "[q_proj,k_proj,v_proj,o_proj]", "all-linear": "all-linear"}


def main() -> None:
    from transformers import AutoConfig

    os.environ["TRITON_INTERPRET"] = "1"  # for the runs
    shape = yaml.safe_load((CONF / "model" / "qwen3_30b_a3b.yaml").read_text())["shape"]
    del shape["name"]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_hollow_model(Path("model"), AutoConfig.for_model(**shape), make_tokenizer())
        write_rows(Path("rows.jsonl"), [{"prompt": f"{n}", "completion": words(n, 2100)} for n in range(2)])
        for name, targets in ADAPTERS.items():
            run = [*RUN, f"adapter.target_modules={targets}", *sys.argv[1:]]
            planned = plan({"recipe": "sft", "json": "true"}, run)
            summary = on_standin("sft", *run, has_values=False)["summary"]
            (rank,) = summary["ranks"]
            held = rank["memory_gib"][rank["device"]]
            print(f"LoRA on {name}: the plan says that it {'fits' if planned['fits'] else 'does not fit'}")
            print(f"  weights  {held['adapted']:.2f} GiB, planned {planned['memory_gib']['weights']:.2f}")
            print(f"  loaded   {held['loaded'] * 2**30 / (2 * planned['parameters']):.3f}x the bytes in 16 bits")
            print(f"  peak     {rank['peak_memory_gib']:.2f} GiB, planned {summary['predicted_peak_memory_gib']:.2f}")


if __name__ == "__main__":
    main()
