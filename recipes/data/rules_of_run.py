"""How a finished run is asked, from what it recorded of its rows."""

from __future__ import annotations

import re
from dataclasses import replace

from recipes.answers.comparing import are_quantities
from recipes.core.config import Config
from recipes.data.prompt_rules import PromptRules, PromptTemplate, parse_prompt_setting
from recipes.run_folder.finished_run import FinishedRun
from recipes.run_folder.schema import RunRecord

_COLUMN_OF_LABELS = re.compile(r"label|class|categor|intent|topic|code|(?<![a-z])id(?![a-z])", re.IGNORECASE)
_MEASURE = re.compile(r"[$€£¥%]|[.,/]\d")


def prompt_rules_of(run: FinishedRun, command: Config | None = None) -> PromptRules:
    """Return the rules by which a run's prompts were built.

    A `dataset.system_prompt` or `dataset.prompt` that the `command` gives for its own rows replaces the run's.
    """
    rules = PromptRules(switches=run.template_options)
    if not run.learnt_plain_text:
        rules = replace(rules, system_prompt=run.record.system_prompt, template=template_of(run.record))
    if command and "dataset.system_prompt" in command.given:
        rules = replace(rules, system_prompt=command.dataset.system_prompt)
    if command and "dataset.prompt" in command.given:
        rules = replace(rules, template=None)
    return rules


def classes_of(run: FinishedRun) -> list[str]:
    """Return the replies that the run learnt if they are a closed set, and otherwise an empty list.

    A new row may need an amount that no row had. So replies such as `3` and `1 star` count as a closed set only if
    there are two of them, or their column has a name such as `label`. Prices, shares and decimal numbers never do.
    """
    replies = list(run.record.run.classes)
    if not are_quantities(replies):
        return replies
    if any(_MEASURE.search(reply) for reply in replies):
        return []

    column_names = f"{run.dataset.completion} {run.dataset.columns.get('completion')}"
    if len(replies) == 2 or _COLUMN_OF_LABELS.search(column_names):
        return replies
    return []


def prompt_of_several_columns(run: FinishedRun) -> str | None:
    """Return the run's `dataset.prompt` if it has several fields. The user must then write each prompt in full."""
    prompt = run.dataset.prompt
    if not prompt:
        return None
    field_names = {name for name, _ in parse_prompt_setting(prompt).fields}
    if len(field_names) > 1:
        return prompt
    return None


def template_of(record: RunRecord) -> PromptTemplate | None:
    """Return the `dataset.prompt` that a run's messages are put into, if it has one with a single field."""
    if record.run.prompt_pieces:
        return PromptTemplate(tuple(record.run.prompt_pieces))
    if record.run.unparsed_prompt:
        return PromptTemplate.of(parse_prompt_setting(record.run.unparsed_prompt))
    return None
