"""Translates the flat YAML of TRL's command line and of the alignment handbook into our keys."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from recipes.compat.library_fields import declared_default, library_fields
from recipes.config import trl_keys
from recipes.config.keys import NO_HINT, key_problem, library_keys
from recipes.config.redirects import PEER_KEYS
from recipes.config.translation import Translation
from recipes.config.trl_datasets import DATA_KEYS, translate_data
from recipes.core.errors import Problems, UserError
from recipes.core.run import Recipe


def translate(recipe: Recipe, flat: Mapping[str, Any], *, is_whole: bool, devices: Any) -> Translation:
    """Return our settings for the keys of a TRL file, or raise `UserError` with all that cannot be honoured.

    `is_whole` says that the file describes a whole run of TRL's, so that keys which it lacks get TRL's defaults.
    `devices` is the command's value for `devices=`, if it has one.
    """
    translation = Translation()
    problems = Problems()
    remaining = {}  # each step below removes the keys that it has translated
    for key, value in flat.items():
        if value is None:
            with problems.collecting():
                _translate_null(recipe, key, translation)
        else:
            remaining[key] = value

    with problems.collecting():
        _translate_batch(recipe, remaining, translation, devices or flat.get("num_processes"), is_whole=is_whole)
    _translate_adapter(remaining, translation, is_whole=is_whole)
    _translate_precision(remaining, translation)
    _translate_quantization(remaining, translation)
    if is_whole:
        translation.add("(rows)", {"dataset.format": "trl"}, "they are read as TRL reads them")
    _translate_trained_tokens(recipe, remaining, translation, is_whole=is_whole)
    with problems.collecting():
        translate_data(_pop_keys(remaining, DATA_KEYS), translation, evaluates=_evaluates(flat))
    if remaining.get("dataset_text_field", "text") != "text":
        translation.add("dataset_text_field", {"dataset.columns.text": remaining.pop("dataset_text_field")})
    for key, value in remaining.items():
        with problems.collecting():
            _translate_key(recipe, key, value, translation)
    problems.raise_if_any()

    if is_whole:
        defaults = _trl_defaults(recipe, flat, translation.settings)
        translation.add("(not given)", defaults | trl_keys.TRL_BEHAVIOUR, "TRL's defaults")
    return translation


def _pop_keys(remaining: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """Remove each of `keys` that is in `remaining`, and return them with their values."""
    return {key: remaining.pop(key) for key in keys if key in remaining}


def _evaluates(flat: Mapping[str, Any]) -> bool:
    """Return whether a TRL file asks for any evaluation."""
    strategy = flat.get("eval_strategy", flat.get("evaluation_strategy"))
    return strategy not in ("no", False, None) or bool(flat.get("do_eval"))


def _translate_null(recipe: Recipe, key: str, translation: Translation) -> None:
    """Translate a key whose value is null. To TRL, a length of null means no limit. Other nulls set nothing."""
    if trl_keys.RENAMED.get(key) == "dataset.max_length":
        translation.add(key, {"dataset.max_length": "none"}, "only the model's own limit holds")
    elif key == "max_completion_length" and f"train.{key}" in recipe.own_keys:
        raise UserError(f"{key}: null cannot be honoured, as memory is planned for the longest reply. Give a number.")
    else:
        translation.add(key, {}, "it is null")


def _translate_key(recipe: Recipe, key: str, value: Any, translation: Translation) -> None:
    """Translate a key that does not depend on other keys. Raise `UserError` if we have no equivalent."""
    if key.endswith("_strategy") and value is False:
        value = "no"  # which YAML reads as false
    if key == "packing_strategy" and value == "ffd":
        value = "bfd"  # TRL renamed it
    variables = _environment_variables(key, value)

    if key in trl_keys.RENAMED:
        translation.add(key, {trl_keys.RENAMED[key]: value})
    elif key in trl_keys.NOT_NEEDED:
        translation.add(key, {}, trl_keys.NOT_NEEDED[key])
    elif key in trl_keys.FIXED_VALUES and trl_keys.FIXED_VALUES[key] == value:
        translation.add(key, {}, "that is always so here")
    elif variables is not None:
        translation.environment |= variables
        translation.add(key, {}, f"sets {', '.join(variables) or 'nothing'} in the environment")
    elif f"train.{key}" in library_keys(recipe):
        translation.add(key, {f"train.{key}": value})
    elif key == "reward_funcs" and "rewards" in recipe.own_keys:
        functions = value if isinstance(value, list) else [value]
        translation.add(key, {"rewards": [_reward_file(function) for function in functions]})
    else:
        raise UserError(_refusal_message(recipe, key, value))


def _environment_variables(key: str, value: Any) -> dict[str, str] | None:
    """Return the environment variables that a TRL key stands for, or None if it is another kind of key."""
    if key in trl_keys.TRACKER_KEYS:
        return {key.upper(): str(value)}
    if key == "use_cpu":
        return {"CUDA_VISIBLE_DEVICES": ""} if value else {}
    if key == "env" and isinstance(value, dict):
        return {str(name): str(text) for name, text in value.items()}
    return None


def _refusal_message(recipe: Recipe, key: str, value: Any) -> str:
    """Say that a key of a TRL file cannot be honoured, and what to do instead."""
    if key in PEER_KEYS:
        return f"{key} cannot be honoured: it is not a key here. Use {PEER_KEYS[key]}."
    if key in trl_keys.FIXED_VALUES:
        return f"{key}: {value} cannot be honoured, as it is always {trl_keys.FIXED_VALUES[key]} here. Take it out."

    # Reuse the advice for the override `train.KEY`, reworded for a file that has no such prefix.
    problem = key_problem(recipe, f"train.{key}") or f"Write it as train.{key}."
    problem = problem.replace(f"train.{key} is", "it is", 1)
    problem = problem.replace(f"unknown key train.{key}", "it is not a key here", 1)
    problem = problem.replace(NO_HINT, "Take it out.")
    return f"{key} cannot be honoured: {problem}"


def _reward_file(dotted_name: Any) -> str:
    """Turn `module.function`, which TRL imports from the current folder, into our `module.py:function`."""
    module, _, function = str(dotted_name).rpartition(".")
    if not module or module.startswith("trl."):
        raise UserError(
            f"reward_funcs: {dotted_name} cannot be honoured. Take it out, and give rewards=FILE.py:FUNCTION. "
            f"For one of TRL's own, that file needs only the line `from trl.rewards import {function}`."
        )
    return f"{module.replace('.', '/')}.py:{function}"


def _translate_batch(
    recipe: Recipe, remaining: dict[str, Any], translation: Translation, devices: Any, *, is_whole: bool
) -> None:
    """Set `train.batch_size`, the rows of a whole step, from TRL's rows per device and accumulation steps."""
    given = _pop_keys(remaining, trl_keys.TRL_BATCH_DEFAULTS)
    if not given and not is_whole:
        return
    factors = trl_keys.TRL_BATCH_DEFAULTS | given
    device_rows = _positive_integer("per_device_train_batch_size", factors["per_device_train_batch_size"])
    accumulation = _positive_integer("gradient_accumulation_steps", factors["gradient_accumulation_steps"])
    named_devices = _count_devices(devices)
    device_count = named_devices or 1
    batch_size = device_rows * accumulation * device_count
    reason = f"{device_rows} rows a device x {accumulation} accumulated x {device_count} device"
    if device_count > 1:
        reason += "s"

    # Where a trainer samples several replies to each prompt, TRL's batch counts replies, and ours counts prompts.
    default_group_size = declared_default(recipe.config_class, "num_generations")
    if default_group_size:
        group_size = _positive_integer("num_generations", remaining.get("num_generations", default_group_size))
        if batch_size % group_size:
            raise UserError(
                f"a step of {batch_size} replies ({reason}) is no whole number of groups of {group_size}. "
                "If the file was written for several devices, add devices=N."
            )
        batch_size //= group_size
        reason += f", at {group_size} replies to a prompt"

    if not named_devices:
        reason += "; if the file was written for several, add devices=N or train.batch_size=ROWS"
    translation.add(", ".join(given) or "(not given)", {"train.batch_size": batch_size}, reason)


