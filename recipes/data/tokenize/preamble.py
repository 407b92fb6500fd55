"""The lines that open an export's chat template, so that any server applies the run's `PromptRules`."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING

from recipes.data.prompt_rules import PromptRules, PromptTemplate
from recipes.data.tokenize.template import rewrite

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n", "\r": r"\r"})
_SOURCE = Path(__file__).with_name("preamble.jinja")


def write_rules_into_template(rules: PromptRules, tokenizer: PreTrainedTokenizerBase) -> None:
    """Open the chat template with lines that apply the run's `dataset.prompt`, switches and system message."""
    lines = []
    if rules.template:
        remove_prompt_from_template(tokenizer)
        lines.append(_applying(rules.template))
    for name, value in rules.switches.items():
        if name.isidentifier():
            lines.append(f"{{%- set {name} = {name} if {name} is defined else {_in_jinja(value)} -%}}")
    if rules.system_prompt:
        system = f"{{'role': 'system', 'content': {_in_jinja(rules.system_prompt)}}}"
        has_own = "messages[0]['role'] in ['system', 'developer']"
        lines.append(f"{{%- set messages = messages if {has_own} else [{system}] + messages -%}}")
    if lines and tokenizer.chat_template:
        rewrite(tokenizer, lambda source: "\n".join(lines).removesuffix("-%}") + "%}\n" + source)


def remove_prompt_from_template(tokenizer: PreTrainedTokenizerBase) -> None:
    """Take out the lines that apply an exported run's `dataset.prompt`, if the chat template has them."""
    first, *_, last = _SOURCE.read_text(encoding="utf-8").splitlines()
    lines = re.compile(rf"{re.escape(first)}.*?\n{re.escape(last.removesuffix('-%}'))}-?%\}}\n", re.DOTALL)
    if tokenizer.chat_template:
        rewrite(tokenizer, lambda source: lines.sub("", source))


def _applying(template: PromptTemplate) -> str:
    values = {
        "OPENING": _in_jinja(template.opening),
        "ENDING": _in_jinja(template.endings[0]),
        "TRIMMED": _in_jinja(template.endings[-1]),
        "FILLED": " + text + ".join(map(_in_jinja, template.pieces)),
    }
    source = _SOURCE.read_text(encoding="utf-8").strip()
    return re.sub("|".join(values), lambda name: values[name[0]], source)  # in one pass, as a value may spell a name


def _in_jinja(value: object) -> str:
    """With only the escapes that llama.cpp's Jinja knows too."""
    if not isinstance(value, str):
        return json.dumps(value)
    return f'"{value.translate(_ESCAPES)}"'
