"""Chooses the tokens of one reply by its own settings and constraint, whatever other replies share its batch."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor

from recipes.inference.constraints import Constraint
from recipes.models.drawing import NOISE_STARTS, noise_stretches, token_filters
from recipes.system.transfer import to_device

_LEAST_TEMPERATURE = 1e-5  # a lower one counts as 0, since dividing by it could overflow
_GREATEST_TEMPERATURE = 1e9  # all tokens are equally likely by then, and infinity would undo a constraint


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen. With the defaults, each is the likeliest one."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0  # on the tokens of the prompt and of the reply
    presence_penalty: float = 0.0  # this one and the next only on those of the reply
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    @property
    def draws(self) -> bool:
        """Whether tokens are drawn at random."""
        return self.temperature >= _LEAST_TEMPERATURE

    @property
    def takes_likeliest(self) -> bool:
        """Whether the model's own scores alone decide each token."""
        has_penalty = self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty
        return not (self.draws or has_penalty or self.logit_bias)


class TokenChooser:
    """Changes the scores of a reply's next token so that the highest is that of the token to take."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int], constraint: Constraint | None) -> None:
        self.constraint = constraint
        self._sampling = sampling
        self._seen = set(prompt)
        self._counts: Counter[int] = Counter()  # of the reply's tokens
        self._random = random.Random(sampling.seed)
        self._filters = token_filters(sampling.top_k, sampling.top_p, sampling.min_p)

    def adjust(self, scores: Tensor) -> None:
        """Apply the penalties, the constraint and the random draw to one row of scores, in place."""
        self._penalize(scores)
        if self.constraint:
            self.constraint.restrict(scores.nan_to_num_())  # so that an allowed token always beats a forbidden one
        if self._sampling.draws:
            tempered = scores / min(self._sampling.temperature, _GREATEST_TEMPERATURE)
            filtered = self._filters(None, tempered[None])[0]
            noise = noise_stretches(len(scores), scores.device)[self._random.randrange(NOISE_STARTS)]
            scores.copy_(filtered + noise)

    def advance(self, token: int) -> None:
        """Add the token that was taken to the reply."""
        self._seen.add(token)
        self._counts[token] += 1
        if self.constraint:
            self.constraint.advance(token)

    def _penalize(self, scores: Tensor) -> None:
        """Apply the three penalties and `logit_bias` to the scores, in place."""
        sampling = self._sampling
        if sampling.repetition_penalty != 1:
            seen = to_device(torch.tensor([list(self._seen)]), scores.device)
            scores.copy_(RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(seen, scores[None])[0])

        offsets = dict(sampling.logit_bias)
        if sampling.presence_penalty or sampling.frequency_penalty:
            for token, count in self._counts.items():
                penalty = sampling.presence_penalty + count * sampling.frequency_penalty
                offsets[token] = offsets.get(token, 0.0) - penalty
        if offsets:
            tokens = to_device(torch.tensor(list(offsets)), scores.device)
            scores[tokens] += to_device(torch.tensor(list(offsets.values())), scores.device)
