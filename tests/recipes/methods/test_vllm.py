"""`train.use_vllm=true`, through TRL's own code for the engine. vLLM needs a GPU, so a stand-in takes its place."""

import importlib.util
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, set_seed
from trl.generation import vllm_generation
from trl.trainer import distillation_trainer, grpo_trainer

from recipes.config.compose import compose
from recipes.doctor import materials
from recipes.doctor.trials import SCRATCH, trials_for
from recipes.planning.hardware import described_machine
from recipes.planning.machine import inspect_machine
from recipes.planning.placement import choose_placement
from tests.support.commands import answer, refusal
from tests.support.runs import train_here


class StandInEngine:
    """Starts as vLLM's `LLM` does, and replies with random tokens from the process's generator."""

    def __init__(self, **settings):
        self.settings = settings
        self.sends_statistics = os.environ.get("VLLM_NO_USAGE_STATS") != "1"
        if not dist.is_initialized():
            pytest.fail("vLLM would open a store that listens on every interface")
        dist.new_group(backend="gloo")
        self.addresses = {each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"}
        set_seed(settings["seed"])

        self.weights = {}
        self.replies = []
        model = SimpleNamespace(load_weights=self.weights.update)
        worker = SimpleNamespace(model_runner=SimpleNamespace(model=model))
        self.llm_engine = SimpleNamespace(model_executor=SimpleNamespace(driver_worker=worker))

    def reset_prefix_cache(self):
        pass

    def generate(self, prompts, sampling_params, use_tqdm):
        self.sampling = sampling_params
        replies = torch.randint(10, 250, (len(prompts), sampling_params["max_tokens"])).tolist()
        self.replies.append(replies)
        outputs = [[SimpleNamespace(token_ids=tuple(reply), logprobs=None)] for reply in replies]
        return [SimpleNamespace(**prompt, outputs=output) for prompt, output in zip(prompts, outputs, strict=True)]


@pytest.fixture
def engines(monkeypatch, vllm_is_installed):
    """The engines that the test's runs have started."""
    started = []

    def start(**settings):
        started.append(StandInEngine(**settings))
        return started[-1]

    for module in (vllm_generation, grpo_trainer, distillation_trainer):
        monkeypatch.setattr(module, "is_vllm_available", lambda min_version=None: min_version is None)
    monkeypatch.setattr(vllm_generation, "LLM", start, raising=False)
    monkeypatch.setattr(vllm_generation, "SamplingParams", dict, raising=False)
    environment = dict(os.environ)
    yield started
    os.environ.clear()
    os.environ.update(environment)
    if dist.is_initialized():
        dist.destroy_process_group()


def test_a_run_without_vllm_names_the_extra(unpaired_run):
    assert "pip install 'tunewright[vllm]'" in refusal("grpo", *unpaired_run["grpo"], "train.use_vllm=true")


@pytest.mark.parametrize("recipe", ["grpo", "distill"])
def test_vllm_gets_the_runs_settings_and_stays_off_the_network(recipe, unpaired_run, engines):
    settings = ["train.use_vllm=true", "train.max_steps=1", "train.repetition_penalty=1.2", "dataset.max_length=100"]
    train_here(recipe, *unpaired_run[recipe], *settings)
    (engine,) = engines
    assert engine.settings["max_model_len"] == 100 + 6
    assert engine.sampling["repetition_penalty"] == 1.2
    assert sorted(engine.sampling["stop_token_ids"]) == [1, 3]
    assert engine.addresses == {"127.0.0.1"}
    assert not engine.sends_statistics
    assert not {"RANK", "MASTER_PORT"} & set(os.environ)


def test_vllm_loads_the_files_of_the_runs_commit(unpaired_run, engines, monkeypatch):
    monkeypatch.setattr("recipes.methods.sampling.trainer.folder_of_model", lambda _: Path("snapshot"))
    run = train_here("grpo", *unpaired_run["grpo"], "train.use_vllm=true", "train.max_steps=1")
    assert engines[0].settings["model"] == "snapshot"
    assert "snapshot" not in (run.folder / "model" / "adapter_config.json").read_text()


def test_vllms_samples_follow_the_seed_and_the_step(unpaired_run, engines):
    settings = [*unpaired_run["grpo"], "train.use_vllm=true", "train.max_steps=2"]
    for number, seed in enumerate((1, 1, 2)):
        train_here("grpo", *settings, f"train.seed={seed}", f"output_dir=run{number}")
    first, again, other = (engine.replies for engine in engines)
    assert first == again != other
    held_out_before, first_step, second_step, *_, held_out_after = first
    assert first_step != second_step
    assert held_out_before == held_out_after


def doctors_trial(*overrides):
    config = compose("sft", overrides)
    machine = described_machine(config) if overrides else inspect_machine()
    (trial,) = (
        each for each in trials_for(machine, choose_placement(config, None, machine, None)) if "vLLM" in each.name
    )
    return trial


def test_doctor_says_why_it_does_not_try_vllm():
    assert doctors_trial("hardware=h100").why_skipped == "vLLM is not installed"
    assert doctors_trial().why_skipped == "it needs a GPU"


def test_doctors_trial_hands_vllm_whole_weights_of_an_nf4_model_with_its_adapter_merged(engines):
    trial = doctors_trial("hardware=h100")
    assert trial.why_skipped is None
    materials.write_materials(Path(), 2)
    overrides = [override.replace(SCRATCH, str(Path.cwd())) for override in trial.overrides]
    common = ["model.chat_template=plain", "dataset.max_rows=4", "dataset.eval_fraction=0", "train.max_steps=2"]
    train_here(trial.recipe, *overrides, *common, "force=true")

    base = dict(AutoModelForCausalLM.from_pretrained(materials.LLAMA).named_parameters())
    assert set(engines[0].weights) == set(base)
    for name, weight in engines[0].weights.items():
        assert (weight - base[name]).norm() < 0.15 * base[name].norm()


@pytest.mark.usefixtures("vllm_is_installed")
def test_a_model_whose_files_are_quantized_is_refused(unpaired_run, tiny_model):
    config = shutil.copytree(tiny_model, Path("stored")) / "config.json"
    stored = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": stored}))
    assert "are quantized, so vLLM" in refusal(
        "grpo", *unpaired_run["grpo"], "model.name=stored", "train.use_vllm=true"
    )


@pytest.fixture
def vllm_is_installed(monkeypatch):
    real = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *more: name == "vllm" or real(name, *more))


