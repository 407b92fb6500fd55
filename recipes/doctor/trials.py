"""Which runs are tried on a machine, and what is expected of each. A trial's name begins with its job."""

from __future__ import annotations

import importlib.util
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from recipes.config.plugins import provided
from recipes.core.layout import ParallelLayout
from recipes.core.plugin import Plugin
from recipes.core.run import Placement
from recipes.doctor import materials
from recipes.doctor.conditions import LongRows, ShortOfMemory
from recipes.planning.machine import Machine
from recipes.planning.precision import ADA, AMPERE

# The fast path's parts as summary.json names them. What each needs is said again here, so that it can be found wrong.
FLASH, EFFICIENT, SHARED = "flash attention", "memory-efficient attention", "shared prompts"
LORA, KERNELS, TILES, CONTEXT, FP8 = "fused LoRA", "Triton kernels", "tiled MLP", "context parallelism", "FP8 matmuls"
PARTS = ("padding-free", "attention by row", FLASH, EFFICIENT, SHARED, LORA, KERNELS, TILES, CONTEXT, FP8)
SCRATCH = "<scratch>"  # in an override, it stands for the folder that has the materials
# How far what is learnt may be from the reference's, relative to its size.
_TOLERANCES = {"fp32": 1e-3, "fp16": 0.02, "bf16": 0.08, "fp8": 0.4}
_QUANTIZED = 0.6
_NF4 = "quantization=nf4"


@dataclass(frozen=True)
class Job:
    """A recipe, with what it needs to run on the materials."""

    name: str
    recipe: str
    overrides: tuple[str, ...] = ()
    lacks: frozenset[str] = frozenset()  # parts of the fast path


SFT, DPO, KTO = Job("sft", "sft"), Job("dpo", "dpo"), Job("kto", "kto")
DISTILL = Job(
    "distill", "distill", (f"teacher.name={SCRATCH}/{materials.TEACHER}",), lacks=frozenset(PARTS) - {LORA, KERNELS}
)
GRPO = Job(
    "grpo, nf4",
    "grpo",
    (
        f"rewards=['{SCRATCH}/{materials.REWARD}']",
        "train.num_generations=3",
        "train.max_completion_length=8",
        "train.mask_truncated_completions=false",  # a random model's replies seldom end, so nothing would be learnt
        _NF4,
    ),
)
IMAGES = Job(
    "images",
    "sft",
    (f"model.name={SCRATCH}/{materials.VISION_MODEL}", f"dataset.path={SCRATCH}/{materials.IMAGE_ROWS}"),
    lacks=frozenset({SHARED}),
)


@dataclass(frozen=True)
class Trial:
    name: str
    recipe: str
    overrides: tuple[str, ...]
    placement: Placement
    against: str | None = None  # the trial that it must match. Without one, it must only learn
    tolerance: float = 0.0
    parts: frozenset[str] = frozenset()  # that must be on
    conditions: tuple[type[Plugin], ...] = ()
    as_group: bool = False
    predicts: bool = False  # with the run of the trial that it is held against, instead of training
    why_skipped: str | None = None


def trials_for(machine: Machine, placement: Placement) -> list[Trial]:
    """Each comes after its reference. Those that can share their processes come together."""
    catalogue = _Catalogue(machine, placement)
    return [*catalogue.of_sft(), *catalogue.of_other_jobs(), *catalogue.of_layouts()]


