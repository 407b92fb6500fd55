"""Stand-ins for what the meta device lacks: autocast, fused attention kernels, experts and the fast path's functions.

A stand-in computes nothing. It returns a tensor of the right shape, and saves for the backward pass the same tensors
that the real operation saves, so that `activations.py` can count them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from recipes.compat.models import has_sinks, uses_attention_interface
from recipes.models.experts import dense_mlps

_ATTENTION_NAME = "tunewright_counting"
_PARTS_OF_A_GATED_MLP = {"gate_proj", "up_proj", "down_proj", "act_fn"}
# Autocast runs the matmuls in the run's precision. On a GPU, it runs the other functions here in fp32.
_MATMULS = (functional.linear, torch.matmul, Tensor.matmul, torch.addmm, torch.bmm, torch.baddbmm, Tensor.baddbmm)
_FP32_ON_GPUS = (functional.layer_norm, functional.softmax, torch.pow, Tensor.pow)


@dataclass(frozen=True)
class ComputeOptions:
    """How a run computes its layers. These are all the settings that decide what a layer keeps."""

    dtype: torch.dtype
    trained_dtype: torch.dtype  # of the weights that are trained
    on_gpu: bool
    is_quantized: bool
    quantizes_experts: bool
    attends_by_row: bool  # rows are joined without padding, and attention runs on each row without a mask
    fuses_lora: bool
    has_kernels: bool  # the fast path's Triton kernels
    tiles_mlp: bool
    splits_rows: bool  # context parallelism

    @property
    def has_flash_attention(self) -> bool:
        """Return whether flash attention runs. A GPU that computes in fp16 is taken to be too old for it."""
        return self.on_gpu and self.dtype == torch.bfloat16


class MetaAutocast(TorchFunctionMode):
    """Casts the arguments of torch's functions as autocast would on the real device."""

    def __init__(self, compute: ComputeOptions) -> None:
        super().__init__()
        self._dtypes = dict.fromkeys(_MATMULS, compute.dtype)
        if compute.on_gpu:
            self._dtypes.update(dict.fromkeys(_FP32_ON_GPUS, torch.float32))

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in self._dtypes:
            dtype = self._dtypes[function]
            args = [_cast_if_float(value, dtype) for value in args]
            kwargs = {name: _cast_if_float(value, dtype) for name, value in kwargs.items()}
        return function(*args, **kwargs)


def _cast_if_float(value: Any, dtype: torch.dtype) -> Any:
    """Return a floating-point tensor in `dtype`, and any other value unchanged."""
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.to(dtype)
    return value


def install_stand_ins(model: Any, compute: ComputeOptions) -> None:
    """Change a model on the meta device so that it saves the same tensors as the real model will."""
    for weight in model.parameters():
        dtype = compute.trained_dtype if weight.requires_grad else compute.dtype
        weight.data = weight.data.to(dtype)
    _replace_attention(model, compute)

    fused_layers = set()
    for module in model.modules():
        is_lora_layer = hasattr(module, "lora_variant") and hasattr(module, "base_layer")
        if is_lora_layer:
            module.cast_input_dtype_enabled = not compute.is_quantized or compute.dtype == torch.float32
            if compute.fuses_lora and type(module).__name__ == "Linear" and not module.lora_variant:
                module.forward = functools.partial(_fused_lora, compute, module)
                fused_layers.add(module)
        elif compute.has_kernels and type(module).__name__.endswith("RMSNorm"):
            module.forward = _rms_norm_kernel
        if type(_without_adapter(module)).__name__.endswith("Experts"):
            module.forward = functools.partial(_experts, compute, module)

    _replace_mlps(model, compute, fused_layers)


def _replace_attention(model: Any, compute: ComputeOptions) -> None:
    """Have the model use `_attention` where the real run has a fused kernel, and its own eager attention otherwise."""
    from transformers import AttentionInterface

    config = model.config.get_text_config()
    is_fused = config._attn_implementation == "sdpa" or (compute.attends_by_row and has_sinks(model))
    if uses_attention_interface(model) and is_fused:
        AttentionInterface.register(_ATTENTION_NAME, functools.partial(_attention, compute))
        config._attn_implementation = _ATTENTION_NAME
    else:
        config._attn_implementation = "eager"


def _replace_mlps(model: Any, compute: ComputeOptions, fused_layers: set[nn.Module]) -> None:
    """Put stand-ins in the place of the MLPs that the fast path fuses or tiles. `fused_layers` have fused LoRA."""
    for module in model.modules():
        if set(module._modules) != _PARTS_OF_A_GATED_MLP:
            continue
        is_fused = module.down_proj in fused_layers
        if is_fused or compute.has_kernels:
            module.forward = functools.partial(_gated_mlp, compute, module, is_fused)

    if compute.tiles_mlp:
        for mlp in dense_mlps(model):
            mlp.forward = functools.partial(_tiled_mlp, compute)


class _SaveAndReturnEmpty(torch.autograd.Function):
    """Saves tensors for the backward pass, and returns a new tensor of the given shape and dtype."""

    @staticmethod
    def forward(ctx: Any, shape: tuple[int, ...], dtype: torch.dtype, *saved: Tensor) -> Tensor:
        ctx.save_for_backward(*saved)
        return torch.empty(shape, dtype=dtype)


class _SaveAndReturnInput(torch.autograd.Function):
    """Saves tensors for the backward pass, and returns its first argument."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *saved: Tensor) -> Tensor:
        ctx.save_for_backward(*saved)
        return x.view_as(x)


def _graph_link(x: Tensor) -> Tensor:
    """Return a tensor of no bytes that depends on `x`. Saving it keeps `x`'s graph alive without saving `x`."""
    return x[:0].clone()


