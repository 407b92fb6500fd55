"""Replies to prompts that are tokenized already."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase
from transformers.generation.streamers import BaseStreamer

_UNFINISHED_LETTER = "\N{REPLACEMENT CHARACTER}"


@dataclass(frozen=True)
class Reply:
    text: str
    has_ended: bool  # by itself, rather than at the limit


def generate(
    model: torch.nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[Sequence[int]],
    *,
    max_new_tokens: int,
    temperature: float = 0.0,
    on_text: Callable[[str], None] | None = None,
) -> list[Reply]:
    """`on_text` hears each new piece of the first prompt's reply. At a temperature of 0 nothing is random."""
    stops = model.generation_config.eos_token_id
    rows = [torch.tensor(prompt, device=model.device) for prompt in prompts]
    ids = pad_sequence(rows, batch_first=True, padding_value=stops[0], padding_side="left")
    mask = pad_sequence(list(map(torch.ones_like, rows)), batch_first=True, padding_side="left")
    options: dict[str, Any] = {"do_sample": True, "temperature": temperature} if temperature else {}
    if on_text:
        options["streamer"] = _Streamer(tokenizer, stops, on_text)
    continued = model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=max_new_tokens, **options)
    return [reply_of(row, tokenizer, stops) for row in continued[:, ids.shape[1] :].tolist()]


def reply_of(ids: list[int], tokenizer: PreTrainedTokenizerBase, stops: Sequence[int]) -> Reply:
    end = next((index for index, token in enumerate(ids) if token in stops), None)
    return Reply(tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False), end is not None)


class _Streamer(BaseStreamer):
    """transformers' own shows the stop token, or else hides every control token, and waits for whole words."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stops: Sequence[int], tell: Callable[[str], None]) -> None:
        self._tokenizer, self._stops, self._tell = tokenizer, stops, tell
        self._ids: list[int] = []
        self._text, self._told = "", 0

    def put(self, value: torch.Tensor) -> None:
        if value.dim() == 1:  # the prompts come as a matrix
            self._ids.append(int(value[0]))
            self._text = reply_of(self._ids, self._tokenizer, self._stops).text
            self._tell_up_to(len(self._text.rstrip(_UNFINISHED_LETTER)))

    def end(self) -> None:
        self._tell_up_to(len(self._text))

    def _tell_up_to(self, end: int) -> None:
        if end > self._told:
            self._tell(self._text[self._told : end])
            self._told = end
