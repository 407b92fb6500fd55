"""How much of the host's memory is free, and giving back what this process has freed."""

import ctypes
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def free_host_bytes() -> int:
    """Return how many bytes of host memory are free, within a container's or a job's limit if there is one."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):
        for group in _own_cgroups():
            with suppress(OSError, ValueError):  # a group without a limit has "max" in its place, or no such file
                free = min(free, _bytes_below_limit(group))
    return free


def give_back_freed_memory() -> None:
    """Make glibc return freed memory to the system. It would keep freed blocks of under 32 MiB for itself."""
    with suppress(AttributeError):  # another C library, which has no malloc_trim
        ctypes.CDLL(None).malloc_trim(0)


def _own_cgroups() -> list[Path]:
    """Return the folder of this process's Linux control group, and of each group above it up to the root."""
    own = _CGROUP / Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip()
    depth = len(own.parents) - len(_CGROUP.parents)
    return [own, *own.parents[:depth]]


def _bytes_below_limit(group: Path) -> int:
    """Return a control group's memory limit minus the anonymous memory that it uses. Cached files count as free."""
    lines = (group / "memory.stat").read_text().splitlines()
    statistics = dict(line.split() for line in lines)
    used = int(statistics["anon"])
    limit = int((group / "memory.max").read_text())
    return limit - used
