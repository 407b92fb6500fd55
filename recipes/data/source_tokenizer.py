"""Tokenizes a source on all cores, unless the cache has the same content under the same tokenizer and settings."""

from __future__ import annotations

import functools
import gc
import itertools
import json
import multiprocessing
from collections.abc import Callable, Generator, Iterable
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import xxhash

from recipes.core.config import DatasetConfig
from recipes.core.errors import RunError, UserError
from recipes.core.rows import RowKind
from recipes.core.run import BaseModel
from recipes.data.audit import broken_rows_message
from recipes.data.batch_tokenizer import BatchTokenizer, TokenizedBatch
from recipes.data.batches import SourceContent
from recipes.data.cache import cached
from recipes.data.formats.advice import explain_unused_columns
from recipes.data.formats.unused_columns import columns_that_stop_the_run
from recipes.data.prompt_rules import PromptRules
from recipes.data.readers.selection import RUN_WIDE_KEYS
from recipes.data.row_counts import RowCounts
from recipes.data.store import TokenizedSource, append_image_stamps, images_are_unchanged, write_record, write_tokens
from recipes.data.tokenize.labels import Labeller
from recipes.data.tokenize.tokenizer import Vocabulary
from recipes.distributed.watchdog import pulse
from recipes.images.locator import LARGEST_ROW_GROUP, ImageLocator
from recipes.run_folder.identity import digest_of
from recipes.system.cpu import usable_cores
from recipes.system.workers import Item, Result, in_workers
from recipes.terminal.progress import report_progress

# The libraries whose version could change the tokens.
_LIBRARIES = ("transformers", "tokenizers", "jinja2", "chardet", "clevercsv", "openpyxl", "xlrd", "pyarrow", "pillow")
# After this many rows the unused columns are judged, so that a large file need not be read to its end to be refused.
_ROWS_TO_JUDGE_COLUMNS = 2000
_BATCHES_WITHOUT_WORKERS = 4  # so few are not worth starting workers for
_MAX_WORKERS = 16  # one reader cannot keep more busy
_COPIED_IMAGES_NOTE = (
    "{:,} images of {} are copied into the cache, as they cannot be read one by one where they are. They can be in "
    "files of their own, in base64 in an uncompressed file, in Arrow, and in Parquet with row groups of up to "
    f"{LARGEST_ROW_GROUP // 10**6} MB"
)


