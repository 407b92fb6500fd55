"""Prompts' tokens to replies' tokens, through transformers' `generate`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import StoppingCriteria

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
    """A prompt's copies follow each other. A reply has its stop token, if it came to one."""
    stops, sheds = model.generation_config.eos_token_id, _can_shed_rows(model) and not options.get("synced_gpus")
    ids, mask = padded(model, prompts)
    if others := beside and beside(ids):  # which fit only the whole batch
        options, sheds = options | others, False
    of_prompt = torch.arange(len(prompts), device=ids.device).repeat_interleave(copies)
    if copies > 1 and sheds and min(map(len, prompts)) > 1:  # each prompt is computed once
        first = model.generate(
            input_ids=ids[:, :-1], attention_mask=mask[:, :-1], max_new_tokens=1, return_dict_in_generate=True
        )
        options |= _cache_of(first, of_prompt)
    ids, mask, width = ids[of_prompt], mask[of_prompt], ids.shape[1]
    rows, replies = torch.arange(len(ids), device=ids.device), dict[int, list[int]]()
    if choose:
        options["logits_processor"] = [lambda so_far, scores: choose(rows, so_far.shape[1] - width, scores)]
    while len(rows):  # in rounds, since `generate` would go on computing the rows that have ended
        output = model.generate(
            input_ids=ids,
            attention_mask=mask,
            max_new_tokens=width + max_new_tokens - ids.shape[1],
            stopping_criteria=[_SomeHaveEnded(stops)] if sheds else None,
            return_dict_in_generate=True,
            **options,
        )
        ids, new = output.sequences, output.sequences[:, width:]
        replies |= dict(zip(rows.tolist(), new.tolist(), strict=True))
        goes_on = ~torch.isin(new, new.new_tensor(stops)).any(1) & (new.shape[1] < max_new_tokens)
        mask = pad(mask, (0, ids.shape[1] - mask.shape[1]), value=1)
        rows, ids, mask = rows[goes_on], ids[goes_on], mask[goes_on]
        options |= _cache_of(output, goes_on.nonzero()[:, 0]) if len(rows) else {}
    return [_up_to_a_stop(replies[row], stops) for row in range(len(of_prompt))]


def padded(model: torch.nn.Module, prompts: Sequence[Sequence[int]]) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids and the attention mask, on the left."""
    rows, stop = (
        [torch.tensor(prompt, device=model.device) for prompt in prompts],
        model.generation_config.eos_token_id[0],
    )
    ids = pad_sequence(rows, batch_first=True, padding_value=stop, padding_side="left")
    return ids, pad_sequence(list(map(torch.ones_like, rows)), batch_first=True, padding_side="left")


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
    def __init__(self, stops: Sequence[int]) -> None:
        self._stops = stops
        self._ended: torch.Tensor | bool = False

    def __call__(self, input_ids: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
        self._ended = ended = torch.isin(input_ids[:, -1], input_ids.new_tensor(self._stops)) | self._ended
        return (ended.float().mean() >= _SHED_SHARE).expand(len(ended))