@pytest.mark.usefixtures("vllm_is_installed")
@pytest.mark.parametrize("recipe", ["grpo", "distill"])
@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("parallel=fsdp", "parallel=fsdp cannot hand its weights to vLLM"),
        ("model.add_tokens=['<new>']", "lacks the tokens that this run adds"),
        ("model.chat_template=llama3", "lacks the tokens that this run adds"),
        ("model.trust_remote_code=true", "fetch the model's own code anew"),
        ("quantization=int8", "cannot hand int8 weights to vLLM"),
        ("adapter.lora_bias=true", "cannot hand an adapter's biases to vLLM"),
    ],
)
def test_what_vllm_cannot_serve_is_refused_before_a_run_has_a_folder(recipe, setting, expected, unpaired_run):
    assert expected in refusal(recipe, *unpaired_run[recipe], "train.use_vllm=true", setting, "output_dir=run")
    assert not Path("run").exists()


@pytest.mark.usefixtures("vllm_is_installed")
def test_the_plan_counts_the_memory_that_vllm_takes():
    run = ["recipe=grpo", "model=llama3_1_8b", "rewards=length:9", "train.use_vllm=true"]
    beside, apart = (
        answer("plan", *run, "hardware=h100", f"train.vllm_mode={mode}")["memory_gib"]["weights"]
        for mode in ("colocate", "server")
    )
    assert beside - apart == pytest.approx(0.3 * 79.1, abs=0.01)
    assert "train.vllm_gpu_memory_utilization=0.41" in refusal("plan", *run, "hardware=a100_40gb")
    assert answer("plan", *run, "hardware=a100_40gb", "train.vllm_gpu_memory_utilization=0.41")["fits"]
