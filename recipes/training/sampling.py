"""Replies from the model in training. Each depends on its seed and the weights, not on its rank or its batch.

A token is the one whose score is highest once Gumbel noise is added, which samples it as the softmax would. The noise
comes from the reply's seed, so rounding changes a token only where two are all but tied.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import xxhash
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from recipes.compat.models import causal_model
from recipes.core.rows import Row
from recipes.core.run import NO_LOSS
from recipes.data.row_kinds.prompts import last_prompt
from recipes.distributed.group import from_all_ranks
from recipes.distributed.watchdog import pulse
from recipes.models.decoding import decode, varying_shapes
from recipes.models.storage import dtype_of
from recipes.planning.batching import GpuBudget, batches, halving, sampling_limit
from recipes.system.transfer import to_device
from recipes.training.logits import labelled_batch
from recipes.training.steps import NUMBER

_NOISE = 1 << 22  # numbers, of which each token's noise is a stretch as long as the vocabulary


class Sampler:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._run, args = trainer, trainer.run, trainer.args
        self.stops = list(trainer.eos_token_ids)
        self._filters = LogitsProcessorList(
            [
                *([TopKLogitsWarper(args.top_k)] if args.top_k else []),
                *([TopPLogitsWarper(args.top_p)] if args.top_p < 1 else []),
                *([MinPLogitsWarper(args.min_p)] if args.min_p else []),
            ]
        )
        self._in_step = self._run.plan.layout.shards_weights  # the ranks talk at every token
        self._budget: GpuBudget | None = None
        memory = self._run.plan.memory.value
        if memory and memory.for_sampling:
            shape, itemsize = trainer.model.config.get_text_config(), dtype_of(self._run.plan.precision.value).itemsize
            self._budget = GpuBudget.of(memory.for_sampling, shape, itemsize)

    def replies(self, rows: Sequence[Row], copies: int, step: int | None) -> list[list[list[int]]]:
        """For each row, that many. All ranks call it together and get all. Held-out rows have no step."""
        prompts, ranks, rank = list(map(last_prompt, rows)), self._run.plan.data_ranks, self._trainer.data_rank
        limit = sampling_limit(self._budget, math.ceil(len(rows) / ranks), copies)
        lengths, longest_reply = dict(enumerate(map(len, prompts))), self._trainer.args.max_completion_length
        planned = list(batches(lengths, limit, longest_reply, self._run.model.max_positions))
        mine, found = planned[rank::ranks], dict[int, list[list[int]]]()
        if self._trainer.use_vllm:  # whose server takes equally many prompts from each rank
            own = [(rank + at * ranks) % len(rows) for at in range(math.ceil(len(rows) / ranks))]
            every = self._trainer.sample_in_vllm([prompts[row] for row in own for _ in range(copies)])
            mine, found = [], dict(zip(own, _in_groups(every, copies), strict=True))
        elif self._in_step and len(mine) < math.ceil(len(planned) / ranks):
            mine.append(planned[0])
        with self._generating() as model:
            for batch, room in mine:
                asked = [(prompts[row], f"{self._run.config.train.seed} {step} {rows[row][NUMBER]}") for row in batch]
                sample = functools.partial(self._sample, model, copies, room)
                found |= zip(batch, sample(asked) if self._in_step else halving(sample, asked), strict=True)
        shared = {row: replies for of_rank in reversed(from_all_ranks(found)) for row, replies in of_rank.items()}
        return [shared[row] for row in range(len(rows))]

    def longest(self, row: Row) -> Row:
        """The row with a reply that is as long as a sample may be."""
        prompt = last_prompt(row)
        room = min(self._trainer.args.max_completion_length, (self._run.model.max_positions or math.inf) - len(prompt))
        return answered(row, prompt[-1:] * int(room))

    def _sample(self, model: Any, copies: int, room: int, asked: Sequence[Any]) -> list[list[list[int]]]:
        seeds = (xxhash.xxh3_64_intdigest(f"{seed} {copy}".encode()) for _, seed in asked for copy in range(copies))
        starts = [torch.randint(_NOISE, (room,), generator=torch.Generator().manual_seed(seed)) for seed in seeds]
        choose = functools.partial(self._with_noise, to_device(torch.stack(starts), model.device))
        prompts = [prompt for prompt, _ in asked]
        return _in_groups(decode(model, prompts, room, copies=copies, choose=choose, synced_gpus=self._in_step), copies)

    def _with_noise(self, starts: Tensor, rows: Tensor, place: int, scores: Tensor) -> Tensor:
        pulse()
        stretches = _noise(scores.shape[1], scores.device).unfold(0, scores.shape[1], 1)
        noise = stretches[starts[rows, min(place, starts.shape[1] - 1)]]
        return noise.add_(self._filters(None, scores / self._trainer.args.temperature))

    @contextmanager
    def _generating(self) -> Iterator[Any]:
        """Without the publisher's own sampling and penalties."""
        model, pad = self._trainer.model.eval(), self._run.data.tokenizer.pad_token_id
        inner, penalty = causal_model(model), self._trainer.args.repetition_penalty
        plain = GenerationConfig(
            eos_token_id=self.stops, pad_token_id=pad, use_cache=True, repetition_penalty=penalty, disable_compile=True
        )
        owners = [one for one in (inner, model) if "generation_config" in vars(one)]
        usual = inner.generation_config
        try:
            for owner in owners:
                owner.generation_config = plain
            with torch.no_grad(), self._trainer.accelerator.autocast(), varying_shapes(model.device):
                yield model
        finally:
            for owner in owners:
                owner.generation_config = usual


def answered(row: Row, reply: list[int]) -> Row:
    """With that in place of its own last reply, and loss on nothing else."""
    prompt = last_prompt(row)
    return {**row, "input_ids": prompt + reply, "labels": [NO_LOSS] * len(prompt) + reply}


def as_trl_samples(rows: list[Row], kind: Any) -> dict[str, Any]:
    """TRL would pad prompts on the left. Here the rest of a longer one counts as a tool's words, without loss."""
    batch = labelled_batch({}, rows, kind)
    start = int((batch["labels"] != NO_LOSS).any(0).int().argmax())
    ids, mask = batch["input_ids"], batch["attention_mask"]
    parts = {"prompt_ids": ids[:, :start], "prompt_mask": mask[:, :start]}
    parts |= {"completion_ids": ids[:, start:], "completion_mask": mask[:, start:]}
    parts["tool_mask"] = (batch["labels"][:, start:] != NO_LOSS).long()
    return parts | {"num_items_in_batch": parts["tool_mask"].sum().float()}


def _in_groups(replies: list[list[int]], copies: int) -> list[list[list[int]]]:
    return [replies[start : start + copies] for start in range(0, len(replies), copies)]


@functools.lru_cache(1)
def _noise(words: int, device: torch.device) -> Tensor:
    waits = torch.empty(_NOISE + words, dtype=torch.float64).exponential_(generator=torch.Generator().manual_seed(0))
    return to_device(waits.log_().neg_().float(), device)
