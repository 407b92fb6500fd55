"""Keeps the variables that llama.cpp sets by itself from changing the prompts of a GGUF file's chat template.

llama.cpp gives every template today's date, and `enable_thinking=true` if the model can think. Ollama 0.30 and later
may render through llama.cpp, and ask for thinking too. A template cannot tell those values from a caller's own.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from recipes.data.examples import Chat
from recipes.data.tokenize.preamble import open_template_with
from recipes.data.tokenize.template import QUESTION
from recipes.inference.prompting import Prompter

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_DATE_VARIABLES = ("date_string", "datetime")
# No server sets `force_thinking`, so it is always a caller's wish.
_THINKING_OFF_UNLESS_FORCED = (
    "{%- set enable_thinking = true if force_thinking is defined and force_thinking else false -%}"
)


def ignore_server_variables(prompter: Prompter, tokenizer: PreTrainedTokenizerBase) -> None:
    """Open the tokenizer's chat template with lines that give llama.cpp's variables the values of training.

    `prompter` writes prompts as training did.
    """
    lines = []
    for name in _DATE_VARIABLES:
        if re.search(rf"\b{name}\b", tokenizer.get_chat_template()):
            lines.append(f"{{%- set {name} = undefined_as_in_training -%}}")
    if "enable_thinking" in prompter.template.thinking.off and has_thinking_off(prompter):
        lines.append(_THINKING_OFF_UNLESS_FORCED)
    open_template_with(lines, tokenizer)


def has_thinking_off(prompter: Prompter) -> bool:
    """Return whether the run is asked with its thinking switch off, by its own setting or by the template's default."""
    thinking = prompter.template.thinking
    if not thinking.off:
        return False
    if thinking.off == prompter.rules.switches:
        return True
    return prompter.text(Chat([QUESTION])) != prompter.text(Chat([QUESTION], options=dict(thinking.on)))
