"""Merge a run into one model that any tool loads.

Usage: python -m recipes.export run=DIR [to=DIR] [format=gguf] [KEY=VALUE ...]

  run=DIR               or an adapter that plain PEFT made, as a folder or a hub id
  to=DIR                a new or empty folder, or a FILE.gguf; by default merged/ or gguf/ in the run's folder
  format=safetensors    or gguf, for llama.cpp and Ollama
  precision=auto        that of the run; or bf16, fp16, fp32
  merge_into=auto       after a quantized run: the dequantized weights that it saw, or the original ones
  push=OWNER/NAME       also upload it to the Hugging Face hub
  private=true          or false, to publish it there
  base=DIR              where the base model is, if it has moved
  allow_code=true       for a model that brings code of its own
  json=true             print one JSON object

For 4 or 8 bits, give the GGUF file to llama-quantize. It needs no GPU, and little memory.
"""

from __future__ import annotations

import shlex
import signal
import sys
from pathlib import Path
from typing import Any, cast

from rich.filesize import decimal

from recipes.cli.tool import RUN_OPTIONS, Option, run_tool
from recipes.core.config import Precision, expand_home
from recipes.core.errors import UserError
from recipes.export.destination import check_free
from recipes.export.push import check_push, push
from recipes.run_folder.finished_run import FinishedRun
from recipes.run_folder.opening import open_run
from recipes.terminal.console import say, warn
from recipes.terminal.progress import busy

_OPTIONS: dict[str, Option] = RUN_OPTIONS | {"to": "", "format": ("auto", "safetensors", "gguf")}
_OPTIONS |= {"precision": "auto", "merge_into": ("auto", "dequantized", "original")}
_OPTIONS |= {"push": "", "private": ("true", "false")}
_MOSTLY = 0.9


def export(options: dict[str, str], overrides: list[str]) -> dict[str, Any]:
    run, is_private = open_run(options), options["private"] == "true"
    to, kind = _destination(run, options)
    check_free(to)
    if options["merge_into"] == "dequantized" and not run.storage.quantizer.quantizes:
        raise UserError(f"the run in {run.folder} was not quantized, so leave merge_into= out.")
    if options["precision"] not in ("auto", "bf16", "fp16", "fp32"):
        fewer = "For fewer bits, export with format=gguf and give that file to llama-quantize."
        raise UserError(f"precision={options['precision']}: expected auto, bf16, fp16 or fp32. {fewer}")
    if options["push"]:
        check_push(options["push"], private=is_private)

    precision = run.precision.replace("fp8", "bf16") if options["precision"] == "auto" else options["precision"]
    with busy("getting ready"):
        from recipes.export.exporting import Order, export_run

        facts = export_run(run, Order(to, kind, cast(Precision, precision), options["merge_into"] != "original"))
    _show(run, to, facts)
    address = None
    if options["push"]:
        with busy("uploading"):
            address = push(to, options["push"], private=is_private)
        say(f"It is at {address}" + ", and private." * is_private)
    return {"run": str(run.folder.resolve()), "to": str(to.resolve()), **facts, "pushed_to": address}


def _destination(run: FinishedRun, options: dict[str, str]) -> tuple[Path, str]:
    is_one_file = options["to"].lower().endswith(".gguf")
    if is_one_file and options["format"] == "safetensors":
        raise UserError(f"to={options['to']} names a GGUF file, but format=safetensors. Leave one of them out.")
    kind = "gguf" if is_one_file or options["format"] == "gguf" else "safetensors"
    return Path(expand_home(options["to"]) or run.exports_to / ("gguf" if kind == "gguf" else "merged")), kind


def _show(run: FinishedRun, to: Path, facts: dict[str, Any]) -> None:
    size = sum(file.stat().st_size for file in (to.iterdir() if to.is_dir() else [to]))
    into = f", merged into the {facts['merged_into']} weights" if facts["merged_into"] else ""
    say(f"The model is in {to}: {decimal(size)} in {facts['precision']}{into}.", "bold")
    against = "the adapter's on those weights" if facts["merged_into"] == "original" else "the run's"
    error, limit = (f"{100 * facts[name]:.3g}%" for name in ("logit_error", "logit_tolerance"))
    say(f"Checked: its logits on a test prompt are {error} off {against}; {facts['precision']} is allowed {limit}.")
    if facts["share_kept"] is not None and facts["share_kept"] < _MOSTLY:
        warn(
            f"the adapter's changes are so small that {facts['precision']} keeps only {facts['share_kept']:.0%} of "
            f"them. precision={'fp16 keeps more, and fp32' if facts['precision'] == 'bf16' else 'fp32 keeps'} all."
        )
    if run.plugins:
        warn(f"its plugins were not run, so whatever they did to the model is missing: {', '.join(run.plugins)}")
    if run.dataset.system_prompt:
        say(f"It was trained with a system prompt, so serve it with that: {run.dataset.system_prompt}")
    for name, value in run.template_options.items():
        say(f"Pass {name}={value} to its chat template.")
    if facts["format"] == "gguf":
        say("  " + shlex.join(["llama-cli", "--model", str(to / "model.gguf" if to.is_dir() else to)]), "cyan")
        if to.is_dir():
            say("  " + shlex.join(["ollama", "create", "my-model", "--file", str(to / "Modelfile")]), "cyan")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that half an export is cleared away
    sys.exit(run_tool(export, __doc__, _OPTIONS, sys.argv[1:], overrides=()))
