"""Which prompts are answered together. It depends on their lengths alone, so a repeated command repeats its batches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

from recipes.core.errors import is_lack_of_memory

Prompt = TypeVar("Prompt")
Answer = TypeVar("Answer")
# Of a batch's prompts, on average; longer ones make smaller batches. On a CPU more would only cost memory.
_TOKENS_A_ROW, _TOKENS_A_ROW_ON_A_CPU = 256, 48
SAMPLED_AT_ONCE = 64  # replies, in training
_MOST_PADDING = 0.35


def batches(
    lengths: Mapping[int, int], size: int, max_new_tokens: int, max_positions: int | None, *, on_cpu: bool
) -> Iterator[tuple[list[int], int]]:
    """Each with the new tokens that it has room for. Prompts near the model's limit go alone, as each has less."""
    order = sorted(lengths, key=lambda index: -lengths[index])
    tokens = size * (_TOKENS_A_ROW_ON_A_CPU if on_cpu else _TOKENS_A_ROW)
    while order:
        longest = lengths[order[0]]
        room = min(max_new_tokens, max_positions - longest) if max_positions else max_new_tokens
        most = max(1, min(size, tokens // longest)) if room == max_new_tokens else 1
        batch = [index for index in order[:most] if longest - lengths[index] <= _MOST_PADDING * (longest + room)]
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
