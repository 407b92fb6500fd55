"""LoRA layers as autograd functions that save only their input. Layers that read the same input are one function.

A whole gated MLP is one function too. It saves the outputs of its gate and up projections, and multiplies them again in
the backward pass. That spares a fifth of what a decoder layer saves.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from plugins.fast.frozen import FrozenLayers, Operand, input_width, is_frozen_linear
from plugins.fast.parts import DoesNotApply, Part, Parts, kernels
from plugins.fast.projection import Adapter, Projection
from plugins.fast.recognition import activate, gates_by_gelu
from recipes.compat.models import wrap_forward
from recipes.models.towers import text_modules

_QKV = ("q_proj", "k_proj", "v_proj")
_MLP = ("gate_proj", "up_proj", "down_proj")


def fuse_lora(model: nn.Module, parts_on: Parts, dtype: torch.dtype) -> None:
    """Wrap the model's LoRA layers and gated MLPs, so that they run fused in `dtype` whenever `Part.LORA` is on."""
    layers = fusable_layers(model)
    if not layers:
        raise DoesNotApply("it serves plain LoRA over frozen linear layers, in NF4 or unquantized")

    groups = {layer: _LayerGroup([layer], parts_on, dtype) for layer in layers}
    for module in text_modules(model):
        qkv = _fusable_children(module, _QKV)
        if qkv and _can_share_matmul(qkv):
            group = _LayerGroup(qkv, parts_on, dtype)
            groups.update(dict.fromkeys(qkv, group))
            module.register_forward_hook(group.drop_uncollected, always_call=True)
        else:
            _fuse_if_gated_mlp(module, parts_on, dtype)

    for layer, group in groups.items():
        wrap_forward(layer, group.forward_layer, layer)


def fusable_layers(model: nn.Module) -> list[LoraLayer]:
    """Return the text model's LoRA layers that the fused functions can compute."""
    return [module for module in text_modules(model) if isinstance(module, LoraLayer) and _is_fusable(module)]


def _fuse_if_gated_mlp(module: nn.Module, parts_on: Parts, dtype: torch.dtype) -> None:
    """If the module is a gated MLP with an adapter, wrap it so that it runs as one autograd function."""
    layers = _fusable_children(module, _MLP)
    if not layers:
        return
    gate, up, down = layers
    if not _can_share_matmul([gate, up]):
        return
    is_gelu = gates_by_gelu(module)
    if is_gelu is None:
        return
    wrap_forward(module, _mlp, _LayerGroup([gate, up], parts_on, dtype), _LayerGroup([down], parts_on, dtype), is_gelu)


def _is_fusable(layer: nn.Module) -> bool:
    """Return whether this is a frozen linear layer, bare or under plain LoRA: no variant such as DoRA, and no bias."""
    if isinstance(layer, LoraLayer) and (layer.lora_variant or any(layer.lora_bias.values())):
        return False
    return is_frozen_linear(_base_layer(layer))


def _base_layer(layer: nn.Module) -> nn.Module:
    """Return the layer that a LoRA layer wraps, or the layer itself if it has no adapter."""
    if isinstance(layer, LoraLayer):
        return layer.base_layer
    return layer


def _fusable_children(module: nn.Module, names: Sequence[str]) -> list[nn.Module] | None:
    """Return the module's layers of these names, if all exist and can be fused, and at least one has an adapter."""
    layers = [module._modules.get(name) for name in names]
    if not all(layer is not None and _is_fusable(layer) for layer in layers):
        return None
    if not any(isinstance(layer, LoraLayer) for layer in layers):
        return None
    return layers


def _can_share_matmul(layers: Sequence[nn.Module]) -> bool:
    """Return whether the layers take inputs of the same width, and either all or none of them have a bias."""
    bases = [_base_layer(layer) for layer in layers]
    input_widths = {input_width(base) for base in bases}
    lacks_bias = {base.bias is None for base in bases}
    return len(input_widths) == 1 and len(lacks_bias) == 1


class _LayerGroup:
    """Layers that a model calls on one input. The first call computes all, and the others collect their outputs."""

    def __init__(self, layers: Sequence[nn.Module], parts_on: Parts, dtype: torch.dtype) -> None:
        self._layers = layers
        self.parts_on = parts_on
        self.dtype = dtype
        self._frozen = FrozenLayers([_base_layer(layer) for layer in layers], parts_on)
        # The outputs that the model has not asked for yet, and the input that they were computed from.
        self._uncollected: dict[nn.Module, Tensor] = {}
        self._input: Tensor | None = None

    @property
    def can_run_fused(self) -> bool:
        """Whether fused LoRA is on, and no layer is merged or has several active adapters at the moment."""
        if Part.LORA not in self.parts_on:
            return False
        lora_layers = (layer for layer in self._layers if isinstance(layer, LoraLayer))
        return not any(layer.merged or len(layer.active_adapters) > 1 for layer in lora_layers)

    def projection(self, x: Tensor) -> Projection:
        """Return the arithmetic for one call on `x`, with the adapters that are active now."""
        decodes = x.dim() == 3 and x.shape[1] == 1 and not torch.is_grad_enabled()  # `generate`, after the prompts
        return Projection(self._frozen, [_adapter(layer) for layer in self._layers], decodes=decodes)

    def forward_layer(
        self, original: Callable[..., Tensor], layer: nn.Module, x: Tensor, *more: Any, **named: Any
    ) -> Tensor:
        """Return `layer(x)`. Unless an earlier call has done so, compute the outputs of all the group's layers."""
        if more or named or not self.can_run_fused:
            return original(x, *more, **named)

        if layer not in self._uncollected or self._input is not x:
            projection = self.projection(x)
            with torch.autocast(x.device.type, enabled=False):
                outputs = _FusedProjection.apply(_as_matrix(x, self.dtype), projection, *projection.weights)
            self._uncollected = dict(zip(self._layers, outputs, strict=True))
            self._input = x

        output = self._uncollected.pop(layer)
        if not self._uncollected:
            self._input = None
        return output.unflatten(0, x.shape[:-1])

    def drop_uncollected(self, *_: Any) -> None:
        """Free the outputs that the model did not ask for. This is a forward hook of the layers' parent module."""
        self._uncollected.clear()
        self._input = None


