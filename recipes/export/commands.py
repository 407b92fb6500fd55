"""The shell commands that serve an export and ask it for JSON. The terminal and the model card show the same ones."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from recipes.run_folder.finished_run import FinishedRun

_LOOPBACK = "127.0.0.1"
# vLLM's own process group would listen on the host's address, and vLLM would send usage statistics.
_VLLM_VARIABLES = ("GLOO_SOCKET_IFNAME=lo", "VLLM_NO_USAGE_STATS=1")
_OLLAMA_MODEL = "my-model"
_MESSAGES = [{"role": "user", "content": "YOUR PROMPT"}]
_SCHEMA_PLACE = "SchemaGoesHere"
VLLM_PORT = 8000
LLAMA_SERVER_PORT = 8080
OLLAMA_PORT = 11434


def vllm_command(model: str, run: FinishedRun, report: Mapping[str, Any], *, sampling: bool) -> str:
    """Return the command that serves an export with vLLM, to this machine only. `report` comes from `export_run`."""
    words = [*_VLLM_VARIABLES, "vllm", "serve", model]
    if not sampling:  # vLLM samples, whatever `do_sample` says
        words += ["--override-generation-config", '{"temperature": 0}']
    words += ["--host", _LOOPBACK]
    if report["precision"] == "fp32" and report["precision_reason"]:  # vLLM would round the weights to 16 bits
        words += ["--dtype", "float32"]
    if run.model.trust_remote_code:
        words.append("--trust-remote-code")
    if not run.learnt_images:  # vLLM's guess misreads the lines for `dataset.prompt`, and gives the template lists
        words += ["--chat-template-content-format", "string"]

    parsers = report["vllm"]
    if parsers["tool_call_parser"]:
        words += ["--enable-auto-tool-choice", "--tool-call-parser", parsers["tool_call_parser"]]
    if parsers["reasoning_parser"]:
        words += ["--reasoning-parser", parsers["reasoning_parser"]]
    if parsers["thinking_switch"]:
        words += ["--default-chat-template-kwargs", json.dumps(parsers["thinking_switch"])]
    return shlex.join(words)


def gguf_commands(gguf_file: Path, modelfile: Path | None) -> list[str]:
    """Return the commands that chat with a GGUF file, serve it to this machine only, and load it into Ollama."""
    commands = [
        ["llama-cli", "--model", str(gguf_file)],
        ["llama-server", "--model", str(gguf_file), "--jinja", "--host", _LOOPBACK],
    ]
    if modelfile:
        commands.append(["ollama", "create", _OLLAMA_MODEL, "--file", str(modelfile)])
    return [shlex.join(words) for words in commands]


def openai_request(schema_file: Path, port: int) -> str:
    """Return the command that asks vLLM or llama-server for a reply that fits the schema in a file."""
    response_format = {"type": "json_schema", "json_schema": {"name": "reply", "schema": _SCHEMA_PLACE}}
    body = {"messages": _MESSAGES, "response_format": response_format}
    return _curl(f"http://{_LOOPBACK}:{port}/v1/chat/completions", body, schema_file)


def ollama_request(schema_file: Path) -> str:
    """Return the command that asks Ollama for a reply that fits the schema in a file."""
    body = {"model": _OLLAMA_MODEL, "messages": _MESSAGES, "stream": False, "format": _SCHEMA_PLACE}
    return _curl(f"http://{_LOOPBACK}:{OLLAMA_PORT}/api/chat", body, schema_file)


def _curl(url: str, body: Mapping[str, Any], schema_file: Path) -> str:
    """Return a command that posts `body`, in which the shell puts the file's content at the schema's place."""
    before, after = json.dumps(body).split(f'"{_SCHEMA_PLACE}"')
    content_of_file = f'"$(cat {shlex.quote(str(schema_file))})"'
    data = shlex.quote(before) + content_of_file + shlex.quote(after)
    return f"curl {url} --header 'Content-Type: application/json' --data {data}"
