"""The check at start-up, in bf16. benchmarks/self_check.py does the same with a real model."""

import pytest

from plugins.fast.frozen import FrozenLayers
from plugins.fast.parts import SITUATIONAL, Part
from recipes import RunError
from tests.support.fast import also, family_model, watched
from tests.support.faults import FAULTS
from tests.support.runs import train_here

ALL = {Part.PADDING_FREE, Part.ATTENTION, Part.SHARED, Part.LORA}
BF16 = ["precision=bf16", "train.max_steps=1"]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_costs_its_part(fault, small_run, tmp_path):
    part, planted = FAULTS[fault]
    model = family_model(tmp_path, "mistral", sliding_window=200)  # longer than any row here
    with planted():
        path = watched(
            "sft", *small_run["sft"], model, *BF16, *also(*["KERNELS"] * (part == Part.KERNELS))
        ).trainer.fast_path
    assert "where rounding explains" in path.off[part]
    assert path.on == ALL - {part} - ({Part.SHARED} if part == Part.ATTENTION else set())


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_a_model_that_magnifies_rounding_keeps_every_part(precision, small_run, tmp_path):
    """Large weights make a deep model chaotic, as training does."""
    model = family_model(tmp_path, "llama", num_hidden_layers=12, initializer_range=0.4)
    run = watched("sft", *small_run["sft"], model, *BF16, f"precision={precision}", "force=true")
    assert run.trainer.fast_path.on == ALL | ({Part.FP8} if precision == "fp8" else set())


def test_it_leaves_the_window_and_a_trained_adapter_as_they_were(small_run, tmp_path):
    run = [*small_run["sft"][1:], "train.learning_rate=1e-2"]
    first = train_here("sft", *run, family_model(tmp_path, "gemma3_text", sliding_window=30), "output_dir=first")
    second = train_here("sft", *run, "model.name=first")
    assert second.summary["eval_before"]["loss"] == pytest.approx(first.summary["eval_after"]["loss"], abs=1e-6)
    plain = train_here("sft", *run, "model.name=first", "speed=off")
    assert second.summary["eval_before"]["loss"] == pytest.approx(plain.summary["eval_before"]["loss"], abs=1e-5)


def test_the_summary_and_the_report_say_what_was_on_and_why_not(small_run, tmp_path):
    result = train_here("sft", *small_run["sft"], family_model(tmp_path, "gpt_neo"), "train.max_steps=1")
    assert result.summary["fast_path"] == {
        "on": ["padding-free", "fused LoRA"],
        "off": {
            "attention by row": "a gpt_neo model has attention of its own",
            "flash attention": "it needs a CUDA GPU",
            "shared prompts": "it needs attention by row",
            "Triton kernels": "it needs a CUDA GPU",
            "FP8 matmuls": "it needs precision=fp8",
        },
    }
    assert "off: a gpt_neo model has attention of its own" in (result.folder / "report.html").read_text()
    plain = train_here("sft", *small_run["sft"], "speed=off", "train.packing=true", "train.max_steps=1")
    assert plain.summary["fast_path"] == {"on": [], "off": dict.fromkeys(set(Part) - SITUATIONAL, "speed=off")}


def test_fp8_with_wrong_scales_stops_the_run(small_run, monkeypatch):
    monkeypatch.setattr(FrozenLayers, "_cast", lambda _, x, scales, out: out.copy_(x / scales / 1.25))
    with pytest.raises(RunError, match=r"precision=fp8 cannot run here: .* where rounding explains"):
        train_here("sft", *small_run["sft"], "precision=fp8", "force=true")
