"""The rows to answer. They are read once, before the model loads, and wait on the disk."""

from __future__ import annotations

import functools
import itertools
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import xxhash

from recipes.core.config import Config, DatasetConfig
from recipes.core.errors import UserError
from recipes.data.examples import BrokenRow, PartlyRead, UselessRow, images_in, with_read_images
from recipes.data.formats.detection import ONLY_PROMPTS
from recipes.data.formats.images import passed_over
from recipes.data.formats.prompts import Prompt, PromptReader
from recipes.data.limits import check_limits
from recipes.data.prepare import check_data
from recipes.data.prompt_rules import PromptRules
from recipes.data.readers.selection import select_sources
from recipes.data.rules_of_run import prompt_rules_of
from recipes.images.references import BadImage
from recipes.images.sources import ImageReader
from recipes.predict.tables import check_size
from recipes.run_folder.finished_run import FinishedRun
from recipes.system.permissions import keep_as_private_as
from recipes.terminal.console import warn
from recipes.terminal.progress import busy, report_progress

WINDOW = 512  # rows that are held at once, and sorted by length among themselves
_INHERITED = ("columns", "prompt", "completion")
_OF_TRAINING = ("eval_", "max_length", "long_replies", "max_prompt_length", "max_pixels", "train_on", "seed")
Result = dict[str, Any]  # `prediction`, `cut`, and perhaps `probability` or `reasoning`; or `error`


@dataclass(frozen=True)
class InputRow:
    origin: str
    values: dict[str, Any]
    prompt: Prompt | str  # or what is wrong with it


class Rows:
    def __init__(self, spool: IO[bytes], rules: PromptRules) -> None:
        self._spool, self._digest = spool, xxhash.xxh3_128(ascii(rules).encode())
        self.rules, self.count, self.first_with_image = rules, 0, ""
        self.notes: list[str] = []
        self.columns: dict[str, None] = {}

    @property
    def digest(self) -> str:
        return self._digest.hexdigest()

    def add(self, window: list[InputRow]) -> None:
        pickle.dump(window, self._spool)
        self._digest.update(ascii([row.prompt for row in window]).encode())
        self.columns |= dict.fromkeys(name for row in window for name in row.values)
        self.count += len(window)
        pictured = (row.origin for row in window if not isinstance(row.prompt, str) and images_in(row.prompt))
        self.first_with_image = self.first_with_image or next(pictured, "")

    def windows(self) -> Iterator[list[InputRow]]:
        self._spool.seek(0)
        for _ in range(0, self.count, WINDOW):
            yield pickle.load(self._spool)

    def beside(self, results: Iterable[Mapping[int, Result]], added: Sequence[str]) -> Iterator[list[dict[str, Any]]]:
        """The output's rows, window by window, with those parts of each result that are among the `added` columns."""
        for window, answers in zip(self.windows(), results, strict=True):
            yield [
                row.values | {self.column_for(name): answers[at][name] for name in added if name in answers[at]}
                for at, row in enumerate(window)
            ]

    def column_for(self, name: str) -> str:
        """A column of the input is never replaced."""
        names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        return next(free for free in names if free not in self.columns)


@contextmanager
def spooled_rows(run: FinishedRun, config: Config, to: Path) -> Iterator[Rows]:
    dataset = _as_the_runs(run, config)
    check_data(config, has_table=False)
    to.parent.mkdir(parents=True, exist_ok=True)
    keep_as_private_as(file for source in select_sources(dataset).training for file in source.local_files)
    with tempfile.TemporaryFile(dir=to.parent) as spool:
        rows, is_usable = Rows(spool, prompt_rules_of(run, config)), False
        with busy("reading the rows"):
            every = _read(run, dataset, rows.rules, rows.notes)
            while window := list(itertools.islice(every, WINDOW)):
                is_usable = is_usable or any(not isinstance(row.prompt, str) for row in window)
                rows.add(window)
                check_size(to, rows.count)
                report_progress(f"reading the rows: {rows.count:,}")
        if not rows.count:
            raise UserError(f"{dataset.path or 'the mix'} has no rows. Check the data.")
        if not is_usable:
            first = next(rows.windows())[0]
            raise UserError(f"{first.origin}: {first.prompt}")
        renamed = rows.column_for("prediction")
        if renamed != "prediction":
            rows.notes.append(f"the rows have a column prediction, so the answers are in {renamed}")
        if dataset.images == "ignore" and "dataset.images" not in config.given:
            rows.notes += passed_over(rows.columns)
        elif run.learnt_images and not rows.first_with_image and dataset.images != "ignore":
            warn("the run learnt from images, and no row here has one. Name their column: dataset.columns.images=YOURS")
        yield rows


def _as_the_runs(run: FinishedRun, config: Config) -> DatasetConfig:
    given = config.given_in("dataset")
    if not (config.dataset.path or config.dataset.mix):
        raise UserError("name the rows to answer with dataset.path=FILE.")
    idle = sorted(key for key in given if key.startswith(_OF_TRAINING))
    if idle:
        raise UserError(f"dataset.{idle[0]} is for training. Leave it out.")
    inherited = {key: getattr(run.dataset, key) for key in _INHERITED} | {"documents": "line"}
    inherited |= {"format": "trl"} if run.dataset.format == "trl" else {}
    inherited |= {"images": "ignore"} if run.dataset.images == "ignore" else {}
    inherited |= {"prompt": None} if "columns" in given else {}
    return config.dataset.model_copy(update={key: value for key, value in inherited.items() if key not in given})


def _read(run: FinishedRun, dataset: DatasetConfig, rules: PromptRules, notes: list[str]) -> Iterator[InputRow]:
    for source in select_sources(dataset).training:
        learnt = "text" if run.learnt_plain_text else run.learnt_format
        reader = PromptReader(source.config, learnt=learnt, is_templated_later=rules.template is not None)
        if source.config.format != "text":
            source.config = source.config.model_copy(update={"format": ONLY_PROMPTS, "completion": None})
        source.config = source.config.model_copy(update={"skip_broken": True})
        source.keeps_every_row, images = True, ImageReader.of(source.config)
        for origin, values in source.rows():
            kept = values.cells if isinstance(values, PartlyRead) else {}
            try:
                if isinstance(values, Exception):
                    raise values
                check_limits(values)
                kept = {str(name): value for name, value in values.items()}
                read = functools.partial(images.read, data_file=source.current_file)
                yield InputRow(origin, kept, with_read_images(reader.read(values), read))
            except (BrokenRow, UselessRow, BadImage) as error:
                yield InputRow(origin, kept, str(error))
        notes += [remark.text for remark in (*source.found, *source.remarks)]
