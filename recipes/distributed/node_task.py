"""`srun` with one task on each node: that task starts a rank for each of its node's devices."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from recipes.core.run import Placement
from recipes.distributed.group import GroupRules, open_store, roll_call
from recipes.distributed.launcher import OF_A_NODE, Launcher, meeting_point
from recipes.distributed.rendezvous import Rendezvous, lost_contact
from recipes.distributed.spawn import spawn_on_node

T = TypeVar("T")
_LAST_WORDS_SECONDS = 20
_stores: list[Any] = []  # the first task's serves the ranks too, for as long as this process lives


def ranks_of_nodes(launcher: Launcher, rules: GroupRules) -> list[int]:
    """How many each node has, since they need not be alike. All tasks must call this together."""
    os.environ.update(meeting_point())
    patience = rules.patience(are_ours=False)
    _stores.append(open_store(launcher, patience))
    tasks = _tasks(launcher)
    try:
        tasks.post("ranks", rules.placement.world_size)
        roll_call(tasks, None, rules.join_timeout, patience)
        return list(tasks.collect("ranks", 0).values())
    except RuntimeError as error:
        raise lost_contact(error) from error


def on_this_nodes_ranks(work: Callable[[], T], launcher: Launcher, placement: Placement, counts: list[int]) -> T:
    of_all = {"WORLD_SIZE": str(sum(counts)), OF_A_NODE: "srun's task on each node"}
    # As torchrun's agents do, the tasks hold the store. Each run on it needs keys of its own.
    of_all |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": str(len(_stores))}
    try:
        return spawn_on_node(work, placement, of_all, sum(counts[: launcher.rank]))
    finally:  # srun may end all tasks as soon as one has failed, while another node is still writing
        with suppress(RuntimeError):  # the first task has gone, with its store
            (tasks := _tasks(launcher)).post("ended", None)
            tasks.collect("ended", _LAST_WORDS_SECONDS)


def _tasks(launcher: Launcher) -> Rendezvous:
    import torch.distributed as dist

    return Rendezvous(dist.PrefixStore(f"tasks{len(_stores)}", _stores[-1]), launcher.rank, launcher.world_size)
