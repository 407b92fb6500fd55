"""The settings of a method whose samples depend only on the seed, the step and the row."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator

from recipes.compat.library_fields import field_defaults
from recipes.core.config import Config
from recipes.core.errors import UserError
from recipes.core.run import BaseModel, PreparedData

# These steer TRL's own sampling, which is never run. Each is refused if it is set.
_OF_TRLS_SAMPLING = (
    "generation_kwargs",
    "chat_template_kwargs",
    "cache_implementation",
    "use_transformers_continuous_batching",
    "use_transformers_paged",
    "log_completions",
    "max_tool_calling_iterations",
    "generation_batch_size",
    "steps_per_generation",
    "use_adaptive_entropy",
    "sync_ref_model",
    "vllm_importance_sampling_correction",
    "teacher_model_name_or_path",
    "teacher_model_revision",
    "teacher_model_init_kwargs",
)
_MUST_BE_ONE = ("num_iterations", "top_entropy_quantile")
_WITHOUT_VLLM = "Leave train.use_vllm out, and the model in training samples by itself."


def sampling_problems(config: Config) -> Iterator[str]:
    """Yield the `train.*` settings of sampling that cannot be honoured, each with its fix."""
    settings = config.trainer_settings
    unsupported = [name for name in _OF_TRLS_SAMPLING if settings.get(name)]
    unsupported += [name for name in _MUST_BE_ONE if settings.get(name, 1) != 1]
    for name in unsupported:
        fix = "Use the teacher.* keys." if name.startswith("teacher") else "Leave it out."
        yield f"train.{name} is not supported, since Tunewright samples a whole step's replies itself. {fix}"

    for name in ("temperature", "max_completion_length"):
        value = settings.get(name, 1)
        if value is None or not value > 0:
            yield f"train.{name}={value}: expected a number above 0."
    for name in ("top_k", "num_generations_eval"):
        value = settings.get(name)
        if value is not None and value < 0:
            yield f"train.{name}={value}: expected 0 or more."
    if settings.get("use_vllm"):
        yield from _vllm_problems(config)


def refuse_added_tokens_under_vllm(config: Config, model: BaseModel, data: PreparedData) -> None:
    """Raise `UserError` if vLLM is to sample and the model has added tokens, as a chat template may have caused."""
    if config.trainer_settings.get("use_vllm") and (data.added_token_ids or model.adapter_token_ids):
        raise UserError(f"vLLM loads the base model, which lacks the tokens that this run adds. {_WITHOUT_VLLM}")


def vllm_share(config: Config) -> float:
    """Return the share of each GPU that vLLM takes, which is 0 unless it runs beside the ranks."""
    settings = config.trainer_settings
    if not settings.get("use_vllm"):
        return 0
    settings = field_defaults("GRPOConfig") | settings
    if settings["vllm_mode"] != "colocate":  # a server has GPUs of its own
        return 0
    return settings["vllm_gpu_memory_utilization"]


def _vllm_problems(config: Config) -> Iterator[str]:
    """Yield what keeps vLLM from sampling for this run, each with its fix."""
    if not importlib.util.find_spec("vllm"):
        yield "train.use_vllm=true needs vLLM. Install it with `pip install 'trl[vllm]'`, or leave that out."
    if config.model.trust_remote_code:
        yield f"vLLM would fetch the model's own code anew, not at the run's commit. {_WITHOUT_VLLM}"
    if config.quantization.name == "int8":
        yield "TRL cannot hand int8 weights to vLLM. Use quantization=nf4, or leave train.use_vllm out."
