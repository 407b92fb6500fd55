"""How likely a finished model finds each token that carries loss."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from recipes.core.rows import Row, Scored
from recipes.images.vision import Vision
from recipes.terminal.progress import report_progress
from recipes.training.logit_pieces import MICRO_BATCH_LIMIT, ROWS_SORTED_TOGETHER
from recipes.training.scoring import Scorer


def score(model: torch.nn.Module, sequences: Sequence[Row], name: str, vision: Vision | None = None) -> list[Scored]:
    """Return the model's scores of each sequence. `name` stands for the model in the progress line."""
    scorer = Scorer(model, model.device, MICRO_BATCH_LIMIT, vision=vision)
    scored: list[Scored] = []

    def show_progress(done_in_window: int) -> None:
        report_progress(f"scoring the {name} model", (len(scored) + done_in_window) / len(sequences))

    for first in range(0, len(sequences), ROWS_SORTED_TOGETHER):
        window = sequences[first : first + ROWS_SORTED_TOGETHER]
        for sequence, scores in zip(window, scorer.score(window, show_progress), strict=True):
            scored.append(Scored(scores.log_probs, scores.is_top1, scores.log_sum_sq_probs, sequence))
    return scored
