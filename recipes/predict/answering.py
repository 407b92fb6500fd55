"""Has the model answer the input rows, batch by batch."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from recipes.answers.comparing import is_exact_match
from recipes.answers.coverage import Graded
from recipes.answers.thoughts import PROMPT_TAIL_TOKENS, split_thought
from recipes.core.config import Config
from recipes.core.errors import UserError
from recipes.data.examples import BrokenRow
from recipes.images.references import BadImage
from recipes.inference.loading import load_models
from recipes.inference.prompting import Prompter
from recipes.inference.replicas import answer_batches
from recipes.inference.responder import Responder
from recipes.inference.schemas import Schema
from recipes.planning.batching import batch_prompts, retry_in_halves
from recipes.predict.calibration import CalibrationRows
from recipes.predict.inputs import InputRow, Result, SpooledRows
from recipes.predict.journal import Answers, Journal
from recipes.run_folder.finished_run import FinishedRun
from recipes.terminal.progress import report_progress

if TYPE_CHECKING:
    from recipes.inference.generation import Reply

_BATCH_SIZE_WITHOUT_GPU = 64
_DECIMALS = 6  # of a probability


@dataclass(frozen=True)
class Limits:
    """The most rows in one batch, and the most tokens in one reply."""

    batch_size: int | None  # None chooses it by the device
    max_new_tokens: int


@dataclass(frozen=True)
class _Batch:
    """Some rows of one window, by their index in it: either prompts to answer, or the errors of rows that have none."""

    window: int
    prompts: Mapping[int, Sequence[int]] = field(default_factory=dict)
    max_new_tokens: int = 0
    errors: Answers = field(default_factory=dict)


class Predictor:
    """Answers the input rows with a run's model, and counts the outcomes."""

    def __init__(
        self,
        run: FinishedRun,
        config: Config,
        rows: SpooledRows,
        limits: Limits,
        *,
        takes_classes: bool,
        schema: Schema | None,
        calibration: CalibrationRows | None = None,
    ) -> None:
        self._rows = rows
        self._limits = limits
        self._models, self.notes = load_models(run, config, with_base=False, may_replicate=True)
        vision = None
        if rows.first_with_image:
            try:
                vision = self._models.enable_vision()
            except BadImage as error:
                raise UserError(
                    f"{rows.first_with_image} has an image, but {error} Add dataset.images=ignore."
                ) from None
        elif calibration and any(question.prompt.images for question in calibration.questions):
            vision = self._models.enable_vision()

        tokenizer = self._models.tokens.tokenizer
        self._responder = Responder(
            run, tokenizer, vision, rules=rows.rules, takes_classes=takes_classes, schema=schema
        )
        self.notes += self._responder.notes_on_replies()
        self._classes = self._responder.classes
        self._max_new_tokens = limits.max_new_tokens
        if self._classes:
            self._max_new_tokens = max(len(tokens) for tokens in self._classes.values())

        self.counts = {"answered": 0, "errors": 0, "cut_short": 0}
        self._first_error = ""
        self._has_thoughts = False

    @property
    def prompter(self) -> Prompter:
        return self._responder.prompter

    def grade(self, calibration: CalibrationRows) -> list[Graded]:
        """Answer the calibration rows as input rows are answered, and grade the answers."""
        from recipes.evaluate.questions import generate_replies

        questions = calibration.questions
        ask = functools.partial(self._responder.replies, with_probability=True)
        limit = self._models.batch_limit(self._limits.batch_size, without_gpu=_BATCH_SIZE_WITHOUT_GPU)
        replies = generate_replies(self._models, "tuned", ask, questions, "tuned", limit, self._max_new_tokens)
        graded = []
        for question, reply in zip(questions, replies, strict=True):
            assert reply.probability is not None
            is_right = is_exact_match(reply.text, question.reference.text)
            graded.append(Graded(round(reply.probability, _DECIMALS), is_right))
        return graded

    def answer_all(self, journal: Journal) -> None:
        """Answer the rows that the journal lacks and add them to it. Then count the outcomes of all rows."""
        answered = journal.count_answers()
        total = self._rows.count
        answer = functools.partial(_answer_batch, self._responder)
        replicas = self._models.devices.replicas_for(total - answered)
        results = answer_batches(self._models, "tuned", answer, self._remaining_batches(journal), replicas)
        with closing(results):
            for window, answers in results:
                journal.add(window, answers)
                answered += len(answers)
                report_progress(f"answering: {answered:,} of {total:,} rows", answered / total)

        for rows, answers in zip(self._rows.windows(), journal.windows(), strict=True):
            for index in sorted(answers):
                self._count_outcome(rows[index], answers[index])

    def added_columns(self, *, marks_sure: bool) -> list[str]:
        """Return the names of the columns that the answers add to the input's own. Call it after `answer_all`."""
        columns = ["prediction"]
        if self._classes:
            columns.append("probability")
        if marks_sure:
            columns.append("is_sure")
        if self._has_thoughts:
            columns.append("reasoning")
        if self.counts["cut_short"]:
            columns.append("cut")
        if self.counts["errors"]:
            columns.append("error")
        return columns

    def warnings(self) -> Iterator[str]:
        """Yield a warning if some rows got no answer, and another if some replies were cut short."""
        errors = self.counts["errors"]
        if errors:
            column = self._rows.unused_column_name("error")
            yield f"rows without an answer: {errors:,}. The column {column} says why; first, {self._first_error}"
        cut = self.counts["cut_short"]
        if cut:
            column = self._rows.unused_column_name("cut")
            yield f"replies that were cut short, by max_new_tokens or the model's limit: {cut:,}; see column {column}"

    def _remaining_batches(self, journal: Journal) -> Iterator[_Batch]:
        """Yield the batches of rows that the journal has no answers for yet.

        Batches are planned as if no row were done, so that a resumed job groups the rows as an unbroken one would.
        """
        limit = self._models.batch_limit(self._limits.batch_size, without_gpu=_BATCH_SIZE_WITHOUT_GPU)
        earlier_answers = journal.windows()
        for number, window in enumerate(self._rows.windows()):
            done = next(earlier_answers, {}).keys()
            if len(done) == len(window):
                continue
            earlier_answers.close()  # or it would go on to read the answers that are added from now on

            prompts, errors = self._tokenize_window(window)
            if errors.keys() - done:
                yield _Batch(number, errors=errors)
            lengths = {index: len(ids) for index, ids in prompts.items()}
            window_limit = limit.with_room_for_opening(prompts.values())
            for indices, max_new_tokens in batch_prompts(
                lengths, window_limit, self._max_new_tokens, self._models.max_positions
            ):
                remaining = {index: prompts[index] for index in indices if index not in done}
                if remaining:
                    yield _Batch(number, remaining, max_new_tokens)

    def _tokenize_window(self, window: list[InputRow]) -> tuple[dict[int, Sequence[int]], Answers]:
        """Return the prompt's tokens for each usable row, and an error result for each other row, both by index."""
        prompts = {}
        errors: Answers = {}
        for index, row in enumerate(window):
            try:
                prompts[index] = self._tokenize(row)
            except (BrokenRow, BadImage) as error:
                errors[index] = {"prediction": None, "error": str(error)}
        return prompts, errors

    def _tokenize(self, row: InputRow) -> Sequence[int]:
        """Return the tokens of a row's prompt. Raise `BrokenRow` if it has none, or leaves no room for a reply."""
        if isinstance(row.prompt, str):
            raise BrokenRow(row.prompt)
        positions = self._models.max_positions
        if not positions:
            return self._responder.prompter.with_images(row.prompt)

        reply_tokens = self._max_new_tokens if self._classes else 1  # a class must fit whole
        return self._responder.prompter.with_images(row.prompt, positions - reply_tokens)

    def _count_outcome(self, row: InputRow, result: Result) -> None:
        """Add one row's result to `counts`, and remember the first error and whether any reply had a thought."""
        if "error" in result:
            self.counts["errors"] += 1
            if not self._first_error:
                self._first_error = f"{row.origin}: {result['error']}"
        else:
            self.counts["answered"] += 1
        if result.get("cut"):
            self.counts["cut_short"] += 1
        if "reasoning" in result:
            self._has_thoughts = True


