"""Rows that came tokenized."""

from __future__ import annotations

from recipes.core.run import NO_LOSS, PAIR_COLUMNS
from recipes.data.examples import Tokens
from recipes.data.formats.cells import Cell
from recipes.data.formats.columns import Cells

_MASKS = ("completion_mask", "assistant_masks")


def token_sequence(cells: Cells) -> Tokens:
    ids = _integers(cells["input_ids"])
    labels = _beside(ids, cells["labels"]) or ids
    if any(label not in (token, NO_LOSS) for token, label in zip(ids, labels, strict=True)):
        raise cells["labels"].broken(
            "differs from input_ids", f"Each label is its own token or {NO_LOSS}: the trainer does the shifting."
        )
    for mask in filter(None, (_beside(ids, cells[name]) for name in _MASKS)):
        labels = [label if on else NO_LOSS for label, on in zip(labels, mask, strict=True)]
    if attended := _beside(ids, cells["attention_mask"]):
        if max(attended) > 1:
            raise cells["attention_mask"].broken("numbers several rows", "Give them unpacked, with train.packing=true.")
        ids, labels = ([token for token, on in zip(row, attended, strict=True) if on] for row in (ids, labels))
    if all(cells[name].is_blank for name in ("labels", *_MASKS)):
        cells["input_ids"].note("comes without labels or a mask, so every token carries loss")
    return Tokens({"input_ids": ids, "labels": labels})


def token_pair(cells: Cells) -> Tokens:
    prompt, chosen, rejected = (_integers(cells[name]) for name in PAIR_COLUMNS)
    if prompt and chosen[: len(prompt)] == rejected[: len(prompt)] == prompt:
        cells["chosen_ids"].note("begins with the prompt, as the rejected side does, and that is not repeated")
        chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
    return Tokens(dict(zip(PAIR_COLUMNS, (prompt, chosen, rejected), strict=True)))


def _integers(cell: Cell) -> list[int]:
    values = cell.decoded().value or []
    if not isinstance(values, list | tuple) or not set(map(type, values)) <= {int, bool}:
        raise cell.broken("is not a list of whole numbers")
    return list(map(int, values))


def _beside(ids: list[int], cell: Cell) -> list[int]:
    values = _integers(cell)
    if values and len(values) != len(ids):
        raise cell.broken(f"has {len(values)} entries, but input_ids has {len(ids)}")
    return values
