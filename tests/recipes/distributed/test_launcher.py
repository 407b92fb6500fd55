import json
import os
from pathlib import Path

import pytest

from recipes.distributed.launcher import Launcher, find_launcher, set_torchrun_environment

pytestmark = pytest.mark.quick
STEP = {
    "SLURM_JOB_ID": "42",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "11",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),3",
    "SLURM_STEP_NODELIST": "gpu[07-08,12],big3",
    "SLURM_PROCID": "10",
    "SLURM_NODEID": "2",
    "SLURM_LOCALID": "2",
}
ACCELERATE = {"ACCELERATE_DYNAMO_BACKEND": "NO", "RANK": "0", "WORLD_SIZE": "2"}


@pytest.mark.parametrize(("visible_gpus", "local_rank"), [(3, "2"), (1, "0")])
def test_an_srun_task_is_given_the_environment_of_torchrun(visible_gpus, local_rank):
    os.environ.update(STEP)
    launcher = find_launcher()
    assert launcher == Launcher("srun", rank=10, local_rank=2, world_size=11, local_world_size=3)
    set_torchrun_environment(launcher, visible_gpus)
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
    assert [os.environ[name] for name in names] == ["10", "11", local_rank, "gpu07", "14242"]


@pytest.mark.parametrize(
    "environment",
    [
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "8"},
        STEP | {"SLURM_STEP_ID": "4294967290"},
        STEP | {"SLURM_STEP_NUM_TASKS": "1"},
    ],
    ids=["batch script", "interactive shell", "one task"],
)
def test_slurm_without_several_tasks_leaves_the_ranks_to_us(environment):
    assert find_launcher(environment) is None


def test_torchrun_under_srun_is_torchrun():
    assert find_launcher(STEP | {"RANK": "1", "WORLD_SIZE": "2"}).world_size == 2


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_OFFLOAD_PARAMS": "true"}, ("fsdp", True)),
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_SHARDING_STRATEGY": "NO_SHARD"}, ("ddp", False)),
        ({"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "2"}, ("zero2", False)),
        ({"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_CONFIG_FILE": "ds.json"}, ("zero3", True)),
    ],
)
def test_an_accelerate_configs_layout_is_read(environment, expected):
    Path("ds.json").write_text(json.dumps({"zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}}}))
    launcher = find_launcher(ACCELERATE | environment)
    assert (launcher.layout, launcher.offload) == expected


def test_a_command_in_the_shell_of_srun_pty_is_no_rank_but_the_task_itself_is(monkeypatch):
    monkeypatch.setattr("psutil.Process.terminal", lambda _: "/dev/pts/3")
    with_terminal = STEP | {"SLURM_PTY_PORT": "40001"}
    assert find_launcher(with_terminal | {"SLURM_TASK_PID": str(os.getppid())}) is None
    assert find_launcher(with_terminal | {"SLURM_TASK_PID": str(os.getpid())}).world_size == 11