class SourceTokenizer:
    """Tokenizes sources for one model and one kind of row. `rules` are given when a finished run is to be scored."""

    def __init__(
        self, vocabulary: Vocabulary, model: BaseModel, max_length: int, kind: RowKind, rules: PromptRules | None
    ) -> None:
        if rules:  # fix every switch, or else each row's own reply would decide whether the model is asked to think
            rules = replace(rules, switches={**vocabulary.template.default_thinking_options(), **rules.switches})
        self.vocabulary = vocabulary
        self.labeller = Labeller(vocabulary, model, max_length)
        self._kind = kind
        self._rules = rules
        self._key_of_settings = [
            _code_digest(),
            _vocabulary_digest(vocabulary),
            [model.vocabulary_size, model.stop_token_ids],
            max_length,
            kind.name,
            repr(rules),
        ]

    def tokenize(self, content: SourceContent) -> TokenizedSource:
        """Return the source's tokens from the cache, after tokenizing the source into the cache if need be."""
        build = functools.partial(self._build_entry, content)
        folder = cached(self._cache_key(content), build, is_current=images_are_unchanged)
        return TokenizedSource.open(folder)

    def _cache_key(self, content: SourceContent) -> str:
        """Return a digest of all that decides the source's tokens: code, tokenizer, settings and content."""
        source = content.source
        source_settings = source.config.model_dump(exclude=set(RUN_WIDE_KEYS))
        key = [self._key_of_settings, source.key, source_settings, content.digest]

        vision = self.vocabulary.vision
        if vision:
            # The same rows in another folder name other images. Rows without a file name them from the working folder.
            locations = [file.absolute() for file in source.files] or [Path.cwd()]
            key += [vision.settings, vision.expansion(vision.probe), locations]
        return digest_of(key)

    def _build_entry(self, content: SourceContent, folder: Path) -> None:
        """Tokenize the source, and write its tokens and counts into `folder`, an unfinished cache entry."""
        source = content.source
        locator = ImageLocator(folder, known_as=folder.with_suffix(""))
        counts = RowCounts()
        batch_tokenizer = BatchTokenizer(self.labeller, source.config, self._kind, self._rules)

        def count_and_check(batch: TokenizedBatch) -> TokenizedBatch:
            """Add up a batch's counts, stop at a fault in the data, and locate the batch's images for writing."""
            counts.add(batch.counts)
            if counts.broken and not source.config.skip_broken:
                raise UserError(broken_rows_message(counts))
            if counts.read >= _ROWS_TO_JUDGE_COLUMNS:
                self._check_unused_columns(counts, source.config)

            batch.images = [[locator.locate(image) for image in images] for images in batch.images]
            if batch.stamps:
                append_image_stamps(folder, batch.stamps)
            report_progress(f"tokenizing {source}: {counts.read:,} rows", content.share_read())
            pulse()
            return batch

        with closing(_map_in_parallel(batch_tokenizer.tokenize, content.batches())) as batches:
            digest = write_tokens(folder, map(count_and_check, batches))
        self._check_unused_columns(counts, source.config)

        for text, is_warning in source.remarks:
            counts.add_remark(text, origin="", is_warning=is_warning, rows=0)
        if locator.copied and source.config.images != "fetch":
            counts.notes.add(_COPIED_IMAGES_NOTE.format(locator.copied, source), origin="", rows=0)
        write_record(folder, counts, digest)

    def _check_unused_columns(self, counts: RowCounts, config: DatasetConfig) -> None:
        """Refuse to train if a column that could matter is unused, until the user says what to do with the column."""
        if self._rules is not None:  # rows that are only scored teach nothing, so the audit's warning is enough
            return
        columns = columns_that_stop_the_run(counts.left_over, config)
        if columns:
            raise UserError(explain_unused_columns(columns, config, self._kind))


def _vocabulary_digest(vocabulary: Vocabulary) -> str:
    """Return a digest of all about the tokenizer and its chat template that decides how text becomes tokens."""
    tokenizer = vocabulary.tokenizer
    definition = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else json.dumps(tokenizer.get_vocab())
    settings = [type(tokenizer).__name__, tokenizer.special_tokens_map, tokenizer.chat_template, vocabulary.added]
    return digest_of([xxhash.xxh3_128_hexdigest(definition.encode()), settings, tokenizer.encode("a b")])


@functools.cache
def _code_digest() -> str:
    """Return a digest of our code that reads rows, and of library versions, so that an update tokenizes anew."""
    files: list[Path] = []
    for package in ("data", "images", "answers"):
        folder = Path(__file__).parents[1] / package
        files += [file for file in folder.rglob("*") if file.suffix in (".py", ".jinja")]
    code = b"".join(file.read_bytes() for file in sorted(files))
    return digest_of([xxhash.xxh3_128_hexdigest(code), [metadata.version(name) for name in _LIBRARIES]])


def _map_in_parallel(work: Callable[[Item], Result], items: Iterable[Item]) -> Generator[Result]:
    """Yield `work(item)` for each item, in order. The first few items are done here, and the rest in worker processes.

    The workers are forked, so they start at once and have the tokenizer and its templates exactly as they are here.
    """
    items = iter(items)
    workers = _worker_count()
    if workers > 1:
        yield from map(work, itertools.islice(items, _BATCHES_WITHOUT_WORKERS))
    else:
        yield from map(work, items)

    was_frozen = gc.get_freeze_count() > 0  # by the program that calls us
    gc.freeze()  # a garbage collection writes to every object, so each worker would end up with a copy of them all
    try:
        yield from in_workers(lambda worker_number: work, items, workers, "fork")
    except BrokenProcessPool:
        raise RunError("a process that tokenizes the data was killed, perhaps for want of memory.") from None
    finally:
        if not was_frozen:
            gc.unfreeze()


def _worker_count() -> int:
    """Return how many processes should tokenize."""
    if multiprocessing.current_process().daemon:  # a daemon process may not have children
        return 1
    return min(_MAX_WORKERS, usable_cores())
