"""Puts a tally into words."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from recipes.core.run import DataAudit
from recipes.data.examples import Remark
from recipes.data.tally import BROKEN, Sightings, Tally

_LARGE_SHARE = 0.1
_SHOWN = 5


def audit(tally: Tally) -> DataAudit:
    return DataAudit(
        format=" + ".join(tally.formats),
        rows_read=tally.read,
        rows_kept=tally.kept,
        dropped=tally.dropped.counts,
        truncated=tally.truncated,
        control_tokens=tally.controls.counts,
        unused_columns=tally.unused_columns,
    )


def broken_rows(tally: Tally) -> str:
    hint = "\ndataset.skip_broken=true skips broken rows, and counts them." if tally.kept else ""
    return _listed(tally.broken) + hint


def no_rows(source: str, tally: Tally, max_length: int, positions: int | None) -> str:
    if not tally.read:
        return f"{source} has no rows. Check the data."
    reasons = ", ".join(f"{reason} ({count:,})" for reason, count in tally.dropped.counts.items())
    fix = _length_advice(tally, max_length, positions) or "Check the data."
    return f"every row of {source} was dropped: {reasons}. {fix}\n{_listed(tally.broken)}".strip()


def about_source(source: str, tally: Tally, max_length: int, positions: int | None) -> Iterator[Remark]:
    """Shares are taken of each source, so that a large one does not hide a small one."""
    if "text" in tally.formats and len(tally.formats) > 1:
        yield Remark(f"some rows are plain text and others are not{_where(*tally.formats['text'])}. Check them.", True)
    if (lost := tally.read - tally.kept + tally.truncated) > _LARGE_SHARE * tally.read:
        fix = _length_advice(tally, max_length, positions) or "Check the reasons above."
        yield Remark(f"{lost:,} of {tally.read:,} rows of {source} were dropped or cut short. {fix}", True)


def about_rows(tally: Tally) -> Iterator[Remark]:
    for sightings, is_warning in ((tally.notes, False), (tally.warnings, True)):
        for text, (rows, origin) in sightings.items():
            where = _where(rows, origin) if 0 < rows < tally.kept else ""
            yield Remark(text + where + "." * (is_warning and not text.endswith(".")), is_warning)
    if unused := tally.unused_columns:
        yield Remark(f"unused columns: {', '.join(unused)}")
    for token, seen in itertools.islice(tally.controls.items(), _SHOWN):
        yield Remark(f"the text spells {token}, which the model reads as that control token{_where(*seen)}.", True)
    if tally.broken:
        yield Remark(f"broken rows were skipped, {tally.dropped[BROKEN][0]:,} in all:\n{_listed(tally.broken)}", True)


def _length_advice(tally: Tally, max_length: int, positions: int | None) -> str | None:
    longest = max(tally.lengths, default=0)
    if longest <= max_length:
        return None
    if positions is None or longest <= positions:
        return f"dataset.max_length={longest} would keep them whole."
    fitting = sum(rows for length, rows in tally.lengths.items() if max_length < length <= positions)
    some = f" dataset.max_length={positions} would keep {fitting:,} more whole." if fitting else ""
    return f"The longest needs {longest:,} tokens, but the model has {positions:,} positions.{some}"


def _listed(broken: Sightings) -> str:
    return "\n".join(
        f"{origin}{f' and {rows - 1:,} more' * (rows > 1)}: {problem}"
        for problem, (rows, origin) in itertools.islice(broken.items(), _SHOWN)
    )


def _where(rows: int, origin: str) -> str:
    return f" ({origin})" if rows == 1 else f" ({rows:,} rows, from {origin})"
