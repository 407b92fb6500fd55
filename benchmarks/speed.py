"""How fast is `speed=auto`, beside `speed=off` and Unsloth?

    python benchmarks/speed.py sft alpaca_en_demo.json [OVERRIDE ...]
    python benchmarks/speed.py dpo dpo_en_demo.json --unsloth 'other/bin/python'

Each line is a new process that runs the real command, with cold caches for data and kernels. docs/benchmarks.md has the
method. Exits with 1 if a target is missed or could not be judged, or if a part of the fast path is off; and with 2 if
the peer that was asked for cannot run.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

from recipes.planning.machine import inspect_machine
from recipes.planning.precision import ADA
from recipes.system.cpu import this_cpu

HERE = Path(__file__).resolve().parent
SMALL = "HuggingFaceTB/SmolLM2-135M"
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}


@dataclass
class Figures:
    first_epoch: float  # tokens a second
    last_epoch: float
    peak_gib: float
    first_step: float  # seconds from the start of the process
    total: float


class Bench:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.folder, self.met = options, folder, []
        self._tokens = 0  # of the whole run: real ones, with a pair's prompt on both sides

    def ours(self, name: str, *overrides: str, cap: int = 0) -> Figures | None:
        if self.options.only and name not in self.options.only:
            return None
        common = ["dataset.eval_fraction=0", "+plugins.clock._target_=probes.Clocked", "devices=1", "output_dir=run"]
        command = [sys.executable, "-m", f"recipes.{self.options.recipe}", *common, *overrides, *self.options.overrides]
        return self._timed(name, command, cap)

    def unsloth(self, *arguments: object, cap: int = 0) -> Figures | None:
        if not (self.options.unsloth and self._tokens):
            return None
        command = [*shlex.split(self.options.unsloth), HERE / "unsloth_peer.py", self.options.recipe, *arguments]
        return self._timed(f"Unsloth, batch {arguments[-2]}, {arguments[-1]}", list(map(str, command)), cap)

    def compare(self, figure: str, ours: Figures | None, other: Figures | None, low=0.0, high=float("inf")) -> None:
        if ours and other:
            ratio = getattr(ours, figure) / getattr(other, figure)
            print(f"  {figure}: {ratio:.2f}x; target {f'at least {low}' if low else f'at most {high}'}x")
            self.met.append(low <= ratio <= high)
        elif ours:
            print(f"  {figure}: nothing to compare with, so its target is not met")
            self.met.append(False)

    def _timed(self, name: str, command: list[str], cap: int) -> Figures | None:
        scratch = Path(tempfile.mkdtemp(dir=self.folder))
        caches = dict.fromkeys(("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "HF_DATASETS_CACHE"), str(scratch))
        path = os.pathsep.join(filter(None, [str(HERE), str(HERE.parent), os.environ.get("PYTHONPATH")]))
        environment = {
            "PYTHONPATH": path,
            "CLOCK_FILE": "clock.json",
            "CLOCK_CAP_GIB": str(cap),
            "USE_HUB_KERNELS": "NO",
        }
        began = time.time()
        done = subprocess.run(
            command, cwd=scratch, env=os.environ | caches | environment, capture_output=True, text=True
        )
        total = time.time() - began
        if done.returncode:
            print(f"{name} failed:\n{done.stdout[-1000:]}{done.stderr[-2000:]}")
            self.met.append(False)
            return None
        if (metrics := scratch / "run" / "metrics.jsonl").exists():
            self._tokens = max(json.loads(line).get("num_tokens", 0) for line in metrics.read_text().splitlines())
        seen = json.loads((scratch / "clock.json").read_text())
        speeds = [self._tokens / len(seen["epoch_seconds"]) / seconds for seconds in seen["epoch_seconds"]]
        figures = Figures(speeds[0], speeds[-1], seen["peak_gib"], seen["first_step_at"] - began, total)
        print(
            f"{name:32}{speeds[0]:>10,.0f}{speeds[-1]:>10,.0f}{figures.peak_gib:>8.1f}{figures.first_step:>12.1f}{total:>9.1f}"
        )
        for line in done.stdout.splitlines():
            if line.startswith(("Fast path", "  without")):
                print(f"  {line}")
                self.met.append(line.startswith("Fast path"))
        return figures


def on_cpu(bench: Bench) -> None:
    run = [
        f"model.name={SMALL}",
        f"dataset.path={bench.options.file.resolve()}",
        "train.batch_size=8",
        "train.max_steps=5",
    ]
    ours, plain = bench.ours("auto", *run), bench.ours("off", *run, "speed=off")
    if plain:  # --only may leave either out
        bench.compare("first_epoch", ours, plain, low=2.5)
    if this_cpu().has_bf16 and (half := bench.ours("bf16", *run, "precision=bf16")) and ours:
        bench.compare("first_epoch", half, ours, low=1.3)


def on_gpu(bench: Bench) -> None:
    model, is_sft = bench.options.model or bench.folder / "model", bench.options.recipe == "sft"
    if not (model / "config.json").exists():  # in a process of its own, which leaves the GPU empty
        code = "import sys, speed; speed.write_model(*sys.argv[1:])"
        subprocess.run([sys.executable, "-c", code, model.resolve(), bench.options.tokenizer], cwd=HERE, check=True)
    model = model.resolve()
    rows = write_rows(bench.options.file, bench.folder / "rows.jsonl", model, is_sft=is_sft)
    run = [f"model.name={model}", f"dataset.path={rows}", "quantization=nf4", "model.chat_template=bare"]
    run += ["train.num_train_epochs=2", f"train.batch_size={46 if is_sft else 8}"]
    ours = bench.ours("auto", *run)
    bench.ours("off", *run, "speed=off")
    if is_sft:
        peer = bench.unsloth(model, rows, 4, "none")
        bench.compare("last_epoch", ours, peer, low=1.1)
        bench.compare("peak_gib", ours, peer, high=1.2)
        bench.compare("first_step", ours, peer, high=1.0)
        if inspect_machine().gpus[0].capability >= ADA:
            bench.compare("last_epoch", bench.ours("fp8", *run, "precision=fp8"), peer, low=1.35)
        capped = bench.ours("capped", *run, cap=10)
        bench.compare("last_epoch", capped, bench.unsloth(model, rows, 4, "checkpointing", cap=10), low=1.0)
    else:
        peers = filter(None, [bench.unsloth(model, rows, 2, "none"), bench.unsloth(model, rows, 4, "checkpointing")])
        best = max(peers, key=lambda peer: peer.last_epoch, default=None)
        # Our first epoch pays for the reference, and theirs for compiling, so it meets their last.
        bench.compare("first_epoch", ours, best and replace(best, first_epoch=best.last_epoch), low=2.0)


def write_model(folder: str, tokenizer: str) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA_8B), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer, pad_token="<|endoftext|>").save_pretrained(folder)


def write_rows(source: Path, target: Path, model: Path, *, is_sft: bool) -> Path:
    """As plain text, so that no chat template differs between the contenders."""
    from transformers import AutoTokenizer

    tokenizer, rows = AutoTokenizer.from_pretrained(model), []
    for row in json.loads(source.read_text(encoding="utf-8"))[: 640 if is_sft else 64]:
        if is_sft:
            rows.append(
                {"text": "\n".join(row[key] for key in ("instruction", "input", "output")) + tokenizer.eos_token}
            )
            continue
        pair = {"prompt": "".join(f"{turn['value']}\n" for turn in row["conversations"])}
        pair |= {side: row[side]["value"] for side in ("chosen", "rejected")}
        prompt, *sides = (len(tokenizer.tokenize(text)) for text in pair.values())
        rows += [pair] * (prompt + max(sides) + 2 <= 2048)
    target.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return target


def has_unsloth(python: str) -> bool:
    question = "import importlib.util, sys; sys.exit(importlib.util.find_spec('unsloth') is None)"
    try:
        return subprocess.run([*shlex.split(python), "-c", question], capture_output=True).returncode == 0
    except OSError:
        return False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", choices=["sft", "dpo"])
    parser.add_argument("file", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--unsloth", help="the command of a Python that has it; by default this one, if it does")
    parser.add_argument(
        "--only", action="append", choices=["auto", "off", "bf16", "fp8", "capped"], help="of our own runs"
    )
    parser.add_argument("--model", type=Path, help="where the 8B-shaped model is, or is to be kept")
    parser.add_argument("--tokenizer", default=f"{SMALL}-Instruct", help="a hub id or an absolute path")
    options, has_gpu = parser.parse_intermixed_args(), bool(inspect_machine().gpus)
    if options.unsloth is None:
        options.unsloth = here if has_gpu and has_unsloth(here := shlex.quote(sys.executable)) else None
    elif not has_unsloth(options.unsloth):
        parser.error(f"--unsloth {options.unsloth!r} is not a Python that has Unsloth")
    elif not has_gpu:
        parser.error("--unsloth needs a GPU, and none was found")
    print(f"{'':32}{'tokens/s by epoch':>20}{'peak':>8}{'first step':>12}{'total':>9}")
    print(f"{'':32}{'first':>10}{'last':>10}{'GiB':>8}{'s':>12}{'s':>9}")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(options, Path(folder))
        (on_gpu if has_gpu else on_cpu)(bench)
    return 0 if bench.met and all(bench.met) else 1


if __name__ == "__main__":
    sys.exit(main())
