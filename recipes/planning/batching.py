"""Groups prompts into batches for generation.

The batches depend on the prompts' lengths and on the size of the GPU, not on what is free just now. So a repeated
command repeats its batches.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from recipes.core.errors import is_lack_of_memory
from recipes.core.run import GIB
from recipes.models.shared_opening import LEAST_SHARED_TOKENS, shared_opening

Prompt = TypeVar("Prompt")
Answer = TypeVar("Answer")

MOST_REPLIES_ON_A_GPU = 256  # in one batch
_MOST_REPLIES_WITHOUT_GPU = 64
_MOST_SHARED_TOKENS = 8192  # in one batch without a budget, where each prompt has its own copy of their keys and values
_MOST_PADDING_SHARE = 0.35  # of a row
_PROMPT_TOKENS_PER_DECODING_STEP = 100  # even a slow GPU reads so many in the time that one new token takes
_COPIES_OF_THE_SCORES = 4  # in fp32: the logits, the noise and what the filters make


@dataclass(frozen=True)
class MemoryBudget:
    """The memory that generation may take, and what one reply takes of it. All are in bytes."""

    total: float
    per_token: float  # keys and values
    per_prompt_token: float  # one layer's activations, while the prompts are read
    per_reply: float  # the scores of the next token

    @classmethod
    def of(cls, total: float, shape: Any, itemsize: int) -> MemoryBudget:
        """Return a budget of `total` bytes for a model with the text config `shape`, at `itemsize` bytes a value."""
        hidden = getattr(shape, "hidden_size", 0)
        heads = getattr(shape, "num_attention_heads", None) or 1
        key_heads = getattr(shape, "num_key_value_heads", None) or heads
        head_size = getattr(shape, "head_dim", None) or hidden / heads
        mlp_width = getattr(shape, "intermediate_size", None)
        if not isinstance(mlp_width, int):
            mlp_width = 4 * hidden

        return cls(
            total,
            per_token=2 * key_heads * head_size * getattr(shape, "num_hidden_layers", 1) * itemsize,
            per_prompt_token=(3 * mlp_width + 4 * hidden) * itemsize,
            per_reply=_COPIES_OF_THE_SCORES * 4 * shape.vocab_size,
        )

    def bytes_for_prompt(self, prompt_tokens: int, new_tokens: int, copies: int = 1) -> float:
        """Return the bytes that a prompt takes with `copies` replies. The prompt is read once for all of them."""
        each_reply = self.per_token * (prompt_tokens + new_tokens) + self.per_reply
        return self.per_prompt_token * prompt_tokens + copies * each_reply


@dataclass(frozen=True)
class BatchLimit:
    """How many prompts a batch may have."""

    prompts: int
    budget: MemoryBudget | None = None
    tokens_per_prompt: int = 256  # without a budget, prompts that are longer than this make smaller batches
    copies: int = 1  # replies to each prompt

    def prompts_per_batch(self, prompt_tokens: int, new_tokens: int) -> int:
        """Return how many prompts of this length go into one batch, which is at least one."""
        if self.budget:
            fitting = self.budget.total / self.budget.bytes_for_prompt(prompt_tokens, new_tokens, self.copies)
        else:
            fitting = self.prompts * self.tokens_per_prompt / prompt_tokens
        return max(1, min(self.prompts, int(fitting)))

    def with_room_for_opening(self, prompts: Iterable[Sequence[int]]) -> BatchLimit:
        """Return this limit with room for a long text that opens all the prompts, since a batch reads that once."""
        shared_tokens = len(shared_opening(prompts))
        if shared_tokens < LEAST_SHARED_TOKENS:
            return self
        room = min(shared_tokens, _MOST_SHARED_TOKENS // self.prompts)
        return replace(self, tokens_per_prompt=self.tokens_per_prompt + room)


def generation_bytes(spare: float) -> int:
    """Return how much of the `spare` bytes that the weights leave may go to generation.

    That is half, in whole GiB, since a growing cache leaves fragments.
    """
    return max(1, int(spare / 2 / GIB)) * GIB


def sampling_limit(budget: MemoryBudget | None, prompts: int, copies: int) -> BatchLimit:
    """Return the limit for a rank that samples `copies` replies to each of so many prompts in a training step."""
    replies = MOST_REPLIES_ON_A_GPU if budget else _MOST_REPLIES_WITHOUT_GPU
    return BatchLimit(max(1, min(prompts, replies // copies)), budget, copies=copies)


def batch_prompts(
    lengths: Mapping[int, int], limit: BatchLimit, max_new_tokens: int, max_positions: int | None
) -> Iterator[tuple[list[int], int]]:
    """Yield batches of prompts, longest first, each with the number of new tokens that it has room for.

    `lengths` has each prompt's tokens by the prompt's index, and a batch is a list of such indexes. A prompt so near
    the model's `max_positions` that it has room for fewer than `max_new_tokens` gets a batch of its own.
    """
    waiting = sorted(lengths, key=lambda index: -lengths[index])
    while waiting:
        longest = lengths[waiting[0]]
        if max_positions and longest + max_new_tokens > max_positions:
            new_tokens = max_positions - longest
            most_prompts = 1
        else:
            new_tokens = max_new_tokens
            most_prompts = limit.prompts_per_batch(longest, new_tokens)

        # On a GPU a further batch costs a step for each new token, which outweighs reading this much padding.
        cheap_padding = 0
        if limit.budget:
            cheap_padding = _PROMPT_TOKENS_PER_DECODING_STEP * new_tokens

        batch = []
        total_padding = 0
        for index in waiting[:most_prompts]:
            padding = longest - lengths[index]
            total_padding += padding
            if padding > _MOST_PADDING_SHARE * (longest + new_tokens) and total_padding > cheap_padding:
                break
            batch.append(index)

        yield batch, new_tokens
        waiting = waiting[len(batch) :]


def retry_in_halves(answer: Callable[[Sequence[Prompt]], list[Answer]], prompts: Sequence[Prompt]) -> list[Answer]:
    """Return `answer(prompts)`. Whenever the device runs out of memory, answer each half of the prompts separately."""
    try:
        return answer(prompts)
    except RuntimeError as error:
        if len(prompts) == 1 or not is_lack_of_memory(error):
            raise

    # The retry is outside the handler, whose traceback would keep the failed attempt's tensors alive.
    middle = len(prompts) // 2
    return retry_in_halves(answer, prompts[:middle]) + retry_in_halves(answer, prompts[middle:])
