"""Does the fast path round worse than `speed=off`, at a real model's size? A part of borrowed_gpu.py.

One step of plain SGD leaves the gradients in the adapter's B matrices, which start at zero.
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
from bench import Bench, NoResult
from safetensors.numpy import load_file

_ONE_STEP = ["train.optim=sgd", "train.learning_rate=0.01", "train.max_grad_norm=0", "train.max_steps=1"]
_ONE_STEP += ["train.batch_size=8", "dataset.max_rows=8", "dataset.eval_fraction=0", "train.save_strategy=no"]
_WAYS = ("speed=off precision=fp32", "speed=off precision=bf16", "speed=auto precision=bf16")
_MOST_TIMES = 2
_LEAST_ERROR = 1e-4  # a loss is one number, so that of `speed=off` may be right by chance


def against_fp32(bench: Bench, file: Path) -> None:
    try:
        model = bench.model("qwen3-0.6b")
        with ThreadPoolExecutor(len(_WAYS)) as pool:
            exact, plain, fast = pool.map(lambda way: _one_step(bench, model, file, way), _WAYS)
    except NoResult as reason:
        bench.table("Rounding", "")
        bench.failed("one step of the 0.6B", reason)
        return
    bench.table("The 0.6B's error in bf16, against fp32", "`speed=off`", "`speed=auto`", "Target: at most twice")
    for name, expected in exact.items():
        off, auto = (numpy.linalg.norm(way[name] - expected) / numpy.linalg.norm(expected) for way in (plain, fast))
        bench.row(name, f"{off:.3%}", f"{auto:.3%}", bench.judged(auto <= _MOST_TIMES * max(off, _LEAST_ERROR)))


def _one_step(bench: Bench, model: Path, file: Path, way: str) -> dict[str, numpy.ndarray]:
    where = [f"model.name={model}", f"dataset.path={file}", "devices=1", "output_dir=run"]
    done = bench.tunewright("sft", *where, *_ONE_STEP, *way.split())
    weights = load_file(done.folder / "run" / "model" / "adapter_model.safetensors")
    gradients = numpy.concatenate([weights[name].ravel() for name in sorted(weights) if "lora_B" in name])
    return {"the loss": numpy.array([done.read("run/summary.json")["train_loss"]]), "the gradients": gradients}
