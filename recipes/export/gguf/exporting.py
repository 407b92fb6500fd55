"""From a merged model to a tested GGUF file: write or convert it, quantize it, and check it."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

from recipes.core.config import Precision
from recipes.core.errors import UserError
from recipes.data.examples import Chat
from recipes.export.gguf.families import USE_THE_CONVERTER
from recipes.export.gguf.go_template import GoTemplate, go_template
from recipes.export.gguf.llama_cpp_check import check_in_llama_cpp, reference_scores
from recipes.export.gguf.modelfile import ollama_parameters, write_modelfile
from recipes.export.gguf.ollama_check import check_in_ollama
from recipes.export.gguf.samples import QUESTION, Samples, held_out_samples
from recipes.export.gguf.writing import GGUF_FILE, GgufWriter
from recipes.export.lazy import LazyModel
from recipes.export.options import ExportOptions
from recipes.export.programs import CONVERTER
from recipes.inference.prompting import Prompter
from recipes.models.storage import dtype_of
from recipes.models.vocabulary import AddedTokens
from recipes.run_folder.finished_run import FinishedRun
from recipes.terminal.console import warn
from recipes.terminal.progress import report_progress


class GgufExport:
    """The steps that `format=gguf` adds to an export."""

    def __init__(
        self, run: FinishedRun, options: ExportOptions, prompter: Prompter, config: Any, tokens: AddedTokens
    ) -> None:
        """Choose between our writer and llama.cpp's converter, and raise now for whatever is known to fail later.

        `prompter` writes prompts as training did, and the tokenizer in `tokens` has the chat template to export.
        """
        self._run = run
        self._options = options
        self._prompter = prompter
        self._writer: GgufWriter | None = None  # None if llama.cpp's converter writes the file
        self._why_converted: str | None = None
        try:
            self._writer = GgufWriter(run, config, tokens, sampling=options.sampling)
        except UserError as refusal:
            if not options.programs.find(CONVERTER):
                raise
            self._why_converted = str(refusal).removesuffix(USE_THE_CONVERTER).strip()
        if config.get_text_config() is not config:
            warn("the GGUF file holds the language model alone, so it takes only text, as the run did in training.")

        self._samples = Samples([], [])
        if options.check:
            self._samples = held_out_samples(run, prompter)

    def write_and_check(
        self, merged: LazyModel, merged_folder: Path, folder: Path, precision: Precision
    ) -> dict[str, Any]:
        """Write the GGUF file and its Modelfile to `folder`, try them, and return the fields for the export's report.

        `merged` is the safetensors model in `merged_folder`. That folder is deleted, which ends the use of `merged`.
        """
        options = self._options
        file = folder / GGUF_FILE
        llama_server = self._program_for_check("llama-server")
        references = []
        if llama_server:
            references = reference_scores(merged, self._samples.rows)

        if self._writer:
            self._writer.write(merged, folder, dtype_of(precision))
        else:
            report_progress("converting it with llama.cpp")
            if not options.sampling:
                _set_temperature_to_zero(merged_folder / "generation_config.json")
            options.programs.convert(merged_folder, file, precision)
        shutil.rmtree(merged_folder)
        if options.quantize:
            report_progress(f"quantizing it to {options.quantize}")
            options.programs.quantize(file, options.quantize)

        report: dict[str, Any] = {
            "quantize": options.quantize,
            "converted": not self._writer,
            "why_converted": self._why_converted,
            "llama_cpp": None,
            "ollama": None,
        }
        if llama_server:
            report["llama_cpp"] = check_in_llama_cpp(
                llama_server,
                file,
                self._prompter,
                self._samples,
                references,
                is_chat=not self._run.learnt_plain_text,
                is_quantized=bool(options.quantize),
            )
        if not options.is_one_file:
            report["ollama"] = self._write_and_check_modelfile(folder)
        return report

    def _program_for_check(self, name: str) -> str | None:
        """Return the path of a program to try the export in, or None if it is not installed or checks are off."""
        if not self._options.check:
            return None
        return self._options.programs.find(name)

    def _write_and_check_modelfile(self, folder: Path) -> dict[str, Any]:
        """Write the Modelfile, and try it if Ollama is installed. Return its features and how many prompts passed."""
        template = self._go_template()
        stop_tokens = self._prompter.tokenizer.convert_ids_to_tokens(self._run.stop_token_ids)
        parameters = ollama_parameters(self._run, sampling=self._options.sampling)
        write_modelfile(folder, stop_tokens, template.text, parameters)

        prompts_checked = None
        ollama = self._program_for_check("ollama")
        if ollama and "plain chats" in template.features:
            prompts_checked = check_in_ollama(ollama, folder, self._prompter, self._samples, template.features)
        return {"carries": template.features, "lacks": template.missing, "prompts": prompts_checked}

    def _go_template(self) -> GoTemplate:
        """Return the Modelfile's template. For a run on plain text, it passes the prompt on unchanged."""
        if self._run.learnt_plain_text:
            return GoTemplate("{{ .Prompt }}")
        tokenizer = self._prompter.tokenizer
        prompt_starts_with_bos = self._prompter.ids(Chat([QUESTION]))[0] == tokenizer.bos_token_id
        if prompt_starts_with_bos and tokenizer.encode("a")[0] == tokenizer.bos_token_id:  # Ollama then adds it too
            return go_template(self._prompter, added_bos=tokenizer.bos_token)
        return go_template(self._prompter, added_bos="")


def _set_temperature_to_zero(generation_config: Path) -> None:
    """Add a temperature of 0 to generation_config.json, so that llama.cpp's converter makes replies greedy by default.

    The converter takes the GGUF file's sampling settings from that file, but ignores `do_sample`.
    """
    settings = json.loads(generation_config.read_bytes())
    settings["temperature"] = 0.0
    generation_config.write_text(json.dumps(settings), encoding="utf-8")