class _Catalogue:
    def __init__(self, machine: Machine, placement: Placement) -> None:
        self._capability = min((gpu.capability for gpu in machine.gpus if gpu.uuid in placement.gpus), default=None)
        self._is_rocm = machine.is_rocm
        self._one = replace(placement, world_size=1, gpus=placement.gpus[:1], stages=1)
        self._all = replace(placement, world_size=len(placement.gpus), stages=1)
        if not placement.gpus:
            self._all = Placement("cpu", max(2, placement.world_size), "CPU", placement.reason)
        self._sixteen = "fp16" if self._capability and self._capability < AMPERE else "bf16"
        self._plain_nf4 = replace(
            self._plain(SFT),
            name="sft, plain nf4",
            overrides=(*self._plain(SFT).overrides, _NF4),
            against=self._plain(SFT).name,
            tolerance=_QUANTIZED,
        )

    def of_sft(self) -> Iterator[Trial]:
        yield self._plain(SFT)
        for precision in ("fp32", "bf16", "fp16", "fp8"):
            yield replace(self._fast(SFT, precision), why_skipped=self._lacks(precision))
        yield self._plain_nf4
        yield replace(self._fast(SFT, self._sixteen, "nf4", _NF4), against=self._plain_nf4.name)
        yield replace(self._fast(SFT, "fp32", "checkpointing"), conditions=(ShortOfMemory,))
        tiled = self._fast(SFT, self._sixteen, "tiled rows")
        yield replace(tiled, conditions=(LongRows,), parts=tiled.parts | {TILES})

    def of_other_jobs(self) -> Iterator[Trial]:
        for job in (DPO, KTO, DISTILL, IMAGES):
            yield self._plain(job)
            yield self._fast(job, self._sixteen)
        yield self._plain(GRPO)
        yield self._fast(GRPO, "fp32")
        yield replace(self._fast(GRPO, self._sixteen), against=None)  # rounding may change a sample
        yield Trial("predict, fp32", SFT.recipe, (), self._one, against=self._plain(SFT).name, predicts=True)

    def of_layouts(self) -> Iterator[Trial]:
        gpus, layouts = self._all.gpus, provided(ParallelLayout)
        needs_two = "it needs two GPUs" if len(gpus) < 2 else None
        precisions = ["fp32", self._sixteen] if gpus else ["fp32"]  # a small error shows in fp32; users get 16 bits
        for precision in precisions:
            split = self._fast(SFT, precision, "split", "parallel=split", "devices=2")
            yield replace(split, placement=replace(self._one, gpus=gpus[:2]), why_skipped=needs_two)
        sharded_nf4 = self._in_group(layouts["fsdp"], self._sixteen, "fsdp, nf4", _NF4)
        yield replace(sharded_nf4, against=self._plain_nf4.name)
        two = replace(self._all, world_size=2, gpus=gpus[:2])
        for precision in precisions:
            trial = self._in_group(layouts["ddp"], precision, "context", "parallel.context=2")
            yield replace(trial, placement=two, parts=trial.parts | {CONTEXT}, why_skipped=needs_two if gpus else None)
        # ZeRO-3 comes last, since it leaves its settings in the process.
        in_groups = sorted((one for one in layouts.values() if one.needs_group), key=lambda one: one.name)
        for layout, precision in itertools.product(in_groups, precisions):
            reason = needs_two if layout.on_one_device and gpus else _deepspeed_lacks(layout, precision)
            yield replace(self._in_group(layout, precision, layout.name), why_skipped=reason)

    def _plain(self, job: Job) -> Trial:
        """The job's reference: TRL's own way in fp32, on one rank."""
        return Trial(f"{job.name}, plain fp32", job.recipe, (*job.overrides, "speed=off", "precision=fp32"), self._one)

    def _fast(self, job: Job, precision: str, variant: str = "", *overrides: str) -> Trial:
        on_gpu = self._capability is not None
        has_flash = self._capability is not None and self._capability >= AMPERE and precision != "fp32"
        applies = {FLASH: has_flash, EFFICIENT: on_gpu and not (has_flash or self._is_rocm), KERNELS: on_gpu}
        applies |= {TILES: False, CONTEXT: False, FP8: precision == "fp8"}
        return Trial(
            ", ".join(filter(None, [job.name, variant, precision])),
            job.recipe,
            (*job.overrides, f"precision={precision}", *overrides),
            self._one,
            against=self._plain(job).name,
            tolerance=_TOLERANCES[precision],
            parts=frozenset(part for part in PARTS if applies.get(part, True)) - job.lacks,
        )

    def _in_group(self, layout: ParallelLayout, precision: str, variant: str, *overrides: str) -> Trial:
        trial = self._fast(SFT, precision, variant, f"parallel={layout.name}", *overrides)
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
