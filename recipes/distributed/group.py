"""Joining the other ranks against a deadline, and staying under the watchdog until all have finished."""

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
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

from recipes.core.config import Config
from recipes.core.errors import Interrupted, RunError, TunewrightError, UserError, first_line
from recipes.core.run import Placement
from recipes.distributed.launcher import ISOLATED_GPU_WARNING, Launcher, find_launcher
from recipes.distributed.rendezvous import Rendezvous, lost_contact, ranks_named
from recipes.distributed.watchdog import Watchdog
from recipes.terminal.console import aside, exit_now

T = TypeVar("T")
_RUN_NUMBERS = itertools.count()
_file_stores: list[Any] = []  # of ranks that we started, where they also meet for any run that they start in turn
# Hangs are the watchdog's business. torch's own limit would end ranks that wait for another's download or save.
_COLLECTIVE_TIMEOUT_SECONDS = 7 * 24 * 3600
_LETTING_GO_SECONDS = 0.5  # for the group's threads to free the tensors of the last collective
_OF_LAUNCHERS = {"TORCHELASTIC_RUN_ID", "SLURM_TASK_PID"}
_LONGER = "If the start is merely slow, raise parallel.join_timeout."


@dataclass(frozen=True)
class GroupRules:
    placement: Placement
    join_timeout: float
    stall_timeout: float
    backend: str | None = None
    collective_timeout: float = _COLLECTIVE_TIMEOUT_SECONDS

    def patience(self, *, are_ours: bool) -> float:
        """For ranks to come. One that a launcher has started is there, and may be importing from a cold file system."""
        were_started = are_ours or not _OF_LAUNCHERS.isdisjoint(os.environ)
        return self.join_timeout + (self.stall_timeout or _COLLECTIVE_TIMEOUT_SECONDS) * were_started

    @classmethod
    def of(cls, config: Config, placement: Placement) -> GroupRules:
        parallel, settings = config.parallel, config.trainer_settings
        timeout = settings.get("ddp_timeout", _COLLECTIVE_TIMEOUT_SECONDS)
        return cls(placement, parallel.join_timeout, parallel.stall_timeout, settings.get("ddp_backend"), timeout)


@contextmanager
def joined(
    rules: GroupRules, abort: Callable[[Rendezvous, TunewrightError], object], meeting_file: str | None = None
) -> Iterator[Rendezvous]:
    """Be part of the process group, if there is one; accelerate adopts it. `abort` must end the process."""
    import torch.distributed as dist

    launcher = find_launcher()
    if launcher is None or not launcher.has_group:
        rendezvous = Rendezvous(dist.HashStore(), 0, 1)
        with Watchdog(
            rendezvous, rules.stall_timeout, lambda error: abort(rendezvous, error), follows_parent=bool(launcher)
        ):
            yield rendezvous
        return

    patience = rules.patience(are_ours=bool(meeting_file))
    store = open_store(launcher, patience, meeting_file)
    # The rendezvous has its own connection, since a back end that waits on the store blocks the one that it uses.
    rendezvous = Rendezvous(
        dist.PrefixStore(f"run{next(_RUN_NUMBERS)}", store.clone()), launcher.rank, launcher.world_size
    )
    is_child = "TORCHELASTIC_RUN_ID" in os.environ or launcher.name == "accelerate launch"
    try:
        _connect(rendezvous, store, launcher, rules, patience)
    except TunewrightError as error:
        abort(rendezvous, rendezvous.first_error(error))  # the thread that connects may never return
    with Watchdog(rendezvous, rules.stall_timeout, lambda error: abort(rendezvous, error), follows_parent=is_child):
        yield rendezvous
        from_all_ranks(None)  # no rank leaves while another may still need it
    # Not now, since a script may start another run on the same ranks. The last to be registered runs first.
    for handler in (_let_threads_finish, _leave):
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


def _leave() -> None:
    import torch.distributed as dist

    if dist.is_initialized():
        dist.destroy_process_group()


def _let_threads_finish() -> None:
    """For a user's script, which does take the interpreter apart; see `exit_as_rank`."""
    time.sleep(_LETTING_GO_SECONDS)


