import pytest

from recipes.config.compose import compose
from recipes.config.plugins import provided
from recipes.core.quantizer import Quantizer
from recipes.models.storage import Storage
from recipes.planning.hardware import described_machine
from recipes.planning.inference import in_the_runs_precision, on_one_gpu_if_it_fits
from tests.support.runs import make_plan


def planned(hardware):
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
    assert in_the_runs_precision(*planned(hardware), trained_in, family).value == expected


@pytest.mark.parametrize(
    ("quantization", "parameters", "quantizable", "gpus"),
    [("none", 8, 7, 1), ("none", 14, 13, 2), ("nf4", 14, 13, 1), ("nf4", 30, 1, 2)],
)
def test_one_gpu_is_taken_if_the_weights_fit_it(quantization, parameters, quantizable, gpus):
    storage = Storage("bf16", provided(Quantizer).get(quantization, Quantizer()))
    assert (
        len(on_one_gpu_if_it_fits(*planned("rtx4090")[1:], storage, parameters * 1e9, quantizable * 1e9).gpus) == gpus
    )
