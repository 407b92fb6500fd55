"""The settings of a method whose samples depend only on the seed, the step and the row."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator

from recipes.compat.library_fields import field_defaults
from recipes.compat.models import stored_quantization
from recipes.core.config import Config
from recipes.core.errors import UserError
from recipes.core.run import BaseModel, PreparedData
from recipes.models.loading import model_config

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


def check_model_for_vllm(config: Config, model: BaseModel, data: PreparedData) -> None:
    """Raise `UserError` if vLLM is to sample, and its copy of the base model could not take this run's weights."""
    if not config.trainer_settings.get("use_vllm"):
        return
    if data.added_token_ids or model.adapter_token_ids or model.resized_to:
        raise UserError(f"vLLM loads the base model, which lacks the tokens that this run adds. {_WITHOUT_VLLM}")
    if model.has_router and config.quantization.name != "none":
        raise UserError(
            "TRL cannot hand quantized experts to vLLM. Use quantization=none, or leave train.use_vllm out."
        )
    if stored_quantization(model_config(model, trusted=False)):
        raise UserError(
            f"the files of {model.name} are quantized, so vLLM could not take plain weights in their place. "
            "Name the unquantized model, or leave train.use_vllm out."
        )


def vllm_context_length(config: Config, model: BaseModel, data: PreparedData) -> int:
    """Return `train.vllm_max_model_length`, or by default the most tokens that a prompt and its reply can have.

    vLLM's own default is the model's whole context, and vLLM does not start unless its cache has room for that.
    """
    settings = config.trainer_settings
    if settings.get("vllm_max_model_length"):
        return settings["vllm_max_model_length"]
    length = data.max_length + settings["max_completion_length"]
    return min(length, model.max_positions or length)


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
        yield "train.use_vllm=true needs vLLM. Install it with `pip install 'tunewright[vllm]'`, or leave that out."
    if config.model.trust_remote_code:
        yield f"vLLM would fetch the model's own code anew, not at the run's commit. {_WITHOUT_VLLM}"
    if config.adapter.passed_on.get("lora_bias"):
        yield "TRL cannot hand an adapter's biases to vLLM. Leave adapter.lora_bias or train.use_vllm out."
    if config.quantization.name == "int8":
        yield "TRL cannot hand int8 weights to vLLM. Use quantization=nf4, or leave train.use_vllm out."
