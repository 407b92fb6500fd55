"""What `torchrun`, `accelerate launch` or SLURM's `srun` has told this process."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from recipes.core.errors import UserError, first_line

# SLURM numbers the batch script and the interactive shell as steps from here up. They are not ranks.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
OF_A_NODE = "TUNEWRIGHT_STARTED_BY_TASK"  # set for the ranks that srun's one task on a node has started
ISOLATED_GPU_WARNING = (
    "each task sees only its own GPU, so NCCL may not reach the others on its node. In the sbatch script, "
    "replace --gpus-per-task=1 or --gpu-bind by --gpus-per-node=N."
)
_SHARDING_VARIABLES = re.compile(r"FSDP_|ACCELERATE_(USE_FSDP|USE_DEEPSPEED|DEEPSPEED_|CONFIG_DS_|GRADIENT_)")


@dataclass(frozen=True)
class Launcher:
    """Ranks that exist already."""

    name: str
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    local_world_size: int = 1
    has_group: bool = True  # `accelerate launch` starts a single process without one
    # What an accelerate command line or config file asks for.
    cpu: bool = False
    precision: str | None = None
    layout: str | None = None
    offload: bool = False
    is_alone_on_node: bool = False  # srun started one task on each of several nodes


class DeepSpeedSettings(NamedTuple):
    origin: str
    settings: dict[str, Any]


def find_launcher(environ: Mapping[str, str] = os.environ) -> Launcher | None:
    by_accelerate = "ACCELERATE_DYNAMO_BACKEND" in environ  # `accelerate launch` sets it even for one process
    by_srun = not by_accelerate and "RANK" not in environ and _srun_tasks(environ) > 1
    environ = {**environ, **_from_srun(environ)} if by_srun else environ
    has_group = "RANK" in environ and "WORLD_SIZE" in environ
    if not by_accelerate and not has_group:
        return None
    rank = int(environ["RANK"]) if has_group else 0
    local_rank = int(environ.get("LOCAL_RANK", rank))
    precision = environ.get("ACCELERATE_MIXED_PRECISION", "no")
    layout, offload = _asked_sharding(environ)
    return Launcher(
        name="accelerate launch" if by_accelerate else "srun" if by_srun else environ.get(OF_A_NODE, "torchrun"),
        rank=rank,
        local_rank=local_rank,
        world_size=int(environ["WORLD_SIZE"]) if has_group else 1,
        local_world_size=int(environ.get("LOCAL_WORLD_SIZE", local_rank + 1)),
        has_group=has_group,
        cpu=_is_on(environ, "ACCELERATE_USE_CPU"),
        precision=None if precision == "no" else precision,
        layout=layout,
        offload=offload,
        is_alone_on_node=by_srun and set(_tasks_per_node(environ)) == {1},
    )


def take_over(launcher: Launcher, visible_gpus: int) -> None:
    """Leave the environment as torchrun would, so that the libraries below us need know no other launcher."""
    if launcher.name == "srun":
        os.environ.update(_from_srun(os.environ))
        if visible_gpus == 1:  # with --gpus-per-task, each task sees only its own
            os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    if launcher.has_group:
        os.environ.setdefault("LOCAL_RANK", str(launcher.local_rank))
    for name in filter(_SHARDING_VARIABLES.match, list(os.environ)):  # the plan holds what they asked for
        del os.environ[name]


def meeting_point() -> dict[str, str]:
    """Of srun's tasks."""
    return {name: value for name, value in _from_srun(os.environ).items() if name.startswith("MASTER_")}


def _is_on(environ: Mapping[str, str], name: str) -> bool:
    return environ.get(name, "").lower() in ("1", "true", "yes")


