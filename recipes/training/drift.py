"""How far a model has moved from its base: the KL divergence for each token of the replies in general chats."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from recipes.compat.trainer import Batch, LossFunction
from recipes.core.errors import RunError, first_line
from recipes.core.rows import Row
from recipes.core.run import MicroBatchLimit, Run
from recipes.core.trainer import RankState
from recipes.data.row_kinds.completions import learnt_ids
from recipes.distributed.group import from_all_ranks
from recipes.distributed.watchdog import pulse
from recipes.planning.micro_batches import split_step
from recipes.run_folder.durable import write_whole
from recipes.run_folder.folder import CHECKPOINTS
from recipes.system.transfer import to_device
from recipes.terminal.console import warn
from recipes.training.batches import on_device, padded_batch
from recipes.training.logit_pieces import LogitPiece
from recipes.training.logits import learnt_logits

_LIKELIEST_TOKENS = 32  # that an anchor keeps at each position
_LEAST_PROBABILITY = 1e-6  # of all other tokens together
_LIMIT = MicroBatchLimit(tokens=256)  # each of its tokens gets a whole vocabulary's logits
_MOST_RETAINED = 8  # rows in a step


@dataclass(frozen=True)
class Anchor:
    """What a model expects at each token of a reply: its likeliest tokens, with all others taken as one."""

    ids: Tensor
    log_probs: Tensor

    @classmethod
    def of(cls, logits: Tensor) -> Anchor:
        """Return the anchor of the model that gave these logits, on the host."""
        likeliest = logits.log_softmax(1).topk(min(_LIKELIEST_TOKENS, logits.shape[1]))
        return cls(likeliest.indices.cpu(), likeliest.values.cpu())

    def divergence(self, logits: Tensor) -> Tensor:
        """Return the KL divergence of another model's logits from this anchor, summed over the tokens."""
        ids = to_device(self.ids, logits.device)
        log_probs = to_device(self.log_probs, logits.device)
        missing = int(self.ids.max()) + 1 - logits.shape[1]
        if missing > 0:  # the anchor's model may have a head that is padded further
            logits = torch.nn.functional.pad(logits, (0, missing), value=-1e4)
        expected = _with_all_other_tokens(log_probs)
        found = _with_all_other_tokens(logits.log_softmax(1).gather(1, ids))
        return (expected.exp() * (expected - found)).sum()


def anchors_of(pieces: Iterable[LogitPiece]) -> list[Anchor]:
    """Return each row's anchor, in the order of the rows, from the pieces of a model's logits."""
    parts_of_row = defaultdict(list)
    for piece in pieces:
        parts_of_row[piece.row].append(Anchor.of(piece.logits))
    anchors = []
    for row in sorted(parts_of_row):
        parts = parts_of_row[row]
        anchors.append(Anchor(torch.cat([part.ids for part in parts]), torch.cat([part.log_probs for part in parts])))
    return anchors


def divergences(pieces: Iterable[LogitPiece], anchors: Sequence[Anchor]) -> list[float]:
    """Return for each row the divergence of these logits from the row's anchor, summed over its tokens."""
    totals: defaultdict[int, float] = defaultdict(float)
    for row, tokens, logits in pieces:
        anchor = Anchor(anchors[row].ids[tokens], anchors[row].log_probs[tokens])
        totals[row] += anchor.divergence(logits).item()
    return [max(totals[row], 0.0) for row in sorted(totals)]


