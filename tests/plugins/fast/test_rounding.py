"""In 16 bits the fast path rounds differently from the plain one. It must not round much worse."""

from pathlib import Path

import pytest
import torch

from tests.support.fast import family_model
from tests.support.runs import PLAIN_SGD, Result, python, train_here


def assert_rounds_no_worse(train):
    """Assert that in bf16 the fast path is at most twice as far from an fp32 run as the plain path is.

    A single loss may be close by luck, so this compares all losses, and LoRA's B too. B starts at zero, so after plain
    SGD it is a sum of gradients.
    """

    def figures(name, *overrides):
        result = train(
            *PLAIN_SGD, "train.num_train_epochs=3", "train.learning_rate=2e-3", f"output_dir={name}", *overrides
        )
        gradients = [weight.flatten() for key, weight in sorted(result.weights.items()) if "lora_B" in key]
        return torch.tensor(result.losses), torch.cat(gradients)

    exact = figures("exact", "precision=fp32", "speed=off")
    plain = figures("plain", "precision=bf16", "speed=off")
    fast = figures("fast", "precision=bf16")
    for ours, theirs, right in zip(fast, plain, exact, strict=True):
        assert (ours - right).norm() <= 2 * (theirs - right).norm()


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("recipe", ["sft", "dpo"])
def test_on_a_cpu(recipe, small_run):
    assert_rounds_no_worse(lambda *overrides: train_here(recipe, *small_run[recipe], *overrides))


@pytest.mark.gpu
@pytest.mark.parametrize(("recipe", "family"), [("sft", "llama"), ("dpo", "llama"), ("dpo", "gemma3_text")])
def test_on_a_gpu(recipe, family, small_run, tmp_path, gpus):
    if gpus[0].capability < (8, 0):
        pytest.skip("no bf16")
    run = [*small_run[recipe], family_model(tmp_path, family), "quantization=nf4", "devices=1"]
    said = []

    def train(*overrides):
        said.append(python("-m", f"recipes.{recipe}", *run, *overrides).stdout)
        output_dir = next(override for override in overrides if override.startswith("output_dir="))
        return Result(Path(output_dir.removeprefix("output_dir=")))

    assert_rounds_no_worse(train)
    assert "flash attention, shared prompts, fused LoRA, Triton kernels" in said[-1]
