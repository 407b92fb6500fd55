"""Turns the counts of a source's rows into the summary, notes, warnings and errors that the user sees."""

from __future__ import annotations

import itertools
import unicodedata
from collections.abc import Iterator

from recipes.core.config import DatasetConfig
from recipes.core.run import DataAudit
from recipes.data.examples import Remark
from recipes.data.formats.advice import format_column_names
from recipes.data.formats.unused_columns import columns_that_may_matter
from recipes.data.row_counts import BROKEN, JSON_OBJECTS, MAX_CLASSES, OTHER_REPLIES, Occurrences, RowCounts
from recipes.images.vision import Vision

_LOST_SHARE_TO_WARN_OF = 0.1
_MAX_SHOWN = 5  # problems or control tokens in one message
_AS_IS = "as_is"  # the chat template for rows whose text has a template already
_MOSTLY_JSON = 0.9  # of the rows


def summarise(counts: RowCounts) -> DataAudit:
    """Return the part of the counts that a run records."""
    return DataAudit(
        format=" + ".join(counts.formats),
        rows_read=counts.read,
        rows_kept=counts.kept,
        dropped=counts.dropped.counts,
        truncated=counts.truncated,
        control_tokens=counts.controls.counts,
        unused_columns=counts.unused_columns,
    )


def broken_rows_message(counts: RowCounts) -> str:
    """Return the error message for a source with broken rows. Suggest skipping them only if some rows are sound."""
    message = _list_problems(counts.broken)
    if counts.kept:
        message += "\ndataset.skip_broken=true skips broken rows, and counts them."
    return message


def no_rows_message(source: str, counts: RowCounts, max_length: int, max_positions: int | None) -> str:
    """Return the error message for a source that is empty, or whose rows were all dropped."""
    if not counts.read:
        return f"{source} has no rows. Check the data."
    reasons = ", ".join(f"{reason} ({count:,})" for reason, count in counts.dropped.counts.items())
    fix = _length_advice(counts, max_length, max_positions) or "Check the data."
    return f"every row of {source} was dropped: {reasons}. {fix}\n{_list_problems(counts.broken)}".strip()


def source_warnings(source: str, counts: RowCounts, max_length: int, max_positions: int | None) -> Iterator[Remark]:
    """Warn if one source mixes plain text with other formats, or lost a large share of its rows.

    The share is taken of each source on its own, so that a large source does not hide the losses of a small source.
    """
    if "text" in counts.formats and len(counts.formats) > 1:
        where = _where(*counts.formats["text"])
        yield Remark(f"some rows are plain text and others are not{where}. Check them.", is_warning=True)

    lost = counts.dropped_or_truncated
    if lost > _LOST_SHARE_TO_WARN_OF * counts.read:
        fix = _length_advice(counts, max_length, max_positions) or "Check the reasons above."
        yield Remark(f"{lost:,} of {counts.read:,} rows of {source} were dropped or cut short. {fix}", is_warning=True)


def row_remarks(counts: RowCounts, chat_template: str | None) -> Iterator[Remark]:
    """Yield the notes and warnings about the rows of all sources together."""
    yield from _counted_remarks(counts)
    yield from _similar_label_warnings(counts.classes)
    yield from _unused_column_remarks(counts)
    if len(counts.answers) > MAX_CLASSES and "text_label" in counts.formats:
        yield Remark(f"there are over {MAX_CLASSES:,} labels, so replies are free text and not held to them")
    if chat_template != _AS_IS:
        yield from _control_token_warnings(counts)
    if counts.broken:
        skipped = counts.dropped.counts[BROKEN]
        yield Remark(f"broken rows were skipped, {skipped:,} in all:\n{_list_problems(counts.broken)}", is_warning=True)


def image_remarks(counts: RowCounts, config: DatasetConfig, vision: Vision | None) -> Iterator[Remark]:
    """Say how many tokens the images take, and warn if the model's processor ignores `dataset.max_pixels`."""
    if not vision:
        return

    if counts.image_tokens:
        extremes = sorted({min(counts.image_tokens), max(counts.image_tokens)})
        token_range = " to ".join(f"{tokens:,}" for tokens in extremes)
        note = f"images: {counts.image_tokens.total():,}, of {token_range} tokens each"
        if vision.is_bounded and config.max_pixels == "auto":
            note += "; dataset.max_pixels bounds that"
        yield Remark(note)

    if config.max_pixels != "auto" and not vision.is_bounded:
        yield Remark("dataset.max_pixels has no effect, as this model's processor has no such bound.", is_warning=True)


def _counted_remarks(counts: RowCounts) -> Iterator[Remark]:
    """Yield the remarks that were made while tokenizing. A remark on only some of the rows says where those are."""
    for occurrences, is_warning in ((counts.notes, False), (counts.warnings, True)):
        for text, (rows, origin) in occurrences.items():
            message = text
            if 0 < rows < counts.kept:
                message += _where(rows, origin)
            if is_warning and not text.endswith("."):
                message += "."
            yield Remark(message, is_warning)


