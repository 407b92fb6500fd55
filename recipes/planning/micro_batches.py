"""How the rows of one optimizer step are spread over ranks and micro-batches. The result never depends on it."""

from __future__ import annotations

from collections.abc import Sequence

from recipes.core.run import MicroBatchLimit


def width(parts: Sequence[int], form: str) -> int:
    """What a row takes of a micro-batch even when it is alone, given its `RowKind.parts`."""
    if len(parts) == 1 or form == "shared":
        return sum(parts)
    prompt, *sides = parts
    return len(sides) * (prompt + max(sides)) if form == "padded" else len(sides) * prompt + sum(sides)


def fullest_micro_batch(widths: Sequence[int], world_size: int, limit: MicroBatchLimit) -> list[int]:
    """The micro-batch with a step's longest row, filled as far as the limit and its rank's share allow."""
    return _fill(_deal(_longest_first(widths), widths, world_size)[0], widths, limit)[0]


def largest_divisible_micro_batch(widths: Sequence[int], world_size: int, limit: MicroBatchLimit) -> list[int]:
    """The widths of the rows in the largest micro-batch that has several, on any rank."""
    micro_batches = ([widths[row] for row in rows] for rank in split_step(widths, world_size, limit) for rows in rank)
    return max((rows for rows in micro_batches if rows[1:]), key=sum, default=[])


def split_step(widths: Sequence[int], world_size: int, limit: MicroBatchLimit) -> list[list[list[int]]]:
    """For each rank, its micro-batches; for each of those, the positions of its rows, whose widths in tokens are given.

    All ranks get equally many micro-batches, since they may talk during each. Some may therefore be empty.
    """
    shares = _deal(_longest_first(widths), widths, world_size)
    ranks = [_fill(rows, widths, limit) for rows in shares]
    most = max(map(len, ranks))
    for rank, rows in enumerate(shares):
        # Equal sizes leave no small one that keeps a GPU half idle. Padded ones do better with rows of one length.
        even = _deal(rows, widths, most)
        is_better = limit.form != "padded" and all(_fits(rows, widths, limit) for rows in even)
        ranks[rank] = even if is_better else ranks[rank] + [[] for _ in range(most - len(ranks[rank]))]
    return ranks


def _longest_first(widths: Sequence[int]) -> list[int]:
    return sorted(range(len(widths)), key=lambda row: -widths[row])


def _deal(longest_first: list[int], widths: Sequence[int], count: int) -> list[list[int]]:
    piles: list[list[int]] = [[] for _ in range(count)]
    loads = [0] * count
    for row in longest_first:
        lightest = loads.index(min(loads))
        piles[lightest].append(row)
        loads[lightest] += widths[row]
    return piles


def _fits(longest_first: list[int], widths: Sequence[int], limit: MicroBatchLimit) -> bool:
    if len(longest_first) <= 1:
        return True
    sizes = [widths[row] for row in longest_first]
    tokens = len(sizes) * sizes[0] if limit.form == "padded" else sum(sizes)
    return len(sizes) <= (limit.rows or len(sizes)) and tokens <= (limit.tokens or tokens)


def _fill(longest_first: list[int], widths: Sequence[int], limit: MicroBatchLimit) -> list[list[int]]:
    micro_batches: list[list[int]] = []
    for row in longest_first:
        if rows := next((rows for rows in micro_batches if _fits([*rows, row], widths, limit)), None):
            rows.append(row)
        else:
            micro_batches.append([row])
    return micro_batches
