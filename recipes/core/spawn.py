"""Starts a run's ranks as new processes on this machine, and ends them all when one fails.

torch's elastic launcher would do this too, but it listens on every network interface, leaves its signal handlers
in the caller, and waits 30 s for survivors. These ranks meet through a file and talk over loopback.
"""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import cloudpickle

from recipes.core.errors import RunError, TunewrightError, UserError, first_line
from recipes.core.folder import LOGS
from recipes.core.launcher import joined
from recipes.core.run import Placement, Run
from recipes.core.terminal import console

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 3


def rank_log(folder: Path, rank: int) -> Path:
    return folder / LOGS / f"rank{rank}.log"


def device_environment(placement: Placement) -> dict[str, str]:
    """Hides the GPUs that the run does not use. It must be in place before CUDA starts."""
    return {"CUDA_VISIBLE_DEVICES": ",".join(placement.gpus)}


def spawn_ranks(work: Callable[[Run], object], run: Run) -> None:
    """Call `work(run)` in each rank, and raise the first error that any of them meets."""
    with tempfile.TemporaryDirectory(prefix="tunewright-") as scratch:
        try:
            Path(scratch, "work").write_bytes(cloudpickle.dumps((work, run)))
        except (pickle.PicklingError, TypeError) as error:
            raise UserError(
                f"a plugin cannot be sent to the ranks: {first_line(error)}. "
                "Open files, locks and connections inside a hook, not in the constructor."
            ) from error
        ranks: list[subprocess.Popen[bytes]] = []
        try:
            for rank in range(run.plan.placement.world_size):
                ranks.append(_start(rank, run, scratch))
            failed = _wait(ranks)
            if failed is not None:
                raise _first_error(failed, ranks[failed].returncode, run, Path(scratch))
        finally:
            _end(ranks)


def _start(rank: int, run: Run, scratch: str) -> subprocess.Popen[bytes]:
    environment = {
        **os.environ,
        **device_environment(run.plan.placement),
        "PYTHONPATH": os.pathsep.join(path or str(Path.cwd()) for path in sys.path),
    }
    world_size = run.plan.placement.world_size
    if world_size > 1:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        environment |= {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        environment |= {"WORLD_SIZE": str(world_size), "LOCAL_WORLD_SIZE": str(world_size)}
        environment |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        environment.setdefault("OMP_NUM_THREADS", str(max(1, cores // world_size)))
    with rank_log(run.folder, rank).open("ab") as log:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, scratch, str(rank)],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=None if rank == 0 else log,
            stderr=log,
            start_new_session=True,  # Ctrl-C reaches only the parent, which ends the ranks in order
        )


def _wait(ranks: Sequence[subprocess.Popen[bytes]]) -> int | None:
    """Wait until all ranks have finished, or return the one that failed."""
    while True:
        codes = [process.poll() for process in ranks]
        if any(codes):
            return min((code, rank) for rank, code in enumerate(codes) if code)[1]  # a signal before an exit code
        if None not in codes:
            return None
        time.sleep(_POLL_SECONDS)


def _first_error(rank: int, code: int, run: Run, scratch: Path) -> TunewrightError:
    """When one rank fails, the others fail too as their connections break. The earliest error is the real one."""
    if code < 0:
        name = signal.Signals(-code).name
        hint = " The system does that when memory runs out." if name == "SIGKILL" else ""
        return RunError(f"rank {rank} was ended by {name}.{hint} Its log: {rank_log(run.folder, rank)}")
    reports = [pickle.loads(path.read_bytes()) for path in scratch.glob("*.error")]
    if reports:
        return min(reports, key=lambda report: report[0])[1]
    return RunError(f"rank {rank} exited with code {code}. Its log: {rank_log(run.folder, rank)}")


def _end(ranks: Sequence[subprocess.Popen[bytes]]) -> None:
    running = [process for process in ranks if process.poll() is None]
    for process in running:
        process.terminate()
    deadline = time.monotonic() + _GRACE_SECONDS
    for process in ranks:
        try:
            process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
        if process.stdin:
            process.stdin.close()
    if running:
        console.show_cursor()  # rank 0 had no chance to take down its progress bar


def _exit_with_parent() -> None:
    """The parent holds our standard input open and never writes to it, so it ends only when the parent does."""
    os.read(0, 1)
    os._exit(1)


def _serve(scratch: Path, rank: int) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    work, run = pickle.loads((scratch / "work").read_bytes())
    try:
        with joined(run.config, run.plan.placement, (scratch / "rendezvous").as_uri()):
            work(run)
    except TunewrightError as error:
        partial = scratch / f"{rank}.partial"
        partial.write_bytes(pickle.dumps((time.time(), error)))
        partial.replace(scratch / f"{rank}.error")
        sys.stdout.flush()
        os._exit(error.exit_code)  # an orderly exit could wait for ranks that are waiting for us


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]))
