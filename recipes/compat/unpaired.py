"""TRL's KTO, GRPO and distillation trainers, for batches that are whole when they get them.

Each would prepare a batch by itself, from the rows of one micro-batch on one rank: a KL term, or sampled replies.
"""

from __future__ import annotations

from typing import Any

from transformers import Trainer
from trl import DistillationTrainer, GRPOTrainer, KTOTrainer


class GivenKlKTOTrainer(KTOTrainer):
    """A batch brings its `ref_logps`, and its KL as `ref_KL_logps` with the sign turned."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.precompute_ref_logps = True

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset

    def _compute_kl_logps(self, model: Any, batch: dict[str, Any]) -> Any:
        return batch["ref_KL_logps"].new_zeros(1)


class _GivenSamples:
    use_vllm: bool
    is_deepspeed_enabled: bool
    vllm_generation: Any
    current_gradient_accumulation_steps = 1  # the loop sets it, but the dry run comes before that

    def _prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return Trainer._prepare_inputs(self, inputs)

    def training_step(self, *arguments: Any) -> Any:
        """Past TRL's, which only times the step."""
        return Trainer.training_step(self, *arguments)

    def leave_whole(self, model: Any) -> None:
        """Under ZeRO-3, TRL asks every head whether it must be gathered, also one that was never sharded."""
        if self.is_deepspeed_enabled:
            from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

            for weight in model.get_output_embeddings().parameters():
                weight.ds_status = ZeroParamStatus.AVAILABLE

    def sample_in_vllm(self, prompts: list[list[int]]) -> list[list[int]]:
        self.vllm_generation.sync_weights()
        return self.vllm_generation.generate(prompts=prompts, images=None, num_generations=1)[1]


class GivenSamplesGRPOTrainer(_GivenSamples, GRPOTrainer):
    pass


class GivenSamplesDistillationTrainer(_GivenSamples, DistillationTrainer):
    def set_teacher(self, teacher: Any) -> None:
        """TRL's constructor would shard it under DeepSpeed, and refuse a head that is padded to another size."""
        self.leave_whole(teacher)
        self.teacher_models = {
            None: self.accelerator.prepare_model(teacher, device_placement=False, evaluation_mode=True)
        }
