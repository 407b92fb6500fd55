"""A killed process closes its connections before the system lists it as ended. The others must know it by then."""

import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from torch.distributed import HashStore

from recipes import RunError
from recipes.distributed import spawn
from recipes.distributed.rendezvous import Rendezvous
from recipes.distributed.signals import StopRequest

pytestmark = [pytest.mark.processes, pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="it needs Linux")]
# Linux closes its files one by one. The connection lies between two that take long to free.
SLOW_TO_END = """
import os, socket, sys, time
before = os.memfd_create("before")
connection = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
after = os.memfd_create("after")
for file in (before, after):
    os.posix_fallocate(file, 0, 256 << 20)
connection.send(b"!")
time.sleep(600)
"""


@pytest.fixture
def victim():
    """A process, and a function that kills it and returns as soon as its connection has closed."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = subprocess.Popen([sys.executable, "-c", SLOW_TO_END, str(listener.getsockname()[1])])
        connection, _ = listener.accept()

    def kill():
        process.kill()
        assert connection.recv(1) == b""

    with connection:
        assert connection.recv(1) == b"!"
        yield process, kill
    process.kill()
    process.wait()


def test_a_rank_blames_the_death_and_not_the_connection_that_it_broke(victim):
    process, kill = victim
    rendezvous = Rendezvous(HashStore(), 0, 2)
    rendezvous.siblings[1] = psutil.Process(process.pid)
    assert rendezvous.sibling_death() is None
    kill()
    assert str(rendezvous.first_error(RunError("Read error"))).startswith("rank 1 died")


def test_the_parent_blames_the_killed_rank_although_another_has_ended_first(victim):
    process, kill = victim
    failed_as_a_result = subprocess.Popen([sys.executable, "-c", "raise SystemExit(1)"])
    failed_as_a_result.wait()
    kill()
    assert spawn._wait_for_ranks([failed_as_a_result, process], StopRequest()) == 1
    assert process.returncode == -signal.SIGKILL
