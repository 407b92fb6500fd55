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
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NoReturn, TypeVar

import cloudpickle
import psutil

from recipes.core.errors import Interrupted, RunError, TunewrightError, UserError, first_line
from recipes.core.run import Placement
from recipes.distributed.group import GroupSettings, blaming_first_error, exit_as_rank, join_group
from recipes.distributed.rendezvous import status_of
from recipes.distributed.signals import STOP_SIGNALS, StopRequest
from recipes.system.cpu import cores_for_each
from recipes.system.garbage import collect_seldom
from recipes.terminal.console import console, exit_now, spell_out_unprintable

T = TypeVar("T")
_POLL_SECONDS = 0.05
_FINAL_REPORT_SECONDS = 15
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
# Words in the kernel's release on WSL2 and on a Jetson. Their drivers fail the calls that expandable segments make.
_WITHOUT_EXPANDABLE_SEGMENTS = ("microsoft", "tegra")


def rank_log(logs: Path, rank: int) -> Path:
    return logs / f"rank{rank}.log"


def device_environment(placement: Placement) -> dict[str, str]:
    """Return the variables that hide the GPUs which the run does not use, and that set up torch's allocator.

    They must be in place before CUDA starts.
    """
    environment = {"CUDA_VISIBLE_DEVICES": ",".join(placement.gpus)}
    if "HIP_VISIBLE_DEVICES" in os.environ:  # which ROCm prefers
        environment["HIP_VISIBLE_DEVICES"] = environment["CUDA_VISIBLE_DEVICES"]

    has_segments = not any(word in platform.release().lower() for word in _WITHOUT_EXPANDABLE_SEGMENTS)
    is_set_by_user = any(os.environ.get(name) for name in _ALLOCATOR_VARIABLES)
    if placement.gpus and has_segments and not is_set_by_user:
        # No two micro-batches are of one size, so blocks of fixed sizes would soon be fragments.
        environment["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    return environment


@contextmanager
def only_visible_gpus(placement: Placement | None) -> Iterator[None]:
    """Hide all but the placement's GPUs inside the block, and restore the environment afterwards.

    This goes around the import of a user's code, since an import that starts CUDA fixes the visible GPUs for good.
    """
    narrowed = {}
    if placement and placement.gpus:
        narrowed = device_environment(placement)
    before = {name: os.environ.get(name) for name in narrowed}
    os.environ.update(narrowed)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def spawn_ranks(work: Callable[[], object], rules: GroupSettings, logs: Path, *, as_group: bool) -> None:
    """Start a process for each rank, call `work` in each, and raise the first error that any of them meets."""
    environments = [_rank_environment(rank, rules.placement, as_group) for rank in range(rules.placement.world_size)]
    _run_ranks(work, rules, environments, logs)


def spawn_on_node(
    work: Callable[[], T], placement: Placement, shared_variables: Mapping[str, str], first_rank: int
) -> T:
    """Start one node's ranks of a larger run, as a launcher would, and return what `work` gives in the first."""
    # These ranks talk to other nodes, so they keep the user's network interfaces and not the loopback.
    interfaces = {name: value for name, value in os.environ.items() if name.endswith("_SOCKET_IFNAME")}
    environments = []
    for local_rank in range(placement.world_size):
        with_loopback = _rank_environment(local_rank, placement, as_group=True)
        environment = {name: value for name, value in with_loopback.items() if "_IFNAME" not in name}
        environment.update(interfaces)
        environment.update(shared_variables)
        environment["RANK"] = str(first_rank + local_rank)
        environments.append(environment)
    return _run_ranks(work, rules=None, environments=environments, logs=None)


def _run_ranks(
    work: Callable[[], T], rules: GroupSettings | None, environments: list[dict[str, str]], logs: Path | None
) -> T:
    """Call `work` in a new process for each environment. Return the first one's result, or raise the first error.

    Without `rules` and `logs`, it is up to `work` to join a group and to keep a log.
    """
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
                ranks.append(_start_rank(rank, environment, logs, scratch))
            with StopRequest() as request:
                failed = _wait_for_ranks(ranks, request)
            if failed is None:
                return pickle.loads(Path(scratch, "0.result").read_bytes())

            log_hint = ""
            if logs:
                log_hint = f" Its log: {rank_log(logs, failed)}"
            else:  # the first rank, and not this process, then writes down how the run ended
                with suppress(subprocess.TimeoutExpired):
                    ranks[0].wait(_FINAL_REPORT_SECONDS)
            global_rank = environments[failed].get("RANK", "0")
            raise _error_of_rank(global_rank, ranks[failed].returncode, Path(scratch, f"{failed}.error"), log_hint)
        finally:
            _end_ranks(ranks)


def _rank_environment(rank: int, placement: Placement, as_group: bool) -> dict[str, str]:
    """Return the environment for a rank's process. `as_group` adds torchrun's variables, for a group on loopback."""
    environment = {
        **os.environ,
        **device_environment(placement),
        "PYTHONPATH": os.pathsep.join(path or str(Path.cwd()) for path in sys.path),
    }
    if as_group:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        environment.update(
            RANK=str(rank),
            LOCAL_RANK=str(rank),
            WORLD_SIZE=str(placement.world_size),
            LOCAL_WORLD_SIZE=str(placement.world_size),
            GLOO_SOCKET_IFNAME=loopback,
            NCCL_SOCKET_IFNAME=loopback,
        )
        environment.setdefault("OMP_NUM_THREADS", str(cores_for_each(placement.world_size)))
    return environment


def _start_rank(rank: int, environment: dict[str, str], logs: Path | None, scratch: str) -> subprocess.Popen[bytes]:
    """Start a process that runs this module as a rank. All output but rank 0's stdout goes to a file in `logs`."""
    with ExitStack() as stack:
        log_file = None
        if logs:
            log_file = stack.enter_context(rank_log(logs, rank).open("ab"))
        stdout = None if rank == 0 else log_file
        return subprocess.Popen(
            [sys.executable, "-P", "-m", _module_of_a_rank(), scratch, str(rank)],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=stdout,
            stderr=log_file,
            start_new_session=True,  # Ctrl-C reaches only the parent, which ends the ranks in order
        )


def _module_of_a_rank() -> str:
    """Return the module that a rank runs, in whichever of our packages this process was entered by.

    A user's folder may hide either name. The one that led here does not lead elsewhere in the ranks, which have the
    same path, and `tunewright` then makes `recipes` mean ours.
    """
    if "tunewright._shared_names" in sys.modules:
        return "tunewright._rank"
    return __name__


def _wait_for_ranks(ranks: Sequence[subprocess.Popen[bytes]], request: StopRequest) -> int | None:
    """Return None once all ranks have finished, or the rank to blame as soon as any has failed.

    A request to stop is passed on to the ranks, once, as a SIGTERM.
    """
    is_passed_on = False
    while True:
        if request.is_requested and not is_passed_on:
            is_passed_on = True
            for process in ranks:
                process.terminate()

        exit_codes = [process.poll() for process in ranks]
        if any(exit_codes):
            return _first_to_fail(ranks)
        if None not in exit_codes:
            return None
        time.sleep(_POLL_SECONDS)


def _first_to_fail(ranks: Sequence[subprocess.Popen[bytes]]) -> int:
    """Return a rank that has failed. One that a signal ended comes first, since the others failed because of it."""
    failures = []
    for rank, process in enumerate(ranks):
        if process.poll() is None and status_of(psutil.Process(process.pid)) == psutil.STATUS_DEAD:
            process.wait()  # a large process takes a while to end, and the others may be quicker
        if process.returncode:
            failures.append((process.returncode, rank))
    _, first = min(failures)  # a signal's code is negative
    return first


def _error_of_rank(rank: str, code: int, report: Path, log_hint: str) -> TunewrightError:
    """Return the error for a rank that ended with this exit code, and may have pickled its own error to `report`."""
    if -code in STOP_SIGNALS:
        return Interrupted()
    if code < 0:
        name = signal.Signals(-code).name
        hint = ""
        if name == "SIGKILL":
            hint = " The system does that when memory runs out."
        return RunError(f"rank {rank} was ended by {name}.{hint}{log_hint}")
    if report.exists():
        return pickle.loads(report.read_bytes())
    return RunError(f"rank {rank} exited with code {code}.{log_hint}")


def _end_ranks(ranks: Sequence[subprocess.Popen[bytes]]) -> None:
    """Kill the process group of each rank that has not finished successfully, and wait for all ranks to end."""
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
    """Block until the parent has ended, and then kill this rank and its children.

    The parent holds our standard input open and never writes to it, so the read returns only when the parent ends.
    """
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def _rank_main(scratch: Path, rank: int) -> None:
    """Run a rank: call the work that the parent has pickled in `scratch`, leave its result or error there, and exit."""

    def fail(_: object, error: TunewrightError) -> NoReturn:
        (scratch / f"{rank}.error").write_bytes(pickle.dumps(error))
        exit_now(error.exit_code)

    threading.Thread(target=_exit_with_parent, daemon=True).start()
    spell_out_unprintable()
    collect_seldom()
    work, rules = pickle.loads((scratch / "work").read_bytes())

    try:
        with ExitStack() as stack:
            if rules:
                rendezvous = stack.enter_context(join_group(rules, fail, str(scratch / "rendezvous")))
                stack.enter_context(blaming_first_error(rendezvous))
            else:  # as under a launcher, a rank that is stopped writes down its own end
                for number in STOP_SIGNALS:
                    signal.signal(number, signal.default_int_handler)
            result = work()
        (scratch / f"{rank}.result").write_bytes(pickle.dumps(result))
    except KeyboardInterrupt:
        fail(None, Interrupted())
    except TunewrightError as error:
        fail(None, error)
    exit_as_rank()


if __name__ == "__main__":
    _rank_main(Path(sys.argv[1]), int(sys.argv[2]))
