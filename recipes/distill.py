"""Teach a language model the distribution of a larger one (distillation).

Each rank holds the whole teacher. TRL compares the two heads a few tokens at a time, so no whole logits are held.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from recipes.config.plugins import provided
from recipes.config.sampling import refuse_added_tokens_under_vllm, sampling_problems, vllm_share
from recipes.core.config import Config
from recipes.core.layout import ParallelLayout
from recipes.core.run import BaseModel, MemoryNeeds, Plan, PreparedData, Recipe, Run
from recipes.data.row_kinds.prompts import COMPLETIONS_OR_PROMPTS, has_reply
from recipes.pipeline import run_as_command

if TYPE_CHECKING:
    from transformers import Trainer

_ROWS_LOOKED_AT = 1000
_OR = "; with teacher.replies=student, about the student's own"


def build_trainer(run: Run) -> Trainer:
    # Imported here, so that --help and mistakes are answered without loading torch.
    from recipes.training.build import adapted_model, load_teacher, trainer_arguments
    from recipes.training.distillation_trainer import StepDistillationTrainer

    args, student = trainer_arguments(run), adapted_model(run)
    trainer = StepDistillationTrainer(run, student, args=args)
    trainer.set_teacher(load_teacher(run, student))
    return trainer


def check(config: Config) -> Iterator[str]:
    yield from sampling_problems(config)
    if not config.teacher.name:
        yield "name the model to learn from, as in teacher.name=HuggingFaceTB/SmolLM2-360M-Instruct."
    if not 0 <= (beta := config.trainer_settings["beta"]) <= 1:
        yield f"train.beta={beta}: expected 0 for the forward KL, 1 for the reverse, or a mix between them."
    if (layout := provided(ParallelLayout).get(config.parallel.name)) and layout.spans_devices:
        yield f"parallel={layout.name} would part the two heads. Use parallel=fsdp, or teacher.quantization=nf4."


def settle_replies(config: Config, model: BaseModel, data: PreparedData) -> tuple[Config, PreparedData]:
    """Refuse rows with tokens that vLLM lacks, and note whose replies the teacher is asked about."""
    refuse_added_tokens_under_vllm(config, model, data)
    given = set(map(has_reply, data.train.take(min(_ROWS_LOOKED_AT, len(data.train)))))
    if config.teacher.replies == "student" or given == {False}:
        whose = "the student's own samples"
    else:
        whose = "the rows' replies" + (", or the student's samples where they have none" if False in given else _OR)
    return config, replace(data, notes=(*data.notes, f"the teacher is asked about {whose}"))


def memory(config: Config, plan: Plan) -> MemoryNeeds:
    """Any row may lack a reply."""
    return MemoryNeeds(sampled_tokens=config.trainer_settings["max_completion_length"], engine_share=vllm_share(config))


RECIPE = Recipe(
    "distill",
    rows=COMPLETIONS_OR_PROMPTS,
    config_class="DistillationConfig",
    build_trainer=build_trainer,
    defaults="distill",
    own_keys=("teacher", "train.max_completion_length"),
    check=check,
    settle=settle_replies,
    memory=memory,
    for_sample=("teacher.name=HuggingFaceTB/SmolLM2-360M-Instruct", "train.num_train_epochs=2"),
    without={"padding-free": "TRL's distillation calls the layers by itself"},
)

if __name__ == "__main__":
    run_as_command(RECIPE)
