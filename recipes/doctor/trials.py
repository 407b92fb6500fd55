"""Lists the trials for a machine. A trial is a tiny run, together with what is expected of it."""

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

# The parts of the fast path, as summary.json names them. This module says again when each part should be on, without
# asking the fast path, so that a trial can find the fast path's own rules wrong.
PADDING_FREE = "padding-free"
ATTENTION_BY_ROW = "attention by row"
FLASH_ATTENTION = "flash attention"
EFFICIENT_ATTENTION = "memory-efficient attention"
SHARED_PROMPTS = "shared prompts"
FUSED_LORA = "fused LoRA"
TRITON_KERNELS = "Triton kernels"
TILED_MLP = "tiled MLP"
CONTEXT_PARALLELISM = "context parallelism"
FP8_MATMULS = "FP8 matmuls"
PARTS = (
    PADDING_FREE,
    ATTENTION_BY_ROW,
    FLASH_ATTENTION,
    EFFICIENT_ATTENTION,
    SHARED_PROMPTS,
    FUSED_LORA,
    TRITON_KERNELS,
    TILED_MLP,
    CONTEXT_PARALLELISM,
    FP8_MATMULS,
)

SCRATCH = "<scratch>"  # in an override, this stands for the folder into which `materials` writes its files
# How far a trial's weight update and loss may be from its reference's, as a share of the reference's.
_TOLERANCES = {"fp32": 1e-3, "fp16": 0.02, "bf16": 0.08, "fp8": 0.4}
_QUANTIZED_TOLERANCE = 0.6
_NF4 = "quantization=nf4"
_PLAIN_NF4_NAME = "sft, plain nf4"


@dataclass(frozen=True)
class Job:
    """A recipe, with the overrides that it needs to run on the files of `materials`."""

    name: str  # the start of the name of each of its trials
    recipe: str
    overrides: tuple[str, ...] = ()
    unused_parts: frozenset[str] = frozenset()  # the parts of the fast path that do not apply to this job


SFT = Job("sft", "sft")
DPO = Job("dpo", "dpo")
KTO = Job("kto", "kto")
DISTILL = Job(
    "distill",
    "distill",
    (f"teacher.name={SCRATCH}/{materials.TEACHER}",),
    unused_parts=frozenset(PARTS) - {FUSED_LORA, TRITON_KERNELS},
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
    unused_parts=frozenset({SHARED_PROMPTS}),
)


@dataclass(frozen=True)
class Trial:
    """A tiny run, and what it must do to pass."""

    name: str
    recipe: str
    overrides: tuple[str, ...]
    placement: Placement
    reference: str | None = None  # the name of the trial that it must match. Without a reference, it must only learn
    tolerance: float = 0.0  # the relative difference from the reference that is allowed
    parts: frozenset[str] = frozenset()  # the parts of the fast path that must be on
    conditions: tuple[type[Plugin], ...] = ()  # plugins that bring about what only a large run meets by itself
    as_group: bool = False  # whether its ranks join a process group
    has_own_process: bool = False  # for one that leaves in its process what no other trial should meet
    predicts: bool = False  # whether it tries `predict` with its reference's run, instead of training
    why_skipped: str | None = None  # set if this machine cannot run the trial


def trials_for(machine: Machine, placement: Placement) -> list[Trial]:
    """Return every trial for these devices, including those that must be skipped.

    Each trial comes after its reference, and trials that can share their processes come together.
    """
    builder = _TrialBuilder(machine, placement)
    return [*builder.sft_trials(), *builder.trials_of_other_jobs(), *builder.layout_trials(), builder.vllm_trial()]


