"""Replies from the model in training. Each depends on its seed and the weights, not on its rank or its batch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor
from transformers import GenerationConfig

from recipes.compat.patching import replacing_generation_config
from recipes.core.rows import Row
from recipes.core.run import NO_LOSS
from recipes.core.trainer import RankState
from recipes.data.row_kinds.prompts import last_prompt
from recipes.distributed.group import from_all_ranks
from recipes.distributed.watchdog import pulse
from recipes.models.decoding import decode, varying_shapes
from recipes.models.drawing import NOISE_STARTS, noise_stretches, token_filters
from recipes.models.storage import dtype_of
from recipes.planning.batching import MemoryBudget, batch_prompts, retry_in_halves, sampling_limit
from recipes.system.transfer import to_device
from recipes.training.steps import NUMBER

METRICS = "metrics"  # of a sampled row: figures that are known without a forward pass, and are logged as means

Replies = list[list[int]]  # to one prompt, as token ids
Engine = Callable[[int | None, list[list[int]]], list[list[int]]]  # takes the step and prompts, and replies to each


@dataclass(frozen=True)
class Samples:
    """The replies that were sampled for some rows."""

    rows: Sequence[Row]
    replies: list[Replies]  # for each row
    stops: Sequence[int]  # a reply ends on one of these tokens, unless it was cut
    step: int | None  # the number of steps that were done before, or None for held-out rows


class _Request(NamedTuple):
    prompt: list[int]
    seed: str


class Sampler:
    """Samples by the settings in `args`, the config of TRL's trainer. An `engine`, such as vLLM, samples instead."""

    def __init__(self, rank: RankState, args: Any, stops: Sequence[int], engine: Engine | None = None) -> None:
        self._rank = rank
        self._run = rank.run
        self._args = args
        self._stops = list(stops)
        self._engine = engine
        self._ranks_talk = rank.run.plan.layout.shards_weights  # at every token, to gather the weights
        self._filters = token_filters(args.top_k, args.top_p, args.min_p)

    def replies(self, rows: Sequence[Row], copies: int, step: int | None) -> list[Replies]:
        """Return `copies` replies to each row. All ranks call this together, each samples some, and all get all.

        The step is a part of each reply's seed. Held-out rows have none, and so get the same noise at every step.
        """
        if not rows:
            return []
        seed = self._run.config.train.seed
        requests = [_Request(last_prompt(row), f"{seed} {step} {row[NUMBER]}") for row in rows]
        if self._engine:
            own_replies = self._from_engine(self._engine, requests, copies, step)
        else:
            own_replies = self._from_model(requests, copies)

        all_replies: dict[int, Replies] = {}
        for of_rank in reversed(from_all_ranks(own_replies)):  # where two ranks took a row, the first one's count
            all_replies.update(of_rank)
        return [all_replies[position] for position in range(len(rows))]

    def longest(self, row: Row) -> Row:
        """Return the row with a made-up reply that is as long as a sample may be."""
        prompt = last_prompt(row)
        length = self._args.max_completion_length
        if self._run.model.max_positions:
            length = min(length, self._run.model.max_positions - len(prompt))
        return answered(row, [prompt[-1]] * length)

    def _from_engine(
        self, engine: Engine, requests: list[_Request], copies: int, step: int | None
    ) -> dict[int, Replies]:
        """Return this rank's replies by position. vLLM's server needs equally many prompts from each rank."""
        ranks = self._run.plan.data_ranks
        turns = math.ceil(len(requests) / ranks)
        positions = [(self._rank.data_rank + turn * ranks) % len(requests) for turn in range(turns)]
        prompts = [requests[position].prompt for position in positions for _ in range(copies)]
        return dict(zip(positions, _in_groups(engine(step, prompts), copies), strict=True))

    def _from_model(self, requests: list[_Request], copies: int) -> dict[int, Replies]:
        """Deal the requests into batches and those among the ranks, and return this rank's replies by position."""
        ranks = self._run.plan.data_ranks
        limit = sampling_limit(self._gpu_budget(), math.ceil(len(requests) / ranks), copies)
        lengths = {position: len(request.prompt) for position, request in enumerate(requests)}
        all_batches = list(
            batch_prompts(lengths, limit, self._args.max_completion_length, self._run.model.max_positions)
        )
        own_batches = all_batches[self._rank.data_rank :: ranks]
        if self._ranks_talk and len(own_batches) < math.ceil(len(all_batches) / ranks):
            own_batches.append(all_batches[0])  # only to keep in time with the other ranks

        replies: dict[int, Replies] = {}
        with self._generating() as model:
            for positions, most_tokens in own_batches:
                batch = [requests[position] for position in positions]
                sample = functools.partial(self._sample, model, copies, most_tokens)
                # A rank that works alone can split a batch which runs out of memory.
                sampled = sample(batch) if self._ranks_talk else retry_in_halves(sample, batch)
                replies.update(zip(positions, sampled, strict=True))
        return replies

    def _gpu_budget(self) -> MemoryBudget | None:
        """Return the memory that the plan has set aside for sampling on a GPU, if it has."""
        plan = self._run.plan
        memory = plan.memory.value
        if memory is None or not memory.for_sampling:
            return None
        shape = self._rank.model.config.get_text_config()
        return MemoryBudget.of(memory.for_sampling, shape, dtype_of(plan.precision.value).itemsize)

    def _sample(self, model: Any, copies: int, most_tokens: int, batch: Sequence[_Request]) -> list[Replies]:
        """Decode one batch, and return `copies` replies to each of its requests."""
        noise_starts = []  # for each reply and each of its tokens, where that token's stretch of noise begins
        for request in batch:
            for copy in range(copies):
                seed = xxhash.xxh3_64_intdigest(f"{request.seed} {copy}".encode())
                generator = torch.Generator().manual_seed(seed)
                noise_starts.append(torch.randint(NOISE_STARTS, (most_tokens,), generator=generator))

        choose = functools.partial(self._with_noise, to_device(torch.stack(noise_starts), model.device))
        prompts = [request.prompt for request in batch]
        replies = decode(model, prompts, most_tokens, copies=copies, choose=choose, synced_gpus=self._ranks_talk)
        return _in_groups(replies, copies)

    def _with_noise(self, noise_starts: Tensor, rows: Tensor, place: int, scores: Tensor) -> Tensor:
        """Return the tempered and filtered scores of token number `place` of these replies, plus their noise."""
        pulse()
        stretches = noise_stretches(scores.shape[1], scores.device)
        noise = stretches[noise_starts[rows, min(place, noise_starts.shape[1] - 1)]]
        return noise.add_(self._filters(None, scores / self._args.temperature))

    @contextmanager
    def _generating(self) -> Iterator[Any]:
        """Yield the model ready to generate, without gradients and without its publisher's sampling and penalties."""
        model = self._rank.model.eval()
        plain = GenerationConfig(
            eos_token_id=self._stops,
            pad_token_id=self._run.data.tokenizer.pad_token_id,
            use_cache=True,
            repetition_penalty=self._args.repetition_penalty,
            disable_compile=True,
        )
        with (
            replacing_generation_config(model, plain),
            torch.no_grad(),
            self._rank.autocast(),
            varying_shapes(model.device),
        ):
            yield model


def answered(row: Row, reply: list[int]) -> Row:
    """Return the row with this reply in place of its own last one, and with loss on nothing else."""
    prompt = last_prompt(row)
    return {**row, "input_ids": prompt + reply, "labels": [NO_LOSS] * len(prompt) + reply}


def _in_groups(replies: list[list[int]], copies: int) -> list[Replies]:
    """Cut a flat list of replies into the groups of `copies` that belong to each prompt."""
    return [replies[start : start + copies] for start in range(0, len(replies), copies)]
