"""This machine's CPU: its fast matmuls and its cores. Nothing here imports torch, since planning must not."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from pathlib import Path

_CPUINFO = Path("/proc/cpuinfo")


@dataclass(frozen=True)
class Cpu:
    """The features of a CPU that decide how matrices are best multiplied on it."""

    has_bf16: bool = False
    prefers_onednn: bool = False  # for fp32, since torch's default, Intel's MKL, uses AVX-512 only on Intel's CPUs


@functools.cache
def this_cpu() -> Cpu:
    """Return the features of this machine's CPU. Without Linux's /proc/cpuinfo, it is taken to have none."""
    if not _CPUINFO.exists():
        return Cpu()
    return parse_cpuinfo(_CPUINFO.read_text())


def parse_cpuinfo(cpuinfo: str) -> Cpu:
    """Return the features of a CPU, given the text of its /proc/cpuinfo."""
    words = set(cpuinfo.split())
    return Cpu(
        has_bf16="avx512_bf16" in words or "amx_bf16" in words,
        prefers_onednn="avx512f" in words and "GenuineIntel" not in words,
    )


def usable_cores() -> int:
    """Return how many cores this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def cores_for_each(processes: int) -> int:
    """Return how many threads each of so many processes may take without crowding the others."""
    return max(1, usable_cores() // processes)
