"""Tokenizes a source, unless the cache has the same content under the same tokenizer and settings."""

from __future__ import annotations

import functools
import json
from contextlib import closing
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import xxhash

from recipes.core.config import DatasetConfig
from recipes.core.errors import UserError
from recipes.core.rows import RowKind
from recipes.core.run import BaseModel
from recipes.data.audit import broken_rows
from recipes.data.batch_tokenizer import BatchTokenizer, TokenizedBatch
from recipes.data.cache import cached
from recipes.data.content import Content
from recipes.data.formats.advice import about_unused_columns
from recipes.data.formats.unused_columns import must_be_settled
from recipes.data.prompt_rules import PromptRules
from recipes.data.readers.selection import OF_THE_WHOLE
from recipes.data.row_counts import RowCounts
from recipes.data.store import Stored, has_its_images, write_record, write_stamps, write_tokens
from recipes.data.tokenize.labels import Labeller
from recipes.data.tokenize.tokenizer import Vocabulary
from recipes.data.workers import in_parallel
from recipes.distributed.watchdog import pulse
from recipes.images.locator import LARGEST_ROW_GROUP, ImageLocator
from recipes.run_folder.identity import digest_of
from recipes.terminal.progress import report_progress

_LIBRARIES = ("transformers", "tokenizers", "jinja2", "chardet", "clevercsv", "openpyxl", "xlrd", "pyarrow", "pillow")
_ROWS_THAT_SHOW_A_COLUMN = 2000  # from then on a large file need not be read to its end to be refused
_COPIED = (
    "{:,} images of {} are copied into the cache, as they cannot be read one by one where they are. They can be in "
    "files of their own, in base64 in an uncompressed file, in Arrow, and in Parquet with row groups of up to "
    f"{LARGEST_ROW_GROUP // 10**6} MB"
)


class SourceTokenizer:
    def __init__(
        self, vocabulary: Vocabulary, model: BaseModel, max_length: int, rows: RowKind, rules: PromptRules | None
    ) -> None:
        if rules:  # or each row's own reply would decide whether the model is asked to think
            rules = replace(rules, switches={**vocabulary.template.usual_switches(), **rules.switches})
        self._rules = rules
        self.vocabulary, self.labeller, self._rows = vocabulary, Labeller(vocabulary, model, max_length), rows
        of_model = [model.vocabulary_size, model.stop_token_ids]
        self._method = [_code_digest(), _vocabulary_digest(vocabulary), of_model, max_length, rows.name, repr(rules)]

    def stored(self, content: Content) -> Stored:
        source = content.source
        key = [self._method, source.key, source.config.model_dump(exclude=set(OF_THE_WHOLE)), content.digest]
        if vision := self.vocabulary.vision:  # the same rows in another folder name other images
            key += [
                vision.settings,
                vision.expansion(vision.probe),
                [file.absolute() for file in source.files] or [Path.cwd()],
            ]
        return Stored.open(cached(digest_of(key), functools.partial(self._build, content), has_its_images))

    def _build(self, content: Content, folder: Path) -> None:
        source, places = content.source, ImageLocator(folder, known_as=folder.with_suffix(""))
        counts, of_batches = RowCounts(), BatchTokenizer(self.labeller, source.config, self._rows, self._rules)

        def counted(tokenized: TokenizedBatch) -> TokenizedBatch:
            counts.add(tokenized.counts)
            if counts.broken and not source.config.skip_broken:
                raise UserError(broken_rows(counts))
            if counts.read >= _ROWS_THAT_SHOW_A_COLUMN:
                self._check_unused_columns(counts, source.config)
            tokenized.images = [list(map(places.placed, images)) for images in tokenized.images]
            if tokenized.stamps:
                write_stamps(folder, tokenized.stamps)
            report_progress(f"tokenizing {source}: {counts.read:,} rows", content.share_read())
            pulse()
            return tokenized

        with closing(in_parallel(of_batches.tokenize, content.batches())) as results:
            digest = write_tokens(folder, map(counted, results))
        self._check_unused_columns(counts, source.config)
        for text, is_warning in source.remarks:
            (counts.warnings if is_warning else counts.notes).add(text, "", rows=0)
        if places.copied and source.config.images != "fetch":
            counts.notes.add(_COPIED.format(places.copied, source), "", rows=0)
        write_record(folder, counts, digest)

    def _check_unused_columns(self, counts: RowCounts, config: DatasetConfig) -> None:
        """Rows that are only scored teach nothing, so for them a warning will do."""
        if self._rules is None and (columns := must_be_settled(counts.left_over, config)):
            raise UserError(about_unused_columns(columns, config, self._rows))


def _vocabulary_digest(vocabulary: Vocabulary) -> str:
    tokenizer = vocabulary.tokenizer
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else json.dumps(tokenizer.get_vocab())
    settings = [type(tokenizer).__name__, tokenizer.special_tokens_map, tokenizer.chat_template, vocabulary.added]
    return digest_of([xxhash.xxh3_128_hexdigest(rules.encode()), settings, tokenizer.encode("a b")])


@functools.cache
def _code_digest() -> str:
    folders = (Path(__file__).parents[1] / package for package in ("data", "images"))
    files = sorted(file for folder in folders for file in folder.rglob("*") if file.suffix in (".py", ".jinja"))
    code = xxhash.xxh3_128_hexdigest(b"".join(map(Path.read_bytes, files)))
    return digest_of([code, [metadata.version(name) for name in _LIBRARIES]])
