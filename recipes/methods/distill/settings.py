"""Distillation's settings: their checks, whose replies are learnt, and the memory that they need."""

from __future__ import annotations

from collections.abc import Iterator

from recipes.config.plugins import provided
from recipes.core.config import Config
from recipes.core.layout import ParallelLayout
from recipes.core.run import BaseModel, MemoryNeeds, Plan, PreparedData
from recipes.data.row_kinds.prompts import has_reply
from recipes.methods.sampling.settings import check_model_for_vllm, sampling_problems, vllm_share

_ROWS_LOOKED_AT = 1000


def check(config: Config) -> Iterator[str]:
    """Yield what is wrong with the config for distillation, each problem with its fix."""
    yield from sampling_problems(config)
    if not config.teacher.name:
        yield "name the model to learn from, as in teacher.name=HuggingFaceTB/SmolLM2-360M-Instruct."
    beta = config.trainer_settings["beta"]
    if not 0 <= beta <= 1:
        yield f"train.beta={beta}: expected 0 for the forward KL, 1 for the reverse, or a mix between them."
    layout = provided(ParallelLayout).get(config.parallel.name)
    if layout and layout.spans_devices:
        yield (
            f"parallel={layout.name} would put the student's and the teacher's heads on different devices. "
            "Use parallel=fsdp, or teacher.quantization=nf4."
        )


def settle_replies(config: Config, model: BaseModel, data: PreparedData) -> tuple[Config, PreparedData]:
    """Refuse a model that vLLM cannot sample, and add a note of whose replies the teacher is asked about."""
    check_model_for_vllm(config, model, data)
    first_rows = data.train.take(min(_ROWS_LOOKED_AT, len(data.train)))
    have_replies = [has_reply(row) for row in first_rows]
    if config.teacher.replies == "student" or not any(have_replies):
        whose = "the student's own samples"
    elif all(have_replies):
        whose = "the rows' replies; with teacher.replies=student, about the student's own"
    else:
        whose = "the rows' replies, or the student's samples where they have none"
    return config, data.with_note(f"the teacher is asked about {whose}")


def memory(config: Config, plan: Plan) -> MemoryNeeds:
    """Return what distillation holds beside the two models: a sample for each row, since any may lack a reply."""
    return MemoryNeeds(sampled_tokens=config.trainer_settings["max_completion_length"], engine_share=vllm_share(config))
