"""llama.cpp's and Ollama's programs, where the user has them."""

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

Post = Callable[..., Any]  # takes a path, and the fields of a JSON body
CONVERTER = "convert_hf_to_gguf.py"
GET_LLAMA_CPP = (
    "Get it by `brew install llama.cpp` or `conda install -c conda-forge llama.cpp`, "
    "or name the folder of your own build with llama_cpp=DIR."
)
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_SECONDS = 900  # to load a model, or to answer


@dataclass(frozen=True)
class Programs:
    llama_cpp: Path | None = None  # a checkout or a build, which comes before the PATH

    def find(self, name: str) -> str | None:
        own = [str(self.llama_cpp / part) for part in ("", "bin", "build/bin")] if self.llama_cpp else []
        folders = [*own, *os.get_exec_path(), f"{sys.prefix}/llama.cpp/bin"]  # `make test-all` puts it there
        return shutil.which(name, os.F_OK if name == CONVERTER else os.X_OK, os.pathsep.join(folders))

    def check_quantization(self, kind: str) -> None:
        if (program := self.find("llama-quantize")) is None:
            raise UserError(
                f"quantize={kind} needs llama.cpp's llama-quantize, which is not on the PATH. {GET_LLAMA_CPP}"
            )
        usage = subprocess.run([program, "--help"], capture_output=True, text=True, errors="replace", check=False)
        known = [name.lower() for name in re.findall(r"^\s*\d+\s+or\s+(\w+)", usage.stdout, re.MULTILINE)]
        if kind not in known:
            hint = f"{did_you_mean(kind, known)} It has {', '.join(known)}." if known else f" {usage.stderr[-300:]}"
            raise UserError(f"quantize={kind} is not a type of {program}.{hint}")

    def quantize(self, file: Path, kind: str) -> None:
        """In place."""
        whole = file.rename(file.with_suffix(".whole"))
        run_program([self.find("llama-quantize"), whole, file, kind.upper()], "Try quantize=q8_0.")
        whole.unlink()

    def convert(self, folder: Path, file: Path, precision: str) -> None:
        arguments = [self.find(CONVERTER), folder, "--outfile", file, "--outtype", precision.replace("fp", "f")]
        run_program(
            [sys.executable, *arguments], "It needs its own requirements, and a llama.cpp that has this family."
        )


def run_program(arguments: Sequence[object], fix: str, environment: Mapping[str, str] | None = None) -> None:
    words = list(map(str, arguments))
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", env=environment, check=False)
    if done.returncode:
        name = Path(words[words[0] == sys.executable]).name
        raise RunError(f"{name} failed, so nothing was kept. {fix}\n{_last_lines(done.stdout + done.stderr)}")


@contextmanager
def serving(command: Callable[[int, str], tuple[Sequence[object], Mapping[str, str]]], probe: str) -> Iterator[Post]:
    """A server on loopback, for as long as a check takes. `command` gives its arguments and variables."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port, key = free.getsockname()[1], secrets.token_hex()
    arguments, variables = command(port, key)
    name = Path(str(arguments[0])).name

    def request(path: str, body: bytes | None) -> Any:
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
        return _DIRECT.open(urllib.request.Request(f"http://127.0.0.1:{port}/{path}", body, headers), timeout=_SECONDS)

    def post(path: str, **body: Any) -> Any:
        try:
            with request(path, json.dumps(body).encode()) as response:
                return json.load(response)
        except OSError as error:
            said = error.read().decode(errors="replace") if isinstance(error, urllib.error.HTTPError) else str(error)
            raise CheckFailed(f"{name} answers: {said[:500]}") from None

    with tempfile.TemporaryFile("w+", errors="replace") as log:
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("LLAMA_", "OLLAMA_"))}
        server = subprocess.Popen(list(map(str, arguments)), stdout=log, stderr=log, env=environment | dict(variables))
        try:
            deadline = time.monotonic() + _SECONDS
            while not _answers(lambda: request(probe, None)):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise CheckFailed(f"{name} does not start:\n{_last_lines(log.read())}")
                time.sleep(0.05)
            yield post
        finally:
            server.terminate()  # which lets Ollama end its runner
            with suppress(subprocess.TimeoutExpired):
                server.wait(10)
            server.kill()
            server.wait()


class CheckFailed(RunError):
    def __str__(self) -> str:
        return f"the export failed its check, so it was not kept: {self.args[0]}\nAdd check=false to keep it even so."


def _answers(ask: Callable[[], Any]) -> bool:
    with suppress(OSError), ask():
        return True
    return False


def _last_lines(output: str) -> str:
    return "\n".join(output.strip().splitlines()[-4:])[-800:]
