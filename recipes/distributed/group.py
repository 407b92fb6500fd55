"""Joins a rank to the process group within a deadline, and keeps it under the watchdog until all have finished."""

from __future__ import annotations

import atexit
import itertools
import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, NoReturn, TypeVar

from recipes.core.config import Config
from recipes.core.errors import Interrupted, RunError, TunewrightError, UserError, first_line
from recipes.core.run import Placement
from recipes.distributed.launcher import ISOLATED_GPU_WARNING, Launcher, find_launcher, srun_master_variables
from recipes.distributed.rendezvous import Member, Rendezvous, lost_contact_error, name_ranks
from recipes.distributed.watchdog import Watchdog
from recipes.terminal.console import aside, exit_now

T = TypeVar("T")
_RUN_NUMBERS = itertools.count()
# Ranks that we have started meet in a file. They use the same store for any run that they start in turn.
_file_stores: list[Any] = []
_clock_stores: list[Any] = []  # kept open, since rank 0 may be serving them to ranks that come late
_CLOCK_TIMEOUT_SECONDS = 340  # it is asked before the config is known, so this is the default wait for ranks
# Hangs are the watchdog's business. torch's own limit would end ranks that wait for another's download or save.
_COLLECTIVE_TIMEOUT_SECONDS = 7 * 24 * 3600
_THREAD_CLEANUP_SECONDS = 0.5  # for the group's threads to free the tensors of the last collective
_LAUNCHER_VARIABLES = {"TORCHELASTIC_RUN_ID", "SLURM_TASK_PID"}
_SLOW_START_ADVICE = "If the start is merely slow, raise parallel.join_timeout."


@dataclass(frozen=True)
class GroupSettings:
    """How a run's ranks connect, and how many seconds they wait for each other."""

    placement: Placement
    join_timeout: float
    stall_timeout: float
    backend: str | None = None
    collective_timeout: float = _COLLECTIVE_TIMEOUT_SECONDS

    def seconds_to_wait_for_ranks(self, *, started_by_us: bool) -> float:
        """Return how long to wait for all ranks to join.

        Ranks that we or a launcher have started are known to exist, and may be importing from a cold file system. They
        get the stall timeout on top of the join timeout.
        """
        has_launcher = any(name in os.environ for name in _LAUNCHER_VARIABLES)
        if started_by_us or has_launcher:
            return self.join_timeout + (self.stall_timeout or _COLLECTIVE_TIMEOUT_SECONDS)
        return self.join_timeout

    @classmethod
    def of(cls, config: Config, placement: Placement) -> GroupSettings:
        """Return the rules that a config sets."""
        return cls(
            placement,
            join_timeout=config.parallel.join_timeout,
            stall_timeout=config.parallel.stall_timeout,
            backend=config.trainer_settings.get("ddp_backend"),
            collective_timeout=config.trainer_settings.get("ddp_timeout", _COLLECTIVE_TIMEOUT_SECONDS),
        )


@contextmanager
def join_group(
    rules: GroupSettings, abort: Callable[[Rendezvous, TunewrightError], object], meeting_file: str | None = None
) -> Iterator[Rendezvous]:
    """Run the block under a watchdog, and inside the process group if this process is a rank of one.

    accelerate adopts the group. If joining fails or the watchdog finds trouble, `abort` is called, and must end the
    process. Ranks that we have started meet in `meeting_file`, and others at MASTER_ADDR.
    """
    import torch.distributed as dist

    launcher = find_launcher()
    if launcher is None or not launcher.has_group:
        rendezvous = Rendezvous(dist.HashStore(), 0, 1)
        with Watchdog(
            rendezvous, rules.stall_timeout, lambda error: abort(rendezvous, error), follows_parent=bool(launcher)
        ):
            yield rendezvous
        return

    patience = rules.seconds_to_wait_for_ranks(started_by_us=bool(meeting_file))
    store = open_store(launcher, patience, meeting_file)
    # The rendezvous has its own connection, since a back end that waits on the store blocks the one that it uses.
    own_store = dist.PrefixStore(f"run{next(_RUN_NUMBERS)}", store.clone())
    rendezvous = Rendezvous(own_store, launcher.rank, launcher.world_size)
    is_child = "TORCHELASTIC_RUN_ID" in os.environ or launcher.name == "accelerate launch"
    try:
        _connect(rendezvous, store, launcher, rules, patience)
    except TunewrightError as error:
        abort(rendezvous, rendezvous.first_error(error))  # the thread that connects may never return

    with Watchdog(rendezvous, rules.stall_timeout, lambda error: abort(rendezvous, error), follows_parent=is_child):
        yield rendezvous
        from_all_ranks(None)  # no rank leaves while another may still need it

    # The group is destroyed only at exit, since a script may start another run on the same ranks. The handler that is
    # registered last runs first.
    for handler in (_let_threads_finish, _destroy_group):
        atexit.unregister(handler)
        atexit.register(handler)


