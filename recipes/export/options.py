"""What an export is to be."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from recipes.core.config import Precision
from recipes.export.programs import Programs


@dataclass(frozen=True)
class ExportOptions:
    to: Path
    format: str
    precision: Precision | None  # None is the run's, or a finer one where that would lose the update
    dequantizes: bool
    quantize: str | None = None  # one of llama.cpp's types
    checks: bool = True  # in the programs that will run it
    samples: bool = False  # by default, as the base model's publisher has it
    programs: Programs = Programs()  # noqa: RUF009

    @property
    def is_one_file(self) -> bool:
        return self.to.suffix.lower() == ".gguf" and not self.to.is_dir()
