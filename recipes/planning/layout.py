"""Which layout and which quantization a run has, of those that the plugins provide."""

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
_AUTO = "ddp"


def asked_layout(
    config: Config, launcher: Launcher | None, layouts: Mapping[str, ParallelLayout]
) -> ParallelLayout | None:
    """What `parallel=` or an accelerate config asks for. They must not contradict each other."""
    own, launched = config.parallel.name, launcher.layout if launcher else None
    if launched is None:
        return None if own == "auto" else _named("parallel.name", own, layouts)
    if launched not in layouts:
        raise UserError(f"the accelerate config asks for ZeRO stage {launched[4:]}. Set zero_stage to 2 or 3.")
    if own not in ("auto", launched):
        raise UserError(f"the accelerate config asks for {launched}, but parallel={own}. Leave one of them out.")
    return layouts[launched]


def choose_layout(
    asked: ParallelLayout | None, placement: Placement, launcher: Launcher | None, layouts: Mapping[str, ParallelLayout]
) -> Choice[ParallelLayout]:
    layout = asked or layouts[_AUTO]
    if layout.on_one_device and placement.world_size == 1:
        layout = layouts[layout.on_one_device]
        if asked:
            return Choice(
                layout, f"{asked.name} on one device is the same" + "; add devices=2" * (placement.kind == "cpu")
            )
    source = "; from the accelerate config" if launcher and launcher.layout else ""
    return Choice(layout, layout.meaning + source)


def choose_quantizer(config: Config, provided: Mapping[str, Quantizer], stored_in: str | None) -> Choice[Quantizer]:
    """`stored_in` names the one that the model's files have already."""
    quantizers = {Quantizer.name: Quantizer(), **provided}
    of_preset = _named("model.quantization", config.model.quantization, quantizers)
    if stored_in and config.quantization.name not in ("auto", "none", stored_in):
        raise UserError(
            f"the model is stored in {stored_in}, and quantization={config.quantization.name} would round it twice. "
            f"Use quantization={stored_in}, or name the original model."
        )
    if config.quantization.name != "auto":
        reason = "as asked" if "quantization" in config.given else "from the earlier run or a config file"
        return Choice(_named("quantization.name", config.quantization.name, quantizers), reason)
    if stored_in and config.adapter.enabled:
        return Choice(_named("quantization.name", stored_in, quantizers), "the model is stored so")
    if of_preset.quantizes and config.adapter.enabled:
        return Choice(of_preset, "the model's preset asks for it")
    return Choice(Quantizer(), "the default")


def _named(key: str, name: str, known: Mapping[str, T]) -> T:
    if name not in known:
        raise UserError(f"{key}={name}: expected {', '.join(known)}, or one that a plugin of yours provides.")
    return known[name]
