"""Generates replies to prompts that are tokenized already."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase
from transformers.generation.streamers import BaseStreamer

from recipes.images.references import images_of_prompts
from recipes.images.vision import Vision
from recipes.inference.constraints import Constraint
from recipes.inference.sampling import Sampling, TokenChooser
from recipes.inference.text_stream import TextStream
from recipes.models.decoding import decode
from recipes.system.transfer import to_device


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
    constraints: Sequence[Constraint | None] = (),
) -> list[Reply]:
    """Return the model's reply to each prompt: greedy at a temperature of 0, and otherwise sampled.

    `on_text` is called with each new piece of the first prompt's reply. `constraints` has one for each prompt, or none.
    """
    stops = model.generation_config.eos_token_id
    options: dict[str, Any] = {}
    if constraints or temperature:
        seeds = torch.randint(2**62, (len(prompts),)).tolist()  # so that `torch.manual_seed` repeats the replies
        choosers = [
            TokenChooser(Sampling(temperature=temperature, seed=seed), prompt, constraint)
            for prompt, seed, constraint in itertools.zip_longest(prompts, seeds, constraints)
        ]
        options["choose"] = _ChoiceByRow(choosers, stops)
    if vision:
        options["beside"] = functools.partial(vision.inputs, images=images_of_prompts(prompts))
    if on_text:
        options["streamer"] = _Streamer(tokenizer, stops, on_text)
    replies = decode(model, prompts, max_new_tokens, shares_opening=True, **options)
    return [decode_reply(ids, tokenizer, stops) for ids in replies]


def decode_reply(ids: list[int], tokenizer: PreTrainedTokenizerBase, stops: Sequence[int]) -> Reply:
    """Decode generated tokens into a `Reply`, whose text ends before the first stop token."""
    end = next((index for index, token in enumerate(ids) if token in stops), None)
    text = tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
    return Reply(text, has_ended=end is not None, ids=ids)


class _ChoiceByRow:
    """Has each row's `TokenChooser` choose its next token. This is a `choose` for `decode`.

    A chooser runs on the host and must know each token, so every step waits for the device.
    """

    def __init__(self, choosers: Sequence[TokenChooser], stops: Sequence[int]) -> None:
        self._choosers = choosers
        self._stops = stops
        self._position = -1
        self._tokens: dict[int, int] = {}  # the newest one of each row

    def __call__(self, rows: torch.Tensor, position: int, scores: torch.Tensor) -> torch.Tensor:
        """Choose the next token of each of `rows`, and return scores that leave no other choice."""
        row_numbers = rows.cpu().tolist()
        if position > self._position:  # on Apple's GPU, `generate` undoes a round's last pass, which then comes again
            self._position = position
            self._choose(row_numbers, scores)
        tokens = to_device(torch.tensor([[self._tokens[row]] for row in row_numbers]), scores.device)
        return torch.full_like(scores, -torch.inf).scatter(1, tokens, 0.0)

    def _choose(self, rows: Sequence[int], scores: torch.Tensor) -> None:
        """Choose and record the next token of each of the rows that has not ended."""
        unfinished = [index for index, row in enumerate(rows) if self._tokens.get(row) not in self._stops]
        for index in unfinished:
            self._choosers[rows[index]].adjust(scores[index])
        best_tokens = scores.argmax(1).cpu().tolist()
        for index in unfinished:
            self._tokens[rows[index]] = best_tokens[index]
            self._choosers[rows[index]].advance(best_tokens[index])


class _Streamer(BaseStreamer):
    """Passes each new piece of the first row's text to a callback, while `generate` runs.

    transformers' own streamer either shows the stop token or hides every control token, and waits for whole words.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, stops: Sequence[int], on_text: Callable[[str], None]
    ) -> None:
        self._text_stream = TextStream(tokenizer)
        self._stops = stops
        self._on_text = on_text
        self._has_ended = False

    def put(self, value: torch.Tensor) -> None:
        """Take each row's next token, and send the first row's new text, except for a character that is incomplete."""
        if value.dim() != 1 or self._has_ended:  # the first call passes the prompts, as a matrix
            return
        token = int(value[0])
        if token in self._stops:
            self._has_ended = True
        else:
            self._send(self._text_stream.add(token))

    def end(self) -> None:
        """Send any text that was held back. `generate` calls this when it has finished."""
        self._send(self._text_stream.flush())

    def _send(self, text: str) -> None:
        if text:
            self._on_text(text)