class Drift:
    """Measures a run's drift. All ranks call its methods together.

    The base model's anchors are kept with the checkpoints, since a continued run no longer has the base model.
    """

    def __init__(self, run: Run, *, is_saved: bool) -> None:
        """Take the run, and whether it writes checkpoints and so may be continued."""
        self._run = run
        self._is_saved = is_saved
        self._file = run.folder / CHECKPOINTS / "base_logprobs.safetensors"
        self._stored = b""

    def begin(self, rank: RankState, *, is_continued: bool) -> None:
        """Get the base model's anchors: from the untrained model, or from their file if the run is continued."""
        if is_continued:
            stored = self._file.read_bytes() if rank.writes and self._file.is_file() else b""
            self._stored = from_all_ranks(stored)[0]
            return
        self._stored = self._ask_the_base(rank)
        if rank.writes and self._is_saved:
            self._file.parent.mkdir(exist_ok=True)
            write_whole(self._file, self._stored)

    def retention(self) -> Retention:
        """Return the loss of `train.retain`, or raise `RunError` if a continued run has lost its anchors."""
        anchors = self._anchors()
        if not anchors:
            raise RunError(f"{self._file} is missing, so the run cannot continue. Add fresh=true to start anew.")
        return Retention(self._run, anchors[len(self._run.data.drift_rows) :])

    def measure(self, rank: RankState) -> float | None:
        """Return the model's mean divergence from the base, in nats a token, or None if there are no anchors."""
        rows = self._run.data.drift_rows
        anchors = self._anchors()
        if not (rows and anchors):
            return None
        total = sum(divergences(_logits_in_training(rank, rows), anchors))
        return total / sum(_tokens_with_loss(row) for row in rows)

    def _ask_the_base(self, rank: RankState) -> bytes:
        """Return the anchors of the drift rows and then of the retained rows, as the bytes of a safetensors file."""
        data = self._run.data
        try:
            # The two sets go through the model apart, so that `train.retain` changes no rounding in the measure.
            anchors = anchors_of(_logits_in_training(rank, data.drift_rows))
            anchors += anchors_of(_logits_in_training(rank, data.retained_rows))
        except (ValueError, NotImplementedError) as error:  # training itself never calls the model's own head
            if data.retained_rows:
                raise
            warn(f"drift is not measured, since the model gives no logits: {first_line(error)}")
            return b""
        tensors = {}
        for number, anchor in enumerate(anchors):
            tensors[f"ids.{number}"] = anchor.ids
            tensors[f"log_probs.{number}"] = anchor.log_probs
        return save(tensors)

    def _anchors(self) -> list[Anchor]:
        """Return the stored anchors, or none if they are damaged or are not of this run's general chats."""
        try:
            tensors = load(self._stored)
        except SafetensorError:
            return []
        count = len(tensors) // 2
        anchors = [Anchor(tensors[f"ids.{number}"], tensors[f"log_probs.{number}"]) for number in range(count)]
        rows = [*self._run.data.drift_rows, *self._run.data.retained_rows]
        if [len(anchor.ids) for anchor in anchors] != [_tokens_with_loss(row) for row in rows]:
            return []
        return anchors


class Retention:
    """`train.retain`: each step also learns what the base model would say in a few general chats."""

    def __init__(self, run: Run, anchors: Sequence[Anchor]) -> None:
        share = run.config.train.retain
        self._rows = run.data.retained_rows
        self._anchors = anchors
        self._rows_per_step = min(_MOST_RETAINED, math.ceil(share * run.config.train.batch_size))
        self._weight = share / (1 - share)
        self._order = torch.randperm(len(anchors), generator=torch.Generator().manual_seed(0)).tolist()

    def part(self, step: int, slot: int, slots: int, *, scale: float) -> tuple[Batch, LossFunction]:
        """Return the batch of general chats that goes with one of a step's micro-batches, and its loss function.

        The step has `slots` micro-batches over all ranks. Their losses add up to the step's, times `scale`.
        """
        first = step * self._rows_per_step
        of_step = [self._order[turn % len(self._order)] for turn in range(first, first + self._rows_per_step)]
        tokens = sum(_tokens_with_loss(self._rows[index]) for index in of_step)
        chosen = of_step[slot::slots]
        weight = self._weight
        if not chosen:  # ranks that talk during a micro-batch must make as many passes, so one row counts for nothing
            chosen = of_step[:1]
            weight = 0.0

        def loss(model: torch.nn.Module, batch: Batch) -> Tensor:
            """Return the chats' divergence from the base model, weighted as a part of the whole step's."""
            rows = zip(chosen, learnt_logits(model, batch), strict=True)
            total = torch.stack([self._anchors[index].divergence(logits) for index, (logits, _) in rows]).sum()
            return (total * weight / tokens).to(batch["labels"].device) * scale

        return padded_batch([self._rows[index] for index in chosen]), loss


def _logits_in_training(rank: RankState, rows: Sequence[Row]) -> Iterator[LogitPiece]:
    """Yield each row's logits in one piece, through the forward pass that training uses. General chats are short."""
    rank.model.eval()
    (micro_batches,) = split_step([len(row["input_ids"]) for row in rows], 1, _LIMIT)
    for indices in micro_batches:
        pulse()
        batch = on_device(padded_batch([rows[index] for index in indices]), rank.device)
        with torch.no_grad():
            found = learnt_logits(rank.running_model, batch)
        for index, (logits, _) in zip(indices, found, strict=True):
            yield LogitPiece(index, slice(None), logits)


def _with_all_other_tokens(log_probs: Tensor) -> Tensor:
    """Add a column with the log-probability of all the tokens that `log_probs` leaves out."""
    others = (1 - log_probs.exp().sum(1, keepdim=True)).clamp(min=_LEAST_PROBABILITY)
    return torch.cat([log_probs, others.log()], 1)


def _tokens_with_loss(row: Row) -> int:
    return len(learnt_ids(row))
