"""Chooses a run's layout and quantization from those that the plugins provide."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from recipes.core.config import Config
from recipes.core.errors import UserError
from recipes.core.layout import ParallelLayout
from recipes.core.quantizer import Quantizer
from recipes.core.run import Choice, Placement
from recipes.distributed.launcher import Launcher

T = TypeVar("T")
_DEFAULT_LAYOUT = "ddp"


def asked_layout(
    config: Config, launcher: Launcher | None, layouts: Mapping[str, ParallelLayout]
) -> ParallelLayout | None:
    """Return the layout that `parallel=` or an accelerate config asks for, if any. The two must not disagree."""
    of_config = config.parallel.name
    if launcher is None or launcher.layout is None:
        if of_config == "auto":
            return None
        return _look_up("parallel.name", of_config, layouts)

    if launcher.layout not in layouts:
        stage = launcher.layout.removeprefix("zero")
        raise UserError(f"the accelerate config asks for ZeRO stage {stage}. Set zero_stage to 2 or 3.")
    if of_config not in ("auto", launcher.layout):
        raise UserError(
            f"the accelerate config asks for {launcher.layout}, but parallel={of_config}. Leave one of them out."
        )
    return layouts[launcher.layout]


def choose_layout(
    asked: ParallelLayout | None, placement: Placement, launcher: Launcher | None, layouts: Mapping[str, ParallelLayout]
) -> Choice[ParallelLayout]:
    """Return the layout that was asked for, or else the default. On one device, return its single-device equivalent."""
    layout = asked or layouts[_DEFAULT_LAYOUT]
    if layout.on_one_device and placement.world_size == 1:
        layout = layouts[layout.on_one_device]
        if asked:
            reason = f"{asked.name} on one device is the same"
            if placement.kind == "cpu":
                reason += "; add devices=2"
            return Choice(layout, reason)

    if launcher and launcher.layout:
        return Choice(layout, f"{layout.meaning}; from the accelerate config")
    return Choice(layout, layout.meaning)


def choose_quantizer(config: Config, provided: Mapping[str, Quantizer], stored_in: str | None) -> Choice[Quantizer]:
    """Return the quantizer that the config names, or else, under an adapter, that of the model's files or preset.

    `stored_in` names the quantization that the model's files have already, if any.
    """
    quantizers = {Quantizer.name: Quantizer(), **provided}
    of_preset = _look_up("model.quantization", config.model.quantization, quantizers)
    if stored_in and config.quantization.name not in ("auto", "none", stored_in):
        raise UserError(
            f"the model is stored in {stored_in}, and quantization={config.quantization.name} would round it twice. "
            f"Use quantization={stored_in}, or name the original model."
        )

    if config.quantization.name != "auto":
        quantizer = _look_up("quantization.name", config.quantization.name, quantizers)
        if "quantization" in config.given:
            return Choice(quantizer, "as asked")
        return Choice(quantizer, "from the earlier run or a config file")

    if stored_in and config.adapter.enabled:
        return Choice(_look_up("quantization.name", stored_in, quantizers), "the model is stored so")
    if of_preset.quantizes and config.adapter.enabled:
        return Choice(of_preset, "the model's preset asks for it")
    return Choice(Quantizer(), "the default")


def _look_up(key: str, name: str, known: Mapping[str, T]) -> T:
    """Return `known[name]`, or raise a UserError that lists the values which the config's `key` may have."""
    if name not in known:
        raise UserError(f"{key}={name}: expected {', '.join(known)}, or one that a plugin of yours provides.")
    return known[name]
