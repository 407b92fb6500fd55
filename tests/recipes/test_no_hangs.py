"""A rank that dies, freezes or never comes ends the run with its name, and no process is left."""

import re
import signal
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from recipes.distributed.rendezvous import status_of
from tests.support import forked
from tests.support.forked import Python, finish, python
from tests.support.runs import Result, free_port, plugin, torchrun

pytestmark = pytest.mark.processes
OWN_RANKS = ["-m", "recipes.sft", "devices=2"]


@contextmanager
def training(command, small_run, *overrides):
    """A run that has taken its first step, with its ranks. On leaving, all of them must be gone.

    `Trouble` is held back until the ranks are known.
    """
    Path("calm").touch()
    run, ranks = Python(*command, *small_run["sft"], "train.max_steps=99999", "output_dir=run", *overrides), []
    try:
        while "\nstep 1/" not in run.stdout:
            assert run.returncode is None, run.stderr
            time.sleep(0.02)
        ranks = psutil.Process(run.pid).children(recursive=True)
        Path("calm").unlink()
        yield run, ranks
        deadline = time.monotonic() + 45
        while any(status_of(rank) != psutil.STATUS_DEAD for rank in ranks):
            assert time.monotonic() < deadline, "a rank was left running"
            time.sleep(0.1)
    finally:
        for process in (run, *ranks):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def launched(launcher):
    return OWN_RANKS if launcher == "own" else [*torchrun(2), "-m", "recipes.sft"]


def our_errors(errors):
    return re.findall(r"^error: (.*)", errors, re.MULTILINE)


@pytest.mark.parametrize(
    ("launcher", "deed", "expected"),
    [
        ("own", "die", "rank 1 was ended by SIGKILL"),
        ("torchrun", "die", "rank 1 died"),
        ("torchrun", "raise", "rank 1 failed with ZeroDivisionError: on purpose"),
    ],
)
def test_when_one_rank_fails_all_end_and_its_error_is_the_one_shown(launcher, deed, expected, small_run):
    with training(launched(launcher), small_run, *plugin("Trouble", deed=deed, step="any")) as (run, _):
        errors = run.finish(90).stderr
    (error,) = our_errors(errors)
    assert error.startswith(expected)
    assert run.returncode == 1
    assert Result(Path("run")).summary["error"].startswith(expected)


@pytest.mark.parametrize("moment", ["write_stopped_summary", "show_error"])
def test_a_launchers_sigterm_does_not_cut_off_the_rank_that_tells_of_a_death(moment, small_run):
    trouble = [*plugin("Trouble", deed="die"), *plugin("SignalledWhileFailing", before=moment)]
    codes, printed = forked.run("sft", [*small_run["sft"], *trouble, "output_dir=run"], ranks=2)
    assert codes == [1, -signal.SIGKILL]
    (error,) = our_errors(printed)
    assert error.startswith("rank 1 died")
    assert Result(Path("run")).summary["error"] == error


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("launcher", "deed", "expected"), [("own", "freeze", "Frozen: rank 1."), ("torchrun", "sleep", "Stuck: rank 1.")]
)
def test_a_stalled_run_ends_with_every_ranks_stack(launcher, deed, expected, small_run):
    trouble = [*plugin("Trouble", deed=deed, step="any"), "parallel.stall_timeout=5"]
    with training(launched(launcher), small_run, *trouble) as (run, _):
        errors = run.finish(90).stderr
    assert our_errors(errors) == ["the run made no progress for 5 s."]
    assert expected in errors
    assert all(f"Stack of rank {rank}:" in errors for rank in (0, 1))
    assert Result(Path("run")).summary["status"] == "failed"


@pytest.mark.slow
def test_one_ranks_long_download_or_compilation_is_no_stall(small_run):
    python(*OWN_RANKS, *small_run["sft"], *plugin("Trouble", deed="toil"), "parallel.stall_timeout=6", "output_dir=run")
    assert Result(Path("run")).summary["status"] == "finished"


def test_own_ranks_listen_on_loopback_only_and_end_with_ctrl_c(small_run):
    with training(OWN_RANKS, small_run) as (run, ranks):
        sockets = [socket for process in (psutil.Process(run.pid), *ranks) for socket in process.net_connections()]
        psutil.Process(run.pid).send_signal(signal.SIGINT)
        errors = run.finish(90).stderr
    assert {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert (run.returncode, len(ranks)) == (130, 2)
    assert "Traceback" not in errors
    assert Result(Path("run")).summary["status"] == "interrupted"


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("launcher", ["own", "torchrun"])
def test_no_rank_outlives_a_launcher_that_is_killed(launcher, small_run):
    with training(launched(launcher), small_run) as (run, ranks):
        assert len(ranks) == 2
        run.kill()


def by_hand(rank, port, **env):
    return {
        "RANK": str(rank),
        "LOCAL_RANK": "0",
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        **env,
    }


@pytest.mark.slow
@pytest.mark.parametrize(("present", "expected"), [(0, "rank 1 of 2 never joined"), (1, "rank 0 never joined")])
def test_a_rank_that_never_joins_is_named(present, expected, small_run):
    done = python(
        "-m", "recipes.sft", *small_run["sft"], "parallel.join_timeout=2", env=by_hand(present, free_port()), code=1
    )
    assert expected in done.stderr
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_broken_link_is_named_with_its_cure_before_weights_load(small_run):
    port, command = free_port(), ["-m", "recipes.sft", *small_run["sft"], "parallel.join_timeout=8"]
    links = enumerate(["lo", "absent0"])
    finish(ranks := [Python(*command, env=by_hand(rank, port, GLOO_SOCKET_IFNAME=name)) for rank, name in links])
    for rank in ranks:
        errors = rank.stderr
        assert rank.returncode == 1
        assert re.search(r"did not pass a small all-reduce.*rank 1 on .*absent0.*GLOO_SOCKET_IFNAME", errors, re.DOTALL)
    assert not Path("runs").exists()
