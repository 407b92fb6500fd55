"""Real runs take their CUDA branches on the stand-in, and are held to plain runs on the CPU.

This proves no CUDA kernel's values, no stream's order and no speed. tests/test_gpu.py is for those.
"""

import importlib.util
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from plugins.fast.parts import Part
from tests.support.commands import answer, command
from tests.support.families import make_published
from tests.support.pictures import picture_run
from tests.support.runs import PLAIN_SGD, Result, plugin, reference, train_here
from tests.support.server import content, served
from tests.support.standin import command_on_standin, on_standin, own_waits, own_waits_in_passes
from tests.support.standin.hollow import write_hollow_model
from tests.support.tiny import WORDS, make_model, make_tokenizer, words, write_rows

pytestmark = [
    pytest.mark.processes,
    pytest.mark.skipif(
        bool(torch.version.cuda or not shutil.which("g++") or not importlib.util.find_spec("triton")),
        reason="the stand-in needs a CPU build of torch, g++ and Triton",
    ),
]
FLASH, FP8 = Part.FLASH, Part.FP8


@pytest.fixture(scope="module")
def short_run(small_run, tmp_path_factory):
    """The weights are stored in bf16, so that NF4 rounds the same ones in every precision."""
    model = make_model(tmp_path_factory.mktemp("stored"), dtype="bfloat16")
    settings = [f"model.name={model}", *PLAIN_SGD, "train.max_steps=2", "dataset.eval_fraction=0"]
    return {recipe: [run[1], run[3], *settings, "train.learning_rate=2e-3"] for recipe, run in small_run.items()}


def distance(one, other):
    """B starts at zero, so after plain SGD it is a sum of gradients."""
    ours, theirs = (
        torch.cat([w.flatten() for k, w in sorted(r.weights.items()) if "lora_B" in k]) for r in (one, other)
    )
    return (ours - theirs).norm() / theirs.norm()


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("recipe", "machine", "quantization", "off", "tolerance"),
    [
        ("sft", "hardware=h100", "nf4", {FP8}, 0.05),
        ("sft", "hardware=h100 devices=2 parallel=split", "none", {FP8}, 0.05),
        ("dpo", "hardware=h100", "none", {FP8}, 0.05),
        ("sft", "hardware=h100 precision=fp8", "nf4", set(), 0.35),
        ("dpo", "hardware=h100 precision=fp8", "none", set(), 0.35),
        ("sft", "hardware=t4", "none", {FLASH, FP8}, 0.01),
        ("dpo", "hardware=t4", "nf4", {FLASH, FP8}, 0.01),
        ("dpo", "hardware=h100 devices=2 parallel=split precision=fp32", "nf4", {FLASH, FP8}, 1e-4),
    ],
)
def test_it_learns_what_the_cpu_does_on_every_part_and_never_waits(
    recipe, machine, quantization, off, tolerance, short_run
):
    run = [*short_run[recipe], f"quantization={quantization}"]
    report = on_standin(recipe, *run, *machine.split(), "output_dir=gpu")
    assert set(report["summary"]["fast_path"]["off"]) == off
    assert set(report["summary"]["ranks"][0]["device_map"].values()) == ({0, 1} if "split" in machine else {0})
    assert distance(Result(Path("gpu")), reference(recipe, *run, "speed=off")) < tolerance
    assert own_waits_in_passes(report["step"]) == []
    assert ("triton _unpack" in report["step"]["launches"]) == (quantization == "nf4")
    assert ("_scaled_mm" in report["step"]["launches"]) == (FP8 not in off)
    assert ("_efficient_attention_backward" in report["step"]["launches"]) == (FLASH in off)
    assert report["environment"]["PYTORCH_ALLOC_CONF"] == "expandable_segments:True"


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "layout"), [("dpo", "ddp"), ("sft", "fsdp")])
def test_two_ranks_each_keep_to_their_gpu_and_survive_running_out(recipe, layout, short_run):
    run, failing = [*short_run[recipe], "quantization=nf4"], plugin("RunsOut", where="backward", rank=1, step=2)
    report = on_standin(recipe, *run, *failing, "hardware=h100", f"parallel={layout}", "output_dir=gpu", ranks=2)
    assert [rank["device_map"] for rank in report["summary"]["ranks"]] == [{"": 0}, {"": 1}]
    assert set(report["summary"]["fast_path"]["off"]) == {FP8}
    assert distance(Result(Path("gpu")), reference(recipe, *run, "speed=off")) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "more"), [("kto", "train.retain=0.5"), ("distill", "train.beta=0.5"), ("grpo", "train.beta=0.5")]
)
def test_the_other_recipes_learn_what_the_cpu_does(recipe, more, unpaired_run):
    run = [*unpaired_run[recipe], *PLAIN_SGD, "train.max_steps=2", "dataset.max_rows=3", "precision=fp32", more]
    on_standin(recipe, *run, *plugin("DivergenceInTorch"), "hardware=h100", "output_dir=gpu")
    assert distance(Result(Path("gpu")), train_here(recipe, *run, "speed=off")) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "hardware"), [("kto", "h100"), ("distill", "t4")])
