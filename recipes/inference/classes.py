"""Answers with one of a closed set of replies, and says how likely the model finds it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from transformers import LogitsProcessor

from recipes.images.references import images_among
from recipes.images.vision import Vision
from recipes.models.decoding import padded


def classify(
    model: torch.nn.Module,
    prompts: Sequence[Sequence[int]],
    classes: Mapping[str, Sequence[int]],
    vision: Vision | None = None,
) -> list[tuple[str, float]]:
    """Decodes greedily among the tokens that lead to some class, so the probabilities of all classes add up to 1."""
    ids, mask = padded(model, prompts)
    choice = _Choice(classes, len(prompts))
    model.generate(
        input_ids=ids,
        attention_mask=mask,
        max_new_tokens=max(map(len, classes.values())),
        logits_processor=[choice],
        stopping_criteria=[choice.is_made],
        **(vision.inputs(ids, images_among(prompts)) if vision else {}),
    )
    return [(left[0], probability) for left, probability in zip(choice.left, choice.probabilities, strict=True)]


class _Choice(LogitsProcessor):
    def __init__(self, classes: Mapping[str, Sequence[int]], rows: int) -> None:
        self._classes, self._step = classes, 0
        self.left, self.probabilities = [list(classes)] * rows, [1.0] * rows

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        chosen = scores.clone()
        for row, left in enumerate(self.left):
            next_tokens = {name: tokens[self._step] for name in left if len(tokens := self._classes[name]) > self._step}
            if len(next_tokens) > 1:
                allowed = sorted(set(next_tokens.values()))
                probability, best = scores[row, allowed].float().softmax(0).max(0)
                self.left[row] = [name for name, token in next_tokens.items() if token == allowed[best]]
                self.probabilities[row] *= float(probability)
                chosen[row, allowed[best]] = torch.inf
        self._step += 1
        return chosen

    def is_made(self, input_ids: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
        return torch.tensor([len(left) == 1 for left in self.left], device=input_ids.device)
