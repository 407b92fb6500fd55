"""Puts the rows to the model, batch by batch."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from recipes.core.config import Config
from recipes.core.errors import UserError
from recipes.data.examples import BrokenRow
from recipes.data.formats.prompts import text_in
from recipes.data.limits import MAX_CHARACTERS_PER_TOKEN
from recipes.images.references import BadImage
from recipes.inference.loading import load_models
from recipes.inference.prompting import Prompter
from recipes.planning.batching import batches, halving
from recipes.predict.inputs import WINDOW, InputRow, Result, Rows
from recipes.predict.journal import Answers, Journal
from recipes.run_folder.finished_run import FinishedRun
from recipes.terminal.progress import report_progress


@dataclass(frozen=True)
class Limits:
    batch_size: int
    max_new_tokens: int


class Answerer:
    def __init__(self, run: FinishedRun, config: Config, rows: Rows, classes: Sequence[str], limits: Limits) -> None:
        self._models, self.notes = load_models(run, config, with_base=False)
        try:
            vision = self._models.take_images() if rows.first_with_image else None
        except BadImage as error:
            raise UserError(f"{rows.first_with_image} has an image, but {error} Add dataset.images=ignore.") from None
        self._prompter = Prompter(run, self._models.tokens.tokenizer, rows.dataset.system_prompt, vision)
        self._classes = dict(zip(classes, self._prompter.reply_ids(classes), strict=True)) if classes else {}
        self._new_tokens = max(map(len, self._classes.values()), default=limits.max_new_tokens)
        self._rows, self._limits, self._first_error = rows, limits, ""
        self.counts = {"answered": 0, "errors": 0, "cut_short": 0}
        self.notes += [f"each answer is one of the run's {len(classes)} labels; classes=false frees it"] * bool(classes)

    def answer_all(self, journal: Journal) -> None:
        earlier = journal.windows()
        for number, window in enumerate(self._rows.windows()):
            answers = next(earlier, {})
            if len(answers) < len(window):
                earlier.close()  # or it would read on into what is added now
                for new in self._answers(window, frozenset(answers)):
                    journal.add(number, new)
                    answers |= new
                    done = number * WINDOW + len(answers)
                    report_progress(f"answering: {done:,} of {self._rows.count:,} rows", done / self._rows.count)
            for at in sorted(answers):
                self._count(window[at], answers[at])

    def warnings(self) -> Iterator[str]:
        if errors := self.counts["errors"]:
            column = self._rows.column_for("error")
            yield f"rows without an answer: {errors:,}. The column {column} says why; first, {self._first_error}"
        if cut := self.counts["cut_short"]:
            yield f"replies that were cut short, by max_new_tokens or the model's limit: {cut:,}"

    def _answers(self, window: list[InputRow], done: frozenset[int]) -> Iterator[Answers]:
        """The batches are planned as if none were done, so that each row has the company that it would have had."""
        prompts, errors = {}, {}
        for at, row in enumerate(window):
            try:
                prompts[at] = self._ids(row)
            except (BrokenRow, BadImage) as error:
                errors[at] = {"prediction": None, "error": str(error)}
        if errors.keys() - done:
            yield errors
        lengths, models = {at: len(ids) for at, ids in prompts.items()}, self._models
        for batch, room in batches(
            lengths, self._limits.batch_size, self._new_tokens, models.max_positions, on_cpu=models.on_cpu
        ):
            if batch := [at for at in batch if at not in done]:
                with models.using("tuned") as model:
                    results = halving(functools.partial(self._results, model, room), [prompts[at] for at in batch])
                yield dict(zip(batch, results, strict=True))

    def _results(self, model: Any, room: int, prompts: Sequence[Sequence[int]]) -> list[Result]:
        from recipes.inference.classes import classify
        from recipes.inference.generation import generate

        if self._classes:
            chosen = classify(model, prompts, self._classes, self._models.vision)
            return [{"prediction": name, "probability": round(probability, 6)} for name, probability in chosen]
        replies = generate(model, self._prompter.tokenizer, prompts, max_new_tokens=room, vision=self._models.vision)
        return [{"prediction": reply.text, "cut": not reply.has_ended} for reply in replies]

    def _ids(self, row: InputRow) -> Sequence[int]:
        if isinstance(row.prompt, str):
            raise BrokenRow(row.prompt)
        positions = self._models.max_positions
        is_vast = positions and len(text_in(row.prompt)) > MAX_CHARACTERS_PER_TOKEN * positions  # not worth tokenizing
        ids = () if is_vast else self._prompter.with_images(row.prompt)
        if is_vast or (positions and len(ids) + (self._new_tokens if self._classes else 1) > positions):
            raise BrokenRow(f"the prompt is too long: it leaves no room in the model's {positions:,} positions.")
        return ids

    def _count(self, row: InputRow, result: Result) -> None:
        self.counts["errors" if "error" in result else "answered"] += 1
        self.counts["cut_short"] += bool(result.get("cut"))
        if "error" in result and not self._first_error:
            self._first_error = f"{row.origin}: {result['error']}"
