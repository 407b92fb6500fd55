"""Keeps a padding-free micro-batch's rows apart in a hybrid's recurrent and convolutional layers.

Their kernel libraries are told where rows begin. Without those, such a layer alone gets the rows in groups of similar
length, padded at the end, where no token looks.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from plugins.fast.parts import Part, Parts
from plugins.fast.varlen import ROW_MARKS, Varlen
from recipes.compat.models import wrap_forward

_OF_THE_JOINED_ROWS = {*ROW_MARKS, "varlen", "attention_kernel"}


def keep_rows_apart(mixers: list[torch.nn.Module], on: Parts, *, calls_once: bool) -> None:
    """A layout that gathers weights at each call needs as many calls on every rank."""
    for mixer in mixers:
        wrap_forward(mixer, _by_row, on, calls_once)


def _by_row(
    usual: Callable[..., Tensor], on: Parts, calls_once: bool, *arguments: Any, rows: Varlen | None = None, **named: Any
) -> Tensor:
    if rows is None:
        return usual(*arguments, **named)
    states, *others = arguments or [named.pop("hidden_states")]
    named = {name: None if name == "attention_mask" else named[name] for name in named.keys() - _OF_THE_JOINED_ROWS}
    if Part.RECURRENT in on and not rows.is_shared:
        return usual(states, *others, **named, **rows.marks(states.device))
    if Part.RECURRENT in on:
        whole_rows = states.index_select(1, rows.on(states.device, "keys"))
        mixed = usual(whole_rows, *others, **named, **rows.marks(states.device))
        return mixed.index_select(1, rows.on(states.device, "queries"))
    groups, places = rows.in_groups(states.device, at_once=calls_once)
    padded = (states[0].index_select(0, group.flatten()).unflatten(0, group.shape) for group in groups)
    return torch.cat([usual(group, *others, **named).flatten(0, 1) for group in padded]).index_select(0, places)[None]
