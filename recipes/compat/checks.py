"""Checks at start-up that the libraries still have what Tunewright overrides or reaches for.

An override of a method that was renamed would never be called, and nothing would say so.
"""

from __future__ import annotations

import pkgutil
from importlib import metadata

from recipes.core.errors import UserError

# pyproject.toml allows no later minor version.
TESTED = {"trl": "1.20", "transformers": "5.27", "peft": "0.22", "accelerate": "1.16"}
RELIED_ON = {
    "transformers:Trainer": (
        "_get_grad_norm _run_epoch _save_checkpoint _load_from_checkpoint _load_best_model "
        "_save_optimizer_and_scheduler _load_optimizer_and_scheduler _maybe_log_save_evaluate get_resumed_dataloader"
    ),
    "transformers:PreTrainedModel": (
        "_no_split_modules _keep_in_fp32_modules _supports_attention_backend _supports_flash_attn "
        "_can_set_attn_implementation"
    ),
    "transformers.modeling_utils": "set_zero3_state",
    "transformers.integrations.deepspeed": "_hf_deepspeed_config_weak_ref",
    "transformers.integrations.mxfp4": "convert_moe_packed_tensors",
    "transformers:ProcessorMixin": "check_argument_for_proper_class get_attributes get_processor_dict",
    "transformers:PreTrainedConfig": "_attn_implementation",
    "transformers.modeling_layers:GradientCheckpointingLayer": "gradient_checkpointing",
    "transformers.core_model_loading": "WeightConverter WeightRenaming rename_source_key revert_weight_conversion",
    "trl:DPOTrainer": "_compute_loss _precompute_ref_logps",
    "trl:KTOTrainer": "_prepare_dataset _compute_kl_logps",
    "trl:GRPOTrainer": "_prepare_inputs",
    "trl:DistillationTrainer": "_prepare_inputs",
    "trl.trainer.utils": "_ChunkedLogProbFunction add_fused_lm_head is_triton_available",
    "trl.kernels.chunked_logprob": "_TRITON_AVAILABLE",
    "peft.utils.transformers_weight_conversion": (
        "convert_peft_config_for_transformers convert_peft_adapter_state_dict_for_transformers"
    ),
    "peft.tuners.tuners_utils:BaseTunerLayer": "_active_adapter _disable_adapters",
}


def check_libraries() -> None:
    """Raise `UserError` if the installed libraries lack any name in `RELIED_ON`."""
    missing = []
    for owner in RELIED_ON:
        for name in _missing_names(owner):
            missing.append(f"{name} in {owner.replace(':', '.')}")
    if missing:
        raise untested(", ".join(missing))


def are_tested() -> bool:
    """Return whether each library has the minor version that the tests ran on."""
    return all(metadata.version(name).startswith(f"{version}.") for name, version in TESTED.items())


def untested(what: str) -> UserError:
    """Return the error for libraries that lack `what`, with the command that installs the tested versions."""
    installed = ", ".join(f"{name} {metadata.version(name)}" for name in TESTED)
    tested = " ".join(f"'{name}=={version}.*'" for name, version in TESTED.items())
    return UserError(
        f"Tunewright relies on {what}, which the installed libraries lack: {installed}.\n"
        f"Install the tested versions: pip install {tested}"
    )


def _missing_names(owner: str) -> list[str]:
    """Return the names that Tunewright relies on and this module or class lacks."""
    try:
        found = pkgutil.resolve_name(owner)
    except (ImportError, AttributeError):
        found = None
    return [name for name in RELIED_ON[owner].split() if not hasattr(found, name)]
