"""Counts the held-out rows that a model gets exactly right, from the pass that gives their loss.

Greedy decoding writes the reference just where each of its tokens is the likeliest, so nothing is generated.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from recipes.core.rows import Row, RowKind
from recipes.data.row_kinds.completions import learnt_ids

EXACT_MATCH = "exact replies"  # among a group's means. Only the curve keeps it


@contextmanager
def noting_likeliest_tokens(model: torch.nn.Module) -> Iterator[list[torch.Tensor]]:
    """Yield a list that gets, for each call of TRL's fused head, whether each token with loss is the likeliest."""
    noted: list[torch.Tensor] = []

    def note(module: torch.nn.Module, inputs: Any, output: Any) -> None:
        if getattr(output, "is_top1", None) is not None:
            noted.append(output.is_top1.cpu()[output.label_mask.cpu().bool()])

    with model.register_forward_hook(note):
        yield noted


def exact_matches(kind: RowKind, rows: Sequence[Row], noted: Sequence[torch.Tensor]) -> list[bool]:
    """For each row, whether all its tokens were the likeliest. Empty for rows that are no replies to imitate."""
    if not (kind.imitates and noted) or kind.first_sequence:
        return []
    counts = [len(learnt_ids(row)) for row in rows]
    if sum(counts) != len(noted[-1]):  # a user's recipe may score other tokens
        return []
    return [bool(of_row.all()) for of_row in noted[-1].split(counts)]
