"""Translates the DeepSpeed settings of an accelerate config into our keys.

Each setting that changes the result of training is either kept or refused, and never ignored.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from recipes.config.translation import Translation
from recipes.core.errors import Problems, UserError

_ADAM_KEYS = {"lr": "train.learning_rate", "eps": "train.adam_epsilon", "weight_decay": "train.weight_decay"}
_ADAM_DEFAULTS = {"lr": 1e-3, "eps": 1e-8, "weight_decay": 0.0, "betas": [0.9, 0.999]}  # DeepSpeed's
_NEAREST_SCHEDULES = {"WarmupLR": "constant_with_warmup", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_SCHEDULER_KEYS = {"warmup_num_steps": "train.warmup_steps", "warmup_max_lr": "train.learning_rate"}
# These features change what is computed, and we have no equivalent.
_UNSUPPORTED = (
    "amp",
    "compression_training",
    "curriculum_learning",
    "data_efficiency",
    "progressive_layer_drop",
    "quantize_training",
    "zero_quantized_weights",
    "zero_quantized_gradients",
    "torch_autocast",
)


def translate_deepspeed(file: Mapping[str, Any], ranks: int, given: Collection[str]) -> Translation:
    """Return our settings for a DeepSpeed config, or raise `UserError` with all that cannot be honoured.

    `given` are the keys that the command sets. They override the file, so the file's setting is then no problem.
    """
    translation = Translation()
    _translate_precision(file, translation)
    clipping = _unless_auto(file, "gradient_clipping")
    if clipping is not None:
        translation.add("gradient_clipping", {"train.max_grad_norm": clipping})

    problems = Problems()
    with problems.collecting():
        _translate_batch(file, ranks, given, translation)
    with problems.collecting():
        _translate_optimizer(file.get("optimizer"), given, translation)
    with problems.collecting():
        _refuse_scheduler(file.get("scheduler"), given)
    problems.add(_unsupported_features(file))
    problems.raise_if_any()
    return translation


def _unless_auto(section: Mapping[str, Any], key: str) -> Any:
    """Return the key's value, or None if it is absent or "auto", which leaves the choice to the trainer."""
    value = section.get(key)
    if value == "auto":
        return None
    return value


def _translate_precision(file: Mapping[str, Any], translation: Translation) -> None:
    """Set `precision` to the first half precision that is enabled, or to fp32 if the file switches bf16 off."""
    switches = {key: file[key].get("enabled", False) for key in ("bf16", "bfloat16", "fp16") if key in file}
    for key, enabled in switches.items():
        if enabled is True:  # and not "auto"
            precision = "fp16" if key == "fp16" else "bf16"
            translation.add(key, {"precision": precision})
            return

    mentions_bf16 = "bf16" in switches or "bfloat16" in switches
    if mentions_bf16 and not any(switches.values()):
        translation.add(", ".join(switches), {"precision": "fp32"})


def _translate_batch(file: Mapping[str, Any], ranks: int, given: Collection[str], translation: Translation) -> None:
    """Set `train.batch_size` to the rows of a whole step. Refuse accumulation steps that come with no row count."""
    step_rows = _unless_auto(file, "train_batch_size")
    device_rows = _unless_auto(file, "train_micro_batch_size_per_gpu")
    accumulation = _unless_auto(file, "gradient_accumulation_steps")

    if step_rows:
        translation.add("train_batch_size", {"train.batch_size": step_rows})
    elif device_rows:
        accumulation = accumulation or 1
        translation.add(
            "train_micro_batch_size_per_gpu",
            {"train.batch_size": device_rows * accumulation * ranks},
            f"{device_rows} rows a device x {accumulation} accumulated x {ranks} ranks",
        )
    elif accumulation not in (None, 1) and "train.batch_size" not in given:
        raise UserError(
            f"gradient_accumulation_steps: {accumulation} does not say how many rows a step has. "
            f"Add train.batch_size=ROWS, which is the rows on a device x {accumulation} x {ranks} ranks."
        )


def _translate_optimizer(optimizer: Mapping[str, Any] | None, given: Collection[str], translation: Translation) -> None:
    """Take over AdamW's settings. Refuse another optimizer, unless the command names one with `train.optim`."""
    if not optimizer:
        return
    parameters = _ADAM_DEFAULTS | optimizer.get("params", {})
    kind = str(optimizer.get("type"))
    is_adamw = kind.lower() == "adamw" or (kind.lower() == "adam" and parameters.get("adam_w_mode", True))
    if not is_adamw and "train.optim" not in given:
        raise UserError(f"the optimizer {kind} cannot be honoured. Name one of transformers' with train.optim=NAME.")

    settings = {our_key: parameters[their_key] for their_key, our_key in _ADAM_KEYS.items()}
    betas = _unless_auto(parameters, "betas")
    if betas:
        settings["train.adam_beta1"], settings["train.adam_beta2"] = betas
    fixed = {key: value for key, value in settings.items() if value not in (None, "auto")}
    translation.add("optimizer", fixed, "as AdamW")


def _refuse_scheduler(scheduler: Mapping[str, Any] | None, given: Collection[str]) -> None:
    """Refuse a DeepSpeed scheduler and suggest the nearest of transformers', unless the command has chosen one.

    DeepSpeed's schedules warm up along another curve than transformers' do, so none is an exact translation.
    """
    if not scheduler or "train.lr_scheduler_type" in given:
        return
    kind = str(scheduler.get("type"))
    parameters = scheduler.get("params", {})
    nearest = [f"train.lr_scheduler_type={_NEAREST_SCHEDULES.get(kind, 'NAME')}"]
    for their_key, our_key in _SCHEDULER_KEYS.items():
        value = _unless_auto(parameters, their_key)
        if value is not None:
            nearest.append(f"{our_key}={value}")
    raise UserError(f"the scheduler {kind} cannot be honoured. For the nearest schedule, add {' '.join(nearest)}")


def _unsupported_features(file: Mapping[str, Any]) -> list[str]:
    """Return a problem for each feature that the file switches on and that we have no equivalent of."""
    problems = []
    settings = {**file, **file.get("zero_optimization", {})}
    for key in _UNSUPPORTED:
        value = settings.get(key)
        is_switched_off = isinstance(value, Mapping) and not value.get("enabled", True)
        if value and not is_switched_off:
            problems.append(f"{key} cannot be honoured, and would change the result. Take it out.")

    fp16 = file.get("fp16", {})
    if fp16.get("enabled") and _unless_auto(fp16, "loss_scale"):
        problems.append("a fixed fp16.loss_scale cannot be honoured, as the scale follows the gradients. Set it to 0.")
    return problems
