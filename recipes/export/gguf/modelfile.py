"""Writes Ollama's Modelfile, whose syntax has no escapes."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from recipes.export.gguf.writing import GGUF_FILE
from recipes.run_folder.finished_run import FinishedRun

# Ollama's OpenAI route uses a temperature of 1 if a request has none, whatever the Modelfile says. It keeps top_k.
_GREEDY = {"temperature": 0, "top_k": 1, "repeat_penalty": 1}
_DEFAULT_CONTEXT = 4096  # in tokens. Ollama drops the start of a longer prompt
# A quoted value ends where a line ends in three quotes. Elsewhere three quotes are text.
_END_OF_QUOTED_VALUE = re.compile(r'"""\s*[\r\n]')


def ollama_parameters(run: FinishedRun, *, sampling: bool) -> dict[str, int]:
    """Return the Modelfile's parameters: greedy decoding unless `sampling`, and room for rows as long as training's."""
    parameters = {}
    if not sampling:
        parameters.update(_GREEDY)
    if isinstance(run.dataset.max_length, int) and run.dataset.max_length > _DEFAULT_CONTEXT:
        parameters["num_ctx"] = run.dataset.max_length
    return parameters


def write_modelfile(folder: Path, stop_tokens: Sequence[str], template: str, parameters: Mapping[str, int]) -> None:
    """Write the Modelfile for the GGUF file in `folder`. Leave out any value that its syntax cannot hold.

    The run's system prompt is in the template. Ollama would put a SYSTEM line even before a developer message.
    """
    lines = [f"FROM ./{GGUF_FILE}", f'TEMPLATE """{template}"""']
    for token in stop_tokens:
        if _can_be_quoted(token):
            lines.append(f'PARAMETER stop """{token}"""')
    for name, value in parameters.items():
        lines.append(f"PARAMETER {name} {value}")
    (folder / "Modelfile").write_text("\n".join(lines) + "\n", encoding="utf-8", newline="")


def _can_be_quoted(text: str) -> bool:
    """Return whether Ollama reads the text back unchanged from between triple quotes.

    Ollama drops characters that are not printable, such as a no-break space.
    """
    if _END_OF_QUOTED_VALUE.search(text):
        return False
    return all(character.isprintable() or character in "\t\n" for character in text)
