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

from recipes.compat.models import has_sinks, takes_attention
from recipes.models.experts import dense_mlps
from recipes.models.mixers import mixers_of
from recipes.planning.skeleton import Skeleton

_COUNTING = "tunewright_counting"
_LENGTH = 16  # short enough for any model's positions
_CHUNK = 256  # recurrent layers round a row up to so many tokens, or to a part of it
_NARROWED = (functional.linear, torch.matmul, Tensor.matmul, torch.addmm, torch.bmm, torch.baddbmm, Tensor.baddbmm)
_WIDENED_ON_GPUS = (functional.layer_norm, functional.softmax, torch.pow, Tensor.pow)


@dataclass(frozen=True)
class Method:
    """All that decides what a layer keeps."""

    dtype: torch.dtype
    weights_dtype: torch.dtype  # of those that are trained
    on_gpu: bool
    is_quantized: bool
    packs_experts: bool
    attends_by_row: bool
    fuses_lora: bool
    has_kernels: bool
    tiles_mlp: bool
    splits_rows: bool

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
    model, layers, stack = copy.deepcopy((skeleton.model, skeleton.layers, skeleton.stack))
    stack._modules = {str(place): stack._modules[number] for place, number in enumerate(skeleton.order)}
    _stand_in(model.train(), method)
    sizes, short = [], _CHUNK if mixers_of(model) else _LENGTH
    for rows, length in ((2, short), (4, short), (2, 2 * short)):
        with _Autocast(method), torch.device("meta"):
            calls = _first_calls(model, list(layers), rows, length)
        sizes.append(sum(count * calls[layer].kept for layer, count in layers.items()) / skeleton.depth)
    few, more_rows, longer = sizes
    per_score = (longer - more_rows) / (4 * short**2)
    per_token = (more_rows - few) / (2 * short) - per_score * short
    return Kept(2 * few - more_rows, per_token, per_score), calls[stack[0]].input_per_token


class _Call(NamedTuple):
    kept: int
    input_per_token: int
    output: Any


def _counted(layer: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> _Call:
    """Every layer gets the same mask and angles, so those do not count."""
    states = arguments[0].detach().requires_grad_().clone()
    given = torch.utils._pytree.tree_leaves((arguments[1:], named))
    others = [*layer.parameters(), *layer.buffers(), *(one for one in given if isinstance(one, Tensor))]
    kept = weakref.WeakSet[Any]()  # what a branch kept goes when the branch is dropped

    def keep(tensor: Tensor) -> Any:
        kept.add(holder := functools.partial(tensor.detach().untyped_storage))
        return holder

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: None):
        output = type(layer).forward(layer, states, *arguments[1:], **named)
    storages = {holder() for holder in kept} - {tensor.untyped_storage() for tensor in others}
    return _Call(sum(storage.nbytes() for storage in storages), states[0, 0].nbytes, output)


class _Reached(Exception):
    pass


def _first_calls(model: nn.Module, layers: list[nn.Module], rows: int, length: int) -> dict[nn.Module, _Call]:
    """The model runs until each kind of layer has had its own arguments. Later calls repeat its output."""
    calls: dict[nn.Module, _Call] = {}

    def once(layer: nn.Module, *arguments: Any, **named: Any) -> Any:
        if layer not in calls:
            calls[layer] = _counted(layer, arguments or (named.pop("hidden_states"),), named)
        if len(calls) == len(layers):
            raise _Reached
        return calls[layer].output

    for layer in layers:
        layer.forward = functools.partial(once, layer)
    ids = torch.zeros(rows, length, dtype=torch.long)
    try:
        with suppress(RuntimeError, ValueError, TypeError):  # a whole mask spares a look at values; some take none
            model(input_ids=ids, attention_mask=torch.zeros(rows, 1, length, length), use_cache=False)
        model(input_ids=ids, use_cache=False)
    except _Reached:
        return calls
    raise RuntimeError("its layers are never called")


def _stand_in(model: Any, method: Method) -> None:
    from transformers import AttentionInterface

    config = model.config.get_text_config()
    for weight in model.parameters():
        weight.data = weight.data.to(method.weights_dtype if weight.requires_grad else method.dtype)
    is_fused = config._attn_implementation == "sdpa" or (method.attends_by_row and has_sinks(model))
    if takes_attention(model) and is_fused:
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
    for mlp in dense_mlps(model) if method.tiles_mlp else ():
        mlp.forward = lambda x: _Keep.apply(x.shape, method.dtype, x)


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


def _attention(
    method: Method, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
) -> Any:
    rows, heads, length, _size = query.shape
    # Only the CPU's kernel, and flash attention's from torch 2.12 on, take grouped heads; and neither under a mask.
    takes_groups = method.attends_by_row and (not method.on_gpu or (method.has_flash and torch.__version__ >= "2.12"))
    states = [
        x.new_empty(rows, x.shape[1] if takes_groups else heads, length, x.shape[3], dtype=method.dtype)
        for x in (query, key, value)
    ]
    sinks = options.get("s_aux") is not None
    has_mask = not method.attends_by_row or (sinks and not method.has_flash)
    mask = [torch.empty(rows, length, length, dtype=method.dtype)] * has_mask
    states += [torch.empty_like(query, dtype=method.dtype) for _ in range(2 * sinks * method.has_flash)]
    links = (x[:0].clone() for x in (query, key, value))  # which tie the graph together, and hold nothing
    attended = _Keep.apply((rows, length, heads, value.shape[3]), method.dtype, *links, *states, *mask)
    # Flash attention's result is the next layer's input. Joined from rows or from ranks, that is a copy.
    is_copied = method.splits_rows or (method.attends_by_row and not method.has_flash)
    own = torch.empty_like(attended) if is_copied else attended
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


def _experts(method: Method, experts: Any, states: Tensor, *routing: Tensor) -> Tensor:
    """For each token and expert that it goes to: what enters and leaves each matmul, the activation, and the result.

    Their weights are a copy if they were unpacked, or if PEFT has added an adapter to them.
    """
    own, hidden = _unwrapped(experts), states.shape[-1]
    weights, is_adapted = [weight for weight in own.parameters() if weight.ndim == 3], experts is not own
    used = [weight.to(method.dtype, copy=method.packs_experts or is_adapted) for weight in weights]
    visits = routing[0].numel() if routing else len(states)  # Llama 4 hands each expert its tokens itself
    learns = is_adapted or weights[0].requires_grad  # or else no matmul keeps its input
    entering, leaving = (torch.empty(visits * is_kept, hidden, dtype=method.dtype) for is_kept in (learns, True))
    inner = _Keep.apply((visits, weights[0][0].numel() // hidden), method.dtype, states, entering, *used)
    active = own._apply_gate(inner) if getattr(own, "has_gate", False) else functional.silu(inner)
    return _Keep.apply(states.shape, states.dtype, active if learns else active[:0].clone(), leaving, *routing[1:])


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
