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
class SeenPrompts:
    """The digests of the prompts that one or more stages of training were trained on."""

    digests: NDArray[Any]
    is_complete: bool = True  # if not, the rows of some stage could not be found

    @classmethod
    def nothing(cls, *, is_complete: bool = True) -> SeenPrompts:
        """Return an empty set of prompts."""
        import numpy

        return cls(numpy.empty(0, numpy.uint64), is_complete)


@dataclass(frozen=True)
class Prompts:
    """The content of prompts.npz: digests of a run's own prompts, and of those of the stages before it."""

    train: NDArray[Any]  # row by row, before any are packed
    held_out: NDArray[Any]
    earlier: SeenPrompts

    @property
    def seen(self) -> SeenPrompts:
        """The prompts that this stage and those before it were trained on."""
        import numpy

        return SeenPrompts(numpy.union1d(self.train, self.earlier.digests), self.earlier.is_complete)


def write_prompts(folder: Path, prompts: Prompts) -> None:
    import numpy

    partial = folder / f".{PROMPTS}{PARTIAL}"
    with partial.open("wb") as file:
        numpy.savez(
            file,
            train=prompts.train,
            held_out=prompts.held_out,
            earlier=prompts.earlier.digests,
            is_complete=prompts.earlier.is_complete,
        )
    publish_file(partial, folder / PROMPTS)


def read_prompts(folder: Path) -> Prompts | None:
    """Return the digests that a run's folder keeps of its prompts, or None if the folder lacks the file."""
    import numpy

    try:
        with numpy.load(folder / PROMPTS) as stored:
            earlier = SeenPrompts(stored["earlier"], bool(stored["is_complete"]))
            return Prompts(stored["train"], stored["held_out"], earlier)
    except FileNotFoundError:
        return None
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{folder / PROMPTS} is damaged ({first_line(error)}). Restore it from a copy, or delete it."
        ) from error
