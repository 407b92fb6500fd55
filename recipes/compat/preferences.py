"""What TRL's DPO and KTO trainers have no setting for: taking the reference's scores from us, and one pair's loss."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from trl import DPOConfig, DPOTrainer, KTOTrainer

from recipes.compat.checks import check_libraries
from recipes.compat.patching import replaced
from recipes.core.rows import LOSS_BY_TOKEN, Scored


class LateScoringDPOTrainer(DPOTrainer):
    """TRL's DPO trainer, except that its constructor leaves the reference's scores to us."""

    def take_reference_scores_from_batches(self) -> None:
        """Have the loss read `ref_chosen_logps` and `ref_rejected_logps` from each batch, and run no reference."""
        self.precompute_ref_logps = True

    def scaling_sft_loss(self, scale: torch.Tensor) -> AbstractContextManager[None]:
        """Multiply the weight of the `sft` loss by `scale` until the block ends."""
        weights = list(self.loss_weights)
        for position, loss_type in enumerate(self.loss_types):
            if loss_type == "sft":
                weights[position] = weights[position] * scale
        return replaced(self, "loss_weights", weights)

    def _precompute_ref_logps(self, dataset: Any, *_: Any) -> Any:
        """Return the dataset unscored.

        TRL would score it in its constructor, where a sharded model cannot run yet, and through a cache file that
        crashes on two ranks.
        """
        return dataset


class GivenKlKTOTrainer(KTOTrainer):
    """TRL's KTO trainer, for batches that bring their `ref_logps`, and their negated KL term as `ref_KL_logps`.

    TRL would estimate the KL term from the rows of one micro-batch on one rank.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.precompute_ref_logps = True

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        """Return the dataset as it is, since its rows are tokenized already."""
        return dataset

    def _compute_kl_logps(self, model: Any, batch: dict[str, Any]) -> Any:
        """Return zero, so that TRL's KL term, which is this minus `ref_KL_logps`, is the one that the batch brings."""
        return batch["ref_KL_logps"].new_zeros(1)


def pair_loss(settings: Mapping[str, Any], pair: Sequence[Scored], of_reference: Sequence[Scored]) -> dict[str, float]:
    """Return TRL's DPO loss and reward margin for one pair whose tokens the model and the reference have scored.

    TRL has its many losses inside one method of its trainer, which also runs both models and averages over a batch.
    That method is called here on a stand-in whose models replay the scores. Tests hold the result to a real trainer's.
    """
    check_libraries()
    trainer = _StandInTrainer(settings, _ReplayingModel(pair), _ReplayingModel(of_reference))
    mask = pad_sequence([torch.ones(len(side.log_probs), dtype=torch.long) for side in pair], batch_first=True)
    mask = torch.nn.functional.pad(mask, (1, 0))  # one token stands for the prompt
    loss = DPOTrainer._compute_loss(trainer, trainer.model, {"input_ids": mask, "completion_mask": mask}, False)

    chosen, _ = pair
    sft_weight = dict(zip(trainer.loss_types, trainer.loss_weights, strict=True)).get("sft", 0.0)
    return {
        "loss": float(loss),
        LOSS_BY_TOKEN: -sft_weight * float(chosen.log_probs.mean()),
        "reward_margin": trainer._metrics["eval"]["rewards/margins"][0],
    }


class _ReplayingModel(torch.nn.Module):
    """Answers any call with a pair's known scores, in the form that TRL's fused head gives them."""

    is_activation_checkpointing = False
    activation_checkpointing_disable = None
    activation_checkpointing_enable = None

    def __init__(self, pair: Sequence[Scored]) -> None:
        super().__init__()
        self.eval()
        known = {}
        for name in ("log_probs", "is_top1", "log_sum_sq_probs"):
            known[name] = pad_sequence([getattr(side, name) for side in pair], batch_first=True)
        unused = torch.zeros_like(known["log_probs"])
        self._outputs = SimpleNamespace(**known, entropy=unused, mean_logits=unused)

    def forward(self, **_: Any) -> SimpleNamespace:
        return self._outputs


class _StandInTrainer:
    """Has what TRL's DPO loss reads of a trainer. Any other attribute, also of `args`, is the setting of that name."""

    aux_loss_enabled = False
    precompute_ref_logps = False
    accelerator = SimpleNamespace(device="cpu", gather=lambda values: values, gather_for_metrics=lambda values: values)

    def __init__(self, settings: Mapping[str, Any], model: _ReplayingModel, ref_model: _ReplayingModel) -> None:
        self._settings = settings
        self.model = model
        self.ref_model = ref_model
        self.args = self
        self._metrics: dict[str, dict[str, list[float]]] = {"eval": defaultdict(list)}
        self._total_train_tokens = 0
        self.loss_types = settings["loss_type"]
        self.loss_weights = settings.get("loss_weights") or [1.0] * len(self.loss_types)

    def __getattr__(self, name: str) -> Any:
        """Return the run's setting of that name, or else TRL's default."""
        if name in self._settings:
            return self._settings[name]
        return getattr(DPOConfig, name)
