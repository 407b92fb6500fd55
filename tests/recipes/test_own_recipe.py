"""A recipe, a layout and a quantization from a user's own files, in a folder outside the checkout."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import recipes
from recipes import UserError
from recipes.config.presets import ROOT
from tests.support import forked
from tests.support.commands import answer, refusal
from tests.support.runs import PLAIN_SGD, Result, assert_same_training, plugin, python, reference, train_here

CHANGED = "import dataclasses\nfrom recipes import dpo\nRECIPE = dataclasses.replace(dpo.RECIPE, name='mine', "
WORKERS = "train.dataloader_num_workers=1"  # which could not send back anything that the file defines


@pytest.fixture
def simpo(small_run):
    shutil.copy(ROOT / "examples" / "simpo.py", ".")
    return [*small_run["dpo"], *PLAIN_SGD]


def test_the_example_is_short():
    assert len((ROOT / "examples" / "simpo.py").read_text().splitlines()) < 80


def test_its_loss_is_simpos(simpo, tiny_model):
    rows = answer("preview", "recipe=simpo.py", *simpo, "show=11")["rows"]
    model = AutoModelForCausalLM.from_pretrained(tiny_model)

    def reward(row, side):
        ids, length = torch.tensor(row["prompt_ids"] + row[side]), len(row[side])
        return -2.0 * torch.nn.functional.cross_entropy(model(ids[None]).logits[0, -length - 1 : -1], ids[-length:])

    margins = torch.stack([reward(row, "chosen_ids") - reward(row, "rejected_ids") for row in rows])
    expected = -torch.nn.functional.logsigmoid(margins - 0.5).mean().item()
    trained = train_here("simpo.py", *simpo, "train.batch_size=11", "train.micro_batch_size=3")
    assert trained.losses == [pytest.approx(expected, abs=1e-5)]


@pytest.mark.slow
@pytest.mark.processes
def test_two_ranks_match_one(simpo):
    one = train_here("simpo.py", *simpo, "speed=off")
    python("simpo.py", *simpo, "devices=2", "parallel=ddp", "output_dir=ddp", WORKERS)
    forked.python("-m", "recipes", "simpo.py", *simpo, "devices=2", "parallel=fsdp", "output_dir=fsdp")
    for layout in ("ddp", "fsdp"):
        two = Result(Path(layout))
        assert (two.summary["recipe"], two.summary["world_size"], two.summary["parallel"]) == ("simpo", 2, layout)
        assert "padding-free" in two.summary["fast_path"]["on"]
        assert_same_training(two, one)


def test_it_resumes(simpo):
    class Crash(recipes.Plugin):
        def attach(self, trainer, run):
            def crash(*_):
                if trainer.state.global_step == 2 and not trainer.is_continued:
                    raise ZeroDivisionError

            trainer.model.register_forward_pre_hook(crash)

    overrides = [*simpo, "train.save_steps=1"]
    with pytest.raises(recipes.RunError, match="ZeroDivisionError"):
        train_here("simpo.py", *overrides, "output_dir=run", plugins=[Crash()])
    with pytest.raises(UserError, match=r"is a run of .*simpo\.py"):
        train_here("dpo", "resume=run")
    assert_same_training(train_here("simpo.py", "resume=run", plugins=[Crash()]), train_here("simpo.py", *overrides), 0)


def test_it_plans_with_its_logits_and_without_a_reference(simpo):
    run = ["model=llama3_1_8b", "hardware=h200", "adapter=none", "speed=off", "devices=1"]
    own, dpo = (answer("plan", f"recipe={name}", *run)["memory_gib"] for name in ("simpo.py", "dpo"))
    assert own["weights"] < dpo["weights"]
    assert own["activations"] + own["other"] > dpo["activations"] + dpo["other"]
    assert answer("download", "recipe=simpo.py", *simpo)["datasets"] == []


def test_evaluate_scores_it_as_training_did_once_its_file_is_named(simpo):
    summary = train_here("simpo.py", *simpo, "output_dir=run").summary
    assert "recipe=FILE" in refusal("evaluate", "run=run")
    metrics = answer("evaluate", "run=run", "recipe=simpo.py", "max_new_tokens=1")["metrics"]
    for name in ("loss", "reward_margin"):
        assert metrics[name]["tuned"]["value"] == pytest.approx(summary["eval_after"][name], abs=1e-4)


def test_its_own_keys_are_checked_and_its_code_is_part_of_a_run(simpo):
    assert "Did you mean train.simpo_gamma?" in refusal("plan", "recipe=simpo.py", "train.simpo_gama=1")
    first = train_here("simpo.py", *simpo)
    assert train_here("simpo.py", *simpo).folder == first.folder
    Path("simpo.py").write_text(Path("simpo.py").read_text().replace("cpo_alpha=0.0", "cpo_alpha=0.1"))
    assert train_here("simpo.py", *simpo).folder != first.folder


@pytest.mark.processes
def test_train_takes_it_and_a_sweep_ranks_it(simpo):
    Path("program.py").write_text(
        f"import json, recipes, simpo\nprint(json.dumps(recipes.train(simpo.RECIPE, {simpo!r})['recipe']))"
    )
    assert json.loads(forked.python("-m", "program").stdout.splitlines()[-1]) == "simpo"
    forked.python("-m", "recipes", "simpo.py", "-m", *simpo, "train.beta=1,2", "output_dir=sweep")
    assert answer("report", "run=sweep")["metric"] == "reward_accuracy"


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (None, "does not exist"),
        ("x = 1", "has no recipe"),
        ("import absent", "No module named 'absent'"),
        ("import recipes\nRECIPE = recipes.Recipe('mine', rows='pairs')", "'config_class' and 'build_trainer'"),
        (f"{CHANGED}rows='pairs')", "rows=, such as COMPLETIONS or PAIRS"),
        (f"{CHANGED}config_class='OrpoConfig')", "Did you mean ORPOConfig?"),
        (f"{CHANGED}ranked_by='margin')", 'ranked_by="loss" or "reward_accuracy"'),
        (f"{CHANGED}averages_over='pairs')", 'averages_over="tokens" or "rows"'),
    ],
)
def test_a_file_without_a_recipe_is_explained(content, said):
    if content:
        Path("mine.py").write_text(content)
    assert said in refusal("preview", "recipe=mine.py")


def test_a_plugins_layout_and_quantization_are_planned_by_what_they_say():
    run = ["model=llama3_1_8b", "hardware=h100", "devices=2", *plugin("Provider")]
    weights = {
        named: answer("plan", *run, *named.split())["memory_gib"]["weights"]
        for named in ("parallel=ddp", "parallel=fsdp", "parallel.name=halves", "parallel=ddp quantization.name=rounded")
    }
    assert weights["parallel.name=halves"] == weights["parallel=fsdp"] < weights["parallel=ddp"]
    assert 0.5 < weights["parallel=ddp quantization.name=rounded"] / weights["parallel=ddp"] < 0.6
    both = refusal("plan", *run, "parallel.name=halves", "quantization.name=rounded")
    assert "rounded weights cannot be sharded by parallel=halves" in both


def test_a_plugins_quantization_is_trained_and_scored_alike(small_run):
    plain = reference("sft", *small_run["sft"]).summary
    rounded = train_here("sft", *small_run["sft"], *plugin("Provider"), "quantization.name=rounded", "output_dir=run")
    assert rounded.summary["eval_before"]["loss"] != pytest.approx(plain["eval_before"]["loss"], abs=1e-3)
    assert "allow_code=true" in refusal("evaluate", "run=run")
    metrics = answer("evaluate", "run=run", "allow_code=true", "max_new_tokens=1")["metrics"]
    assert metrics["loss"]["tuned"]["value"] == pytest.approx(rounded.summary["eval_after"]["loss"], abs=1e-4)


def test_a_field_of_its_own_counts_whatever_its_name_and_its_score_gets_the_default(small_run):
    Path("mine.py").write_text(
        "import dataclasses, trl\nfrom recipes import sft\n"
        "@dataclasses.dataclass\nclass Own(trl.SFTConfig):\n    log_scale: float = 3.0\n"
        "def score(train, row, first):\n    return {'loss': train['log_scale']}\n"
        "RECIPE = dataclasses.replace(sft.RECIPE, name='mine', config_class=Own, score=score)"
    )
    runs = [train_here("mine.py", *small_run["sft"], *more) for more in ([], ["train.log_scale=5"])]
    assert runs[0].folder != runs[1].folder
    scored = answer("evaluate", f"run={runs[0].folder}", "recipe=mine.py", "max_new_tokens=1")
    assert scored["metrics"]["loss"]["tuned"]["value"] == 3