def _similar_label_warnings(classes: tuple[str, ...]) -> Iterator[Remark]:
    """Warn of class labels that differ only in case, Unicode form or a final full stop."""
    for _, group in itertools.groupby(sorted(classes, key=_normalised_label), _normalised_label):
        spellings = list(group)
        if len(spellings) > 1:
            quoted = " and ".join(repr(spelling) for spelling in spellings)
            yield Remark(f"the labels {quoted} are learnt as different classes. Spell them alike.", is_warning=True)


def _normalised_label(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".")


def _unused_column_remarks(counts: RowCounts) -> Iterator[Remark]:
    """List the columns that no row used, and warn of those whose content could matter to the task."""
    if counts.unused_columns:
        yield Remark(f"unused columns: {format_column_names(counts.unused_columns)}")

    doubtful = columns_that_may_matter(counts.left_over)
    if doubtful:
        fix = "Name them in dataset.prompt or dataset.completion, or else in dataset.ignore_columns."
        yield Remark(
            f"these columns are not used, and could matter: {format_column_names(doubtful)}. {fix}", is_warning=True
        )


def _control_token_warnings(counts: RowCounts) -> Iterator[Remark]:
    """Warn of rows whose text spells out control tokens, such as `<|im_end|>`.

    If several such tokens are in every row, the rows most likely have a chat template already, and the warning says so.
    """
    in_every_row = [token for token, rows in counts.controls.counts.items() if rows == counts.kept]
    if len(in_every_row) > 1 and counts.kept > 1 and "text" not in counts.formats:
        yield Remark(
            f"every row spells {' and '.join(in_every_row[:_MAX_SHOWN])}, so the rows seem to have a chat template "
            f"already, and they get a second one. model.chat_template={_AS_IS} takes them as they are.",
            is_warning=True,
        )
        return

    for token, (rows, origin) in itertools.islice(counts.controls.items(), _MAX_SHOWN):
        where = _where(rows, origin)
        yield Remark(f"the text spells {token}, which the model reads as that control token{where}.", is_warning=True)


def _length_advice(counts: RowCounts, max_length: int, max_positions: int | None) -> str | None:
    """Return advice on how to keep the rows that are longer than `max_length`, or None if no row is."""
    if max(counts.lengths, default=0) <= max_length:
        return None
    advice = _max_length_advice(counts, max_length, max_positions)
    if counts.image_tokens:
        advice += " A lower dataset.max_pixels makes images shorter."
    return advice


def _max_length_advice(counts: RowCounts, max_length: int, max_positions: int | None) -> str:
    """Say which `dataset.max_length` keeps the long rows whole, or as many as the model's positions allow."""
    longest = max(counts.lengths)
    if max_positions is None or longest <= max_positions:
        too_long = sum(rows for length, rows in counts.lengths.items() if length > max_length)
        if too_long == counts.dropped_or_truncated:
            return f"dataset.max_length={longest} would keep them whole."
        return f"dataset.max_length={longest} would keep {too_long:,} of them whole."

    advice = f"The longest needs {longest:,} tokens, but the model has {max_positions:,} positions."
    would_fit = sum(rows for length, rows in counts.lengths.items() if max_length < length <= max_positions)
    if would_fit:
        advice += f" dataset.max_length={max_positions} would keep {would_fit:,} more whole."
    return advice


def _list_problems(broken: Occurrences) -> str:
    """Return a line for each of the first few problems, with the place of the first row that has the problem."""
    lines = []
    for problem, (rows, origin) in itertools.islice(broken.items(), _MAX_SHOWN):
        if rows > 1:
            lines.append(f"{origin} and {rows - 1:,} more: {problem}")
        else:
            lines.append(f"{origin}: {problem}")
    return "\n".join(lines)


def _where(rows: int, origin: str) -> str:
    """Return a message's suffix that says how many rows are meant, and where in the data the first is."""
    if rows == 1:
        return f" ({origin})"
    return f" ({rows:,} rows, from {origin})"


def remarks_on_json_replies(counts: RowCounts) -> list[Remark]:
    """Return a note if replies will be held to their JSON shape, or a warning if only a few rows keep them from it."""
    if counts.reply_schema:
        return [Remark("all replies are JSON objects, so the run's answers will be held to their shape")]
    rows_by_kind = counts.reply_kinds.counts
    if OTHER_REPLIES not in rows_by_kind or rows_by_kind.get(JSON_OBJECTS, 0) < _MOSTLY_JSON * counts.kept:
        return []
    other_rows, first_origin = counts.reply_kinds[OTHER_REPLIES]
    text = (
        f"most replies are JSON objects, but those of {other_rows:,} of {counts.kept:,} rows are not plain ones, first "
        f"at {first_origin}. Mend those rows, and the run's answers will be held to the replies' shape"
    )
    return [Remark(text, is_warning=True)]
