"""The rows to answer. They are read once, before the model loads, and kept in a temporary file."""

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
from recipes.data.examples import BrokenRow, Chat, Message, PartlyRead, UselessRow, images_in, with_read_images
from recipes.data.formats.detection import ONLY_PROMPTS
from recipes.data.formats.images import notes_on_ignored_images
from recipes.data.formats.prompts import Prompt, PromptReader
from recipes.data.limits import check_limits
from recipes.data.prepare import check_data
from recipes.data.prompt_rules import PromptRules
from recipes.data.readers.selection import select_sources
from recipes.data.rules_of_run import prompt_rules_of
from recipes.images.references import BadImage
from recipes.images.sources import ImageReader
from recipes.predict.references import ReferenceReader
from recipes.predict.tables import check_size
from recipes.run_folder.finished_run import FinishedRun
from recipes.system.permissions import keep_as_private_as
from recipes.terminal.console import warn
from recipes.terminal.progress import busy, report_progress

WINDOW = 512  # the rows that are in memory at once, and are sorted by length among themselves
_INHERITED_SETTINGS = ("columns", "prompt", "completion")
_TRAINING_ONLY_PREFIXES = ("eval_", "max_length", "long_replies", "max_prompt_length", "max_pixels", "train_on", "seed")
Result = dict[str, Any]  # `prediction`, `cut`, and perhaps `probability` or `reasoning`; or `error`


@dataclass(frozen=True)
class InputRow:
    """One row of the input, with the prompt that was read from it."""

    origin: str  # where the row is in the input, for messages
    values: dict[str, Any]  # its cells, which are copied to the output
    prompt: Prompt | str  # a string is the reason why the row has no prompt
    reference: Message | None = None  # the right reply, if the row has one


class SpooledRows:
    """The input's rows, pickled to a temporary file in windows of `WINDOW` rows so that they can be read again."""

    def __init__(self, spool: IO[bytes], rules: PromptRules) -> None:
        self._spool = spool
        self._digest = xxhash.xxh3_128(ascii(rules).encode())
        self.rules = rules
        self.count = 0
        self.reference_count = 0
        self.has_usable_row = False
        self.first_with_image = ""  # the origin of that row, if there is one
        self.notes: list[str] = []
        self.columns: dict[str, None] = {}  # a set that keeps its order

    @property
    def digest(self) -> str:
        """A hash of the prompt rules and of every row's prompt."""
        return self._digest.hexdigest()

    def add(self, window: list[InputRow]) -> None:
        """Append a window of rows to the file, and update the digest, the columns and the count."""
        pickle.dump(window, self._spool)
        self._digest.update(ascii([row.prompt for row in window]).encode())
        self.count += len(window)
        for row in window:
            self.columns.update(dict.fromkeys(row.values))
            if isinstance(row.prompt, str):
                continue
            self.has_usable_row = True
            if row.reference:
                self.reference_count += 1
            if not self.first_with_image and images_in(row.prompt):
                self.first_with_image = row.origin

    def windows(self) -> Iterator[list[InputRow]]:
        """Yield the windows of rows, read from the start of the file."""
        self._spool.seek(0)
        for _ in range(0, self.count, WINDOW):
            yield pickle.load(self._spool)

    def with_results(
        self, results: Iterable[Mapping[int, Result]], added_columns: Sequence[str]
    ) -> Iterator[list[dict[str, Any]]]:
        """Yield the output's rows, window by window: each input row, and the `added_columns` that its result has."""
        output_names = {name: self.unused_column_name(name) for name in added_columns}
        for window, window_results in zip(self.windows(), results, strict=True):
            output_rows = []
            for index, row in enumerate(window):
                result = window_results[index]
                added_cells = {output_names[name]: result[name] for name in added_columns if name in result}
                output_rows.append(row.values | added_cells)
            yield output_rows

    def unused_column_name(self, name: str) -> str:
        """Return `name`, or name_2, name_3 and so on if the input has that column, which must not be replaced."""
        candidate = name
        number = 1
        while candidate in self.columns:
            number += 1
            candidate = f"{name}_{number}"
        return candidate


