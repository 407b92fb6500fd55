"""Ollama's Modelfile, whose syntax has no escapes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from recipes.export.gguf.writing import GGUF_FILE
from recipes.terminal.console import warn

# A quoted value ends where a line ends in three quotes. Elsewhere they are text.
_ENDS_THE_VALUE = re.compile(r'"""\s*[\r\n]')
_INSTEAD = "Send it with each request instead."


def write_modelfile(folder: Path, stop_tokens: Sequence[str], system_prompt: str | None) -> None:
    lines = [f"FROM ./{GGUF_FILE}"]
    values = [("PARAMETER stop", f"the stop token {token}", token) for token in stop_tokens]
    for instruction, name, text in (*values, ("SYSTEM", "the system prompt", system_prompt or "")):
        kept = "".join(character for character in text if character.isprintable() or character in "\t\r\n")
        if _ENDS_THE_VALUE.search(kept):
            warn(f'a Modelfile cannot hold {name}, since a line of it ends in """. {_INSTEAD}')
            continue
        if dropped := sorted(set(text) - set(kept)):
            codes = ", ".join(f"U+{ord(character):04X}" for character in dropped)
            warn(f"Ollama does not read {codes} from a Modelfile, so {name} lacks that there. {_INSTEAD}")
        lines += [f'{instruction} """{kept}"""'] * bool(kept)
    (folder / "Modelfile").write_text("\n".join(lines) + "\n", encoding="utf-8", newline="")
