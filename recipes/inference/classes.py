"""Answers with one of a closed set of replies, and says how likely the model finds it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import LogitsProcessor

from recipes.images.references import images_among
from recipes.images.vision import Vision
from recipes.models.decoding import padded
from recipes.system.transfer import to_device

_NO_BRANCH = -1


def classify(
    model: torch.nn.Module,
    prompts: Sequence[Sequence[int]],
    classes: Mapping[str, Sequence[int]],
    vision: Vision | None = None,
) -> list[tuple[str, float]]:
    """Decodes greedily among the tokens that lead to some class, so the probabilities of all classes add up to 1."""
    ids, mask = padded(model, prompts)
    choice = _Choice(classes, len(prompts), ids.device)
    model.generate(
        input_ids=ids,
        attention_mask=mask,
        max_new_tokens=max(map(len, classes.values())),
        logits_processor=[choice],
        stopping_criteria=[choice.is_made],
        **(vision.inputs(ids, images_among(prompts)) if vision else {}),
    )
    return choice.results()


class _Choice(LogitsProcessor):
    """Walks each row down the tree of the classes' tokens. It is on the device, so no token waits for the host."""

    def __init__(self, classes: Mapping[str, Sequence[int]], rows: int, device: torch.device) -> None:
        self._names, branches = _tree_of(classes)
        tokens, children = [list(one) for one in branches], [list(one.values()) for one in branches]
        self._tokens, self._children = _table(tokens, 0, device), _table(children, _NO_BRANCH, device)
        self._nodes = torch.zeros(rows, dtype=torch.long, device=device)
        self._probabilities: list[Tensor] = []  # of each step's choice

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        tokens, children = self._tokens[self._nodes], self._children[self._nodes]
        allowed = scores.gather(1, tokens).float().masked_fill(children == _NO_BRANCH, -torch.inf)
        probability, best = allowed.softmax(1).max(1, keepdim=True)
        self._probabilities.append(probability)
        self._nodes = children.gather(1, best)[:, 0]
        return scores.scatter(1, tokens.gather(1, best), torch.inf)

    def is_made(self, input_ids: Tensor, scores: object, **_: object) -> Tensor:
        """For each row, whether it has come to a node where no choice is left."""
        return self._children[self._nodes][:, 0] == self._nodes

    def results(self) -> list[tuple[str, float]]:
        nodes, steps = self._nodes.cpu().tolist(), torch.cat(self._probabilities, 1).cpu().tolist()
        return [(self._names[node], math.prod(of_row)) for node, of_row in zip(nodes, steps, strict=True)]


def _tree_of(classes: Mapping[str, Sequence[int]]) -> tuple[list[str], list[dict[int, int]]]:
    """For each node, the first class that it leads to, and the node that follows each next token.

    Node 0 is the root. A node where no choice is left is its own only child.
    """
    nodes, branches = [(0, list(classes))], list[dict[int, int]]()
    for number, (depth, names) in enumerate(nodes):  # the list grows as it is walked
        by_token = defaultdict(list)
        for name in names:
            if len(classes[name]) > depth:
                by_token[classes[name][depth]].append(name)
        if sum(map(len, by_token.values())) < 2:
            branches.append({0: number})
            continue
        branches.append({token: len(nodes) + at for at, token in enumerate(sorted(by_token))})
        nodes.extend((depth + 1, by_token[token]) for token in sorted(by_token))
    return [names[0] for _, names in nodes], branches


def _table(rows: list[list[int]], padding: int, device: torch.device) -> Tensor:
    return to_device(pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=padding), device)