def _count_devices(devices: Any) -> int:
    """Return how many devices a value of `devices=` names, or 0 if it is `auto` or absent."""
    if isinstance(devices, list):
        return len(devices)
    if isinstance(devices, int):
        return devices
    return 0


def _positive_integer(key: str, value: Any) -> int:
    """Return the key's value, or raise `UserError` unless it is a whole number from 1 up."""
    if type(value) is not int or value < 1:
        raise UserError(f"{key}: {value}: expected a whole number, 1 or more.")
    return value


def _translate_adapter(remaining: dict[str, Any], translation: Translation, *, is_whole: bool) -> None:
    """Translate `use_peft`, `use_dora` and the `lora_*` keys. A whole TRL file has an adapter only if it says so."""
    switches = _pop_keys(remaining, ("use_peft", "use_dora"))
    has_adapter = switches.get("use_peft", not is_whole)
    if not has_adapter:
        adapter = "none"
    elif switches.get("use_dora"):
        adapter = "dora"
    else:
        adapter = "lora"
    if switches or is_whole:
        translation.add(", ".join(switches) or "(no use_peft)", {"adapter": adapter})

    if not has_adapter:
        for key in _pop_keys(remaining, trl_keys.ADAPTER_KEYS):
            translation.add(key, {}, "use_peft is not true")
        return
    for key, our_key in trl_keys.ADAPTER_KEYS.items():
        if key in remaining:
            translation.add(key, {our_key: _adapter_value(key, remaining.pop(key))})
        elif is_whole and key in trl_keys.TRL_ADAPTER_DEFAULTS:
            translation.add(f"(no {key})", {our_key: trl_keys.TRL_ADAPTER_DEFAULTS[key]}, "TRL's default")
        elif is_whole and key == "lora_target_modules":
            translation.add(f"(no {key})", {}, "all linear layers are adapted, where PEFT would choose a few")


