"""A real SLURM of two nodes on this machine, with a key and ports of its own, on loopback."""

import getpass
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.runs import free_port, with_tests

_PATH = f"{os.environ['PATH']}:/usr/sbin"
IS_AT_HAND = os.getuid() == 0 and all(
    shutil.which(name, path=_PATH) for name in ("munged", "slurmctld", "slurmd", "srun")
)
_CONFIG = """ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
AuthInfo=socket={home}/munge.socket
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
MpiDefault=none
StateSaveLocation={home}
SlurmctldPidFile={home}/slurmctld.pid
SlurmdSpoolDir={home}/%n
SlurmdPidFile={home}/%n.pid
NodeName=node1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]} CPUs=32
NodeName=node2 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[2]} CPUs=32
PartitionName=all Nodes=node[1-2] Default=YES
"""


@contextmanager
def cluster():
    """Gives the environment in which its commands find it."""
    with tempfile.TemporaryDirectory() as home, ExitStack() as daemons:  # a socket's path must be short
        ports = [free_port() for _ in range(3)]
        Path(home, "slurm.conf").write_text(_CONFIG.format(home=home, user=getpass.getuser(), ports=ports))
        Path(home, "key").write_bytes(os.urandom(64))
        environment = with_tests({"PATH": _PATH, "SLURM_CONF": f"{home}/slurm.conf"})

        def start(*command):
            log = daemons.enter_context(Path(home, "log").open("ab"))
            daemon = daemons.enter_context(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
            daemons.callback(daemon.terminate)

        def wait_for(condition):
            deadline = time.monotonic() + 30
            while not condition():
                assert time.monotonic() < deadline, Path(home, "log").read_text()
                time.sleep(0.2)

        files = (f"--{name}-file={home}/{name}" for name in ("key", "pid", "seed"))
        start("munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files)
        wait_for(Path(home, "munge.socket").exists)
        start("slurmctld", "-D")
        for node in ("node1", "node2"):
            start("slurmd", "-D", "-N", node)
        states = ["sinfo", "--noheader", "--Node", "--format=%T"]
        wait_for(lambda: subprocess.run(states, env=environment, capture_output=True).stdout.split() == [b"idle"] * 2)
        yield environment
