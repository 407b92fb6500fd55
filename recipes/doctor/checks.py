"""The checks of `recipes.doctor`. Each tries the real thing, and gives its fix when it fails."""

from __future__ import annotations

import functools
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
from recipes.distributed.group import GroupRules
from recipes.distributed.spawn import spawn_ranks
from recipes.models.hub import hub_is_reachable
from recipes.planning.machine import Machine
from recipes.planning.placement import place, unused_warnings
from recipes.planning.torch_support import TRITON_NEEDS, torch_problem
from recipes.terminal.console import command_line

_ENOUGH_DISK_GIB = 20
_SHOWN = ("torch", "transformers", "trl", "peft", "accelerate", "bitsandbytes", "datasets", "deepspeed")


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    fix: str | None = None


def usable_devices(config: Config, machine: Machine) -> Placement:
    placement = place(config, None, machine, None)
    if placement.gpus and torch_problem(
        machine, placement.gpus
    ):  # which is a finding of its own; the CPU can still be tried
        return Placement("cpu", 1, "CPU", "torch cannot use the GPUs")
    return placement


def check_machine(config: Config, machine: Machine, placement: Placement) -> Iterator[Finding]:
    yield _versions()
    yield from _gpus(machine)
    rules = GroupRules.of(config, placement)
    one = replace(placement, world_size=1, gpus=placement.gpus[:1])
    fix = "Install a bitsandbytes that suits torch's CUDA version; `python -m bitsandbytes` tells more."
    yield _in_ranks(
        "bitsandbytes", functools.partial(_trial, _nf4_matmul, one.kind), replace(rules, placement=one), fix
    )
    yield _check_fused_head(replace(rules, placement=one))
    if placement.kind != "cuda" and placement.world_size == 1:
        rules = replace(rules, placement=Placement("cpu", 2, "CPU", placement.reason))
    yield _in_ranks("all-reduce", _nothing, rules, "Use parallel=single until the ranks can talk.", as_group=True)
    yield _disk("disk for runs", Path(config.output_dir or "."), "Free some space, or name another output_dir=.")
    yield _disk("disk for models", _hub_cache(), "Free some space, or set HF_HOME to a larger disk.")
    yield _hub()


def _versions() -> Finding:
    installed: dict[str, str] = {}
    for package in metadata.distributions():  # in the order of `sys.path`, so the first copy is the one imported
        installed.setdefault(canonicalize_name(package.name), package.version)
    needs = map(Requirement, metadata.requires("tunewright") or () if "tunewright" in installed else ())
    wrong = [
        str(need)
        for need in needs
        if not need.marker and not need.specifier.contains(installed.get(canonicalize_name(need.name), "0"), True)
    ]
    shown = [
        f"Python {platform.python_version()}",
        *(f"{name} {installed[name]}" for name in _SHOWN if name in installed),
    ]
    fix = "Run: pip install " + " ".join(f"'{need}'" for need in wrong) if wrong else None
    return Finding("versions", "failed" if wrong else "ok", ", ".join(shown), fix)


def _gpus(machine: Machine) -> Iterator[Finding]:
    if machine.has_apple_gpu:
        yield Finding("GPUs", "ok", "Apple silicon")
    elif not machine.gpus:
        usual = "Runs use the CPU. If there is a GPU, see what `nvidia-smi` says."
        yield Finding("GPUs", "warning", machine.why_no_gpu, " ".join(unused_warnings(machine)) or usual)
    else:
        problem = torch_problem(machine)
        yield Finding(
            "driver", "failed" if problem else "ok", "NVIDIA " * (not machine.is_rocm) + machine.driver, problem
        )
    for number, gpu in enumerate(machine.gpus):
        detail = f"{gpu.name}, {(gpu.total_bytes - gpu.used_bytes) / GIB:.1f} of {gpu.total_bytes / GIB:.1f} GiB free"
        fix = "Other work is filling it, so devices=auto skips it. `nvidia-smi` shows whose." if gpu.is_busy else None
        if gpu.fault:
            detail, fix = f"the driver answered: {gpu.fault}", "Runs skip it. A reboot often brings it back."
        yield Finding(f"GPU {number}", "warning" if fix else "ok", detail, fix)


