"""Checks the `train.*` settings before any weights are downloaded, by our own rules and by TRL's."""

from __future__ import annotations

import typing
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from typing import Any

from recipes.compat.library_fields import declared_types, import_config_class
from recipes.core.config import Config
from recipes.core.errors import UserError, did_you_mean, first_line
from recipes.core.run import DeviceKind, Recipe

# To check settings with these prefixes, transformers asks CUDA about the GPU, which must wait for the ranks.
_PREFIXES_THAT_NEED_A_DEVICE = ("tf32", "torch_compile")
# The other strategies would make a step's rows depend on the number of ranks.
_CHOICES_OF_ALL_RECIPES = {"train_sampling_strategy": ("random", "sequential")}
_MAX_OPTIONS_BESIDE_A_HINT = 8


def wrong_choices(recipe: Recipe, config: Config) -> Iterator[str]:
    """Yield a problem for each `train.*` value that is not among the recipe's choices for that key.

    TRL would refuse some of these values only at the first step.
    """
    for name, options in {**_CHOICES_OF_ALL_RECIPES, **recipe.choices}.items():
        yield from _values_not_among(config, name, options)


def check_trl_settings(recipe: Recipe, config: Config, device: DeviceKind) -> None:
    """Raise `UserError` for `train.*` settings that cannot work, or that TRL's config class or scheduler refuses."""
    import torch
    from transformers import get_scheduler

    config_class = import_config_class(recipe.config_class)
    problems: list[str] = []
    for name, annotation in declared_types(config_class).items():
        options = _enum_values(annotation)
        if options:
            problems.extend(_values_not_among(config, name, options))
    problems.extend(_unavailable_trackers(config))
    problems.extend(_unusable_settings(config, device))
    if problems:
        raise UserError(*problems)

    settings = {
        key: value for key, value in config.trainer_settings.items() if not key.startswith(_PREFIXES_THAT_NEED_A_DEVICE)
    }
    # Asking the real class for its device would start accelerate's state and the process group.
    class_on_cpu = type(config_class.__name__, (config_class,), {"device": torch.device("cpu"), "world_size": 1})
    with explaining_refusals():
        settings.update(recipe.arguments(config))
        args = class_on_cpu(**settings, bf16=False)
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=args.learning_rate)
        get_scheduler(
            args.lr_scheduler_type,
            optimizer,
            num_warmup_steps=1,
            num_training_steps=10,
            scheduler_specific_kwargs=args.lr_scheduler_kwargs,
        )


def _enum_values(annotation: Any) -> list[str]:
    """Return the values of each enum in a union such as `SchedulerType | str`."""
    values: list[str] = []
    for member_type in typing.get_args(annotation):
        if isinstance(member_type, type) and issubclass(member_type, Enum):
            values.extend(member.value for member in member_type)
    return values


def _unavailable_trackers(config: Config) -> Iterator[str]:
    """Yield a problem for each experiment tracker in `train.report_to` that is unknown or not installed."""
    trackers = config.trainer_settings.get("report_to") or []
    if isinstance(trackers, str):
        trackers = [trackers]
    for name in trackers:
        if name in ("none", "all"):
            continue
        from transformers.integrations import INTEGRATION_TO_CALLBACK, get_available_reporting_integrations

        if name not in INTEGRATION_TO_CALLBACK:
            yield f"train.report_to={name} is not an option.{did_you_mean(name, INTEGRATION_TO_CALLBACK)}"
        elif name not in get_available_reporting_integrations():
            yield f"train.report_to={name} needs that package. Install it with `pip install {name}`."


def _unusable_settings(config: Config, device: DeviceKind) -> Iterator[str]:
    """Yield a problem for each setting that TRL accepts, but that would fail or do nothing in this run."""
    settings = config.trainer_settings
    if settings.get("save_only_model"):
        yield "train.save_only_model would leave checkpoints that no run can continue from. Leave it out."
    if settings.get("use_liger_kernel"):
        yield "train.use_liger_kernel is deprecated, as TRL fuses the head and the loss by itself. Leave it out."
    for key in ("activation_offloading", "tf32"):
        if settings.get(key) and device != "cuda":
            yield f"train.{key}=true needs a CUDA GPU. Leave it out."
    if "train.eval_steps" in config.given and settings.get("eval_strategy") == "no":
        yield "train.eval_steps has no effect by itself. Add train.eval_strategy=steps."


@contextmanager
def explaining_refusals() -> Iterator[None]:
    """Turn the errors by which TRL and PEFT refuse a setting into `UserError`. Their messages are meant for users."""
    try:
        yield
    except (ValueError, NotImplementedError, ImportError) as error:
        on_one_line = " ".join(str(error).split())
        raise UserError(f"these settings were refused: {on_one_line or first_line(error)}") from error


def _values_not_among(config: Config, name: str, options: Sequence[str]) -> Iterator[str]:
    """Yield a problem if the value of `train.<name>`, or any item of its list, is not one of `options`."""
    value = getattr(config.train, name, None)
    items = value if isinstance(value, list) else [value]
    for item in items:
        if item is None or item in options:
            continue
        hint = did_you_mean(str(item), options)
        problem = f"train.{name}={item} is not an option.{hint}"
        if not hint or len(options) <= _MAX_OPTIONS_BESIDE_A_HINT:
            problem += f" The options are {', '.join(options)}."
        yield problem
