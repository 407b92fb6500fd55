"""Read rows that are already tokenized."""

from __future__ import annotations

from recipes.core.run import NO_LOSS, PAIR_COLUMNS
from recipes.data.examples import Tokens
from recipes.data.formats.cells import Cell
from recipes.data.formats.columns import Cells

_LOSS_MASKS = ("completion_mask", "assistant_masks")


def read_token_sequence(cells: Cells) -> Tokens:
    """Return a row's `input_ids` and `labels`, with its loss masks applied and its padding removed."""
    ids = _integers(cells["input_ids"])
    labels = _one_per_token(cells["labels"], ids) or ids
    if any(label not in (token, NO_LOSS) for token, label in zip(ids, labels, strict=True)):
        raise cells["labels"].error(
            "differs from input_ids", f"Each label is its own token or {NO_LOSS}: the trainer does the shifting."
        )

    for field in _LOSS_MASKS:
        mask = _one_per_token(cells[field], ids)
        if mask:
            labels = [label if has_loss else NO_LOSS for label, has_loss in zip(labels, mask, strict=True)]

    attention_mask = _one_per_token(cells["attention_mask"], ids)
    if attention_mask:
        if max(attention_mask) > 1:
            fix = "Give them unpacked, with train.packing=true."
            raise cells["attention_mask"].error("has values above 1, so it packs several rows", fix)
        ids = [token for token, is_attended in zip(ids, attention_mask, strict=True) if is_attended]
        labels = [label for label, is_attended in zip(labels, attention_mask, strict=True) if is_attended]

    if all(cells[field].is_blank for field in ("labels", *_LOSS_MASKS)):
        cells["input_ids"].note("comes without labels or a mask, so every token carries loss")
    return Tokens({"input_ids": ids, "labels": labels})


def read_token_pair(cells: Cells) -> Tokens:
    """Return the token ids of a preference pair. If both sides begin with the prompt, it is cut from them."""
    prompt, chosen, rejected = (_integers(cells[field]) for field in PAIR_COLUMNS)
    if prompt and chosen[: len(prompt)] == rejected[: len(prompt)] == prompt:
        cells["chosen_ids"].note("begins with the prompt, as the rejected side does, so the prompt is cut from both")
        chosen = chosen[len(prompt) :]
        rejected = rejected[len(prompt) :]
    return Tokens(dict(zip(PAIR_COLUMNS, (prompt, chosen, rejected), strict=True)))


def _integers(cell: Cell) -> list[int]:
    """Return a cell's list of whole numbers, or [] for a blank cell. True and False count as 1 and 0."""
    values = cell.decoded().value or []
    if not isinstance(values, list | tuple) or not set(map(type, values)) <= {int, bool}:
        raise cell.error("is not a list of whole numbers")
    return list(map(int, values))


def _one_per_token(cell: Cell, ids: list[int]) -> list[int]:
    """Return a cell's whole numbers, which must be as many as `ids` unless the cell is blank."""
    values = _integers(cell)
    if values and len(values) != len(ids):
        raise cell.error(f"has {len(values)} entries, but input_ids has {len(ids)}")
    return values
