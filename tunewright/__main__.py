"""`tunewright COMMAND ...`, and `python -m tunewright COMMAND ...`, which does the same."""

import sys
from pathlib import Path

from recipes.__main__ import main, run_named_command
from tunewright._shared_names import ROOT

__all__ = ["main"]  # of the `tunewright` script

if __name__ == "__main__":
    # `python -m` puts the current folder first on the path, and the script does not. A file there such as
    # datasets.py would hide a library. A checkout stays on the path, since it may not be installed.
    if not sys.flags.safe_path and Path.cwd() != ROOT and sys.path[0] == str(Path.cwd()):
        del sys.path[0]
    sys.exit(run_named_command(shown_as="python -m tunewright "))
