"""Describes the machine that `hardware=` names, so that a user can plan for GPUs that they do not have."""

from __future__ import annotations

import re

from recipes.core.config import Config
from recipes.core.errors import UserError, did_you_mean
from recipes.core.run import GIB
from recipes.planning.machine import Gpu, Machine

# For each GPU: the GiB that a program can have, which is often less than the name says, and the compute capability.
GPUS = {
    "t4": (14.7, (7, 5)),
    "v100_16gb": (15.7, (7, 0)),
    "v100_32gb": (31.7, (7, 0)),
    "rtx3090": (23.6, (8, 6)),
    "rtx4090": (23.6, (8, 9)),
    "rtx5090": (31.3, (12, 0)),
    "a10g": (22.0, (8, 6)),
    "l4": (22.0, (8, 9)),
    "a6000": (47.5, (8, 6)),
    "l40s": (44.4, (8, 9)),
    "a100_40gb": (39.4, (8, 0)),
    "a100_80gb": (79.1, (8, 0)),
    "h100": (79.1, (9, 0)),
    "h200": (139.7, (9, 0)),
    "b200": (178.3, (10, 0)),
}
_MOST_DEVICES = 4096
_SIZE_IN_GIB = re.compile(r"(\d+(?:\.\d+)?)_?(?:gi?b?)?")  # such as 24, 24gb or 23.5_gib


def described_machine(config: Config) -> Machine:
    """Return a machine with as many GPUs as `devices=` needs, of the kind or size that `hardware=` names."""
    name = re.sub(r"[\s-]+", "_", config.hardware.strip().lower())
    size = _SIZE_IN_GIB.fullmatch(name)
    if size and 0 < float(size[1]) < 1000:
        name = f"{size[1]} GiB, taken to have bf16"
        gib = float(size[1])
        capability = (8, 0)
    elif name in GPUS:
        gib, capability = GPUS[name]
    else:
        raise UserError(
            f"hardware={config.hardware} is not a known GPU.{did_you_mean(name, GPUS)} "
            f"Name one of {', '.join(GPUS)}, or give its memory, as in hardware=24gb."
        )

    if isinstance(config.devices, list):
        count = max(config.devices) + 1
    elif config.devices == "auto":
        count = 1
    else:
        count = config.devices
    gpus = (Gpu(f"GPU-{number}", name, capability, int(gib * GIB)) for number in range(min(count, _MOST_DEVICES)))
    return Machine(tuple(gpus))
