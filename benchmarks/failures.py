"""How soon does a run end when a rank is killed, freezes or never comes, or when the launcher is killed?

    python benchmarks/failures.py [OVERRIDES]

Each time runs from the fault until the last of the run's processes is gone. Exits with 1 if a target is missed.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time

import psutil

from recipes.distributed.rendezvous import status_of

STALL_TIMEOUT = 20
RUN = ["-m", "recipes.sft", "train.max_steps=99999", f"parallel.stall_timeout={STALL_TIMEOUT}", *sys.argv[1:]]


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def seconds_to_end(launcher: str, victim: str, fault: signal.Signals) -> float:
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}", *RUN]
    command = [sys.executable, *(torchrun if launcher == "torchrun" else [*RUN, "devices=2"])]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as run,
    ):
        next(line for line in run.stdout if line.startswith("step 1/"))
        processes = [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]
        processes[0 if victim == "launcher" else -1].send_signal(fault)
        began = time.perf_counter()
        while any(status_of(process) != psutil.STATUS_DEAD for process in processes):
            time.sleep(0.05)
        return time.perf_counter() - began


def seconds_alone() -> float:
    """From the start of rank 0 of 2, whose other rank never comes, to its end."""
    alone = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    began = time.perf_counter()
    errors = subprocess.run([sys.executable, *RUN], env=os.environ | alone, capture_output=True, text=True).stderr
    return time.perf_counter() - began if "rank 1 of 2 never joined" in errors else float("inf")


def main() -> int:
    results = [("a rank never joins", seconds_alone(), 60)]
    for launcher, limit in (("own ranks", 15), ("torchrun", 45)):
        for name, victim, fault, target in (
            ("a rank is killed", "rank", signal.SIGKILL, limit),
            ("a rank freezes", "rank", signal.SIGSTOP, STALL_TIMEOUT + limit),
            ("the launcher is killed", "launcher", signal.SIGKILL, limit),
        ):
            results.append((f"{launcher}: {name}", seconds_to_end(launcher, victim, fault), target))
    for name, seconds, target in results:
        print(f"{name:36}{seconds:5.1f} s; target {target} s")
    return 0 if all(seconds <= target for _, seconds, target in results) else 1


if __name__ == "__main__":
    sys.exit(main())
