"""From a merged model to a GGUF file that has been tried: write or convert it, quantize it, and check it."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

from recipes.core.config import Precision
from recipes.core.errors import UserError
from recipes.data.examples import Chat
from recipes.export.gguf.families import ELSEWHERE
from recipes.export.gguf.go_template import GoTemplate, go_template
from recipes.export.gguf.llama_cpp_check import check_in_llama_cpp, expected_of
from recipes.export.gguf.modelfile import ollama_parameters, write_modelfile
from recipes.export.gguf.ollama_check import check_in_ollama
from recipes.export.gguf.samples import ASKED, Samples, held_out_samples
from recipes.export.gguf.writing import GGUF_FILE, GgufWriter
from recipes.export.lazy import LazyModel
from recipes.export.options import ExportOptions
from recipes.export.programs import CONVERTER
from recipes.inference.prompting import Prompter
from recipes.models.storage import dtype_of
from recipes.models.vocabulary import AddedTokens
from recipes.run_folder.finished_run import FinishedRun
from recipes.terminal.progress import report_progress


class GgufExport:
    def __init__(
        self, run: FinishedRun, order: ExportOptions, prompter: Prompter, config: Any, tokens: AddedTokens
    ) -> None:
        """Refuses what can be known to fail, before any work is done.

        `prompter` writes prompts as training did, and `tokens` has the template to export.
        """
        self._run, self._order, self._prompter, self._writer = run, order, prompter, None
        self._why_converted: str | None = None
        try:
            self._writer = GgufWriter(run, config, tokens, samples=order.samples)
        except UserError as refusal:
            if not order.programs.find(CONVERTER):
                raise
            self._why_converted = str(refusal).removesuffix(ELSEWHERE).strip()
        self._samples = held_out_samples(run, self._prompter) if order.checks else Samples([], [])

    def finish(self, merged: LazyModel, merged_folder: Path, folder: Path, precision: Precision) -> dict[str, Any]:
        """Uses the merged model up."""
        order, file, is_chat = self._order, folder / GGUF_FILE, not self._run.learnt_plain_text
        server, ollama = (order.programs.find(name) if order.checks else None for name in ("llama-server", "ollama"))
        expected = expected_of(merged, self._samples.rows) if server else []
        if self._writer:
            self._writer.write(merged, folder, dtype_of(precision))
        else:
            report_progress("converting it with llama.cpp")
            if not order.samples:
                _ask_converter_for_greedy(merged_folder / "generation_config.json")
            order.programs.convert(merged_folder, file, precision)
        shutil.rmtree(merged_folder)
        if order.quantize:
            report_progress(f"quantizing it to {order.quantize}")
            order.programs.quantize(file, order.quantize)

        facts: dict[str, Any] = {
            "quantize": order.quantize,
            "converted": not self._writer,
            "why_converted": self._why_converted,
            "llama_cpp": None,
            "ollama": None,
        }
        if server:
            kinds = {"is_chat": is_chat, "is_quantized": bool(order.quantize)}
            facts["llama_cpp"] = check_in_llama_cpp(server, file, self._prompter, self._samples, expected, **kinds)
        if not order.is_one_file:
            template = self._go_template() if is_chat else GoTemplate("{{ .Prompt }}")
            stops = self._prompter.tokenizer.convert_ids_to_tokens(self._run.stop_token_ids)
            parameters = ollama_parameters(self._run, samples=order.samples)
            write_modelfile(folder, stops, self._prompter.rules.system_prompt, template.text, parameters)
            facts["ollama"] = {"carries": template.has, "lacks": template.lacks, "prompts": None}
            if ollama and "plain chats" in template.has:
                facts["ollama"]["prompts"] = check_in_ollama(
                    ollama, folder, self._prompter, self._samples, template.has
                )
        return facts

    def _go_template(self) -> GoTemplate:
        tokenizer = self._prompter.tokenizer
        adds_bos = self._prompter.ids(Chat([ASKED]))[0] == tokenizer.bos_token_id == tokenizer.encode("a")[0]
        return go_template(self._prompter, without=tokenizer.bos_token if adds_bos else "")


def _ask_converter_for_greedy(generation_config: Path) -> None:
    """llama.cpp's converter reads the file's default sampling from there, and knows no `do_sample`."""
    settings = json.loads(generation_config.read_bytes()) | {"temperature": 0.0}
    generation_config.write_text(json.dumps(settings), encoding="utf-8")
