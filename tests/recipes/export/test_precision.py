"""An export's default precision keeps what the run changed."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.commands import answer
from tests.support.runs import train_here
from tests.support.tiny import make_model

pytestmark = pytest.mark.quick


def change_in(export):
    base, merged = (load_file(Path(folder, "model.safetensors")) for folder in ("base", export))
    return torch.cat([(merged[name].float() - base[name].float()).flatten() for name in sorted(base)])


@pytest.mark.parametrize(
    ("adapter", "rate", "expected"),
    [("lora", 5e-6, "fp32"), ("none", 5e-7, "fp32"), ("lora", 2e-4, "fp16"), ("lora", 1e-2, "bf16")],
)
def test_the_default_precision_keeps_the_update(small_run, adapter, rate, expected):
    base = make_model(Path("base"), dtype="bfloat16")
    settings = [f"model.name={base}", "precision=bf16", f"adapter={adapter}", f"train.learning_rate={rate}"]
    train_here("dpo", *small_run["dpo"], *settings, "train.loss_type=[sigmoid,sft]", "output_dir=run")
    report = answer("export", "run=run", "to=usual")
    answer("export", "run=run", "to=exact", "precision=fp32")
    in_bf16 = answer("export", "run=run", "to=rounded", "precision=bf16")

    exact = change_in("exact")
    kept, kept_in_bf16 = (float(change_in(name) @ exact / (exact @ exact)) for name in ("usual", "rounded"))
    assert report["precision"] == expected
    assert kept > 0.9
    assert (kept_in_bf16 > 0.9) == (expected == "bf16")
    assert in_bf16["share_kept"] == pytest.approx(min(kept_in_bf16, 1), abs=0.1)
