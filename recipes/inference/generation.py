"""Replies to prompts that are tokenized already."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase
from transformers.generation.streamers import BaseStreamer

from recipes.images.references import images_among
from recipes.images.vision import Vision
from recipes.models.decoding import decode

_UNFINISHED_LETTER = "\N{REPLACEMENT CHARACTER}"


@dataclass(frozen=True)
class Reply:
    text: str
    has_ended: bool  # by itself, rather than at the limit
    ids: Sequence[int] = field(default=(), compare=False)
    probability: float | None = field(default=None, compare=False)  # of a class, among all the classes


def generate(
    model: torch.nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    temperature: float = 0.0,
    on_text: Callable[[str], None] | None = None,
    vision: Vision | None = None,
    **options: Any,
) -> list[Reply]:
    """`on_text` hears each new piece of the first prompt's reply. At a temperature of 0 nothing is random."""
    stops = model.generation_config.eos_token_id
    if temperature:
        options |= {"do_sample": True, "temperature": temperature}
    if vision:
        options["beside"] = functools.partial(vision.inputs, images=images_among(prompts))
    if on_text:
        options["streamer"] = _Streamer(tokenizer, stops, on_text)
    return [reply_of(ids, tokenizer, stops) for ids in decode(model, prompts, max_new_tokens, **options)]


def reply_of(ids: list[int], tokenizer: PreTrainedTokenizerBase, stops: Sequence[int]) -> Reply:
    end = next((index for index, token in enumerate(ids) if token in stops), None)
    return Reply(tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False), end is not None, ids)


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
