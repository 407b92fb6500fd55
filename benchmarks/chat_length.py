"""Does a message cost more to prepare in a long chat than in a short one, and a short row more than in `datasets.map`?

    python benchmarks/chat_length.py

Each figure is processor time over all processes, after the imports and with an empty cache. `map` applies the chat
template and tokenizes, and finds no labels. Exits with 1 if a target is missed.
"""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from recipes.data.readers.selection import SAMPLE_FOLDER

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGES, SHORT_ROWS, TRIES = 40_000, 100_000, 3
WORDS = re.findall(r"[A-Za-z]+[,.?]?", (SAMPLE_FOLDER / "examples.jsonl").read_text())


def said(chance: random.Random) -> str:
    return " ".join(chance.choices(WORDS, k=chance.randint(4, 12)))


def write_chats(path: Path, turns: int) -> Path:
    chance, roles = random.Random(0), ("user", "assistant") * (turns // 2)
    chats = ([{"role": role, "content": said(chance)} for role in roles] for _ in range(MESSAGES // turns))
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return path


def write_short_rows(path: Path) -> Path:
    chance = random.Random(0)
    rows = ({"prompt": said(chance), "completion": said(chance)} for _ in range(SHORT_ROWS))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def processor_time() -> float:
    return sum(os.times()[:4])


def ours(path: str, *overrides: str) -> float:
    import datasets  # noqa: F401
    from transformers import AutoTokenizer

    from recipes.config.compose import compose
    from recipes.data.prepare import prepare_data
    from recipes.data.row_kinds import COMPLETIONS
    from recipes.models.base_model import resolve_model

    config = compose("sft", [f"model.name={MODEL}", f"dataset.path={path}", *overrides])
    model, _ = resolve_model(config.model), AutoTokenizer.from_pretrained(MODEL)
    began = processor_time()
    prepare_data(config, model, {}, COMPLETIONS)
    return processor_time() - began


def plain_map(path: str) -> float:
    from datasets import load_dataset
    from transformers import AutoTokenizer

    def tokenized(row: dict[str, str]) -> dict[str, list[int]]:
        chat = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
        return {"input_ids": tokenizer.apply_chat_template(chat)["input_ids"]}

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    began = processor_time()
    load_dataset("json", data_files=path, split="train").map(tokenized)
    return processor_time() - began


def measured(*arguments: object) -> float:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"HF_DATASETS_CACHE": cache, "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
        environment["TOKENIZERS_PARALLELISM"] = "false"
        printed = subprocess.check_output([sys.executable, __file__, *map(str, arguments)], env=environment)
    return float(printed.splitlines()[-1])


def least_of_each(*commands: tuple[object, ...]) -> list[float]:
    """They take turns, so that a slow spell of the machine meets all."""
    tries = [[measured(*command) for command in commands] for _ in range(TRIES)]
    return list(map(min, zip(*tries, strict=True)))


def main(folder: Path) -> int:
    met, files = [], [write_chats(folder / f"{turns}.jsonl", turns) for turns in (20, 200)]
    for template in ("null", "qwen3"):
        for limit in ("auto", "none"):
            settings = f"model.chat_template={template}", f"dataset.max_length={limit}"
            short, long = least_of_each(*(("ours", file, *settings) for file in files))
            print(f"{' '.join(settings)}: {short:.1f} s in chats of 20, {long:.1f} s of 200: {long / short:.2f}x")
            met.append(long <= 1.5 * short)
    rows = write_short_rows(folder / "short.jsonl")
    own, theirs = least_of_each(("ours", rows), ("map", rows))
    print(f"{SHORT_ROWS:,} short rows: {own:.1f} s, and {theirs:.1f} s in map: {own / theirs:.2f}x")
    return 0 if all(met) and own <= 1.3 * theirs else 1


if __name__ == "__main__":
    if sys.argv[1:]:
        print({"ours": ours, "map": plain_map}[sys.argv[1]](*sys.argv[2:]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            sys.exit(main(Path(scratch)))
