"""Under `speed=auto`, joins the rows of an SFT pass into one sequence, so that no time goes to padding."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from recipes.core.errors import UserError
from recipes.core.group import from_all_ranks
from recipes.core.plugin import Plugin
from recipes.core.run import Run
from recipes.core.terminal import warn

if TYPE_CHECKING:
    from transformers import Trainer

_PROBE_LENGTH = 4


class SpeedPlugin(Plugin):
    def trainer_arguments(self, run: Run) -> dict[str, Any]:
        if run.config.speed == "off":
            return {}
        arguments: dict[str, Any] = {} if run.recipe.takes_pairs else {"padding_free": True}
        if "pad_to_multiple_of" not in run.config.trainer_settings:
            arguments["pad_to_multiple_of"] = None  # TRL would round every pass up to 128 tokens
        return arguments

    def attach(self, trainer: Trainer, run: Run) -> None:
        import torch

        if trainer.args.pad_to_multiple_of is None:
            # cuDNN's attention plans anew for every length that it meets, which is why TRL rounds lengths up.
            torch.backends.cuda.enable_cudnn_sdp(False)
        if "seq_lengths" in run.data.train.column_names or getattr(trainer.data_collator, "padding_free", False):
            trainer.when_ready.append(lambda: _pad_unless_rows_stay_apart(trainer, run))


def _pad_unless_rows_stay_apart(trainer: Trainer, run: Run) -> None:
    # Outliers in int8, and experts that share a matmul, let rows touch each other's last digits in any case.
    is_noisy = run.plan.quantization.value == "int8" or run.model.has_router
    if all(from_all_ranks(_leak(trainer) <= (0.05 if is_noisy else 1e-5))):
        return
    kind = trainer.model.config.model_type
    if "seq_lengths" in run.data.train.column_names:
        raise UserError(f"a {kind} model lets packed rows see each other. Set train.packing=false.")
    trainer.data_collator.padding_free = False
    warn(f"a {kind} model lets joined rows see each other, so passes are padded instead. The result is the same.")


def _leak(trainer: Trainer) -> float:
    """How far the second of two joined rows' logits move when the first is replaced, against the first's own."""
    import torch
    from accelerate.utils import send_to_device

    def logits(first: int) -> torch.Tensor:
        ids = [*range(first, first + _PROBE_LENGTH), *range(10, 10 + _PROBE_LENGTH)]
        batch = trainer.data_collator([{"input_ids": ids, "seq_lengths": [_PROBE_LENGTH] * 2}])
        del batch["labels"]
        return (
            trainer.model(**send_to_device(batch, trainer.args.device), use_cache=False).logits[0, : len(ids)].float()
        )

    trainer.model.eval()
    try:
        with torch.no_grad():
            own, other = (logits(20) - logits(30)).abs().split(_PROBE_LENGTH)
    except (TypeError, ValueError):  # the model does not take the arguments that mark where rows begin
        return 1.0
    return (other.max() / own.max()).item()
