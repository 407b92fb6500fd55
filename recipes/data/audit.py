"""Says what became of a source's rows."""

from __future__ import annotations

import itertools
import unicodedata
from collections.abc import Iterator

from recipes.core.config import DatasetConfig
from recipes.core.run import DataAudit
from recipes.data.examples import Remark
from recipes.data.formats.advice import listed
from recipes.data.formats.unused_columns import in_doubt
from recipes.data.row_counts import BROKEN, MOST_CLASSES, Occurrences, RowCounts
from recipes.images.vision import Vision

_LARGE_SHARE = 0.1
_SHOWN = 5
_AS_IS = "as_is"  # the template for rows that have one already


def summarise(counts: RowCounts) -> DataAudit:
    return DataAudit(
        format=" + ".join(counts.formats),
        rows_read=counts.read,
        rows_kept=counts.kept,
        dropped=counts.dropped.counts,
        truncated=counts.truncated,
        control_tokens=counts.controls.counts,
        unused_columns=counts.unused_columns,
    )


def broken_rows(counts: RowCounts) -> str:
    hint = "\ndataset.skip_broken=true skips broken rows, and counts them." if counts.kept else ""
    return _listed(counts.broken) + hint


def no_rows(source: str, counts: RowCounts, max_length: int, positions: int | None) -> str:
    if not counts.read:
        return f"{source} has no rows. Check the data."
    reasons = ", ".join(f"{reason} ({count:,})" for reason, count in counts.dropped.counts.items())
    fix = _length_advice(counts, max_length, positions) or "Check the data."
    return f"every row of {source} was dropped: {reasons}. {fix}\n{_listed(counts.broken)}".strip()


def about_source(source: str, counts: RowCounts, max_length: int, positions: int | None) -> Iterator[Remark]:
    """Shares are taken of each source, so that a large one does not hide a small one."""
    if "text" in counts.formats and len(counts.formats) > 1:
        yield Remark(f"some rows are plain text and others are not{_where(*counts.formats['text'])}. Check them.", True)
    lost = counts.read - counts.kept + counts.truncated
    if lost > _LARGE_SHARE * counts.read:
        fix = _length_advice(counts, max_length, positions) or "Check the reasons above."
        yield Remark(f"{lost:,} of {counts.read:,} rows of {source} were dropped or cut short. {fix}", True)


def about_rows(counts: RowCounts, chat_template: str | None) -> Iterator[Remark]:
    for occurrences, is_warning in ((counts.notes, False), (counts.warnings, True)):
        for text, (rows, origin) in occurrences.items():
            where = _where(rows, origin) if 0 < rows < counts.kept else ""
            yield Remark(text + where + "." * (is_warning and not text.endswith(".")), is_warning)
    for _, alike in itertools.groupby(sorted(counts.classes, key=_plain_label), _plain_label):
        if (labels := list(alike))[1:]:
            yield Remark(
                f"the labels {' and '.join(map(repr, labels))} are learnt as different classes. Spell them alike.", True
            )
    unused = counts.unused_columns
    if unused:
        yield Remark(f"unused columns: {listed(unused)}")
    doubtful = in_doubt(counts.left_over)
    if doubtful:
        fix = "Name them in dataset.prompt or dataset.completion, or else in dataset.ignore_columns."
        yield Remark(f"these columns are not used, and could matter: {listed(doubtful)}. {fix}", is_warning=True)
    if len(counts.answers) > MOST_CLASSES and "text_label" in counts.formats:
        yield Remark(f"there are over {MOST_CLASSES:,} labels, so replies are free text and not held to them")
    if chat_template != _AS_IS:
        yield from _about_control_tokens(counts)
    if counts.broken:
        yield Remark(f"broken rows were skipped, {counts.dropped[BROKEN][0]:,} in all:\n{_listed(counts.broken)}", True)


def _about_control_tokens(counts: RowCounts) -> Iterator[Remark]:
    in_every_row = [token for token, rows in counts.controls.counts.items() if rows == counts.kept]
    if in_every_row[1:] and counts.kept > 1 and "text" not in counts.formats:
        yield Remark(
            f"every row spells {' and '.join(in_every_row[:_SHOWN])}, so the rows seem to have a chat template "
            f"already, and they get a second one. model.chat_template={_AS_IS} takes them as they are.",
            is_warning=True,
        )
        return
    for token, seen in itertools.islice(counts.controls.items(), _SHOWN):
        yield Remark(f"the text spells {token}, which the model reads as that control token{_where(*seen)}.", True)


def about_images(counts: RowCounts, config: DatasetConfig, vision: Vision | None) -> Iterator[Remark]:
    if vision and (sizes := counts.image_tokens):
        tokens = " to ".join(f"{size:,}" for size in sorted({min(sizes), max(sizes)}))
        yield Remark(
            f"images: {sizes.total():,}, of {tokens} tokens each"
            + "; dataset.max_pixels bounds that" * (vision.is_bounded and config.max_pixels == "auto")
        )
    if vision and config.max_pixels != "auto" and not vision.is_bounded:
        yield Remark("dataset.max_pixels has no effect, as this model's processor has no such bound.", is_warning=True)


def _plain_label(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".")


def _length_advice(counts: RowCounts, max_length: int, positions: int | None) -> str | None:
    if max(counts.lengths, default=0) <= max_length:
        return None
    of_images = " A lower dataset.max_pixels makes images shorter." if counts.image_tokens else ""
    return _longer_limit(counts, max_length, positions) + of_images


def _longer_limit(counts: RowCounts, max_length: int, positions: int | None) -> str:
    longest = max(counts.lengths)
    if positions is None or longest <= positions:
        too_long = sum(rows for length, rows in counts.lengths.items() if length > max_length)
        are_all = too_long == counts.read - counts.kept + counts.truncated
        return f"dataset.max_length={longest} would keep {'them' if are_all else f'{too_long:,} of them'} whole."
    fitting = sum(rows for length, rows in counts.lengths.items() if max_length < length <= positions)
    some = f" dataset.max_length={positions} would keep {fitting:,} more whole." if fitting else ""
    return f"The longest needs {longest:,} tokens, but the model has {positions:,} positions.{some}"


def _listed(broken: Occurrences) -> str:
    return "\n".join(
        f"{origin}{f' and {rows - 1:,} more' * (rows > 1)}: {problem}"
        for problem, (rows, origin) in itertools.islice(broken.items(), _SHOWN)
    )


def _where(rows: int, origin: str) -> str:
    return f" ({origin})" if rows == 1 else f" ({rows:,} rows, from {origin})"
