"""Tries whether a model computes a row in a shared batch as it does alone. Some families do not, and none says so."""

from __future__ import annotations

from typing import Any

import torch

from recipes.core.errors import is_lack_of_memory
from recipes.images.references import PromptIds
from recipes.inference.constraints import OneOfReplies
from recipes.inference.sampling import Sampling, TokenChooser
from recipes.models.batch import can_select_rows
from recipes.serve.errors import ApiError
from recipes.serve.jobs import Job, Token
from recipes.serve.running import RunningJobs

_FIRST_TOKEN = 100  # ordinary tokens follow it in most vocabularies
_SHORT_PROMPT = 4
_LONG_PROMPT = 13
_REPLY_TOKENS = 3
# The most that rounding may change a log-probability. A mistake in the positions or the cache changes it by more.
_TOLERANCE_IN_FP32 = 0.01
_TOLERANCE_IN_16_BITS = 1.0


def can_share_batches(model: Any) -> bool:
    """Return whether a short prompt that is padded to join a longer one gets the probabilities that it gets alone."""
    if not can_select_rows(model):
        return False
    try:
        alone = _log_probs_of_last_row(model, [_SHORT_PROMPT])
        shared = _log_probs_of_last_row(model, [_LONG_PROMPT, _SHORT_PROMPT])
    except Exception as error:  # a model that cannot go on from a joined cache may raise anything
        if is_lack_of_memory(error):
            raise
        return False
    if alone is None or shared is None:
        return False
    tolerance = _TOLERANCE_IN_FP32 if model.dtype == torch.float32 else _TOLERANCE_IN_16_BITS
    return all(abs(one - other) <= tolerance for one, other in zip(alone, shared, strict=True))


def _log_probs_of_last_row(model: Any, prompt_lengths: list[int]) -> list[float] | None:
    """Hold a batch of prompts to one reply, and return its log-probabilities. Return None if the rows cannot join."""
    running = RunningJobs(can_share=True)
    reply = range(_FIRST_TOKEN, _FIRST_TOKEN + _REPLY_TOKENS)
    for length in prompt_lengths:
        delivered: list[Token | ApiError] = []
        prompt = PromptIds(range(_FIRST_TOKEN, _FIRST_TOKEN + length))
        chooser = TokenChooser(Sampling(), prompt, OneOfReplies([reply]))
        running.start(model, Job("tuned", prompt, len(reply), (), chooser, delivered.append, top_log_probs=0), None)
    if len(running.jobs) < len(prompt_lengths):
        return None
    running.advance(model, should_pause=lambda: False)
    return [token.log_prob for token in delivered if isinstance(token, Token)]
