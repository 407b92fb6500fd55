"""What a layer keeps for its backward pass, counted by running it on the meta device.

The model's own code runs. Stand-ins take the place of what the meta device lacks: autocast, the fused attention
kernels, experts, and the fast path's functions. Each keeps the tensors that the real one keeps.
"""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from recipes.planning.skeleton import Skeleton

_COUNTING = "tunewright_counting"
_LENGTH = 16  # short enough for any model's positions
_NARROWED = (functional.linear, torch.matmul, Tensor.matmul, torch.addmm, torch.bmm, torch.baddbmm, Tensor.baddbmm)
_WIDENED_ON_GPUS = (functional.layer_norm, functional.softmax, torch.pow, Tensor.pow)


@dataclass(frozen=True)
class Method:
    """All that decides what a layer keeps."""

    dtype: torch.dtype
    weights_dtype: torch.dtype  # of those that are trained
    on_gpu: bool
    is_quantized: bool
    attends_by_row: bool
    fuses_lora: bool
    has_kernels: bool

    @property
    def has_flash(self) -> bool:
        """A GPU that computes in fp16 is taken to be too old for it."""
        return self.on_gpu and self.dtype == torch.bfloat16


class Kept(NamedTuple):
    """In bytes. The span is the side of the attention's mask or matrix."""

    fixed: float
    per_token: float
    per_score: float

    def at(self, tokens: int, span: int) -> float:
        return self.fixed + tokens * (self.per_token + span * self.per_score)


def kept_by_a_layer(skeleton: Skeleton, method: Method) -> tuple[Kept, int]:
    """The mean over the layers, and the bytes for each token of a layer's input."""
    model, layers = copy.deepcopy((skeleton.model, skeleton.layers))
    _stand_in(model.train(), method)
    sizes = []
    for rows, length in ((2, _LENGTH), (4, _LENGTH), (2, 2 * _LENGTH)):
        with _Autocast(method), torch.device("meta"):
            arguments, named = _inputs_of(next(iter(layers)), model, rows, length)
            sizes.append(
                sum(count * _kept(layer, arguments, named) for layer, count in layers.items()) / skeleton.depth
            )
    few, more_rows, longer = sizes
    per_score = (longer - more_rows) / (4 * _LENGTH**2)
    per_token = (more_rows - few) / (2 * _LENGTH) - per_score * _LENGTH
    return Kept(2 * few - more_rows, per_token, per_score), arguments[0][0, 0].nbytes


def _kept(layer: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> int:
    """Every layer gets the same mask and angles, so those do not count."""
    states = arguments[0].detach().requires_grad_().clone()
    given = torch.utils._pytree.tree_leaves((arguments[1:], named))
    others = [*layer.parameters(), *layer.buffers(), *(one for one in given if isinstance(one, Tensor))]
    kept = weakref.WeakSet[Any]()  # what a branch kept goes when the branch is dropped

    def keep(tensor: Tensor) -> Any:
        kept.add(holder := functools.partial(tensor.detach().untyped_storage))
        return holder

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: None):
        output = layer(states, *arguments[1:], **named)
    storages = {holder() for holder in kept} - {tensor.untyped_storage() for tensor in others}
    del output
    return sum(storage.nbytes() for storage in storages)


class _Reached(Exception):
    pass


def _inputs_of(layer: nn.Module, model: nn.Module, rows: int, length: int) -> tuple[Any, ...]:
    def stop(_: nn.Module, arguments: Any, named: Any) -> None:
        raise _Reached(arguments or (named.pop("hidden_states"),), named)

    ids = torch.zeros(rows, length, dtype=torch.long)
    with layer.register_forward_pre_hook(stop, with_kwargs=True):
        try:
            with suppress(RuntimeError, ValueError, TypeError):  # a whole mask spares a look at values; some take none
                model(input_ids=ids, attention_mask=torch.zeros(rows, 1, length, length), use_cache=False)
            model(input_ids=ids, use_cache=False)
        except _Reached as reached:
            return reached.args
    raise RuntimeError("its layers are never called")


