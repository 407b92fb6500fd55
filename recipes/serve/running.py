"""The replies that one model is generating together, a token of each at every pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from recipes.core.errors import TunewrightError
from recipes.images.vision import Vision
from recipes.models.batch import Batch
from recipes.serve.errors import as_api_error
from recipes.serve.jobs import Job, Token
from recipes.system.transfer import to_device

_LEAST_LOG_PROB = -9999.0  # OpenAI's figure for a token that is all but impossible. JSON has no infinity


class RunningJobs:
    """Some jobs, and the batch that has a row for each."""

    def __init__(self, *, can_share: bool) -> None:
        """Without `can_share`, no job gets a row in the batch. `can_share_batches` tells that of a model."""
        self.jobs: list[Job] = []
        self._batch: Batch | None = None
        self._can_share = can_share

    def start(self, model: Any, job: Job, vision: Vision | None) -> None:
        """Compute a job's prompt and its next token alone, and then give the job a row in the batch.

        A job that cannot share a batch is generated to its end instead.
        """
        batch = Batch.of(model, [[*job.prompt, *job.tokens]])
        images = vision.inputs(batch.ids, job.prompt.images) if vision else {}
        if not self._can_share or job.length + job.tokens_left > _longest_shared_row(model):
            _Round([job], _never).run(model, batch, **images)
            return

        _Round([job], _after_one_token).run(model, batch, **images)
        if job.has_ended:
            return
        if not batch.can_join():
            _Round([job], _never).run(model, batch)
            return

        if self._batch is None:
            self._batch = batch
        else:
            with self._changing_rows():
                self._batch.append(batch)
        self.jobs.append(job)

    def advance(self, model: Any, should_pause: Callable[[], bool]) -> None:
        """Generate tokens until a job ends, or until `should_pause()` holds after a token."""
        assert self._batch
        _Round(self.jobs, should_pause).run(model, self._batch)

    def keep(self, jobs: Sequence[Job]) -> None:
        """Drop the rows of all other jobs, and the padding that only they needed."""
        rows = [self.jobs.index(job) for job in jobs]
        has_fewer_rows = len(jobs) < len(self.jobs)
        self.jobs = list(jobs)
        if not jobs:
            self._batch = None
        elif self._batch and has_fewer_rows:
            with self._changing_rows():
                self._batch.keep_rows(rows)
                self._batch.set_width(max(job.length for job in jobs))

    @contextmanager
    def _changing_rows(self) -> Iterator[None]:
        """If the block fails, as for want of memory, it may leave the batch half changed. Then fail all its jobs."""
        try:
            yield
        except RuntimeError as error:
            for job in self.jobs:
                job.fail(as_api_error(error))
            self.jobs = []
            self._batch = None
            raise


class _Round:
    """One call of transformers' `generate`, in which each job chooses the tokens of its row."""

    def __init__(self, jobs: Sequence[Job], should_pause: Callable[[], bool]) -> None:
        self._jobs = jobs
        self._should_pause = should_pause
        self._is_over = False

    def run(self, model: Any, batch: Batch, **extra_inputs: Tensor) -> None:
        """Extend the batch and its jobs by the same tokens, of which there is at least one."""
        most_tokens = min(job.tokens_left for job in self._jobs)
        batch.generate(
            model, most_tokens, logits_processor=[self._choose], stopping_criteria=[self._stops], **extra_inputs
        )

    def _choose(self, ids: Tensor, scores: Tensor) -> Tensor:
        """Give each job its next token, and return scores that make `generate` take the same ones."""
        if self._is_over:  # on Apple's GPU, `generate` makes one pass too many and then undoes it
            return scores

        log_probs = {}
        for job, row in zip(self._jobs, scores, strict=True):
            if job.top_log_probs is not None:
                log_probs[job] = row.log_softmax(0).nan_to_num(_LEAST_LOG_PROB).clamp(min=_LEAST_LOG_PROB)
            with _failing_alone(job):
                job.chooser.adjust(row)

        for job, token in zip(self._jobs, scores.argmax(1).tolist(), strict=True):
            with _failing_alone(job):
                job.add(_described(token, log_probs.get(job), job.top_log_probs))

        self._is_over = any(job.has_ended for job in self._jobs) or self._should_pause()
        return scores

    def _stops(self, ids: Tensor, scores: object, **_: object) -> Tensor:
        """Return for every row whether the round is over. This is a stopping criterion for `generate`."""
        return to_device(torch.full((len(ids),), self._is_over), ids.device)


def _never() -> bool:
    return False


def _after_one_token() -> bool:
    return True


@contextmanager
def _failing_alone(job: Job) -> Iterator[None]:
    """Fail the job if its constraint raises an error in the block, and let the other jobs go on."""
    try:
        yield
    except TunewrightError as error:
        job.fail(as_api_error(error))


def _described(token: int, log_probs: Tensor | None, likeliest_count: int | None) -> Token:
    """Return the token, with its log-probability and those of the likeliest tokens if `log_probs` are given."""
    if log_probs is None:
        return Token(token)
    likeliest = log_probs.topk(likeliest_count or 0)
    pairs = zip(likeliest.indices.tolist(), likeliest.values.tolist(), strict=True)
    return Token(token, log_probs[token].item(), list(pairs))


def _longest_shared_row(model: Any) -> float:
    """Return how many tokens a row may have without changing the other rows of its batch.

    LongRoPE, as in Phi, encodes the positions of all rows differently once one of them passes a certain length.
    Llama 4 scales its attention by the batch's width from a certain width on.
    """
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    if getattr(config, "attn_temperature_tuning", False):
        return config.floor_scale - 1
    return math.inf
