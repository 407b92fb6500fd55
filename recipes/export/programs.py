"""Finds and runs the programs of llama.cpp and Ollama, where the user has them."""

from __future__ import annotations

import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recipes.core.errors import RunError, UserError, did_you_mean

Post = Callable[..., Any]  # takes a URL's path and the fields of a JSON body, and returns the parsed response
# Takes a free port and an API key, and returns a server's command line and its environment variables.
ServerCommand = Callable[[int, str], tuple[Sequence[object], Mapping[str, str]]]

CONVERTER = "convert_hf_to_gguf.py"
GET_LLAMA_CPP = (
    "Get it by `brew install llama.cpp` or `conda install -c conda-forge llama.cpp`, "
    "or name the folder of your own build with llama_cpp=DIR."
)
_OPENER_WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_TIMEOUT_SECONDS = 900  # for a server to load a model, or to answer


class CheckFailed(RunError):
    """A GGUF export does not behave in llama.cpp or Ollama as the run did. The message adds how to skip the check."""

    def __str__(self) -> str:
        return f"the export failed its check, so it was not kept: {self.args[0]}\nAdd check=false to keep it even so."


@dataclass(frozen=True)
class Programs:
    """Finds the programs of llama.cpp and Ollama, and runs llama.cpp's quantizer and converter."""

    llama_cpp: Path | None = None  # a checkout or a build, which is searched before the PATH

    def find(self, name: str) -> str | None:
        """Return the path of the program with that name, or None if it is not installed."""
        folders = []
        if self.llama_cpp:
            folders += [str(self.llama_cpp / subfolder) for subfolder in ("", "bin", "build/bin")]
        folders += os.get_exec_path()
        folders.append(f"{sys.prefix}/llama.cpp/bin")  # `make test-all` puts llama.cpp there
        mode = os.X_OK
        if name == CONVERTER:  # a script that Python runs, so it need not be executable
            mode = os.F_OK
        return shutil.which(name, mode, os.pathsep.join(folders))

    def check_quantization(self, quantization: str) -> None:
        """Raise a `UserError` unless llama-quantize is installed and lists that type in its help."""
        program = self.find("llama-quantize")
        if program is None:
            raise UserError(
                f"quantize={quantization} needs llama.cpp's llama-quantize, which is not on the PATH. {GET_LLAMA_CPP}"
            )

        usage = subprocess.run([program, "--help"], capture_output=True, text=True, errors="replace", check=False)
        known = [name.lower() for name in re.findall(r"^\s*\d+\s+or\s+(\w+)", usage.stdout, re.MULTILINE)]
        if quantization in known:
            return
        problem = f"quantize={quantization} is not a type of {program}."
        if not known:  # the program listed no types, so show its own error
            raise UserError(f"{problem} {usage.stderr[-300:]}")
        raise UserError(f"{problem}{did_you_mean(quantization, known)} It has {', '.join(known)}.")

    def quantize(self, file: Path, quantization: str) -> None:
        """Replace a GGUF file with its quantized version, made by llama-quantize."""
        unquantized = file.rename(file.with_suffix(".whole"))
        run_program([self.find("llama-quantize"), unquantized, file, quantization.upper()], "Try quantize=q8_0.")
        unquantized.unlink()

    def convert(self, folder: Path, file: Path, precision: str) -> None:
        """Convert the safetensors model in `folder` to the GGUF `file`, with llama.cpp's own converter."""
        output_type = precision.replace("fp", "f")  # the converter calls fp16 "f16", and fp32 "f32"
        run_program(
            [sys.executable, self.find(CONVERTER), folder, "--outfile", file, "--outtype", output_type],
            "It needs its own requirements, and a llama.cpp that has this family.",
        )


def run_program(arguments: Sequence[object], fix: str, environment: Mapping[str, str] | None = None) -> None:
    """Run a program to its end. If it fails, raise a `RunError` with the advice in `fix` and the end of its output."""
    words = [str(argument) for argument in arguments]
    process = subprocess.run(words, capture_output=True, text=True, errors="replace", env=environment, check=False)
    if process.returncode == 0:
        return
    program = words[0]
    if program == sys.executable:  # name the script rather than Python
        program = words[1]
    output = _last_lines(process.stdout + process.stderr)
    raise RunError(f"{Path(program).name} failed, so nothing was kept. {fix}\n{output}")


@contextmanager
def serving(command: ServerCommand, health_path: str) -> Iterator[Post]:
    """Run a server on a free loopback port during the block, and yield a function that posts JSON to it.

    The block begins once the server answers at `health_path`.
    """
    port = _free_port()
    key = secrets.token_hex()
    arguments, variables = command(port, key)
    client = _Client(Path(str(arguments[0])).name, port, key)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("LLAMA_", "OLLAMA_"))}
    environment.update(variables)

    with tempfile.TemporaryFile("w+", errors="replace") as log:
        server = subprocess.Popen([str(argument) for argument in arguments], stdout=log, stderr=log, env=environment)
        try:
            deadline = time.monotonic() + _TIMEOUT_SECONDS
            while not client.is_answering(health_path):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise CheckFailed(f"{client.server_name} does not start:\n{_last_lines(log.read())}")
                time.sleep(0.05)
            yield client.post
        finally:
            server.terminate()  # unlike a kill, this lets Ollama end its runner process
            with suppress(subprocess.TimeoutExpired):
                server.wait(10)
            server.kill()
            server.wait()


@dataclass(frozen=True)
class _Client:
    """An HTTP client for a server that `serving` started on this machine."""

    server_name: str
    port: int
    key: str

    def is_answering(self, path: str) -> bool:
        """Return whether a GET request to that path succeeds."""
        try:
            with self._open(path, None):
                return True
        except OSError:
            return False

    def post(self, path: str, **body: Any) -> Any:
        """Post `body` as JSON and return the parsed response. Raise `CheckFailed` if the request fails."""
        try:
            with self._open(path, json.dumps(body).encode()) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            problem = error.read().decode(errors="replace")
        except OSError as error:
            problem = str(error)
        raise CheckFailed(f"{self.server_name} answers: {problem[:500]}")

    def _open(self, path: str, body: bytes | None) -> Any:
        """Send a POST request, or a GET request if `body` is None, and return the open response."""
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.key}"}
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}/{path}", body, headers)
        return _OPENER_WITHOUT_PROXY.open(request, timeout=_TIMEOUT_SECONDS)


def _free_port() -> int:
    """Return a loopback port that nothing listens on at the moment."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _last_lines(output: str) -> str:
    """Return the last four lines of a program's output, cut to 800 characters, for an error message."""
    lines = output.strip().splitlines()
    return "\n".join(lines[-4:])[-800:]
