"""Writes the file tensor by tensor, and reads it back."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

import gguf
import numpy
import torch
import xxhash
from gguf import GGMLQuantizationType, LlamaFileType

from recipes.core.errors import RunError
from recipes.data.prompt_rules import PromptRules
from recipes.export.gguf.families import Family, Named
from recipes.export.gguf.vocabulary import GgufVocabulary
from recipes.export.lazy import LazyModel
from recipes.inference.conversation import Conversation
from recipes.inference.prompting import Prompter
from recipes.models.vocabulary import AddedTokens
from recipes.run_folder.finished_run import FinishedRun
from recipes.terminal.console import spelt_out
from recipes.terminal.progress import report_progress

GGUF_FILE = "model.gguf"
_TYPES = {
    torch.float32: (GGMLQuantizationType.F32, LlamaFileType.ALL_F32),
    torch.float16: (GGMLQuantizationType.F16, LlamaFileType.MOSTLY_F16),
    torch.bfloat16: (GGMLQuantizationType.BF16, LlamaFileType.MOSTLY_BF16),
}
_ALWAYS_FP32 = ("ffn_gate_inp.weight", "position_embd.weight")  # and all vectors


class GgufWriter:
    def __init__(self, run: FinishedRun, config: Any, tokens: AddedTokens, *, samples: bool) -> None:
        """Refuses a model that the file cannot describe, before any work is done."""
        self._run, self._tokenizer, self._family = run, tokens.tokenizer, Family(config)
        self._samples = samples
        prompt, _ = Conversation(Prompter(tokens.tokenizer, PromptRules()), not run.learnt_plain_text).prompt("Hello")
        self._vocabulary = GgufVocabulary(tokens, run.stop_token_ids, list(prompt), is_chat=not run.learnt_plain_text)

    def write(self, merged: LazyModel, folder: Path, dtype: torch.dtype) -> None:
        digests = {}
        with closing(gguf.GGUFWriter(folder / GGUF_FILE, self._family.name)) as writer:
            # llama.cpp knows some families' ways with white space by the name.
            writer.add_name(f"{spelt_out(self._run.base_name)} tuned")
            writer.add_file_type(_TYPES[dtype][1])
            writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
            if not self._samples:  # llama.cpp takes its defaults from the file
                writer.add_sampling_temp(0.0)
                writer.add_sampling_penalty_repeat(1.0)
            self._family.describe(writer)
            self._vocabulary.describe(writer, merged.model.config.vocab_size)
            for name, tensor in self._tensors(merged, dtype, shapes_only=True):
                writer.add_tensor_info(name, tensor.shape, numpy.float32, tensor.nbytes, _TYPES[tensor.dtype][0])
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, tensor in self._tensors(merged, dtype, shapes_only=False):
                data = tensor.contiguous().view(torch.uint8).numpy()
                writer.write_tensor_data(data)
                digests[name] = xxhash.xxh3_128_hexdigest(data)
                del tensor, data  # before the next is read
        report_progress("reading the GGUF file back")
        if dict(_read_back(folder / GGUF_FILE)) != digests:
            raise RunError("the GGUF file does not hold the weights that were written, so it was not kept. Try again.")

    def _tensors(self, merged: LazyModel, dtype: torch.dtype, *, shapes_only: bool) -> Named:
        yield from self._family.rope_tensors(merged.model)
        seen = set()
        for number, (part, names) in enumerate(merged.parts.items()):
            report_progress("writing the GGUF file", 0 if shapes_only else number / len(merged.parts))
            with nullcontext() if shapes_only else merged.loaded(part, dtype):
                for name in (name for name in names if id(merged.weights[name]) not in seen):
                    seen.add(id(weight := merged.weights[name]))
                    values = weight.to("meta") if shapes_only else weight.data
                    for renamed, tensor in self._family.tensors(name, values):
                        stays_fp32 = tensor.dim() == 1 or renamed.endswith(_ALWAYS_FP32)
                        yield renamed, tensor.to(torch.float32 if stays_fp32 else dtype)


def _read_back(file: Path) -> Iterator[tuple[str, str]]:
    """Not through the reader's map of the file, whose pages would pile up."""
    places = [(tensor.name, tensor.n_bytes, tensor.data_offset) for tensor in gguf.GGUFReader(file).tensors]
    for name, size, offset in places:
        yield name, xxhash.xxh3_128_hexdigest(numpy.fromfile(file, numpy.uint8, size, offset=offset))
