"""Starts ranks as new processes on this machine, and ends them all when one fails.

torch's elastic launcher would do this too, but it listens on every network interface, leaves its signal handlers
in the caller, and waits 30 s for survivors. These ranks meet through a file and talk over loopback.
"""

from __future__ import annotations

import os
import pickle
import platform
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NoReturn, TypeVar

import cloudpickle
import psutil

from recipes.core.errors import Interrupted, RunError, TunewrightError, UserError, first_line
from recipes.core.run import Placement
from recipes.distributed.group import GroupRules, blaming_first_error, exit_as_rank, joined
from recipes.distributed.rendezvous import status_of
from recipes.distributed.signals import STOP_SIGNALS, StopRequest
from recipes.system.cpu import cores_for_each
from recipes.system.garbage import collect_seldom
from recipes.terminal.console import console, exit_now, spell_out_unprintable

T = TypeVar("T")
_POLL_SECONDS, _LAST_WORDS_SECONDS = 0.05, 15
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
# Words in the kernel's release on WSL2 and on a Jetson. Their drivers fail the calls that expandable segments make.
_WITHOUT_EXPANDABLE_SEGMENTS = ("microsoft", "tegra")


def rank_log(logs: Path, rank: int) -> Path:
    return logs / f"rank{rank}.log"


def device_environment(placement: Placement) -> dict[str, str]:
    """Hides the GPUs that the run does not use, and sets up the allocator. It must be in place before CUDA starts."""
    environment = {"CUDA_VISIBLE_DEVICES": ",".join(placement.gpus)}
    if "HIP_VISIBLE_DEVICES" in os.environ:  # which ROCm prefers
        environment["HIP_VISIBLE_DEVICES"] = environment["CUDA_VISIBLE_DEVICES"]
    has_segments = not any(word in platform.release().lower() for word in _WITHOUT_EXPANDABLE_SEGMENTS)
    if placement.gpus and has_segments and not any(map(os.environ.get, _ALLOCATOR_VARIABLES)):
        # No two micro-batches are of one size, so blocks of fixed sizes would soon be fragments.
        environment["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    return environment


@contextmanager
def narrowed_to(placement: Placement | None) -> Iterator[None]:
    """Around a user's imports. Whichever starts CUDA fixes the GPUs that this process sees for good."""
    narrowed = device_environment(placement) if placement and placement.gpus else {}
    before = {name: os.environ.get(name) for name in narrowed}
    os.environ.update(narrowed)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


def spawn_ranks(work: Callable[[], object], rules: GroupRules, logs: Path, *, as_group: bool) -> None:
    """Call `work` in each rank, and raise the first error that any of them meets."""
    environments = [_environment(rank, rules.placement, as_group) for rank in range(rules.placement.world_size)]
    _run(work, rules, environments, logs)


def spawn_on_node(work: Callable[[], T], placement: Placement, of_all: Mapping[str, str], first_rank: int) -> T:
    """One node's ranks of a larger run, as a launcher would start them. Returns what `work` gave in the first."""
    of_node = {name: value for name, value in os.environ.items() if name.endswith("_SOCKET_IFNAME")}
    environments = []
    for rank in range(placement.world_size):
        own = {name: value for name, value in _environment(rank, placement, True).items() if "_IFNAME" not in name}
        environments.append(own | of_node | {**of_all, "RANK": str(first_rank + rank)})
    return _run(work, None, environments, None)


def _run(work: Callable[[], T], rules: GroupRules | None, environments: list[dict[str, str]], logs: Path | None) -> T:
    """Without `rules` and `logs`, the ranks join a group and keep their logs by themselves."""
    with tempfile.TemporaryDirectory(prefix="tunewright-") as scratch:
        try:
            Path(scratch, "work").write_bytes(cloudpickle.dumps((work, rules)))
        except (pickle.PicklingError, TypeError) as error:
            raise UserError(
                f"a plugin cannot be sent to the ranks: {first_line(error)}. "
                "Open files, locks and connections inside a hook, not in the constructor."
            ) from error
        ranks: list[subprocess.Popen[bytes]] = []
        try:
            for rank, environment in enumerate(environments):
                ranks.append(_start(rank, environment, logs and rank_log(logs, rank), scratch))
            with StopRequest() as request:
                failed = _wait(ranks, request)
            if failed is not None:
                with suppress(subprocess.TimeoutExpired):  # the first is the one that writes down how the run ended
                    ranks[0].wait(0 if logs else _LAST_WORDS_SECONDS)
                number = environments[failed].get("RANK", "0")
                log = f" Its log: {rank_log(logs, failed)}" if logs else ""
                raise _first_error(number, ranks[failed].returncode, Path(scratch, f"{failed}.error"), log)
            return pickle.loads(Path(scratch, "0.result").read_bytes())
        finally:
            _end(ranks)


def _environment(rank: int, placement: Placement, as_group: bool) -> dict[str, str]:
    environment = {
        **os.environ,
        **device_environment(placement),
        "PYTHONPATH": os.pathsep.join(path or str(Path.cwd()) for path in sys.path),
    }
    if as_group:
        world_size, loopback = placement.world_size, "lo0" if sys.platform == "darwin" else "lo"
        environment |= {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        environment |= {"WORLD_SIZE": str(world_size), "LOCAL_WORLD_SIZE": str(world_size)}
        environment |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        environment.setdefault("OMP_NUM_THREADS", str(cores_for_each(world_size)))
    return environment


def _start(rank: int, environment: dict[str, str], log: Path | None, scratch: str) -> subprocess.Popen[bytes]:
    with log.open("ab") if log else nullcontext() as file:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, scratch, str(rank)],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=None if rank == 0 else file,
            stderr=file,
            start_new_session=True,  # Ctrl-C reaches only the parent, which ends the ranks in order
        )


