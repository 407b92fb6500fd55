"""Several nodes, played by processes on loopback that each have a folder of their own."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from recipes.run_folder import nodes
from recipes.run_folder.folder import read_record
from tests.support.forked import Python, finish, python
from tests.support.runs import PLAIN_SGD, Result, assert_same_training, free_port, plugin, reference, torchrun

pytestmark = pytest.mark.processes


def on_two_nodes(commands, environments=(None, None), folders=("a", "b")):
    started = []
    for folder, command, environment in zip(folders, commands, environments, strict=True):
        Path(folder).mkdir(exist_ok=True)
        started.append(Python(*command, env=environment, cwd=folder))
    finish(started)
    return [(node.stdout + node.stderr, node.returncode) for node in started]


def torchruns(*arguments):
    meeting = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [["-m", "torch.distributed.run", *meeting, f"--node-rank={node}", *arguments] for node in (0, 1)]


def srun_environments():
    step = {
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
    }
    step |= {"SLURM_STEP_TASKS_PER_NODE": "1(x2)", "SLURM_LOCALID": "0", "MASTER_PORT": str(free_port())}
    return [step | {"SLURM_PROCID": node, "SLURM_NODEID": node} for node in "01"]


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "layout"), [("sft", "fsdp"), ("dpo", "zero2"), ("sft", "zero3")])
def test_two_nodes_without_a_shared_folder_match_one_rank_and_resume(recipe, layout, small_run):
    overrides = [*small_run[recipe], *PLAIN_SGD, "train.save_steps=2", "keep_optimizer=true"]
    one = reference(recipe, *overrides)
    for attempt in ("first", "resumed"):
        outputs = on_two_nodes(torchruns("-m", f"recipes.{recipe}", *overrides, f"parallel={layout}", "output_dir=run"))
        assert [code for _, code in outputs] == [0, 0], outputs
        assert ("Continuing from" in outputs[0][0]) == (attempt == "resumed")
        for node in (Path("a/run"), Path("b/run")):
            assert_same_training(Result(node), one)
            (node / "summary.json").unlink()
        shutil.rmtree("b/run/checkpoints/checkpoint-3")  # so node a must not take its own last one either


def test_nodes_agree_though_their_commits_commands_and_labels_differ(small_run):
    subprocess.run(["git", "init", "--quiet", "a"], check=True)
    identity = ["-c", "user.name=A", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", *identity, "commit", "--quiet", "--allow-empty", "--message=work"], cwd="a", check=True)
    commands = [["-m", "recipes.sft", *small_run["sft"], f"tags=[{node}]", "output_dir=run"] for node in "ab"]
    outputs = on_two_nodes(commands, srun_environments())
    assert [code for _, code in outputs] == [0, 0], outputs

    first, second = (read_record(Path(node, "run")).run for node in "ab")
    assert (first.tags, second.tags) == (["a"], ["b"])
    assert first.commit != second.commit


def test_srun_tasks_become_ranks_that_share_one_folder(small_run):
    overrides = [*small_run["sft"], *PLAIN_SGD]
    outputs = on_two_nodes([["-m", "recipes.sft", *overrides]] * 2, srun_environments(), folders=("a", "a"))
    assert [code for _, code in outputs] == [0, 0], outputs
    (folder,) = Path("a/runs").iterdir()
    assert Result(folder).summary["world_size"] == 2
    assert_same_training(Result(folder), reference("sft", *overrides))


@pytest.mark.slow
def test_nodes_with_different_configs_are_refused(small_run):
    commands = [["-m", "recipes.sft", *small_run["sft"], f"train.save_steps={steps}"] for steps in (1, 2)]
    for output, code in on_two_nodes(commands, srun_environments()):
        assert code == 2
        assert "train.save_steps is 1 and 2" in output
    assert not list(Path().glob("*/runs"))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("layout", "config"),
    [
        (
            "fsdp",
            {"distributed_type": "FSDP", "fsdp_config": {"fsdp_version": 2, "fsdp_cpu_ram_efficient_loading": True}},
        ),
        (
            "zero3",
            {"distributed_type": "DEEPSPEED", "deepspeed_config": {"zero_stage": 3, "gradient_accumulation_steps": 4}},
        ),
    ],
)
def test_an_accelerate_config_chooses_the_layout(layout, config, small_run):
    meeting = {"num_processes": 2, "main_process_ip": "127.0.0.1", "main_process_port": free_port()}
    Path("accelerate.json").write_text(json.dumps(config | meeting))
    overrides = [*small_run["sft"], *PLAIN_SGD]
    python(
        "-m",
        "accelerate.commands.launch",
        "--config_file=accelerate.json",
        "-m",
        "recipes.sft",
        *overrides,
        "output_dir=run",
    )
    assert Result(Path("run")).summary["parallel"] == layout
    assert_same_training(Result(Path("run")), reference("sft", *overrides))


@pytest.mark.slow
def test_a_sweep_goes_through_submitit(small_run):
    sweep = ["-m", "hydra/launcher=submitit_local", "train.batch_size=4,0", "output_dir=sweep"]
    done = python("-m", "recipes.sft", *small_run["sft"][:-1], *sweep, code=2)
    assert "1 of 2 jobs finished" in done.stdout
    assert "train.batch_size=0 failed" in done.stderr
    (folder,) = Path("sweep").glob("batch*")
    assert Result(folder).summary["steps"] == 3


@pytest.mark.slow
def test_a_submitit_job_saves_on_its_signal_and_goes_on_when_it_is_requeued(small_run):
    overrides = [*small_run["sft"], *PLAIN_SGD]
    sweep = ["-m", "hydra/launcher=submitit_local", "output_dir=sweep", *plugin("SignalsSubmitit")]
    assert "1 of 1 jobs finished" in python("-m", "recipes.sft", *overrides, *sweep).stdout
    said = "".join(log.read_text() for log in Path("sweep/.submitit").rglob("*.out"))
    assert "checkpoint-2." in said.partition("Continuing from")[2].replace("\n", "")
    (summary,) = Path("sweep").glob("*/summary.json")
    assert_same_training(Result(summary.parent), reference("sft", *overrides))


@pytest.mark.slow
def test_a_deepspeed_file_under_accelerate_gives_its_precision_batch_and_optimizer(small_run):
    file = {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}, "gradient_clipping": 0.5}
    file |= {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 3}
    Path("ds.json").write_text(json.dumps(file | {"optimizer": {"type": "AdamW", "params": {"lr": 0.003}}}))
    config = {"distributed_type": "DEEPSPEED", "deepspeed_config": {"deepspeed_config_file": "ds.json"}}
    meeting = {"num_processes": 2, "main_process_ip": "127.0.0.1", "main_process_port": free_port()}
    Path("accelerate.json").write_text(json.dumps(config | meeting))
    launch = ["-m", "accelerate.commands.launch", "--config_file=accelerate.json", "-m", "recipes.sft"]
    python(*launch, *small_run["sft"][:-1], "output_dir=run")
    record = read_record(Path("run")).stored
    assert (record["precision"], record["parallel"]["name"]) == ("bf16", "zero2")
    assert [record["train"][key] for key in ("batch_size", "max_grad_norm", "learning_rate")] == [6, 0.5, 0.003]


def test_one_task_a_node_starts_a_rank_for_each_of_its_devices(small_run):
    overrides = [*small_run["sft"], *PLAIN_SGD]
    commands = [
        ["-m", "recipes.sft", *overrides, f"devices={count}", "parallel.replicas=3", "output_dir=run"]
        for count in (1, 2)
    ]
    outputs = on_two_nodes(commands, srun_environments(), folders=("a", "a"))
    assert [code for _, code in outputs] == [0, 0], outputs
    assert [Result(Path("a/run")).summary[key] for key in ("world_size", "replicas")] == [3, 3]
    assert "devices: 1" in Path("a/run/config.yaml").read_text()
    assert_same_training(Result(Path("a/run")), reference("sft", *overrides))


@pytest.mark.slow
def test_a_rank_that_is_still_importing_is_waited_for(small_run):
    Path("slow.py").write_text(
        "import os, time, recipes\ntime.sleep(4 * int(os.environ['RANK']))\nPlugin = recipes.Plugin"
    )
    slow = ["+plugins.slow._target_=slow.Plugin", "parallel.join_timeout=2", "train.max_steps=1"]
    assert "rank 1 of 2: still starting" in python(*torchrun(2), "-m", "recipes.sft", *small_run["sft"], *slow).stderr


def test_a_shared_folder_is_known_although_nfs_remembers_that_it_was_missing(monkeypatch):
    """As a client that had looked for the run before rank 0 made it, and forgets that when it opens the parent."""
    stale, scandir, exists = {Path("runs").absolute()}, os.scandir, Path.exists
    monkeypatch.setattr(os, "scandir", lambda folder: (stale.discard(Path(folder)), scandir(folder))[1])
    monkeypatch.setattr(Path, "exists", lambda path: stale.isdisjoint(path.absolute().parents) and exists(path))
    Path("runs/one").mkdir(parents=True)
    assert nodes._who_sees(Path("runs/one"), Path("runs/one"), 0) == [True]
