"""Finds which of a closed set of replies (the classes) a model finds likeliest, and how likely.

The classes' tokens form a tree. A walk follows the likeliest branch at each node down to one class, and records the
probability of every branch that it passes by. No class under a branch is likelier than that branch, so further walks
need to start only at the branches that could still change the answer. A trained model leaves few such branches.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import LogitsProcessor

from recipes.images.references import images_of_prompts
from recipes.images.vision import Vision
from recipes.models.batch import Batch, can_select_rows
from recipes.system.transfer import to_device

_NO_BRANCH = -1
_NEGLIGIBLE = 1e-4  # as a share of the probability of all classes together
_MIN_WALKS_PER_BATCH = 16
# Where the prompts are short, a batch has room for more walks, up to these limits.
_MORE_WALKS = 64
_TOKENS_OF_MORE_WALKS = 4096


class ClassTree:
    """A prefix tree of the classes' tokens. Nodes are numbers, and 0 is the root. A leaf is a class's end token."""

    def __init__(self, classes: Mapping[str, Sequence[int]]) -> None:
        self.branches: list[dict[int, int]] = [{}]  # for each node, the child that each next token leads to
        self.names: dict[int, str] = {}  # the class at each leaf
        self.depth = max(len(tokens) for tokens in classes.values())
        for name, tokens in classes.items():
            node = 0
            for token in tokens:
                if token not in self.branches[node]:
                    self.branches[node][token] = len(self.branches)
                    self.branches.append({})
                node = self.branches[node][token]
            self.names.setdefault(node, name)


class _Branch(NamedTuple):
    """A place in the class tree from which a walk can start."""

    log_prob: float  # of the tokens that lead to it
    path: tuple[int, ...]  # the index of the branch to take at each node, from the root


class _Step(NamedTuple):
    """What a walk did at one node."""

    taken: int  # the index of the branch that it took
    log_probs: list[float]  # of each of the node's branches


@dataclass
class _Search:
    """The state of the search for one prompt's likeliest class."""

    found: dict[str, float] = field(default_factory=dict)  # the log-probability of each class that a walk has reached
    unexplored: list[_Branch] = field(default_factory=lambda: [_Branch(0.0, ())])

    def take_branches(self, *, needs_probability: bool) -> list[_Branch]:
        """Remove and return the unexplored branches that could still change the answer, or its probability."""
        best = max(self.found.values(), default=-math.inf)
        self.unexplored.sort()  # the least likely first
        skipped = 0
        skipped_mass = 0.0  # relative to the best class
        for branch in self.unexplored:
            if branch.log_prob > best:
                break
            skipped_mass += math.exp(branch.log_prob - best)
            if needs_probability and skipped_mass > _NEGLIGIBLE:
                break
            skipped += 1

        taken = self.unexplored[skipped:]
        self.unexplored = self.unexplored[:skipped]
        return taken

    def record_walk(self, tree: ClassTree, start: tuple[int, ...], steps: Sequence[_Step]) -> None:
        """Record the class that a walk ended at, and the branches that it passed by below its `start` path."""
        node = 0
        log_prob = 0.0
        path: tuple[int, ...] = ()
        for taken, log_probs in steps:
            children = list(tree.branches[node].values())
            if not children:
                break
            if len(path) >= len(start):  # earlier walks have recorded the branches above the start
                for other in range(len(children)):
                    if other != taken:
                        self.unexplored.append(_Branch(log_prob + log_probs[other], (*path, other)))
            node = children[taken]
            log_prob += log_probs[taken]
            path = (*path, taken)
        self.found[tree.names[node]] = log_prob

    def answer(self) -> tuple[str, float]:
        """Return the likeliest class found, and its share of the probability of all the classes found."""
        best = max(self.found, key=self.found.__getitem__)
        relative_total = sum(math.exp(log_prob - self.found[best]) for log_prob in self.found.values())
        return best, 1 / relative_total


