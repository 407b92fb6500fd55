"""Finds the checkpoint from which an unfinished run continues."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from recipes.core.errors import UserError
from recipes.core.folder import CHECKPOINTS, write_whole
from recipes.core.group import from_all_ranks
from recipes.core.run import Run

_WHOLE = "whole.json"


def last_checkpoint(run: Run) -> Path | None:
    """The last one that is whole for every rank."""
    mine = {}
    for mark in (run.folder / CHECKPOINTS).glob(f"checkpoint-*/{_WHOLE}"):
        mine[int(mark.parent.name.rpartition("-")[2])] = mark
    steps = set.intersection(*from_all_ranks(set(mine)))
    if not steps:
        return None
    mark = mine[max(steps)]
    needs, have = json.loads(mark.read_text(encoding="utf-8"))["needs"], _needs(run)
    if needs != have:
        raise UserError(
            f"{mark.parent} can be continued only with {needs or 'a layout other than zero2 and zero3'}, "
            "since DeepSpeed's checkpoints have a form of their own. Use that, or add fresh=true."
        )
    return mark.parent


class MarkWhole(TrainerCallback):
    """Marks a checkpoint once all ranks have written their parts of it."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        from_all_ranks(None)
        if args.should_save and not args.save_only_model:
            write_whole(
                Path(args.output_dir, f"checkpoint-{state.global_step}", _WHOLE),
                json.dumps({"needs": _needs(self._run)}),
            )


def _needs(run: Run) -> str | None:
    plan = run.plan
    return f"parallel={plan.parallel.value} on {plan.placement.world_size} ranks" if plan.uses_deepspeed else None
