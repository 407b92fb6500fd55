"""Tokenizes a source, unless the cache has the same content under the same tokenizer and settings."""

from __future__ import annotations

import functools
import json
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from importlib import metadata
from pathlib import Path
from typing import IO

import xxhash

from recipes.core.errors import UserError
from recipes.core.plugin import Plugin
from recipes.core.rows import RowKind
from recipes.core.run import BaseModel
from recipes.data.audit import broken_rows
from recipes.data.batch_tokenizer import BatchTokenizer, TokenizedBatch
from recipes.data.batches import pickled_batches, row_plugins
from recipes.data.cache import cache_root, cached, explaining_disk_errors
from recipes.data.readers.selection import OF_THE_WHOLE
from recipes.data.readers.source import Source
from recipes.data.row_counts import RowCounts
from recipes.data.store import Stored, write_record, write_tokens
from recipes.data.tokenize.labels import Labeller
from recipes.data.tokenize.tokenizer import Vocabulary
from recipes.data.workers import in_parallel
from recipes.distributed.watchdog import pulse
from recipes.run_folder.durable import blocks_of
from recipes.run_folder.identity import digest_of
from recipes.terminal.progress import report_progress

_LIBRARIES = ("transformers", "tokenizers", "jinja2", "chardet", "openpyxl", "python-calamine", "pyarrow")


class SourceTokenizer:
    def __init__(
        self, vocabulary: Vocabulary, model: BaseModel, max_length: int, plugins: Mapping[str, Plugin], rows: RowKind
    ) -> None:
        self.labeller = Labeller(vocabulary, model, max_length)
        self._plugins, self._rows = row_plugins(plugins), rows
        of_model = [model.vocabulary_size, model.stop_token_ids]
        self._method = [_code_digest(), _vocabulary_digest(vocabulary), of_model, max_length, rows.name]

    def stored(self, source: Source) -> Stored:
        with ExitStack() as stack:
            batches: Iterable[bytes] = pickled_batches(source, self._plugins)
            share: Callable[[], float | None] = lambda: source.share_read  # noqa: E731
            # A table has no bytes, a plugin may read anything, and the rest of a file may be vast: rows tell instead.
            if self._plugins or source.table is not None or source.config.max_rows:
                with explaining_disk_errors():
                    spool = stack.enter_context(tempfile.TemporaryFile(dir=cache_root()))
                    content, size = _spooled(batches, spool, source), spool.tell()
                batches, share = _unspooled(spool, size), lambda: spool.tell() / size
            else:
                content = _files_digest(source)
            settings = source.config.model_dump(exclude=set(OF_THE_WHOLE))
            key = digest_of([self._method, source.key, settings, content, source.remarks])
            return Stored.open(cached(key, functools.partial(self._build, source, batches, share)))

    def _build(self, source: Source, batches: Iterable[bytes], share: Callable[[], float | None], folder: Path) -> None:
        counts, of_batches = RowCounts(), BatchTokenizer(self.labeller, source.config, self._rows)

        def counted(tokenized: TokenizedBatch) -> TokenizedBatch:
            counts.add(tokenized.counts)
            if counts.broken and not source.config.skip_broken:
                raise UserError(broken_rows(counts))
            report_progress(f"tokenizing {source}: {counts.read:,} rows", share())
            pulse()
            return tokenized

        with closing(in_parallel(of_batches.tokenize, batches)) as results:
            digest = write_tokens(folder, map(counted, results))
        for text, is_warning in source.remarks:
            (counts.warnings if is_warning else counts.notes).add(text, "", rows=0)
        write_record(folder, counts, digest)


def _spooled(batches: Iterable[bytes], spool: IO[bytes], source: Source) -> str:
    digest = xxhash.xxh3_128()
    for batch in batches:
        pickle.dump(batch, spool)
        digest.update(batch)
        report_progress(f"reading {source}", source.share_read)
        pulse()
    return digest.hexdigest()


def _unspooled(spool: IO[bytes], size: int) -> Iterator[bytes]:
    spool.seek(0)
    while spool.tell() < size:
        yield pickle.load(spool)


def _files_digest(source: Source) -> str:
    """Their names count too: a name can tell the container, and messages quote it."""
    digest = xxhash.xxh3_128()
    for path in source.files:
        try:
            digest.update(ascii((str(path), path.stat().st_size)).encode())
            for block in blocks_of(path):
                digest.update(block)
        except OSError as error:
            raise UserError(f"{path} cannot be read: {error.strerror}. Check the file and its permissions.") from None
    return digest.hexdigest()


def _vocabulary_digest(vocabulary: Vocabulary) -> str:
    tokenizer = vocabulary.tokenizer
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else json.dumps(tokenizer.get_vocab())
    settings = [type(tokenizer).__name__, tokenizer.special_tokens_map, tokenizer.chat_template, vocabulary.added]
    return digest_of([xxhash.xxh3_128_hexdigest(rules.encode()), settings, tokenizer.encode("a b")])


@functools.cache
def _code_digest() -> str:
    files = sorted(file for file in Path(__file__).parent.rglob("*") if file.suffix in (".py", ".jinja"))
    code = xxhash.xxh3_128_hexdigest(b"".join(map(Path.read_bytes, files)))
    return digest_of([code, [metadata.version(name) for name in _LIBRARIES]])
