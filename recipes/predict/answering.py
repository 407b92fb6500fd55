"""Puts the rows to the model, batch by batch."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from recipes.answers.thoughts import END_OF_PROMPT, part_reply
from recipes.core.config import Config
from recipes.core.errors import UserError
from recipes.data.examples import BrokenRow
from recipes.data.formats.prompts import text_in
from recipes.data.limits import MAX_CHARACTERS_PER_TOKEN
from recipes.images.references import BadImage
from recipes.inference.loading import load_models
from recipes.inference.replicas import answer_batches
from recipes.inference.responder import Responder
from recipes.planning.batching import batches, halving
from recipes.predict.inputs import InputRow, Result, Rows
from recipes.predict.journal import Answers, Journal
from recipes.run_folder.finished_run import FinishedRun
from recipes.terminal.progress import report_progress

if TYPE_CHECKING:
    from recipes.inference.generation import Reply

_BATCH_SIZE = 64  # without a GPU


@dataclass(frozen=True)
class Limits:
    batch_size: int | None  # None goes by the device
    max_new_tokens: int


@dataclass(frozen=True)
class _Batch:
    """Rows of one window, by their place in it: either prompts to answer, or rows that cannot be asked."""

    window: int
    prompts: Mapping[int, Sequence[int]] = field(default_factory=dict)
    room: int = 0  # for new tokens
    errors: Answers = field(default_factory=dict)


class Answerer:
    def __init__(self, run: FinishedRun, config: Config, rows: Rows, limits: Limits, *, takes_classes: bool) -> None:
        self._models, self.notes = load_models(run, config, with_base=False, may_replicate=True)
        try:
            vision = self._models.take_images() if rows.first_with_image else None
        except BadImage as error:
            raise UserError(f"{rows.first_with_image} has an image, but {error} Add dataset.images=ignore.") from None
        tokenizer = self._models.tokens.tokenizer
        self._responder = Responder(run, tokenizer, vision, rules=rows.rules, takes_classes=takes_classes)
        self._classes = self._responder.classes
        self._new_tokens = max(map(len, self._classes.values()), default=limits.max_new_tokens)
        self._rows, self._limits, self._first_error = rows, limits, ""
        self._has_thoughts = False
        self.counts = {"answered": 0, "errors": 0, "cut_short": 0}
        self.notes += self._responder.notes_on_replies()

    def answer_all(self, journal: Journal) -> None:
        """Answer the rows that the journal lacks, add them to it, and count the outcomes of all."""
        answered, total = sum(map(len, journal.windows())), self._rows.count
        answer = functools.partial(_answer, self._responder)
        replicas = self._models.devices.replicas_for(total - answered)
        results = answer_batches(self._models, "tuned", answer, self._batches(journal), replicas)
        with closing(results):
            for window, answers in results:
                journal.add(window, answers)
                answered += len(answers)
                report_progress(f"answering: {answered:,} of {total:,} rows", answered / total)
        for rows, answers in zip(self._rows.windows(), journal.windows(), strict=True):
            for at in sorted(answers):
                self._count(rows[at], answers[at])

    def added_columns(self) -> list[str]:
        """Those that the answers add to the rows' own."""
        columns = ["prediction"]
        if self._classes:
            columns.append("probability")
        if self._has_thoughts:
            columns.append("reasoning")
        if self.counts["cut_short"]:
            columns.append("cut")
        if self.counts["errors"]:
            columns.append("error")
        return columns

    def warnings(self) -> Iterator[str]:
        errors = self.counts["errors"]
        if errors:
            column = self._rows.column_for("error")
            yield f"rows without an answer: {errors:,}. The column {column} says why; first, {self._first_error}"
        cut = self.counts["cut_short"]
        if cut:
            column = self._rows.column_for("cut")
            yield f"replies that were cut short, by max_new_tokens or the model's limit: {cut:,}; see column {column}"

    def _batches(self, journal: Journal) -> Iterator[_Batch]:
        """The batches are planned as if none were done, so that each row has the company that it would have had."""
        limit = self._models.batch_limit(self._limits.batch_size, without_gpu=_BATCH_SIZE)
        earlier = journal.windows()
        for number, window in enumerate(self._rows.windows()):
            skipped = next(earlier, {}).keys()
            if len(skipped) == len(window):
                continue
            earlier.close()  # or it would read on into what is added now
            prompts, errors = {}, {}
            for at, row in enumerate(window):
                try:
                    prompts[at] = self._ids(row)
                except (BrokenRow, BadImage) as error:
                    errors[at] = {"prediction": None, "error": str(error)}
            if errors.keys() - skipped:
                yield _Batch(number, errors=errors)
            lengths = {at: len(ids) for at, ids in prompts.items()}
            for places, room in batches(lengths, limit, self._new_tokens, self._models.max_positions):
                asked = {at: prompts[at] for at in places if at not in skipped}
                if asked:
                    yield _Batch(number, asked, room)

    def _ids(self, row: InputRow) -> Sequence[int]:
        if isinstance(row.prompt, str):
            raise BrokenRow(row.prompt)
        positions = self._models.max_positions
        is_vast = positions and len(text_in(row.prompt)) > MAX_CHARACTERS_PER_TOKEN * positions  # not worth tokenizing
        ids = () if is_vast else self._responder.prompter.with_images(row.prompt)
        if is_vast or (positions and len(ids) + (self._new_tokens if self._classes else 1) > positions):
            raise BrokenRow(f"the prompt is too long: it leaves no room in the model's {positions:,} positions.")
        return ids

    def _count(self, row: InputRow, result: Result) -> None:
        self.counts["errors" if "error" in result else "answered"] += 1
        self.counts["cut_short"] += bool(result.get("cut"))
        self._has_thoughts |= "reasoning" in result
        if "error" in result and not self._first_error:
            self._first_error = f"{row.origin}: {result['error']}"


def _answer(responder: Responder, model: Any, batch: _Batch) -> tuple[int, Answers]:
    """The batch's window, and its rows' results. This may run in another process."""
    if batch.errors:
        return batch.window, batch.errors
    ask = functools.partial(responder.replies, model, max_new_tokens=batch.room, with_probability=True)
    results: Answers = {}
    for at, reply in zip(batch.prompts, halving(ask, list(batch.prompts.values())), strict=True):
        results[at] = _result(reply, responder.prompter.tokenizer.decode(list(batch.prompts[at][-END_OF_PROMPT:])))
    return batch.window, results


def _result(reply: Reply, end_of_prompt: str) -> Result:
    if reply.probability is not None:  # it is one of the classes
        return {"prediction": reply.text, "cut": False, "probability": round(reply.probability, 6)}
    thought, answer = part_reply(reply.text, end_of_prompt)
    result = {"prediction": answer, "cut": not reply.has_ended}
    if thought:
        result["reasoning"] = thought
    return result
