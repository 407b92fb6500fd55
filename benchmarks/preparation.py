"""How does data preparation grow from 100,000 rows to 1,000,000, and how does it compare with TRL's own?

    python benchmarks/preparation.py

Each figure is from a new process with an empty cache, timed after its imports. Linux only, for the memory figure.
Exits with 1 if a target is missed.
"""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from recipes.data.readers.selection import SAMPLE_FOLDER

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FEW, MANY = 100_000, 1_000_000


def write_rows(path: Path, count: int, *, as_chats: bool) -> Path:
    """Random words of the bundled sample: 15 in a question and 50 in a reply, on average. A chat has 1 to 3 of each."""
    words, chance = re.findall(r"[A-Za-z]+[,.?]?", (SAMPLE_FOLDER / "examples.jsonl").read_text()), random.Random(0)

    def said(role: str, mean: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(chance.choices(words, k=chance.randint(mean // 2, mean * 3 // 2)))}

    with path.open("w") as file:
        for _ in range(count):
            turns = [(said("user", 15), said("assistant", 50)) for _ in range(chance.randint(1, 3) if as_chats else 1)]
            messages = [message for turn in turns for message in turn]
            row = {"messages": messages} if as_chats else {"prompt": messages[:1], "completion": messages[1:]}
            file.write(json.dumps(row) + "\n")
    return path


def ours(path: str, model_name: str = MODEL) -> float:
    import trl.trainer.sft_trainer  # noqa: F401 (both sides begin with the same libraries loaded)

    from recipes.config.compose import compose
    from recipes.data.prepare import prepare_data
    from recipes.data.row_kinds import COMPLETIONS
    from recipes.models.base_model import resolve_model

    config = compose("sft", [f"model.name={model_name}", f"dataset.path={path}"])
    model = resolve_model(config.model)
    began = time.perf_counter()
    prepare_data(config, model, {}, COMPLETIONS)
    return time.perf_counter() - began


def theirs(path: str, processes: str) -> float:
    from datasets import load_dataset
    from transformers import AutoModelForCausalLM
    from trl import SFTConfig, SFTTrainer

    model = AutoModelForCausalLM.from_pretrained(MODEL)
    options = {"assistant_only_loss": "chats" in path, "dataset_num_proc": int(processes) or None}
    arguments = SFTConfig(str(Path(path).parent), use_cpu=True, bf16=False, max_length=2048, **options)
    began = time.perf_counter()
    SFTTrainer(model, arguments, train_dataset=load_dataset("json", data_files=path, split="train"))
    return time.perf_counter() - began


def measure(cache: Path, *arguments: object, every: float = 0.2) -> tuple[float, float]:
    """Seconds, and the peak in MiB of the memory that no file backs, over the process and its workers."""
    command, peak = [sys.executable, __file__, *map(str, arguments)], 0
    environment = os.environ | {"HF_DATASETS_CACHE": str(cache), "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
    with psutil.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            with suppress(OSError, TypeError, psutil.Error):  # one has just ended
                maps = (Path(f"/proc/{one.pid}/smaps_rollup").read_text() for one in (process, *process.children()))
                peak = max(peak, sum(int(re.search(r"Pss_Anon: +(\d+)", text)[1]) for text in maps))
            time.sleep(every)
        return float(process.stdout.read().splitlines()[-1]), peak / 1024


def main(folder: Path) -> int:
    met, few = [], {}
    for shape in ("exchanges", "chats"):
        rows = write_rows(folder / f"{shape}.jsonl", FEW, as_chats=shape == "chats")
        few[shape] = seconds, _ = measure(folder / "ours", "ours", rows)
        alone, on_all = (measure(folder / f"trl{n}", "theirs", rows, n)[0] for n in (0, len(os.sched_getaffinity(0))))
        ratio = seconds / min(alone, on_all)
        print(f"{FEW:,} {shape}: {seconds:.1f} s; TRL {alone:.1f} s, or {on_all:.1f} s on all cores: {ratio:.2f}x")
        met.append(ratio <= 1)

    rows = write_rows(folder / "many.jsonl", MANY, as_chats=False)
    (seconds, memory), (few_seconds, few_memory) = measure(folder / "ours", "ours", rows), few["exchanges"]
    again = measure(folder / "ours", "ours", rows)[0]
    print(f"{MANY:,} exchanges: {seconds:.1f} s, {seconds / few_seconds:.1f}x; target 11x")
    print(f"memory: {few_memory:.0f} MiB, then {memory:.0f} MiB: {memory / few_memory:.2f}x; target 1.5x")
    print(f"a second run: {again:.2f} s; target 2 s")
    return 0 if all(met) and seconds <= 11 * few_seconds and memory < 1.5 * few_memory and again <= 2 else 1


if __name__ == "__main__":
    if sys.argv[1:]:
        print({"ours": ours, "theirs": theirs}[sys.argv[1]](*sys.argv[2:]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            sys.exit(main(Path(scratch)))
