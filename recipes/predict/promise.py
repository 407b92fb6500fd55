"""What `min_accuracy=` can promise: the threshold of `is_sure`, or else how many more labelled rows it would take."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from recipes.answers.coverage import Covered, Graded, coverage_curve
from recipes.core.errors import UserError
from recipes.predict.calibration import CalibrationRows
from recipes.predict.inputs import Result
from recipes.predict.journal import Answers
from recipes.predict.threshold import MOST_ROWS_ASKED_FOR, RISK, highest_promise, pick_threshold, rows_needed
from recipes.terminal.console import aside, say, warn


@dataclass(frozen=True)
class Promise:
    """The outcome of asking for an accuracy. Without `sure`, nothing is promised and no answer is sure."""

    min_accuracy: float
    calibration: CalibrationRows
    all_rows: Covered  # of the calibration rows
    sure: Covered | None  # those of them that reach the threshold
    more_rows: int | None = None  # that a promise would take, if none is made and any likely number would do
    highest_accuracy: float | None = None  # that these rows can promise instead

    @property
    def threshold(self) -> float | None:
        """The lowest probability of a sure answer. It is 0 if the calibration rows vouch for every answer."""
        if self.sure is None:
            return None
        if self.sure == self.all_rows:
            return 0.0
        return self.sure.threshold

    @property
    def rows_chose(self) -> str | None:
        """Words for what the calibration rows helped to choose, if anything."""
        if self.calibration.choice is None:
            return None
        return self.calibration.choice.described

    def is_sure(self, result: Result) -> bool:
        """Return whether the promise covers a row's answer. It covers no row that got an error."""
        if self.threshold is None or "probability" not in result:
            return False
        return result["probability"] >= self.threshold

    def marked(self, windows: Iterable[Answers]) -> Iterator[Answers]:
        """Yield each window of results, with `is_sure` added to every result."""
        for results in windows:
            yield {index: result | {"is_sure": self.is_sure(result)} for index, result in results.items()}

    def count_sure(self, windows: Iterable[Answers]) -> int:
        """Return how many of the results in all these windows are sure."""
        return sum(self.is_sure(result) for results in windows for result in results.values())

    def as_json(self, sure_rows: int) -> dict[str, Any]:
        """Return `sure` of the command's JSON, given the number of input rows that are sure."""
        expected_share = 0.0
        if self.sure:
            expected_share = self.sure.rows / self.all_rows.rows
        return {
            "min_accuracy": self.min_accuracy,
            "confidence": 1 - RISK,
            "threshold": self.threshold,
            "rows": sure_rows,
            "expected_share": expected_share,
            "calibration": self.calibration.file,
            "calibration_rows": self.all_rows.rows,
            "rows_chose": self.rows_chose,
            "more_rows": self.more_rows,
            "highest_accuracy": self.highest_accuracy,
            "notes": list(self.calibration.notes),
        }


def parse_min_accuracy(options: dict[str, str], *, has_classes: bool) -> float | None:
    """Return the accuracy that `min_accuracy=` asks for, if any. Raise a `UserError` if it cannot apply."""
    text = options["min_accuracy"]
    if not text:
        if options["calibration"]:
            raise UserError("calibration= names the rows for min_accuracy=. Add that, as in min_accuracy=0.95")
        return None

    try:
        accuracy = float(text)
    except ValueError:
        accuracy = 0.0
    if not 0 < accuracy < 1:
        raise UserError(f"min_accuracy={text}: expected a share above 0 and below 1, such as 0.95.")
    if has_classes:
        return accuracy

    if options["classes"] == "false" or options["schema"].lower() not in ("auto", "false"):
        raise UserError("min_accuracy= goes by the probability of a label. Leave out classes=false and schema=FILE.")
    raise UserError(
        "min_accuracy= goes by the probability of a label, and this run did not learn a closed set of labels. "
        "Leave it out. For rows that have references, the accuracy of all answers is still given."
    )


def make_promise(min_accuracy: float, calibration: CalibrationRows, answers: Sequence[Graded]) -> Promise:
    """Pick the threshold from the model's answers to the calibration rows, or work out what a promise would take."""
    risk = RISK
    if calibration.choice:
        risk *= calibration.choice.share_of_risk

    curve = coverage_curve(answers)
    sure = pick_threshold(curve, min_accuracy, risk)
    if sure:
        return Promise(min_accuracy, calibration, curve[-1], sure)

    if calibration.file:  # more rows are added to these
        more_rows = rows_needed(curve, min_accuracy, risk)
        if more_rows:
            more_rows -= len(answers)
    else:  # a file of new rows, which chose nothing, takes the place of these
        more_rows = rows_needed(curve, min_accuracy, RISK)
    return Promise(min_accuracy, calibration, curve[-1], None, more_rows, highest_promise(curve, risk))


def show_promise(promise: Promise) -> None:
    """Print the threshold and the share of rows that will be sure, or else why no row will be and what to do."""
    for note in promise.calibration.notes:
        aside(f"note: {note}")
    if promise.rows_chose:
        aside(f"note: the held-out rows chose {promise.rows_chose}, which flatters it. The margin is wider for that")

    asked = f"{100 * promise.min_accuracy:.10g}%"
    rows = f"{promise.all_rows.rows:,} {promise.calibration.described}"
    if promise.sure is None:
        warn(f"the {rows} cannot promise {asked}, so no answer is marked as sure.")
        say(f"  {_way_to_a_promise(promise)}")
        if promise.highest_accuracy:
            say(f"  As they are, they can promise min_accuracy={promise.highest_accuracy}")
        return

    sure = promise.sure
    if promise.threshold:
        say(f"An answer is sure if its probability is at least {promise.threshold:g}.")
    else:
        say("Every answer is sure, whatever its probability.")
    say(f"  With {1 - RISK:.0%} confidence, at least {asked} of the sure answers to rows like the {rows} are right.")
    say(f"  About {sure.rows / promise.all_rows.rows:.0%} of such rows will be sure.")
    say(f"  Of the {promise.all_rows.rows:,}, {sure.rows:,} were sure, and {sure.right:,} of those were right.")


def _way_to_a_promise(promise: Promise) -> str:
    """Return the sentence that says how many more labelled rows would give a promise, and how to give them."""
    how = "Put them in a file, and add calibration=FILE. The run need not be trained again."
    if promise.calibration.file:
        how = "Add them to that file."
    right = f"The model got {promise.all_rows.right:,} of them right."
    if promise.more_rows:
        return f"{right} At that rate it would take about {promise.more_rows:,} more labelled rows. {how}"
    return (
        f"{right} Even its surest answers were too few or too often wrong for {MOST_ROWS_ASKED_FOR:,} such rows to do. "
        "A wrong label counts as a wrong answer, so check the labels with `suspects`, or give other labelled rows as "
        "calibration=FILE. Otherwise it takes a better model."
    )
