"""transformers' trainer, with a public name for each private method that Tunewright must override or call.

It also has the passes over one micro-batch, which steer the trainer by swapping its attributes for a while.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer
from trl.trainer.utils import add_fused_lm_head

from recipes.compat.checks import check_libraries
from recipes.compat.datasets import unchangeable
from recipes.compat.models import causal_model
from recipes.compat.patching import keeping_targets, replaced

Batch = dict[str, Any]
LossFunction = Callable[[torch.nn.Module, Batch], torch.Tensor]
# The endings of the names of a batch's floats that only the loss reads.
# Rounded to bf16, a log-probability of -200 would be off by up to 0.5.
_NUMBERS_FOR_THE_LOSS = ("logps", "advantages", "num_items_in_batch")


class HookedTrainer(Trainer):
    """Goes before one of TRL's trainers among a class's bases."""

    loss_is_scaled_for_ga = True  # so the trainer does not divide a loss by the number of micro-batches
    current_gradient_accumulation_steps = 1  # the loop sets it, but the dry run comes before that
    # Whether the batches bring sampled replies. TRL's online trainers would otherwise sample for each micro-batch.
    batches_bring_samples = False

    def __init__(self, model: torch.nn.Module, train: Dataset, held_out: Dataset | None, **arguments: Any) -> None:
        """Give the trainer rows that are tokenized already, and keep it from casting the trained weights."""
        check_libraries()
        self._loss_scale = 1.0
        trainable = [(parameter, parameter.data) for parameter in model.parameters() if parameter.requires_grad]
        forward_before = causal_model(model).forward

        with keeping_targets():  # a trainer may copy the adapter, as its reference
            super().__init__(
                model=model,
                train_dataset=unchangeable(train),
                eval_dataset=held_out and unchangeable(held_out),
                **arguments,
            )
        self.train_dataset: Any = train
        self.eval_dataset: Any = held_out

        # TRL casts a quantized model's adapter to bf16, in which small updates are lost.
        for parameter, data in trainable:
            if parameter.dtype != data.dtype:
                parameter.data = data
        # The fast path is checked through the fused head, and TRL's older trainers add none.
        if causal_model(model).forward == forward_before:
            add_fused_lm_head(causal_model(model))

    # One micro-batch at a time.

    def backward_pass(self, model: torch.nn.Module, batch: Batch, *, scale: float, ends_step: bool) -> torch.Tensor:
        """Compute TRL's loss on a micro-batch, multiply it by `scale`, add its gradients, and return it.

        `ends_step` marks a step's last pass, at which DeepSpeed takes the optimizer's step.
        """
        self.accelerator.sync_gradients = ends_step
        # DDP's ranks never talk here, so one can run out of memory without leaving the others waiting.
        if ends_step and not isinstance(model, DistributedDataParallel):
            syncing: AbstractContextManager[None] = nullcontext()
        else:
            syncing = self.accelerator.no_sync(model)

        with syncing, replaced(self, "_loss_scale", scale):
            if self.batches_bring_samples:  # an online trainer's own method only times the step
                return Trainer.training_step(self, model, batch, None)
            return super().training_step(model, batch, None)

    def backward_pass_of(self, loss: LossFunction, model: torch.nn.Module, batch: Batch) -> torch.Tensor:
        """Add the gradients of another loss than TRL's, under the same autocast and loss scaling, and return it."""

        def compute_loss(model: torch.nn.Module, inputs: Batch, **_: Any) -> torch.Tensor:
            return loss(model, inputs)

        with replaced(self, "compute_loss", compute_loss):
            return self.backward_pass(model, batch, scale=1.0, ends_step=False)

    def forward_pass(self, model: torch.nn.Module, batch: Batch) -> torch.Tensor:
        """Return TRL's loss on a held-out micro-batch, without gradients."""
        with self.gathering_nothing():
            loss, _, _ = super().prediction_step(model, batch, prediction_loss_only=True)
        return loss

    def compute_loss(self, model: torch.nn.Module, inputs: Batch, **options: Any) -> torch.Tensor:
        """Return TRL's loss on this rank's micro-batch alone, times the scale that `backward_pass` was given."""
        with self.gathering_nothing():
            return super().compute_loss(model, inputs, **options) * self._loss_scale

    def gathering_nothing(self) -> AbstractContextManager[None]:
        """Keep TRL from gathering metrics from all ranks, which fails when they hold unequally many rows."""
        return replaced(self, "accelerator", _ThisRankOnly(self.accelerator))

    def take_metrics(self, mode: str) -> dict[str, float]:
        """Remove and return the metrics that TRL noted of the last micro-batch. `mode` is "train" or "eval".

        TRL would average them as if all micro-batches were equally large.
        """
        if hasattr(self, "_metrics"):
            noted = self._metrics[mode]
        elif hasattr(self, "_stored_metrics"):  # TRL's older trainers
            noted = self._stored_metrics[mode]
        else:
            return {}
        metrics = {name.removeprefix("eval_"): values[-1] for name, values in noted.items()}
        noted.clear()
        metrics.pop("num_tokens", None)
        return metrics

    def check_gradients(self, norm: Any) -> None:
        """Look at the gradients' norm just before the optimizer's step, when no callback has been told it yet."""

    # Checkpoints. A subclass overrides these in place of the private methods below.

    def save_checkpoint(self) -> None:
        """Write the checkpoint of this step."""
        super()._save_checkpoint(self.model_wrapped, None)

    def write_checkpoint_in(self, parent: Path) -> None:
        """Write this step's `checkpoint-STEP` into another folder than the usual one, and remove no older ones."""
        with replaced(self.args, "output_dir", str(parent)), replaced(self.args, "save_total_limit", None):
            super()._save_checkpoint(self.model_wrapped, None)

    def load_weights(self, checkpoint: str) -> None:
        """Load the weights of the checkpoint that a run continues from."""
        super()._load_from_checkpoint(checkpoint)

    def load_best_weights(self) -> None:
        """Load the weights of the best checkpoint, for `load_best_model_at_end`."""
        super()._load_best_model()

    def save_optimizer(self, checkpoint: str) -> None:
        """Write the optimizer's and the scheduler's state into a checkpoint."""
        super()._save_optimizer_and_scheduler(checkpoint)

    def load_optimizer(self, checkpoint: str) -> None:
        """Load the optimizer's and the scheduler's state from a checkpoint."""
        super()._load_optimizer_and_scheduler(checkpoint)

    def log_and_save(self) -> None:
        """Log the steps since the last entry and write a checkpoint, as the loop does at the end of a step."""
        self.control.should_log = True
        self.control.should_evaluate = False
        self.control.should_save = True
        self._maybe_log_save_evaluate(self._tr_loss, None, self.model_wrapped, None, self.state.epoch, None, None)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Log as usual, and clear the running loss.

        The trainer clears it by subtracting it from itself, which would leave a NaN in it for good.
        """
        if "loss" in logs:
            self._tr_loss.zero_()
        super().log(logs, start_time)

    # The private methods.

    def _prepare_inputs(self, inputs: Batch) -> Batch:
        """Move a batch to the device. An online trainer samples here, which is skipped if the batch brings samples.

        Under DeepSpeed the trainer casts all floats to the model's 16 bits, so the loss's own numbers are put back.
        """
        if self.batches_bring_samples:
            prepared = Trainer._prepare_inputs(self, inputs)
        else:
            prepared = super()._prepare_inputs(inputs)
        if self.is_deepspeed_enabled:
            for name, value in inputs.items():
                if name.endswith(_NUMBERS_FOR_THE_LOSS) and torch.is_tensor(value):
                    prepared[name] = value.to(self.args.device)
        return prepared

    def _get_grad_norm(self, model: torch.nn.Module, grad_norm: Any = None) -> Any:
        """Return the gradients' norm, once `check_gradients` has seen it."""
        norm = super()._get_grad_norm(model, grad_norm=grad_norm)
        self.check_gradients(norm)
        return norm

    def _run_epoch(self, **arguments: Any) -> None:
        """Run an epoch unless all steps are done. From the last step's checkpoint, the trainer would take one more."""
        if self.state.global_step < self.state.max_steps:
            super()._run_epoch(**arguments)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self.save_checkpoint()

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self.load_weights(resume_from_checkpoint)

    def _load_best_model(self) -> None:
        self.load_best_weights()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self.save_optimizer(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        self.load_optimizer(checkpoint)


class _ThisRankOnly:
    """The accelerator, except that gathering and reducing return this rank's own values."""

    num_processes = 1

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def gather(self, values: torch.Tensor) -> torch.Tensor:
        return values

    def reduce(self, values: torch.Tensor, **_: Any) -> torch.Tensor:
        return values

    gather_for_metrics = gather
