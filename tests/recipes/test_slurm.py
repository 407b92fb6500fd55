"""Under a real SLURM, whose nodes have CPU ranks here."""

import os
import pty
import re
import select
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import slurm
from tests.support.runs import PLAIN_SGD, Result, assert_same_training, plugin, reference

pytestmark = [
    pytest.mark.slow,
    pytest.mark.processes,
    pytest.mark.skipif(not slurm.IS_AT_HAND, reason="it needs SLURM, munge and root"),
]
EXAMPLE = Path(__file__).parents[2] / "examples" / "two_nodes.sbatch"


@pytest.fixture(scope="module")
def environment():
    with slurm.cluster() as found:
        yield found | {"MASTER_ADDR": "127.0.0.1"}  # its nodes' names are no hosts


def test_the_example_shards_inside_two_nodes_saves_on_its_signal_and_continues(environment, small_run):
    run = [*small_run["sft"], *PLAIN_SGD, "adapter=none"]
    ours = shlex.join([*run, "devices=2", "output_dir=run", *plugin("SignalsTheJob")])
    script = EXAMPLE.read_text().replace("model=llama3_1_8b dataset=dolly adapter=none", ours)
    Path("job.sbatch").write_text(re.sub(r"#SBATCH --gpus.*\n", "", script))
    Path(".venv").symlink_to(sys.prefix)
    for status in ("interrupted", "finished"):
        done = subprocess.run(["sbatch", "--wait", "--output=said", "job.sbatch"], env=environment, timeout=300)
        assert (done.returncode == 0) == (status == "finished"), Path("said").read_text()
        assert Result(Path("run")).summary["status"] == status
    assert "Continuing from" in Path("said").read_text()
    assert [Result(Path("run")).summary[key] for key in ("world_size", "replicas")] == [4, 2]
    assert_same_training(Result(Path("run")), reference("sft", *run))


def test_tasks_are_ranks(environment, small_run):
    run = [*small_run["sft"], *PLAIN_SGD]
    command = ["srun", "--nodes=1", "--ntasks=2", sys.executable, "-m", "recipes.sft", *run, "output_dir=run"]
    subprocess.run(command, env=environment, check=True, timeout=300)
    assert Result(Path("run")).summary["world_size"] == 2
    assert_same_training(Result(Path("run")), reference("sft", *run))


def wait_for_text(descriptor, text):
    seen = b""
    while text not in seen:
        readable, _, _ = select.select([descriptor], [], [], 60)
        assert readable, seen
        seen += os.read(descriptor, 4096)


def test_a_command_in_an_interactive_shell_waits_for_no_other_task(environment):
    ask = "from recipes.distributed.launcher import find_launcher; print(find_launcher())"
    keyboard, terminal = pty.openpty()
    command = ["srun", "--ntasks=2", "--pty", "bash", "--norc"]
    typed = f"{shlex.join([sys.executable, '-c', ask])} > said; echo $SLURM_NTASKS >> said; exit\n"
    with_prompt = environment | {"PS1": "ready>"}
    with subprocess.Popen(command, env=with_prompt, stdin=terminal, stdout=terminal, stderr=terminal) as shell:
        try:
            wait_for_text(keyboard, b"ready>")  # what is typed before the shell has the terminal is thrown away
            os.write(keyboard, typed.encode())
            shell.wait(60)
        finally:
            shell.kill()
    assert Path("said").read_text().split() == ["None", "2"]