@contextmanager
def blaming_first_error(rendezvous: Rendezvous) -> Iterator[None]:
    """Raise the run's first error in place of this rank's, which may be only its echo."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        if rendezvous.world_size == 1:
            raise
        if isinstance(error, Exception):
            own = (
                error
                if isinstance(error, TunewrightError)
                else RunError(f"rank {rendezvous.rank}: {first_line(error)}")
            )
        else:
            own = Interrupted()
        raise rendezvous.first_error(own) from error


def from_all_ranks(value: T) -> list[T]:
    """Every rank's value, in the order of the ranks. All ranks must call this together."""
    import torch.distributed as dist

    if not dist.is_initialized() or dist.get_world_size() == 1:
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def open_store(launcher: Launcher, seconds: float, meeting_file: str | None = None) -> Any:
    import torch.distributed as dist

    if meeting_file:
        _file_stores.append(dist.FileStore(meeting_file))
    if _file_stores:
        return _file_stores[0]
    try:
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    except (KeyError, ValueError):
        raise UserError("RANK is set, but not MASTER_ADDR and MASTER_PORT. Set them, or start with torchrun.") from None
    serves = launcher.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if not serves and not _answers(host, port, seconds):  # torch would wait twice as long, printing C++ stacks
        raise RunError(
            f"rank 0 never joined: rank {launcher.rank} found nothing at {host}:{port} within {seconds:g} s.\n"
            f"Check its output, MASTER_ADDR, and that no firewall blocks that port. {_LONGER}"
        )
    try:
        timeout = timedelta(seconds=seconds)
        store = dist.TCPStore(host, port, is_master=serves, timeout=timeout, wait_for_workers=False, multi_tenant=True)
    except RuntimeError as error:
        raise RunError(
            f"the ranks cannot meet at {host}:{port}: {first_line(error)}. Set another MASTER_PORT."
        ) from error
    return dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _answers(host: str, port: int, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        try:
            socket.create_connection((host, port), timeout=left).close()
            return True
        except OSError:
            time.sleep(0.2)
    return False


def _connect(rendezvous: Rendezvous, store: Any, launcher: Launcher, rules: GroupRules, patience: float) -> None:
    """A roll call through the store, then a small all-reduce through the real back end."""
    gpus, seconds = rules.placement.gpus, rules.join_timeout
    backend = rules.backend or ("cpu:gloo,cuda:nccl" if gpus else "gloo")
    try:
        roll_call(rendezvous, gpus[launcher.local_rank] if gpus else None, seconds, patience)
        uses = Counter((member.host, member.gpu) for member in rendezvous.members if member.gpu)
        if "nccl" in backend and (
            shared := [member.rank for member in rendezvous.members if uses[member.host, member.gpu or ""] > 1]
        ):
            raise UserError(f"{ranks_named(shared)} share a GPU, which NCCL refuses. Start one rank per GPU.")

        deadline = time.monotonic() + seconds
        try:
            _within(seconds, lambda: _all_reduce(store, launcher, rules, backend))
        except TimeoutError:
            rendezvous.post("reduced", "no answer")
        except RuntimeError as error:
            rendezvous.post("reduced", first_line(error))
        else:
            rendezvous.post("reduced", None)
        answers = rendezvous.collect("reduced", deadline - time.monotonic() + 2)
    except RuntimeError as error:
        raise lost_contact(error) from error
    failures = dict.fromkeys(rendezvous.absent_from(answers), "no answer") | {
        r: why for r, why in answers.items() if why
    }
    if failures:
        raise RunError(_broken_link(rendezvous, failures, backend, rules))
    if gpus:
        import torch

        torch.cuda.set_device(launcher.local_rank)  # the choice is per thread


def roll_call(rendezvous: Rendezvous, gpu: str | None, seconds: float, patience: float) -> None:
    absent = rendezvous.call(gpu, seconds)
    if absent and patience > seconds and not rendezvous.posted_error():
        if rendezvous.is_first_to("wait"):
            aside(f"{ranks_named(absent)} of {rendezvous.world_size}: still starting after {seconds:g} s.")
        absent = rendezvous.call(gpu, patience - seconds)
    if absent:
        raise RunError(
            f"{ranks_named(absent)} of {rendezvous.world_size} never joined within {patience:g} s.\n"
            f"Check that every node was started with the same address and port, and see its output. {_LONGER}"
        )


def _all_reduce(store: Any, launcher: Launcher, rules: GroupRules, backend: str) -> None:
    import torch
    import torch.distributed as dist

    device = torch.device("cuda", launcher.local_rank) if rules.placement.gpus else torch.device("cpu")
    if device.type == "cuda":
        from accelerate.utils import check_cuda_p2p_ib_support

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


def _broken_link(rendezvous: Rendezvous, failures: dict[int, str], backend: str, rules: GroupRules) -> str:
    placement, seconds = rules.placement, rules.join_timeout
    lines = [f"{ranks_named(sorted(failures))} did not pass a small all-reduce within {seconds:g} s."]
    lines += [f"rank {rank} on {rendezvous.members[rank].host}: {why}" for rank, why in sorted(failures.items())]
    if "nccl" in backend and ISOLATED_GPU_WARNING in placement.warnings:
        return "\n".join([*lines, f"The likely cause: {ISOLATED_GPU_WARNING}"])
    if "nccl" in backend:
        lines.append(
            "Between the GPUs of one machine, the usual cure is NCCL_P2P_DISABLE=1. NCCL_DEBUG=INFO tells more."
        )
    variables = "NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME" if "nccl" in backend else "GLOO_SOCKET_IFNAME"
    lines.append(f"Between machines, set {variables} to the network interface that they share, and check the firewall.")
    return "\n".join(lines)


def _within(seconds: float, call: Callable[[], T]) -> T:
    """Raise TimeoutError if a call that cannot be cancelled takes too long, and leave it to hang in its thread."""
    future: Future[T] = Future()

    def attempt() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error if isinstance(error, RuntimeError) else RuntimeError(error))

    threading.Thread(target=attempt, daemon=True).start()
    return future.result(seconds)
