"""Writes audit.json: what a report shows of the data. It is kept at the start, as the data and tokenizer may go."""

from __future__ import annotations

from typing import TYPE_CHECKING

import xxhash

from recipes.cli.preview_view import length_bins, sections_of
from recipes.core.rows import Row
from recipes.core.run import Run
from recipes.images.locator import pictured
from recipes.images.references import IMAGE_REFS, images_of
from recipes.report.records import Audit, Example, Picture
from recipes.run_folder.durable import write_whole
from recipes.run_folder.folder import AUDIT, to_json
from recipes.run_folder.schema import FORMAT_VERSION, DataCounts
from recipes.run_folder.summary import data_counts

if TYPE_CHECKING:
    from datasets import Dataset

_EXAMPLES = 3
_KEPT_AT_EACH_END = 700  # characters of a piece; its ends show whether the template and the labels are right


def write_audit(run: Run) -> None:
    data = run.data
    audit = Audit(
        source=data.described,
        counts=DataCounts.model_validate(data_counts(data)),
        max_length=data.max_length,
        lengths=length_bins(data.lengths, data.max_length),
        held_out_digest=None if data.held_out is None else _digest(data.held_out),
        notes=list(data.notes),
        warnings=list(data.warnings),
        examples=[_example(data.in_file_order[row], run) for row in range(min(_EXAMPLES, len(data.in_file_order)))],
    )
    # Secrets are hidden in lists, not in tuples.
    content = audit.model_dump() | {"examples": [example.model_dump(mode="json") for example in audit.examples]}
    write_whole(run.folder / AUDIT, to_json({"format_version": FORMAT_VERSION, **content}) + "\n")


def _example(row: Row, run: Run) -> Example:
    kind = run.recipe.rows
    pieces = (piece for section in sections_of(row, run.data, kind) for piece in section.pieces)
    return Example(
        tokens=sum(kind.parts(row)),
        pieces=[(role, _shortened(text)) for role, text in pieces],
        images=[Picture(**pictured(image)) for image in images_of(row)],
    )


def _shortened(text: str) -> str:
    if (spared := len(text) - 2 * _KEPT_AT_EACH_END) < _KEPT_AT_EACH_END:
        return text
    return f"{text[:_KEPT_AT_EACH_END]} [... {spared:,} characters not shown ...] {text[-_KEPT_AT_EACH_END:]}"


def _digest(rows: Dataset) -> str:
    """Of the tokens and labels, so that it is equal just where two runs' held-out scores can be compared."""
    digest = xxhash.xxh3_64()
    for batch in rows.with_format("arrow").iter(batch_size=1000):
        if IMAGE_REFS in batch.column_names:
            digest.update(
                ascii(
                    [image.digest for row in batch.select([IMAGE_REFS]).to_pylist() for image in images_of(row)]
                ).encode()
            )
            batch = batch.drop_columns(IMAGE_REFS)
        for column in batch.columns:
            lists = column.combine_chunks()
            for numbers in (lists.value_lengths(), lists.flatten()):
                digest.update(numbers.to_numpy().astype("int64").tobytes())
    return digest.hexdigest()
