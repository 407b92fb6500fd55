"""Ollama's Modelfile, whose syntax has no escapes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from recipes.export.gguf.writing import GGUF_FILE

# A quoted value ends where a line ends in three quotes. Elsewhere they are text.
_ENDS_THE_VALUE = re.compile(r'"""\s*[\r\n]')


def write_modelfile(folder: Path, stop_tokens: Sequence[str], system_prompt: str | None, template: str) -> None:
    lines = [f"FROM ./{GGUF_FILE}", f'TEMPLATE """{template}"""']
    lines += [f'PARAMETER stop """{token}"""' for token in stop_tokens if _can_hold(token)]
    if system_prompt and _can_hold(system_prompt):  # the template has it in any case, as its default
        lines.append(f'SYSTEM """{system_prompt}"""')
    (folder / "Modelfile").write_text("\n".join(lines) + "\n", encoding="utf-8", newline="")


def _can_hold(text: str) -> bool:
    """Ollama drops what is not printable, such as a no-break space."""
    return not _ENDS_THE_VALUE.search(text) and all(one.isprintable() or one in "\t\n" for one in text)
