"""A step of KTO, distillation, GRPO or RLOO has the loss and the gradients of TRL's own trainer on the same batch.

Plain SGD moves the weights by the gradients. There are two steps, since at the first the model is its own reference.
"""

import ast
import functools
import shutil
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from recipes import UserError
from recipes.config.presets import ROOT
from recipes.methods.grpo import trainer as grpo_trainer
from recipes.methods.sampling.sampler import Sampler
from tests.support import forked
from tests.support.commands import answer
from tests.support.runs import PLAIN_SGD, Result, train_here
from tests.support.tiny import EXAMPLES, LABELLED, make_model, write_rows
from tests.support.unpaired import REWARDS

pytestmark = pytest.mark.quick
STEPS, RATE = 2, 0.05
OURS = [*PLAIN_SGD, "adapter=none", f"train.max_steps={STEPS}", "dataset.eval_fraction=0", "train.batch_size=4"]
OURS += ["train.train_sampling_strategy=sequential"]
THEIRS = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0, "bf16": False}
THEIRS |= {"max_steps": STEPS, "logging_steps": 1, "use_cpu": True, "save_strategy": "no", "report_to": "none"}
OF_RLOO = 1e-3  # its loss is a sum over up to 40 tokens where the others take a mean, so its gradients are larger


def as_chat(row):
    said = {"prompt": "user", "completion": "assistant"}
    return row | {name: [{"role": role, "content": row[name]}] for name, role in said.items() if name in row}


@pytest.fixture
def sampled(monkeypatch):
    """Our replies, by step and prompt."""
    found, real = [], Sampler.replies

    @functools.wraps(real)
    def noted(self, rows, *arguments):
        found.append(replies := real(self, rows, *arguments))
        return replies

    monkeypatch.setattr(Sampler, "replies", noted)
    return found


def replaying(trainer, sampled, rest=()):
    def generate(*_, **__):
        replies = [reply for group in sampled[trainer.state.global_step] for reply in group]
        return (replies, *rest) if rest else replies

    trainer._generate_single_turn = generate
    return trainer


def assert_same(ours, trainer, tiny_model, tolerance=1e-4):
    trainer.train()
    assert ours.losses == pytest.approx([one["loss"] for one in trainer.state.log_history if "loss" in one], abs=1e-4)
    first, theirs = AutoModelForCausalLM.from_pretrained(tiny_model).state_dict(), trainer.model.state_dict()
    gradients = [{name: (first[name] - one[name]) / RATE for name in first} for one in (ours.weights, theirs)]
    assert max(gradient.abs().max() for gradient in gradients[1].values()) > 1e-2
    torch.testing.assert_close(*gradients, atol=tolerance, rtol=0)


@pytest.mark.parametrize("settings", [{"beta": 0.5}, {"loss_type": "apo_zero_unpaired", "undesirable_weight": 3.0}])
def test_kto(tiny_model, settings, monkeypatch):
    monkeypatch.setattr(Dataset, "shuffle", lambda rows, **_: rows)  # so that TRL has them in our order
    # With one reply to all, the other rows' replies become likelier too, and the KL term is not clamped to 0.
    rows = [row | {"completion": "red cat"} if row["label"] else row for row in LABELLED[:8]]
    settings, file = {"desirable_weight": 1.0} | settings, write_rows(Path("rows.jsonl"), rows)
    given = (f"train.{name}={value}" for name, value in settings.items())
    ours = train_here("kto", f"model.name={tiny_model}", f"dataset.path={file}", *OURS, *given)
    assert (ours.metrics[-1]["kl"] > 0) == ("loss_type" not in settings)

    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "<|im_end|>\n", "<|im_end|>{{ '\n' if message.role == 'user' }}"
    )
    args = trl.KTOConfig(per_device_train_batch_size=4, **THEIRS | settings)
    rows = Dataset.from_list(list(map(as_chat, rows)))
    assert_same(
        ours, trl.KTOTrainer(str(tiny_model), args=args, train_dataset=rows, processing_class=tokenizer), tiny_model
    )


