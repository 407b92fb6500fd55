"""Generates the tokens of replies from the tokens of prompts, through transformers' `generate`."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import StoppingCriteria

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
    **options: Any,
) -> list[list[int]]:
    """Generate `copies` replies to each prompt, and return their tokens. The replies to one prompt follow each other.

    A reply includes its stop token, if it reached one. `choose` may change each step's scores, `beside` gives the
    model's inputs other than tokens, and `options` are passed to `generate`.
    """
    can_drop_rows = _can_select_rows(model) and not options.get("synced_gpus")
    ids, mask = _pad_prompts(model, prompts)
    if beside:
        extra_inputs = beside(ids)
        if extra_inputs:
            options |= extra_inputs
            can_drop_rows = False  # the extra inputs fit only the whole batch

    prompt_of_row = torch.arange(len(prompts) * copies, device=ids.device) // copies
    if copies > 1 and can_drop_rows and min(map(len, prompts)) > 1:  # compute each prompt once, not once per copy
        options |= _cache_for_rows(_prefill(model, ids, mask), prompt_of_row)
    return _generate_in_rounds(
        model, ids[prompt_of_row], mask[prompt_of_row], max_new_tokens, choose, options, can_drop_rows=can_drop_rows
    )


def _generate_in_rounds(
    model: torch.nn.Module,
    ids: torch.Tensor,
    mask: torch.Tensor,
    max_new_tokens: int,
    choose: ChooseTokens | None,
    options: dict[str, Any],
    *,
    can_drop_rows: bool,
) -> list[list[int]]:
    """Return a reply to each row of the padded prompts `ids`. `options` are for `generate`, and are changed in place.

    `generate` would go on computing the rows that have ended. So, if `can_drop_rows`, stop it when some have ended, and
    call it again with the other rows and their cache. Beyond what `generate` itself does, the host waits for the GPU
    only once in a round, to read the new tokens.
    """
    stop_ids = model.generation_config.eos_token_id
    row_count, prompt_width = ids.shape
    active_rows = list(range(row_count))
    active_rows_on_device = to_device(torch.tensor(active_rows), ids.device)
    stop_ids_on_device = to_device(torch.tensor(stop_ids), ids.device)
    if choose:

        def process_scores(ids_so_far: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            """Call `choose` with the rows that are active in the current round."""
            return choose(active_rows_on_device, ids_so_far.shape[1] - prompt_width, scores)

        options["logits_processor"] = [process_scores]

    replies: dict[int, list[int]] = {}
    while True:
        stopping_criteria = [_SomeHaveEnded(stop_ids_on_device)] if can_drop_rows else None
        output = model.generate(
            input_ids=ids,
            attention_mask=mask,
            max_new_tokens=prompt_width + max_new_tokens - ids.shape[1],
            stopping_criteria=stopping_criteria,
            return_dict_in_generate=True,
            **options,
        )
        active_replies = output.sequences[:, prompt_width:].cpu().tolist()
        replies.update(zip(active_rows, active_replies, strict=True))
        unfinished = [
            index for index, reply in enumerate(active_replies) if _is_unfinished(reply, stop_ids, max_new_tokens)
        ]
        if not unfinished:
            return [_cut_after_stop(replies[row], stop_ids) for row in range(row_count)]

        kept = to_device(torch.tensor(unfinished), ids.device)
        active_rows = [active_rows[index] for index in unfinished]
        active_rows_on_device = active_rows_on_device[kept]
        ids = output.sequences[kept]
        mask = pad(mask[kept], (0, ids.shape[1] - mask.shape[1]), value=1)
        options |= _cache_for_rows(output, kept)


class ComputedPrompts:
    """Prompts that are to be continued many times. If `shares` is set and the model allows, each is computed once."""

    def __init__(self, model: torch.nn.Module, prompts: Sequence[Sequence[int]], *, shares: bool) -> None:
        self._ids, self._mask = _pad_prompts(model, prompts)
        self._computed: dict[str, Any] = {}
        if shares and _can_select_rows(model) and min(map(len, prompts)) > 1:
            self._computed["past_key_values"] = _prefill(model, self._ids, self._mask).get("past_key_values")

    def inputs_for(self, rows: Sequence[int]) -> dict[str, Any]:
        """Return the arguments of `generate` that continue the prompts at the indices `rows`, which may repeat."""
        indices = to_device(torch.tensor(rows), self._ids.device)
        cache = _cache_for_rows(copy.deepcopy(self._computed), indices)
        return {"input_ids": self._ids[indices], "attention_mask": self._mask[indices], **cache}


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


def _pad_prompts(model: torch.nn.Module, prompts: Sequence[Sequence[int]]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the prompts' ids and attention mask, padded on the left and on the model's device."""
    rows = [torch.tensor(prompt) for prompt in prompts]
    padding_id = model.generation_config.eos_token_id[0]
    ids = pad_sequence(rows, batch_first=True, padding_value=padding_id, padding_side="left")
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left")
    return to_device(ids, model.device), to_device(mask, model.device)


def _prefill(model: torch.nn.Module, ids: torch.Tensor, mask: torch.Tensor) -> Any:
    """Run the model on all but each prompt's last token, and return the output of `generate`, which has the cache."""
    return model.generate(
        input_ids=ids[:, :-1], attention_mask=mask[:, :-1], max_new_tokens=1, return_dict_in_generate=True
    )


def _cache_for_rows(output: Any, rows: torch.Tensor) -> dict[str, Any]:
    """Reduce the cache in an output of `generate` to `rows`, in place, and return it as an argument for the next call.

    Return no arguments if the output has no cache.
    """
    cache = output.get("past_key_values")
    if cache is None:
        return {}
    cache.reorder_cache(rows)
    return {"past_key_values": cache}


def _is_unfinished(reply: list[int], stop_ids: Sequence[int], max_new_tokens: int) -> bool:
    """Return whether the reply has reached neither its length limit nor a stop token."""
    return len(reply) < max_new_tokens and not any(stop_id in reply for stop_id in stop_ids)


def _cut_after_stop(reply: list[int], stop_ids: Sequence[int]) -> list[int]:
    """Return the reply up to and including its first stop token, or all of it if it has none."""
    for index, token in enumerate(reply):
        if token in stop_ids:
            return reply[: index + 1]
    return reply


def _can_select_rows(model: torch.nn.Module) -> bool:
    """Return whether rows can be dropped or repeated between calls of `generate` by reordering the cache alone.

    They cannot if the model keeps some state of the batch beside its cache, as Qwen's vision models keep positions.
    """
    return not any(hasattr(module, "rope_deltas") for module in model.modules())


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