def _answer_batch(responder: Responder, model: Any, batch: _Batch) -> tuple[int, Answers]:
    """Return the number of the batch's window, and the result of each of its rows. This may run in another process."""
    if batch.errors:
        return batch.window, batch.errors
    ask = functools.partial(responder.replies, model, max_new_tokens=batch.max_new_tokens, with_probability=True)
    replies = retry_in_halves(ask, list(batch.prompts.values()))

    results: Answers = {}
    for (index, prompt), reply in zip(batch.prompts.items(), replies, strict=True):
        end_of_prompt = responder.prompter.tokenizer.decode(list(prompt[-PROMPT_TAIL_TOKENS:]))
        results[index] = _result_of(reply, end_of_prompt)
    return batch.window, results


def _result_of(reply: Reply, end_of_prompt: str) -> Result:
    """Return the output's cells for one reply, with its thought in a cell of its own.

    `end_of_prompt` shows whether the prompt itself opened a thought.
    """
    if reply.probability is not None:  # the reply is one of the classes
        return {"prediction": reply.text, "cut": False, "probability": round(reply.probability, _DECIMALS)}
    thought, answer = split_thought(reply.text, end_of_prompt)
    result = {"prediction": answer, "cut": not reply.has_ended}
    if thought:
        result["reasoning"] = thought
    return result
