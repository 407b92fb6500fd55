"""DPO's settings: their defaults and checks, the memory that they need, and a held-out pair's loss under them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from recipes.core.config import Config
from recipes.core.defaults import DefaultRules, Length
from recipes.core.rows import Scored
from recipes.core.run import MemoryNeeds, Plan
from recipes.methods.checks import beta_problems, reference_problems

CHOICES = {
    "loss_type": (
        *("sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard"),
        *("aot", "aot_unpaired", "apo_zero", "apo_down", "discopop", "sft", "sigmoid_norm", "udpo"),
    ),
    "f_divergence_type": ("reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"),
}
# These losses compare the pairs of a micro-batch with each other.
_GROUPED_LOSSES = ("aot", "aot_unpaired")


def _rate_factors(settings: Mapping[str, Any]) -> dict[str, float]:
    """Lower the rate of a loss without the sft term, which would drive the chosen replies down with the rejected."""
    if "sft" in settings["loss_type"]:
        return {}
    return {"a loss without the sft term": 0.1}


DEFAULT_RULES = DefaultRules(
    learning_rate=1e-4,
    length=Length(wanted_steps=100, most_epochs=3, for_what="pairs"),
    large_file_exponent=0.5,
    rate_factors=_rate_factors,
)


def check(config: Config) -> Iterator[str]:
    """Yield what is wrong with the config for DPO, each problem with its fix."""
    settings = config.trainer_settings
    yield from beta_problems(config)
    losses = settings["loss_type"]
    if not losses:
        yield "train.loss_type names no loss. Give one or more, such as [sigmoid]."
    weights = settings.get("loss_weights")
    if weights and len(weights) != len(losses):
        yield f"train.loss_weights needs a number for each loss of train.loss_type, which is [{','.join(losses)}]."
    yield from reference_problems(config)
    if config.adapter.enabled and settings.get("sync_ref_model"):
        yield "train.sync_ref_model needs a reference model of its own. Add adapter=none, or leave it out."


def warn(config: Config) -> Iterator[str]:
    """Yield a warning for each loss that depends on how pairs are grouped, and for dropout that DPO turns off."""
    settings = config.trainer_settings
    for loss in settings["loss_type"]:
        # use_weighting multiplies the sft loss by the mean weight of the micro-batch's pairs.
        if loss in _GROUPED_LOSSES or (loss == "sft" and settings.get("use_weighting")):
            yield (
                f"the {loss} loss is computed over each micro-batch, "
                "so the result depends on the number of ranks and on train.micro_batch_size."
            )
    if config.adapter.enabled and config.adapter.dropout and settings.get("disable_dropout", True):
        yield "DPO turns dropout off, the adapter's too. To keep it, add train.disable_dropout=false."


def precomputes_reference(config: Config, plan: Plan) -> bool:
    """Return whether the untrained model scores all pairs before the first step, so that no second model is held."""
    if plan.layout.spreads_model:
        return True
    settings = config.trainer_settings
    by_default = config.speed == "auto" and not config.adapter.enabled and not settings.get("sync_ref_model")
    return settings.get("precompute_ref_log_probs", by_default)


def memory(config: Config, plan: Plan) -> MemoryNeeds:
    """Return what DPO holds beside the model: a reference, unless its scores are computed beforehand."""
    return MemoryNeeds(reference=not precomputes_reference(config, plan))


def score(settings: Mapping[str, Any], pair: Sequence[Scored], of_reference: Sequence[Scored]) -> dict[str, float]:
    """Return a held-out pair's loss and reward margin, for `evaluate`."""
    from recipes.compat.preferences import pair_loss

    return pair_loss(settings, pair, of_reference)
