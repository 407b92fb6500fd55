"""Tune a language model on pairs of a better and a worse reply (DPO).

`recipes.pipeline` checks the config, prepares the pairs and starts the ranks. Each rank then calls `build_trainer`.
The reference is always the model as it was before the first step, be that a base model or an earlier run's result.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from recipes.core.composing.trl_settings import explaining_refusals
from recipes.core.config import Config
from recipes.core.run import Recipe, Run
from recipes.pipeline import run_as_command

if TYPE_CHECKING:
    from transformers import Trainer

# These losses compare the pairs of a pass with each other, or average over all its tokens.
_GROUPED_LOSSES = ("aot", "aot_unpaired", "sft")
# With these, a new adapter changes nothing until it is trained.
_NEUTRAL_INITS = (True, "gaussian")


def build_trainer(run: Run) -> Trainer:
    # Imported here, so that --help and mistakes are answered without loading torch.
    from trl import DPOConfig

    from recipes.training.assembly import adapted_model, load_model, trainer_arguments
    from recipes.training.dpo_trainer import StepDPOTrainer

    scores_ahead = run.config.scores_pairs_ahead(run.plan.parallel.value)
    args = trainer_arguments(run, DPOConfig, **({"precompute_ref_log_probs": True} if scores_ahead else {}))
    model = adapted_model(run)
    # Under an adapter the base weights serve both models, and scores computed beforehand need no second model.
    needs_copy = not run.config.adapter.enabled and not args.precompute_ref_log_probs
    reference = load_model(run) if needs_copy else None
    with explaining_refusals():
        trainer = StepDPOTrainer(run, model, ref_model=reference, args=args)

    # TRL freezes a copy of the adapter as the reference. For a new adapter, turning it off is the same and faster.
    is_new = run.model.adapter is None and run.config.adapter.start in _NEUTRAL_INITS
    if run.config.adapter.enabled and (is_new or args.precompute_ref_log_probs):
        model.delete_adapter("ref")
    elif run.config.adapter.enabled:  # TRL's copy misses what belongs to the embeddings: LoRA's, and added tokens
        for name, weight in model.named_parameters():
            if name.endswith(".default"):
                model.get_parameter(f"{name.removesuffix('default')}ref").data.copy_(weight.data)
    return trainer


def check(config: Config) -> Iterator[str]:
    settings = config.trainer_settings
    if config.dataset.train_on != "replies":
        yield f"dataset.train_on={config.dataset.train_on} is for SFT. DPO compares the replies, so leave it out."
    if not settings["beta"] > 0:
        yield f"train.beta={settings['beta']}: expected a number above 0, such as 0.1."
    if not settings["loss_type"]:
        yield "train.loss_type names no loss. Give one or more, such as [sigmoid]."
    if not config.adapter.enabled:
        return
    moves_reference = "changes the base weights, which DPO's reference shares. Use an adapter without it."
    if (bias := config.adapter.passed_on.get("bias", "none")) != "none":
        yield f"adapter.bias={bias} {moves_reference}"
    if config.adapter.start not in (*_NEUTRAL_INITS, False, "orthogonal"):
        yield f"adapter.init_lora_weights={config.adapter.start} {moves_reference}"
    if settings.get("sync_ref_model"):
        yield "train.sync_ref_model needs a reference model of its own. Add adapter=none, or leave it out."


def warn(config: Config) -> Iterator[str]:
    settings = config.trainer_settings
    for loss in settings["loss_type"]:
        if loss in _GROUPED_LOSSES:
            yield (
                f"the {loss} loss is computed over each pass, "
                "so the result depends on the number of ranks and on train.micro_batch_size."
            )
    if config.adapter.enabled and config.adapter.dropout and settings.get("disable_dropout", True):
        yield "DPO turns dropout off, the adapter's too. To keep it, add train.disable_dropout=false."


RECIPE = Recipe("dpo", takes_pairs=True, config_class="DPOConfig", build_trainer=build_trainer, check=check, warn=warn)

if __name__ == "__main__":
    run_as_command(RECIPE)
