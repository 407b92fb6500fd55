"""Generates the tokens of replies from the tokens of prompts, through transformers' `generate`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from transformers import StoppingCriteria

from recipes.models.batch import Batch, can_select_rows
from recipes.system.transfer import to_device

_ENDED_SHARE_TO_DROP = 0.15  # once this share of a batch's rows has ended, those rows are dropped from the batch

# Takes the indices of the rows that are still in the batch, the position in their replies, and the next token's scores.
# Returns new scores, of which the highest is taken.
ChooseTokens = Callable[[torch.Tensor, int, torch.Tensor], torch.Tensor]
# Takes the padded prompts, and returns the model's other inputs, such as the pixels of images.
ExtraInputs = Callable[[torch.Tensor], dict[str, torch.Tensor]]


def decode(
    model: torch.nn.Module,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    *,
    copies: int = 1,
    choose: ChooseTokens | None = None,
    beside: ExtraInputs | None = None,
    shares_opening: bool = False,
    **options: Any,
) -> list[list[int]]:
    """Generate `copies` replies to each prompt, and return their tokens. The replies to one prompt follow each other.

    A reply includes its stop token, if it reached one. `choose` may change each step's scores, `beside` gives the
    model's inputs other than tokens, and `options` are passed to `generate`. With `shares_opening`, a long text that
    opens every prompt is read once.
    """
    can_drop_rows = can_select_rows(model) and not options.get("synced_gpus")
    if shares_opening and can_drop_rows and not beside:
        batch = Batch.with_opening_read(model, prompts)
    else:
        batch = Batch.of(model, prompts)
    if beside:
        extra_inputs = beside(batch.ids)
        if extra_inputs:
            options |= extra_inputs
            can_drop_rows = False  # the extra inputs fit only the whole batch

    if copies > 1:
        if can_drop_rows:  # compute each prompt once, not once per copy
            batch.prefill(model)
        batch.keep_rows([row // copies for row in range(len(prompts) * copies)])
    return _generate_in_rounds(model, batch, max_new_tokens, choose, options, can_drop_rows=can_drop_rows)


def _generate_in_rounds(
    model: torch.nn.Module,
    batch: Batch,
    max_new_tokens: int,
    choose: ChooseTokens | None,
    options: dict[str, Any],
    *,
    can_drop_rows: bool,
) -> list[list[int]]:
    """Return a reply to each row of the batch. `options` are for `generate`, and are changed in place.

    `generate` would go on computing the rows that have ended. So, if `can_drop_rows`, stop it when some have ended, and
    call it again with the other rows and their cache. Beyond what `generate` itself does, the host waits for the GPU
    only once in a round, to read the new tokens.
    """
    stop_ids = model.generation_config.eos_token_id
    device = batch.ids.device
    row_count, prompt_width = batch.ids.shape
    active_rows = list(range(row_count))
    active_rows_on_device = to_device(torch.tensor(active_rows), device)
    stop_ids_on_device = to_device(torch.tensor(stop_ids), device)
    if choose:

        def process_scores(ids_so_far: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            """Call `choose` with the rows that are active in the current round."""
            return choose(active_rows_on_device, ids_so_far.shape[1] - prompt_width, scores)

        options["logits_processor"] = [process_scores]

    replies: dict[int, list[int]] = {}
    while True:
        stopping_criteria = [_SomeHaveEnded(stop_ids_on_device)] if can_drop_rows else None
        tokens_left = prompt_width + max_new_tokens - batch.width
        batch.generate(model, tokens_left, stopping_criteria=stopping_criteria, **options)
        active_replies = batch.ids[:, prompt_width:].cpu().tolist()
        replies.update(zip(active_rows, active_replies, strict=True))
        unfinished = [
            index for index, reply in enumerate(active_replies) if _is_unfinished(reply, stop_ids, max_new_tokens)
        ]
        if not unfinished:
            return [_cut_after_stop(replies[row], stop_ids) for row in range(row_count)]

        batch.keep_rows(unfinished)
        active_rows = [active_rows[index] for index in unfinished]
        active_rows_on_device = to_device(torch.tensor(active_rows), device)


@contextmanager
def varying_shapes(device: torch.device) -> Iterator[None]:
    """Keep torch from preparing and caching work for each new shape, since shapes never repeat during generation.

    cuDNN's attention makes a plan for each new shape, so it is turned off. Apple's GPU builds a graph for each shape,
    and emptying its cache frees those graphs from torch 2.13 on.
    """
    had_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(had_cudnn)
        if device.type == "mps":
            torch.mps.empty_cache()


def _is_unfinished(reply: list[int], stop_ids: Sequence[int], max_new_tokens: int) -> bool:
    """Return whether the reply has reached neither its length limit nor a stop token."""
    return len(reply) < max_new_tokens and not any(stop_id in reply for stop_id in stop_ids)


def _cut_after_stop(reply: list[int], stop_ids: Sequence[int]) -> list[int]:
    """Return the reply up to and including its first stop token, or all of it if it has none."""
    for index, token in enumerate(reply):
        if token in stop_ids:
            return reply[: index + 1]
    return reply


class _SomeHaveEnded(StoppingCriteria):
    """Stops the whole batch once a share of its rows has produced a stop token. It never waits for the GPU."""

    def __init__(self, stop_ids: torch.Tensor) -> None:
        self._stop_ids = stop_ids
        self._has_ended: torch.Tensor | bool = False

    def __call__(self, input_ids: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
        """Note the rows whose newest token is a stop token, and return the same verdict for every row."""
        has_ended = torch.isin(input_ids[:, -1], self._stop_ids) | self._has_ended
        self._has_ended = has_ended
        enough_have_ended = has_ended.sum() >= math.ceil(_ENDED_SHARE_TO_DROP * len(has_ended))
        return enough_have_ended.expand(len(has_ended))
