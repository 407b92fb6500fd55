"""The checks of `recipes.doctor`. Each check tries the real operation, and says how to fix a failure."""

from __future__ import annotations

import functools
import math
import os
import platform
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Literal

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from recipes.core.config import Config
from recipes.core.errors import Interrupted, RunError, TunewrightError, first_line
from recipes.core.run import GIB, Placement
from recipes.distributed.group import GroupSettings
from recipes.distributed.spawn import spawn_ranks
from recipes.models.hub import hub_is_reachable
from recipes.planning.machine import Gpu, Machine
from recipes.planning.placement import choose_placement, unused_accelerator_warnings
from recipes.planning.torch_support import TRITON_NEEDS, torch_problem
from recipes.terminal.console import command_line

_ENOUGH_DISK_GIB = 20  # less is a warning
_LEAST_DISK_GIB = 1  # less is a failure
_MAX_NF4_ERROR = 0.2  # relative. Four bits are good for about 0.1
_SHOWN_PACKAGES = (
    "torch",
    "transformers",
    "trl",
    "peft",
    "accelerate",
    "bitsandbytes",
    "datasets",
    "deepspeed",
    "vllm",
)


@dataclass(frozen=True)
class Finding:
    """The result of one check. `json=true` prints these fields under `checks`."""

    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    fix: str | None = None


def usable_devices(config: Config, machine: Machine) -> Placement:
    """Return the devices that a run would get, or the CPU if torch cannot use those GPUs.

    The check of the driver reports that problem, and the other checks can still try the CPU.
    """
    placement = choose_placement(config, None, machine, None)
    if placement.gpus and torch_problem(machine, placement.gpus):
        return Placement("cpu", 1, "CPU", "torch cannot use the GPUs")
    return placement


def check_machine(config: Config, machine: Machine, placement: Placement) -> Iterator[Finding]:
    """Run every check, and yield each finding as soon as it is known."""
    yield _check_versions()
    yield _check_driver(machine)
    for number, gpu in enumerate(machine.gpus):
        yield _check_gpu(number, gpu)

    all_ranks = GroupSettings.of(config, placement)
    first_device = replace(placement, world_size=1, gpus=placement.gpus[:1])
    one_rank = replace(all_ranks, placement=first_device)
    yield _check_bitsandbytes(one_rank)
    yield _check_fused_head(one_rank)
    yield _check_all_reduce(all_ranks)

    output_dir = Path(config.output_dir or ".")
    yield _check_disk("disk for runs", output_dir, "Free some space, or name another output_dir=.")
    yield _check_disk("disk for models", _hub_cache(), "Free some space, or set HF_HOME to a larger disk.")
    yield _check_hub()


def _check_versions() -> Finding:
    """Check that the installed packages meet Tunewright's requirements, and list the versions of the main ones."""
    installed: dict[str, str] = {}
    for package in metadata.distributions():  # in the order of `sys.path`, so the first copy is the one imported
        installed.setdefault(canonicalize_name(package.name), package.version)

    versions = [f"Python {platform.python_version()}"]
    versions.extend(f"{name} {installed[name]}" for name in _SHOWN_PACKAGES if name in installed)
    detail = ", ".join(versions)

    unmet = _unmet_requirements(installed)
    if unmet:
        arguments = " ".join(f"'{requirement}'" for requirement in unmet)
        return Finding("versions", "failed", detail, f"Run: pip install {arguments}")
    return Finding("versions", "ok", detail)


def _unmet_requirements(installed: dict[str, str]) -> list[Requirement]:
    """Return the requirements of Tunewright that are not met, given the version of each installed package."""
    if "tunewright" not in installed:
        return []

    unmet = []
    for line in metadata.requires("tunewright") or ():
        requirement = Requirement(line)
        if requirement.marker:  # needed only by an extra, or only on some platforms
            continue
        version = installed.get(canonicalize_name(requirement.name), "0")
        if not requirement.specifier.contains(version, prereleases=True):
            unmet.append(requirement)
    return unmet


