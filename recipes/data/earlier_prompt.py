"""Hands the `dataset.prompt` of an earlier training stage on to the run that continues that stage."""

from __future__ import annotations

from dataclasses import replace

from recipes.core.rows import RowKind
from recipes.core.run import PreparedData
from recipes.data.prompt_rules import PromptTemplate, adds_words
from recipes.data.rules_of_run import template_of
from recipes.run_folder.earlier_run import Start
from recipes.run_folder.folder import read_record, reading_record

_MAX_SAMPLED_ROWS = 200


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