def classify(
    model: torch.nn.Module,
    prompts: Sequence[Sequence[int]],
    classes: Mapping[str, Sequence[int]],
    vision: Vision | None = None,
    *,
    needs_probability: bool = False,
) -> list[tuple[str, float]]:
    """Return, for each prompt, the likeliest class and its probability among the classes.

    `classes` maps each name to its tokens, including the end token. Without `needs_probability`, the search ends as
    soon as the class is certain, and the probability is only an upper bound.
    """
    tree = ClassTree(classes)
    if vision is None and can_select_rows(model):  # compute each prompt once, not once per walk
        all_prompts = Batch.with_opening_read(model, prompts)
        all_prompts.prefill(model)
    else:
        all_prompts = Batch.of(model, prompts)
    table = _BranchTable(tree, model.device)
    searches = [_Search() for _ in prompts]
    room = min(_MORE_WALKS, _TOKENS_OF_MORE_WALKS // all_prompts.width)
    batch_size = max(len(prompts), _MIN_WALKS_PER_BATCH, room)
    while True:
        pending = []  # for each walk to make, the index of its prompt and the path where it starts
        for row, search in enumerate(searches):
            for branch in search.take_branches(needs_probability=needs_probability):
                pending.append((row, branch.path))
        if not pending:
            return [search.answer() for search in searches]

        for first in range(0, len(pending), batch_size):
            batch = pending[first : first + batch_size]
            rows = [row for row, _ in batch]
            walks = _Walks(table, [path for _, path in batch], tree.depth)
            walked = all_prompts.copy_of_rows(rows)
            images = {}
            if vision:
                images = vision.inputs(walked.ids, images_of_prompts([prompts[row] for row in rows]))
            walked.generate(model, tree.depth, logits_processor=[walks], stopping_criteria=[walks.have_ended], **images)
            for (row, path), steps in zip(batch, walks.steps(), strict=True):
                searches[row].record_walk(tree, path, steps)


class _BranchTable:
    """A `ClassTree` as tensors on a device.

    All nodes' branches lie end to end rather than in a matrix, since the root may have thousands and most have one.
    """

    def __init__(self, tree: ClassTree, device: torch.device) -> None:
        tokens: list[int] = []
        children: list[int] = []
        counts = []
        for node, branches in enumerate(tree.branches):
            if not branches:
                branches = {0: node}  # a leaf leads to itself
            tokens.extend(branches.keys())
            children.extend(branches.values())
            counts.append(len(branches))

        self.device = device
        self._tokens = to_device(torch.tensor(tokens), device)
        self._children = to_device(torch.tensor(children), device)
        self._counts = to_device(torch.tensor(counts), device)
        self._offsets = self._counts.cumsum(0) - self._counts  # where each node's branches begin
        self._columns = torch.arange(max(counts), device=device)

    def branches_of(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Return two matrices with a row for each node: its next tokens, and its children padded by `_NO_BRANCH`."""
        is_padding = self._columns >= self._counts[nodes, None]
        indices = (self._offsets[nodes, None] + self._columns).masked_fill(is_padding, 0)
        return self._tokens[indices], self._children[indices].masked_fill(is_padding, _NO_BRANCH)

    def is_leaf(self, nodes: Tensor) -> Tensor:
        """Return for each node whether it is a leaf, which in this table is its own first child."""
        return self._children[self._offsets[nodes]] == nodes


class _Walks(LogitsProcessor):
    """Steers `generate` so that each row follows its given path in the class tree, and then the likeliest branches.

    All of its work stays on the device, so no token waits for the host.
    """

    def __init__(self, table: _BranchTable, paths: Sequence[tuple[int, ...]], depth: int) -> None:
        self._table = table
        padded = [list(path) + [_NO_BRANCH] * (depth - len(path)) for path in paths]
        self._paths = to_device(torch.tensor(padded), table.device)
        self._nodes = torch.zeros(len(paths), dtype=torch.long, device=table.device)  # where each row is now
        self._taken: list[Tensor] = []
        self._log_probs: list[Tensor] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Move each row one node down, record the step, and return scores that force the token of the branch taken."""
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
        """Return for each row whether it has reached a class. This is a stopping criterion for `generate`."""
        return self._table.is_leaf(self._nodes)

    def steps(self) -> Iterator[list[_Step]]:
        """Copy the recorded steps to the host, and yield the list of steps of each row."""
        taken = torch.cat(self._taken, 1).cpu().tolist()
        log_probs = torch.stack(self._log_probs, 1).cpu().tolist()
        for row_taken, row_log_probs in zip(taken, log_probs, strict=True):
            yield list(map(_Step, row_taken, row_log_probs))
