"""The files of one tokenized source in the cache: an Arrow file that every rank maps, and the counts of its rows."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from recipes.data.batch_tokenizer import TokenizedBatch
from recipes.data.row_counts import RowCounts
from recipes.images.references import IMAGE_REFS, serialize_images
from recipes.images.sources import Stamp, stamp_of
from recipes.run_folder.identity import digest_of
from recipes.terminal.console import escape_control_characters

if TYPE_CHECKING:
    from datasets import Dataset
    from numpy.typing import NDArray

_TOKENS_FILE = "tokens.arrow"
_ORIGINS_FILE = "origins.arrow"
_PROMPTS_FILE = "prompts.u64"
_CONTEXTS_FILE = "contexts.u64"
_CLASSES_FILE = "classes.u64"
_STAMPS_FILE = "image_files.jsonl"
_RECORD_FILE = "record.json"


@dataclass(frozen=True)
class TokenizedSource:
    """A source's entry in the cache. Each method that reads a file gives one item for each sequence, in file order."""

    folder: Path
    counts: RowCounts
    digest: str  # of the tokens and images alone, wherever they came from

    @classmethod
    def open(cls, folder: Path) -> TokenizedSource:
        """Read the counts and the digest that `write_record` wrote in a cache entry."""
        record = json.loads((folder / _RECORD_FILE).read_bytes())
        return cls(folder, RowCounts.from_json(record["counts"]), record["digest"])

    def sequences(self) -> Dataset:
        """Return the tokenized sequences, mapped from disk."""
        from datasets import Dataset

        return Dataset.from_file(str(self.folder / _TOKENS_FILE))

    def origins(self) -> Dataset:
        """Return the place of each sequence's row in its file, in the column `origin`."""
        from datasets import Dataset

        return Dataset.from_file(str(self.folder / _ORIGINS_FILE))

    def prompt_digests(self) -> NDArray[Any]:
        """Return a digest of each sequence's prompt, which for a chat is its first question."""
        import numpy

        return numpy.fromfile(self.folder / _PROMPTS_FILE, numpy.uint64)

    def context_digests(self) -> NDArray[Any]:
        """Return a digest of all that comes before each sequence's last reply."""
        import numpy

        return numpy.fromfile(self.folder / _CONTEXTS_FILE, numpy.uint64)

    def class_digests(self) -> NDArray[Any]:
        """Return a digest of each sequence's class, which has a meaning only if the replies are classes."""
        import numpy

        return numpy.fromfile(self.folder / _CLASSES_FILE, numpy.uint64)


def write_tokens(folder: Path, batches: Iterable[TokenizedBatch]) -> str:
    """Write the batches' sequences, origins and digests into `folder`, and return a digest of the tokens and images."""
    import pyarrow

    digests: dict[str, xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)
    origins_schema = pyarrow.schema({"origin": pyarrow.string()})
    with ExitStack() as stack:
        prompts_file = stack.enter_context((folder / _PROMPTS_FILE).open("wb"))
        contexts_file = stack.enter_context((folder / _CONTEXTS_FILE).open("wb"))
        classes_file = stack.enter_context((folder / _CLASSES_FILE).open("wb"))
        origins_writer = stack.enter_context(pyarrow.ipc.new_stream(str(folder / _ORIGINS_FILE), origins_schema))
        tokens_writer = None  # opened at the first sequences, whose columns decide the schema

        for batch in batches:
            if not batch.prompt_digests:  # every row was dropped
                continue
            tokens = _as_record_batch(batch)
            if tokens_writer is None:
                tokens_writer = stack.enter_context(pyarrow.ipc.new_stream(str(folder / _TOKENS_FILE), tokens.schema))
            tokens_writer.write_batch(tokens)
            origins = [escape_control_characters(origin) for origin in batch.origins]
            origins_writer.write_batch(pyarrow.record_batch([origins], origins_schema))
            prompts_file.write(batch.prompt_digests)
            contexts_file.write(batch.context_digests)
            classes_file.write(batch.class_digests)
            _update_digests(digests, batch)
    return digest_of({name: digest.hexdigest() for name, digest in digests.items()})


def write_record(folder: Path, counts: RowCounts, digest: str) -> None:
    """Write a source's row counts and the digest of its tokens into its cache entry."""
    (folder / _RECORD_FILE).write_text(json.dumps({"counts": counts.to_json(), "digest": digest}), encoding="utf-8")


def append_image_stamps(folder: Path, stamps: Mapping[str, Stamp]) -> None:
    """Add image files' paths and stamps to a cache entry, so that `images_are_unchanged` can later detect a change."""
    with (folder / _STAMPS_FILE).open("a", encoding="utf-8") as file:
        for path, stamp in stamps.items():
            file.write(json.dumps([path, stamp]) + "\n")


def images_are_unchanged(folder: Path) -> bool:
    """Return whether each image file is as it was when the cache entry was built, and each missing one still is."""
    if not (folder / _STAMPS_FILE).exists():
        return True
    with (folder / _STAMPS_FILE).open("rb") as file:
        for line in file:
            path, stamp = json.loads(line)
            if stamp_of(path) != stamp:
                return False
    return True


def _as_record_batch(batch: TokenizedBatch) -> Any:
    """Return the batch as an Arrow record batch with a row for each sequence."""
    import numpy
    import pyarrow

    columns = {}
    for name, ids in batch.ids.items():
        offsets = numpy.cumsum([0, *batch.lengths[name]], dtype=numpy.int32)
        columns[name] = pyarrow.ListArray.from_arrays(offsets, numpy.asarray(ids))
    if batch.images:
        columns[IMAGE_REFS] = pyarrow.array([serialize_images(images) for images in batch.images], pyarrow.string())
    return pyarrow.record_batch(columns)


def _update_digests(digests: dict[str, xxhash.xxh3_128], batch: TokenizedBatch) -> None:
    """Feed each of the batch's columns to a digest of its own, so that it does not matter where the batches end.

    These digests and their names are part of a stored run's identity, so they must not change.
    """
    for images in batch.images:
        digests[IMAGE_REFS].update(ascii([image.digest for image in images]).encode())
    for name, ids in batch.ids.items():
        digests[name].update(ids)
        digests[f"sizes of {name}"].update(batch.lengths[name])
