"""Ollama's Modelfile, whose syntax has no escapes."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from recipes.export.gguf.writing import GGUF_FILE
from recipes.run_folder.finished_run import FinishedRun

# Ollama's OpenAI route gives a request without a temperature that of 1, over the Modelfile's. It leaves top_k alone.
_GREEDY = {"temperature": 0, "top_k": 1, "repeat_penalty": 1}
_OLLAMAS_CONTEXT = 4096  # tokens by default, beyond which it drops the start of a prompt
# A quoted value ends where a line ends in three quotes. Elsewhere they are text.
_ENDS_THE_VALUE = re.compile(r'"""\s*[\r\n]')


def ollama_parameters(run: FinishedRun, *, samples: bool) -> dict[str, int]:
    """Those that make a request without options decode as `evaluate` does, and see as long a row as training did."""
    parameters = {} if samples else dict(_GREEDY)
    if isinstance(run.dataset.max_length, int) and run.dataset.max_length > _OLLAMAS_CONTEXT:
        parameters["num_ctx"] = run.dataset.max_length
    return parameters


def write_modelfile(
    folder: Path, stop_tokens: Sequence[str], system_prompt: str | None, template: str, parameters: Mapping[str, int]
) -> None:
    lines = [f"FROM ./{GGUF_FILE}", f'TEMPLATE """{template}"""']
    lines += [f'PARAMETER stop """{token}"""' for token in stop_tokens if _can_hold(token)]
    lines += [f"PARAMETER {name} {value}" for name, value in parameters.items()]
    if system_prompt and _can_hold(system_prompt):  # the template has it in any case, as its default
        lines.append(f'SYSTEM """{system_prompt}"""')
    (folder / "Modelfile").write_text("\n".join(lines) + "\n", encoding="utf-8", newline="")


def _can_hold(text: str) -> bool:
    """Ollama drops what is not printable, such as a no-break space."""
    return not _ENDS_THE_VALUE.search(text) and all(one.isprintable() or one in "\t\n" for one in text)
