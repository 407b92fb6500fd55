"""KTO, distillation and GRPO on a real model: do they learn, and how fast beside a bare TRL script?

    python benchmarks/unpaired.py learning preferences.json
    python benchmarks/unpaired.py speed preferences.json

A recipe's name after those runs only that one. Exits with 1 if a target is missed.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from commands import check_targets, tunewright

STUDENT, TEACHER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
LEARNS = {
    "kto": ["train.max_steps=40", "train.learning_rate=1e-4", "dataset.eval_rows=120"],
    "distill": ["train.max_steps=50", "train.learning_rate=5e-4", f"teacher.name={TEACHER}"],
    "grpo": ["train.max_steps=16", "train.learning_rate=3e-4", "rewards=[length:12]", "train.batch_size=4"],
}
STEPS, ROWS, REPLY, GROUP = 3, 8, 24, 4
TIMES = {"kto": 2, "distill": 1, "grpo": 1}


def write_rows(pairs, recipe):
    """As chats, which TRL reads as we do."""
    rows = []
    for pair in pairs:
        prompt = [{"role": "user", "content": "\n\n".join(filter(None, [pair["instruction"], pair["input"]]))}]
        sides = {True: pair["chosen"], False: pair["rejected"]} if recipe == "kto" else {}
        replies = (
            {"completion": [{"role": "assistant", "content": text}], "label": good} for good, text in sides.items()
        )
        rows += [{"prompt": prompt, **reply} for reply in replies] or [{"prompt": prompt}]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def learning(recipe, file):
    data = [f"dataset.path={file}"]
    if recipe == "grpo":
        write_rows(json.loads(file.read_text()), recipe)
        data = ["dataset.path=rows.jsonl", "dataset.eval_rows=32", "train.max_completion_length=48"]
    began = time.monotonic()
    print(tunewright(recipe, *data, "train.batch_size=8", *LEARNS[recipe], f"output_dir={recipe}"))
    yield f"{recipe} takes {(minutes := (time.monotonic() - began) / 60):.1f} minutes; target 20", minutes <= 20
    summary = json.loads(Path(recipe, "summary.json").read_text())
    before, after = (summary[when]["loss"] for when in ("eval_before", "eval_after"))
    if recipe == "kto":
        found = json.loads(tunewright("evaluate", "run=kto", "generate=0", "json=true"))["metrics"]["ranking_accuracy"]
        yield f"good rows rank above bad: {found['tuned']}; target above 0.5", found["tuned"]["low"] > 0.5
    elif recipe == "distill":
        yield f"the KL goes from {before:.4f} to {after:.4f}; target 20% less", after <= 0.8 * before
    else:
        yield f"the reward goes from {-before:.3f} to {-after:.3f}; target 0.3 more", before - after >= 0.3


def speed(recipe, file):
    write_rows(json.loads(file.read_text())[: STEPS * ROWS // (2 if recipe == "kto" else 1)], recipe)
    replies = [f"train.max_completion_length={REPLY}"]
    own = {
        "kto": [],
        "distill": [f"teacher.name={TEACHER}", *replies],
        "grpo": [
            "rewards=[length:12]",
            f"train.num_generations={GROUP}",
            "train.mask_truncated_completions=false",
            *replies,
        ],
    }
    settings = ["dataset.path=rows.jsonl", "dataset.eval_fraction=0", f"train.batch_size={ROWS}", *own[recipe]]
    seconds = []
    for line in (
        ["-m", f"recipes.{recipe}", *settings, "+plugins.clock._target_=probes.Clocked"],
        [__file__, "bare", recipe],
    ):
        subprocess.run([sys.executable, *line], check=True, capture_output=True)
        seconds.append(sum(json.loads(Path("clock.json").read_text())["epoch_seconds"]))
    ours, bare = seconds
    yield (
        f"{recipe}: {ours:.1f} s, and TRL {bare:.1f} s: {bare / ours:.1f}x; target {TIMES[recipe]}x",
        bare >= TIMES[recipe] * ours,
    )


def bare(recipe):
    """TRL's defaults, with our adapter and in fp32."""
    import trl
    from clock import Clock
    from datasets import load_dataset
    from peft import LoraConfig

    def length(completion_ids, **_):
        return [min(1, 12 / len(ids)) for ids in completion_ids]

    settings = {"per_device_train_batch_size": ROWS, "max_steps": STEPS, "bf16": False, "save_strategy": "no"}
    settings |= {"model_init_kwargs": {"dtype": "float32"}} | (
        {} if recipe == "kto" else {"max_completion_length": REPLY}
    )
    given = {"train_dataset": load_dataset("json", data_files="rows.jsonl")["train"], "callbacks": [Clock()]}
    given["peft_config"] = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    if recipe == "kto":
        trl.KTOTrainer(STUDENT, args=trl.KTOConfig(**settings), **given).train()
    elif recipe == "distill":
        args = trl.DistillationConfig(**settings, teacher_model_init_kwargs={"dtype": "float32"})
        trl.DistillationTrainer(STUDENT, TEACHER, args, **given).train()
    else:
        args = trl.GRPOConfig(**settings, num_generations=GROUP, gradient_accumulation_steps=GROUP)
        trl.GRPOTrainer(STUDENT, length, args, **given).train()


def main():
    if sys.argv[1] == "bare":
        return bare(sys.argv[2])
    part, file = globals()[sys.argv[1]], Path(sys.argv[2]).resolve()
    paths = [str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")]
    os.environ.update(CLOCK_FILE="clock.json", PYTHONPATH=os.pathsep.join(paths))
    return check_targets(result for recipe in sys.argv[3:] or LEARNS for result in part(recipe, file))


if __name__ == "__main__":
    sys.exit(main())
