"""Writes checkpoints that are whole or absent, finds the one that a run continues from, and removes old ones.

A checkpoint's seal is a file with a digest of each of its other files.
"""

from __future__ import annotations

import json
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import xxhash

from recipes.core.errors import RunError, UserError
from recipes.core.run import Run
from recipes.distributed.group import from_all_ranks
from recipes.distributed.launcher import find_launcher
from recipes.run_folder.durable import PARTIAL, blocks_of, delete_folder, exists_on_shared_disk, publish_folder
from recipes.run_folder.folder import CHECKPOINTS, OPTIMIZER, SEAL, checkpoint_folder, checkpoint_steps
from recipes.run_folder.migrate import checkpoint_has_earlier_model, with_earlier_model
from recipes.terminal.console import warn


class CheckpointExtra(Protocol):
    """State that a method keeps in each checkpoint, beside the weights and the optimizer's."""

    def save(self, folder: Path) -> None:
        """Write the state into a checkpoint. Only the ranks that write call this."""

    def load(self, folder: Path) -> None:
        """Read the state from a checkpoint. Every rank calls this."""


class Checkpointer:
    """Keeps a run's checkpoints. All ranks call its methods together, and those that `writes` marks change files."""

    def __init__(self, run: Run, *, writes: bool) -> None:
        self._run = run
        self._writes = writes
        self.extras: list[CheckpointExtra] = []
        self.seconds_to_save = 0.0  # of the last checkpoint

    def save(self, step: int, write_in: Callable[[Path], None], *, limit: int | None, best_step: int | None) -> None:
        """Write a step's checkpoint under another name, seal and rename it, and then remove those beyond `limit`.

        `write_in` takes a folder, and writes this rank's files into the `checkpoint-STEP` inside it.
        """
        began = time.monotonic()
        final = checkpoint_folder(self._run.folder, step)
        staging = self._run.folder / CHECKPOINTS / PARTIAL
        partial = staging / final.name
        if self._writes:
            shutil.rmtree(staging, ignore_errors=True)
            partial.mkdir(parents=True)
        _wait_for_all_ranks()
        exists_on_shared_disk(partial)

        try:
            write_in(staging)
            _wait_for_all_ranks()
            if self._writes:
                for extra in self.extras:
                    extra.save(partial)
                seal(self._run, partial, final)
        finally:
            if self._writes:
                shutil.rmtree(staging, ignore_errors=True)

        _wait_for_all_ranks()
        if self._writes:
            self._remove_old(step, limit, best_step)
        self.seconds_to_save = time.monotonic() - began

    def load_extras(self, checkpoint: Path) -> None:
        """Have each of `extras` read its state from a checkpoint."""
        for extra in self.extras:
            extra.load(checkpoint)

    def is_saved(self, step: int) -> bool:
        """Return whether every rank sees a checkpoint of this step."""
        return all(from_all_ranks(exists_on_shared_disk(checkpoint_folder(self._run.folder, step))))

    def path_of_best(self, best_step: int | None, *, is_needed: bool) -> str | None:
        """Return the path of the best step's checkpoint, or None if it has none.

        If it `is_needed` the path is returned even so, and loading it then tells the user that it is lost.
        """
        best = checkpoint_folder(self._run.folder, best_step or 0)
        if exists_on_shared_disk(best) or (is_needed and best_step):
            return str(best)
        return None

    def check_whole(self, best: Path) -> None:
        """Raise `RunError` on every rank if any node finds the folder with the best weights damaged."""
        damage = _damage_on_any_node(best, looks=self._writes, may_lack=OPTIMIZER)
        if damage:
            raise RunError(f"the best model, in {best}, is lost, since {damage}. Restore it, or add fresh=true.")

    def _remove_old(self, step: int, limit: int | None, best_step: int | None) -> None:
        """Delete all checkpoints but this step's, the best, and the latest earlier ones that `limit` has room for.

        A checkpoint of a later step goes too, since the run passed it over as damaged.
        """
        saved = checkpoint_steps(self._run.folder)  # the latest first
        kept = {step}
        if best_step is not None:
            kept.add(best_step)
        earlier = [other for other in saved if other < step and other != best_step]
        if limit is not None:
            earlier = earlier[: max(0, limit - len(kept))]
        kept.update(earlier)

        for other in set(saved) - kept:
            delete_folder(checkpoint_folder(self._run.folder, other))