def test_the_other_recipes_train_nf4_in_16_bits(recipe, hardware, unpaired_run, short_run):
    run = [*unpaired_run[recipe], *short_run["sft"][2:], "quantization=nf4"]
    run += [short_run["sft"][0]] if recipe == "distill" else []  # rows with replies, so that nothing is sampled
    report = on_standin(recipe, *run, *plugin("DivergenceInTorch"), f"hardware={hardware}", "output_dir=gpu")
    assert {Part.LORA, Part.KERNELS} <= set(report["summary"]["fast_path"]["on"])
    assert distance(Result(Path("gpu")), train_here(recipe, *run, "speed=off")) < 0.05


@pytest.mark.slow
def test_one_long_row_among_short_ones_is_attended_in_bands(short_run):
    """The kernel's backward pass would take memory for 16 rows of the longest."""
    rows = [{"prompt": words(n, 1), "completion": words(n, 100 if n == 5 else 2)} for n in range(16)]
    run = [*short_run["sft"], f"dataset.path={write_rows(Path('skewed.jsonl'), rows)}", "train.batch_size=16"]
    step = on_standin("sft", *run, "hardware=t4", "precision=fp32", "output_dir=gpu")["step"]
    assert step["launches"]["_efficient_attention_backward"] > 2  # the layers
    assert own_waits_in_passes(step) == []
    assert distance(Result(Path("gpu")), train_here("sft", *run, "speed=off")) < 1e-4


@pytest.mark.slow
def test_sampling_adds_no_wait_for_a_token_and_unpacks_no_weight_for_one(unpaired_run, short_run):
    run = [*unpaired_run["grpo"], *short_run["sft"][2:], "quantization=nf4", "precision=fp32"]
    step = on_standin("grpo", *run, "train.max_completion_length=12", "hardware=h100", "output_dir=gpu")["step"]
    assert distance(Result(Path("gpu")), train_here("grpo", *run, "train.max_completion_length=12")) < 1e-3
    assert own_waits(step)["recipes/models/decoding.py"] == 1  # for the replies
    assert "recipes/training/sampling.py" not in own_waits(step)
    layers = 2 * 7
    assert step["launches"]["gemm_4bit"] == 12 * layers
    assert step["launches"]["triton _unpack"] <= 3 * layers  # for the prompts, and the pass forward and back


@pytest.mark.slow
def test_a_gpu_samples_a_whole_step_at_once(unpaired_run):
    run = [*unpaired_run["grpo"], "train.num_generations=16", "train.max_steps=1", "train.save_strategy=no"]
    step = on_standin("grpo", *run, "train.max_completion_length=2", "hardware=h100")["step"]
    assert step["launches"]["argmax"] == 3  # after the five prompts, and for each token of their 80 replies