@contextmanager
def spooled_rows(run: FinishedRun, config: Config, to: Path) -> Iterator[SpooledRows]:
    """Read all input rows into a temporary file beside `to`, and yield them. Raise a `UserError` if none is usable."""
    dataset = _dataset_settings(run, config)
    check_data(config, has_table=False)
    to.parent.mkdir(parents=True, exist_ok=True)
    keep_as_private_as(file for source in select_sources(dataset).training for file in source.local_files)

    with tempfile.TemporaryFile(dir=to.parent) as spool:
        rows = SpooledRows(spool, prompt_rules_of(run, config))
        with busy("reading the rows"):
            unread = _read_rows(run, dataset, rows.rules, rows.notes)
            while True:
                window = list(itertools.islice(unread, WINDOW))
                if not window:
                    break
                rows.add(window)
                check_size(to, rows.count)
                report_progress(f"reading the rows: {rows.count:,}")

        if not rows.count:
            raise UserError(f"{dataset.path or 'the mix'} has no rows. Check the data.")
        if not rows.has_usable_row:
            first = next(rows.windows())[0]
            raise UserError(f"{first.origin}: {first.prompt}")
        prediction_column = rows.unused_column_name("prediction")
        if prediction_column != "prediction":
            rows.notes.append(f"the rows have a column prediction, so the answers are in {prediction_column}")
        if dataset.images == "ignore" and "dataset.images" not in config.given:
            rows.notes += notes_on_ignored_images(rows.columns)
        elif run.learnt_images and not rows.first_with_image and dataset.images != "ignore":
            warn("the run learnt from images, and no row here has one. Name their column: dataset.columns.images=YOURS")
        yield rows


def _dataset_settings(run: FinishedRun, config: Config) -> DatasetConfig:
    """Return the settings for reading the input: those that the user gave, with the run's own as their defaults."""
    given = config.given_in("dataset")
    if not (config.dataset.path or config.dataset.mix):
        raise UserError("name the rows to answer with dataset.path=FILE.")
    for key in sorted(given):
        if key.startswith(_TRAINING_ONLY_PREFIXES):
            raise UserError(f"dataset.{key} is for training. Leave it out.")

    defaults = {key: getattr(run.dataset, key) for key in _INHERITED_SETTINGS}
    defaults["documents"] = "line"
    if run.dataset.format == "trl":
        defaults["format"] = "trl"
    if run.dataset.images == "ignore":
        defaults["images"] = "ignore"
    if "columns" in given:  # the run's dataset.prompt names the run's columns
        defaults["prompt"] = None
    return config.dataset.model_copy(update={key: value for key, value in defaults.items() if key not in given})


def _read_rows(run: FinishedRun, dataset: DatasetConfig, rules: PromptRules, notes: list[str]) -> Iterator[InputRow]:
    """Yield every row of the input, and add the readers' remarks to `notes`. A broken row is yielded with its error."""
    learnt_format = "text" if run.learnt_plain_text else run.learnt_format
    for source in select_sources(dataset).training:
        reader = PromptReader(source.config, learnt=learnt_format, is_templated_later=rules.template is not None)
        references = ReferenceReader(source.config, run.record.run.recipe)
        if source.config.format != "text":
            source.config = source.config.model_copy(update={"format": ONLY_PROMPTS, "completion": None})
        source.config = source.config.model_copy(update={"skip_broken": True})
        source.keeps_every_row = True
        image_reader = ImageReader.of(source.config)

        for origin, values in source.rows():
            cells = {}
            if isinstance(values, PartlyRead):
                cells = values.cells
            try:
                if isinstance(values, Exception):
                    raise values
                check_limits(values)
                cells = {str(name): value for name, value in values.items()}
                read_image = functools.partial(image_reader.read, data_file=source.current_file)
                prompt = with_read_images(reader.read(values), read_image)
                reference = None
                if isinstance(prompt, Chat):
                    reference = references.read(values)
                yield InputRow(origin, cells, prompt, reference)
            except (BrokenRow, UselessRow, BadImage) as error:
                yield InputRow(origin, cells, str(error))
        notes.extend(remark.text for remark in (*source.file_remarks, *source.remarks))