def _wait(ranks: Sequence[subprocess.Popen[bytes]], request: StopRequest) -> int | None:
    """Wait until all ranks have finished, or return the one that failed."""
    is_passed_on = False
    while True:
        if request.is_made and not is_passed_on:
            is_passed_on = True
            for process in ranks:
                process.terminate()
        codes = [process.poll() for process in ranks]
        if any(codes):
            return _first_to_fail(ranks)
        if None not in codes:
            return None
        time.sleep(_POLL_SECONDS)


def _first_to_fail(ranks: Sequence[subprocess.Popen[bytes]]) -> int:
    """Return a rank that a signal ended, if there is one, since the others then failed only because of it."""
    failures = []
    for rank, process in enumerate(ranks):
        if process.poll() is None and status_of(psutil.Process(process.pid)) == psutil.STATUS_DEAD:
            process.wait()  # a large process takes a while to end, and the others may be quicker
        if process.returncode:
            failures.append((process.returncode, rank))
    _, first = min(failures)  # a signal's code is negative
    return first


def _first_error(rank: str, code: int, report: Path, log: str) -> TunewrightError:
    if -code in STOP_SIGNALS:
        return Interrupted()
    if code < 0:
        name = signal.Signals(-code).name
        hint = " The system does that when memory runs out." if name == "SIGKILL" else ""
        return RunError(f"rank {rank} was ended by {name}.{hint}{log}")
    if report.exists():
        return pickle.loads(report.read_bytes())
    return RunError(f"rank {rank} exited with code {code}.{log}")


def _end(ranks: Sequence[subprocess.Popen[bytes]]) -> None:
    for process in ranks:
        if process.poll() != 0:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # with its loader's workers and its compilers
        process.wait()
        if process.stdin:
            process.stdin.close()
    if any(process.returncode for process in ranks):
        console.show_cursor()  # rank 0 may have had no chance to take down its progress bar


def _exit_with_parent() -> None:
    """The parent holds our standard input open and never writes to it, so it ends only when the parent does."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def _serve(scratch: Path, rank: int) -> None:
    def fail(_: object, error: TunewrightError) -> NoReturn:
        (scratch / f"{rank}.error").write_bytes(pickle.dumps(error))
        exit_now(error.exit_code)

    threading.Thread(target=_exit_with_parent, daemon=True).start()
    spell_out_unprintable()
    collect_seldom()
    work, rules = pickle.loads((scratch / "work").read_bytes())
    try:
        with ExitStack() as stack:
            for number in () if rules else STOP_SIGNALS:  # as under a launcher, it writes down its own end
                signal.signal(number, signal.default_int_handler)
            if rules:
                rendezvous = stack.enter_context(joined(rules, fail, str(scratch / "rendezvous")))
                stack.enter_context(blaming_first_error(rendezvous))
            result = work()
        (scratch / f"{rank}.result").write_bytes(pickle.dumps(result))
    except KeyboardInterrupt:
        fail(None, Interrupted())
    except TunewrightError as error:
        fail(None, error)
    exit_as_rank()


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]))
