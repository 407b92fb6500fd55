"""How likely a model finds each token that carries loss."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.nn.utils.rnn import pad_sequence

from recipes.core.rows import Row, Scored
from recipes.core.run import NO_LOSS, MicroBatchLimit
from recipes.images.vision import Vision
from recipes.planning.micro_batches import split_step
from recipes.terminal.progress import report_progress
from recipes.training.images import with_images

_LIMIT = MicroBatchLimit(tokens=1024)  # each of its tokens gets a whole vocabulary's logits
_ROWS_SORTED_TOGETHER = 256


def score(model: torch.nn.Module, sequences: Sequence[Row], name: str, vision: Vision | None = None) -> list[Scored]:
    scored: dict[int, Scored] = {}
    for first in range(0, len(sequences), _ROWS_SORTED_TOGETHER):
        some = sequences[first : first + _ROWS_SORTED_TOGETHER]
        for positions in split_step([len(row["input_ids"]) for row in some], 1, _LIMIT)[0]:
            report_progress(f"scoring the {name} model", len(scored) / len(sequences))
            results = _one_pass(model, [some[position] for position in positions], vision)
            scored |= {first + position: result for position, result in zip(positions, results, strict=True)}
    return [scored[index] for index in range(len(sequences))]


def _one_pass(model: torch.nn.Module, rows: list[Row], vision: Vision | None) -> list[Scored]:
    ids = [torch.tensor(row["input_ids"], device=model.device) for row in rows]
    mask = pad_sequence(list(map(torch.ones_like, ids)), batch_first=True)
    batch = {"input_ids": pad_sequence(ids, batch_first=True), "attention_mask": mask}
    with torch.no_grad():
        logits = model(**(with_images(batch, rows, vision) if vision else batch), use_cache=False).logits
    results = []
    for row, row_logits in zip(rows, logits, strict=True):
        labels = torch.tensor(row["labels"][1:], device=logits.device)
        log_probs = row_logits[: len(labels)][labels != NO_LOSS].float().log_softmax(-1)
        labels = labels[labels != NO_LOSS]
        of_labels, is_top1 = log_probs.gather(1, labels[:, None])[:, 0], log_probs.argmax(-1) == labels
        results.append(Scored(of_labels.cpu(), is_top1.cpu(), log_probs.mul_(2).logsumexp(-1).cpu(), row))
    return results
