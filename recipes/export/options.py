"""The settings of one export."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from recipes.core.config import Precision
from recipes.export.programs import Programs

SCHEMA_FILE = "schema.json"


@dataclass(frozen=True)
class ExportOptions:
    """The options of the `export` command, parsed and checked."""

    to: Path
    format: str  # "safetensors" or "gguf"
    precision: Precision | None  # None is the run's precision, or a finer one if the run's would lose the update
    dequantize: bool  # after a quantized run, merge into the dequantized weights rather than the original ones
    quantize: str | None = None  # one of llama.cpp's types, such as q8_0
    check: bool = True  # try a GGUF file in llama.cpp and Ollama
    sampling: bool = False  # keep the publisher's sampling settings, rather than make replies greedy by default
    programs: Programs = Programs()  # noqa: RUF009

    @property
    def is_one_file(self) -> bool:
        """Whether `to` names a single GGUF file rather than a folder."""
        return self.to.suffix.lower() == ".gguf" and not self.to.is_dir()

    @property
    def schema_file(self) -> Path:
        """Where the JSON Schema of the run's replies goes: into the export's folder, or beside its single file."""
        if self.is_one_file:
            return self.to.with_suffix(f".{SCHEMA_FILE}")
        return self.to / SCHEMA_FILE
