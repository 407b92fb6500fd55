"""How the rows of one optimizer step are spread over ranks and passes. The result never depends on it."""

from __future__ import annotations

from collections.abc import Sequence

from recipes.core.run import PassLimit


def width(parts: Sequence[int], form: str) -> int:
    """What a row takes of a pass even when it is alone, given its length, or those of its prompt and two sides."""
    if len(parts) == 1 or form == "shared":
        return sum(parts)
    prompt, *sides = parts
    return 2 * (prompt + max(sides)) if form == "padded" else 2 * prompt + sum(sides)


def fullest_pass(widths: Sequence[int], world_size: int, limit: PassLimit) -> list[int]:
    """The pass with a step's longest row, filled as far as the limit and its rank's share allow."""
    return _fill_passes(_deal(_longest_first(widths), widths, world_size)[0], widths, limit)[0]


def largest_divisible_pass(widths: Sequence[int], world_size: int, limit: PassLimit) -> list[int]:
    """The widths of the rows in the largest pass that has several, on any rank. It need not have the longest row."""
    passes = ([widths[row] for row in rows] for rank in split_step(widths, world_size, limit) for rows in rank)
    return max((rows for rows in passes if rows[1:]), key=sum, default=[])


def split_step(widths: Sequence[int], world_size: int, limit: PassLimit) -> list[list[list[int]]]:
    """For each rank, its passes; for each pass, the positions of its rows, whose widths in tokens are given.

    All ranks get equally many passes, since they may talk during each. Some passes may therefore be empty.
    """
    shares = _deal(_longest_first(widths), widths, world_size)
    ranks = [_fill_passes(rows, widths, limit) for rows in shares]
    most = max(map(len, ranks))
    for rank, rows in enumerate(shares):
        # Equal passes leave no small one that keeps a GPU half idle. Padded ones do better with rows of one length.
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


def _fits(longest_first: list[int], widths: Sequence[int], limit: PassLimit) -> bool:
    if len(longest_first) <= 1:
        return True
    sizes = [widths[row] for row in longest_first]
    tokens = len(sizes) * sizes[0] if limit.form == "padded" else sum(sizes)
    return len(sizes) <= (limit.rows or len(sizes)) and tokens <= (limit.tokens or tokens)


def _fill_passes(longest_first: list[int], widths: Sequence[int], limit: PassLimit) -> list[list[int]]:
    passes: list[list[int]] = []
    for row in longest_first:
        if rows := next((rows for rows in passes if _fits([*rows, row], widths, limit)), None):
            rows.append(row)
        else:
            passes.append([row])
    return passes