@pytest.mark.slow
@pytest.mark.parametrize("speed", ["auto", "off"])
def test_a_machine_without_a_compiler_trains_and_says_what_it_lost(speed, short_run, tmp_path):
    slim = {"CC": str(tmp_path / "no-compiler"), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    report = on_standin("dpo", *short_run["dpo"], f"speed={speed}", "hardware=h100", "output_dir=gpu", env=slim)
    assert "Triton cannot run here" in report["printed"]
    assert "apt install gcc python3-dev" in report["printed"]
    assert (Part.LORA in report["summary"]["fast_path"]["on"]) == (speed == "auto")
    assert distance(Result(Path("gpu")), reference("dpo", *short_run["dpo"], "quantization=none", "speed=off")) < 0.05


@pytest.mark.parametrize("learnt", ["replies", "labels"])
def test_predict_answers_as_the_cpu_does_in_one_batch_and_waits_only_for_its_results(learnt, tiny_model):
    rows = [
        {"prompt": f"{n} {WORDS[n % 13]}", "completion": words(n % 3 if learnt == "labels" else n, 2)}
        for n in range(80)
    ]
    if learnt == "replies":
        rows = [row | {"completion": f"{row['completion']} {n}"} for n, row in enumerate(rows)]
    data = f"dataset.path={write_rows(Path('rows.jsonl'), rows)}"
    train_here("sft", f"model.name={tiny_model}", data, *PLAIN_SGD, "train.max_steps=2", "output_dir=run")
    assert bool(answer("predict", "run=run", data, "max_new_tokens=5", "to=cpu.jsonl")["classes"]) == (
        learnt == "labels"
    )

    ledger = command_on_standin("predict", "hardware=h100", "run=run", data, "max_new_tokens=5", "to=gpu.jsonl")
    ours, theirs = (list(map(json.loads, Path(name).read_text().splitlines())) for name in ("gpu.jsonl", "cpu.jsonl"))
    assert ours == [pytest.approx(row, abs=1e-5) for row in theirs]
    waits = own_waits(ledger)
    del waits["recipes/models/storage.py"]  # as the adapter is merged
    assert ledger["batches"] == [{"rows": 80, "cudnn": False}]
    if learnt == "replies":
        assert waits == {"recipes/models/decoding.py": 1}
    else:  # twice for each walk, of which there is at most one to each of the three labels
        assert waits in [{"recipes/inference/classes.py": 2 * walks} for walks in (1, 2, 3)]


def test_replies_that_are_held_to_a_schema_are_those_of_the_cpu(small_run):
    train_here("sft", *small_run["sft"], *PLAIN_SGD, "output_dir=run")
    Path("schema.json").write_text(json.dumps({"enum": ["é", "red green", 7]}))
    asked = ["run=run", small_run["sft"][1], "schema=schema.json"]
    assert answer("predict", *asked, "to=cpu.jsonl")["cut_short"] == 0
    command_on_standin("predict", "hardware=h100", *asked, "to=gpu.jsonl")
    assert Path("gpu.jsonl").read_text() == Path("cpu.jsonl").read_text()


def test_serve_answers_as_the_cpu_does_with_every_way_of_choosing_tokens(small_run):
    train_here("sft", *small_run["sft"], *PLAIN_SGD, "train.max_steps=2", "output_dir=run")
    requests = [
        {},
        {"model": "base"},
        {"temperature": 2, "seed": 1, "top_p": 0.9, "extra_body": {"top_k": 20, "min_p": 0.01}},
        {"frequency_penalty": 1, "logit_bias": {"50": 2}, "extra_body": {"repetition_penalty": 2}},
        {"response_format": {"type": "json_object"}, "logprobs": True, "top_logprobs": 2},
    ]

    def replies(client):
        def reply_to(number):
            return content(client, words(number, 1 + number), max_tokens=9 + number, **requests[number])

        with ThreadPoolExecutor(len(requests)) as pool:
            return list(pool.map(reply_to, range(len(requests))))

    with served("run=run", standin="hardware=h100") as on_gpu, served("run=run", "precision=fp32") as on_cpu:
        assert replies(on_gpu) == replies(on_cpu)
    assert set(own_waits(json.loads(Path("standin.json").read_text()))) >= {"recipes/serve/running.py"}


def test_evaluate_gives_the_figures_of_the_cpu(small_run):
    train_here("dpo", *small_run["dpo"], *PLAIN_SGD, "output_dir=run")
    asked = ["run=run", "max_new_tokens=3", "json=true"]
    on_gpu = json.loads(command_on_standin("evaluate", "hardware=t4", *asked)["printed"])
    on_cpu = json.loads(command("evaluate", *asked)[0])
    assert on_gpu["samples"] == on_cpu["samples"]
    for name in ("loss", "drift"):
        assert on_gpu["metrics"][name]["tuned"] == pytest.approx(on_cpu["metrics"][name]["tuned"], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "family", "more", "ranks"),
    [("dpo", "qwen3_vl", "adapter.vision=true", 1), ("sft", "idefics3", "parallel=fsdp", 2)],
)
def test_images_and_their_tower_go_to_the_gpu(recipe, family, more, ranks):
    run = [*picture_run(family), *PLAIN_SGD, "train.max_steps=2", "dataset.eval_fraction=0", "train.learning_rate=2e-3"]
    report = on_standin(
        recipe, *run, more, *plugin("PositionsOnTheHost"), "hardware=h100", "output_dir=gpu", ranks=ranks
    )
    assert set(report["summary"]["fast_path"]["off"]) == {Part.SHARED, FP8}
    assert distance(Result(Path("gpu")), reference(recipe, *run, *[more] * (ranks == 1), "speed=off")) < 0.05


@pytest.mark.slow
def test_two_gpus_share_each_row(short_run):
    run = [*short_run["dpo"], "quantization=nf4"]
    report = on_standin("dpo", *run, "hardware=h100", "parallel.context=2", "output_dir=gpu", ranks=2)
    assert (report["summary"]["context"], set(report["summary"]["fast_path"]["off"])) == (2, {FP8})
    assert distance(Result(Path("gpu")), reference("dpo", *run, "speed=off")) < 0.05
    assert own_waits_in_passes(report["step"]) == []