def exit_as_rank() -> NoReturn:
    """End a rank that has finished, with its exit handlers but without taking the interpreter apart.

    DDP and DeepSpeed keep the group's threads alive after it is destroyed. One that frees a tensor while Python is
    shutting down aborts the process, which a launcher would report as a failed run.
    """
    atexit.unregister(_let_threads_finish)
    atexit._run_exitfuncs()
    exit_now(0)


def _destroy_group() -> None:
    import torch.distributed as dist

    if dist.is_initialized():
        dist.destroy_process_group()


def _let_threads_finish() -> None:
    """Give the group's threads time to end before a user's script shuts Python down. `exit_as_rank` says why."""
    time.sleep(_THREAD_CLEANUP_SECONDS)


@contextmanager
def blaming_first_error(rendezvous: Rendezvous) -> Iterator[None]:
    """If the block fails, raise the first error of any rank. This rank's own may be only a consequence of that one."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        if rendezvous.world_size == 1:
            raise
        own: TunewrightError
        if isinstance(error, TunewrightError):
            own = error
        elif isinstance(error, Exception):
            own = RunError(f"rank {rendezvous.rank}: {first_line(error)}")
        else:
            own = Interrupted()
        raise rendezvous.first_error(own) from error


def from_all_ranks(value: T) -> list[T]:
    """Return every rank's value, in the order of the ranks. All ranks must call this together."""
    import torch.distributed as dist

    if not dist.is_initialized() or dist.get_world_size() == 1:
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def time_of_first_rank() -> datetime:
    """Return the time on rank 0's clock, so that `${now:...}` is the same in every rank. All ranks must call this."""
    launcher = find_launcher()
    if launcher is None or launcher.world_size == 1:
        return datetime.now()

    if launcher.name == "srun":
        os.environ.update(srun_master_variables())
    _clock_stores.append(open_store(launcher, _CLOCK_TIMEOUT_SECONDS))
    key = f"time{len(_clock_stores)}"
    if launcher.rank == 0:
        _clock_stores[-1].set(key, datetime.now().isoformat())
    return datetime.fromisoformat(_clock_stores[-1].get(key).decode())


def open_store(launcher: Launcher, seconds: float, meeting_file: str | None = None) -> Any:
    """Return the key-value store through which the ranks meet, waiting up to `seconds` for it to be served.

    It is a file store for ranks that we have started, and otherwise a TCP store at MASTER_ADDR and MASTER_PORT.
    """
    import torch.distributed as dist

    if meeting_file:
        _file_stores.append(dist.FileStore(meeting_file))
    if _file_stores:
        return _file_stores[0]

    try:
        host = os.environ["MASTER_ADDR"]
        port = int(os.environ["MASTER_PORT"])
    except (KeyError, ValueError):
        raise UserError("RANK is set, but not MASTER_ADDR and MASTER_PORT. Set them, or start with torchrun.") from None

    serves = launcher.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if not serves and not _wait_for_port(host, port, seconds):  # torch would wait twice as long, printing C++ stacks
        raise RunError(
            f"rank 0 never joined: rank {launcher.rank} found nothing at {host}:{port} within {seconds:g} s.\n"
            f"Check its output, MASTER_ADDR, and that no firewall blocks that port. {_SLOW_START_ADVICE}"
        )
    try:
        timeout = timedelta(seconds=seconds)
        store = dist.TCPStore(host, port, is_master=serves, timeout=timeout, wait_for_workers=False, multi_tenant=True)
    except RuntimeError as error:
        raise RunError(
            f"the ranks cannot meet at {host}:{port}: {first_line(error)}. Set another MASTER_PORT."
        ) from error
    return dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _wait_for_port(host: str, port: int, seconds: float) -> bool:
    """Return whether something accepts a connection at this address within so many seconds."""
    deadline = time.monotonic() + seconds
    while True:
        seconds_left = deadline - time.monotonic()
        if seconds_left <= 0:
            return False
        try:
            socket.create_connection((host, port), timeout=seconds_left).close()
            return True
        except OSError:
            time.sleep(0.2)


def _connect(rendezvous: Rendezvous, store: Any, launcher: Launcher, rules: GroupSettings, patience: float) -> None:
    """Create the process group: hold a roll call through the store, and then try the real back end with an all-reduce.

    `patience` is the number of seconds that the roll call may take.
    """
    gpus = rules.placement.gpus
    own_gpu = None
    backend = rules.backend or "gloo"
    if gpus:
        own_gpu = gpus[launcher.local_rank]
        backend = rules.backend or "cpu:gloo,cuda:nccl"

    try:
        roll_call(rendezvous, own_gpu, rules.join_timeout, patience)
        if "nccl" in backend:
            _refuse_shared_gpus(rendezvous.members)
        failures = _try_all_reduce(rendezvous, store, launcher, rules, backend)
    except RuntimeError as error:
        raise lost_contact_error(error) from error
    if failures:
        raise RunError(_all_reduce_failure_message(rendezvous, failures, backend, rules))

    if gpus:
        import torch

        torch.cuda.set_device(launcher.local_rank)  # the choice is per thread, and the all-reduce ran in another


