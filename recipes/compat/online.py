"""What TRL's online trainers, such as GRPO's and distillation's, have no setting for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers import Trainer, TrainingArguments
from trl.trainer.utils import add_fused_lm_head

from recipes.compat.patching import replaced


@contextmanager
def loading_no_reference(args: TrainingArguments) -> Iterator[None]:
    """Keep a trainer that is made in this block from loading a reference model, as it does if `beta` is not 0."""
    with replaced(args, "beta", 0.0):
        yield


def set_reference(trainer: Trainer, reference: torch.nn.Module) -> None:
    """Give a trainer that was made under `loading_no_reference` its reference model, and its `beta` back."""
    add_fused_lm_head(reference, temperature=trainer.args.temperature)
    _mark_head_as_whole(trainer, reference)
    trainer.ref_model = reference
    trainer.beta = trainer.args.beta


def set_teacher(trainer: Trainer, teacher: torch.nn.Module) -> None:
    """Give the distillation trainer its teacher.

    TRL's constructor would shard the teacher under DeepSpeed, and refuse a head that is padded to another size.
    """
    _mark_head_as_whole(trainer, teacher)
    prepared = trainer.accelerator.prepare_model(teacher, device_placement=False, evaluation_mode=True)
    trainer.teacher_models = {None: prepared}


def _mark_head_as_whole(trainer: Trainer, model: torch.nn.Module) -> None:
    """Tell DeepSpeed that a frozen model's head needs no gathering. Under ZeRO-3, TRL asks that of every head."""
    if not trainer.is_deepspeed_enabled:
        return
    from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

    for weight in model.get_output_embeddings().parameters():
        weight.ds_status = ZeroParamStatus.AVAILABLE