def _stand_in(model: Any, method: Method) -> None:
    from transformers import AttentionInterface

    config = model.config.get_text_config()
    for weight in model.parameters():
        weight.data = weight.data.to(method.weights_dtype if weight.requires_grad else method.dtype)
    if model._supports_attention_backend and config._attn_implementation == "sdpa":
        AttentionInterface.register(_COUNTING, functools.partial(_attention, method))
        config._attn_implementation = _COUNTING
    else:
        config._attn_implementation = "eager"
    fused = set()
    for module in model.modules():
        if hasattr(module, "lora_variant") and hasattr(module, "base_layer"):
            module.cast_input_dtype_enabled = not method.is_quantized or method.dtype == torch.float32
            if method.fuses_lora and type(module).__name__ == "Linear" and not module.lora_variant:
                module.forward = functools.partial(_fused_lora, method, module)
                fused.add(module)
        elif method.has_kernels and type(module).__name__.endswith("RMSNorm"):
            module.forward = lambda x: _Keep.apply(x.shape, x.dtype, x.contiguous())
        if type(_unwrapped(module)).__name__.endswith("Experts"):
            module.forward = functools.partial(_experts, method, module)
    for module in model.modules():
        is_gated = set(module._modules) == {"gate_proj", "up_proj", "down_proj", "act_fn"}
        if is_gated and (module.down_proj in fused or method.has_kernels):
            module.forward = functools.partial(_gated, method, module, module.down_proj in fused)


class _Keep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shape: tuple[int, ...], dtype: torch.dtype, *kept: Tensor) -> Tensor:
        ctx.save_for_backward(*kept)
        return torch.empty(shape, dtype=dtype)


class _PassedOn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *kept: Tensor) -> Tensor:
        ctx.save_for_backward(*kept)
        return x.view_as(x)


def _attention(method: Method, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Any:
    rows, heads, length, _size = query.shape
    # Only the CPU's kernel, and flash attention's from torch 2.12 on, take grouped heads; and neither under a mask.
    takes_groups = method.attends_by_row and (not method.on_gpu or (method.has_flash and torch.__version__ >= "2.12"))
    states = [
        x.new_empty(rows, x.shape[1] if takes_groups else heads, length, x.shape[3], dtype=method.dtype)
        for x in (query, key, value)
    ]
    mask = [] if method.attends_by_row else [torch.empty(rows, length, length, dtype=method.dtype)]
    links = (x[:0].clone() for x in (query, key, value))  # which tie the graph together, and hold nothing
    attended = _Keep.apply((rows, length, heads, value.shape[3]), method.dtype, *links, *states, *mask)
    # Flash attention's result is the next layer's input. Row by row, the results are joined into a copy.
    own = torch.empty_like(attended) if method.attends_by_row and not method.has_flash else attended
    return _PassedOn.apply(attended, own, torch.empty(rows, heads, length)), None


def _fused_lora(method: Method, layer: Any, x: Tensor, *more: Tensor) -> Tensor:
    a = layer.lora_A["default"].weight.to(method.dtype, copy=True)  # into a stack with those that read the same input
    b = layer.lora_B["default"].weight.to(method.dtype)
    drops = isinstance(layer.lora_dropout["default"], nn.Dropout)
    kept = [x.to(method.dtype), *more, a, b, torch.empty(*x.shape[:-1], len(a), dtype=method.dtype)]
    return _Keep.apply((*x.shape[:-1], len(b)), method.dtype, *kept, *[torch.empty_like(x, dtype=torch.bool)] * drops)


def _gated(method: Method, mlp: Any, is_fused: bool, x: Tensor) -> Tensor:
    gate, up = mlp.gate_proj(x), mlp.up_proj(x)
    if is_fused:
        return _fused_lora(method, mlp.down_proj, gate, up)
    return mlp.down_proj(_Keep.apply(gate.shape, gate.dtype, gate, up))


def _experts(method: Method, experts: Any, states: Tensor, chosen: Tensor, *shares: Tensor) -> Tensor:
    """For each token and expert that it goes to: what enters and leaves each matmul, the activation, and the result.

    PEFT adapts experts by adding to a copy of their weights.
    """
    weights = [weight for weight in _unwrapped(experts).parameters() if weight.ndim == 3]
    sides = [side for weight in weights for side in weight.shape[1:]]
    routed = torch.empty(chosen.numel(), sum(sides) + sum(weights[-1].shape[1:]), dtype=method.dtype)
    used = (weight.to(method.dtype, copy=experts is not _unwrapped(experts)) for weight in weights)
    return _Keep.apply(states.shape, states.dtype, states, routed, *shares, *used)


def _unwrapped(module: Any) -> nn.Module:
    return module.get_base_layer() if hasattr(module, "get_base_layer") else module


class _Autocast(TorchFunctionMode):
    def __init__(self, method: Method) -> None:
        super().__init__()
        widened = dict.fromkeys(_WIDENED_ON_GPUS if method.on_gpu else (), torch.float32)
        self._dtypes = dict.fromkeys(_NARROWED, method.dtype) | widened

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        def cast(value: Any) -> Any:
            return (
                value.to(self._dtypes[function]) if isinstance(value, Tensor) and value.is_floating_point() else value
            )

        if function in self._dtypes:
            arguments, named = map(cast, arguments), {name: cast(value) for name, value in (named or {}).items()}
        return function(*arguments, **named or {})
