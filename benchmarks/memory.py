"""How close is the plan to the measured peak, and how soon does it answer?

    python benchmarks/memory.py

The first part needs a GPU of 24 GB or more. Each setting runs under a cap of just what the plan says that it needs.
Exits with 1 if a target is missed.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from recipes.planning.machine import inspect_machine

HERE = Path(__file__).resolve().parent
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 12, "num_key_value_heads": 8}
SETTINGS = [  # the recipe, the longest row, and overrides
    ("sft", 256, "quantization=nf4"),
    ("sft", 2048, "quantization=nf4"),
    ("sft", 2048, "quantization=nf4 speed=off"),
    ("sft", 2048, "train.activation_checkpointing=true"),
    ("sft", 256, "speed=off train.activation_checkpointing=false"),
    ("sft", 1024, "adapter=none train.micro_batch_size=4"),
    ("dpo", 2048, "quantization=nf4"),
    ("dpo", 256, "adapter=lora"),
    ("dpo", 1024, "adapter=none train.micro_batch_size=2 train.activation_checkpointing=true"),
]


def write_model(folder: Path) -> None:
    import torch
    from tokenizers import Tokenizer, models
    from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

    AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA_1B), dtype=torch.bfloat16).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({"?": 0, "a": 1, "</s>": 2}, unk_token="?"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained(folder)


def write_rows(path: Path, recipe: str, longest: int) -> None:
    chance, columns = (
        random.Random(0),
        ["input_ids"] if recipe == "sft" else ["prompt_ids", "chosen_ids", "rejected_ids"],
    )
    most = longest if recipe == "sft" else longest // 2
    rows = (
        {name: chance.choices(range(3, 32000), k=chance.randint(most // 2, most)) for name in columns}
        for _ in range(48)
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def peaks(folder: Path) -> list[bool]:
    write_model(folder / "model")
    met = []
    for number, (recipe, longest, overrides) in enumerate(SETTINGS):
        write_rows(folder / "rows.jsonl", recipe, longest)
        run = ["model.name=model", "dataset.path=rows.jsonl", "devices=1", "train.save_strategy=no", *overrides.split()]
        plan = [sys.executable, "-m", "recipes.plan", f"recipe={recipe}", "json=true", *run]
        cap = json.loads(subprocess.check_output(plan, cwd=folder))["memory_gib"]["total"] - 0.6  # less the context
        train = [
            sys.executable,
            "-m",
            f"recipes.{recipe}",
            *run,
            f"output_dir={number}",
            "+plugins.c._target_=probes.Capped",
        ]
        path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path, "CLOCK_CAP_GIB": str(cap)}
        done = subprocess.run(train, cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode or "ran out of memory" in done.stdout:
            print(f"{recipe} {longest} {overrides}: failed or stepped down under {cap:.1f} GiB\n{done.stderr[-1000:]}")
            met.append(False)
            continue
        summary = json.loads((folder / str(number) / "summary.json").read_text())
        predicted, measured = summary["predicted_peak_memory_gib"], summary["ranks"][0]["peak_memory_gib"]
        print(
            f"{recipe} {longest} {overrides}: {predicted:.2f} GiB for {measured:.2f}, {predicted / measured - 1:+.0%}"
        )
        met.append(abs(predicted / measured - 1) <= 0.1)
    return met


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
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if all([*answers(), *(peaks(Path(scratch)) if inspect_machine().gpus else ())]) else 1)
