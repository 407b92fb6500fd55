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
from recipes.export.destination import check_free
from recipes.export.display import show_export
from recipes.export.options import ExportOptions
from recipes.export.programs import Programs
from recipes.export.push import check_push, push
from recipes.run_folder.failure import refuse_if_failed
from recipes.run_folder.finished_run import FinishedRun
from recipes.run_folder.opening import open_run
from recipes.terminal.console import say
from recipes.terminal.progress import busy

_OPTIONS: dict[str, Option] = RUN_OPTIONS | {"to": "", "format": ("auto", "safetensors", "gguf")}
_OPTIONS |= {"precision": "auto", "merge_into": ("auto", "dequantized", "original")}
_OPTIONS |= {"push": "", "private": ("true", "false"), "quantize": "", "llama_cpp": "", "check": ("true", "false")}
_OPTIONS |= {"sampling": ("false", "true"), "force": ("false", "true")}


def export(options: dict[str, str], overrides: list[str]) -> dict[str, Any]:
    run, is_private = open_run(options), options["private"] == "true"
    if options["force"] == "false":
        refuse_if_failed(run.folder, "exported")
    to, kind = _destination(run, options)
    if kind == "gguf" and run.learnt_images:
        raise UserError(
            "this run learnt from images, and a GGUF file would lack its vision tower. Export it as safetensors. "
            "Of that folder, llama.cpp's convert_hf_to_gguf.py makes the model, and with --mmproj the tower."
        )
    check_free(to)
    if options["merge_into"] == "dequantized" and not run.storage.quantizer.quantizes:
        raise UserError(f"the run in {run.folder} was not quantized, so leave merge_into= out.")
    if options["precision"] not in ("auto", "bf16", "fp16", "fp32"):
        fewer = "For fewer bits, use format=gguf quantize=q8_0, or q4_k_m."
        raise UserError(f"precision={options['precision']}: expected auto, bf16, fp16 or fp32. {fewer}")
    programs, quantize = (
        Programs(Path(expand_home(options["llama_cpp"])) if options["llama_cpp"] else None),
        options["quantize"].lower(),
    )
    if programs.llama_cpp and not programs.llama_cpp.is_dir():
        raise UserError(missing_path("llama_cpp", str(programs.llama_cpp)))
    if quantize:
        programs.check_quantization(quantize)
    if options["push"]:
        check_push(options["push"], private=is_private)

    precision = None if options["precision"] == "auto" else cast(Precision, options["precision"])
    dequantizes, checks = options["merge_into"] != "original", options["check"] == "true"
    order = ExportOptions(
        to, kind, precision, dequantizes, quantize or None, checks, options["sampling"] == "true", programs
    )
    with busy("getting ready"):
        from recipes.export.exporting import export_run

        facts = export_run(run, order)
    show_export(run, order, facts)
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
    if options["quantize"] and options["format"] == "safetensors":
        raise UserError("quantize= makes a GGUF file, but format=safetensors. Leave one of them out.")
    kind = "gguf" if is_one_file or options["format"] == "gguf" or options["quantize"] else "safetensors"
    name = "-".join(filter(None, ["gguf" if kind == "gguf" else "merged", options["quantize"].lower()]))
    return Path(expand_home(options["to"]) or run.exports_to / (f"{name}-{run.step}" if run.step else name)), kind


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that half an export is cleared away
    sys.exit(run_tool(export, __doc__, _OPTIONS, sys.argv[1:], overrides=()))
