"""SimPO: tune on pairs with no reference model, by TRL's `CPOTrainer`. A recipe that does not come with Tunewright.

tunewright simpo.py dataset.path=my_pairs.jsonl parallel=ddp
tunewright preview recipe=simpo.py dataset.path=my_pairs.jsonl
"""

from tunewright import NO_LOSS, PAIRS, MemoryNeeds, Recipe, run_as_command


def build_trainer(run):
    # Imported here, so that --help and mistakes are answered without loading torch.
    from trl.experimental.cpo import CPOTrainer

    from tunewright import StepTrainer, adapted_model, trainer_arguments

    class SimPOTrainer(StepTrainer, CPOTrainer):
        def store_metrics(self, metrics, train_eval="train"):
            # TRL's mean logits include padding, so they would depend on the micro-batch.
            super().store_metrics({name: value for name, value in metrics.items() if "logits" not in name}, train_eval)

    args = trainer_arguments(run, loss_type="simpo", cpo_alpha=0.0, max_length=run.data.max_length)
    return SimPOTrainer(run, adapted_model(run), args=args, data_collator=collate)


def collate(pairs):
    """Return the batch that `CPOTrainer` takes, from Tunewright's tokenized pairs."""
    import torch
    from trl.trainer.utils import pad

    batch = {}
    for position, side in enumerate(("chosen", "rejected")):
        rows = [PAIRS.sequences(pair)[position] for pair in pairs]
        ids = [torch.tensor(row["input_ids"]) for row in rows]
        batch[f"{side}_input_ids"] = pad(ids)
        batch[f"{side}_attention_mask"] = pad([torch.ones_like(one) for one in ids])
        batch[f"{side}_labels"] = pad([torch.tensor(row["labels"]) for row in rows], NO_LOSS)
    return batch


def score(train, pair, of_first_model):
    """Return one held-out pair's loss and margin, for `evaluate`."""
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
