"""A finished model's logits at the tokens that carry loss, a bounded number at a time."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recipes.core.rows import Row
from recipes.core.run import NO_LOSS, MicroBatchLimit
from recipes.planning.micro_batches import split_step
from recipes.system.transfer import to_device
from recipes.training.batches import padded_batch

MICRO_BATCH_LIMIT = MicroBatchLimit(tokens=1024)
ROWS_SORTED_TOGETHER = 256
_LOGITS_AT_ONCE = 1 << 26  # 256 MiB in fp32


class LogitPiece(NamedTuple):
    """The logits that predict some of a row's tokens with loss."""

    row: int
    tokens: slice  # among those with loss
    logits: Tensor


def logit_pieces(model: torch.nn.Module, rows: Sequence[Row]) -> Iterator[LogitPiece]:
    """Yield the logits that predict each row's tokens with loss, in fp32. A row's pieces come in order."""
    for first in range(0, len(rows), ROWS_SORTED_TOGETHER):
        window = rows[first : first + ROWS_SORTED_TOGETHER]
        (micro_batches,) = split_step([len(row["input_ids"]) for row in window], 1, MICRO_BATCH_LIMIT)
        for positions in micro_batches:
            for piece in _pieces_of_batch(model, [window[position] for position in positions]):
                yield piece._replace(row=first + positions[piece.row])


def predicts_loss(labels: Tensor) -> Tensor:
    """Return for each position of a padded batch whether the token after it carries loss."""
    predicts = (labels != NO_LOSS).roll(-1, 1)
    predicts[:, -1] = False
    return predicts


def logits_in_chunks(model: torch.nn.Module, batch: dict[str, Tensor]) -> Iterator[Tensor]:
    """Yield the logits that predict a padded batch's tokens with loss, row after row, a bounded number at a time.

    The batch goes through the layers once, and a hook gives the head only the first chunk of their states. Each further
    chunk takes the place of the one token of a further call. So the model's own code scales or caps all the logits.
    """
    places = predicts_loss(batch["labels"]).flatten().nonzero()[:, 0]
    inputs = {name: to_device(tensor, model.device) for name, tensor in batch.items() if name != "labels"}
    one_token = {"input_ids": inputs["input_ids"].new_full((1, 1), model.generation_config.eos_token_id[0])}
    states: Tensor | None = None

    def pick_states(chunk: Tensor, head: torch.nn.Module, head_inputs: Any) -> Tensor:
        """Keep the batch's hidden states at the head's first call, and give the head those of this chunk."""
        nonlocal states
        if states is None:
            states = head_inputs[0].flatten(0, -2)
        return states[to_device(chunk, states.device)][None]

    chunk_size = max(1, _LOGITS_AT_ONCE // model.config.get_text_config().vocab_size)
    for chunk in places.split(chunk_size):
        hook = functools.partial(pick_states, chunk)
        with torch.no_grad(), model.get_output_embeddings().register_forward_pre_hook(hook):
            logits = model(**inputs, use_cache=False).logits.flatten(0, -2)
        if states is None:  # the model uses its head's weight without calling the head
            yield logits[to_device(places, logits.device)]
            return
        yield logits
        inputs = one_token


def _pieces_of_batch(model: torch.nn.Module, rows: list[Row]) -> Iterator[LogitPiece]:
    """Run these rows as one batch, and cut each chunk of its logits into the pieces that belong to each row."""
    batch = padded_batch(rows)
    # The tokens with loss lie end to end, and each row has a stretch of them.
    counts = predicts_loss(batch["labels"]).sum(1).tolist()
    stretches = list(itertools.pairwise([0, *itertools.accumulate(counts)]))

    chunk_start = 0
    for logits in logits_in_chunks(model, batch):
        chunk_end = chunk_start + len(logits)
        for row, (row_start, row_end) in enumerate(stretches):
            start = max(chunk_start, row_start)
            end = min(chunk_end, row_end)
            needs_empty_piece = row_start == row_end and chunk_start == 0  # a row without loss has one
            if start < end or needs_empty_piece:
                tokens = slice(start - row_start, max(start, end) - row_start)
                yield LogitPiece(row, tokens, logits[start - chunk_start : end - chunk_start].float())
        chunk_start = chunk_end
