import pytest

from recipes.config.compose import compose
from recipes.config.plugins import provided
from recipes.core.quantizer import Quantizer
from recipes.core.run import GIB
from recipes.models.storage import Storage
from recipes.planning.batching import BatchLimit, MemoryBudget, batch_prompts
from recipes.planning.hardware import described_machine
from recipes.planning.inference import ModelSize, choose_devices, choose_inference_precision, limit_on_gpu, weight_bytes
from recipes.planning.placement import choose_placement
from tests.support.runs import make_plan

pytestmark = pytest.mark.quick


def on_two_gpus(hardware):
    """Return a config, a machine and a placement for two GPUs of this kind."""
    config = compose("sft", [f"hardware={hardware}", "devices=2"])
    machine = described_machine(config)
    return config, machine, make_plan(config, machine).placement


@pytest.mark.parametrize(
    ("hardware", "trained_in", "family", "expected"),
    [
        ("h100", "fp32", "llama", "fp32"),
        ("h100", "fp8", "llama", "bf16"),
        ("t4", "bf16", "llama", "fp16"),
        ("t4", "bf16", "gemma3_text", "fp32"),
    ],
)
def test_the_precision_is_the_runs_where_the_gpu_has_it(hardware, trained_in, family, expected):
    assert choose_inference_precision(*on_two_gpus(hardware), trained_in, family).value == expected


@pytest.mark.parametrize(
    ("quantization", "parameters", "quantizable", "gpus"),
    [("none", 8, 7, 1), ("none", 14, 13, 2), ("nf4", 14, 13, 1), ("nf4", 30, 1, 2)],
)
def test_one_gpu_is_taken_if_the_weights_fit_it(quantization, parameters, quantizable, gpus):
    storage = Storage("bf16", provided(Quantizer).get(quantization, Quantizer()))
    weights = weight_bytes(storage, parameters * 1e9, quantizable * 1e9)
    assert len(choose_devices(*on_two_gpus("rtx4090"), weights, may_replicate=True).placement.gpus) == gpus


def devices_of_four(*overrides, may_replicate=True):
    """Return the devices that are chosen for 16 GB of weights on a machine with four RTX 4090s."""
    machine = described_machine(compose("sft", ["hardware=rtx4090", "devices=4"]))
    config = compose("sft", overrides)
    return choose_devices(
        config, machine, choose_placement(config, None, machine, None), 16e9, may_replicate=may_replicate
    )


@pytest.mark.parametrize(
    ("overrides", "prompts", "replicas"),
    [([], 1000, 0), ([], 1600, 3), ([], 100_000, 4), (["devices=2"], 10, 2), (["parallel=split"], 100_000, 0)],
)
def test_many_prompts_get_a_replica_on_each_gpu(overrides, prompts, replicas):
    chosen = devices_of_four(*overrides).replicas_for(prompts)
    assert [one.gpus for one in chosen] == [(f"GPU-{number}",) for number in range(replicas)]


def test_layers_are_spread_where_that_is_asked_for():
    assert len(devices_of_four("parallel=split").placement.gpus) == 4
    assert len(devices_of_four("devices=2", may_replicate=False).placement.gpus) == 2
    assert len(devices_of_four(may_replicate=False).placement.gpus) == 1


@pytest.mark.parametrize(
    ("hardware", "prompt_tokens", "asked", "prompts"),
    [("h100", 100, None, 256), ("h100", 4000, None, 32), ("rtx4090", 100, None, 45), ("h100", 100, 8, 8)],
)
def test_a_batch_is_as_large_as_the_card_holds(hardware, prompt_tokens, asked, prompts):
    """A token's keys and values take 128 KiB in Llama-3.1-8B. Its 15 GiB leave budgets of 32 and 4 GiB."""
    from transformers import LlamaConfig

    shape = LlamaConfig(intermediate_size=14336, num_key_value_heads=8, vocab_size=128256)
    devices = choose_devices(*on_two_gpus(hardware), 15 * GIB, may_replicate=True)
    limit = limit_on_gpu(devices, Storage("bf16", Quantizer()), ModelSize(15 * GIB, shape), asked, 64)
    assert limit.prompts_per_batch(prompt_tokens, 512) == prompts


@pytest.mark.parametrize(
    ("on_gpu", "new_tokens", "expected"),
    [(False, 16, [[0], [1, 2]]), (True, 16, [[0, 1, 2]]), (True, 2, [[0], [1, 2]])],
)
def test_a_gpu_pads_short_prompts_rather_than_decode_twice(on_gpu, new_tokens, expected):
    budget = None
    if on_gpu:
        budget = MemoryBudget(GIB, per_token=1, per_prompt_token=1, per_reply=1)
    planned = batch_prompts({0: 300, 1: 40, 2: 35}, BatchLimit(8, budget), new_tokens, None)
    assert [batch for batch, _ in planned] == expected


@pytest.mark.parametrize(("opening", "expected"), [(0, 16), (40, 9), (450, 16), (1500, 5), (10_000, 1)])
def test_on_a_cpu_prompts_share_a_batch_after_a_long_opening(opening, expected):
    prompts = [[7] * opening + [number] * 40 for number in range(20)]
    limit = BatchLimit(16, tokens_per_prompt=48).with_room_for_opening(prompts)
    assert limit.prompts_per_batch(opening + 40, new_tokens=8) == expected
