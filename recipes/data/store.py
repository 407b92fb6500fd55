"""The tokens of one source on disk: an Arrow file that every rank maps, and the counts of its rows."""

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
from recipes.images.references import IMAGE_REFS, as_cell
from recipes.images.sources import Stamp, stamp_of
from recipes.run_folder.identity import digest_of
from recipes.terminal.console import spelt_out

if TYPE_CHECKING:
    from datasets import Dataset
    from numpy.typing import NDArray

_TOKENS, _ORIGINS, _PROMPTS, _RECORD = "tokens.arrow", "origins.arrow", "prompts.u64", "record.json"
_CONTEXTS, _STAMPS = "contexts.u64", "image_files.jsonl"


@dataclass(frozen=True)
class Stored:
    folder: Path
    counts: RowCounts
    digest: str  # of the tokens and images alone, wherever they came from

    @classmethod
    def open(cls, folder: Path) -> Stored:
        record = json.loads((folder / _RECORD).read_bytes())
        return cls(folder, RowCounts.from_json(record["counts"]), record["digest"])

    def sequences(self) -> Dataset:
        from datasets import Dataset

        return Dataset.from_file(str(self.folder / _TOKENS))

    def origins(self) -> Dataset:
        """Where in its file each sequence's row is."""
        from datasets import Dataset

        return Dataset.from_file(str(self.folder / _ORIGINS))

    def prompts(self) -> NDArray[Any]:
        import numpy

        return numpy.fromfile(self.folder / _PROMPTS, numpy.uint64)

    def contexts(self) -> NDArray[Any]:
        import numpy

        return numpy.fromfile(self.folder / _CONTEXTS, numpy.uint64)


def write_tokens(folder: Path, batches: Iterable[TokenizedBatch]) -> str:
    """Returns their digest, which does not depend on where the batches end."""
    import pyarrow

    digests: dict[str, xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)
    with ExitStack() as stack:
        prompts, writer = stack.enter_context((folder / _PROMPTS).open("wb")), None
        contexts = stack.enter_context((folder / _CONTEXTS).open("wb"))
        schema = pyarrow.schema({"origin": pyarrow.string()})
        origins = stack.enter_context(pyarrow.ipc.new_stream(str(folder / _ORIGINS), schema))
        for tokenized in (tokenized for tokenized in batches if tokenized.prompts):
            columns = {name: _lists(ids, tokenized.sizes[name]) for name, ids in tokenized.ids.items()}
            if tokenized.images:
                columns[IMAGE_REFS] = pyarrow.array(map(as_cell, tokenized.images), pyarrow.string())
            batch = pyarrow.record_batch(columns)
            writer = writer or stack.enter_context(pyarrow.ipc.new_stream(str(folder / _TOKENS), batch.schema))
            writer.write_batch(batch)
            origins.write_batch(pyarrow.record_batch([list(map(spelt_out, tokenized.origins))], schema))
            prompts.write(tokenized.prompts)
            contexts.write(tokenized.contexts)
            for images in tokenized.images:
                digests[IMAGE_REFS].update(ascii([image.digest for image in images]).encode())
            for name, ids in tokenized.ids.items():
                digests[name].update(ids)
                digests[f"sizes of {name}"].update(tokenized.sizes[name])
    return digest_of({name: digest.hexdigest() for name, digest in digests.items()})


def write_stamps(folder: Path, stamps: Mapping[str, Stamp]) -> None:
    """Adds to those that are there."""
    with (folder / _STAMPS).open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(stamp) + "\n" for stamp in stamps.items())


def has_its_images(folder: Path) -> bool:
    """Whether each image file is as it was then, and each that was missing still is."""
    if not (folder / _STAMPS).exists():
        return True
    with (folder / _STAMPS).open("rb") as file:
        return all(stamp_of(path) == stamp for path, stamp in map(json.loads, file))


def write_record(folder: Path, counts: RowCounts, digest: str) -> None:
    (folder / _RECORD).write_text(json.dumps({"counts": counts.to_json(), "digest": digest}), encoding="utf-8")


def _lists(ids: Any, sizes: Any) -> Any:
    import numpy
    import pyarrow

    return pyarrow.ListArray.from_arrays(numpy.cumsum([0, *sizes], dtype=numpy.int32), numpy.asarray(ids))
