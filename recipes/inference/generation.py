"""Generates replies to prompts that are tokenized already."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase
from transformers.generation.streamers import BaseStreamer

from recipes.images.references import images_of_prompts
from recipes.images.vision import Vision
from recipes.inference.constraints import Constraint
from recipes.models.decoding import decode

_INCOMPLETE_CHARACTER = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a longer character decode to


@dataclass(frozen=True)
class Reply:
    """A model's reply to one prompt."""

    text: str
    has_ended: bool  # with a stop token, rather than at the token limit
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
    constraints: Sequence[Constraint] = (),
) -> list[Reply]:
    """Return the model's reply to each prompt: greedy at a temperature of 0, and otherwise sampled.

    `on_text` is called with each new piece of the first prompt's reply. `constraints` has one for each prompt, or none.
    """
    stops = model.generation_config.eos_token_id
    options: dict[str, Any] = {}
    if constraints:
        options["choose"] = _ConstrainedChoice(constraints, stops, temperature)
    elif temperature:
        options |= {"do_sample": True, "temperature": temperature}
    if vision:
        options["beside"] = functools.partial(vision.inputs, images=images_of_prompts(prompts))
    if on_text:
        options["streamer"] = _Streamer(tokenizer, stops, on_text)
    return [decode_reply(ids, tokenizer, stops) for ids in decode(model, prompts, max_new_tokens, **options)]


def decode_reply(ids: list[int], tokenizer: PreTrainedTokenizerBase, stops: Sequence[int]) -> Reply:
    """Decode generated tokens into a `Reply`, whose text ends before the first stop token."""
    end = next((index for index, token in enumerate(ids) if token in stops), None)
    text = tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
    return Reply(text, has_ended=end is not None, ids=ids)


class _ConstrainedChoice:
    """Chooses each row's next token among those that its constraint allows. This is a `choose` for `decode`.

    A constraint runs on the host and must know each token, so every step waits for the device.
    """

    def __init__(self, constraints: Sequence[Constraint], stops: Sequence[int], temperature: float) -> None:
        self._unfinished = dict(enumerate(constraints))  # by row
        self._stops = stops
        self._temperature = temperature

    def __call__(self, rows: torch.Tensor, position: int, scores: torch.Tensor) -> torch.Tensor:
        """Choose the next token of each of `rows`, and return scores that leave no other choice."""
        row_numbers = rows.cpu().tolist()
        scores = scores.float().nan_to_num()  # so that an allowed token always beats a forbidden one
        for index, row in enumerate(row_numbers):
            if row in self._unfinished:
                self._unfinished[row].restrict(scores[index])

        if self._temperature:
            below_best = scores - scores.amax(1, keepdim=True)
            temperature = min(max(self._temperature, torch.finfo().tiny), torch.finfo().max)
            tokens = torch.multinomial((below_best / temperature).softmax(1), 1)
        else:
            tokens = scores.argmax(1, keepdim=True)

        for row, (token,) in zip(row_numbers, tokens.cpu().tolist(), strict=True):
            if row in self._unfinished:
                self._unfinished[row].advance(token)
                if token in self._stops:
                    del self._unfinished[row]
        return torch.full_like(scores, -torch.inf).scatter(1, tokens, 0.0)


class _Streamer(BaseStreamer):
    """Passes each new piece of the first row's text to a callback, while `generate` runs.

    transformers' own streamer either shows the stop token or hides every control token, and waits for whole words.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, stops: Sequence[int], on_text: Callable[[str], None]
    ) -> None:
        self._tokenizer = tokenizer
        self._stops = stops
        self._on_text = on_text
        self._ids: list[int] = []
        self._text = ""
        self._sent_length = 0

    def put(self, value: torch.Tensor) -> None:
        """Take each row's next token, and send the first row's new text, except for a character that is incomplete."""
        if value.dim() != 1:  # the first call passes the prompts, as a matrix
            return
        self._ids.append(int(value[0]))
        self._text = decode_reply(self._ids, self._tokenizer, self._stops).text
        self._send_up_to(len(self._text.rstrip(_INCOMPLETE_CHARACTER)))

    def end(self) -> None:
        """Send any text that was held back. `generate` calls this when it has finished."""
        self._send_up_to(len(self._text))

    def _send_up_to(self, end: int) -> None:
        """Pass the callback the text before index `end` that it has not had yet."""
        if end > self._sent_length:
            self._on_text(self._text[self._sent_length : end])
            self._sent_length = end
