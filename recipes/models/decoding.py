"""Prompts' tokens to replies' tokens, through transformers' `generate`."""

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

_SHED_SHARE = 0.15
# From the rows' numbers, the place in their replies, and the scores, to the scores of which the highest is taken.
Choose = Callable[[torch.Tensor, int, torch.Tensor], torch.Tensor]

Beside = Callable[[torch.Tensor], dict[str, torch.Tensor]]  # from the padded prompts to the model's other inputs


def decode(
    model: torch.nn.Module,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    *,
    copies: int = 1,
    choose: Choose | None = None,
    beside: Beside | None = None,
    **options: Any,
) -> list[list[int]]:
    """A prompt's copies follow each other. A reply has its stop token, if it came to one.

    Beyond what `generate` itself does, the host waits for the GPU only to read the tokens that a call of it returns.
    """
    stops, sheds = model.generation_config.eos_token_id, _can_shed_rows(model) and not options.get("synced_gpus")
    ids, mask = padded(model, prompts)
    if others := beside and beside(ids):  # which fit only the whole batch
        options, sheds = options | others, False
    of_prompt = torch.arange(len(prompts) * copies, device=ids.device) // copies
    if copies > 1 and sheds and min(map(len, prompts)) > 1:  # each prompt is computed once
        options |= _cache_of(_before_last_tokens(model, ids, mask), of_prompt)
    ids, mask, width = ids[of_prompt], mask[of_prompt], ids.shape[1]
    rows, replies = list(range(len(ids))), dict[int, list[int]]()
    rows_on_device, stops_on_device = (to_device(torch.tensor(numbers), ids.device) for numbers in (rows, stops))
    if choose:
        options["logits_processor"] = [lambda so_far, scores: choose(rows_on_device, so_far.shape[1] - width, scores)]
    while True:  # in rounds, since `generate` would go on computing the rows that have ended
        output = model.generate(
            input_ids=ids,
            attention_mask=mask,
            max_new_tokens=width + max_new_tokens - ids.shape[1],
            stopping_criteria=[_SomeHaveEnded(stops_on_device)] if sheds else None,
            return_dict_in_generate=True,
            **options,
        )
        so_far = output.sequences[:, width:].cpu().tolist()
        replies |= dict(zip(rows, so_far, strict=True))
        unfinished = [at for at, reply in enumerate(so_far) if _goes_on(reply, stops, max_new_tokens)]
        if not unfinished:
            return [_up_to_a_stop(replies[row], stops) for row in range(len(of_prompt))]
        kept = to_device(torch.tensor(unfinished), ids.device)
        rows, rows_on_device = [rows[at] for at in unfinished], rows_on_device[kept]
        ids = output.sequences[kept]
        mask = pad(mask[kept], (0, ids.shape[1] - mask.shape[1]), value=1)
        options |= _cache_of(output, kept)


class ComputedPrompts:
    """Prompts that are computed once, where the model allows and `shares` is set, and then continued many times."""

    def __init__(self, model: torch.nn.Module, prompts: Sequence[Sequence[int]], *, shares: bool) -> None:
        self._ids, self._mask = padded(model, prompts)
        self._computed: dict[str, Any] = {}
        if shares and _can_shed_rows(model) and min(map(len, prompts)) > 1:
            self._computed["past_key_values"] = _before_last_tokens(model, self._ids, self._mask).get("past_key_values")

    def inputs_for(self, rows: Sequence[int]) -> dict[str, Any]:
        """The arguments of `generate` that continue these prompts. One may be among them several times."""
        places = to_device(torch.tensor(rows), self._ids.device)
        cache = _cache_of(copy.deepcopy(self._computed), places)
        return {"input_ids": self._ids[places], "attention_mask": self._mask[places], **cache}


def padded(model: torch.nn.Module, prompts: Sequence[Sequence[int]]) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids and the attention mask, padded on the left and on the model's device."""
    rows, stop = list(map(torch.tensor, prompts)), model.generation_config.eos_token_id[0]
    ids = pad_sequence(rows, batch_first=True, padding_value=stop, padding_side="left")
    mask = pad_sequence(list(map(torch.ones_like, rows)), batch_first=True, padding_side="left")
    return to_device(ids, model.device), to_device(mask, model.device)


@contextmanager
def varying_shapes(device: torch.device) -> Iterator[None]:
    """Run a model on shapes that never repeat, as generation's do, without preparing for each or keeping that.

    cuDNN's attention makes a plan for each new shape. Apple's GPU builds a graph for each, which emptying its cache
    frees from torch 2.13 on.
    """
    had_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(had_cudnn)
        if device.type == "mps":
            torch.mps.empty_cache()


def _before_last_tokens(model: torch.nn.Module, ids: torch.Tensor, mask: torch.Tensor) -> Any:
    """The output of `generate`, with the cache of all but each prompt's last token."""
    return model.generate(
        input_ids=ids[:, :-1], attention_mask=mask[:, :-1], max_new_tokens=1, return_dict_in_generate=True
    )


def _goes_on(reply: list[int], stops: Sequence[int], max_new_tokens: int) -> bool:
    return len(reply) < max_new_tokens and not any(stop in reply for stop in stops)


def _cache_of(output: Any, rows: torch.Tensor) -> dict[str, Any]:
    if (cache := output.get("past_key_values")) is None:
        return {}
    cache.reorder_cache(rows)
    return {"past_key_values": cache}


def _up_to_a_stop(ids: list[int], stops: Sequence[int]) -> list[int]:
    return ids[: next((end for end, token in enumerate(ids, 1) if token in stops), None)]


def _can_shed_rows(model: torch.nn.Module) -> bool:
    """Not one that keeps some state of the batch beside its cache, as Qwen's vision models keep their positions."""
    return not any(hasattr(module, "rope_deltas") for module in model.modules())


class _SomeHaveEnded(StoppingCriteria):
    def __init__(self, stops: torch.Tensor) -> None:
        self._stops = stops
        self._ended: torch.Tensor | bool = False

    def __call__(self, input_ids: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
        self._ended = ended = torch.isin(input_ids[:, -1], self._stops) | self._ended
        return (ended.sum() >= math.ceil(_SHED_SHARE * len(ended))).expand(len(ended))
