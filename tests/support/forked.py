"""Real processes that start at once, since they are forked from one that has done the imports.

So are the `python -m` processes that they start in turn: a command's own ranks, and torchrun's. They keep their true
parents, sessions, signals and streams. What a new interpreter would import is left to the tests that use `runs.python`.
"""

import atexit
import functools
import gc
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import traceback
from multiprocessing import resource_tracker
from pathlib import Path
from unittest import mock

from tests.support.runs import free_port, with_tests

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload([__name__, "tests.support.preloaded"])
_REAL_INIT = subprocess.Popen.__init__


class Python:
    """`python -m MODULE ...`, started."""

    def __init__(self, *arguments, env=None, cwd="."):
        self._files = [tempfile.NamedTemporaryFile("r") for _ in range(2)]  # noqa: SIM115
        setting = (list(map(str, arguments)), with_tests(env), Path(cwd).resolve(), [one.name for one in self._files])
        self._process = _SERVER.Process(target=_begin, args=setting)
        with mock.patch.dict(os.environ, with_tests()):  # for the server, if this starts it
            self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    @property
    def returncode(self):
        return self._process.exitcode

    @property
    def stdout(self):
        return Path(self._files[0].name).read_text()

    @property
    def stderr(self):
        return Path(self._files[1].name).read_text()

    def finish(self, timeout=400):
        self._process.join(timeout)
        if self.returncode is None:
            self.kill()
            raise TimeoutError(self.stdout + self.stderr)
        return self


def python(*arguments, code=0, env=None):
    done = Python(*arguments, env=env).finish()
    assert done.returncode == code, done.stdout + done.stderr
    return done


def start(recipe, overrides, ranks=1):
    """The ranks of one run, as a launcher would start them."""
    group = {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    group |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    own = [group | {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {} for rank in range(ranks)]
    return [Python("-m", f"recipes.{recipe}", *overrides, env=one) for one in own]


def finish(processes):
    """Their exit codes, and all that they printed."""
    try:
        return [one.finish().returncode for one in processes], "".join(one.stdout + one.stderr for one in processes)
    finally:
        for process in processes:
            process.kill()


def run(recipe, overrides, ranks=1):
    return finish(start(recipe, overrides, ranks))


def _forking_init(self, args, *rest, **options):
    # submitit makes a job's folder only after it has started the job, and counts on Python being slow.
    if args[0] == sys.executable and "-m" in args[1:3] and "submitit.local._local" not in args:
        # This runs in the child, once it has its streams.
        options["preexec_fn"] = functools.partial(_take_over, args[args.index("-m") :], options.get("env"))
    _REAL_INIT(self, args, *rest, **options)


def _begin(arguments, environment, folder, outputs):
    assert "tests.support.preloaded" in sys.modules, "the server passes over a failed import"
    os.chdir(folder)
    for descriptor, name in enumerate(outputs, 1):
        os.dup2(os.open(name, os.O_WRONLY | os.O_APPEND), descriptor)
    subprocess.Popen.__init__ = _forking_init
    _run(arguments, environment)


def _take_over(arguments, environment):
    gc.freeze()  # or a file of the parent's, once collected, would close a descriptor that has been used again
    gc.enable()
    tracker = resource_tracker.getfd()  # a lock is announced there, whatever the number has come to mean
    os.closerange(3, tracker)  # among them the pipe by which the parent waits for `exec`
    os.closerange(tracker + 1, 4096)
    # The parent's streams remember that they were files, and these may be pipes.
    sys.stdout, sys.stderr = (os.fdopen(descriptor, "w", buffering=1, closefd=False) for descriptor in (1, 2))
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_DFL)
    _run(arguments, environment or dict(os.environ))


def _run(arguments, environment):
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    atexit._clear()
    sys.path[:0] = [str(Path.cwd()), *environment.get("PYTHONPATH", "").split(os.pathsep)]
    _, module, *sys.argv[1:] = arguments
    sys.modules.pop(module, None)
    code = 0
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        code = ending.code or 0
    except BaseException:
        traceback.print_exc()
        code = 1
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(code)
