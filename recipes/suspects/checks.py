"""Runs the checks that suit the rows, and ranks the rows by what they find."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from recipes.suspects.classifiers import classes_in, find_swapped_pairs, find_wrong_classes
from recipes.suspects.conflicts import find_conflicts
from recipes.suspects.findings import CheckResult, Finding
from recipes.suspects.overlap import find_misplaced_replies
from recipes.suspects.rows import DataRow


def run_checks(rows: Sequence[DataRow]) -> list[CheckResult]:
    """Check all rows for conflicts, pairs for swaps, and other replies as classes or else as free text."""
    pairs = [row for row in rows if row.texts.rejected is not None]
    good_replies = [row for row in rows if row.texts.rejected is None and row.texts.is_good]
    are_marked = any(not row.texts.is_good for row in rows)
    labelled, free = _labelled_and_free(good_replies)

    results = [find_conflicts(rows, are_classes=bool(labelled) and not free, are_marked=are_marked)]
    if pairs:
        results.append(find_swapped_pairs(pairs))
    if labelled:
        results.append(find_wrong_classes(labelled, classes_in(labelled)))
    if free:
        results.append(find_misplaced_replies(free))
    return results


def _labelled_and_free(rows: Sequence[DataRow]) -> tuple[list[DataRow], list[DataRow]]:
    """Divide the rows into those whose replies are classes and the others. A mix may have sources of both kinds.

    A source that is too small to show its classes counts as labelled if most of its replies are classes of the others.
    """
    rows_by_source = defaultdict(list)
    for row in rows:
        rows_by_source[row.source].append(row)
    classes = set(classes_in(rows)).union(*map(classes_in, rows_by_source.values()))

    labelled: list[DataRow] = []
    free: list[DataRow] = []
    for of_source in rows_by_source.values():
        if 2 * sum(row.texts.reply in classes for row in of_source) > len(of_source):
            labelled += of_source
        else:
            free += of_source
    if not classes_in(labelled):
        return [], list(rows)
    return labelled, free


def ranked_suspects(results: Sequence[CheckResult]) -> list[Finding]:
    """Return one finding for each doubted row, the most suspect first.

    Where several checks doubt a row, their doubts are multiplied, and the first suggestion counts.
    """
    findings_by_row = defaultdict(list)
    for result in results:
        for finding in result.findings:
            findings_by_row[finding.row.row_id].append(finding)

    suspects = []
    for findings in findings_by_row.values():
        doubt = math.prod(finding.doubt for finding in findings)
        reason = "; ".join(finding.reason for finding in findings)
        suggestion = next((finding.suggestion for finding in findings if finding.suggestion), "")
        suspects.append(Finding(findings[0].row, doubt, reason, suggestion))
    return sorted(suspects, key=lambda suspect: suspect.doubt, reverse=True)
