"""How the rows of one optimizer step are spread over ranks and passes. The result never depends on it."""

from __future__ import annotations

from collections.abc import Sequence

from recipes.core.run import PassLimit


def split_step(widths: Sequence[int], world_size: int, limit: PassLimit, *, padded: bool) -> list[list[list[int]]]:
    """For each rank, its passes; for each pass, the positions of its rows, whose widths in tokens are given.

    All ranks get equally many passes, since they may talk during each. Some passes may therefore be empty.
    """
    shares: list[list[int]] = [[] for _ in range(world_size)]
    loads = [0] * world_size
    for row in sorted(range(len(widths)), key=lambda row: -widths[row]):
        rank = loads.index(min(loads))
        shares[rank].append(row)
        loads[rank] += widths[row]
    ranks = [_fill_passes(rows, widths, limit, padded) for rows in shares]
    most = max(map(len, ranks))
    return [passes + [[] for _ in range(most - len(passes))] for passes in ranks]


def _fill_passes(longest_first: list[int], widths: Sequence[int], limit: PassLimit, padded: bool) -> list[list[int]]:
    def has_room(rows: list[int], row: int) -> bool:
        tokens = (len(rows) + 1) * widths[rows[0]] if padded else sum(widths[other] for other in [*rows, row])
        return (limit.rows is None or len(rows) < limit.rows) and (limit.tokens is None or tokens <= limit.tokens)

    passes: list[list[int]] = []
    for row in longest_first:
        if rows := next((rows for rows in passes if has_room(rows, row)), None):
            rows.append(row)
        else:
            passes.append([row])
    return passes
