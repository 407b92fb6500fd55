"""Attention over a padding-free micro-batch, row by row, so that no token sees another row's and no mask is needed."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import varlen
from transformers import AttentionInterface, AttentionMaskInterface

from plugins.fast.context import Context
from plugins.fast.parts import DoesNotApply, Part
from plugins.fast.varlen import Band, Varlen
from recipes.compat.models import why_no_attention_by_row
from recipes.models.mixers import mixers_of

# Set during a padding-free forward pass. Attention itself gets the `Varlen` as an argument, which checkpointing keeps.
needs_no_mask = ContextVar("needs_no_mask", default=False)
_SINK_CHANNELS = 8  # one is used; kernels take heads whose size is a multiple of 8
_FLASH_HEAD_SIZES = range(8, 257, 8)
_EFFICIENT_ALIGNMENT = 8  # of a head's size
_CAUSAL_FROM_THE_LAST_KEY = 2  # the memory-efficient kernel's `CausalFromBottomRight`


def take_over_attention(model: Any) -> None:
    """Calls that bring no layout, such as those of `generate`, go on to the attention that the model had."""
    config = model.config.get_text_config()
    usual = config._attn_implementation
    if reason := why_no_attention_by_row(model, has_mixers=bool(mixers_of(model))):
        raise DoesNotApply(reason)
    if usual not in ("sdpa", "eager"):
        raise DoesNotApply(f"the model was loaded with {usual}")
    name = f"tunewright_{usual}"
    AttentionInterface.register(name, functools.partial(_attention, usual))
    AttentionMaskInterface.register(name, functools.partial(_mask, AttentionMaskInterface()[usual]))
    config._attn_implementation = name


def check_flash(config: Any, device: torch.device, dtype: torch.dtype) -> None:
    if reason := _why_no_flash(device, dtype):
        raise DoesNotApply(reason)
    _check_plain_scores(config)
    size = getattr(config, "head_dim", None)
    if size and size not in _FLASH_HEAD_SIZES:
        raise DoesNotApply(f"torch's kernel takes no heads of size {size}")


def needs_efficient(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether this is an NVIDIA GPU that has no flash attention in this precision, as a T4 has none in any."""
    return device.type == "cuda" and not torch.version.hip and _why_no_flash(device, dtype) is not None


def check_efficient(config: Any, *, has_sinks: bool) -> None:
    _check_plain_scores(config)
    if has_sinks:
        raise DoesNotApply("torch's kernel has no attention sinks")
    size = getattr(config, "head_dim", None)
    if size and size % _EFFICIENT_ALIGNMENT:
        raise DoesNotApply(f"torch's kernel takes no heads of size {size}")


def _why_no_flash(device: torch.device, dtype: torch.dtype) -> str | None:
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs an Ampere GPU or newer"
    if dtype == torch.float32:
        return "it needs 16 bits"
    return None


def _check_plain_scores(config: Any) -> None:
    if getattr(config, "attn_logit_softcapping", None):
        raise DoesNotApply("torch's kernel cannot cap the scores")
    if getattr(config, "attention_dropout", None):
        raise DoesNotApply("torch's kernel has no dropout")


