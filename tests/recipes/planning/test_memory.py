"""The memory model, against real runs."""

import gc
import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from recipes.config.compose import compose
from recipes.config.recipes import find_recipe
from recipes.core.run import GIB
from recipes.models.experts import packed_stacks
from recipes.planning.hardware import described_machine
from recipes.planning.memory import MemoryModel
from recipes.planning.micro_batches import fullest_micro_batch
from recipes.planning.workload import Workload, assumed_workload
from tests.support.families import make_published
from tests.support.fast import FAMILIES, watched
from tests.support.forked import python
from tests.support.runs import make_plan, plugin
from tests.support.tiny import make_model, words, write_rows
from tests.support.tracking import Tracking

pytestmark = pytest.mark.quick
ADAM = "train.optim=adamw_torch_fused"


def storage_bytes(tensors):
    """Return the bytes that the tensors take, counting a shared storage once."""
    return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in tensors})


def quantization_scales(model):
    """Return the tensors that a quantized model holds beside its parameters."""
    scales = []
    states = [weight.quant_state for weight in model.parameters() if getattr(weight, "quant_state", None)]
    for module in model.modules():
        for stack in packed_stacks(module).values():
            states.extend(stack.states)
        if hasattr(module, "init_8bit_state"):
            scales.append(module.state.SCB)

    for state in states:
        scales.extend([state.absmax, state.code])
        if state.state2:  # double quantization
            scales.extend([state.state2.absmax, state.state2.code])
    return scales


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", "adapter=lora"),
        ("llama", "adapter=none precision=bf16"),
        ("llama", "adapter=dora precision=bf16 train.optim=rmsprop"),
        ("llama", "quantization=nf4 adapter.target_modules=[q_proj] adapter.modules_to_save=[lm_head]"),
        ("llama", "quantization=nf4 quantization.double_quant=false train.optim=sgd"),
        ("llama", "quantization=int8 adapter.layers_to_transform=[1] adapter.target_modules=[q_proj,up_proj]"),
        ("llama", "adapter=none train.optim=adafactor"),
        ("llama", "adapter=none train.optim=adamw_bnb_8bit"),
        ("gpt2", "quantization=nf4"),
        ("mixtral", "adapter=lora"),
        ("mixtral", "adapter=none"),
        ("mixtral", "quantization=nf4"),
    ],
)
def test_weights_gradients_and_optimizer_state_are_a_real_runs(family, settings, small_run, tmp_path):
    model = make_model(tmp_path / "model", family, hidden_size=256)
    run = watched("sft", *small_run["sft"], f"model.name={model}", ADAM, *settings.split(), "train.max_steps=1")
    weights = list(run.trainer.model.parameters())
    memory = run.trainer.run.plan.memory.value

    scales = quantization_scales(run.trainer.model)
    held = []
    for state in run.trainer.optimizer.state.values():
        held.extend(value for value in state.values() if torch.is_tensor(value))
    real = storage_bytes(weights + scales), storage_bytes(run.gradients[0].values()), storage_bytes(held)
    assert (memory.weights, memory.gradients, memory.optimizer) == pytest.approx(real, rel=0.02)


