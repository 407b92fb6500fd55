"""Linear layers in oneDNN's layout compute what plain ones do."""

import pytest
import torch

from recipes.config.compose import compose
from recipes.inference.loading import load_models
from recipes.inference.packing import PackedLinear, pack_linear_layers
from recipes.run_folder.opening import open_run
from recipes.system.cpu import Cpu, this_cpu
from tests.support.runs import train_here

pytestmark = pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="only x86 CPUs pack their weights"
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_packed_layer_gives_the_same_output_and_weight(dtype, has_bias):
    if dtype == torch.bfloat16 and not this_cpu().has_bf16:
        pytest.skip("this CPU has no instructions for bf16")
    torch.manual_seed(0)
    plain = torch.nn.Linear(50, 70, bias=has_bias, dtype=dtype).requires_grad_(False)
    model = torch.nn.Sequential(plain)
    pack_linear_layers(model)
    assert type(model[0]) is PackedLinear

    rows = torch.randn(3, 9, 50, dtype=dtype)
    for x in (rows, rows[:, -1], rows.transpose(0, 1), rows[0, 0], rows[0, :0]):
        torch.testing.assert_close(model(x), plain(x), atol=1e-5 if dtype == torch.float32 else 0.02, rtol=0)
    assert torch.equal(model[0].weight, plain.weight)


def test_a_precision_that_the_cpu_only_emulates_is_left_to_torch(monkeypatch):
    monkeypatch.setattr("recipes.inference.packing.this_cpu", Cpu)
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8, dtype=dtype) for dtype in (torch.bfloat16, torch.float16)))
    pack_linear_layers(model)
    assert [type(layer) for layer in model] == [torch.nn.Linear] * 2


@pytest.mark.parametrize("adapter", ["adapter.modules_to_save=[lm_head]", "adapter=dora", "model.add_tokens=['<new>']"])
def test_no_weight_is_held_twice_where_a_continued_run_shares_them_with_its_base(small_run, adapter):
    train_here("sft", *small_run["sft"], adapter, "train.max_steps=1", "output_dir=first")
    train_here("sft", *small_run["sft"], "model.name=first", "train.max_steps=1", "output_dir=run")
    run = open_run({"run": "run", "base": "", "allow_code": "false"})
    models, _ = load_models(run, compose("sft", ["precision=fp32"], names_data=True), with_base=True)
    logits = []
    for side in ("tuned", "base", "tuned"):
        with models.using(side) as model:
            logits.append(model(torch.tensor([[10, 20]])).logits)
    assert torch.equal(logits[0], logits[2])
    assert not torch.equal(logits[0], logits[1])

    packed = [layer for layer in model.modules() if isinstance(layer, PackedLinear)]
    assert packed
    assert not any("weight" in vars(layer) for layer in packed)
