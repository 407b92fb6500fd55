"""Seals checkpoints, finds the one that a run continues from, and removes old ones."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path

import xxhash

from recipes.core.errors import UserError
from recipes.core.run import Run
from recipes.distributed.group import from_all_ranks
from recipes.distributed.launcher import find_launcher
from recipes.run_folder.durable import blocks_of, discard, publish
from recipes.run_folder.folder import OPTIMIZER, SEAL, checkpoint_folder, checkpoint_steps
from recipes.terminal.console import warn


def checkpoint_at(run: Run, step: int) -> Path:
    return checkpoint_folder(run.folder, step)


def seal(run: Run, partial: Path, folder: Path) -> None:
    """Once all ranks have written their parts."""
    files = {str(file.relative_to(partial)): _digest(file) for file in sorted(partial.rglob("*")) if file.is_file()}
    content = {"needs": _needs(run), "keeps_towers": run.model.keeps_towers, "files": files}
    (partial / SEAL).write_text(json.dumps(content, indent=1), encoding="utf-8")
    publish(partial, folder)


def remove_old(run: Run, step: int, most: int | None, best: int | None) -> None:
    """Once the checkpoint of this step is safe on every node. Any later one was passed over as damaged."""
    steps = checkpoint_steps(run.folder)
    earlier = [other for other in steps if other < step and other != best]
    kept = {step, best, *earlier[: most and max(0, most - len({step, best} - {None}))]}
    for other in set(steps) - kept:
        discard(checkpoint_at(run, other))


def last_checkpoint(run: Run) -> Path | None:
    """The last one that is whole on every node."""
    launcher = find_launcher()
    looks = launcher is None or (launcher.rank if run.folder_is_shared else launcher.local_rank) == 0
    for step in sorted(set().union(*from_all_ranks(set(checkpoint_steps(run.folder)))), reverse=True):
        folder = checkpoint_at(run, step)
        # A finished run keeps no optimizer state. If its model/ is lost, the last checkpoint still restores that.
        may_lack = OPTIMIZER if step == run.steps else None
        if damage := next(filter(None, from_all_ranks(looks and damage_of(folder, may_lack))), None):
            warn(f"{folder} is passed over, since {damage}.")
            continue
        if (needs := json.loads((folder / SEAL).read_bytes()).get("needs")) != _needs(run):
            raise UserError(
                f"{folder} can be continued only with {needs or 'a layout other than zero2 and zero3'}, "
                "since DeepSpeed's checkpoints have a form of their own. Use that, or add fresh=true."
            )
        return folder
    return None


def as_it_began(run: Run, checkpoint: Path | None) -> Run:
    """The optimizer's state fits only the parameters that it was made for, and an adapter the weights that it saw."""
    if not (checkpoint and json.loads((checkpoint / SEAL).read_bytes()).get("keeps_towers", True)):
        return run
    plan = replace(run.plan, quantizer=replace(run.plan.quantizer, covers_experts=False))
    return replace(run, model=replace(run.model, keeps_towers=True), plan=plan)


def damage_of(folder: Path, may_lack: str | None = None) -> str | None:
    """What is wrong with a checkpoint, if anything. It `may_lack` one file."""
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


def _digest(path: Path) -> str:
    digest = xxhash.xxh3_128()
    for block in blocks_of(path):
        digest.update(block)
    return digest.hexdigest()


def _needs(run: Run) -> str | None:
    plan = run.plan
    return f"parallel={plan.parallel.value} on {plan.placement.world_size} ranks" if plan.uses_deepspeed else None