@pytest.mark.slow
@pytest.mark.processes
@pytest.mark.parametrize(
    "settings",
    [
        "parallel=ddp adapter=none",
        "parallel=fsdp adapter=none",
        "parallel=fsdp quantization=nf4",
        "parallel=zero2 adapter=none",
        "parallel=zero3 adapter=none",
    ],
)
def test_each_ranks_share_is_a_real_runs(settings, small_run, tmp_path):
    model = make_model(tmp_path / "model", hidden_size=256, num_hidden_layers=8, intermediate_size=512)
    run = [*small_run["sft"], f"model.name={model}", "devices=2", "train.max_steps=2", "output_dir=run"]
    python("-m", "recipes.sft", *run, *settings.split(), *plugin("CountState"))
    real, predicted = max(json.loads(file.read_text()) for file in Path("run").glob("state*.json"))
    assert predicted == pytest.approx(real, rel=0.02)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("recipe", "family", "settings"),
    [
        ("sft", "llama", "adapter=lora"),
        ("sft", "llama", "adapter=none"),
        ("sft", "llama", "adapter=dora"),
        ("sft", "llama", "quantization=nf4 precision=bf16 adapter.dropout=0.1"),
        ("sft", "llama", "speed=off train.activation_checkpointing=false"),
        ("sft", "llama", "speed=off train.activation_checkpointing=false precision=bf16"),
        ("sft", "llama", "speed=off train.activation_checkpointing=false precision=bf16 adapter=none"),
        ("sft", "llama", "speed=off"),
        ("sft", "gemma3_text", "adapter=lora"),
        ("sft", "gemma2", "adapter=lora"),
        ("sft", "gpt2", "adapter=lora"),
        ("sft", "gpt_neo", "adapter=none"),
        ("sft", "mixtral", "adapter=none"),
        ("sft", "mixtral", "quantization=nf4"),
        ("sft", "mixtral", "quantization=nf4 adapter.target_modules=[q_proj]"),
        ("dpo", "llama", "adapter=lora"),
        ("dpo", "qwen3", "speed=off train.activation_checkpointing=false"),
    ],
)
def test_activations_are_the_tensors_that_a_pass_keeps(recipe, family, settings, tmp_path):
    shape = FAMILIES.get(family, {}) | {"num_hidden_layers": 8, "max_position_embeddings": 512, "n_positions": 512}
    if family == "gpt_neo":
        shape.update(num_layers=8, attention_types=[[["global", "local"], 4]])
    if family.startswith("gemma"):
        shape["layer_types"] = ["sliding_attention", "full_attention"] * 4
    else:
        shape.pop("layer_types", None)

    rows = [
        {"prompt": f"{n} {words(n, 20)}", "chosen": words(n, 50 + n), "rejected": words(n + 1, 55)} for n in range(2)
    ]
    data = f"dataset.path={write_rows(tmp_path / 'rows.jsonl', rows)}"
    model = f"model.name={make_model(tmp_path / 'model', family, **shape)}"
    trainer = watched(recipe, model, data, "dataset.eval_fraction=0", *settings.split()).trainer
    plan = trainer.run.plan
    rows = [trainer.train_dataset[index] for index in plan.heaviest_rows]
    chosen = fullest_micro_batch(trainer.step_collator().widths(rows), 1, trainer.micro_batch_limit)
    if settings == "speed=off":  # the peak comes while one layer is recomputed, so one is kept here instead
        trainer.model.get_base_model().model.layers[-1].gradient_checkpointing = False

    with Tracking() as tracking:
        loss = trainer.compute_loss(trainer.model.train(), trainer.data_collator([rows[row] for row in chosen]))
    gc.collect()
    assert loss.requires_grad
    assert plan.memory.value.activations == pytest.approx(sum(one.nbytes() for one in tracking.storages), rel=0.1)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("family", ["qwen3_5", "granitemoehybrid", "gemma4", "llama4", "gpt_oss"])
def test_activations_of_todays_families(family, tmp_path):
    rows = [{"prompt": f"{n}", "completion": words(n, 220)} for n in range(2)]
    run = [f"model.name={make_published(tmp_path / 'model', family)}", "dataset.eval_fraction=0"]
    trainer = watched("sft", *run, f"dataset.path={write_rows(tmp_path / 'rows.jsonl', rows)}").trainer
    with Tracking() as tracking:
        loss = trainer.compute_loss(trainer.model.train(), trainer.data_collator(list(trainer.train_dataset)))
    gc.collect()
    assert loss.requires_grad
    real = sum(one.nbytes() for one in tracking.storages)
    assert trainer.run.plan.memory.value.activations == pytest.approx(real, rel=0.2)


# TRL 1.20's peaks on an H100, in QLoRA of Llama-3.1-8B, which docs/benchmarks.md describes.
@pytest.mark.parametrize(
    ("recipe", "settings", "rows", "gib"),
    [
        ("sft", "", [(577,)] * 8, 8.1),
        ("sft", "train.packing=true train.activation_checkpointing=false", [(2048,)] * 2, 30.5),
        ("sft", "train.packing=true train.activation_checkpointing=false", [(2048,)] * 4, 55.3),
        ("dpo", "", [(1915, 1, 1)] * 4, 13.4),
        ("dpo", "train.activation_checkpointing=false", [(1915, 1, 1)] * 2, 52.9),
    ],
)
def test_peaks_that_were_measured_on_a_gpu(recipe, settings, rows, gib):
    config = compose(recipe, ["model=llama3_1_8b", "hardware=h100", "quantization=nf4", "speed=off", *settings.split()])
    shape = AutoConfig.for_model(**{key: value for key, value in config.model.shape.items() if key != "name"})
    memory = MemoryModel(find_recipe(recipe), shape, trusted=False).estimate(
        config, make_plan(config, described_machine(config)), Workload(tuple(rows)), 0
    )
    assert memory.tensors / 2**30 == pytest.approx(gib, rel=0.1)


def test_what_sampling_may_take_does_not_depend_on_what_is_free(tiny_model):
    """Otherwise a resumed run would sample in other batches, whose rounding differs."""
    config, recipe = compose("grpo", ["hardware=h100", "rewards=length:8"]), find_recipe("grpo")
    model = MemoryModel(recipe, AutoConfig.from_pretrained(tiny_model))
    plan = make_plan(config, described_machine(config))
    workload = assumed_workload(config, recipe.rows, 64, continues=False)
    budgets = [model.estimate(config, plan, workload, free * GIB).for_sampling for free in (79, 60)]
    assert budgets == [39 * GIB] * 2
