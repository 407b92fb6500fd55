"""How a finished run is asked, from what it recorded of its rows."""

from __future__ import annotations

import re
from dataclasses import replace

from recipes.answers.comparing import are_quantities
from recipes.core.config import Config
from recipes.data.prompt_rules import PromptRules, PromptTemplate, parsed_without_rows
from recipes.run_folder.finished_run import FinishedRun
from recipes.run_folder.schema import RunRecord

_NAMES_CLASSES = re.compile(r"label|class|categor|intent|topic|code|(?<![a-z])id(?![a-z])", re.IGNORECASE)
_OF_A_MEASURE = re.compile(r"[$€£¥%]|[.,/]\d")


def prompt_rules_of(run: FinishedRun, command: Config | None = None) -> PromptRules:
    """The run's own, but for the `dataset.system_prompt` and `dataset.prompt` that a command gives for its rows."""
    rules = PromptRules(switches=run.template_options)
    if not run.learnt_plain_text:
        rules = replace(rules, system_prompt=run.record.system_prompt, template=template_of(run.record))
    if command and "dataset.system_prompt" in command.given:
        rules = replace(rules, system_prompt=command.dataset.system_prompt)
    if command and "dataset.prompt" in command.given:
        rules = replace(rules, template=None)
    return rules


def classes_of(run: FinishedRun) -> list[str]:
    """The replies that the run learnt, if they are a closed set. A new row may need an amount that no row had.

    So replies such as `3` and `1 star` are classes only if there are two, or their column is named as one of labels.
    Prices, shares and decimal numbers never are.
    """
    replies = list(run.record.run.classes)
    if not are_quantities(replies):
        return replies
    column = f"{run.dataset.completion} {run.dataset.columns.get('completion')}"
    are_measures = any(map(_OF_A_MEASURE.search, replies))
    if not are_measures and (len(replies) == 2 or _NAMES_CLASSES.search(column)):
        return replies
    return []


def prompt_of_several_columns(run: FinishedRun) -> str | None:
    """The run's `dataset.prompt`, if it has several fields. One message cannot fill those, so its writer must."""
    if run.dataset.prompt and len({name for name, _ in parsed_without_rows(run.dataset.prompt).fields}) > 1:
        return run.dataset.prompt
    return None


def template_of(record: RunRecord) -> PromptTemplate | None:
    """Return the `dataset.prompt` that a run's messages are put into, if it has one with a single field."""
    if record.run.prompt_pieces:
        return PromptTemplate(tuple(record.run.prompt_pieces))
    if record.run.unparsed_prompt:
        return PromptTemplate.of(parsed_without_rows(record.run.unparsed_prompt))
    return None
