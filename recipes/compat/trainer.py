"""transformers' trainer, with a public name for each private method that Tunewright must override or call."""

from __future__ import annotations

from typing import Any

import torch
from datasets import Dataset
from transformers import Trainer
from trl.trainer.utils import add_fused_lm_head

from recipes.compat.checks import check_libraries
from recipes.compat.datasets import unchangeable
from recipes.compat.models import causal_model
from recipes.compat.patching import keeping_targets


class HookedTrainer(Trainer):
    """Goes before one of TRL's trainers among a class's bases."""

    def __init__(self, model: torch.nn.Module, train: Dataset, held_out: Dataset | None, **arguments: Any) -> None:
        """The trainer gets rows that are tokenized already, and leaves the trained weights' types alone."""
        check_libraries()
        # TRL casts a quantized model's adapter to bf16, in which small updates are lost.
        trainable = [(parameter, parameter.data) for parameter in model.parameters() if parameter.requires_grad]
        forward = causal_model(model).forward
        with keeping_targets():  # a trainer may copy the adapter, as its reference
            super().__init__(
                model=model,
                train_dataset=unchangeable(train),
                eval_dataset=held_out and unchangeable(held_out),
                **arguments,
            )
        self.train_dataset: Any = train
        self.eval_dataset: Any = held_out
        for parameter, data in trainable:
            if parameter.dtype != data.dtype:
                parameter.data = data
        if causal_model(model).forward == forward:  # the fast path is checked through it, and older trainers add none
            add_fused_lm_head(causal_model(model))

    def check_gradients(self, norm: Any) -> None:
        """Just before the optimizer's step. No callback is told the norm by then."""

    def save_checkpoint(self) -> None:
        super()._save_checkpoint(self.model_wrapped, None)

    def load_weights(self, checkpoint: str) -> None:
        super()._load_from_checkpoint(checkpoint)

    def load_best_weights(self) -> None:
        super()._load_best_model()

    def save_optimizer(self, checkpoint: str) -> None:
        """With its scheduler."""
        super()._save_optimizer_and_scheduler(checkpoint)

    def load_optimizer(self, checkpoint: str) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)

    def log_and_save(self) -> None:
        """As at the end of a step."""
        self.control.should_log, self.control.should_evaluate, self.control.should_save = True, False, True
        self._maybe_log_save_evaluate(self._tr_loss, None, self.model_wrapped, None, self.state.epoch, None, None)

    def take_metrics(self, mode: str) -> dict[str, float]:
        """What TRL noted of a micro-batch, taken away before TRL can average it as if all were equal."""
        store = getattr(self, "_metrics", getattr(self, "_stored_metrics", {mode: {}}))  # by the trainer's age
        noted = {name.removeprefix("eval_"): values[-1] for name, values in store[mode].items()}
        store[mode].clear()
        noted.pop("num_tokens", None)
        return noted

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            self._tr_loss.zero_()  # the trainer subtracts it from itself, which leaves a NaN in it for good
        super().log(logs, start_time)

    def _get_grad_norm(self, model: torch.nn.Module, grad_norm: Any = None) -> Any:
        self.check_gradients(norm := super()._get_grad_norm(model, grad_norm=grad_norm))
        return norm

    def _run_epoch(self, **arguments: Any) -> None:
        """From the last step's checkpoint, the trainer would take one more."""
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
