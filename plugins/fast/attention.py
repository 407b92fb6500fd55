"""Attention over a padding-free micro-batch, row by row, so that no token sees another row's and no mask is needed.

Below `_attention`, queries, keys and values all have the shape (tokens, heads, head size).
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import varlen
from transformers import AttentionInterface, AttentionMaskInterface

from plugins.fast.context import ContextGroup, repeat_heads
from plugins.fast.parts import DoesNotApply, Part
from plugins.fast.varlen import Band, Varlen
from recipes.compat.models import why_no_attention_by_row
from recipes.models.mixers import mixers_of

# Set during a padding-free forward pass. Attention itself gets the `Varlen` as an argument, which checkpointing keeps.
needs_no_mask = ContextVar("needs_no_mask", default=False)
_SINK_CHANNELS = 8  # only one is used, but kernels take heads whose size is a multiple of 8
_FLASH_HEAD_SIZES = range(8, 257, 8)
_EFFICIENT_ALIGNMENT = 8  # the memory-efficient kernel takes heads whose size is a multiple of this
_CAUSAL_FROM_THE_LAST_KEY = 2  # the memory-efficient kernel's `CausalFromBottomRight`


def take_over_attention(model: Any) -> None:
    """Make the model attend row by row, or raise `DoesNotApply` if it cannot.

    Calls that bring no `Varlen`, such as those of `generate`, still go to the attention that the model had.
    """
    config = model.config.get_text_config()
    original = config._attn_implementation
    reason = why_no_attention_by_row(model, has_mixers=bool(mixers_of(model)))
    if reason:
        raise DoesNotApply(reason)
    if original not in ("sdpa", "eager"):
        raise DoesNotApply(f"the model was loaded with {original}")

    name = f"tunewright_{original}"
    AttentionInterface.register(name, functools.partial(_attention, original))
    AttentionMaskInterface.register(name, functools.partial(_mask, AttentionMaskInterface()[original]))
    config._attn_implementation = name


def check_flash(config: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Raise `DoesNotApply` unless torch's flash attention can serve this model on this GPU in this precision."""
    reason = _why_no_flash(device, dtype)
    if reason:
        raise DoesNotApply(reason)
    _check_plain_scores(config)
    head_size = getattr(config, "head_dim", None)
    if head_size and head_size not in _FLASH_HEAD_SIZES:
        raise DoesNotApply(f"torch's kernel takes no heads of size {head_size}")


