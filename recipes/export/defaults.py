"""Writes how the run is asked into the export's own files, so that any server asks it that way by default."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from recipes.data.prompt_rules import PromptRules, PromptTemplate
from recipes.data.tokenize.template import rewrite
from recipes.run_folder.finished_run import FinishedRun

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n", "\r": r"\r"})
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def write_rules_into_template(rules: PromptRules, tokenizer: PreTrainedTokenizerBase) -> None:
    """Open the chat template with lines that apply the run's switches, `dataset.prompt` and system message."""
    lines = [
        f"{{%- set {name} = {name} if {name} is defined else {_in_jinja(value)} -%}}"
        for name, value in rules.switches.items()
        if name.isidentifier()
    ]
    if rules.template:
        lines.append(_applying(rules.template))
    if rules.system_prompt:
        system = f"{{'role': 'system', 'content': {_in_jinja(rules.system_prompt)}}}"
        has_own = "messages[0]['role'] in ['system', 'developer']"
        lines.append(f"{{%- set messages = messages if {has_own} else [{system}] + messages -%}}")
    if lines and tokenizer.chat_template:
        rewrite(tokenizer, lambda source: "\n".join(lines).removesuffix("-%}") + "%}\n" + source)


def generation_config(run: FinishedRun, *, samples: bool) -> dict[str, Any]:
    """Greedy and without penalties, as the run is evaluated. With `samples`, the base model's settings instead."""
    config = {key: value for key, value in run.generation_config.items() if key != "_from_model_config"}
    if not samples:
        config = {key: config[key] for key in _TOKEN_IDS if key in config} | {"do_sample": False}
    return config | {"use_cache": True}


def _applying(template: PromptTemplate) -> str:
    values = {
        "OPENING": _in_jinja(template.opening),
        "ENDING": _in_jinja(template.endings[0]),
        "TRIMMED": _in_jinja(template.endings[-1]),
        "FILLED": " + text + ".join(map(_in_jinja, template.pieces)),
    }
    source = Path(__file__).with_name("prompt_template.jinja").read_text(encoding="utf-8").strip()
    return re.sub("|".join(values), lambda name: values[name[0]], source)  # in one pass, as a value may spell a name


def _in_jinja(value: object) -> str:
    """With only the escapes that llama.cpp's Jinja knows too."""
    if not isinstance(value, str):
        return json.dumps(value)
    return f'"{value.translate(_ESCAPES)}"'
