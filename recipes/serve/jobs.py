"""A reply that the scheduler is to generate, and the tokens that it hands back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from recipes.images.references import PromptIds
from recipes.inference.models import Side
from recipes.inference.sampling import TokenChooser
from recipes.serve.errors import ApiError


@dataclass(frozen=True)
class Token:
    """One token of a reply. The log-probabilities are the model's own, and are given only if the job asks for them."""

    id: int
    log_prob: float = 0.0
    likeliest: Sequence[tuple[int, float]] = ()  # the tokens that the model rated highest, with their log-probabilities


@dataclass(eq=False)
class Job:
    """One reply. It ends with a stop token, at its limit, with an error, or when it is cancelled."""

    side: Side
    prompt: PromptIds
    max_new_tokens: int
    stop_ids: Sequence[int]
    chooser: TokenChooser
    deliver: Callable[[Token | ApiError], None]  # called on the scheduler's thread
    top_log_probs: int | None = None  # how many of the likeliest tokens to report. None reports no probabilities
    needs_class: bool = False  # its reply is to be the likeliest of the run's classes, which is not known yet
    tokens: list[int] = field(default_factory=list)
    has_ended: bool = False

    @property
    def length(self) -> int:
        """The number of tokens in the prompt and in the reply so far."""
        return len(self.prompt) + len(self.tokens)

    @property
    def tokens_left(self) -> int:
        """The number of tokens that the reply may still get."""
        return self.max_new_tokens - len(self.tokens)

    def add(self, token: Token) -> None:
        """Add a token to the reply and deliver it, unless the job has ended."""
        if self.has_ended:
            return
        self.chooser.advance(token.id)
        self.tokens.append(token.id)
        if token.id in self.stop_ids or not self.tokens_left:
            self.has_ended = True
        self.deliver(token)

    def fail(self, error: ApiError) -> None:
        """End the job and deliver the error, unless the job has ended."""
        if not self.has_ended:
            self.has_ended = True
            self.deliver(error)

    def cancel(self) -> None:
        """End the job, so that the scheduler drops it at its next token. Any thread may call this."""
        self.has_ended = True
