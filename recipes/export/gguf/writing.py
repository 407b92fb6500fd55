"""Writes a GGUF file tensor by tensor, and reads it back to check it."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy
import torch
import xxhash
from gguf import GGMLQuantizationType, LlamaFileType

from recipes.core.errors import RunError
from recipes.data.prompt_rules import PromptRules
from recipes.export.gguf.families import Family, NamedTensors, language_model_names
from recipes.export.gguf.vocabulary import GgufVocabulary
from recipes.export.lazy import LazyModel
from recipes.inference.conversation import Conversation
from recipes.inference.prompting import Prompter
from recipes.models.vocabulary import AddedTokens
from recipes.run_folder.finished_run import FinishedRun
from recipes.terminal.console import escape_control_characters
from recipes.terminal.progress import report_progress

GGUF_FILE = "model.gguf"
_TENSOR_TYPES = {
    torch.float32: GGMLQuantizationType.F32,
    torch.float16: GGMLQuantizationType.F16,
    torch.bfloat16: GGMLQuantizationType.BF16,
}
_FILE_TYPES = {
    torch.float32: LlamaFileType.ALL_F32,
    torch.float16: LlamaFileType.MOSTLY_F16,
    torch.bfloat16: LlamaFileType.MOSTLY_BF16,
}
_ALWAYS_FP32 = ("ffn_gate_inp.weight", "position_embd.weight")  # and every tensor of one dimension


class GgufWriter:
    """Tunewright's own writer of GGUF files, which needs only one part of the model in memory at a time."""

    def __init__(self, run: FinishedRun, config: Any, tokens: AddedTokens, *, sampling: bool) -> None:
        """Raise a `UserError` for a model or a tokenizer that this writer cannot describe, before any work is done."""
        self._run = run
        self._sampling = sampling
        self._family = Family(config)

        is_chat = not run.learnt_plain_text
        prompt, _ = Conversation(Prompter(tokens.tokenizer, PromptRules()), is_chat).prompt("Hello")
        self._vocabulary = GgufVocabulary(tokens, run.stop_token_ids, list(prompt), is_chat=is_chat)

    def write(self, merged: LazyModel, folder: Path, dtype: torch.dtype) -> None:
        """Write the merged model to model.gguf in `folder`. Raise a `RunError` if its tensors read back differently."""
        file = folder / GGUF_FILE
        digests = {}
        with closing(gguf.GGUFWriter(file, self._family.name)) as writer:
            self._add_metadata(writer, merged.model.config.get_text_config().vocab_size, dtype)
            for name, tensor in self._tensors(merged, dtype, shapes_only=True):
                writer.add_tensor_info(name, tensor.shape, numpy.float32, tensor.nbytes, _TENSOR_TYPES[tensor.dtype])
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()

            for name, tensor in self._tensors(merged, dtype, shapes_only=False):
                data = tensor.contiguous().view(torch.uint8).numpy()
                writer.write_tensor_data(data)
                digests[name] = xxhash.xxh3_128_hexdigest(data)
                del tensor, data  # before the next tensor is read

        report_progress("reading the GGUF file back")
        if _tensor_digests(file) != digests:
            raise RunError("the GGUF file does not hold the weights that were written, so it was not kept. Try again.")

    def _add_metadata(self, writer: gguf.GGUFWriter, vocab_size: int, dtype: torch.dtype) -> None:
        """Add the model's name, file type, default sampling, hyperparameters and tokenizer to the file's metadata."""
        # The base model's name stays in, since llama.cpp tells from it how some families' tokenizers treat white space.
        writer.add_name(f"{escape_control_characters(self._run.base_name)} tuned")
        writer.add_file_type(_FILE_TYPES[dtype])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        if not self._sampling:  # llama.cpp takes its defaults from the file
            writer.add_sampling_temp(0.0)
            writer.add_sampling_penalty_repeat(1.0)
        self._family.add_metadata(writer)
        self._vocabulary.add_metadata(writer, vocab_size)

    def _tensors(self, merged: LazyModel, dtype: torch.dtype, *, shapes_only: bool) -> NamedTensors:
        """Yield each tensor of the GGUF file with its name, in the file's order. Tied weights are yielded once.

        With `shapes_only`, no weights are read, and the tensors are on the meta device.
        """
        yield from self._family.rope_tensors(merged.model)
        text_names = language_model_names(merged.model)
        seen: set[int] = set()
        for number, (part, names) in enumerate(merged.parts.items()):
            weights = {}
            for name in names:
                weight = merged.weights[name]
                if name in text_names and id(weight) not in seen:
                    seen.add(id(weight))
                    weights[text_names[name]] = weight
            if not weights:  # a tower, or an output head that is tied to the embeddings
                continue

            if shapes_only:
                report_progress("writing the GGUF file", 0)
                for name, weight in weights.items():
                    yield from self._converted(name, weight.to("meta"), dtype)
            else:
                report_progress("writing the GGUF file", number / len(merged.parts))
                with merged.loaded(part, dtype):
                    for name, weight in weights.items():
                        yield from self._converted(name, weight.data, dtype)

    def _converted(self, name: str, weight: torch.Tensor, dtype: torch.dtype) -> NamedTensors:
        """Yield the GGUF tensors that one weight becomes, in `dtype` unless llama.cpp needs them in fp32."""
        for gguf_name, tensor in self._family.convert_weight(name, weight):
            if tensor.dim() == 1 or gguf_name.endswith(_ALWAYS_FP32):
                yield gguf_name, tensor.to(torch.float32)
            else:
                yield gguf_name, tensor.to(dtype)


def _tensor_digests(file: Path) -> dict[str, str]:
    """Return a hash of each tensor's bytes in a GGUF file, by the tensor's name.

    The bytes are read from the file and not through the reader's memory map, whose pages would pile up in memory.
    """
    locations = [(tensor.name, tensor.n_bytes, tensor.data_offset) for tensor in gguf.GGUFReader(file).tensors]
    digests = {}
    for name, size, offset in locations:
        digests[name] = xxhash.xxh3_128_hexdigest(numpy.fromfile(file, numpy.uint8, size, offset=offset))
    return digests
