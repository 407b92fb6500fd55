"""Keeps a padding-free micro-batch's rows apart in a hybrid model's mixers: its recurrent and convolutional layers.

If the mixers' kernel libraries are installed, they are told where rows begin. Without those libraries, a mixer gets the
rows in groups of similar length. The groups are padded at the end, where no token looks, and only for that layer.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from plugins.fast.parts import Part, Parts
from plugins.fast.varlen import ROW_MARKS, Varlen
from recipes.compat.models import wrap_forward

_JOINED_ROW_ARGUMENTS = {*ROW_MARKS, "varlen", "attention_kernel"}


def keep_rows_apart(mixers: list[torch.nn.Module], parts_on: Parts, *, calls_once: bool) -> None:
    """Wrap each mixer so that no state passes from one row of a padding-free micro-batch to the next.

    With `calls_once`, all rows are padded as one group. A parallel layout that gathers weights at each call of a
    module needs that, since every rank must then make the same number of calls.
    """
    for mixer in mixers:
        wrap_forward(mixer, _mix_by_row, parts_on, calls_once)


def _mix_by_row(
    original: Callable[..., Tensor],
    parts_on: Parts,
    calls_once: bool,
    *arguments: Any,
    rows: Varlen | None = None,
    **named: Any,
) -> Tensor:
    """Run a mixer's `original` forward so that each of the joined `rows` is mixed on its own."""
    if rows is None:
        return original(*arguments, **named)

    if not arguments:
        arguments = (named.pop("hidden_states"),)
    states, *others = arguments
    named = {name: value for name, value in named.items() if name not in _JOINED_ROW_ARGUMENTS}
    if "attention_mask" in named:
        named["attention_mask"] = None

    if Part.RECURRENT in parts_on:
        if not rows.is_shared:
            return original(states, *others, **named, **rows.row_marks(states.device))
        # Give each row its own copy of the shared tokens, and afterwards keep one result for each token.
        whole_rows = states.index_select(1, rows.on(states.device, "keys"))
        mixed = original(whole_rows, *others, **named, **rows.row_marks(states.device))
        return mixed.index_select(1, rows.on(states.device, "queries"))

    def mix_group(group: Tensor) -> Tensor:
        """Run the mixer on a padded batch, given as indices into `states`. Return its rows' results end to end."""
        padded = states[0].index_select(0, group.flatten()).unflatten(0, group.shape)
        return original(padded, *others, **named).flatten(0, 1)

    groups, places = rows.in_groups(states.device, at_once=calls_once)
    return torch.cat([mix_group(group) for group in groups]).index_select(0, places)[None]