@pytest.mark.parametrize("settings", [{}, {"beta": 0.3, "temperature": 0.7}])
def test_distillation(tiny_model, sampled, settings):
    teacher, rows = make_model(Path("teacher"), hidden_size=96), [{"prompt": row["prompt"]} for row in EXAMPLES[:8]]
    settings, file = settings | {"max_completion_length": 7}, write_rows(Path("rows.jsonl"), rows)
    given = [f"teacher.name={teacher}", *(f"train.{name}={value}" for name, value in settings.items())]
    ours = train_here("distill", f"model.name={tiny_model}", f"dataset.path={file}", *OURS, *given)

    args = trl.DistillationConfig(per_device_train_batch_size=4, shuffle_dataset=False, **THEIRS | settings)
    trainer = trl.DistillationTrainer(str(tiny_model), str(teacher), args, Dataset.from_list(list(map(as_chat, rows))))
    assert_same(ours, replaying(trainer, sampled), tiny_model)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"loss_type": "grpo", "beta": 0.5, "temperature": 0.8, "scale_rewards": "batch", "reward_weights": [2.0, 0.5]},
        {"loss_type": "dr_grpo", "multi_objective_aggregation": "normalize_then_sum"},
        {"mask_truncated_completions": True, "max_completion_length": 100, "beta": 0.5},
        {"mask_truncated_completions": True, "max_completion_length": 100, "loss_type": "grpo", "beta": 0.5},
    ],
)
def test_grpo(tiny_model, sampled, settings, monkeypatch):
    # The one rule that TRL lacks, which has a test of its own.
    monkeypatch.setattr(grpo_trainer, "without_gain_from_cutting", lambda rewards, is_cut: rewards)
    rows = [as_chat({"prompt": row["prompt"], "n": n}) for n, row in enumerate(EXAMPLES[:8])]
    Path("mine.py").write_text(code := REWARDS.replace("text.count", "text[0]['content'].count"))
    exec(code, functions := {})
    settings = {"max_completion_length": 40, "num_generations": 3, "mask_truncated_completions": False} | settings
    given = ["rewards=[mine.py:vowels,mine.py:of_row]", *(f"train.{name}={value}" for name, value in settings.items())]
    ours = train_here(
        "grpo", f"model.name={tiny_model}", f"dataset.path={write_rows(Path('a.jsonl'), rows)}", *OURS, *given
    )
    assert len({len(reply) for step in sampled for group in step for reply in group}) > 1
    assert 0 < ours.metrics[0]["completions/clipped_ratio"] < 1 or not settings["mask_truncated_completions"]

    args = trl.GRPOConfig(per_device_train_batch_size=12, shuffle_dataset=False, **THEIRS | settings)
    trainer = trl.GRPOTrainer(
        str(tiny_model), [functions["vowels"], functions["of_row"]], args, Dataset.from_list(rows)
    )
    assert_same(ours, replaying(trainer, sampled, [None] * 2), tiny_model)
    of_replies = ("completions/clipped_ratio", "completions/mean_length")
    for name in ("reward", "rewards/of_row/mean", "frac_reward_zero_std", *of_replies):
        assert ours.metrics[0][name] == pytest.approx(trainer.state.log_history[0][name], abs=1e-4)


@pytest.fixture
def rloo(tiny_model, sampled):
    """Copies the RLOO example here, and returns its overrides with a function that makes TRL's own trainer."""
    shutil.copy(ROOT / "examples" / "rloo.py", ".")
    rows = [as_chat({"prompt": row["prompt"], "n": n}) for n, row in enumerate(EXAMPLES[:8])]
    code = REWARDS.replace("text.count", "text[0]['content'].count")
    Path("mine.py").write_text(code)
    functions = {}
    exec(code, functions)
    settings = {"max_completion_length": 40, "num_generations": 3, "beta": 0.5, "temperature": 0.8}

    def of_trl():
        args = trl.RLOOConfig(per_device_train_batch_size=12, shuffle_dataset=False, **THEIRS | settings)
        rewards = [functions["vowels"], functions["of_row"]]
        return replaying(trl.RLOOTrainer(str(tiny_model), rewards, args, Dataset.from_list(rows)), sampled)

    overrides = [f"model.name={tiny_model}", f"dataset.path={write_rows(Path('a.jsonl'), rows)}", *OURS]
    overrides += ["rewards=[mine.py:vowels,mine.py:of_row]", *(f"train.{k}={v}" for k, v in settings.items())]
    return overrides, of_trl


def test_rloo_from_a_users_file(rloo, tiny_model):
    overrides, of_trl = rloo
    assert_same(train_here("rloo.py", *overrides, "train.micro_batch_size=5"), of_trl(), tiny_model, OF_RLOO)


@pytest.mark.processes
def test_rloo_from_a_users_file_on_two_ranks(rloo, tiny_model):
    overrides, of_trl = rloo
    train_here("rloo.py", *overrides)  # for its replies, which are the same on any number of ranks
    forked.python("-m", "tunewright", "rloo.py", *overrides, "devices=2", "output_dir=two")
    two = Result(Path("two"))
    assert two.summary["world_size"] == 2
    assert_same(two, of_trl(), tiny_model, OF_RLOO)


def test_a_users_recipe_with_rewards_is_judged_and_evaluated_by_them(rloo, capsys):
    overrides, _ = rloo
    result = train_here("rloo.py", *overrides, "adapter=lora", "dataset.eval_fraction=0.25", "output_dir=run")
    assert "Held-out reward vowels:" in capsys.readouterr().out
    assert result.summary["eval_after"]["loss"] == -result.summary["eval_after"]["reward"]
    assert "rewards/vowels" in answer("evaluate", "run=run", "allow_code=true", "max_new_tokens=4")["metrics"]


def test_a_users_recipe_that_does_not_check_for_rewards_cannot_train_without_any(rloo):
    overrides, _ = rloo
    Path("rloo.py").write_text(Path("rloo.py").read_text().replace("check=check,", ""))
    with pytest.raises(UserError, match="name the rewards"):
        train_here("rloo.py", *(override for override in overrides if not override.startswith("rewards=")))


def test_the_rloo_example_uses_only_public_names():
    nodes = list(ast.walk(ast.parse((ROOT / "examples" / "rloo.py").read_bytes())))
    modules = {node.module.partition(".")[0] for node in nodes if isinstance(node, ast.ImportFrom)}
    assert modules == {"tunewright", "trl"}
    names = [getattr(node, "attr", getattr(node, "name", None)) for node in nodes]
    assert [name for name in names if name and name.startswith("_")] == []