def _refuse_shared_gpus(members: list[Member]) -> None:
    """Raise a UserError if several ranks have the same GPU."""
    ranks_per_gpu = Counter((member.host, member.gpu) for member in members)
    sharing = [member.rank for member in members if member.gpu and ranks_per_gpu[member.host, member.gpu] > 1]
    if sharing:
        raise UserError(f"{name_ranks(sharing)} share a GPU, which NCCL refuses. Start one rank per GPU.")


def _try_all_reduce(
    rendezvous: Rendezvous, store: Any, launcher: Launcher, rules: GroupSettings, backend: str
) -> dict[int, str]:
    """Try a first all-reduce within the join timeout. Return the ranks on which it failed, each with the reason."""
    deadline = time.monotonic() + rules.join_timeout
    try:
        _call_with_timeout(rules.join_timeout, lambda: _all_reduce(store, launcher, rules, backend))
    except TimeoutError:
        rendezvous.post("reduced", "no answer")
    except RuntimeError as error:
        rendezvous.post("reduced", first_line(error))
    else:
        rendezvous.post("reduced", None)

    answers = rendezvous.collect("reduced", deadline - time.monotonic() + 2)
    failures = {rank: reason for rank, reason in answers.items() if reason}
    for rank in rendezvous.absent_from(answers):
        failures[rank] = "no answer"
    return failures


def roll_call(rendezvous: Rendezvous, gpu: str | None, seconds: float, patience: float) -> None:
    """Announce this rank and its GPU, and wait for all the others to do so.

    After `seconds`, one rank prints which are still missing. After `patience` seconds in all, raise a RunError.
    """
    absent = rendezvous.answer_roll_call(gpu, seconds)
    if absent and patience > seconds and not rendezvous.posted_error():
        if rendezvous.is_first_to("wait"):
            aside(f"{name_ranks(absent)} of {rendezvous.world_size}: still starting after {seconds:g} s.")
        absent = rendezvous.answer_roll_call(gpu, patience - seconds)
    if absent:
        raise RunError(
            f"{name_ranks(absent)} of {rendezvous.world_size} never joined within {patience:g} s.\n"
            "Check that every node was started with the same address and port, and see its output. "
            f"{_SLOW_START_ADVICE}"
        )


def _all_reduce(store: Any, launcher: Launcher, rules: GroupSettings, backend: str) -> None:
    """Initialize the process group if there is none yet, and check that it sums a tensor of ones correctly."""
    import torch
    import torch.distributed as dist

    device = torch.device("cpu")
    if rules.placement.gpus:
        from accelerate.utils import check_cuda_p2p_ib_support

        device = torch.device("cuda", launcher.local_rank)
        torch.cuda.set_device(device)
        if not check_cuda_p2p_ib_support():  # RTX 40 cards under older drivers claim a link that hangs
            os.environ.update(NCCL_P2P_DISABLE="1", NCCL_IB_DISABLE="1")

    timeout = timedelta(seconds=rules.collective_timeout)
    if not dist.is_initialized():
        dist.init_process_group(
            backend, store=store, rank=launcher.rank, world_size=launcher.world_size, timeout=timeout
        )

    ones = torch.ones(1 << 18, device=device)  # large enough to take the path that gradients take
    dist.all_reduce(ones)
    if not ones.eq(launcher.world_size).all():
        raise RuntimeError("the sum came out wrong")


def _all_reduce_failure_message(
    rendezvous: Rendezvous, failures: dict[int, str], backend: str, rules: GroupSettings
) -> str:
    """Return the message for a failed first all-reduce: what each rank in `failures` met, and the likely cures."""
    lines = [f"{name_ranks(sorted(failures))} did not pass a small all-reduce within {rules.join_timeout:g} s."]
    for rank, why in sorted(failures.items()):
        lines.append(f"rank {rank} on {rendezvous.members[rank].host}: {why}")

    variables = "GLOO_SOCKET_IFNAME"
    if "nccl" in backend:
        if ISOLATED_GPU_WARNING in rules.placement.warnings:
            return "\n".join([*lines, f"The likely cause: {ISOLATED_GPU_WARNING}"])
        lines.append(
            "Between the GPUs of one machine, the usual cure is NCCL_P2P_DISABLE=1. NCCL_DEBUG=INFO tells more."
        )
        variables = "NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME"
    lines.append(f"Between machines, set {variables} to the network interface that they share, and check the firewall.")
    return "\n".join(lines)


def _call_with_timeout(seconds: float, call: Callable[[], T]) -> T:
    """Run `call` in a thread and return its result. Any error of the call's is raised as a RuntimeError.

    After `seconds`, raise TimeoutError. The call cannot be cancelled, so it is then left to hang in its thread.
    """
    future: Future[T] = Future()

    def attempt() -> None:
        try:
            future.set_result(call())
        except RuntimeError as error:
            future.set_exception(error)
        except Exception as error:
            future.set_exception(RuntimeError(error))

    threading.Thread(target=attempt, daemon=True).start()
    return future.result(seconds)
