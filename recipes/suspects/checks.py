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
    classes = classes_in(good_replies)

    results = [find_conflicts(rows, are_classes=bool(classes), are_marked=are_marked)]
    if pairs:
        results.append(find_swapped_pairs(pairs))
    if classes:
        results.append(find_wrong_classes(good_replies, classes))
    elif good_replies:
        results.append(find_misplaced_replies(good_replies))
    return results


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