def needs_efficient(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether this is an NVIDIA GPU without flash attention in this precision. A T4 has none in any."""
    return device.type == "cuda" and not torch.version.hip and _why_no_flash(device, dtype) is not None


def check_efficient(config: Any, *, has_sinks: bool) -> None:
    """Raise `DoesNotApply` unless torch's memory-efficient attention can serve this model."""
    _check_plain_scores(config)
    if has_sinks:
        raise DoesNotApply("torch's kernel has no attention sinks")
    head_size = getattr(config, "head_dim", None)
    if head_size and head_size % _EFFICIENT_ALIGNMENT:
        raise DoesNotApply(f"torch's kernel takes no heads of size {head_size}")


def _why_no_flash(device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why this GPU has no flash attention in this precision, or None if it has."""
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs an Ampere GPU or newer"
    if dtype == torch.float32:
        return "it needs 16 bits"
    return None


def _check_plain_scores(config: Any) -> None:
    """Raise `DoesNotApply` if the model caps its attention scores or applies dropout to them."""
    if getattr(config, "attn_logit_softcapping", None):
        raise DoesNotApply("torch's kernel cannot cap the scores")
    if getattr(config, "attention_dropout", None):
        raise DoesNotApply("torch's kernel has no dropout")


def _mask(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Build the attention mask with transformers' `original` function, except in a padding-free forward pass."""
    if needs_no_mask.get():
        return None
    return original(*arguments, **options)


def _attention(
    original: str,
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    varlen: Varlen | None = None,
    attention_kernel: Part | None = None,
    context: ContextGroup | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Attend within each row of a padding-free micro-batch. This is the function that transformers calls.

    A call without `varlen` is not padding-free, and goes to the `original` implementation, "sdpa" or "eager".
    """
    if varlen is None:
        if original == "eager":  # each family defines its own, beside its attention class
            attend = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
        else:
            attend = AttentionInterface()[original]
        return attend(module, query, key, value, attention_mask, **options)  # type: ignore[misc]

    # A sink is a score, one for each head, that takes its share of the attention and contributes no value.
    sinks = options.pop("s_aux", None)
    _check_options(module, options)

    # From (1, heads, tokens, head size) to (tokens, heads, head size).
    query, key, value = (states.squeeze(0).transpose(0, 1).to(value.dtype) for states in (query, key, value))
    if context is None:
        return _by_row(query, key, value, sinks, varlen, attention_kernel, options)[None], None

    query, key, value = context.gather_tokens(query, key, value, varlen.size)
    if sinks is not None:
        sinks = sinks.chunk(context.size)[context.rank]  # those of this rank's heads
    return context.gather_heads(_by_row(query, key, value, sinks, varlen, attention_kernel, options))[None], None


def _check_options(module: torch.nn.Module, options: dict[str, Any]) -> None:
    """Raise `DoesNotApply` if attention by row would ignore a sliding window or a tensor that the model relies on.

    The check at start-up runs into both cases, so neither arises during training.
    """
    config = getattr(module, "config", None)
    if "sliding_window" not in options and getattr(config, "sliding_window", None):
        raise DoesNotApply("the model has its window only in its mask")
    for name, option in options.items():
        if torch.is_tensor(option) and "position_ids" not in name:
            raise DoesNotApply(f"the model's attention takes {name}")


def _by_row(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    layout: Varlen,
    kernel: Part | None,
    options: dict[str, Any],
) -> Tensor:
    """Attend within each row: in one call of `kernel` if it supports this layer, or else in one call for each row."""
    if layout.is_shared:
        key = _CopyIntoRows.apply(key, layout)
        value = _CopyIntoRows.apply(value, layout)

    # As slices of a merged projection, these would keep the whole projection in memory.
    query = query.contiguous()
    key = key.contiguous()
    value = value.contiguous()

    head_size = query.shape[-1]
    scale = options.get("scaling") or head_size**-0.5
    window = options.get("sliding_window")
    dropout = options.get("dropout", 0.0)
    softcap = options.get("softcap")
    has_plain_scores = not dropout and not softcap

    has_flash_heads = value.shape[-1] == head_size and head_size in _FLASH_HEAD_SIZES
    if kernel == Part.FLASH and has_plain_scores and has_flash_heads:
        flash = functools.partial(_flash, layout=layout, scale=scale, window=window)
        if sinks is None:
            return flash(query, key, value)
        return _flash_with_sinks(flash, query, key, value, sinks, scale)

    # This kernel's backward pass is not told of a window, so a row that is longer than the window rules it out.
    fits_window = not window or window >= max(layout.key_lengths)
    if kernel == Part.EFFICIENT and has_plain_scores and fits_window:
        return _efficient(query, key, value, layout, scale)

    queries = query.split(layout.query_lengths)
    keys = key.split(layout.key_lengths)
    values = value.split(layout.key_lengths)
    rows = zip(queries, keys, values, strict=True)
    return torch.cat([_attend_one_row(q, k, v, scale, window, dropout, softcap, sinks) for q, k, v in rows])


class _CopyIntoRows(torch.autograd.Function):
    """Copies the keys or values of shared tokens into each row that begins with those tokens."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, layout: Varlen) -> Tensor:
        ctx.layout = layout
        return states.index_select(0, layout.on(states.device, "keys"))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        """Add up the gradients of each token's copies.

        `index_add` would round after each copy, and on a GPU it would add them in no fixed order.
        """
        copies = ctx.layout.on(gradient.device, "copies")
        starts = ctx.layout.on(gradient.device, "copy_starts")
        sums = functional.embedding_bag(copies, gradient.flatten(1).contiguous(), starts, mode="sum")
        return sums.unflatten(1, gradient.shape[1:]), None


def _flash(
    query: Tensor, key: Tensor, value: Tensor, layout: Varlen, scale: float, window: int | None, **options: Any
) -> Any:
    """Attend within all rows in one call of torch's flash kernel.

    A row that shares its beginning has fewer queries than keys. The kernel rightly takes them for the last tokens.
    """
    if _takes_grouped_heads(varlen.varlen_attn):
        options["enable_gqa"] = True
    else:
        key, value = _ungroup_heads(query, key, value)
        key = key.contiguous()
        value = value.contiguous()

    query_edges = layout.on(query.device, "query_edges")
    key_edges = layout.on(query.device, "key_edges")
    longest_query = max(layout.query_lengths)
    longest_key = max(layout.key_lengths)

    # How many keys a query sees before its own, and after it. -1 means all.
    window_size = (-1, 0)
    if window and window < longest_key:
        window_size = (window - 1, 0)

    rows = (query_edges, key_edges, longest_query, longest_key)
    return varlen.varlen_attn(query, key, value, *rows, scale=scale, window_size=window_size, **options)


def _flash_with_sinks(
    flash: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, scale: float
) -> Tensor:
    """Attend with the flash kernel, and scale its result down by the share of attention that the sinks take.

    A sink leaves the keys a share of sigmoid(lse - sink), where lse is the log of the softmax's denominator.
    """
    attended, lse = flash(query, key, value, return_aux=varlen.AuxRequest(lse=True))
    lse = lse.detach().T
    if torch.is_grad_enabled():
        # The kernel gives lse no gradient. But a query's score with the mean of the keys that it attends to has the
        # gradient that lse should have. Attending with the keys in place of the values gives that mean.
        score = torch.linalg.vecdot(query, flash(query.detach(), key.detach(), key)).float() * scale
        lse = lse + (score - score.detach())
    return attended * (lse - sinks).sigmoid().to(attended.dtype)[..., None]


def _efficient(query: Tensor, key: Tensor, value: Tensor, layout: Varlen, scale: float) -> Tensor:
    """Attend within all rows with torch's memory-efficient kernel, which takes no grouped heads.

    Its backward pass takes fp32 memory as if each row were the longest, so rows of very unequal lengths go in bands.
    """
    key, value = _ungroup_heads(query, key, value)
    key = key.contiguous()
    value = value.contiguous()
    bands = layout.in_bands(query.device)
    if len(bands) == 1:  # splitting and joining would copy all states
        return _efficient_band(query, key, value, bands[0], scale)

    key_counts = [sum(band.key_lengths) for band in bands]
    queries = query.split([sum(band.query_lengths) for band in bands])
    keys = key.split(key_counts)
    values = value.split(key_counts)
    by_band = zip(queries, keys, values, bands, strict=True)
    return torch.cat([_efficient_band(q, k, v, band, scale) for q, k, v, band in by_band])


def _efficient_band(query: Tensor, key: Tensor, value: Tensor, band: Band, scale: float) -> Tensor:
    """Attend within the rows of one band, in one call of torch's memory-efficient kernel."""
    attended, *_ = torch.ops.aten._efficient_attention_forward(
        query[None],
        key[None],
        value[None],
        bias=None,
        cu_seqlens_q=band.query_edges,
        cu_seqlens_k=band.key_edges,
        max_seqlen_q=max(band.query_lengths),
        max_seqlen_k=max(band.key_lengths),
        dropout_p=0.0,
        custom_mask_type=_CAUSAL_FROM_THE_LAST_KEY,
        compute_log_sumexp=torch.is_grad_enabled(),
        scale=scale,
    )
    return attended.squeeze(0)


def _attend_one_row(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    dropout: float,
    softcap: float | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attend causally within one row, on any device. If there are fewer queries than keys, they are the last tokens."""
    value_size = value.shape[-1]
    mask = None  # which leaves the masking to `is_causal`
    exceeds_window = window and len(key) > window
    if softcap or sinks is not None or len(query) < len(key) or exceeds_window:
        mask = _causal_mask(len(query), len(key), window, query.device)

    if sinks is not None:
        # The sink becomes one more key, with a value of zero. That key is 1 in a new channel, where every query holds
        # the sink's score.
        sink_channels = (sinks / scale).to(query.dtype)[:, None].expand(len(query), -1, _SINK_CHANNELS)
        query = torch.cat([query, sink_channels], 2)
        key = functional.pad(key, (0, _SINK_CHANNELS, 0, 0, 0, 1))
        value = functional.pad(value, (0, _SINK_CHANNELS, 0, 0, 0, 1))
        mask = functional.pad(mask, (0, 1), value=True)
        key[-1, :, -1] = 1

    if softcap or query.device.type != "cpu":  # on a GPU, only the flash kernel takes grouped heads
        key, value = _ungroup_heads(query, key, value)

    query, key, value = (states.transpose(0, 1)[None] for states in (query, key, value))
    if softcap:
        scores = (torch.tanh(query @ key.mT * (scale / softcap)) * softcap).where(mask, -torch.inf)
        attended = functional.dropout(scores.softmax(-1, dtype=torch.float32).to(value.dtype), dropout) @ value
    else:
        has_grouped_heads = key.shape[1] < query.shape[1]
        attended = functional.scaled_dot_product_attention(
            query, key, value, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=has_grouped_heads
        )
    attended = attended.squeeze(0).transpose(0, 1)

    if sinks is not None:
        return attended[..., :value_size]
    return attended


def _causal_mask(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    """Return the causal mask of which keys each query sees. The queries are the last tokens of the row."""
    first_query = keys - queries
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device).tril_(first_query)
    if window:
        mask.triu_(first_query - window + 1)
    return mask


def _ungroup_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Repeat the heads of the keys and values until each head of the queries has its own."""
    times = query.shape[1] // key.shape[1]
    return repeat_heads(key, times), repeat_heads(value, times)


@functools.cache
def _takes_grouped_heads(kernel: Callable[..., Any]) -> bool:
    """Return whether the flash kernel takes fewer key heads than query heads, as it does from torch 2.12 on."""
    return "enable_gqa" in inspect.signature(kernel).parameters
