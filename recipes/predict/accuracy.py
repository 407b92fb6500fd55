"""The accuracy of the answers to input rows that have a reference.

It is counted from the journal once every row is answered, so it covers the rows of a command that was killed too.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from typing import Any

import xxhash

from recipes.core.errors import UserError
from recipes.data.batch_tokenizer import key_of_chat
from recipes.data.examples import Chat
from recipes.data.history import prompts_of
from recipes.data.prompt_rules import PromptRules
from recipes.inference.prompting import Prompter
from recipes.predict.grading import RowGrader
from recipes.predict.inputs import InputRow, Result, SpooledRows
from recipes.predict.journal import Journal
from recipes.predict.promise import Promise
from recipes.predict.tally import Share, Tally
from recipes.run_folder.finished_run import FinishedRun
from recipes.run_folder.prompts import SeenPrompts
from recipes.terminal.console import aside, say, warn

_ROWS_SAMPLED = 1000  # to see what kind of answers the references are


@dataclass(frozen=True)
class FileAccuracy:
    """How the answers did against their references. The fields are those of `accuracy` in the command's JSON."""

    label: str
    overall: Share
    rows_seen: int | None  # that have a prompt which the run was trained on, if that is known
    unseen: Share | None  # of the other rows, if there are both kinds
    sure: Share | None  # of the rows that `is_sure` marks
    notes: list[str]

    def as_json(self) -> dict[str, Any]:
        """Return the fields, with those of `overall` among them."""
        fields = asdict(self)
        return {"label": fields.pop("label"), **fields.pop("overall"), **fields}


def measure_accuracy(
    run: FinishedRun,
    prompter: Prompter,
    classes: Sequence[str],
    rows: SpooledRows,
    journal: Journal,
    promise: Promise | None,
) -> FileAccuracy | None:
    """Grade each answered row that has a reference. Return None if none has, or if they have no right and wrong."""
    if not rows.reference_count:
        return None
    grader = RowGrader(run, prompter, classes)
    stride = math.ceil(rows.reference_count / _ROWS_SAMPLED)
    sample = list(itertools.starmap(grader.answered, itertools.islice(_gradable(rows, journal), 0, None, stride)))
    if not sample:
        return None
    task = grader.task_for(sample)
    if task is None:
        aside("note: no accuracy is given, since these references can be put in other words. `evaluate` scores them")
        return None

    prompts = None
    with suppress(UserError):  # a damaged list of prompts must not cost the answers
        prompts = prompts_of(run)
    seen = SeenPrompts.nothing(is_complete=False)
    if prompts:
        seen = prompts.seen
    with closing(Tally()) as overall, closing(Tally()) as unseen, closing(Tally()) as sure:
        for row, result in _gradable(rows, journal):
            is_right = task.is_right(grader.answered(row, result))
            if is_right is None:
                continue
            digest = xxhash.xxh3_64_digest(ascii(row.prompt).encode())
            overall.add(digest, is_right)
            if not _was_trained_on(row, rows.rules, seen):
                unseen.add(digest, is_right)
            if promise and promise.is_sure(result):
                sure.add(digest, is_right)
        of_all, of_unseen, of_sure = overall.share(), unseen.share(), sure.share()
    assert of_all

    notes = _notes_on_references(rows, of_all.rows, [answer.reference for answer in sample], classes)
    if not seen.is_complete:
        notes.append("not all the rows that the run was trained on are known, so some of these may be among them")
    rows_seen = None
    if prompts:
        rows_seen = overall.rows - unseen.rows
    if not rows_seen:
        of_unseen = None
    return FileAccuracy(task.label, of_all, rows_seen, of_unseen, of_sure, notes)


def show_accuracy(accuracy: FileAccuracy) -> None:
    """Print the accuracy of all graded rows, then of the sure ones and of those that the run was not trained on."""
    say(f"{accuracy.label.capitalize()}: {accuracy.overall}", "bold")
    if accuracy.sure:
        say(f"  of the sure answers: {accuracy.sure}")
    if accuracy.unseen:
        say(f"  of the rows that the run was not trained on: {accuracy.unseen}")
    if accuracy.rows_seen:
        counts = f"{accuracy.rows_seen:,} of these {accuracy.overall.rows:,} rows"
        warn(f"the run was trained on the prompts of {counts}, which flatters it.")
    for note in accuracy.notes:
        aside(f"note: {note}")


def _gradable(rows: SpooledRows, journal: Journal) -> Iterator[tuple[InputRow, Result]]:
    """Yield each row that has both a reference and an answer, with its result."""
    for window, results in zip(rows.windows(), journal.windows(), strict=True):
        for index, row in enumerate(window):
            if row.reference and "error" not in results[index]:
                yield row, results[index]


def _was_trained_on(row: InputRow, rules: PromptRules, seen: SeenPrompts) -> bool:
    """Return whether a run lists a row's prompt among those that it was trained on."""
    assert isinstance(row.prompt, Chat)
    key = key_of_chat(rules.applied(row.prompt))
    digest = seen.digests.dtype.type(xxhash.xxh3_64_intdigest(key))
    return bool(seen.digests.searchsorted(digest, "right") > seen.digests.searchsorted(digest, "left"))


def _notes_on_references(
    rows: SpooledRows, graded_count: int, sampled_references: Sequence[str], classes: Sequence[str]
) -> list[str]:
    """Return notes on the rows that were not graded, and on references that no answer could have matched."""
    notes = []
    if graded_count < rows.count:
        others = rows.count - graded_count
        notes.append(f"rows that were not graded, for want of an answer or of a reference: {others:,}")
    unknown = {reference.strip() for reference in sampled_references}.difference(classes)
    if classes and unknown:
        notes.append(f"references that are none of the run's labels count as wrong, such as {min(unknown)[:80]!r}")
    return notes
