"""How a finished run is asked, from what it recorded of its rows."""

from __future__ import annotations

import re
from dataclasses import replace

from recipes.core.answers import are_quantities
from recipes.core.config import Config
from recipes.data.formats.column_templates import ColumnTemplate
from recipes.data.prompt_rules import PromptRules, PromptTemplate
from recipes.run_folder.earlier_run import system_prompt_of
from recipes.run_folder.finished_run import FinishedRun

_NAMES_CLASSES = re.compile(r"label|class|categor|intent|topic|code|(?<![a-z])id(?![a-z])", re.IGNORECASE)


def prompt_rules_of(run: FinishedRun, command: Config | None = None) -> PromptRules:
    """The run's own, but for the `dataset.system_prompt` and `dataset.prompt` that a command gives for its rows."""
    rules = PromptRules(switches=run.template_options)
    if not run.learnt_plain_text:
        rules = replace(rules, system_prompt=system_prompt_of(run.record), template=_template_of(run))
    if command and "dataset.system_prompt" in command.given:
        rules = replace(rules, system_prompt=command.dataset.system_prompt)
    if command and "dataset.prompt" in command.given:
        rules = replace(rules, template=None)
    return rules


def classes_of(run: FinishedRun) -> list[str]:
    """The replies that the run learnt, if they are a closed set. A new row may need an amount that no row had.

    So numbers are classes only if they are whole, and either just two or from a column that is named as one of labels.
    """
    replies = list(map(str, run.record["run"].get("classes", ())))
    if not are_quantities(replies):
        return replies
    column = f"{run.dataset.completion} {run.dataset.columns.get('completion')}"
    are_whole = all(reply.removeprefix("-").isdecimal() for reply in replies)
    if are_whole and (len(replies) == 2 or _NAMES_CLASSES.search(column)):
        return replies
    return []


def prompt_of_several_columns(run: FinishedRun) -> str | None:
    """The run's `dataset.prompt`, if it has several fields. One message cannot fill those, so its writer must."""
    if run.dataset.prompt and len({name for name, _ in _parsed(run.dataset.prompt).fields}) > 1:
        return run.dataset.prompt
    return None


def _parsed(setting: str) -> ColumnTemplate[str]:
    """Without the rows, so only what looks like a column's name is a field."""
    return ColumnTemplate.parse(setting, find=str, is_column=lambda name: False)


def _template_of(run: FinishedRun) -> PromptTemplate | None:
    pieces = run.record["run"].get("prompt_pieces")
    if pieces is None and run.dataset.prompt:  # release 0.1.0 recorded only the setting
        return PromptTemplate.of(_parsed(run.dataset.prompt))
    if not pieces:
        return None
    return PromptTemplate(tuple(map(str, pieces)))
