"""GRPO's settings: their defaults and checks, and the memory that they need."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from recipes.core.config import Config
from recipes.core.defaults import DefaultRules, Length
from recipes.core.run import BaseModel, MemoryNeeds, Plan, PreparedData
from recipes.methods.checks import reference_problems
from recipes.methods.rewards.functions import NAME_THE_REWARDS
from recipes.methods.sampling.settings import check_model_for_vllm, sampling_problems, vllm_share

DEFAULT_RULES = DefaultRules(
    learning_rate=1e-4,
    batch_size=8,
    length=Length(wanted_steps=50, most_epochs=10, for_what="GRPO"),
    large_file_exponent=0.5,
)
CHOICES = {
    "loss_type": ("dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"),
    "scale_rewards": ("group", "batch", "none"),
    "multi_objective_aggregation": ("sum_then_normalize", "normalize_then_sum"),
    "importance_sampling_level": ("token", "sequence"),
}


def check(config: Config) -> Iterator[str]:
    """Yield what is wrong with the config for GRPO, each problem with its fix."""
    settings = config.trainer_settings
    if not config.rewards:
        yield NAME_THE_REWARDS
    yield from sampling_problems(config)
    if settings["beta"]:
        yield from reference_problems(config)
    if settings["num_generations"] < 2:
        yield f"train.num_generations={settings['num_generations']}: a group needs 2 replies or more to compare."


def check_rows(config: Config, model: BaseModel, data: PreparedData) -> tuple[Config, PreparedData]:
    """Refuse a model that vLLM cannot sample. The config and the rows are returned unchanged."""
    check_model_for_vllm(config, model, data)
    return config, data


def arguments(config: Config) -> dict[str, Any]:
    """Return the arguments of `GRPOConfig` that follow from others. TRL's batches count replies, and ours prompts."""
    settings = config.trainer_settings
    return {
        "per_device_train_batch_size": config.train.batch_size * settings["num_generations"],
        "per_device_eval_batch_size": settings["num_generations_eval"] or settings["num_generations"],
        "vllm_importance_sampling_correction": False,
    }


def memory(config: Config, plan: Plan) -> MemoryNeeds:
    """Return what GRPO holds beside the model: its samples, and a reference if the loss has a KL term."""
    settings = config.trainer_settings
    return MemoryNeeds(
        reference=bool(settings["beta"]),
        samples=settings["num_generations"],
        sampled_tokens=settings["max_completion_length"],
        engine_share=vllm_share(config),
    )
