"""Says what became of a source's rows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from recipes.core.run import DataAudit
from recipes.data.examples import Remark
from recipes.data.row_counts import BROKEN, Occurrences, RowCounts

_LARGE_SHARE = 0.1
_SHOWN = 5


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
    if (lost := counts.read - counts.kept + counts.truncated) > _LARGE_SHARE * counts.read:
        fix = _length_advice(counts, max_length, positions) or "Check the reasons above."
        yield Remark(f"{lost:,} of {counts.read:,} rows of {source} were dropped or cut short. {fix}", True)


def about_rows(counts: RowCounts) -> Iterator[Remark]:
    for occurrences, is_warning in ((counts.notes, False), (counts.warnings, True)):
        for text, (rows, origin) in occurrences.items():
            where = _where(rows, origin) if 0 < rows < counts.kept else ""
            yield Remark(text + where + "." * (is_warning and not text.endswith(".")), is_warning)
    if unused := counts.unused_columns:
        yield Remark(f"unused columns: {', '.join(unused)}")
    for token, seen in itertools.islice(counts.controls.items(), _SHOWN):
        yield Remark(f"the text spells {token}, which the model reads as that control token{_where(*seen)}.", True)
    if counts.broken:
        yield Remark(f"broken rows were skipped, {counts.dropped[BROKEN][0]:,} in all:\n{_listed(counts.broken)}", True)


def _length_advice(counts: RowCounts, max_length: int, positions: int | None) -> str | None:
    longest = max(counts.lengths, default=0)
    if longest <= max_length:
        return None
    if positions is None or longest <= positions:
        return f"dataset.max_length={longest} would keep them whole."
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
