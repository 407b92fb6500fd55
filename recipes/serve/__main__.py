"""Offer a run's model through OpenAI's chat API.

Usage: python -m recipes.serve run=DIR [port=8000] [KEY=VALUE ...]

  run=DIR               or an adapter that plain PEFT made, as a folder or a hub id
  port=8000             0 takes any that is free
  host=127.0.0.1        any other than this machine's own needs a key
  api_key=KEY           which clients must then send; TUNEWRIGHT_API_KEY keeps it out of the list of processes
  classes=auto          false lets a run that learnt a closed set of labels answer freely
  schema=auto           a file with the JSON Schema for requests that send none; false frees a run that learnt JSON
  batch_size=auto       the most replies that are generated at once: what a GPU holds, or else 32
  queue=128             how many more requests may wait. Further ones get the status 429
  force=true            serve a run that ended far worse than it began
  devices=, precision=  as in training, but several devices share one model's layers
  checkpoint=best       or last, or a step; also of a run that has not finished
  base=DIR              where the base model or the earlier run is, if it has moved
  allow_code=true       for a model that brings code of its own
  json=true             print one JSON object, once it is ready

For heavy traffic on a GPU, export the run and serve that with vLLM.
"""

from __future__ import annotations

import importlib.util
import ipaddress
import os
import signal
import socket
import sys
from contextlib import suppress
from typing import Any

from recipes.cli.tool import CLASSES_OPTION, DEVICE_KEYS, RUN_OPTIONS, SCHEMA_OPTION, Option, number_or_auto, run_tool
from recipes.config.compose import compose
from recipes.config.recipes import DEFAULT_RECIPE
from recipes.core.errors import UserError
from recipes.inference.loading import load_models
from recipes.inference.schema_option import chosen_schema
from recipes.run_folder.failure import refuse_if_failed
from recipes.run_folder.folder import to_json
from recipes.run_folder.opening import open_run
from recipes.terminal.console import aside, say
from recipes.terminal.progress import busy

_OPTIONS: dict[str, Option] = {
    **RUN_OPTIONS,
    **CLASSES_OPTION,
    **SCHEMA_OPTION,
    "batch_size": "auto",
    "queue": 128,
    "port": 8000,
    "host": "127.0.0.1",
    "api_key": "",
    "force": ("false", "true"),
}
_REQUIRED_PACKAGES = ("starlette", "uvicorn")
_REAL_STDOUT = sys.stdout  # with json=true, `sys.stdout` is redirected while the command runs


def serve(options: dict[str, str], overrides: list[str]) -> dict[str, Any]:
    """Load the run's model and serve it until Ctrl-C or SIGTERM, and then exit the process with code 0."""
    run = open_run(options)
    config = compose(DEFAULT_RECIPE, overrides, names_data=True)
    if options["force"] == "false":
        refuse_if_failed(run.folder, "served")
    if not all(importlib.util.find_spec(package) for package in _REQUIRED_PACKAGES):
        raise UserError(f"serving needs the extra `serve`. Run `pip install {' '.join(_REQUIRED_PACKAGES)}`.")

    batch_size = number_or_auto(options, "batch_size")
    schema = chosen_schema(options["schema"], run)
    key = options["api_key"] or os.environ.get("TUNEWRIGHT_API_KEY", "")
    with _listening_socket(options["host"], int(options["port"]), has_key=bool(key)) as listener:
        with busy("loading the model"):
            models, notes = load_models(run, config, with_base=False, keeps_both=True)

            from recipes.serve.server import Server, ServerOptions

            takes_classes = options["classes"] == "auto"
            server = Server(run, models, ServerOptions(key, batch_size, int(options["queue"]), takes_classes, schema))
        for note in (*notes, *server.notes):
            aside(f"note: {note}")

        url = _base_url(listener)
        names = " or ".join(f'model="{name}"' for name in server.names)
        say(f"Serving at {url}. Ask for {names}. Ctrl-C stops it.", "bold")
        if options["json"] == "true":
            print(to_json({"url": url, "models": list(server.names)}), file=_REAL_STDOUT, flush=True)
        with suppress(KeyboardInterrupt):
            server.run(listener)
    raise SystemExit(0)


def _listening_socket(host: str, port: int, *, has_key: bool) -> socket.socket:
    """Return a socket that listens on that host and port. Without an API key, refuse any host but loopback.

    It is opened before the model loads, so that a busy port is reported at once. Clients wait until the model is ready.
    """
    if port > 65535:
        raise UserError(f"port={port}: expected a number up to 65535.")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError):
        raise UserError(f"host={host} is not an address. Use 127.0.0.1, or 0.0.0.0 for every network.") from None
    if not has_key and not ipaddress.ip_address(address[0]).is_loopback:
        raise UserError(f"host={host} would let others use the model. Add api_key=KEY, or set TUNEWRIGHT_API_KEY.")

    listener = socket.socket(family, proto=socket.IPPROTO_TCP)  # asyncio sends small writes at once only if so told
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind(address)
        listener.listen()
    except OSError as error:
        listener.close()
        raise UserError(
            f"cannot listen on {host}, port {port}: {error.strerror}. Name another port= or host=."
        ) from None
    return listener


def _base_url(listener: socket.socket) -> str:
    """Return the URL that an OpenAI client needs to reach the server on this socket."""
    host, port = listener.getsockname()[:2]
    if ":" in host:  # an IPv6 address
        host = f"[{host}]"
    return f"http://{host}:{port}/v1"


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(run_tool(serve, __doc__, _OPTIONS, sys.argv[1:], overrides=DEVICE_KEYS))