def _rms_norm_kernel(x: Tensor) -> Tensor:
    """Stand in for the fast path's RMSNorm, which saves only its input."""
    return _SaveAndReturnEmpty.apply(x.shape, x.dtype, x.contiguous())


def _tiled_mlp(compute: ComputeOptions, x: Tensor) -> Tensor:
    """Stand in for an MLP that is computed in tiles, which saves only its input."""
    return _SaveAndReturnEmpty.apply(x.shape, compute.dtype, x)


def _attention(
    compute: ComputeOptions, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
) -> Any:
    """Stand in for a fused attention kernel, which saves its inputs, any mask, its output and a log-sum-exp."""
    rows, heads, length, _head_size = query.shape
    has_flash = compute.has_flash_attention
    uses_sinks = options.get("s_aux") is not None

    # Only the CPU's kernel, and flash attention's from torch 2.12 on, take grouped heads; and neither under a mask.
    kernel_takes_groups = not compute.on_gpu or (has_flash and torch.__version__ >= "2.12")
    keeps_heads_grouped = compute.attends_by_row and kernel_takes_groups

    saved = []
    for states in (query, key, value):
        saved_heads = states.shape[1] if keeps_heads_grouped else heads
        saved.append(states.new_empty(rows, saved_heads, length, states.shape[3], dtype=compute.dtype))
        saved.append(_graph_link(states))
    if uses_sinks and has_flash:
        saved.extend(torch.empty_like(query, dtype=compute.dtype) for _ in range(2))
    needs_mask = not compute.attends_by_row or (uses_sinks and not has_flash)
    if needs_mask:
        saved.append(torch.empty(rows, length, length, dtype=compute.dtype))
    output = _SaveAndReturnEmpty.apply((rows, length, heads, value.shape[3]), compute.dtype, *saved)

    # Flash attention's output is itself the next layer's input. An output that is joined from rows or ranks is a copy.
    is_output_copied = compute.splits_rows or (compute.attends_by_row and not has_flash)
    saved_output = torch.empty_like(output) if is_output_copied else output
    log_sum_exp = torch.empty(rows, heads, length)
    return _SaveAndReturnInput.apply(output, saved_output, log_sum_exp), None


def _fused_lora(compute: ComputeOptions, layer: Any, x: Tensor, *also_saved: Tensor) -> Tensor:
    """Stand in for the fast path's LoRA layer, which saves its input, A, B, A's output and any dropout mask."""
    # The real layer copies A into one matrix with the A of every layer that reads the same input.
    lora_a = layer.lora_A["default"].weight.to(compute.dtype, copy=True)
    lora_b = layer.lora_B["default"].weight.to(compute.dtype)
    low_rank_states = torch.empty(*x.shape[:-1], len(lora_a), dtype=compute.dtype)

    saved = [x.to(compute.dtype), *also_saved, lora_a, lora_b, low_rank_states]
    if isinstance(layer.lora_dropout["default"], nn.Dropout):
        saved.append(torch.empty_like(x, dtype=torch.bool))
    return _SaveAndReturnEmpty.apply((*x.shape[:-1], len(lora_b)), compute.dtype, *saved)


def _gated_mlp(compute: ComputeOptions, mlp: Any, is_fused: bool, x: Tensor) -> Tensor:
    """Stand in for the fast path's gated MLP, which saves the gate and the values, but not the activation.

    If the down projection `is_fused`, their product is not saved either.
    """
    gate = mlp.gate_proj(x)
    up = mlp.up_proj(x)
    if is_fused:
        return _fused_lora(compute, mlp.down_proj, gate, up)
    return mlp.down_proj(_SaveAndReturnEmpty.apply(gate.shape, gate.dtype, gate, up))


def _experts(compute: ComputeOptions, module: Any, states: Tensor, *routing: Tensor) -> Tensor:
    """Stand in for a layer's experts. `routing` has the experts that each token goes to, and then their weights.

    For each token and each of its experts, the real ones save what enters and leaves each matmul, the activation, and
    the result. They also save a copy of their weights, if those were unpacked or PEFT has added an adapter to them.
    """
    experts = _without_adapter(module)
    is_adapted = experts is not module
    hidden_size = states.shape[-1]
    stacks = [weight for weight in experts.parameters() if weight.ndim == 3]
    used_weights = [stack.to(compute.dtype, copy=compute.quantizes_experts or is_adapted) for stack in stacks]
    is_trained = is_adapted or stacks[0].requires_grad  # a frozen matmul does not save its input

    # Llama 4 passes no routing, since it hands each expert its tokens itself.
    routed_tokens = routing[0].numel() if routing else len(states)

    saved = [states, *used_weights]
    if is_trained:
        expert_inputs = torch.empty(routed_tokens, hidden_size, dtype=compute.dtype)
        saved.append(expert_inputs)
    inner_width = stacks[0][0].numel() // hidden_size
    inner = _SaveAndReturnEmpty.apply((routed_tokens, inner_width), compute.dtype, *saved)

    activated = experts._apply_gate(inner) if getattr(experts, "has_gate", False) else functional.silu(inner)
    if not is_trained:
        activated = _graph_link(activated)
    expert_outputs = torch.empty(routed_tokens, hidden_size, dtype=compute.dtype)
    return _SaveAndReturnEmpty.apply(states.shape, states.dtype, activated, expert_outputs, *routing[1:])


def _without_adapter(module: Any) -> nn.Module:
    """Return the module that PEFT has wrapped, or the module itself if it is not wrapped."""
    if hasattr(module, "get_base_layer"):
        return module.get_base_layer()
    return module
