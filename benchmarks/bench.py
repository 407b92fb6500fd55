"""What the GPU benchmarks share: processes that end by a deadline, and results that are written as they come."""

import argparse
import json
import math
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from shapes import TOKENIZER

HERE = Path(__file__).resolve().parent
# The overrides of a run whose epochs are timed.
CLOCKED = ["+plugins.clock._target_=probes.Clocked", "dataset.eval_fraction=0", "train.save_strategy=no"]
CLOCKED += ["devices=1", "output_dir=run"]
_LEAST_SECONDS = 10  # that a process needs to get past its imports


class NoResult(Exception):
    """Why a trial gave no figures. The trials after it still run."""


@dataclass(frozen=True)
class Finished:
    folder: Path  # the process's working directory
    printed: str
    began: float  # by `time.time`
    seconds: float

    def read(self, name: str) -> dict:
        return json.loads((self.folder / name).read_bytes())


def add_gpu_options(parser: argparse.ArgumentParser) -> None:
    models = Path(tempfile.gettempdir(), "tunewright-shapes")
    parser.add_argument("--unsloth", type=_command, help="the command of a Python that has Unsloth")
    parser.add_argument("--tokenizer", default=TOKENIZER, help="a hub id or a folder; default %(default)s")
    parser.add_argument("--models", type=Path, default=models, help="where the models are kept; default %(default)s")
    parser.add_argument("--rehearse", action="store_true", help="take tiny models and few rows, as on a CPU")


def _command(typed: str) -> list[str]:
    """With its program's full path, since each trial runs in a folder of its own."""
    program, *arguments = shlex.split(typed) or [""]
    if not (found := shutil.which(program)):
        raise argparse.ArgumentTypeError(f"{program} is not a program")
    return [str(Path(found).absolute()), *arguments]  # a resolved link would leave its virtual environment


class Bench:
    """Runs trials, and prints their results as Markdown. With a `file`, it writes them there too."""

    def __init__(
        self, options: argparse.Namespace, scratch: Path, file: Path | None = None, seconds: float = math.inf
    ) -> None:
        self.options, self.scratch, self._file = options, scratch, file
        self._deadline, self._seconds_a_trial = time.monotonic() + seconds, seconds / 2
        self.has_failure = self.has_miss = False

    @property
    def exit_code(self) -> int:
        """A rehearsal shows only that all runs, so a missed target does not count there."""
        return int(self.has_failure or (self.has_miss and not self.options.rehearse))

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def write(self, text: str = "") -> None:
        print(text, flush=True)
        if self._file:
            with self._file.open("a", encoding="utf-8") as file:
                print(text, file=file)

    def table(self, *headings: str) -> None:
        self.write()
        self.row(*headings)
        self.row(*["---"] * len(headings))

    def row(self, *cells: str) -> None:
        self.write("| " + " | ".join(cell.replace("|", "/") for cell in cells) + " |")

    def failed(self, name: str, reason: NoResult) -> None:
        self.has_failure = True
        self.row(name, f"no result: {reason}")

    def judged(self, is_met: bool) -> str:
        self.has_miss |= not is_met
        return "met" if is_met else "**missed**"

    def model(self, shape: str) -> Path:
        """The folder of a model of that shape. A process of its own writes it once, which leaves the GPU empty."""
        folder = self.options.models.resolve() / (f"{shape}-tiny" if self.options.rehearse else shape)
        if not folder.exists():
            tokenizer = Path(self.options.tokenizer)
            named = tokenizer.resolve() if tokenizer.is_dir() else self.options.tokenizer
            tiny = ["--tiny"] if self.options.rehearse else []
            self.run([sys.executable, HERE / "shapes.py", shape, folder, named, *tiny])
        return folder

    def tunewright(self, command: str, *arguments: object, variables: Mapping[str, str] | None = None) -> Finished:
        return self.run([sys.executable, "-m", f"recipes.{command}", *arguments], variables)

    def run(
        self, command: Sequence[object], variables: Mapping[str, str] | None = None, output: Path | None = None
    ) -> Finished:
        """Run a command in a new folder, with cold caches for data and kernels.

        It may take half of the part's time, so that one which hangs leaves some for the others. A command that has its
        own `output` file prints there as it goes, and may take all the time.
        """
        if self.seconds_left < _LEAST_SECONDS:
            raise NoResult("this part's time was up before it began")
        limit = self.seconds_left if output else min(self.seconds_left, self._seconds_a_trial)
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        output, errors, began = output or folder / "output", folder / "errors", time.time()
        with output.open("ab") as out, errors.open("wb") as err:
            environment = _environment(folder) | dict(variables or {})
            process = subprocess.Popen(list(map(str, command)), cwd=folder, env=environment, stdout=out, stderr=err)
        try:
            code = process.wait(None if math.isinf(limit) else limit)
        except subprocess.TimeoutExpired:
            raise NoResult(f"it was cut off after {limit:.0f} s") from None
        finally:
            _end_with_its_children(process)
        printed = output.read_text(encoding="utf-8", errors="replace")
        if code:
            raise NoResult(f"exit code {code}: {self._keep_errors(command, folder, printed)}")
        return Finished(folder, printed, began, time.time() - began)

    def _keep_errors(self, command: Sequence[object], folder: Path, printed: str) -> str:
        """Copy the end of all that a failed process wrote to where the user finds it. Return its last words."""
        files = [folder / "errors", *folder.glob("run/logs/rank*.log")]
        errors, *logs = (file.read_text(encoding="utf-8", errors="replace") for file in files)
        report = "\n".join([f"$ {' '.join(map(str, command))}", *(text[-4000:] for text in (printed, *logs, errors))])
        if self._file:
            with self._file.with_name("errors.log").open("a", encoding="utf-8") as file:
                print(report, file=file)
        else:
            print(report, file=sys.stderr)
        lines = (errors.strip() or printed.strip()).splitlines() or [""]
        return next((line for line in lines if line.startswith("error:")), lines[-1])[:200]


def _environment(folder: Path) -> dict[str, str]:
    caches = dict.fromkeys(("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "HF_DATASETS_CACHE"), str(folder))
    path = os.pathsep.join(filter(None, [str(HERE), str(HERE.parent), os.environ.get("PYTHONPATH")]))
    own = {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "CLOCK_FILE": "clock.json", "USE_HUB_KERNELS": "NO"}
    return {**os.environ, **caches, **own}


def _end_with_its_children(process: subprocess.Popen) -> None:
    """Or they would hold the GPU during the next trial."""
    if process.poll() is not None:
        return
    for one in [*psutil.Process(process.pid).children(recursive=True), process]:
        with suppress(psutil.NoSuchProcess):
            one.kill()
    process.wait()
