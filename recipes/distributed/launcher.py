"""What `torchrun`, `accelerate launch` or SLURM's `srun` has told this process."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from recipes.core.errors import UserError, first_line

# SLURM numbers the batch script and the interactive shell as steps from here up. They are not ranks.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
STARTED_BY_NODE_TASK = "TUNEWRIGHT_STARTED_BY_TASK"  # set for the ranks that srun's one task on a node has started
ISOLATED_GPU_WARNING = (
    "each task sees only its own GPU, so NCCL may not reach the others on its node. In the sbatch script, "
    "replace --gpus-per-task=1 or --gpu-bind by --gpus-per-node=N."
)
_SHARDING_VARIABLES = re.compile(r"FSDP_|ACCELERATE_(USE_FSDP|USE_DEEPSPEED|DEEPSPEED_|CONFIG_DS_|GRADIENT_)")
_LAUNCHER_VARIABLES = re.compile(r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)$|MASTER_|TORCHELASTIC_|ACCELERATE_|FSDP_")


@dataclass(frozen=True)
class Launcher:
    """The program that has started this process as a rank, and this rank's place among the others."""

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
    """DeepSpeed's settings, and where they came from, in words for a message."""

    origin: str
    settings: dict[str, Any]


def find_launcher(environ: Mapping[str, str] = os.environ) -> Launcher | None:
    """Return the launcher that the environment shows to have started this process, or None if there is none."""
    if "ACCELERATE_DYNAMO_BACKEND" in environ:  # `accelerate launch` sets it even for one process
        return _read_launcher("accelerate launch", environ)
    if "RANK" not in environ and _srun_task_count(environ) > 1:
        launcher = _read_launcher("srun", {**environ, **_torchrun_variables_from_srun(environ)})
        return replace(launcher, is_alone_on_node=set(_tasks_per_node(environ)) == {1})
    if "RANK" in environ and "WORLD_SIZE" in environ:
        return _read_launcher(environ.get(STARTED_BY_NODE_TASK, "torchrun"), environ)
    return None


def _read_launcher(name: str, environ: Mapping[str, str]) -> Launcher:
    """Describe a launcher from torchrun's variables and accelerate's."""
    has_group = "RANK" in environ and "WORLD_SIZE" in environ
    rank = 0
    world_size = 1
    if has_group:
        rank = int(environ["RANK"])
        world_size = int(environ["WORLD_SIZE"])
    local_rank = int(environ.get("LOCAL_RANK", rank))

    precision = environ.get("ACCELERATE_MIXED_PRECISION")
    if precision == "no":
        precision = None
    layout, offload = _accelerate_layout(environ)
    return Launcher(
        name=name,
        rank=rank,
        local_rank=local_rank,
        world_size=world_size,
        local_world_size=int(environ.get("LOCAL_WORLD_SIZE", local_rank + 1)),
        has_group=has_group,
        cpu=_is_on(environ, "ACCELERATE_USE_CPU"),
        precision=precision,
        layout=layout,
        offload=offload,
    )


def set_torchrun_environment(launcher: Launcher, visible_gpus: int) -> None:
    """Change the environment to what torchrun would have set, so that the libraries need know no other launcher."""
    if launcher.name == "srun":
        os.environ.update(_torchrun_variables_from_srun(os.environ))
        if visible_gpus == 1:  # with --gpus-per-task, each task sees only its own
            os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    if launcher.has_group:
        os.environ.setdefault("LOCAL_RANK", str(launcher.local_rank))

    for name in list(os.environ):
        if _SHARDING_VARIABLES.match(name):  # the plan already holds what these asked for
            del os.environ[name]


def leave_launcher(launcher: Launcher) -> dict[str, Any]:
    """Make this process one that no launcher has started, and return the settings that the launcher asked for.

    With those settings, a run starts as many ranks by itself. That works only on one node, and srun may end all its
    tasks when one has ended, so `UserError` is raised for other launchers.
    """
    if launcher.name == "srun" or launcher.world_size > launcher.local_world_size:
        raise UserError(
            f"a sweep starts each job's ranks itself, on one node, so it cannot share these of {launcher.name}. "
            "Start it without a launcher. hydra/launcher=submitit_slurm sends its jobs to a cluster."
        )

    for name in list(os.environ):
        if _LAUNCHER_VARIABLES.match(name):
            del os.environ[name]
    if launcher.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    settings: dict[str, Any] = {"devices": launcher.world_size}
    if launcher.layout:
        settings["parallel"] = launcher.layout
    if launcher.offload:
        settings["parallel.offload"] = True
    if launcher.precision:
        settings["precision"] = launcher.precision
    return settings