def _adapter(layer: nn.Module) -> Adapter | None:
    """Return the layer's active adapter, or None if it has none or its adapters are disabled."""
    if not isinstance(layer, LoraLayer) or layer.disable_adapters:
        return None
    name = next(iter(layer.active_adapters), None)
    if name not in layer.lora_A:
        return None

    dropout = 0.0
    dropout_module = layer.lora_dropout[name]
    if dropout_module.training:
        dropout = getattr(dropout_module, "p", 0.0)  # without dropout, PEFT has an `Identity` here
    return Adapter(layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name], dropout)


def _mlp(
    original: Callable[[Tensor], Tensor], gate_up_group: _LayerGroup, down_group: _LayerGroup, is_gelu: bool, x: Tensor
) -> Tensor:
    """Run a gated MLP as one autograd function, or by its `original` forward if its layers cannot run fused now."""
    if not (gate_up_group.can_run_fused and down_group.can_run_fused):
        return original(x)

    gate_up = gate_up_group.projection(x)
    down = down_group.projection(x)
    has_kernels = Part.KERNELS in down_group.parts_on
    with torch.autocast(x.device.type, enabled=False):
        y = _FusedMlp.apply(
            _as_matrix(x, down_group.dtype), gate_up, down, is_gelu, has_kernels, *gate_up.weights, *down.weights
        )
    return y.unflatten(0, x.shape[:-1])


def _as_matrix(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `x` as a contiguous matrix in `dtype`, with a row for each token."""
    return x.reshape(-1, x.shape[-1]).to(dtype).contiguous()


class _FusedProjection(torch.autograd.Function):
    """LoRA layers on one input. The adapters' weights are arguments only so that autograd gives them gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, projection: Projection, *_weights: Tensor) -> tuple[Tensor, ...]:
        """Return the output of each of the projection's layers."""
        outputs, saved = projection.forward(Operand([x]))
        ctx.save_for_backward(x, *saved)
        ctx.projection = projection
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the input and of the adapters' weights."""
        x, *saved = ctx.saved_tensors
        dy = Operand([d_output.contiguous() for d_output in d_outputs])
        dx, weight_gradients = ctx.projection.backward(dy, saved, needs_dx=ctx.needs_input_grad[0])
        return dx, None, *weight_gradients(x)


class _FusedMlp(torch.autograd.Function):
    """A gated MLP with LoRA. The adapters' weights are arguments only so that autograd gives them gradients."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate_up: Projection, down: Projection, is_gelu: bool, has_kernels: bool, *_weights: Tensor
    ) -> Tensor:
        """Return `down(activation(gate(x)) * up(x))`, without saving the product in the middle."""
        (gate, up), saved_by_gate_up = gate_up.forward(Operand([x]))
        if has_kernels:
            gated = down.empty_input(x)
            kernels().gate(gate, up, is_gelu, gated.pieces[0])
        else:
            gated = Operand([activate(gate, is_gelu).mul_(up)])
        (y,), saved_by_down = down.forward(gated)

        ctx.save_for_backward(x, gate, up, *saved_by_gate_up, *saved_by_down)
        ctx.gate_up_saved_count = len(saved_by_gate_up)
        ctx.gate_up = gate_up
        ctx.down = down
        ctx.is_gelu = is_gelu
        ctx.has_kernels = has_kernels
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the MLP's input and of its adapters' weights, recomputing the gated product."""
        x, gate, up, *saved = ctx.saved_tensors
        saved_by_gate_up = saved[: ctx.gate_up_saved_count]
        saved_by_down = saved[ctx.gate_up_saved_count :]

        # `gated` first holds the gradient of the gated product. The next step overwrites it with the product itself.
        gated, down_weight_gradients = ctx.down.backward(Operand([dy.contiguous()]), saved_by_down)
        if ctx.has_kernels:
            d_gate_up = ctx.gate_up.empty_gradients(x)
            kernels().gate(gate, up, ctx.is_gelu, gated, d_gate_up.pieces)
        else:
            d_gate_up = Operand(_gate_back(gate, up, ctx.is_gelu, gated))
        d_down_weights = down_weight_gradients(gated)
        del gated  # before the largest weight is unpacked

        needs_dx = ctx.needs_input_grad[0]
        dx, gate_up_weight_gradients = ctx.gate_up.backward(d_gate_up, saved_by_gate_up, needs_dx=needs_dx)
        return dx, None, None, None, None, *gate_up_weight_gradients(x), *d_down_weights


def _gate_back(gate: Tensor, up: Tensor, is_gelu: bool, d_gated: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of `gate` and `up`, given `d_gated`, the gradient of `activation(gate) * up`.

    As the Triton kernel does, this overwrites `d_gated` with that product.
    """
    if is_gelu:
        activation_backward = functools.partial(torch.ops.aten.gelu_backward, approximate="tanh")
    else:
        activation_backward = torch.ops.aten.silu_backward

    activated = activate(gate, is_gelu)
    d_up = d_gated * activated
    d_gate = activation_backward(d_gated.mul_(up), gate)
    torch.mul(activated, up, out=d_gated)
    return d_gate, d_up
