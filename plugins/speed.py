"""Under `speed=auto`, joins the rows of an SFT pass into one sequence, so that no time goes to padding."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from recipes.core.errors import UserError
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
        packed = "seq_lengths" in run.data.train.column_names
        if not (packed or getattr(trainer.data_collator, "padding_free", False)) or keeps_rows_apart(trainer):
            return
        kind = trainer.model.config.model_type
        if packed:
            raise UserError(f"a {kind} model lets packed rows see each other. Set train.packing=false.")
        trainer.data_collator.padding_free = False
        warn(f"a {kind} model lets joined rows see each other, so passes are padded instead. The result is the same.")


def keeps_rows_apart(trainer: Trainer) -> bool:
    """Whether the second of two joined rows is blind to the first: its output has no gradient there.

    Unlike a comparison of outputs, this needs no tolerance, in any precision or quantization.
    """
    import torch

    model, ids = trainer.model, list(range(2 * _PROBE_LENGTH))
    batch = trainer.data_collator([{"input_ids": ids, "seq_lengths": [_PROBE_LENGTH] * 2}])
    batch = {name: value.to(model.device) if torch.is_tensor(value) else value for name, value in batch.items()}
    del batch["labels"]
    embedded = []

    def watch(module: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()  # some models go on to change it in place

    was_training = model.training
    model.eval()
    try:
        with model.get_input_embeddings().register_forward_hook(watch), trainer.accelerator.autocast():
            logits = model(**batch, use_cache=False).logits
        (gradient,) = torch.autograd.grad(logits[0, len(ids) - 1].max(), embedded[0])
    except (TypeError, ValueError):  # the model does not take the arguments that mark where rows begin
        return False
    finally:
        model.train(was_training)
    return not gradient[0, :_PROBE_LENGTH].any()
