"""How far a model has moved from its base: the KL divergence for each token of the replies in general chats."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from recipes.core.errors import RunError, first_line
from recipes.core.rows import Row
from recipes.core.run import MicroBatchLimit, Run
from recipes.data.row_kinds.completions import COMPLETIONS, learnt_ids
from recipes.distributed.group import from_all_ranks
from recipes.distributed.watchdog import pulse
from recipes.planning.micro_batches import split_step
from recipes.run_folder.durable import write_whole
from recipes.run_folder.folder import CHECKPOINTS
from recipes.system.transfer import to_device
from recipes.terminal.console import warn
from recipes.training.logits import labelled_batch, learnt_logits

_LIKELIEST, _LEAST = 32, 1e-6
_LIMIT = MicroBatchLimit(tokens=256)  # each of its tokens gets a whole vocabulary's logits
_MOST_RETAINED = 8  # rows in a step


class LogitPiece(NamedTuple):
    """The logits that predict some of a row's tokens with loss."""

    row: int
    tokens: slice  # among those with loss
    logits: Tensor


@dataclass(frozen=True)
class Anchor:
    """What the base model expects at each token of a reply: its likeliest tokens, with all others taken as one."""

    ids: Tensor
    log_probs: Tensor

    @classmethod
    def of(cls, logits: Tensor) -> Anchor:
        likeliest = logits.log_softmax(1).topk(min(_LIKELIEST, logits.shape[1]))
        return cls(likeliest.indices.cpu(), likeliest.values.cpu())

    def divergence(self, logits: Tensor) -> Tensor:
        """Summed over the tokens."""
        ids, log_probs = (to_device(one, logits.device) for one in (self.ids, self.log_probs))
        if (lacking := int(self.ids.max()) + 1 - logits.shape[1]) > 0:  # another model's head may be padded further
            logits = torch.nn.functional.pad(logits, (0, lacking), value=-1e4)
        base, now = _with_the_rest(log_probs), _with_the_rest(logits.log_softmax(1).gather(1, ids))
        return (base.exp() * (base - now)).sum()


def anchors_of(pieces: Iterable[LogitPiece]) -> list[Anchor]:
    """Each row's anchor, from the base model's logits."""
    found = defaultdict(list)
    for piece in pieces:
        found[piece.row].append(Anchor.of(piece.logits))
    return [
        Anchor(torch.cat([one.ids for one in found[row]]), torch.cat([one.log_probs for one in found[row]]))
        for row in sorted(found)
    ]


def divergences(pieces: Iterable[LogitPiece], anchors: Sequence[Anchor]) -> list[float]:
    """For each row, the divergence of these logits from its anchor, summed over its tokens."""
    totals = defaultdict[int, float](float)
    for row, tokens, logits in pieces:
        anchor = Anchor(anchors[row].ids[tokens], anchors[row].log_probs[tokens])
        totals[row] += anchor.divergence(logits).item()
    return [max(totals[row], 0.0) for row in sorted(totals)]


