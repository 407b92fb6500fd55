"""Tunewright's commands, each in a new process."""

import subprocess
import sys


def tunewright(command, *arguments):
    return subprocess.check_output([sys.executable, "-m", f"recipes.{command}", *arguments], text=True)
