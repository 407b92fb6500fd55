"""Which runs are tried on a machine, and what is expected of each."""

from __future__ import annotations

import importlib.util
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from recipes.config.plugins import provided
from recipes.core.layout import ParallelLayout
from recipes.core.run import Placement
from recipes.planning.machine import Machine
from recipes.planning.precision import ADA, AMPERE

# The fast path's parts as summary.json names them. What each needs is said again here, so that it can be found wrong.
FLASH, LORA, KERNELS, FP8 = "flash attention", "fused LoRA", "Triton kernels", "FP8 matmuls"
PARTS = ("padding-free", "attention by row", FLASH, "shared prompts", LORA, KERNELS, FP8)
# How far what is learnt may be from the reference's, relative to its size.
_TOLERANCES = {"fp32": 1e-3, "fp16": 0.02, "bf16": 0.08, "fp8": 0.4}
_QUANTIZED = 0.6
_PLAIN = ("speed=off", "precision=fp32")


@dataclass(frozen=True)
class Trial:
    name: str
    overrides: tuple[str, ...]
    placement: Placement
    against: str | None = "plain fp32"  # None for a reference, which must only learn
    tolerance: float = 0.0
    parts: frozenset[str] = frozenset()  # that must be on
    recipe: str = "sft"
    as_group: bool = False
    is_short_of_memory: bool = False
    why_skipped: str | None = None


def trials_for(machine: Machine, placement: Placement) -> list[Trial]:
    """Each comes after its reference. Those that can share their processes come together."""
    return list(_Catalogue(machine, placement).trials())


class _Catalogue:
    def __init__(self, machine: Machine, placement: Placement) -> None:
        self._capability = min((gpu.capability for gpu in machine.gpus if gpu.uuid in placement.gpus), default=None)
        self._one = replace(placement, world_size=1, gpus=placement.gpus[:1], stages=1)
        self._all = replace(placement, world_size=len(placement.gpus), stages=1)
        if not placement.gpus:
            self._all = Placement("cpu", max(2, placement.world_size), "CPU", placement.reason)
        self._sixteen = "fp16" if self._capability and self._capability < AMPERE else "bf16"

    def trials(self) -> Iterator[Trial]:
        one, sixteen, nf4 = self._one, self._sixteen, "quantization=nf4"
        yield Trial("plain fp32", _PLAIN, one, against=None)
        for precision in ("fp32", "bf16", "fp16", "fp8"):
            yield replace(self._fast(precision, precision), why_skipped=self._lacks(precision))
        yield Trial("plain nf4", (*_PLAIN, nf4), one, tolerance=_QUANTIZED)
        yield replace(self._fast(f"nf4, {sixteen}", sixteen, nf4), against="plain nf4")
        yield replace(self._fast("checkpointing", "fp32"), is_short_of_memory=True)
        yield Trial("plain dpo", _PLAIN, one, against=None, recipe="dpo")
        yield replace(self._fast(f"dpo, {sixteen}", sixteen), against="plain dpo", recipe="dpo")

        needs_two = "it needs two GPUs" if len(self._all.gpus) < 2 else None
        # fp32 shows a small error, and 16 bits are what a GPU's users get.
        precisions = {"fp32": ""} | ({sixteen: f", {sixteen}"} if self._all.gpus else {})
        for precision, suffix in precisions.items():
            split = self._fast(f"split{suffix}", precision, "parallel=split", "devices=2")
            yield replace(split, placement=replace(one, gpus=self._all.gpus[:2]), why_skipped=needs_two)
        layouts = provided(ParallelLayout)
        yield replace(self._on_all(f"fsdp, nf4, {sixteen}", layouts["fsdp"], sixteen, nf4), against="plain nf4")
        in_groups = sorted((one for one in layouts.values() if one.needs_group), key=lambda one: one.name)
        for layout, (precision, suffix) in itertools.product(in_groups, precisions.items()):
            reason = needs_two if layout.on_one_device and self._all.gpus else _deepspeed_lacks(layout, precision)
            yield replace(self._on_all(layout.name + suffix, layout, precision), why_skipped=reason)

    def _fast(self, name: str, precision: str, *overrides: str) -> Trial:
        has_flash = self._capability is not None and self._capability >= AMPERE and precision != "fp32"
        applies = {FLASH: has_flash, KERNELS: self._capability is not None, FP8: precision == "fp8"}
        parts = frozenset(part for part in PARTS if applies.get(part, True))
        return Trial(
            name, (f"precision={precision}", *overrides), self._one, tolerance=_TOLERANCES[precision], parts=parts
        )

    def _on_all(self, name: str, layout: ParallelLayout, precision: str = "fp32", *overrides: str) -> Trial:
        trial = self._fast(name, precision, f"parallel={layout.name}", *overrides)
        parts = trial.parts - {LORA, KERNELS} if layout.gathers_on_call else trial.parts
        return replace(trial, placement=self._all, as_group=True, parts=parts)

    def _lacks(self, precision: str) -> str | None:
        """A CPU emulates them all."""
        if precision == "bf16" and self._sixteen != "bf16":
            return "it needs an Ampere GPU or newer"
        if precision == "fp8" and self._one.kind != "cpu" and (self._capability or (0, 0)) < ADA:
            return "it needs an Ada or Hopper GPU or newer"
        return None


def _deepspeed_lacks(layout: ParallelLayout, precision: str) -> str | None:
    if not layout.uses_deepspeed:
        return None
    if importlib.util.find_spec("deepspeed") is None:
        return "DeepSpeed is not installed"
    return "DeepSpeed may skip both steps as it finds its loss scale" if precision == "fp16" else None