def _adapter_value(key: str, value: Any) -> Any:
    """Return the value of a `lora_*` key as PEFT takes it: one name becomes a list, and "all-linear" stands bare."""
    if isinstance(value, str) and key != "lora_target_modules":
        value = [value]
    if value == ["all-linear"]:
        return "all-linear"
    return value


def _translate_precision(remaining: dict[str, Any], translation: Translation) -> None:
    given = _pop_keys(remaining, ("bf16", "fp16", "dtype", "torch_dtype"))
    if given:
        translation.add(", ".join(given), {"precision": _precision(given)})


def _precision(given: Mapping[str, Any]) -> str:
    """Return our `precision` for TRL's `bf16`, `fp16` and dtype keys. A flag that is on wins over a dtype."""
    for flag in ("bf16", "fp16"):
        if given.get(flag):
            return flag
    for value in given.values():
        if str(value) in trl_keys.PRECISION_OF_DTYPE:
            return trl_keys.PRECISION_OF_DTYPE[str(value)]
    if "bf16" in given:  # and it is switched off
        return "fp32"
    return "auto"


def _translate_quantization(remaining: dict[str, Any], translation: Translation) -> None:
    """Set `quantization` from the bitsandbytes flags, if the file has any."""
    given = _pop_keys(remaining, ("load_in_4bit", "load_in_8bit", "use_bnb_nested_quant"))
    if not given:
        return
    if given.get("load_in_4bit"):
        settings = {"quantization": "nf4", "quantization.double_quant": bool(given.get("use_bnb_nested_quant"))}
    elif given.get("load_in_8bit"):
        settings = {"quantization": "int8"}
    else:
        settings = {"quantization": "auto"}
    translation.add(", ".join(given), settings)


def _translate_trained_tokens(
    recipe: Recipe, remaining: dict[str, Any], translation: Translation, *, is_whole: bool
) -> None:
    """Set `dataset.train_on` from the flags by which TRL chooses the tokens that carry loss."""
    flags = _pop_keys(remaining, ("assistant_only_loss", "completion_only_loss"))
    if not flags and not (is_whole and "completion_only_loss" in library_fields(recipe.config_class)):
        return
    if flags.get("assistant_only_loss"):
        train_on = "replies"
    elif flags.get("completion_only_loss") is False:
        train_on = "all"
    elif is_whole:
        train_on = "completion"
    else:
        train_on = "replies"
    translation.add(", ".join(flags) or "(loss)", {"dataset.train_on": train_on})


def _trl_defaults(recipe: Recipe, flat: Mapping[str, Any], translated: Mapping[str, Any]) -> dict[str, Any]:
    """Return TRL's default, in our keys, for each setting that the file leaves out and whose default differs here."""
    defaults = {}
    for name in trl_keys.KEYS_WITH_OTHER_DEFAULTS:
        our_key = trl_keys.RENAMED.get(name, f"train.{name}")
        if name in flat or our_key in translated:
            continue
        value = declared_default(recipe.config_class, name)
        if value is not None:
            defaults[our_key] = value

    fields = library_fields(recipe.config_class)
    if recipe.config_class == "DPOConfig":
        defaults["train.loss_type"] = ["sigmoid"]
    if "max_length" not in fields:
        defaults["dataset.max_length"] = "none"
    if "num_generations_eval" in fields:
        defaults["train.num_generations_eval"] = None  # as many as in training
    return {key: value for key, value in defaults.items() if key not in translated}
