"""The parts of the trainer, each without a trainer. They are held to plain PyTorch on a tiny model."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from trl.trainer.utils import add_fused_lm_head

from recipes import RunError, UserError
from recipes.config.compose import compose
from recipes.config.recipes import find_recipe
from recipes.core.run import NO_LOSS, MicroBatchLimit
from recipes.core.trainer import RankState
from recipes.data.row_kinds import COMPLETIONS
from recipes.pipeline.checks import check
from recipes.pipeline.preparation import prepare
from recipes.run_folder.folder import checkpoint_folder, checkpoint_steps
from recipes.training.batches import padded_batch
from recipes.training.checkpoints import Checkpointer, damage_of, last_checkpoint
from recipes.training.held_out import HeldOutScorer, LogitMetrics
from recipes.training.out_of_memory import MemoryRecovery, StepDoesNotFit
from recipes.training.reference import Reference, ReferenceScores
from recipes.training.scoring import Scorer
from recipes.training.step_runner import StepRunner
from recipes.training.steps import StepCollator

pytestmark = pytest.mark.quick
CPU = torch.device("cpu")


@pytest.fixture
def run(small_run):
    recipe = find_recipe("sft")
    start, planner = check(recipe, compose(recipe, [*small_run["sft"], "output_dir=run"]), (), None, has_table=False)
    return prepare(start, planner, None, None)[0]


@pytest.fixture
def rank(run, tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model).eval()
    return RankState(run, CPU, model, running_model=model)


@pytest.fixture
def rows(run):
    return list(run.data.train)


def collator(rows_at_once):
    return StepCollator(padded_batch, COMPLETIONS, "tokens", 0, 1, MicroBatchLimit(rows=rows_at_once))


def mean_loss(model, batch):
    return model(**batch).loss


def take_gradients(model):
    gradients = [parameter.grad.clone() for parameter in model.parameters()]
    model.zero_grad()
    return gradients


def plain_log_probs(model, row):
    ids, labels = torch.tensor(row["input_ids"]), torch.tensor(row["labels"])
    log_probs = model(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])[:, 0]
    return log_probs[labels[1:] != NO_LOSS].detach()


def test_the_step_runner_adds_up_the_gradients_of_one_large_batch(rank, rows):
    endings = []

    def backward_pass_of(loss, model, batch):
        value = loss(model, batch)
        value.backward()
        return value.detach()

    def backward_pass(model, batch, *, scale, ends_step):
        endings.append(ends_step)
        return backward_pass_of(lambda model, batch: mean_loss(model, batch) * scale, model, batch)

    runner = StepRunner(backward_pass, backward_pass_of, take_metrics=lambda mode: {})
    terms = {"z": lambda logits, labels: logits.logsumexp(-1).square()}
    results = runner.run(rank, rank.model, collator(4)(rows), terms, "tokens")
    ours = take_gradients(rank.model)

    batch = padded_batch(rows)
    output = rank.model(**batch)
    whole = output.loss + output.logits[:, :-1][batch["labels"][:, 1:] != NO_LOSS].logsumexp(-1).square().mean()
    whole.backward()
    torch.testing.assert_close(ours, take_gradients(rank.model), atol=1e-5, rtol=1e-4)
    assert sum(result.loss for result in results).item() == pytest.approx(whole.item(), rel=1e-5)
    assert endings == [False, False, True]
    assert all("loss/z" in result.metrics for result in results)


def test_the_held_out_scorer_weights_each_token_alike(rank, rows):
    metrics = LogitMetrics(
        row_metrics={"nll": lambda logits, labels: torch.nn.functional.cross_entropy(logits, labels, reduction="none")},
        compute_metrics=lambda prediction: {"rows": len(prediction.label_ids)},
    )
    scorer = HeldOutScorer(torch.no_grad()(mean_loss), lambda mode: {}, metrics)
    for step_rows in (rows[:8], rows[8:]):
        scorer.score_step(rank, rank.model, collator(3)(step_rows))  # as if another rank had run out of memory
        scorer.add_step(scorer.score_step(rank, rank.model, collator(2)(step_rows)))

    expected = pytest.approx(mean_loss(rank.model, padded_batch(rows)).item(), rel=1e-5)
    assert scorer.means() == {"loss": expected, "nll": expected}
    assert scorer.computed_metrics() == {"rows": 11}
    assert len(scorer.groups(1)) == 2


@pytest.mark.parametrize("has_fused_head", [True, False])
def test_the_scorer_gives_the_log_probabilities_of_plain_pytorch(rank, rows, has_fused_head, monkeypatch):
    expected = [plain_log_probs(rank.model, row) for row in rows]
    if has_fused_head:
        add_fused_lm_head(rank.model)
    monkeypatch.setattr("recipes.training.logit_pieces._LOGITS_AT_ONCE", 5 * rank.model.config.vocab_size)
    rank.model.generation_config.eos_token_id = [rank.run.data.stop_token_id]

    scores = Scorer(rank.model, CPU, MicroBatchLimit(rows=4), has_fused_head=has_fused_head).score(rows)
    torch.testing.assert_close([score.log_probs for score in scores], expected, atol=1e-5, rtol=0)
    assert (scores[0].is_top1 is None) == has_fused_head


def test_the_reference_of_an_adapter_is_the_model_without_it(rank, rows):
    expected = plain_log_probs(rank.model, rows[0])
    add_fused_lm_head(rank.model)
    model = get_peft_model(rank.model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    scorer = Scorer.on_rank(dataclasses.replace(rank, model=model, running_model=model), MicroBatchLimit(rows=4))

    (of_reference,) = Reference(model, None).score(scorer, rows[:1])
    (of_model,) = scorer.score(rows[:1])
    torch.testing.assert_close(of_reference.log_probs, expected, atol=1e-5, rtol=0)
    assert not torch.allclose(of_model.log_probs, expected, atol=1e-3)


@pytest.mark.parametrize("has_adapter", [True, False])
def test_no_other_model_is_passed_off_as_the_reference(rank, has_adapter):
    model, run = rank.model, rank.run
    if has_adapter:  # an earlier run's, of which TRL has made no frozen copy
        model = get_peft_model(model, LoraConfig(target_modules="all-linear"))
        run = dataclasses.replace(run, model=dataclasses.replace(run.model, adapter=Path("earlier")))
    with pytest.raises(UserError, match="keeps no reference"):
        Reference.of(run, model, None)


def failing_above(most_rows):
    def work(step):
        sizes = [len(micro_batch.rows) for micro_batch in step["micro_batches"]]
        noise = torch.rand(1).item()
        if max(sizes) > most_rows:
            raise torch.OutOfMemoryError("out of memory")
        return sizes, noise

    return work


def test_memory_recovery_halves_the_micro_batches_and_takes_the_random_state_back(rank, rows):
    deal = collator(8)
    recovery = MemoryRecovery([], is_checkpointing=False)
    torch.manual_seed(0)
    sizes, noise = recovery.until_it_fits(rank, deal, deal(rows[:8]), failing_above(2), trains=True)
    torch.manual_seed(0)
    assert (sizes, deal.limit.rows, noise) == ([2, 2, 2, 2], 2, torch.rand(1).item())


def test_memory_recovery_gives_up_on_a_row_that_does_not_fit_alone(rank, rows):
    recovery = MemoryRecovery([], is_checkpointing=False)
    with pytest.raises(StepDoesNotFit, match=r"(?s)does not fit even alone.*train\.activation_checkpointing=true"):
        recovery.until_it_fits(rank, collator(2), collator(2)(rows), failing_above(0), trains=True)


def writing(step):
    return lambda parent: (parent / f"checkpoint-{step}" / "weights").write_text(f"of step {step}")


def test_the_checkpointer_keeps_the_latest_and_the_best_with_their_extras(run):
    checkpointer, scores = Checkpointer(run, writes=True), ReferenceScores("scores.json")
    checkpointer.extras.append(scores)
    for step in (1, 2, 3, 4):
        scores[step] = [0.1 * step, -1.0]
        checkpointer.save(step, writing(step), limit=3, best_step=1)
    assert checkpoint_steps(run.folder) == [4, 3, 1]
    assert last_checkpoint(run) == checkpoint_folder(run.folder, 4)

    scores.clear()
    checkpointer.load_extras(checkpoint_folder(run.folder, 3))
    assert scores == {step: [0.1 * step, -1.0] for step in (1, 2, 3)}


def test_a_checkpoint_that_fails_leaves_the_earlier_one_and_nothing_of_its_own(run):
    def failing(parent):
        writing(2)(parent)
        raise OSError("the disk is full")

    checkpointer = Checkpointer(run, writes=True)
    checkpointer.save(1, writing(1), limit=1, best_step=None)
    with pytest.raises(OSError, match="full"):
        checkpointer.save(2, failing, limit=1, best_step=None)
    first = checkpoint_folder(run.folder, 1)
    assert (list(first.parent.iterdir()), damage_of(first)) == ([first], None)

    (first / "weights").write_text(json.dumps("changed"))
    with pytest.raises(RunError, match="its weights has changed"):
        checkpointer.check_whole(first)
