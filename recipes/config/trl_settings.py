"""Has TRL check the `train.*` settings before weights are downloaded."""

from __future__ import annotations

import dataclasses
import typing
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum

from recipes.compat.library_fields import imported
from recipes.core.config import Config
from recipes.core.errors import UserError, did_you_mean, first_line
from recipes.core.run import DeviceKind, Recipe

# Checking these asks CUDA about the GPU, which must wait for the ranks.
_NEED_A_DEVICE = ("tf32", "torch_compile")
# The others would make a step's rows depend on the number of ranks.
_CHOICES = {"train_sampling_strategy": ("random", "sequential")}


def wrong_choices(recipe: Recipe, config: Config) -> Iterator[str]:
    """TRL would refuse some of these only at the first step."""
    for name, options in {**_CHOICES, **recipe.choices}.items():
        yield from _not_an_option(config, name, options)


def check_trl_settings(recipe: Recipe, config: Config, device: DeviceKind) -> None:
    import torch
    from transformers import get_scheduler

    real, problems = imported(recipe.config_class), list[str]()
    settings = {key: value for key, value in config.trainer_settings.items() if not key.startswith(_NEED_A_DEVICE)}
    for field in dataclasses.fields(real):
        enums = [kind for kind in typing.get_args(field.type) if isinstance(kind, type) and issubclass(kind, Enum)]
        if options := [member.value for kind in enums for member in kind]:
            problems += _not_an_option(config, field.name, options)
    if problems := [*problems, *_cannot_work(config, device)]:
        raise UserError(*problems)
    # Asking the real class for its device would start accelerate's state and the process group.
    deviceless = type(real.__name__, (real,), {"device": torch.device("cpu"), "world_size": 1})
    with explaining_refusals():
        args = deviceless(**settings | dict(recipe.arguments(config)), bf16=False)
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=args.learning_rate)
        get_scheduler(args.lr_scheduler_type, optimizer, 1, 10, args.lr_scheduler_kwargs)


def _cannot_work(config: Config, device: DeviceKind) -> Iterator[str]:
    settings = config.trainer_settings
    reporters = settings.get("report_to") or []
    for name in [reporters] if isinstance(reporters, str) else reporters:
        if name not in ("none", "all"):
            from transformers.integrations import INTEGRATION_TO_CALLBACK, get_available_reporting_integrations

            if name not in INTEGRATION_TO_CALLBACK:
                yield f"train.report_to={name} is not an option.{did_you_mean(name, INTEGRATION_TO_CALLBACK)}"
            elif name not in get_available_reporting_integrations():
                yield f"train.report_to={name} needs that package. Install it with `pip install {name}`."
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
    """TRL and PEFT refuse settings with these errors, in messages that are meant for the user."""
    try:
        yield
    except (ValueError, NotImplementedError, ImportError) as error:
        raise UserError(f"these settings were refused: {' '.join(str(error).split()) or first_line(error)}") from error


def _not_an_option(config: Config, name: str, options: Sequence[str]) -> Iterator[str]:
    value = getattr(config.train, name, None)
    for item in value if isinstance(value, list) else [value]:
        if item is not None and item not in options:
            hint = did_you_mean(str(item), options)
            listed = "" if hint and len(options) > 8 else f" The options are {', '.join(options)}."
            yield f"train.{name}={item} is not an option.{hint}{listed}"