class Drift:
    """A run's own measure. The anchors are kept with its checkpoints, since a model that is trained is no base."""

    def __init__(self, trainer: Any, run: Run) -> None:
        self._trainer, self._run, self._file = trainer, run, run.folder / CHECKPOINTS / "base_logprobs.safetensors"
        self._stored = b""

    def begin(self) -> None:
        data, trainer = self._run.data, self._trainer
        if trainer.is_continued:
            has_file = trainer.args.should_save and self._file.is_file()
            self._stored = from_all_ranks(self._file.read_bytes() if has_file else b"")[0]
        else:
            self._stored = self._ask_the_base()
            if trainer.args.should_save and trainer.args.save_strategy != "no":
                self._file.parent.mkdir(exist_ok=True)
                write_whole(self._file, self._stored)
        if data.retained_rows:
            if not (anchors := self._anchors()):
                raise RunError(f"{self._file} is missing, so the run cannot continue. Add fresh=true to start anew.")
            trainer.retention = Retention(self._run, anchors[len(data.drift_rows) :])

    def measure(self) -> float | None:
        """None for a run that an earlier release began."""
        if not ((rows := self._run.data.drift_rows) and (anchors := self._anchors())):
            return None
        pieces = _logits(self._model, rows, self._trainer.args.device)
        return sum(divergences(pieces, anchors)) / sum(map(_learnt, rows))

    def _ask_the_base(self) -> bytes:
        """For the two sets apart, so that `train.retain` changes no rounding in the measure."""
        sets, device = (self._run.data.drift_rows, self._run.data.retained_rows), self._trainer.args.device
        try:
            anchors = [anchor for rows in sets for anchor in anchors_of(_logits(self._model, rows, device))]
        except (ValueError, NotImplementedError) as error:  # training itself never calls the model's own head
            if self._run.data.retained_rows:
                raise
            warn(f"drift is not measured, since the model gives no logits: {first_line(error)}")
            return b""
        return save({f"{name}.{at}": one for at, anchor in enumerate(anchors) for name, one in vars(anchor).items()})

    def _anchors(self) -> list[Anchor]:
        """Empty unless they are whole, and of these chats."""
        try:
            tensors = load(self._stored)
        except SafetensorError:
            return []
        anchors = [Anchor(tensors[f"ids.{at}"], tensors[f"log_probs.{at}"]) for at in range(len(tensors) // 2)]
        rows = [*self._run.data.drift_rows, *self._run.data.retained_rows]
        return anchors if [len(anchor.ids) for anchor in anchors] == list(map(_learnt, rows)) else []

    @property
    def _model(self) -> torch.nn.Module:
        self._trainer.model.eval()
        return self._trainer.running_model


class Retention:
    """`train.retain`: each step also learns what the base model would say in a few general chats."""

    def __init__(self, run: Run, anchors: Sequence[Anchor]) -> None:
        share, self._rows, self._anchors = run.config.train.retain, run.data.retained_rows, anchors
        self._count = min(_MOST_RETAINED, math.ceil(share * run.config.train.batch_size))
        self._weight = share / (1 - share)
        self._order = torch.randperm(len(anchors), generator=torch.Generator().manual_seed(0)).tolist()

    def part(self, step: int, slot: int, slots: int) -> tuple[dict[str, Tensor], Callable[..., Tensor]]:
        """One of a step's micro-batches takes this batch too, with this loss. Over all slots, those add up."""
        of_step = [self._order[(step * self._count + at) % len(self._order)] for at in range(self._count)]
        own, tokens = of_step[slot::slots], sum(_learnt(self._rows[index]) for index in of_step)
        chosen = own or of_step[:1]  # ranks that talk during a micro-batch must make as many

        def loss(model: torch.nn.Module, batch: dict[str, Tensor]) -> Tensor:
            each = zip(chosen, learnt_logits(model, batch), strict=True)
            total = torch.stack([self._anchors[index].divergence(logits) for index, (logits, _) in each]).sum()
            return (total * self._weight * bool(own) / tokens).to(batch["labels"].device)

        return labelled_batch({}, [self._rows[index] for index in chosen], COMPLETIONS), loss


def _logits(model: torch.nn.Module, rows: Sequence[Row], device: torch.device) -> Iterator[LogitPiece]:
    """Each row whole, through the forward pass that training uses. The general chats are short."""
    for indices in split_step([len(row["input_ids"]) for row in rows], 1, _LIMIT)[0]:
        pulse()
        batch = labelled_batch({}, [rows[index] for index in indices], COMPLETIONS)
        with torch.no_grad():
            found = learnt_logits(model, {name: to_device(one, device) for name, one in batch.items()})
        for index, (logits, _) in zip(indices, found, strict=True):
            yield LogitPiece(index, slice(None), logits)


def _with_the_rest(log_probs: Tensor) -> Tensor:
    return torch.cat([log_probs, (1 - log_probs.exp().sum(1, keepdim=True)).clamp(min=_LEAST).log()], 1)


def _learnt(row: Row) -> int:
    return len(learnt_ids(row))
