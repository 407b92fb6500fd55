"""Which devices a run uses, and with how many ranks."""

from __future__ import annotations

import dataclasses
from collections import Counter

from recipes.core.config import Config
from recipes.core.errors import UserError
from recipes.core.layout import ParallelLayout
from recipes.core.run import GIB, DeviceKind, Placement
from recipes.distributed.launcher import ISOLATED, Launcher
from recipes.planning.machine import Gpu, Machine

_OF_A_DISPLAY = 4.1 * GIB  # at most
_SLICES_ARE_ALONE = "NCCL cannot join a MIG slice to other GPUs"
_HOW_TO_USE = {
    "NVIDIA": "See what `nvidia-smi` says; a container needs `--gpus all`, and a SLURM job `--gpus-per-node`.",
    "AMD": "To use it, install ROCm and torch's build for that.",
}


def place(config: Config, layout: ParallelLayout | None, machine: Machine, launcher: Launcher | None) -> Placement:
    if not (layout and layout.spans_devices):
        return _one_rank_per_device(config, layout, machine, launcher)
    if launcher and launcher.has_group:
        raise UserError(
            f"parallel={layout.name} is one process, so it cannot run under {launcher.name}. Start it without."
        )
    placement = _one_rank_per_device(config, layout, machine, None)
    if len(placement.gpus) < 2:
        raise UserError(
            f"parallel={layout.name} needs several GPUs, and has {placement.label} ({placement.reason}). Leave it out."
        )
    return dataclasses.replace(placement, world_size=1, stages=placement.world_size)


def _one_rank_per_device(
    config: Config, layout: ParallelLayout | None, machine: Machine, launcher: Launcher | None
) -> Placement:
    asked = len(config.devices) if isinstance(config.devices, list) else config.devices
    alone = layout if layout and not (layout.needs_group or layout.spans_devices) else None
    if alone and asked not in ("auto", 1):
        raise UserError(f"parallel={alone.name} uses one device, but devices= asks for {asked}. Use parallel=ddp.")
    if launcher:
        _check_launcher(alone, launcher, None if asked == "auto" else asked)
    if not machine.gpus or (launcher and launcher.cpu):
        return _without_cuda(config, layout, machine, launcher)

    count = launcher.local_world_size if launcher else 1 if alone else asked
    unfit = _unfit(machine)
    usable = [number for number in range(len(machine.gpus)) if number not in unfit]
    warnings = [f"GPU {number} is not used, since {why}." for number, why in unfit.items()]
    if launcher and launcher.name == "srun" and len(machine.gpus) == 1:
        count = 1  # SLURM gave each task a GPU of its own; the roll call finds out if it did not
        warnings += [ISOLATED] * (launcher.local_world_size > 1)
    if isinstance(config.devices, list):
        numbers, reason, warnings = _listed(config.devices, machine), "as asked", []
    elif count != "auto" and count > len(usable):
        asker = f"{launcher.name} started {count} ranks here" if launcher else f"devices={count} asks for {count} GPUs"
        raise UserError(" ".join([f"{asker}, but {_visible(machine)}.", *warnings, f"Ask for {len(usable)} or fewer."]))
    elif launcher and launcher.has_group:
        # Each rank decides alone, and all must come to the same answer, so free memory plays no part here.
        numbers, reason = usable[: int(count)], f"ranks from {launcher.name}"
        if busy := [str(number) for number in numbers if machine.gpus[number].is_busy]:
            reason += f"; other work is filling GPU {', '.join(busy)}, which a list in devices= would avoid"
    else:
        numbers, reason = _least_busy(machine, usable, None if count == "auto" else count)
    gpus = [machine.gpus[number] for number in numbers]
    return Placement(
        kind="cuda",
        world_size=launcher.world_size if launcher else len(gpus),
        label=f"GPU {', '.join(map(str, numbers))}: {_kinds(gpus)}",
        reason=reason,
        gpus=tuple(gpu.uuid for gpu in gpus),
        warnings=tuple(warnings),
    )


def unused_warnings(machine: Machine) -> tuple[str, ...]:
    return tuple(
        f"this machine has an accelerator by {maker}, but the run takes the CPU. "
        + _HOW_TO_USE.get(maker, "Tunewright trains on NVIDIA's, AMD's and Apple's GPUs only.")
        for maker in machine.unused
    )


