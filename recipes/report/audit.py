"""Writes audit.json, which holds what a report shows of a run's data.

The file is written when the run starts, because the data and the tokenizer may be gone when a report is made.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import xxhash

from recipes.cli.preview_view import length_bins, sections_of
from recipes.core.rows import Row
from recipes.core.run import Run
from recipes.images.locator import image_for_report
from recipes.images.references import IMAGE_REFS, images_of
from recipes.report.records import Audit, Example, Picture
from recipes.run_folder.durable import write_whole
from recipes.run_folder.folder import AUDIT, to_json
from recipes.run_folder.schema import FORMAT_VERSION, DataCounts
from recipes.run_folder.summary import data_counts
from recipes.system.secrets import hide_in_text

if TYPE_CHECKING:
    from datasets import Dataset

_EXAMPLE_COUNT = 3
# The characters kept at each end of a long text. The ends show whether the template and the labels are right.
_KEPT_AT_EACH_END = 700


def write_audit(run: Run) -> None:
    """Write audit.json in the run's folder, with counts of rows, a histogram of their lengths and a few examples."""
    data = run.data
    held_out_digest = None
    if data.held_out is not None:
        held_out_digest = _digest_rows(data.held_out)

    example_count = min(_EXAMPLE_COUNT, len(data.in_file_order))
    audit = Audit(
        source=data.described,
        counts=DataCounts.model_validate(data_counts(data)),
        max_length=data.max_length,
        lengths=length_bins(data.lengths, data.max_length),
        held_out_digest=held_out_digest,
        notes=list(data.notes),
        warnings=list(data.warnings),
        examples=[_example_of(data.in_file_order[index], run) for index in range(example_count)],
    )

    content = {"format_version": FORMAT_VERSION, **audit.model_dump()}
    # `to_json` hides secrets in lists but not in tuples, and mode="json" turns the examples' tuples into lists.
    content["examples"] = [example.model_dump(mode="json") for example in audit.examples]
    write_whole(run.folder / AUDIT, to_json(content) + "\n")


def _example_of(row: Row, run: Run) -> Example:
    """Return a tokenized row as a report shows it: its length, its decoded text by role, and its images."""
    row_kind = run.recipe.rows
    pieces = []
    for section in sections_of(row, run.data, row_kind):
        for role, text in section.pieces:
            pieces.append((role, _shorten(hide_in_text(text))))  # first, since a secret that is cut is not recognised

    images = [Picture(**image_for_report(image)) for image in images_of(row)]
    return Example(tokens=sum(row_kind.parts(row)), pieces=pieces, images=images)


def _shorten(text: str) -> str:
    """Replace the middle of a long text with a note of how many characters are left out."""
    left_out = len(text) - 2 * _KEPT_AT_EACH_END
    if left_out < _KEPT_AT_EACH_END:
        return text
    return f"{text[:_KEPT_AT_EACH_END]} [... {left_out:,} characters not shown ...] {text[-_KEPT_AT_EACH_END:]}"


def _digest_rows(rows: Dataset) -> str:
    """Return a digest of the tokens, labels and images of tokenized rows.

    Two runs' held-out scores can be compared exactly when their held-out rows have the same digest.
    """
    digest = xxhash.xxh3_64()
    for batch in rows.with_format("arrow").iter(batch_size=1000):
        if IMAGE_REFS in batch.column_names:
            image_digests: list[str] = []
            for row in batch.select([IMAGE_REFS]).to_pylist():
                image_digests.extend(image.digest for image in images_of(row))
            digest.update(ascii(image_digests).encode())
            batch = batch.drop_columns(IMAGE_REFS)

        for column in batch.columns:
            lists = column.combine_chunks()  # each other column holds a list of integers for each row
            for numbers in (lists.value_lengths(), lists.flatten()):
                digest.update(numbers.to_numpy().astype("int64").tobytes())
    return digest.hexdigest()
