"""Trains and exports a tiny model of every causal and image-text class in the installed transformers.

Usage: python benchmarks/families.py [FAMILY ...]
"""

import contextlib
import multiprocessing
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from transformers.models.auto import modeling_auto

import tests.support.preloaded  # noqa: F401
from recipes import UserError
from recipes.core.errors import first_line
from recipes.terminal.console import STDERR, STDOUT, divert_to_log
from tests.support.commands import answer
from tests.support.families import make_published, published_class
from tests.support.runs import train_here
from tests.support.tiny import EXAMPLES, write_rows

SECONDS = 120


def outcome(family: str) -> tuple[str, str]:
    from transformers import AutoConfig

    try:
        base = make_published(Path("base"), family)
        published_class(AutoConfig.from_pretrained(base)).from_pretrained(base)(
            input_ids=torch.arange(4, 24)[None], use_cache=False
        )
    except Exception as error:
        return "not built", first_line(error)
    try:
        rows = write_rows(Path("rows.jsonl"), EXAMPLES[:4])
        run = train_here(
            "sft", f"model.name={base}", f"dataset.path={rows}", "dataset.eval_fraction=0", "output_dir=run"
        )
    except Exception as error:
        return "refused" if isinstance(error, UserError) else "failed", first_line(error)
    try:
        answer("export", "run=run", "precision=fp32")
    except Exception as error:
        return "not exported", str(error).strip().splitlines()[-1]
    return "works", ", ".join(run.summary["fast_path"]["on"])


def tried(family: str) -> tuple[str, str]:
    quietly = divert_to_log(Path(os.devnull), STDOUT, STDERR, speaks=False)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), quietly:
        return outcome(family)


def main() -> None:
    known = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
    counts = Counter[str]()
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        for family, result in [(one, pool.apply_async(tried, [one])) for one in sys.argv[1:] or sorted(known)]:
            try:
                status, detail = result.get(SECONDS)
            except multiprocessing.TimeoutError:
                status, detail = "failed", f"no answer in {SECONDS} s"
            counts[status] += 1
            print(f"{family:32}{status:14}{detail[:160]}", flush=True)
    built = counts.total() - counts["not built"]
    print(f"{dict(counts)}\nOf the {built} that could be built, {counts['works'] / built:.0%} train and export.")


if __name__ == "__main__":
    main()