def _check_driver(machine: Machine) -> Finding:
    """Check that the machine has a GPU, and that torch works with its driver."""
    if machine.has_apple_gpu:
        return Finding("GPUs", "ok", "Apple silicon")
    if not machine.gpus:
        fix = " ".join(unused_accelerator_warnings(machine))
        if not fix:
            fix = "Runs use the CPU. If there is a GPU, see what `nvidia-smi` says."
        return Finding("GPUs", "warning", machine.why_no_gpu, fix)

    driver = machine.driver if machine.is_rocm else f"NVIDIA {machine.driver}"
    problem = torch_problem(machine)
    if problem:
        return Finding("driver", "failed", driver, problem)
    return Finding("driver", "ok", driver)


def _check_gpu(number: int, gpu: Gpu) -> Finding:
    """Report a GPU's free memory, with a warning if the GPU is faulty or busy."""
    name = f"GPU {number}"
    if gpu.fault:
        fix = "Runs skip this GPU. A reboot often brings it back."
        return Finding(name, "warning", f"the driver answered: {gpu.fault}", fix)

    free_bytes = gpu.total_bytes - gpu.used_bytes
    detail = f"{gpu.name}, {free_bytes / GIB:.1f} of {gpu.total_bytes / GIB:.1f} GiB free"
    if gpu.is_busy:
        fix = "Other work is filling this GPU, so devices=auto skips it. `nvidia-smi` shows which processes."
        return Finding(name, "warning", detail, fix)
    return Finding(name, "ok", detail)


def _check_bitsandbytes(one_rank: GroupSettings) -> Finding:
    """Check that bitsandbytes can multiply by an NF4 matrix on the rank's device."""
    fix = "Install a bitsandbytes that suits torch's CUDA version; `python -m bitsandbytes` tells more."
    return _check_operation("bitsandbytes", _try_nf4_matmul, one_rank, fix)


def _check_fused_head(one_rank: GroupSettings) -> Finding:
    """Check TRL's fused output head. If it fails on a GPU, try again without Triton, as a run would."""
    fix = "Install the versions of torch and TRL that Tunewright asks for."
    first_try = _check_operation("fused head", _try_fused_head, one_rank, fix)
    if first_try.status == "ok" or one_rank.placement.kind != "cuda":
        return first_try

    second_try = _check_operation("fused head", _try_fused_head_avoiding_broken_triton, one_rank, fix)
    if second_try.status == "failed":
        return second_try
    detail = f"works only without Triton, so runs are slower: {first_try.detail}"
    return Finding("fused head", "warning", detail, TRITON_NEEDS)


def _check_all_reduce(rules: GroupSettings) -> Finding:
    """Check that ranks can join a process group. One rank that is not on CUDA is replaced by two ranks on the CPU."""
    if rules.placement.kind != "cuda" and rules.placement.world_size == 1:
        rules = replace(rules, placement=Placement("cpu", 2, "CPU", rules.placement.reason))

    error = _error_in_new_ranks(_do_nothing, rules, as_group=True)
    if error is not None:
        return Finding("all-reduce", "failed", error, "Use parallel=single until the ranks can talk.")
    world_size = rules.placement.world_size
    noun = "ranks" if world_size > 1 else "rank"
    return Finding("all-reduce", "ok", f"{world_size} {noun} on {rules.placement.label}")


def _do_nothing() -> None:
    """Do nothing. A rank runs an all-reduce as it joins its group, which is all that the check of all-reduce needs."""


def _check_operation(name: str, operation: Callable[[str], None], one_rank: GroupSettings, fix: str) -> Finding:
    """Call `operation(device)` in a new process. The check fails, and gives `fix`, if the call raises or crashes."""
    work = functools.partial(_call_raising_run_error, operation, one_rank.placement.kind)
    error = _error_in_new_ranks(work, one_rank, as_group=False)
    if error is not None:
        return Finding(name, "failed", error, fix)
    return Finding(name, "ok", f"forward and backward on {one_rank.placement.label}")


