"""Chooses which devices a run uses, and with how many ranks."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable

from recipes.core.config import Config
from recipes.core.errors import UserError
from recipes.core.layout import ParallelLayout
from recipes.core.run import GIB, Choice, Placement
from recipes.distributed.launcher import ISOLATED_GPU_WARNING, Launcher
from recipes.planning.machine import Gpu, Machine

_LARGEST_DISPLAY_CARD = 4.1 * GIB
_MIG_SLICE_PROBLEM = "NCCL cannot join a MIG slice to other GPUs"
_ADVICE_BY_MAKER = {
    "NVIDIA": "See what `nvidia-smi` says; a container needs `--gpus all`, and a SLURM job `--gpus-per-node`.",
    "AMD": "To use it, install ROCm and torch's build for ROCm.",
}
_ADVICE_FOR_OTHER_MAKERS = "Tunewright trains on NVIDIA's, AMD's and Apple's GPUs only."


def choose_placement(
    config: Config, layout: ParallelLayout | None, machine: Machine, launcher: Launcher | None
) -> Placement:
    """Return the devices and the number of ranks for a run. `layout` is None unless the user has asked for one."""
    if layout is None or not layout.spans_devices:
        return _one_rank_per_device(config, layout, machine, launcher)

    # One process has the model's layers on all the GPUs.
    if launcher and launcher.has_group:
        raise UserError(
            f"parallel={layout.name} is one process, so it cannot run under {launcher.name}. "
            "Start it without a launcher."
        )
    placement = _one_rank_per_device(config, layout, machine, None)
    if len(placement.gpus) < 2:
        raise UserError(
            f"parallel={layout.name} needs several GPUs, and has {placement.label} ({placement.reason}). Leave it out."
        )
    return dataclasses.replace(placement, world_size=1, stages=placement.world_size)


def unused_accelerator_warnings(machine: Machine) -> tuple[str, ...]:
    """Return a warning for each maker of an accelerator that the machine has but a run cannot use."""
    warnings = []
    for maker in machine.unused:
        advice = _ADVICE_BY_MAKER.get(maker, _ADVICE_FOR_OTHER_MAKERS)
        warnings.append(f"this machine has an accelerator by {maker}, but the run takes the CPU. {advice}")
    return tuple(warnings)


def _one_rank_per_device(
    config: Config, layout: ParallelLayout | None, machine: Machine, launcher: Launcher | None
) -> Placement:
    """Return a placement in which each rank has a device of its own: a GPU where there are any, or else the CPU."""
    count = _ranks_on_this_node(config, layout, launcher)
    if not machine.gpus or (launcher and launcher.cpu):
        return _without_cuda(config, layout, machine, launcher)

    if isinstance(config.devices, list):
        _check_listed_gpus(config.devices, machine)
        return _on_gpus(Choice(config.devices, "as asked"), machine, launcher, warnings=[])

    unsuitable = _unsuitable_gpus(machine)
    usable = [number for number in range(len(machine.gpus)) if number not in unsuitable]
    warnings = [f"GPU {number} is not used, since {why}." for number, why in unsuitable.items()]

    if launcher and launcher.name == "srun" and len(machine.gpus) == 1:
        count = 1  # SLURM gave each task a GPU of its own; the roll call finds out if it did not
        if launcher.local_world_size > 1:
            warnings.append(ISOLATED_GPU_WARNING)

    if count is not None and count > len(usable):
        if launcher:
            problem = f"{launcher.name} started {count} ranks here, but {_visible_count(machine)}."
        else:
            problem = f"devices={count} asks for {count} GPUs, but {_visible_count(machine)}."
        raise UserError(" ".join([problem, *warnings, f"Ask for {len(usable)} or fewer."]))

    if launcher and launcher.has_group:
        chosen = _first_gpus(machine, usable[:count], launcher)
    else:
        chosen = _least_busy_gpus(machine, usable, count)
    return _on_gpus(chosen, machine, launcher, warnings)


def _ranks_on_this_node(config: Config, layout: ParallelLayout | None, launcher: Launcher | None) -> int | None:
    """Return the number of ranks that `devices=`, the layout or the launcher fixes for this node, or None if none does.

    Raise a UserError if they contradict each other.
    """
    if isinstance(config.devices, list):
        asked = len(config.devices)
    elif config.devices == "auto":
        asked = None
    else:
        asked = config.devices

    if layout and not layout.needs_group and not layout.spans_devices:
        if asked not in (None, 1):
            raise UserError(f"parallel={layout.name} uses one device, but devices= asks for {asked}. Use parallel=ddp.")
        if launcher is None:
            return 1
        if launcher.world_size > 1:
            raise UserError(
                f"{launcher.name} started {launcher.world_size} ranks, but parallel={layout.name}. Leave it out."
            )

    if launcher is None:
        return asked
    if asked not in (None, launcher.local_world_size):
        raise UserError(
            f"{launcher.name} started {launcher.local_world_size} here, but devices= asks for {asked} ranks. "
            "Leave devices= out, or start the command without a launcher."
        )
    return launcher.local_world_size


def _without_cuda(
    config: Config, layout: ParallelLayout | None, machine: Machine, launcher: Launcher | None
) -> Placement:
    """Return a placement on Apple's GPU if the machine has one and the run has one rank, and otherwise on the CPU."""
    if isinstance(config.devices, list):
        raise UserError(f"devices={config.devices} names GPUs, but {machine.why_no_gpu}. For CPU ranks, give a count.")
    if launcher and launcher.cpu:
        reason = f"the accelerate config asks for it; ranks from {launcher.name}"
        return Placement("cpu", launcher.world_size, "CPU", reason)

    reason = machine.why_no_gpu
    if launcher:
        ranks = launcher.world_size
        reason += f"; ranks from {launcher.name}"
    elif config.devices == "auto":
        ranks = 1
    else:
        ranks = config.devices

    if machine.has_apple_gpu and ranks == 1:
        if layout and layout.shards_optimizer:
            raise UserError(
                f"parallel={layout.name} does not run on Apple's GPU, whose memory is one pool. Leave it out."
            )
        return Placement("mps", 1, "Apple GPU", "this machine has one")
    return Placement("cpu", ranks, "CPU", reason, warnings=unused_accelerator_warnings(machine))


