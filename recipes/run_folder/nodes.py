"""Makes sure that ranks which were started separately describe the same run, and settles which of them write."""

from __future__ import annotations

import dataclasses
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from recipes.core.errors import UserError
from recipes.distributed.group import from_all_ranks
from recipes.distributed.launcher import Launcher
from recipes.run_folder.claim import Claim, IfTaken, claim_folder
from recipes.run_folder.durable import exists_on_shared_disk
from recipes.run_folder.schema import KEYS_THAT_DEPEND_ON_THE_NODE, RunRecord, flatten
from recipes.system.secrets import hide_in_tree

_DIGESTS_IN_WORDS = {
    "run.data_fingerprint": "their rows",
    "run.base_digest": "their weights",
    "run.fingerprint": "their plugins",
}


def check_ranks_agree(record: RunRecord) -> None:
    """Refuse to go on unless every rank has the same record as rank 0. All ranks must call this."""
    first, *others = from_all_ranks(flatten(hide_in_tree(record.stored)))
    for rank, other in enumerate(others, start=1):
        differences = _describe_differences(first, other)
        if differences:
            raise UserError(
                f"ranks 0 and {rank} were not given the same run: {'; '.join(differences)}. "
                "Start every node with the same command, files and library versions."
            )


def _describe_differences(one: dict[str, Any], other: dict[str, Any]) -> list[str]:
    """Describe each setting that differs between two flat records. If none does, name the first digest that does."""
    comparable = [key for key in one | other if not key.startswith(KEYS_THAT_DEPEND_ON_THE_NODE)]
    differing = [key for key in comparable if one.get(key) != other.get(key)]

    settings = [key for key in differing if key not in _DIGESTS_IN_WORDS]
    if settings:
        return [f"{key} is {one.get(key)} and {other.get(key)}" for key in settings]
    for key, words in _DIGESTS_IN_WORDS.items():
        if key in differing:
            return [f"{words} differ"]
    return []


@contextmanager
def claimed_together(
    wanted: Path, record: RunRecord, launcher: Launcher | None, if_taken: IfTaken, hydra_files: Sequence[Path]
) -> Iterator[Claim]:
    """Claim the run's folder for all ranks, each of which must call this.

    Rank 0 claims the folder. Where the nodes do not share it, the first rank of each node claims one of its own.
    """
    if launcher is None or launcher.world_size == 1:
        with claim_folder(wanted, record, if_taken, hydra_files) as claim:
            yield claim
        return

    with ExitStack() as stack:

        def gather_claims(*, this_rank_claims: bool) -> list[Claim | None]:
            """Return each rank's claim, or None for a rank that makes none."""
            own_claim = None
            if this_rank_claims:
                own_claim = stack.enter_context(claim_folder(wanted, record, if_taken, hydra_files))
            return from_all_ranks(own_claim)

        is_rank_0 = launcher.rank == 0
        claim_of_rank_0 = gather_claims(this_rank_claims=is_rank_0)[0]
        assert claim_of_rank_0 is not None
        if claim_of_rank_0.finished:
            yield dataclasses.replace(claim_of_rank_0, writes=is_rank_0)
            return

        own_folder = wanted
        if if_taken == "go beside":  # fresh=true may have led rank 0 to a numbered folder beside the wanted one
            own_folder = wanted.with_name(claim_of_rank_0.folder.name)
        sees_folder = _who_sees(claim_of_rank_0.folder, own_folder, launcher.rank)
        if all(sees_folder):
            yield dataclasses.replace(claim_of_rank_0, folder=own_folder, writes=is_rank_0)
            return

        first_rank_of_node = from_all_ranks(launcher.rank - launcher.local_rank)
        if any(sees and first != 0 for sees, first in zip(sees_folder, first_rank_of_node, strict=True)):
            raise UserError(
                f"only some ranks see {wanted}. Name an output_dir= that all nodes share, or that none do. "
                "Under srun with --gpus-per-task, all must share it."
            )

        is_first_on_node = launcher.local_rank == 0
        claims = gather_claims(this_rank_claims=is_first_on_node and not is_rank_0)
        claims[0] = claim_of_rank_0
        claim_of_node = claims[first_rank_of_node[launcher.rank]]
        assert claim_of_node is not None
        yield dataclasses.replace(claim_of_node, finished=None, writes=is_first_on_node, is_shared=False)


def _who_sees(folder_of_rank_0: Path, own_folder: Path, rank: int) -> list[bool]:
    """Return for each rank whether its folder is the same as rank 0's, by having it look for a file of rank 0's."""
    probe = from_all_ranks(f".probe-{secrets.token_hex(8)}")[0]
    if rank == 0:
        (folder_of_rank_0 / probe).touch()
    from_all_ranks(None)  # wait until the file is there

    sees = from_all_ranks(exists_on_shared_disk(own_folder / probe))
    if rank == 0:
        (folder_of_rank_0 / probe).unlink()
    return sees
