"""How a finished run is asked, from what it recorded of its rows, and how a later stage takes over its prompt."""

from __future__ import annotations

import json
import re
from dataclasses import replace
from typing import Any

from recipes.answers.comparing import are_quantities
from recipes.core.config import Config
from recipes.core.rows import RowKind
from recipes.core.run import PreparedData
from recipes.data.prompt_rules import PromptRules, PromptTemplate, adds_words, parse_prompt_setting
from recipes.run_folder.earlier_run import Start
from recipes.run_folder.finished_run import FinishedRun
from recipes.run_folder.folder import read_record, reading_record
from recipes.run_folder.schema import RunRecord

_COLUMN_OF_LABELS = re.compile(r"label|class|categor|intent|topic|code|(?<![a-z])id(?![a-z])", re.IGNORECASE)
_MAX_SAMPLED_ROWS = 200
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


def schema_of(run: FinishedRun) -> dict[str, Any] | None:
    """Return the JSON Schema of the run's replies, if all that it learnt were JSON objects. Otherwise return None.

    A run has a schema or classes, never both. Like classes, a schema comes only from the replies that this stage
    imitated, so DPO after SFT has none.
    """
    stored = run.record.run.reply_schema
    if stored is None:
        return None
    return json.loads(stored)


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


def with_earlier_prompt(start: Start, data: PreparedData, kind: RowKind) -> PreparedData:
    """Return `data` with the earlier stage's prompt template, if the new rows contain that template's words.

    The finished run is then prompted as the earlier stage was. If the rows lack the words, add a note instead.
    A run that has a template of its own keeps it.
    """
    if start.earlier is None or adds_words(start.config.dataset.prompt):
        return data
    with reading_record(start.earlier):
        template = template_of(read_record(start.earlier))
    if template is None:
        return data

    if _rows_contain(template, data, kind):
        return replace(data, prompt_pieces=template.pieces)
    note = (
        f"the earlier stage put each question into {str(template)!r}, and these rows lack those words. "
        "If their task is the same, give that dataset.prompt again, with their column's name"
    )
    return replace(data, notes=(*data.notes, note))


def _rows_contain(template: PromptTemplate, data: PreparedData, kind: RowKind) -> bool:
    """Return whether each of an evenly spaced sample of the training rows contains all the template's words.

    White space is ignored, because decoding need not give it back as it was.
    """
    pieces = [_without_white_space(piece) for piece in template.pieces]
    step = 1 + len(data.train) // _MAX_SAMPLED_ROWS
    for row in data.train.select(range(0, len(data.train), step)):
        ids = kind.sequences(row)[0]["input_ids"]
        text = _without_white_space(data.tokenizer.decode(ids))
        if not all(piece in text for piece in pieces):
            return False
    return True


def _without_white_space(text: str) -> str:
    return "".join(text.split())