def _on_gpus(numbers: Choice[list[int]], machine: Machine, launcher: Launcher | None, warnings: list[str]) -> Placement:
    """Return the placement on the machine's GPUs with the chosen numbers."""
    gpus = [machine.gpus[number] for number in numbers.value]
    world_size = launcher.world_size if launcher else len(gpus)
    return Placement(
        kind="cuda",
        world_size=world_size,
        label=f"GPU {_comma_separated(numbers.value)}: {_gpu_names(gpus)}",
        reason=numbers.reason,
        gpus=tuple(gpu.uuid for gpu in gpus),
        warnings=tuple(warnings),
    )


def _unsuitable_gpus(machine: Machine) -> dict[int, str]:
    """Return the numbers of the GPUs that are never chosen automatically, each with the reason."""
    largest = max(gpu.total_bytes for gpu in machine.gpus)
    working = [number for number, gpu in enumerate(machine.gpus) if not gpu.fault]
    has_only_slices = all(machine.gpus[number].is_mig_slice for number in working)

    reasons = {}
    for number, gpu in enumerate(machine.gpus):
        if gpu.fault:
            reasons[number] = f"its driver answered: {gpu.fault}"
        elif gpu.is_mig_slice and not (has_only_slices and number == working[0]):  # one slice can work alone
            reasons[number] = _MIG_SLICE_PROBLEM
        elif 0 < gpu.total_bytes <= min(_LARGEST_DISPLAY_CARD, largest / 2):
            reasons[number] = f"it is a {gpu.name} of {gpu.total_bytes / GIB:.0f} GiB, beside much larger ones"
    return reasons


def _check_listed_gpus(numbers: list[int], machine: Machine) -> None:
    """Raise a UserError unless the GPUs that `devices=[...]` lists exist, differ and can work together."""
    if len(set(numbers)) < len(numbers):
        raise UserError(f"devices={numbers} names a GPU twice. Each rank needs its own.")
    if max(numbers) >= len(machine.gpus):
        raise UserError(f"devices={numbers} names GPU {max(numbers)}, but {_visible_count(machine)}, counted from 0.")

    for number in numbers:
        gpu = machine.gpus[number]
        if gpu.fault:
            why = gpu.fault
        elif gpu.is_mig_slice and len(numbers) > 1:
            why = _MIG_SLICE_PROBLEM
        else:
            continue
        raise UserError(f"devices={numbers} names GPU {number}, which cannot take part: {why}. Leave it out.")


def _first_gpus(machine: Machine, numbers: list[int], launcher: Launcher) -> Choice[list[int]]:
    """Return these GPUs for a launcher's ranks, with a reason that names any that are busy.

    Each rank decides alone, and all must come to the same answer, so free memory plays no part in the choice.
    """
    reason = f"ranks from {launcher.name}"
    busy = [number for number in numbers if machine.gpus[number].is_busy]
    if busy:
        reason += f"; other work is filling GPU {_comma_separated(busy)}, which a list in devices= would avoid"
    return Choice(numbers, reason)


def _least_busy_gpus(machine: Machine, usable: list[int], count: int | None) -> Choice[list[int]]:
    """Choose the `count` least busy of the usable GPUs. Without a count, take all that are free, and at least one."""
    free = [number for number in usable if not machine.gpus[number].is_busy]
    busy = sorted(set(usable) - set(free), key=lambda number: machine.gpus[number].used_bytes)
    wanted = count or max(1, len(free))
    chosen = sorted([*free, *busy][:wanted])

    shared = [number for number in chosen if number in busy]
    if shared:
        return Choice(chosen, f"too few are free, so GPU {_comma_separated(shared)} is shared with other work")
    if busy:
        return Choice(chosen, f"skipped GPU {_comma_separated(sorted(busy))}, which other work is filling")
    if count is None:
        return Choice(chosen, "all that are free")
    return Choice(chosen, "as asked")


def _visible_count(machine: Machine) -> str:
    """Return words such as "2 GPUs are visible"."""
    if len(machine.gpus) == 1:
        return "1 GPU is visible"
    return f"{len(machine.gpus)} GPUs are visible"


def _gpu_names(gpus: list[Gpu]) -> str:
    """Return words such as "2 x A100, T4"."""
    names = []
    for name, count in Counter(gpu.name for gpu in gpus).items():
        if count == 1:
            names.append(name)
        else:
            names.append(f"{count} x {name}")
    return ", ".join(names)


def _comma_separated(numbers: Iterable[int]) -> str:
    return ", ".join(str(number) for number in numbers)