def _error_in_new_ranks(work: Callable[[], None], rules: GroupSettings, *, as_group: bool) -> str | None:
    """Run `work` in new processes, and return the error that ended them, or None if they succeeded.

    The ranks start as in a run, so that a crash or a hang is reported too. Their logs are kept only after an error.
    """
    logs = Path(tempfile.mkdtemp(prefix="tunewright-doctor-"))
    try:
        spawn_ranks(work, rules, logs, as_group=as_group)
    except Interrupted:
        raise
    except TunewrightError as error:
        return str(error)
    shutil.rmtree(logs)
    return None


def _call_raising_run_error(operation: Callable[[str], None], device: str) -> None:
    """Call `operation(device)`, and turn any exception into a `RunError` of one line."""
    try:
        operation(device)
    except Exception as failure:
        raise RunError(f"{type(failure).__name__}: {first_line(failure)}") from failure


def _try_nf4_matmul(device: str) -> None:
    """Run an NF4 matmul forward and backward, and raise an error if its result is far from the exact product."""
    import torch
    from bitsandbytes import matmul_4bit
    from bitsandbytes.functional import quantize_4bit

    weight = torch.randn(64, 64, device=device)
    inputs = torch.randn(8, 64, device=device, requires_grad=True)
    packed, state = quantize_4bit(weight, quant_type="nf4")
    result = matmul_4bit(inputs, packed, quant_state=state)
    exact = inputs @ weight.T
    result.sum().backward()

    error = ((result - exact).norm() / exact.norm()).item()
    if math.isnan(error) or error >= _MAX_NF4_ERROR:
        raise ArithmeticError(f"an NF4 matmul came out {error:.0%} wrong")


def _try_fused_head(device: str) -> None:
    """Run a tiny Llama forward and backward with TRL's fused head. Raise an error if the plain head's loss differs."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM
    from trl.trainer.utils import add_fused_lm_head

    config = LlamaConfig(
        num_hidden_layers=1, vocab_size=256, hidden_size=64, intermediate_size=64, num_attention_heads=2
    )
    model = LlamaForCausalLM(config).to(device)
    add_fused_lm_head(model)

    ids = torch.arange(16, device=device)[None]
    fused_loss = model(ids, labels=ids, fused_lm_head=True).loss
    plain_loss = model(ids, labels=ids).loss
    fused_loss.backward()
    if not torch.isclose(fused_loss, plain_loss, atol=1e-2):
        raise ArithmeticError(f"the fused loss is {fused_loss:.3f}, but the plain one {plain_loss:.3f}")


def _try_fused_head_avoiding_broken_triton(device: str) -> None:
    """Try the fused head as a run would use it, which is without Triton if Triton does not work on the device."""
    import torch

    from recipes.compat.triton import avoid_broken_triton

    avoid_broken_triton(torch.device(device))
    _try_fused_head(device)


def _hub_cache() -> Path:
    """Return the folder in which models from the Hugging Face hub are cached."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def _check_disk(name: str, folder: Path, fix: str) -> Finding:
    """Check that a folder, or its nearest parent that exists, can be written to and has enough free space."""
    folder = folder.resolve()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        return Finding(name, "failed", f"{existing} is not a folder that can be written to", fix)

    free_gib = shutil.disk_usage(existing).free / GIB
    detail = f"{free_gib:,.0f} GiB free in {existing}"
    if free_gib >= _ENOUGH_DISK_GIB:
        return Finding(name, "ok", detail)
    if free_gib >= _LEAST_DISK_GIB:
        return Finding(name, "warning", detail, fix)
    return Finding(name, "failed", detail, fix)


def _check_hub() -> Finding:
    """Check that the Hugging Face hub answers, and say whether an access token is set."""
    from huggingface_hub import get_token

    if not hub_is_reachable():
        fix = f"Only cached models and local files will work. Fill the cache with `{command_line('download')}`."
        return Finding("hub", "warning", "cannot be reached", fix)
    if get_token():
        return Finding("hub", "ok", "answers; a token is set")
    return Finding("hub", "ok", "answers; gated models need `hf auth login`")
