"""What an accelerate config's DeepSpeed settings mean in our keys. Each that changes the result is kept or refused."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from recipes.config.trl_file import Translation
from recipes.core.errors import UserError

_BATCH = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_OF_ADAM = {"lr": "train.learning_rate", "eps": "train.adam_epsilon", "weight_decay": "train.weight_decay"}
_ADAM_DEFAULTS = {"lr": 1e-3, "eps": 1e-8, "weight_decay": 0.0, "betas": [0.9, 0.999]}  # DeepSpeed's
_SCHEDULES = {"WarmupLR": "constant_with_warmup", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
# These change what is computed, and nothing here does what they do.
_WITHOUT_A_KEY = ["amp", "compression_training", "curriculum_learning", "data_efficiency", "progressive_layer_drop"]
_WITHOUT_A_KEY += ["quantize_training", "zero_quantized_weights", "zero_quantized_gradients", "torch_autocast"]


def translate_deepspeed(file: Mapping[str, Any], ranks: int, given: Collection[str]) -> Translation:
    """`given` are the keys that the command sets. Those have the last word, as over any file."""
    done = Translation()
    _precision(file, done)
    clipping = _unless_auto(file, "gradient_clipping")
    if clipping is not None:
        done.add("gradient_clipping", {"train.max_grad_norm": clipping})
    problems = [
        *_batch(file, ranks, given, done),
        *_optimizer(file.get("optimizer"), given, done),
        *_scheduler(file.get("scheduler"), given),
        *_without_a_key({**file, **file.get("zero_optimization", {})}),
    ]
    if file.get("fp16", {}).get("enabled") and _unless_auto(file["fp16"], "loss_scale"):
        problems.append("a fixed fp16.loss_scale cannot be honoured, as the scale follows the gradients. Set it to 0.")
    if problems:
        raise UserError(*problems)
    return done


def _unless_auto(section: Mapping[str, Any], key: str) -> Any:
    """None for a value that the file leaves to the trainer."""
    return None if section.get(key) == "auto" else section.get(key)


def _precision(file: Mapping[str, Any], done: Translation) -> None:
    switches = {key: file[key].get("enabled", False) for key in ("bf16", "bfloat16", "fp16") if key in file}
    enabled = [key for key, switch in switches.items() if switch is True]
    if enabled:
        done.add(enabled[0], {"precision": "fp16" if enabled[0] == "fp16" else "bf16"})
    elif switches.keys() - {"fp16"} and not any(switches.values()):
        done.add(", ".join(switches), {"precision": "fp32"})


def _batch(file: Mapping[str, Any], ranks: int, given: Collection[str], done: Translation) -> Iterator[str]:
    whole, rows, steps = (_unless_auto(file, key) for key in _BATCH)
    if whole:
        done.add(_BATCH[0], {"train.batch_size": whole})
    elif rows:
        why = f"{rows} rows a device x {steps or 1} accumulated x {ranks} ranks"
        done.add(_BATCH[1], {"train.batch_size": rows * (steps or 1) * ranks}, why)
    elif steps not in (None, 1) and "train.batch_size" not in given:
        yield (
            f"gradient_accumulation_steps: {steps} does not say how many rows a step has. "
            f"Add train.batch_size=ROWS, which is the rows on a device x {steps} x {ranks} ranks."
        )


def _optimizer(optimizer: Mapping[str, Any] | None, given: Collection[str], done: Translation) -> Iterator[str]:
    if not optimizer:
        return
    parameters = _ADAM_DEFAULTS | optimizer.get("params", {})
    kind = str(optimizer.get("type"))
    is_adamw = kind.lower() == "adamw" or (kind.lower() == "adam" and parameters.get("adam_w_mode", True))
    if not is_adamw and "train.optim" not in given:
        yield f"the optimizer {kind} cannot be honoured. Name one of transformers' with train.optim=NAME."
    settings = {ours: _unless_auto(parameters, theirs) for theirs, ours in _OF_ADAM.items()}
    betas = _unless_auto(parameters, "betas")
    if betas:
        settings["train.adam_beta1"], settings["train.adam_beta2"] = betas
    done.add("optimizer", {key: value for key, value in settings.items() if value not in (None, "auto")}, "as AdamW")


def _scheduler(scheduler: Mapping[str, Any] | None, given: Collection[str]) -> Iterator[str]:
    """DeepSpeed's schedules warm up along another curve than transformers' do, so none is taken for the other."""
    if not scheduler or "train.lr_scheduler_type" in given:
        return
    kind, parameters = str(scheduler.get("type")), scheduler.get("params", {})
    nearest = [f"train.lr_scheduler_type={_SCHEDULES.get(kind, 'NAME')}"]
    for theirs, ours in (("warmup_num_steps", "train.warmup_steps"), ("warmup_max_lr", "train.learning_rate")):
        value = _unless_auto(parameters, theirs)
        if value is not None:
            nearest.append(f"{ours}={value}")
    yield f"the scheduler {kind} cannot be honoured. For the nearest schedule, add {' '.join(nearest)}"


def _without_a_key(settings: Mapping[str, Any]) -> Iterator[str]:
    for key in _WITHOUT_A_KEY:
        value = settings.get(key)
        is_switched_off = isinstance(value, Mapping) and not value.get("enabled", True)
        if value and not is_switched_off:
            yield f"{key} cannot be honoured, and would change the result. Take it out."
