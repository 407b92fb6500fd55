"""How much of the host's memory is free."""

from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def free_host_bytes() -> int:
    """Within a container's or a job's limit, if there is one."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):
        own = _CGROUP / Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip()
        for group in (own, *own.parents[: len(own.parents) - len(_CGROUP.parents)]):
            with suppress(OSError, ValueError):  # "max" is no limit
                used = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))["anon"]
                free = min(free, int((group / "memory.max").read_text()) - int(used))
    return free