def _unfit(machine: Machine) -> dict[int, str]:
    """The GPUs that only a list in `devices=` would take, each with the reason."""
    unfit, largest = {}, max(gpu.total_bytes for gpu in machine.gpus)
    whole = (number for number, gpu in enumerate(machine.gpus) if not (gpu.is_slice or gpu.fault))
    first = next(whole, next(number for number, gpu in enumerate(machine.gpus) if not gpu.fault))
    for number, gpu in enumerate(machine.gpus):
        if gpu.fault:
            unfit[number] = f"its driver answered: {gpu.fault}"
        elif gpu.is_slice and number != first:
            unfit[number] = _SLICES_ARE_ALONE
        elif 0 < gpu.total_bytes <= min(_OF_A_DISPLAY, largest / 2):
            unfit[number] = f"it is a {gpu.name} of {gpu.total_bytes / GIB:.0f} GiB, beside much larger ones"
    return unfit


def _check_launcher(alone: ParallelLayout | None, launcher: Launcher, asked: int | None) -> None:
    if alone and launcher.world_size > 1:
        raise UserError(
            f"{launcher.name} started {launcher.world_size} ranks, but parallel={alone.name}. Leave it out."
        )
    if asked not in (None, launcher.local_world_size):
        raise UserError(
            f"{launcher.name} started {launcher.local_world_size} here, but devices= asks for {asked} ranks. "
            "Leave devices= out, or start the command without a launcher."
        )


def _without_cuda(
    config: Config, layout: ParallelLayout | None, machine: Machine, launcher: Launcher | None
) -> Placement:
    if isinstance(config.devices, list):
        raise UserError(f"devices={config.devices} names GPUs, but {machine.why_no_gpu}. For CPU ranks, give a count.")
    ranks = launcher.world_size if launcher else 1 if config.devices == "auto" else config.devices
    forced = launcher is not None and launcher.cpu
    kind: DeviceKind = "mps" if machine.has_apple_gpu and ranks == 1 and not forced else "cpu"
    if kind == "mps":
        if layout and layout.shards_optimizer:
            raise UserError(
                f"parallel={layout.name} does not run on Apple's GPU, whose memory is one pool. Leave it out."
            )
        return Placement(kind, 1, "Apple GPU", "this machine has one")
    reason = "the accelerate config asks for it" if forced else machine.why_no_gpu
    return Placement(
        kind,
        ranks,
        "CPU",
        reason + (f"; ranks from {launcher.name}" if launcher else ""),
        warnings=() if forced else unused_warnings(machine),
    )


def _listed(numbers: list[int], machine: Machine) -> list[int]:
    if len(set(numbers)) < len(numbers):
        raise UserError(f"devices={numbers} names a GPU twice. Each rank needs its own.")
    if max(numbers) >= len(machine.gpus):
        raise UserError(f"devices={numbers} names GPU {max(numbers)}, but {_visible(machine)}, counted from 0.")
    for number in numbers:
        if why := machine.gpus[number].fault or (numbers[1:] and machine.gpus[number].is_slice and _SLICES_ARE_ALONE):
            raise UserError(f"devices={numbers} names GPU {number}, which cannot take part: {why}. Leave it out.")
    return numbers


def _least_busy(machine: Machine, usable: list[int], count: int | None) -> tuple[list[int], str]:
    gpus = machine.gpus
    free = [number for number in usable if not gpus[number].is_busy]
    busy = sorted(set(usable) - set(free), key=lambda number: gpus[number].used_bytes)
    chosen = sorted([*free, *busy][: count or len(free) or 1])
    if shared := [number for number in chosen if number in busy]:
        return chosen, f"too few are free, so GPU {', '.join(map(str, shared))} is shared with other work"
    if busy:
        return chosen, f"skipped GPU {', '.join(map(str, sorted(busy)))}, which other work is filling"
    return chosen, "all that are free" if count is None else "as asked"


def _visible(machine: Machine) -> str:
    return f"{len(machine.gpus)} GPU{' is' if len(machine.gpus) == 1 else 's are'} visible"


def _kinds(gpus: list[Gpu]) -> str:
    return ", ".join(
        name if count == 1 else f"{count} x {name}" for name, count in Counter(g.name for g in gpus).items()
    )
