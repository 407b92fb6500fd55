"""A run keeps a digest of each row's prompt, so that later stages and `evaluate` know what the model has seen."""

from __future__ import annotations

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recipes.core.errors import UserError, first_line
from recipes.run_folder.durable import PARTIAL, publish_file

if TYPE_CHECKING:
    from numpy.typing import NDArray

PROMPTS = "prompts.npz"


@dataclass(frozen=True)
class Seen:
    """The prompts among the training rows of some stages."""

    digests: NDArray[Any]
    is_complete: bool = True  # if not, the rows of some stage could not be found

    @classmethod
    def nothing(cls, *, is_complete: bool = True) -> Seen:
        import numpy

        return cls(numpy.empty(0, numpy.uint64), is_complete)


@dataclass(frozen=True)
class Prompts:
    train: NDArray[Any]  # row by row, before any are packed
    held_out: NDArray[Any]
    earlier: Seen

    @property
    def seen(self) -> Seen:
        """By this stage and those before it."""
        import numpy

        return Seen(numpy.union1d(self.train, self.earlier.digests), self.earlier.is_complete)


def write_prompts(folder: Path, prompts: Prompts) -> None:
    import numpy

    partial, earlier = folder / f".{PROMPTS}{PARTIAL}", prompts.earlier
    with partial.open("wb") as file:
        numpy.savez(
            file,
            train=prompts.train,
            held_out=prompts.held_out,
            earlier=earlier.digests,
            is_complete=earlier.is_complete,
        )
    publish_file(partial, folder / PROMPTS)


def read_prompts(folder: Path) -> Prompts | None:
    import numpy

    try:
        with numpy.load(folder / PROMPTS) as stored:
            return Prompts(stored["train"], stored["held_out"], Seen(stored["earlier"], bool(stored["is_complete"])))
    except FileNotFoundError:
        return None
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{folder / PROMPTS} is damaged ({first_line(error)}). Restore it from a copy, or delete it."
        ) from error
