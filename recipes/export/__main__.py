"""Merge a run into one model that any tool loads.

Usage: python -m recipes.export run=DIR [to=DIR] [format=gguf] [KEY=VALUE ...]

  run=DIR               or an adapter that plain PEFT made, as a folder or a hub id
  to=DIR                a new or empty folder, or a FILE.gguf; by default merged/ or gguf/ in the run's folder
  format=safetensors    or gguf, for llama.cpp and Ollama
  quantize=TYPE         a smaller GGUF file, by llama.cpp's names: q8_0, q4_k_m, ...
  llama_cpp=DIR         a checkout or a build of llama.cpp, if its programs are not on the PATH
  check=true            try a GGUF file in llama.cpp and Ollama, where they are installed
  precision=auto        the run's, or a finer one where that would lose the update; or bf16, fp16, fp32
  sampling=false        true keeps the base model's and the servers' own sampling, in place of greedy replies
  force=true            export a run that ended far worse than it began
  merge_into=auto       after a quantized run: the dequantized weights that it saw, or the original ones
  push=OWNER/NAME       also upload it to the Hugging Face hub
  private=true          or false, to publish it there
  checkpoint=best       or last, or a step; also of a run that has not finished
  base=DIR              where the base model is, if it has moved
  allow_code=true       for a model that brings code of its own
  json=true             print one JSON object

It needs no GPU, and little memory.
"""

from __future__ import annotations

import signal
import sys
from pathlib import Path
from typing import Any, cast

from recipes.cli.tool import RUN_OPTIONS, Option, run_tool
from recipes.core.config import Precision, expand_home
from recipes.core.errors import UserError, missing_path
from recipes.data.rules_of_run import schema_of
from recipes.export.destination import check_file_is_free, check_free
from recipes.export.display import show_export
from recipes.export.options import ExportOptions
from recipes.export.programs import Programs
from recipes.export.push import check_push, push
from recipes.run_folder.failure import refuse_if_failed
from recipes.run_folder.finished_run import FinishedRun
from recipes.run_folder.opening import open_run
from recipes.terminal.console import say
from recipes.terminal.progress import busy

_OPTIONS: dict[str, Option] = {
    **RUN_OPTIONS,
    "to": "",
    "format": ("auto", "safetensors", "gguf"),
    "precision": "auto",
    "merge_into": ("auto", "dequantized", "original"),
    "push": "",
    "private": ("true", "false"),
    "quantize": "",
    "llama_cpp": "",
    "check": ("true", "false"),
    "sampling": ("false", "true"),
    "force": ("false", "true"),
}


def export(options: dict[str, str], overrides: list[str]) -> dict[str, Any]:
    """Export the run that the command line names, upload it if `push=` asks, and return the command's JSON object."""
    run = open_run(options)
    if options["force"] == "false":
        refuse_if_failed(run.folder, "exported")
    export_options = _checked_options(run, options)
    files_beside = []
    if export_options.is_one_file and schema_of(run) is not None:
        check_file_is_free(export_options.schema_file)
        files_beside.append(export_options.schema_file)
    repo = options["push"]
    is_private = options["private"] == "true"
    if repo:
        check_push(repo, private=is_private)

    with busy("getting ready"):
        from recipes.export.exporting import export_run

        report = export_run(run, export_options)
    show_export(run, export_options, report)

    address = None
    if repo:
        with busy("uploading"):
            address = push(export_options.to, repo, private=is_private, files_beside=files_beside)
        if is_private:
            say(f"It is at {address}, and private.")
        else:
            say(f"It is at {address}")
    return {"run": str(run.folder.resolve()), "to": str(export_options.to.resolve()), **report, "pushed_to": address}


def _checked_options(run: FinishedRun, options: dict[str, str]) -> ExportOptions:
    """Turn the command line's text into `ExportOptions`. Raise a `UserError` for an export that cannot work."""
    file_format = _file_format(options)
    to = _destination(run, options, file_format)
    if file_format == "gguf" and run.learnt_images:
        raise UserError(
            "this run learnt from images, and a GGUF file would lack its vision tower. Export it as safetensors. "
            "From that folder, llama.cpp's convert_hf_to_gguf.py makes the model, and with --mmproj the tower."
        )
    check_free(to)
    if options["merge_into"] == "dequantized" and not run.storage.quantizer.quantizes:
        raise UserError(f"the run in {run.folder} was not quantized, so leave merge_into= out.")

    precision = _requested_precision(options["precision"])
    programs = _programs_in(options["llama_cpp"])
    quantize = options["quantize"].lower()
    if quantize:
        programs.check_quantization(quantize)
    return ExportOptions(
        to=to,
        format=file_format,
        precision=precision,
        dequantize=options["merge_into"] != "original",
        quantize=quantize or None,
        check=options["check"] == "true",
        sampling=options["sampling"] == "true",
        programs=programs,
    )


def _file_format(options: dict[str, str]) -> str:
    """Return "gguf" if `format=`, `quantize=` or the suffix of `to=` asks for it, and otherwise "safetensors"."""
    names_gguf_file = options["to"].lower().endswith(".gguf")
    if names_gguf_file and options["format"] == "safetensors":
        raise UserError(f"to={options['to']} names a GGUF file, but format=safetensors. Leave one of them out.")
    if options["quantize"] and options["format"] == "safetensors":
        raise UserError("quantize= makes a GGUF file, but format=safetensors. Leave one of them out.")
    if names_gguf_file or options["format"] == "gguf" or options["quantize"]:
        return "gguf"
    return "safetensors"


def _destination(run: FinishedRun, options: dict[str, str], file_format: str) -> Path:
    """Return the path in `to=`, or by default a folder of the run with a name such as merged or gguf-q8_0-500."""
    given = expand_home(options["to"])
    if given:
        return Path(given)

    name = "gguf" if file_format == "gguf" else "merged"
    if options["quantize"]:
        name += f"-{options['quantize'].lower()}"
    if run.step:
        name += f"-{run.step}"
    return run.exports_to / name


def _requested_precision(setting: str) -> Precision | None:
    """Return the precision that `precision=` names, or None for auto."""
    if setting == "auto":
        return None
    if setting not in ("bf16", "fp16", "fp32"):
        raise UserError(
            f"precision={setting}: expected auto, bf16, fp16 or fp32. "
            "For fewer bits, use format=gguf quantize=q8_0, or q4_k_m."
        )
    return cast(Precision, setting)


def _programs_in(llama_cpp: str) -> Programs:
    """Return the finder of llama.cpp's programs, which looks first in the folder that `llama_cpp=` names, if any."""
    if not llama_cpp:
        return Programs()
    folder = Path(expand_home(llama_cpp))
    if not folder.is_dir():
        raise UserError(missing_path("llama_cpp", str(folder)))
    return Programs(folder)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a half-written export is deleted
    sys.exit(run_tool(export, __doc__, _OPTIONS, sys.argv[1:], overrides=()))
