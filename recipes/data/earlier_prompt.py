"""The `dataset.prompt` of the run that a later stage goes on from."""

from __future__ import annotations

from dataclasses import replace

from recipes.core.rows import RowKind
from recipes.core.run import PreparedData
from recipes.data.prompt_rules import PromptTemplate, adds_words
from recipes.data.rules_of_run import template_of
from recipes.run_folder.earlier_run import Start
from recipes.run_folder.folder import read_record, reading_record

_ROWS_READ = 200


def with_earlier_prompt(start: Start, data: PreparedData, kind: RowKind) -> PreparedData:
    """Give the run its earlier stage's template, if its rows are written in those words. It is then asked alike."""
    if start.earlier is None or adds_words(start.config.dataset.prompt):
        return data
    with reading_record(start.earlier):
        template = template_of(read_record(start.earlier))
    if template is None:
        return data
    if _is_in_the_rows(template, data, kind):
        return replace(data, prompt_pieces=template.pieces)
    note = (
        f"the earlier stage put each question into {str(template)!r}, and these rows lack those words. "
        "If their task is the same, give that dataset.prompt again, with their column's name"
    )
    return replace(data, notes=(*data.notes, note))


def _is_in_the_rows(template: PromptTemplate, data: PreparedData, kind: RowKind) -> bool:
    """By some rows from all over the data. Decoding need not give white space back as it was."""
    pieces = ["".join(piece.split()) for piece in template.pieces]
    for row in data.train.select(range(0, len(data.train), 1 + len(data.train) // _ROWS_READ)):
        text = "".join(data.tokenizer.decode(kind.sequences(row)[0]["input_ids"]).split())
        if not all(piece in text for piece in pieces):
            return False
    return True
