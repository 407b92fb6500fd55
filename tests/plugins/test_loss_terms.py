"""A plugin's own term of the loss, and its own scores."""

import math
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from recipes import Plugin, UserError
from tests.support import forked
from tests.support.runs import PLAIN_SGD, Result, assert_same_training, plugin, reference, train_here
from tests.support.tiny import ROWS

Z_LOSS = ["+plugins.z._target_=examples.z_loss.ZLoss", "+plugins.z.weight=0.1"]
STEPS = [*PLAIN_SGD, "train.batch_size=5"]  # the last step has one row, and so a rank without any


def squared_normalisers(model, tokenizer, prompt, reply):
    prompt_ids = tokenizer.encode(f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n")
    ids = torch.tensor([prompt_ids + tokenizer.encode(f"{reply}<|im_end|>")])
    return model(ids).logits[0, len(prompt_ids) - 1 : -1].logsumexp(-1).square()


@pytest.mark.parametrize(("recipe", "more"), [("sft", []), ("sft", ["train.packing=true"]), ("dpo", [])], ids=str)
def test_a_term_moves_the_weights_by_its_gradient_in_plain_pytorch(small_run, tiny_model, recipe, more):
    one_step = [*small_run[recipe], *PLAIN_SGD, "adapter=none", "train.batch_size=11", *more]
    without, with_term = train_here(recipe, *one_step), train_here(recipe, *one_step, *Z_LOSS)

    model, tokenizer = AutoModelForCausalLM.from_pretrained(tiny_model), AutoTokenizer.from_pretrained(tiny_model)
    replies = [(row["prompt"], row.get("completion") or row["chosen"]) for row in ROWS[recipe][:11]]
    rows = [squared_normalisers(model, tokenizer, *reply) for reply in replies]
    term = 0.1 * (torch.cat(rows) if recipe == "sft" else torch.stack([row.mean() for row in rows])).mean()
    term.backward()
    before = without.weights
    expected = {name: before[name] - 0.05 * weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(with_term.weights, expected, atol=1e-6, rtol=0)
    assert with_term.metrics[1]["loss/z"] == pytest.approx(term.item(), abs=1e-5)
    assert with_term.losses[0] == pytest.approx(without.losses[0] + term.item(), abs=1e-5)
    assert with_term.summary["eval_before"]["loss"] == without.summary["eval_before"]["loss"]


@pytest.mark.slow_after(1)
@pytest.mark.processes
@pytest.mark.parametrize("recipe", ROWS)
@pytest.mark.parametrize(
    ("layout", "speed"), [("ddp", "auto"), ("ddp", "off"), ("fsdp", "auto"), ("zero2", "off"), ("zero3", "auto")]
)
def test_a_term_gives_the_same_weights_on_two_ranks_and_at_either_speed(small_run, recipe, layout, speed):
    overrides = [*small_run[recipe], *STEPS, *Z_LOSS, *plugin("FirstRankScores")]
    one = reference(recipe, *overrides)
    assert one.summary["fast_path"]["on"]
    assert_same_training(reference(recipe, *overrides, "speed=off"), one)

    spread = [f"parallel={layout}", f"speed={speed}", "train.micro_batch_size=2", "output_dir=two"]
    codes, printed = forked.run(recipe, [*overrides, *spread], 2)
    assert codes == [0, 0], printed
    assert bool(Result(Path("two")).summary["fast_path"]["on"]) == (speed == "auto")
    assert_same_training(Result(Path("two")), one)


def test_a_callbacks_score_reaches_the_log_the_summary_and_the_report(small_run):
    each_step = ["train.eval_strategy=steps", "train.eval_steps=1", "train.save_steps=1"]
    best = ["train.load_best_model_at_end=true", "train.metric_for_best_model=steps", "train.greater_is_better=false"]
    run = train_here("sft", *small_run["sft"], *STEPS, *Z_LOSS, *plugin("FirstRankScores"), *each_step, *best)

    assert [step["eval_steps"] for step in run.metrics] == [0, 1, 2, 3]
    assert [step["eval_perplexity"] for step in run.metrics] == [math.exp(step["eval_loss"]) for step in run.metrics]
    assert run.summary["eval_before"].keys() == {"loss", "token_accuracy", "perplexity", "steps"}
    assert run.summary["eval_after"]["perplexity"] == pytest.approx(run.metrics[1]["eval_perplexity"])
    page = (run.folder / "report.html").read_text()
    assert ("<h3>perplexity" in page, "<h3>loss/z" in page, "<h3>runtime" in page) == (True, True, False)


def test_a_term_that_is_no_tensor_is_refused(small_run):
    class Detached(Plugin):
        def attach(self, trainer, run):
            trainer.loss_terms["mean"] = lambda logits, labels: logits.mean().item()

    with pytest.raises(UserError, match='the loss term "mean" must return a tensor'):
        train_here("sft", *small_run["sft"], plugins=[Detached()])