def srun_master_variables() -> dict[str, str]:
    """Return the MASTER_ADDR and MASTER_PORT at which srun's tasks meet."""
    return {
        name: value for name, value in _torchrun_variables_from_srun(os.environ).items() if name.startswith("MASTER_")
    }


def _is_on(environ: Mapping[str, str], name: str) -> bool:
    return environ.get(name, "").lower() in ("1", "true", "yes")


def _accelerate_layout(environ: Mapping[str, str]) -> tuple[str | None, bool]:
    """Return the name of the layout that accelerate's config asks for, if any, and whether it asks for offloading."""
    if _is_on(environ, "ACCELERATE_USE_FSDP"):
        offload = _is_on(environ, "FSDP_OFFLOAD_PARAMS")
        if environ.get("FSDP_SHARDING_STRATEGY") in ("NO_SHARD", "3"):
            return "ddp", offload
        return "fsdp", offload

    deepspeed = deepspeed_settings(environ)
    if deepspeed is None:
        return None, False
    zero = deepspeed.settings.get("zero_optimization", {})
    offload_devices = [zero.get(f"offload_{part}", {}).get("device") for part in ("optimizer", "param")]
    return f"zero{zero.get('stage', 0)}", "cpu" in offload_devices or "nvme" in offload_devices


def deepspeed_settings(environ: Mapping[str, str] = os.environ) -> DeepSpeedSettings | None:
    """Return what `accelerate launch` was told about DeepSpeed, in the form of DeepSpeed's own config file."""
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
        value = environ.get(f"ACCELERATE_{key.upper()}", "")
        if re.fullmatch(r"\d+(\.\d+)?", value):
            settings[key] = json.loads(value)
    return DeepSpeedSettings("the accelerate config", settings)


def _srun_task_count(environ: Mapping[str, str]) -> int:
    """Return the number of tasks that srun has started together with this process, or 0 if it is no such task."""
    step = environ.get("SLURM_STEP_ID", environ.get("SLURM_STEPID", ""))
    if "SLURM_PROCID" not in environ or not step.isdecimal() or int(step) >= _FIRST_SPECIAL_STEP:
        return 0
    # In the shell of `srun --pty bash`, a command has the variables of the step's first task, and is not that task.
    is_task = environ.get("SLURM_TASK_PID") == str(os.getpid())
    if "SLURM_PTY_PORT" in environ and not is_task and psutil.Process().terminal():
        return 0
    return int(environ.get("SLURM_STEP_NUM_TASKS") or environ.get("SLURM_NTASKS", "1"))


def _slurm_variable(environ: Mapping[str, str], name: str, default: str) -> str:
    """Return the job step's variable SLURM_STEP_<name>, or else the whole job's SLURM_<name>."""
    return environ.get(f"SLURM_STEP_{name}") or environ.get(f"SLURM_{name}", default)


def _tasks_per_node(environ: Mapping[str, str]) -> list[int]:
    """Return the number of SLURM's tasks on each node. SLURM writes [4, 4, 3] as `4(x2),3`."""
    counts = []
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", _slurm_variable(environ, "TASKS_PER_NODE", "")):
        counts.extend([int(tasks)] * int(nodes or 1))
    return counts


def _torchrun_variables_from_srun(environ: Mapping[str, str]) -> dict[str, str]:
    """Translate the variables of an srun task into those that torchrun would have set for the same rank."""
    local_rank = environ.get("SLURM_LOCALID", "0")
    node = int(environ.get("SLURM_NODEID", 0))
    tasks_per_node = _tasks_per_node(environ)
    local_world_size = tasks_per_node[node] if node < len(tasks_per_node) else int(local_rank) + 1

    # The first of "gpu[07-09,12],big3" is gpu07.
    node_list = _slurm_variable(environ, "NODELIST", "localhost")
    first_node = re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]
    # Steps that share a node must not share a port. These ports lie below those that the system hands out.
    port = 10000 + (int(environ.get("SLURM_JOB_ID", 0)) * 101 + int(environ.get("SLURM_STEP_ID", 0))) % 19000
    return {
        "RANK": environ["SLURM_PROCID"],
        "WORLD_SIZE": str(_srun_task_count(environ)),
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": str(local_world_size),
        "MASTER_ADDR": environ.get("MASTER_ADDR", first_node),
        "MASTER_PORT": environ.get("MASTER_PORT", str(port)),
    }