def _mask(usual: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    return None if needs_no_mask.get() else usual(*arguments, **options)


def _attention(
    usual: str,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    varlen: Varlen | None = None,
    attention_kernel: Part | None = None,
    context: Context | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if varlen is None:
        eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
        attend = eager if usual == "eager" else AttentionInterface()[usual]
        return attend(module, query, key, value, attention_mask, **options)  # type: ignore[misc]

    sinks = options.pop("s_aux", None)  # for each head, a score that takes its share of attention and gives nothing
    # Both are met in the check at start-up.
    if "sliding_window" not in options and getattr(getattr(module, "config", None), "sliding_window", None):
        raise DoesNotApply("the model has its window only in its mask")
    for name in (name for name, value in options.items() if torch.is_tensor(value) and "position_ids" not in name):
        raise DoesNotApply(f"the model's attention takes {name}")
    # From here on: tokens, heads, head size.
    query, key, value = (states.squeeze(0).transpose(0, 1).to(value.dtype) for states in (query, key, value))
    if context is None:
        return _by_row(query, key, value, sinks, varlen, attention_kernel, options)[None], None
    query, key, value = context.whole_rows(query, key, value, varlen.size)
    sinks = None if sinks is None else sinks.chunk(context.size)[context.rank]
    return context.all_heads(_by_row(query, key, value, sinks, varlen, attention_kernel, options))[None], None


def _by_row(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    sinks: torch.Tensor | None,
    layout: Varlen,
    kernel: Part | None,
    options: dict[str, Any],
) -> torch.Tensor:
    if layout.is_shared:
        key, value = (_ForEachRow.apply(states, layout) for states in (key, value))
    # As slices of a merged projection, they would keep all of it.
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    scale, window = options.get("scaling") or query.shape[-1] ** -0.5, options.get("sliding_window")
    dropout, cap = options.get("dropout", 0.0), options.get("softcap")
    has_flash_heads = value.shape[-1] == query.shape[-1] and query.shape[-1] in _FLASH_HEAD_SIZES
    if kernel == Part.FLASH and not (dropout or cap) and has_flash_heads:
        flash = functools.partial(_flash, layout=layout, scale=scale, window=window)
        return flash(query, key, value) if sinks is None else _flash_to_sinks(flash, query, key, value, sinks, scale)
    # This kernel's backward pass is not told of a window, so a row that is longer than the window rules it out.
    fits_window = not window or window >= max(layout.key_lengths)
    if kernel == Part.EFFICIENT and not (dropout or cap) and fits_window:
        return _efficient(query, key, value, layout, scale)
    rows = zip(query.split(layout.query_lengths), *(x.split(layout.key_lengths) for x in (key, value)), strict=True)
    return torch.cat([_one_row(q, k, v, scale, window, dropout, cap, sinks) for q, k, v in rows])


class _ForEachRow(torch.autograd.Function):
    """Copies shared tokens' keys or values into each row that has them."""

    @staticmethod
    def forward(ctx: Any, states: torch.Tensor, layout: Varlen) -> torch.Tensor:
        ctx.layout = layout
        return states.index_select(0, layout.on(states.device, "keys"))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        """`index_add` would round after each copy, and on a GPU add them in no fixed order."""
        copies, starts = (ctx.layout.on(gradient.device, name) for name in ("copies", "copy_starts"))
        sums = functional.embedding_bag(copies, gradient.flatten(1).contiguous(), starts, mode="sum")
        return sums.unflatten(1, gradient.shape[1:]), None


def _flash(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    layout: Varlen,
    scale: float,
    window: int | None,
    **more: Any,
) -> Any:
    """Where a row has fewer queries than keys, this kernel takes them to be the last ones, as they are."""
    options = {"enable_gqa": True} if _groups_heads(varlen.varlen_attn) else {}
    if not options:
        key, value = (states.contiguous() for states in _for_each_head(query, key, value))
    edges = (layout.on(query.device, name) for name in ("query_edges", "key_edges"))
    longest = max(layout.query_lengths), max(layout.key_lengths)
    reach = (window - 1 if window and window < longest[1] else -1, 0)
    return varlen.varlen_attn(query, key, value, *edges, *longest, scale=scale, window_size=reach, **options, **more)


def _efficient(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: Varlen, scale: float
) -> torch.Tensor:
    """Attend by torch's memory-efficient kernel, which takes no grouped heads.

    Its backward pass takes fp32 memory as if each row were the longest, so rows of very unequal lengths go in bands.
    """
    key, value = (states.contiguous() for states in _for_each_head(query, key, value))
    bands = layout.in_bands(query.device)
    if len(bands) == 1:  # splitting and joining would copy all states
        return _efficient_band(query, key, value, bands[0], scale)
    queries = query.split([sum(band.query_lengths) for band in bands])
    keys, values = (states.split([sum(band.key_lengths) for band in bands]) for states in (key, value))
    return torch.cat([_efficient_band(*one, scale) for one in zip(queries, keys, values, bands, strict=True)])


def _efficient_band(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, band: Band, scale: float
) -> torch.Tensor:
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


def _flash_to_sinks(
    flash: Callable[..., Any],
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    sinks: torch.Tensor,
    scale: float,
) -> torch.Tensor:
    """A sink leaves the keys a share of sigmoid(lse - sink), where lse is the log of the softmax's denominator.

    The kernel gives lse no gradient. A query's score with the mean of the keys that it attends to has that gradient.
    """
    attended, lse = flash(query, key, value, return_aux=varlen.AuxRequest(lse=True))
    lse = lse.detach().T
    if torch.is_grad_enabled():
        score = torch.linalg.vecdot(query, flash(query.detach(), key.detach(), key)).float() * scale
        lse = lse + (score - score.detach())
    return attended * (lse - sinks).sigmoid().to(attended.dtype)[..., None]


def _one_row(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
    window: int | None,
    dropout: float,
    cap: float | None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    mask, size = None, value.shape[-1]
    if cap or sinks is not None or len(query) < len(key) or len(key) > (window or len(key)):
        mask = _visible(len(query), len(key), window, query.device)
    if sinks is not None:  # as one more key, which meets a channel of its own in the queries
        query = torch.cat([query, (sinks / scale).to(query.dtype)[:, None].expand(len(query), -1, _SINK_CHANNELS)], 2)
        key, value = (functional.pad(states, (0, _SINK_CHANNELS, 0, 0, 0, 1)) for states in (key, value))
        key[-1, :, -1], mask = 1, functional.pad(mask, (0, 1), value=True)
    if cap or query.device.type != "cpu":  # on a GPU, only the flash kernel takes grouped heads
        key, value = _for_each_head(query, key, value)
    query, key, value = (states.transpose(0, 1)[None] for states in (query, key, value))
    if cap:
        scores = (torch.tanh(query @ key.mT * (scale / cap)) * cap).where(mask, -torch.inf)
        attended = functional.dropout(scores.softmax(-1, dtype=torch.float32).to(value.dtype), dropout) @ value
    else:
        attended = functional.scaled_dot_product_attention(
            query,
            key,
            value,
            mask,
            dropout,
            is_causal=mask is None,
            scale=scale,
            enable_gqa=key.shape[1] < query.shape[1],
        )
    attended = attended.squeeze(0).transpose(0, 1)
    return attended if sinks is None else attended[..., :size]


def _visible(queries: int, keys: int, window: int | None, device: torch.device) -> torch.Tensor:
    causal = torch.ones(queries, keys, dtype=torch.bool, device=device).tril_(keys - queries)
    return causal.triu_(keys - queries - window + 1) if window else causal


def _for_each_head(query: torch.Tensor, *grouped: torch.Tensor) -> list[torch.Tensor]:
    times = query.shape[1] // grouped[0].shape[1]
    return [states[:, :, None].expand(-1, -1, times, -1).flatten(1, 2) for states in grouped]


@functools.cache
def _groups_heads(kernel: Callable[..., Any]) -> bool:
    """From torch 2.12 on."""
    return "enable_gqa" in inspect.signature(kernel).parameters
