"""The Jinja lines that open an export's chat template, so that any server applies the run's `PromptRules`."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING

from recipes.data.prompt_rules import PromptRules, PromptTemplate
from recipes.data.tokenize.template import rewrite_template

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n", "\r": r"\r"})
_PREAMBLE_FILE = Path(__file__).with_name("preamble.jinja")
_DEVELOPER_FILE = Path(__file__).with_name("developer.jinja")


def write_rules_into_template(rules: PromptRules, tokenizer: PreTrainedTokenizerBase) -> None:
    """Open the chat template with lines that apply the run's `dataset.prompt`, switches and system message.

    They also make a `developer` message a system message. vLLM leaves that to any template that names the role.
    """
    lines = []
    if rules.template:
        remove_prompt_from_template(tokenizer)
        lines.append(_lines_that_apply(rules.template))
    lines.append(_DEVELOPER_FILE.read_text(encoding="utf-8").strip())
    for name, value in rules.switches.items():
        if name.isidentifier():
            lines.append(f"{{%- set {name} = {name} if {name} is defined else {_jinja_literal(value)} -%}}")
    if rules.system_prompt:
        system = f"{{'role': 'system', 'content': {_jinja_literal(rules.system_prompt)}}}"
        has_own = "messages[0]['role'] == 'system'"
        lines.append(f"{{%- set messages = messages if {has_own} else [{system}] + messages -%}}")
    open_template_with(lines, tokenizer)


def open_template_with(lines: list[str], tokenizer: PreTrainedTokenizerBase) -> None:
    """Put lines of Jinja before the chat template. Each must write nothing, and end in `-%}`."""
    if lines and tokenizer.chat_template:
        # The last tag loses its dash, which would strip any white space that the template itself begins with.
        preamble = "\n".join(lines).removesuffix("-%}") + "%}\n"
        rewrite_template(tokenizer, lambda source: preamble + source)


def remove_prompt_from_template(tokenizer: PreTrainedTokenizerBase) -> None:
    """Take out the lines that apply an exported run's `dataset.prompt`, if the chat template has them."""
    lines = _PREAMBLE_FILE.read_text(encoding="utf-8").splitlines()
    first_line = re.escape(lines[0])
    last_line = re.escape(lines[-1].removesuffix("-%}")) + r"-?%\}"  # its closing tag may have lost the dash
    preamble = re.compile(rf"{first_line}.*?\n{last_line}\n", re.DOTALL)
    if tokenizer.chat_template:
        rewrite_template(tokenizer, lambda source: preamble.sub("", source))


def _lines_that_apply(template: PromptTemplate) -> str:
    """Return the Jinja that puts each of the user's messages into `template`: preamble.jinja with its blanks filled."""
    values = {
        "OPENING": _jinja_literal(template.opening),
        "ENDING": _jinja_literal(template.endings[0]),
        "TRIMMED": _jinja_literal(template.endings[-1]),
        "FILLED": " + text + ".join(map(_jinja_literal, template.pieces)),
    }
    source = _PREAMBLE_FILE.read_text(encoding="utf-8").strip()
    # All blanks are filled in one pass, since a value may spell the name of another blank.
    return re.sub("|".join(values), lambda match: values[match[0]], source)


def _jinja_literal(value: object) -> str:
    """Return a value as a Jinja literal. A string gets only the escapes that llama.cpp's Jinja knows too."""
    if not isinstance(value, str):
        return json.dumps(value)
    return f'"{value.translate(_ESCAPES)}"'