@pytest.mark.slow
@pytest.mark.parametrize(("family", "off"), [("gpt_oss", {Part.SHARED}), ("qwen3_5", {Part.RECURRENT})])
def test_sinks_packed_experts_and_hybrids_keep_flash_attention(family, off, short_run):
    model = make_published(Path("base"), family, initializer_range=0.05)
    run = [*short_run["sft"], f"model.name={model}", "quantization=nf4", "train.router_aux_loss_coef=0"]
    report = on_standin("sft", *run, "hardware=h100", "output_dir=gpu")
    assert set(report["summary"]["fast_path"]["off"]) == off | {FP8}
    assert distance(Result(Path("gpu")), train_here("sft", *run, "speed=off")) < 0.2  # NF4 rounds other bits here


@pytest.mark.slow
def test_offloaded_inputs_come_back_without_a_wait(short_run, tmp_path):
    run = [*short_run["sft"], f"model.name={make_model(tmp_path / 'deep', num_hidden_layers=4)}", "precision=fp32"]
    step = on_standin("sft", *run, "hardware=h100", *plugin("ShortOfMemory"), "output_dir=gpu")["step"]
    assert distance(Result(Path("gpu")), train_here("sft", *run, "speed=off")) < 1e-4
    assert step["arrivals"]["cpu"] >= 3 * 64 * 4 * step["tokens"] / 2  # of three layers, less what rows share
    assert own_waits_in_passes(step) == []


@pytest.mark.slow
def test_tiled_rows_learn_what_the_cpu_does(short_run):
    report = on_standin("sft", *short_run["sft"], "hardware=h100", *plugin("LongRows"), "output_dir=gpu")
    assert Part.TILES in report["summary"]["fast_path"]["on"]
    assert distance(Result(Path("gpu")), reference("sft", *short_run["sft"], "quantization=none", "speed=off")) < 0.05
    assert own_waits_in_passes(report["step"]) == []


def hollow_run(tokens, rows, **shape):
    """Overrides for steps of so many rows with so many tokens each, on a Llama of that shape that has no weights."""
    from transformers import LlamaConfig

    config = LlamaConfig(vocab_size=384, max_position_embeddings=8192, **shape)
    model = write_hollow_model(Path("model"), config, make_tokenizer())
    data = write_rows(Path("rows.jsonl"), [{"input_ids": [4 + row] * tokens} for row in range(2 * rows)])
    settings = [f"train.batch_size={rows}", "dataset.eval_fraction=0", "train.save_strategy=no", "output_dir=gpu"]
    return [f"model.name={model}", f"dataset.path={data}", "train.max_steps=2", "dataset.max_length=8192", *settings]


@pytest.mark.slow
def test_pinning_takes_only_the_tensors_and_little_more_than_their_bytes():
    run = hollow_run(4200, 1, hidden_size=4096, intermediate_size=64, num_hidden_layers=4)  # inputs of 32.8 MiB
    probes = [*plugin("ShortOfMemory"), *plugin("CountPinning")]
    pinned = on_standin("sft", *run, *probes, "hardware=h100", has_values=False)["step"]["pinned"]
    assert pinned["asked"] == 3 * 4200 * 4096 * 2
    assert pinned["taken"] < 1.1 * pinned["asked"]
    assert Path("gpu/visits").read_text() == "0"


def test_a_small_model_takes_a_large_step_in_one_micro_batch():
    run = hollow_run(2048, 8, hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=4)
    step = on_standin("sft", *run, "hardware=h100", has_values=False)["step"]
    assert (step["tokens"], step["passes"]) == (16384, 1)


@pytest.mark.slow
def test_a_step_of_32_layers_takes_at_most_3000_launches(short_run):
    from transformers import LlamaConfig

    shape = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = write_hollow_model(Path("model"), LlamaConfig(vocab_size=384, **shape), make_tokenizer())
    settings = [f"model.name={model}", "hardware=h100", "quantization=nf4", "train.optim=adamw_torch_fused"]
    step = on_standin("sft", *short_run["sft"], *settings, "train.save_strategy=no", has_values=False)["step"]
    assert 32 * 50 < sum(step["launches"].values()) <= 3000
    assert sum(wait["times"] for wait in step["waits"] if wait["why"].endswith("Backward0")) == 2  # TRL's head's


def test_the_stand_in_refuses_a_tensor_that_was_left_on_the_host(short_run):
    said = on_standin("sft", *short_run["sft"], "hardware=h100", *plugin("LeftOnTheHost"), code=1).stderr
    assert "expected all tensors to be on the same device" in said
