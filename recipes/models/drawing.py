"""Draws tokens at random, in a way that depends on a seed and not on the device or on the rest of a batch.

A token is the one whose score is highest once Gumbel noise is added, which samples it as the softmax would. The noise
comes from the reply's seed, so rounding changes a token only where two are all but tied.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from transformers import LogitsProcessorList, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from recipes.system.transfer import to_device

NOISE_STARTS = 1 << 22  # each token's noise is a stretch of one fixed table, and begins at one of so many places


@functools.lru_cache(1)
def noise_stretches(vocabulary: int, device: torch.device) -> Tensor:
    """Return a matrix with one number of Gumbel noise for each token, in a row for each of the `NOISE_STARTS`.

    The rows overlap in memory, so the matrix takes little more than `NOISE_STARTS` numbers.
    """
    generator = torch.Generator().manual_seed(0)
    exponential = torch.empty(NOISE_STARTS + vocabulary, dtype=torch.float64).exponential_(generator=generator)
    return to_device(exponential.log_().neg_().float(), device).unfold(0, vocabulary, 1)


def token_filters(top_k: int | None, top_p: float, min_p: float | None) -> LogitsProcessorList:
    """Return the filters that rule out unlikely tokens before one is drawn. A value that rules out none adds none."""
    filters = LogitsProcessorList()
    if top_k:
        filters.append(TopKLogitsWarper(top_k))
    if top_p < 1:
        filters.append(TopPLogitsWarper(top_p))
    if min_p:
        filters.append(MinPLogitsWarper(min_p))
    return filters
