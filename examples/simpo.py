"""SimPO: tune on pairs with no reference model, by TRL's `CPOTrainer`. A recipe that does not come with Tunewright.

tunewright simpo.py dataset.path=my_pairs.jsonl parallel=ddp
tunewright preview recipe=simpo.py dataset.path=my_pairs.jsonl
"""

from recipes import Recipe
from recipes.core.run import NO_LOSS, MemoryNeeds
from recipes.data.row_kinds import PAIRS
from recipes.pipeline import run_as_command


def build_trainer(run):
    # Imported here, so that --help and mistakes are answered without loading torch.
    from trl.experimental.cpo import CPOTrainer

    from recipes.training.build import adapted_model, trainer_arguments
    from recipes.training.step_trainer import StepTrainer

    class SimPOTrainer(StepTrainer, CPOTrainer):
        def store_metrics(self, metrics, train_eval="train"):
            # TRL's mean logits include padding, so they would depend on the micro-batch.
            super().store_metrics({name: value for name, value in metrics.items() if "logits" not in name}, train_eval)

    args = trainer_arguments(run, loss_type="simpo", cpo_alpha=0.0, max_length=run.data.max_length)
    return SimPOTrainer(run, adapted_model(run), args=args, data_collator=collate)


def collate(pairs):
    """From our tokenized pairs to the batch that `CPOTrainer` takes."""
    import torch
    from trl.trainer.utils import pad

    batch = {}
    for side, rows in zip(("chosen", "rejected"), zip(*map(PAIRS.sequences, pairs), strict=True), strict=True):
        ids = [torch.tensor(row["input_ids"]) for row in rows]
        batch[f"{side}_input_ids"] = pad(ids)
        batch[f"{side}_attention_mask"] = pad([torch.ones_like(one) for one in ids])
        batch[f"{side}_labels"] = pad([torch.tensor(row["labels"]) for row in rows], NO_LOSS)
    return batch


def score(train, pair, of_first_model):
    """One held-out pair's loss, for `evaluate`."""
    from torch.nn.functional import logsigmoid

    chosen, rejected = (train["beta"] * side.log_probs.mean() for side in pair)
    loss = -logsigmoid(chosen - rejected - train["simpo_gamma"])
    return {"loss": loss.item(), "reward_margin": (chosen - rejected).item()}


RECIPE = Recipe(
    "simpo",
    rows=PAIRS,
    config_class="CPOConfig",
    build_trainer=build_trainer,
    defaults={"train": {"beta": 2.0, "simpo_gamma": 0.5}, "default_learning_rate": {"adapter": 1e-5, "full": 1e-6}},
    memory=lambda config, plan: MemoryNeeds(logits=True),
    score=score,
    ranked_by="reward_accuracy",
)

if __name__ == "__main__":
    run_as_command(RECIPE)
