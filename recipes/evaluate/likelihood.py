"""How likely a model finds each token that carries loss, without ever holding the logits of a whole long row."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from recipes.core.rows import Row, Scored
from recipes.core.run import NO_LOSS, MicroBatchLimit
from recipes.data.row_kinds.completions import COMPLETIONS, learnt_ids
from recipes.images.vision import Vision
from recipes.planning.micro_batches import split_step
from recipes.system.transfer import to_device
from recipes.terminal.progress import report_progress
from recipes.training.drift import LogitPiece
from recipes.training.images import with_images
from recipes.training.logits import labelled_batch

_LIMIT = MicroBatchLimit(tokens=1024)
_LOGITS_AT_ONCE = 1 << 26  # 256 MiB in fp32
_ROWS_SORTED_TOGETHER = 256


def score(model: torch.nn.Module, sequences: Sequence[Row], name: str, vision: Vision | None = None) -> list[Scored]:
    pieces: defaultdict[int, list[Tensor]] = defaultdict(list)
    for row, tokens, logits in logit_pieces(model, sequences, vision):
        report_progress(f"scoring the {name} model", len(pieces) / len(sequences))
        labels = to_device(torch.tensor(learnt_ids(sequences[row])[tokens], dtype=torch.long), logits.device)
        log_probs = logits.log_softmax(1)
        of_labels, is_top1 = log_probs.gather(1, labels[:, None])[:, 0], log_probs.argmax(1) == labels
        pieces[row].append(torch.stack([of_labels, is_top1, log_probs.mul_(2).logsumexp(1)]).cpu())
    scored = []
    for row, sequence in enumerate(sequences):
        of_labels, is_top1, log_sum_sq_probs = torch.cat(pieces[row], 1)
        scored.append(Scored(of_labels, is_top1.bool(), log_sum_sq_probs, sequence))
    return scored


def logit_pieces(model: torch.nn.Module, rows: Sequence[Row], vision: Vision | None = None) -> Iterator[LogitPiece]:
    """Yield the logits that predict each row's tokens with loss, in fp32. A row's pieces come in order."""
    for first in range(0, len(rows), _ROWS_SORTED_TOGETHER):
        some = rows[first : first + _ROWS_SORTED_TOGETHER]
        for positions in split_step([len(row["input_ids"]) for row in some], 1, _LIMIT)[0]:
            for piece in _pieces_of_batch(model, [some[position] for position in positions], vision):
                yield piece._replace(row=first + positions[piece.row])


def _pieces_of_batch(model: torch.nn.Module, rows: list[Row], vision: Vision | None) -> Iterator[LogitPiece]:
    batch = labelled_batch({}, rows, COMPLETIONS)
    predicts_loss = (batch.pop("labels") != NO_LOSS).roll(-1, 1)
    predicts_loss[:, -1] = False
    if vision:
        batch = with_images(batch, rows, vision)
    # The tokens with loss lie end to end, and each row has a stretch of them.
    stretches = list(itertools.pairwise([0, *itertools.accumulate(predicts_loss.sum(1).tolist())]))
    start = 0
    for logits in _logits_at(model, batch, predicts_loss.flatten().nonzero()[:, 0]):
        end = start + len(logits)
        for row, (row_start, row_end) in enumerate(stretches):
            low, high = max(start, row_start), min(end, row_end)
            if low < high or (row_start == row_end and start == 0):  # a row without loss has one empty piece
                tokens = slice(low - row_start, max(low, high) - row_start)
                yield LogitPiece(row, tokens, logits[low - start : high - start].float())
        start = end


def _logits_at(model: torch.nn.Module, batch: dict[str, Tensor], places: Tensor) -> Iterator[Tensor]:
    """Yield the logits at these places of the flattened batch, a bounded number at a time.

    The batch goes through the layers once, and a hook gives the head only the first chunk of their states. Each further
    chunk takes the place of the one token of a further call. So the model's own code scales or caps all the logits.
    """
    whole = {name: to_device(tensor, model.device) for name, tensor in batch.items()}
    one_token = {"input_ids": whole["input_ids"].new_full((1, 1), model.generation_config.eos_token_id[0])}
    head, states = model.get_output_embeddings(), list[Tensor]()

    def pick_states(chunk: Tensor, _: torch.nn.Module, inputs: Any) -> Tensor:
        if not states:
            states.append(inputs[0].flatten(0, -2))
        return states[0][to_device(chunk, states[0].device)][None]

    for chunk in places.split(max(1, _LOGITS_AT_ONCE // model.config.get_text_config().vocab_size)):
        inputs = one_token if states else whole
        with torch.no_grad(), head.register_forward_pre_hook(functools.partial(pick_states, chunk)):
            logits = model(**inputs, use_cache=False).logits.flatten(0, -2)
        if not states:  # the model uses its head's weight without calling the head
            yield logits[to_device(places, logits.device)]
            return
        yield logits
