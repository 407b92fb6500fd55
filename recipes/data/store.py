"""The tokens of one source on disk: an Arrow file that every rank maps, and the counts of its rows."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from recipes.data.batch_tokenizer import TokenizedBatch
from recipes.data.row_counts import RowCounts
from recipes.run_folder.identity import digest_of

if TYPE_CHECKING:
    from datasets import Dataset
    from numpy.typing import NDArray

_TOKENS, _PROMPTS, _RECORD = "tokens.arrow", "prompts.u64", "record.json"


@dataclass(frozen=True)
class Stored:
    folder: Path
    counts: RowCounts
    digest: str  # of the tokens alone, wherever they came from

    @classmethod
    def open(cls, folder: Path) -> Stored:
        record = json.loads((folder / _RECORD).read_bytes())
        return cls(folder, RowCounts.from_json(record["counts"]), record["digest"])

    def sequences(self) -> Dataset:
        from datasets import Dataset

        return Dataset.from_file(str(self.folder / _TOKENS))

    def prompts(self) -> NDArray[Any]:
        import numpy

        return numpy.fromfile(self.folder / _PROMPTS, numpy.uint64)


def write_tokens(folder: Path, batches: Iterable[TokenizedBatch]) -> str:
    """Returns their digest, which does not depend on where the batches end."""
    import pyarrow

    digests: dict[str, xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)
    with ExitStack() as stack:
        prompts, writer = stack.enter_context((folder / _PROMPTS).open("wb")), None
        for tokenized in (tokenized for tokenized in batches if tokenized.prompts):
            batch = pyarrow.record_batch(
                {name: _lists(ids, tokenized.sizes[name]) for name, ids in tokenized.ids.items()}
            )
            writer = writer or stack.enter_context(pyarrow.ipc.new_stream(str(folder / _TOKENS), batch.schema))
            writer.write_batch(batch)
            prompts.write(tokenized.prompts)
            for name, ids in tokenized.ids.items():
                digests[name].update(ids)
                digests[f"sizes of {name}"].update(tokenized.sizes[name])
    return digest_of({name: digest.hexdigest() for name, digest in digests.items()})


def write_record(folder: Path, counts: RowCounts, digest: str) -> None:
    (folder / _RECORD).write_text(json.dumps({"counts": counts.to_json(), "digest": digest}), encoding="utf-8")


def _lists(ids: Any, sizes: Any) -> Any:
    import numpy
    import pyarrow

    return pyarrow.ListArray.from_arrays(numpy.cumsum([0, *sizes], dtype=numpy.int32), numpy.asarray(ids))