def seal(run: Run, partial: Path, final: Path) -> None:
    """Add the seal to a folder that all ranks have finished writing, and give the folder its final name."""
    digests = {}
    for file in sorted(partial.rglob("*")):
        if file.is_file():
            digests[str(file.relative_to(partial))] = _digest(file)
    content = {"needs": _needed_layout(run), "keeps_towers": run.model.keeps_towers, "files": digests}
    (partial / SEAL).write_text(json.dumps(content, indent=1), encoding="utf-8")
    publish_folder(partial, final)


def last_checkpoint(run: Run) -> Path | None:
    """Return the latest checkpoint that is whole on every node, and warn of each later one that is damaged."""
    steps: set[int] = set()
    for of_rank in from_all_ranks(checkpoint_steps(run.folder)):
        steps.update(of_rank)

    for step in sorted(steps, reverse=True):
        folder = checkpoint_folder(run.folder, step)
        # A finished run keeps no optimizer state. If its model/ is lost, the last checkpoint still restores that.
        may_lack = OPTIMIZER if step == run.steps else None
        damage = _damage_on_any_node(folder, looks=_is_first_on_its_disk(run), may_lack=may_lack)
        if damage:
            warn(f"{folder} is passed over, since {damage}.")
            continue
        needs = json.loads((folder / SEAL).read_bytes()).get("needs")
        if needs != _needed_layout(run):
            raise UserError(
                f"{folder} can be continued only with {needs or 'a layout other than zero2 and zero3'}, "
                "since DeepSpeed's checkpoints have a form of their own. Use that, or add fresh=true."
            )
        return folder
    return None


def as_it_began(run: Run, checkpoint: Path | None) -> Run:
    """Return the run with its model loaded as it was when the checkpoint that it continues from was written."""
    if checkpoint and checkpoint_has_earlier_model(checkpoint / SEAL):
        return with_earlier_model(run)
    return run


def damage_of(folder: Path, may_lack: str | None = None) -> str | None:
    """Return what is wrong with a checkpoint, or None if its files match its seal. It `may_lack` one file."""
    if any(folder.glob("*/adapter_*")):  # the trainer would load it, with its config
        return "it holds an adapter that is not this run's"
    name = SEAL
    try:
        for name, digest in json.loads((folder / SEAL).read_bytes())["files"].items():
            if name == may_lack and not (folder / name).exists():
                continue
            if _digest(folder / name) != digest:
                return f"its {name} has changed or was cut short"
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return f"its {name} is missing or cannot be read"
    return None


def _damage_on_any_node(folder: Path, *, looks: bool, may_lack: str | None) -> str | None:
    """Return on every rank the first damage that any rank which `looks` finds in a checkpoint."""
    own = damage_of(folder, may_lack) if looks else None
    for damage in from_all_ranks(own):
        if damage:
            return damage
    return None


def _is_first_on_its_disk(run: Run) -> bool:
    """Return whether this rank is the first of those that see the same run folder."""
    launcher = find_launcher()
    if launcher is None:
        return True
    if run.folder_is_shared:
        return launcher.rank == 0
    return launcher.local_rank == 0


def _wait_for_all_ranks() -> None:
    from_all_ranks(None)


def _digest(path: Path) -> str:
    """Return a hash of a file's bytes."""
    digest = xxhash.xxh3_128()
    for block in blocks_of(path):
        digest.update(block)
    return digest.hexdigest()


def _needed_layout(run: Run) -> str | None:
    """Return the layout that alone can continue this run's checkpoints, or None if they are not DeepSpeed's."""
    plan = run.plan
    if not plan.layout.uses_deepspeed:
        return None
    return f"parallel={plan.parallel.value} on {plan.placement.world_size} ranks"
