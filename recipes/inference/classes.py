"""Finds which of a closed set of replies a model finds likeliest, and how likely.

The classes' tokens form a tree. A walk follows the likeliest branch at each node down to one class, and notes the
probability of every branch that it passes by. No class under a branch is likelier than the branch, so further walks
need start only at those branches that could still change the answer. For a trained model those are few.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import LogitsProcessor

from recipes.images.references import images_among
from recipes.images.vision import Vision
from recipes.models.decoding import ComputedPrompts
from recipes.system.transfer import to_device

_NO_BRANCH = -1
_NEGLIGIBLE = 1e-4  # of the probability of all classes together
_LEAST_WIDTH = 16  # walks at once


class ClassTree:
    """Node 0 is the root. A leaf is the end token of a class."""

    def __init__(self, classes: Mapping[str, Sequence[int]]) -> None:
        self.branches: list[dict[int, int]] = [{}]  # for each node, the node that follows each next token
        self.names: dict[int, str] = {}  # by leaf
        self.depth = max(map(len, classes.values()))
        for name, tokens in classes.items():
            node = 0
            for token in tokens:
                if token not in self.branches[node]:
                    self.branches[node][token] = len(self.branches)
                    self.branches.append({})
                node = self.branches[node][token]
            self.names.setdefault(node, name)


class _Branch(NamedTuple):
    log_prob: float  # of its tokens
    path: tuple[int, ...]  # which of its branches to take at each node, from the root


@dataclass
class _Search:
    """What is known of one prompt's classes."""

    found: dict[str, float] = field(default_factory=dict)  # the log-probabilities of some classes
    unexplored: list[_Branch] = field(default_factory=lambda: [_Branch(0.0, ())])

    def take_branches(self, *, needs_probability: bool) -> list[_Branch]:
        """Remove and return the unexplored branches that could still change the answer, or its probability."""
        best = max(self.found.values(), default=-math.inf)
        self.unexplored.sort()
        left, mass = 0, 0.0
        for branch in self.unexplored:
            if branch.log_prob > best:
                break
            mass += math.exp(branch.log_prob - best)
            if needs_probability and mass > _NEGLIGIBLE:
                break
            left += 1
        taken, self.unexplored = self.unexplored[left:], self.unexplored[:left]
        return taken

    def answer(self) -> tuple[str, float]:
        name = max(self.found, key=self.found.__getitem__)
        return name, 1 / sum(math.exp(log_prob - self.found[name]) for log_prob in self.found.values())


def classify(
    model: torch.nn.Module,
    prompts: Sequence[Sequence[int]],
    classes: Mapping[str, Sequence[int]],
    vision: Vision | None = None,
    *,
    needs_probability: bool = False,
) -> list[tuple[str, float]]:
    """For each prompt the class whose tokens, with its end token, are likeliest, and its probability among the classes.

    Without `needs_probability` the search ends once the class is certain, and the probability is only an upper bound.
    """
    tree, computed = ClassTree(classes), ComputedPrompts(model, prompts, shares=vision is None)
    table = _BranchTable(tree, model.device)
    searches, width = [_Search() for _ in prompts], max(len(prompts), _LEAST_WIDTH)
    while True:
        due = [
            (row, branch)
            for row, search in enumerate(searches)
            for branch in search.take_branches(needs_probability=needs_probability)
        ]
        if not due:
            return [search.answer() for search in searches]
        for first in range(0, len(due), width):
            rows, branches = zip(*due[first : first + width], strict=True)
            walks = _Walks(table, [branch.path for branch in branches], tree.depth)
            inputs = computed.inputs_for(rows)
            if vision:
                inputs |= vision.inputs(inputs["input_ids"], images_among([prompts[row] for row in rows]))
            model.generate(
                **inputs, max_new_tokens=tree.depth, logits_processor=[walks], stopping_criteria=[walks.have_ended]
            )
            for row, branch, steps in zip(rows, branches, walks.steps(), strict=True):
                _note_walk(searches[row], tree, branch.path, steps)


def _note_walk(search: _Search, tree: ClassTree, start: tuple[int, ...], steps: Sequence[_Step]) -> None:
    """Add the class that a walk ended at, and the branches that it passed by below its start."""
    node, log_prob, path = 0, 0.0, tuple[int, ...]()
    for taken, log_probs in steps:
        children = list(tree.branches[node].values())
        if not children:
            break
        if len(path) >= len(start):
            others = (other for other in range(len(children)) if other != taken)
            search.unexplored += [_Branch(log_prob + log_probs[other], (*path, other)) for other in others]
        node, log_prob, path = children[taken], log_prob + log_probs[taken], (*path, taken)
    search.found[tree.names[node]] = log_prob


class _Step(NamedTuple):
    taken: int  # among the node's branches
    log_probs: list[float]  # of each of them


class _BranchTable:
    """A tree on a device. All nodes' branches lie end to end, since the root may have thousands and most have one."""

    def __init__(self, tree: ClassTree, device: torch.device) -> None:
        branches = [of_node or {0: node} for node, of_node in enumerate(tree.branches)]  # a leaf leads to itself
        self.device = device
        self._tokens = to_device(torch.tensor([token for of_node in branches for token in of_node]), device)
        self._children = to_device(torch.tensor([child for of_node in branches for child in of_node.values()]), device)
        self._counts = to_device(torch.tensor(list(map(len, branches))), device)
        self._firsts = self._counts.cumsum(0) - self._counts
        self._columns = torch.arange(max(map(len, branches)), device=device)

    def branches_of(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """For each node, a row of its next tokens and a row of the nodes that they lead to, padded by `_NO_BRANCH`."""
        is_padding = self._columns >= self._counts[nodes, None]
        places = (self._firsts[nodes, None] + self._columns).masked_fill(is_padding, 0)
        return self._tokens[places], self._children[places].masked_fill(is_padding, _NO_BRANCH)

    def is_leaf(self, nodes: Tensor) -> Tensor:
        return self._children[self._firsts[nodes]] == nodes


class _Walks(LogitsProcessor):
    """Takes each row along its path, and from there greedily down the tree. No token waits for the host."""

    def __init__(self, table: _BranchTable, paths: Sequence[tuple[int, ...]], depth: int) -> None:
        self._table = table
        padded = [[*path, *[_NO_BRANCH] * (depth - len(path))] for path in paths]
        self._paths = to_device(torch.tensor(padded), table.device)
        self._nodes = torch.zeros(len(paths), dtype=torch.long, device=table.device)
        self._taken: list[Tensor] = []
        self._log_probs: list[Tensor] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        tokens, children = self._table.branches_of(self._nodes)
        log_probs = scores.float().log_softmax(1).gather(1, tokens).nan_to_num(torch.finfo().min)
        log_probs = log_probs.masked_fill(children == _NO_BRANCH, -torch.inf)
        given = self._paths[:, len(self._taken), None]
        taken = torch.where(given == _NO_BRANCH, log_probs.argmax(1, keepdim=True), given)
        self._taken.append(taken)
        self._log_probs.append(log_probs)
        self._nodes = children.gather(1, taken)[:, 0]
        return scores.scatter(1, tokens.gather(1, taken), torch.inf)

    def have_ended(self, input_ids: Tensor, scores: object, **_: object) -> Tensor:
        return self._table.is_leaf(self._nodes)

    def steps(self) -> Iterator[list[_Step]]:
        """Each row's."""
        taken, log_probs = torch.cat(self._taken, 1).cpu().tolist(), torch.stack(self._log_probs, 1).cpu().tolist()
        for of_row in zip(taken, log_probs, strict=True):
            yield list(map(_Step, *of_row))