def _check_fused_head(rules: GroupRules) -> Finding:
    """Try TRL's head as it comes. If that fails on a GPU, try it as a run would then, without Triton."""
    kind, fix = rules.placement.kind, "Install the versions of torch and TRL that Tunewright asks for."
    as_it_comes = _in_ranks("fused head", functools.partial(_trial, _fused_head, kind), rules, fix)
    if as_it_comes.status == "ok" or kind != "cuda":
        return as_it_comes
    as_in_a_run = _in_ranks("fused head", functools.partial(_trial, _fused_head_of_a_run, kind), rules, fix)
    if as_in_a_run.status == "failed":
        return as_in_a_run
    detail = f"works only without Triton, so runs are slower: {as_it_comes.detail}"
    return Finding("fused head", "warning", detail, TRITON_NEEDS)


def _in_ranks(name: str, work: Callable[[], None], rules: GroupRules, fix: str, *, as_group: bool = False) -> Finding:
    """In new processes, as in a run, so that a crash or a hang is a finding too."""
    logs = Path(tempfile.mkdtemp(prefix="tunewright-doctor-"))
    try:
        spawn_ranks(work, rules, logs, as_group=as_group)
    except Interrupted:
        raise
    except TunewrightError as error:
        return Finding(name, "failed", str(error), fix)
    shutil.rmtree(logs)
    ranks = rules.placement.world_size
    who = f"{ranks} rank{'s' * (ranks > 1)}" if as_group else "forward and backward"
    return Finding(name, "ok", f"{who} on {rules.placement.label}")


def _nothing() -> None:
    """Joining the group is the all-reduce."""


def _trial(operation: Callable[[str], None], device: str) -> None:
    try:
        operation(device)
    except Exception as failure:
        raise RunError(f"{type(failure).__name__}: {first_line(failure)}") from failure


def _nf4_matmul(device: str) -> None:
    import torch
    from bitsandbytes import matmul_4bit
    from bitsandbytes.functional import quantize_4bit

    weight, inputs = torch.randn(64, 64, device=device), torch.randn(8, 64, device=device, requires_grad=True)
    packed, state = quantize_4bit(weight, quant_type="nf4")
    result, exact = matmul_4bit(inputs, packed, quant_state=state), inputs @ weight.T
    result.sum().backward()
    if not (error := ((result - exact).norm() / exact.norm()).item()) < 0.2:  # four bits are good for about 0.1
        raise ArithmeticError(f"an NF4 matmul came out {error:.0%} wrong")


def _fused_head(device: str) -> None:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM
    from trl.trainer.utils import add_fused_lm_head

    shape = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **shape)).to(device)
    add_fused_lm_head(model)
    ids = torch.arange(16, device=device)[None]
    fused, plain = model(ids, labels=ids, fused_lm_head=True).loss, model(ids, labels=ids).loss
    fused.backward()
    if not torch.isclose(fused, plain, atol=1e-2):
        raise ArithmeticError(f"the fused loss is {fused:.3f}, but the plain one {plain:.3f}")


def _fused_head_of_a_run(device: str) -> None:
    import torch

    from recipes.compat.triton import avoid_broken_triton

    avoid_broken_triton(torch.device(device))
    _fused_head(device)


def _hub_cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def _disk(name: str, folder: Path, fix: str) -> Finding:
    existing = next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        return Finding(name, "failed", f"{existing} is not a folder that can be written to", fix)
    free = shutil.disk_usage(existing).free / GIB
    status: Literal["ok", "warning", "failed"] = (
        "ok" if free >= _ENOUGH_DISK_GIB else "warning" if free >= 1 else "failed"
    )
    return Finding(name, status, f"{free:,.0f} GiB free in {existing}", None if status == "ok" else fix)


def _hub() -> Finding:
    from huggingface_hub import get_token

    if not hub_is_reachable():
        fix = f"Only cached models and local files will work. Fill the cache with `{command_line('download')}`."
        return Finding("hub", "warning", "cannot be reached", fix)
    return Finding(
        "hub", "ok", "answers; " + ("a token is set" if get_token() else "gated models need `hf auth login`")
    )
