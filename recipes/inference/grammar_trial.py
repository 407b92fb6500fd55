"""Compiles a grammar in a process of its own, within limits on time and memory.

llguidance's own limits miss some schemas: a long chain of `$ref`s overflows its stack, and others take it minutes.
Neither can be caught in the process that calls it. This file is also the program of that process.
"""

from __future__ import annotations

import resource
import subprocess
import sys
import threading
from contextlib import suppress

MAX_SECONDS = 2  # of processor time, so that a busy machine refuses no more than an idle one
_MAX_WAIT_SECONDS = 60
_MAX_BYTES = 1 << 30
_STACK_BYTES = 1 << 20  # less than any thread has that compiles the grammar later


def compiles_within_limits(grammar: str) -> bool:
    """Return whether llguidance comes to an end with a grammar, be it by accepting or by refusing it."""
    command = [sys.executable, "-P", __file__]
    try:
        trial = subprocess.run(
            command, input=grammar.encode(), capture_output=True, timeout=_MAX_WAIT_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        return False
    return trial.returncode >= 0  # a signal ends the process at each of the limits


def _compile_standard_input() -> None:
    from llguidance import LLMatcher

    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: MAX_SECONDS, resource.RLIMIT_DATA: _MAX_BYTES}
    for kind, limit in limits.items():
        with suppress(ValueError, OSError):  # the limit is lower already, or the system has none of this kind
            resource.setrlimit(kind, (limit, limit))

    threading.stack_size(_STACK_BYTES)
    compiling = threading.Thread(target=LLMatcher.validate_grammar, args=[sys.stdin.buffer.read().decode()])
    compiling.start()
    compiling.join()


if __name__ == "__main__":
    _compile_standard_input()
