"""`srun` with one task on each node: that task starts a rank for each of its node's devices."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from recipes.core.run import Placement
from recipes.distributed.group import GroupSettings, open_store, roll_call
from recipes.distributed.launcher import STARTED_BY_NODE_TASK, Launcher, srun_master_variables
from recipes.distributed.rendezvous import Rendezvous, lost_contact_error
from recipes.distributed.spawn import spawn_on_node

T = TypeVar("T")
_WAIT_FOR_OTHER_NODES_SECONDS = 20
# One for each run. The first task's store serves the ranks too, so it is kept for as long as this process lives.
_stores: list[Any] = []


def count_ranks_per_node(launcher: Launcher, rules: GroupSettings) -> list[int]:
    """Return the number of ranks on each node, since nodes may differ. All tasks must call this together."""
    os.environ.update(srun_master_variables())
    patience = rules.seconds_to_wait_for_ranks(started_by_us=False)
    _stores.append(open_store(launcher, patience))
    tasks = _rendezvous_of_tasks(launcher)
    try:
        tasks.post("ranks", rules.placement.world_size)
        roll_call(tasks, None, rules.join_timeout, patience)
        return list(tasks.collect("ranks", 0).values())
    except RuntimeError as error:
        raise lost_contact_error(error) from error


def run_on_this_nodes_ranks(work: Callable[[], T], launcher: Launcher, placement: Placement, counts: list[int]) -> T:
    """Start this node's ranks, call `work` in each, and return the first one's result.

    `counts` has the number of ranks on each node, as `count_ranks_per_node` returns it.
    """
    shared_variables = {
        "WORLD_SIZE": str(sum(counts)),
        STARTED_BY_NODE_TASK: "srun's task on each node",
        # As torchrun's agents do, the tasks hold the store. Each run on it needs keys of its own.
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": str(len(_stores)),
    }
    try:
        return spawn_on_node(work, placement, shared_variables, first_rank=sum(counts[: launcher.rank]))
    finally:
        # Wait for the other nodes: srun may end all tasks as soon as one has failed, while another is still writing.
        with suppress(RuntimeError):  # the first task has gone, with its store
            tasks = _rendezvous_of_tasks(launcher)
            tasks.post("ended", None)
            tasks.collect("ended", _WAIT_FOR_OTHER_NODES_SECONDS)


def _rendezvous_of_tasks(launcher: Launcher) -> Rendezvous:
    """Return the current run's rendezvous among srun's tasks, which is separate from that of the ranks."""
    import torch.distributed as dist

    return Rendezvous(dist.PrefixStore(f"tasks{len(_stores)}", _stores[-1]), launcher.rank, launcher.world_size)