class _TrialBuilder:
    """Builds the trials that suit a machine's devices."""

    def __init__(self, machine: Machine, placement: Placement) -> None:
        capabilities = [gpu.capability for gpu in machine.gpus if gpu.uuid in placement.gpus]
        self._capability = min(capabilities, default=None)  # of the oldest GPU, if there is any GPU
        self._is_rocm = machine.is_rocm

        self._half_precision = "bf16"
        if self._capability and self._capability < AMPERE:
            self._half_precision = "fp16"

        self._one_rank = replace(placement, world_size=1, gpus=placement.gpus[:1], stages=1)
        if placement.gpus:
            self._all_ranks = replace(placement, world_size=len(placement.gpus), stages=1)
        else:
            self._all_ranks = Placement("cpu", max(2, placement.world_size), "CPU", placement.reason)

    def sft_trials(self) -> Iterator[Trial]:
        """Yield SFT's trials on one rank: in each precision, in NF4, with activation checkpointing and in tiles."""
        plain = self._plain_trial(SFT)
        yield plain
        for precision in ("fp32", "bf16", "fp16", "fp8"):
            yield replace(self._fast_trial(SFT, precision), why_skipped=self._why_precision_is_missing(precision))

        yield replace(
            plain,
            name=_PLAIN_NF4_NAME,
            overrides=(*plain.overrides, _NF4),
            reference=plain.name,
            tolerance=_QUANTIZED_TOLERANCE,
        )
        yield replace(self._fast_trial(SFT, self._half_precision, "nf4", _NF4), reference=_PLAIN_NF4_NAME)

        yield replace(self._fast_trial(SFT, "fp32", "checkpointing"), conditions=(ShortOfMemory,))
        tiled = self._fast_trial(SFT, self._half_precision, "tiled rows")
        yield replace(tiled, conditions=(LongRows,), parts=tiled.parts | {TILED_MLP})

    def trials_of_other_jobs(self) -> Iterator[Trial]:
        """Yield the plain and the fast trials of every job but SFT on text, and then the trial of `predict`."""
        for job in (DPO, KTO, DISTILL, IMAGES):
            yield self._plain_trial(job)
            yield self._fast_trial(job, self._half_precision)

        yield self._plain_trial(GRPO)
        yield self._fast_trial(GRPO, "fp32")
        # In 16 bits, rounding may change a sampled reply, so this trial cannot be compared with another.
        yield replace(self._fast_trial(GRPO, self._half_precision), reference=None)

        plain_sft = self._plain_trial(SFT)
        yield Trial("predict, fp32", SFT.recipe, (), self._one_rank, reference=plain_sft.name, predicts=True)

    def layout_trials(self) -> Iterator[Trial]:
        """Yield SFT's trials in each parallel layout, and with context parallelism."""
        gpus = self._all_ranks.gpus
        layouts = provided(ParallelLayout)
        precisions = ["fp32"]  # a small error shows in fp32
        if gpus:
            precisions.append(self._half_precision)  # users of a GPU get 16 bits

        # `split` needs two GPUs. Two ranks can also run on a CPU, but not on a single GPU.
        why_no_split = None
        why_no_two_ranks = None
        if len(gpus) < 2:
            why_no_split = "it needs two GPUs"
        if len(gpus) == 1:
            why_no_two_ranks = "it needs two GPUs"

        one_rank_on_two_gpus = replace(self._one_rank, gpus=gpus[:2])
        for precision in precisions:
            trial = self._fast_trial(SFT, precision, "split", "parallel=split", "devices=2")
            yield replace(trial, placement=one_rank_on_two_gpus, why_skipped=why_no_split)

        sharded_nf4 = self._group_trial(layouts["fsdp"], self._half_precision, "fsdp, nf4", _NF4)
        yield replace(sharded_nf4, reference=_PLAIN_NF4_NAME)

        two_ranks = replace(self._all_ranks, world_size=2, gpus=gpus[:2])
        for precision in precisions:
            trial = self._group_trial(layouts["ddp"], precision, "context", "parallel.context=2")
            parts = trial.parts | {CONTEXT_PARALLELISM}
            yield replace(trial, placement=two_ranks, parts=parts, why_skipped=why_no_two_ranks)

        # Sorting by name puts ZeRO-3 last. It must be last, since it leaves its settings in the process.
        group_layouts = [layout for layout in layouts.values() if layout.needs_group]
        group_layouts.sort(key=lambda layout: layout.name)
        for layout, precision in itertools.product(group_layouts, precisions):
            if layout.on_one_device and gpus:  # on a single GPU, a run would get another layout
                why_skipped = why_no_two_ranks
            else:
                why_skipped = _why_deepspeed_cannot_run(layout, precision)
            yield replace(self._group_trial(layout, precision, layout.name), why_skipped=why_skipped)

    def vllm_trial(self) -> Trial:
        """Return the trial of GRPO with vLLM's samples, which are its own, so that the run must only learn."""
        why_skipped = None
        if not self._one_rank.gpus:
            why_skipped = "it needs a GPU"
        elif importlib.util.find_spec("vllm") is None:
            why_skipped = "vLLM is not installed"

        overrides = (
            f"model.name={SCRATCH}/{materials.LLAMA}",
            "train.use_vllm=true",
            "train.vllm_gpu_memory_utilization=0.1",
        )
        trial = self._fast_trial(GRPO, self._half_precision, "vLLM", *overrides)
        return replace(trial, reference=None, has_own_process=True, why_skipped=why_skipped)

    def _plain_trial(self, job: Job) -> Trial:
        """Return a job's reference trial, which trains in TRL's own way, in fp32 and on one rank."""
        overrides = (*job.overrides, "speed=off", "precision=fp32")
        return Trial(f"{job.name}, plain fp32", job.recipe, overrides, self._one_rank)

    def _fast_trial(self, job: Job, precision: str, variant: str = "", *overrides: str) -> Trial:
        """Return a trial of a job with the fast path on one rank, which must match the job's plain trial.

        `variant` goes into the trial's name, to say what the further `overrides` change.
        """
        name = job.name
        if variant:
            name += f", {variant}"
        return Trial(
            f"{name}, {precision}",
            job.recipe,
            (*job.overrides, f"precision={precision}", *overrides),
            self._one_rank,
            reference=self._plain_trial(job).name,
            tolerance=_TOLERANCES[precision],
            parts=self._expected_parts(precision) - job.unused_parts,
        )

    def _expected_parts(self, precision: str) -> frozenset[str]:
        """Return the parts of the fast path that an ordinary run in this precision should use on these devices."""
        parts = {PADDING_FREE, ATTENTION_BY_ROW, SHARED_PROMPTS, FUSED_LORA}
        if precision == "fp8":
            parts.add(FP8_MATMULS)
        if self._capability is not None:  # on a GPU
            parts.add(TRITON_KERNELS)
            if self._capability >= AMPERE and precision != "fp32":
                parts.add(FLASH_ATTENTION)
            elif not self._is_rocm:
                parts.add(EFFICIENT_ATTENTION)
        return frozenset(parts)

    def _group_trial(self, layout: ParallelLayout, precision: str, variant: str, *overrides: str) -> Trial:
        """Return a trial of SFT with the fast path on all ranks, in this parallel layout."""
        trial = self._fast_trial(SFT, precision, variant, f"parallel={layout.name}", *overrides)
        parts = trial.parts
        if layout.gathers_on_call:  # a weight is then whole only while its own module is being called
            parts -= {FUSED_LORA, TRITON_KERNELS}
        return replace(trial, placement=self._all_ranks, as_group=True, parts=parts)

    def _why_precision_is_missing(self, precision: str) -> str | None:
        """Return why these devices cannot train in a precision, or None if they can. A CPU emulates every precision."""
        if precision == "bf16" and self._half_precision != "bf16":
            return "it needs an Ampere GPU or newer"
        has_fp8_hardware = self._capability is not None and self._capability >= ADA
        if precision == "fp8" and self._one_rank.kind != "cpu" and not has_fp8_hardware:
            return "it needs an Ada or Hopper GPU or newer"
        return None


def _why_deepspeed_cannot_run(layout: ParallelLayout, precision: str) -> str | None:
    """Return why a trial in a DeepSpeed layout must be skipped. Return None if it can run, or for any other layout."""
    if not layout.uses_deepspeed:
        return None
    if importlib.util.find_spec("deepspeed") is None:
        return "DeepSpeed is not installed"
    if precision == "fp16":
        return "DeepSpeed may skip both steps as it finds its loss scale"
    return None
