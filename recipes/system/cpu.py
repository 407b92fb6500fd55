"""What this machine's CPU multiplies fast. It is asked without torch, which planning does not import."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from pathlib import Path

_CPUINFO = Path("/proc/cpuinfo")


@dataclass(frozen=True)
class Cpu:
    has_bf16: bool = False
    prefers_onednn: bool = False  # for fp32. torch's usual library, Intel's MKL, leaves others' AVX-512 unused


@functools.cache
def this_cpu() -> Cpu:
    return described_cpu(_CPUINFO.read_text() if _CPUINFO.exists() else "")


def described_cpu(cpuinfo: str) -> Cpu:
    words = set(cpuinfo.split())
    return Cpu(bool(words & {"avx512_bf16", "amx_bf16"}), "avx512f" in words and "GenuineIntel" not in words)


def usable_cores() -> int:
    """How many cores this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def cores_for_each(processes: int) -> int:
    """How many threads each of so many processes may take without crowding the others."""
    return max(1, usable_cores() // processes)
