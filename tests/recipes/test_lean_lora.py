"""The lean forward pass of LoRA computes what PEFT's does."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from recipes.inference.lean_lora import LeanForward, use_lean_forward
from recipes.inference.packing import pack_linear_layers

IDS = torch.arange(10, 40).view(2, 15)


@pytest.mark.parametrize(
    ("loading", "adapter", "is_lean"),
    [
        ({}, {}, True),
        ({}, {"use_rslora": True, "rank_pattern": {"q_proj": 2}}, True),
        ({"dtype": torch.bfloat16}, {}, True),
        ({"quantization_config": {"load_in_4bit": True}}, {}, True),
        ({"quantization_config": {"load_in_8bit": True}}, {}, True),
        ({}, {"use_dora": True}, False),
        ({}, {"lora_bias": True}, False),
    ],
)
def test_logits_are_pefts_with_the_adapter_without_it_and_with_another(tiny_model, loading, adapter, is_lean):
    if "quantization_config" in loading:
        loading = {"quantization_config": BitsAndBytesConfig(**loading["quantization_config"]), "device_map": "cpu"}
    torch.manual_seed(0)
    config = LoraConfig(target_modules=["q_proj", "up_proj"], lora_alpha=3, init_lora_weights=False, **adapter)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model, **loading), config)
    model.add_adapter("earlier", config)
    model.eval()

    @torch.no_grad()
    def three_ways():
        with model.disable_adapter():
            without = model(IDS).logits
        model.set_adapter("earlier")
        with_another = model(IDS).logits
        model.set_adapter("default")
        return torch.stack([model(IDS).logits, without, with_another]).float()

    expected = three_ways()
    pack_linear_layers(model)
    use_lean_forward(model)
    assert sum(isinstance(module.forward, LeanForward) for module in model.modules()) == (4 if is_lean else 0)
    error = (three_ways() - expected).norm() / (expected[0] - expected[1]).norm()
    assert error < (0.1 if loading else 1e-4)
