"""The choices that `auto` leaves to us, each with its reason."""

from __future__ import annotations

import dataclasses

from recipes.core.config import Config, Precision, Quantization
from recipes.core.errors import Problems, UserError
from recipes.core.ranks.launcher import Launcher
from recipes.core.run import SHARDED, Choice, PassLimit, Placement, Plan
from recipes.planning.layout import asked_layout, choose_layout, layout_problems
from recipes.planning.machine import Machine
from recipes.planning.placement import place

AMPERE = (8, 0)
ADA = (8, 9)
# Larger passes are hardly faster. `fitting` makes them smaller where memory is short.
_TOKENS_PER_PASS = {"cpu": 512, "mps": 1024, "cuda": 8192}
_ROWS_PER_PLAIN_PASS = 8  # as in TRL
_WHY_FP32 = {
    False: "16 bits are slow without a CUDA GPU",
    True: "the default on a CPU; this one has native bf16, so precision=bf16 is faster",
}


def make_plan(config: Config, machine: Machine, launcher: Launcher | None = None) -> Plan:
    asked = asked_layout(config, launcher)
    placement = place(config, asked, machine, launcher)
    layout, quantization = choose_layout(asked, placement, launcher), _quantization(config)
    problems = Problems()
    problems.add(layout_problems(config, layout.value, quantization.value))
    with problems.collecting():
        precision = _precision(config, machine, placement, launcher)
    problems.raise_if_any()
    offload = config.parallel.offload or bool(launcher and launcher.offload and layout.value in SHARDED)
    if offload and (layout.value, precision.value) == ("fsdp", "fp16"):  # torch's loss scaler would race the copies
        raise UserError(
            "fp16 cannot scale gradients that parallel=fsdp offloads. Use parallel=zero3 or precision=fp32."
        )
    limit, local_ranks = _pass_limit(config, placement), launcher.local_world_size if launcher else placement.world_size
    return Plan(placement, layout, precision, quantization, limit, offload, asked is not None, local_ranks, machine)


def suited_to(model_type: str, config: Config, plan: Plan) -> Plan:
    """What changes once the model's family is known."""
    if plan.precision.value == "fp16" and config.precision == "auto" and model_type.startswith("gemma3"):
        return dataclasses.replace(
            plan, precision=Choice("fp32", f"{plan.precision.reason}, and Gemma 3 overflows fp16")
        )
    return plan


def _precision(config: Config, machine: Machine, placement: Placement, launcher: Launcher | None) -> Choice[Precision]:
    gpus = [gpu for gpu in machine.gpus if gpu.uuid in placement.gpus]
    old = [gpu.name for gpu in gpus if gpu.capability < AMPERE]
    asked = _asked_precision(config, launcher)
    if asked is None:
        if placement.kind != "cuda":
            return Choice("fp32", _WHY_FP32[placement.kind == "cpu" and machine.cpu.has_bf16])
        return Choice("fp16", f"{old[0]} has no bf16") if old else Choice("bf16", "the GPU has it")
    if asked.value == "bf16" and old:
        raise UserError(f"precision=bf16 needs an Ampere GPU or newer, and {old[0]} is older. Use precision=fp16.")
    if asked.value in ("fp16", "fp8") and placement.kind == "cpu" and config.force:
        return Choice(asked.value, "emulated: it rounds as a GPU does, and is no faster than fp32")
    if asked.value == "fp8" and min((gpu.capability for gpu in gpus), default=()) < ADA:
        raise UserError("precision=fp8 needs an Ada or Hopper GPU or newer, such as an L4 or H100. Use precision=auto.")
    if asked.value == "fp16" and placement.kind == "cpu":
        raise UserError("precision=fp16 needs a GPU. On a CPU, use precision=fp32.")
    return asked


def _asked_precision(config: Config, launcher: Launcher | None) -> Choice[Precision] | None:
    launched = launcher.precision if launcher else None
    if config.precision != "auto":
        if launched not in (None, config.precision):
            raise UserError(f"accelerate asks for {launched}, but precision={config.precision}. Leave one of them out.")
        return Choice(config.precision, "as asked")
    if launched is None:
        return None
    if launched not in ("bf16", "fp16"):
        raise UserError(f"accelerate asks for mixed_precision {launched}. Use bf16, fp16 or no.")
    return Choice("bf16" if launched == "bf16" else "fp16", "accelerate asks for it")


def _quantization(config: Config) -> Choice[Quantization]:
    if config.quantization.name != "auto":
        return Choice(
            config.quantization.name,
            "as asked" if "quantization" in config.given else "from the earlier run or a config file",
        )
    if config.model.quantization != "none" and config.adapter.enabled:
        return Choice(config.model.quantization, "the model's preset asks for it")
    return Choice("none", "the default")


def _pass_limit(config: Config, placement: Placement) -> PassLimit:
    if config.train.micro_batch_size != "auto":
        return PassLimit(rows=config.train.micro_batch_size)
    if config.speed == "off":
        return PassLimit(rows=_ROWS_PER_PLAIN_PASS)
    return PassLimit(tokens=_TOKENS_PER_PASS[placement.kind])
