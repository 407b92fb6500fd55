"""Has ranks that were started apart agree: on the run, and on who writes which folder."""

from __future__ import annotations

import dataclasses
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from recipes.core.errors import UserError
from recipes.distributed.group import from_all_ranks
from recipes.distributed.launcher import Launcher
from recipes.run_folder.claim import Claim, IfTaken, claim_folder
from recipes.run_folder.durable import look_again
from recipes.run_folder.schema import KEYS_THAT_DEPEND_ON_THE_NODE, RunRecord, flatten
from recipes.system.secrets import hide_in_tree

_IN_WORDS = {
    "run.data_fingerprint": "their rows",
    "run.base_digest": "their weights",
    "run.fingerprint": "their plugins",
}


def check_ranks_agree(record: RunRecord) -> None:
    first, *others = from_all_ranks(flatten(hide_in_tree(record.stored)))
    for rank, other in enumerate(others, 1):
        keys = [
            key
            for key in first | other
            if first.get(key) != other.get(key) and not key.startswith(KEYS_THAT_DEPEND_ON_THE_NODE)
        ]
        shown = [f"{key} is {first.get(key)} and {other.get(key)}" for key in keys if key not in _IN_WORDS]
        shown = shown or [f"{words} differ" for key, words in _IN_WORDS.items() if key in keys][:1]
        if shown:
            raise UserError(
                f"ranks 0 and {rank} were not given the same run: {'; '.join(shown)}. "
                "Start every node with the same command, files and library versions."
            )


@contextmanager
def claimed_together(wanted: Path, record: RunRecord, launcher: Launcher | None, if_taken: IfTaken) -> Iterator[Claim]:
    """Rank 0 claims the folder. Where nodes do not share it, the first rank of each claims one of its own."""
    if launcher is None or launcher.world_size == 1:
        with claim_folder(wanted, record, if_taken) as claim:
            yield claim
        return

    with ExitStack() as stack:

        def claim_if(is_mine: bool) -> list[Claim | None]:
            return from_all_ranks(stack.enter_context(claim_folder(wanted, record, if_taken)) if is_mine else None)

        first = claim_if(launcher.rank == 0)[0]
        assert first is not None
        # fresh=true may have led rank 0 to a numbered folder beside the wanted one.
        mine = wanted.with_name(first.folder.name) if if_taken == "go beside" else wanted
        if first.finished or all(sees := _who_sees(first.folder, mine, launcher.rank)):
            yield dataclasses.replace(first, folder=first.folder if first.finished else mine, writes=launcher.rank == 0)
            return
        leaders = from_all_ranks(launcher.rank - launcher.local_rank)
        if any(seen and leader != 0 for seen, leader in zip(sees, leaders, strict=True)):
            raise UserError(
                f"only some ranks see {wanted}. Name an output_dir= that all nodes share, or that none do. "
                "Under srun with --gpus-per-task, all must share it."
            )
        claims = [first, *claim_if(launcher.local_rank == 0 and launcher.rank != 0)[1:]]
        of_node = claims[leaders[launcher.rank]]
        assert of_node is not None
        yield dataclasses.replace(of_node, finished=None, writes=launcher.local_rank == 0, is_shared=False)


def _who_sees(of_rank_0: Path, mine: Path, rank: int) -> list[bool]:
    name = from_all_ranks(f".probe-{secrets.token_hex(8)}")[0]
    if rank == 0:
        (of_rank_0 / name).touch()
    from_all_ranks(None)
    sees = from_all_ranks(look_again(mine / name))
    if rank == 0:
        (of_rank_0 / name).unlink()
    return sees