def _asked_sharding(environ: Mapping[str, str]) -> tuple[str | None, bool]:
    if _is_on(environ, "ACCELERATE_USE_FSDP"):
        is_whole = environ.get("FSDP_SHARDING_STRATEGY") in ("NO_SHARD", "3")
        return "ddp" if is_whole else "fsdp", _is_on(environ, "FSDP_OFFLOAD_PARAMS")
    found = deepspeed_settings(environ)
    if found is None:
        return None, False
    zero = found.settings.get("zero_optimization", {})
    devices = [zero.get(f"offload_{part}", {}).get("device") for part in ("optimizer", "param")]
    return f"zero{zero.get('stage', 0)}", bool({"cpu", "nvme"} & set(devices))


def deepspeed_settings(environ: Mapping[str, str] = os.environ) -> DeepSpeedSettings | None:
    """What `accelerate launch` was told of DeepSpeed, as DeepSpeed's own file would have it."""
    if not _is_on(environ, "ACCELERATE_USE_DEEPSPEED"):
        return None
    file = environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
    if file != "none":
        try:
            return DeepSpeedSettings(file, dict(json.loads(Path(file).read_bytes())))
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"accelerate's deepspeed_config_file {file} cannot be read: {first_line(error)}") from None
    zero: dict[str, Any] = {"stage": environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", "2")}
    for part in ("optimizer", "param"):
        zero[f"offload_{part}"] = {"device": environ.get(f"ACCELERATE_DEEPSPEED_OFFLOAD_{part.upper()}_DEVICE")}
    settings: dict[str, Any] = {"zero_optimization": zero}
    for key in ("gradient_accumulation_steps", "gradient_clipping"):
        if re.fullmatch(r"\d+(\.\d+)?", value := environ.get(f"ACCELERATE_{key.upper()}", "")):
            settings[key] = json.loads(value)
    return DeepSpeedSettings("the accelerate config", settings)


def _srun_tasks(environ: Mapping[str, str]) -> int:
    step = environ.get("SLURM_STEP_ID", environ.get("SLURM_STEPID", ""))
    if "SLURM_PROCID" not in environ or not step.isdecimal() or int(step) >= _FIRST_SPECIAL_STEP:
        return 0
    # In the shell of `srun --pty bash`, a command has the variables of the step's first task, and is not that task.
    is_task = environ.get("SLURM_TASK_PID") == str(os.getpid())
    if "SLURM_PTY_PORT" in environ and not is_task and psutil.Process().terminal():
        return 0
    return int(environ.get("SLURM_STEP_NUM_TASKS") or environ.get("SLURM_NTASKS", "1"))


def _of_step(environ: Mapping[str, str], name: str, default: str) -> str:
    return environ.get(f"SLURM_STEP_{name}") or environ.get(f"SLURM_{name}", default)


def _tasks_per_node(environ: Mapping[str, str]) -> list[int]:
    """`4(x2),3` means four tasks on each of two nodes and three on the next."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", _of_step(environ, "TASKS_PER_NODE", ""))
    return [int(count) for count, nodes in groups for _ in range(int(nodes or 1))]


def _from_srun(environ: Mapping[str, str]) -> dict[str, str]:
    local_rank, tasks = environ.get("SLURM_LOCALID", "0"), _tasks_per_node(environ)
    node = int(environ.get("SLURM_NODEID", 0))
    # The first of "gpu[07-09,12],big3" is gpu07.
    first_node = re.sub(r"\[(\d+)[^\]]*\]", r"\1", _of_step(environ, "NODELIST", "localhost")).partition(",")[0]
    # Steps that share a node must not share a port. These lie below those that the system hands out.
    port = 10000 + (int(environ.get("SLURM_JOB_ID", 0)) * 101 + int(environ.get("SLURM_STEP_ID", 0))) % 19000
    return {
        "RANK": environ["SLURM_PROCID"],
        "WORLD_SIZE": str(_srun_tasks(environ)),
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": str(tasks[node] if node < len(tasks) else int(local_rank) + 1),
        "MASTER_ADDR": environ.get("MASTER_ADDR", first_node),
        "MASTER_PORT": environ.get("MASTER_PORT", str(port)),
    }
