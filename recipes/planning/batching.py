"""Which prompts are answered together.

That depends on their lengths and on the size of the GPU, not on what is free just now. So a repeated command repeats
its batches.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from recipes.core.errors import is_lack_of_memory
from recipes.core.run import GIB

Prompt = TypeVar("Prompt")
Answer = TypeVar("Answer")
MOST_ON_A_GPU = 256  # replies at once
_MOST_SAMPLED_ELSEWHERE = 64
_MOST_PADDING = 0.35  # of a row
_PROMPT_TOKENS_IN_A_STEP = 100  # that even a slow GPU reads in the time that one new token takes
_COPIES_OF_THE_SCORES = 4  # in fp32: the logits, the noise and what the filters make


@dataclass(frozen=True)
class GpuBudget:
    """The memory that generation may take on a GPU, and what one reply takes of it. All are in bytes."""

    total: float
    per_token: float  # keys and values
    per_prompt_token: float  # one layer's activations, while the prompts are read
    per_reply: float  # the scores of the next token

    @classmethod
    def of(cls, total: float, shape: Any, itemsize: int) -> GpuBudget:
        """For a model whose text has this config, and that computes with numbers of `itemsize` bytes."""
        hidden, heads = getattr(shape, "hidden_size", 0), getattr(shape, "num_attention_heads", None) or 1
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

    def bytes_of(self, prompt_tokens: int, new_tokens: int, copies: int = 1) -> float:
        """What a prompt takes with its replies. It is read once for all of them."""
        each_reply = self.per_token * (prompt_tokens + new_tokens) + self.per_reply
        return self.per_prompt_token * prompt_tokens + copies * each_reply


@dataclass(frozen=True)
class BatchLimit:
    """How many prompts a batch may have."""

    prompts: int
    budget: GpuBudget | None = None
    tokens_a_prompt: int = 256  # on average, where there is no budget; longer prompts make smaller batches
    copies: int = 1  # replies to each prompt

    def prompts_of(self, prompt_tokens: int, new_tokens: int) -> int:
        """How many prompts of that length go together. It is at least one."""
        if self.budget:
            fitting = self.budget.total / self.budget.bytes_of(prompt_tokens, new_tokens, self.copies)
        else:
            fitting = self.prompts * self.tokens_a_prompt / prompt_tokens
        return max(1, min(self.prompts, int(fitting)))


def generation_bytes(spare: float) -> int:
    """Generation's part of what the weights leave: half, in whole GiB, since a growing cache leaves fragments."""
    return max(1, int(spare / 2 / GIB)) * GIB


def sampling_limit(budget: GpuBudget | None, prompts: int, copies: int) -> BatchLimit:
    """For a rank's share of a step's prompts, each of which gets so many replies."""
    replies = MOST_ON_A_GPU if budget else _MOST_SAMPLED_ELSEWHERE
    return BatchLimit(max(1, min(prompts, replies // copies)), budget, copies=copies)


def batches(
    lengths: Mapping[int, int], limit: BatchLimit, max_new_tokens: int, max_positions: int | None
) -> Iterator[tuple[list[int], int]]:
    """Each with the new tokens that it has room for. Prompts near the model's limit go alone, as each has less."""
    order = sorted(lengths, key=lambda index: -lengths[index])
    while order:
        longest = lengths[order[0]]
        room = min(max_new_tokens, max_positions - longest) if max_positions else max_new_tokens
        most = limit.prompts_of(longest, room) if room == max_new_tokens else 1
        # On a GPU a further batch costs a step for each new token, which outweighs reading that much padding.
        cheap_padding = _PROMPT_TOKENS_IN_A_STEP * room if limit.budget else 0
        batch, padding = [], 0
        for index in order[:most]:
            padding += longest - lengths[index]
            if longest - lengths[index] > _MOST_PADDING * (longest + room) and padding > cheap_padding:
                break
            batch.append(index)
        yield batch, room
        order = order[len(batch) :]


def halving(answer: Callable[[Sequence[Prompt]], list[Answer]], prompts: Sequence[Prompt]) -> list[Answer]:
    """In two halves, if the device lacks the memory for all."""
    try:
        return answer(prompts)
    except RuntimeError as error:
        if len(prompts) == 1 or not is_lack_of_memory(error):
            raise
    return halving(answer, prompts[: len(prompts) // 2]) + halving(answer, prompts[len(prompts) // 2 :])
