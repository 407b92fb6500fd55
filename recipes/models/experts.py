"""A mixture's experts, of which one 3-D parameter stacks a whole layer's. A quantizer may pack such a stack.

While the experts are called, a packed stack is an ordinary parameter again. So the model's own grouped matmuls and
PEFT's own adapter compute with it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Protocol

from recipes.compat.models import wrap_forward

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn


class PackedStack(Protocol):
    """What a module keeps in its `packed_stacks`, under the name of the parameter that has the bits."""

    shape: torch.Size
    dtype: torch.dtype

    def unpack(self, bits: Tensor) -> Tensor: ...


def is_stack(module: nn.Module, weight: Tensor) -> bool:
    return type(module).__name__.endswith("Experts") and weight.ndim == 3


def stacks_of(model: nn.Module) -> dict[str, Tensor]:
    return {
        name: weight
        for path, module in model.named_modules()
        for name, weight in module.named_parameters(path, recurse=False)
        if is_stack(module, weight)
    }


def callable_experts(model: nn.Module) -> Iterator[nn.Module]:
    """Each layer's, inside the adapter that they may have."""
    for child in model.children():
        own = child.get_base_layer() if hasattr(child, "get_base_layer") else child
        has_stacks = packed_stacks(own) or any(is_stack(own, weight) for weight in own.parameters(recurse=False))
        yield from [child] if has_stacks else callable_experts(child)


def dense_mlps(model: nn.Module) -> list[nn.Module]:
    """Those that have no experts, and take nothing but the hidden states."""
    mlps = (module for name, module in model.named_modules() if name.endswith((".mlp", ".feed_forward")))
    alone = (mlp for mlp in mlps if len(inspect.signature(type(mlp).forward).parameters) == 2)
    return [mlp for mlp in alone if not any(callable_experts(mlp))]


def packed_stacks(module: nn.Module) -> dict[str, PackedStack]:
    return vars(module).get("packed_stacks", {})


def unpack_on_call(model: nn.Module) -> None:
    for experts in filter(packed_stacks, model.modules()):
        wrap_forward(experts, _with_unpacked, experts)


@contextmanager
def taking_an_adapter(model: nn.Module) -> Iterator[None]:
    """PEFT sizes an adapter by its weight, and later reads that weight ahead of the experts' own call."""
    with ExitStack() as shapes:
        for experts in filter(packed_stacks, model.modules()):
            zeros = _swapped(experts, lambda stack, bits: bits.new_zeros((), dtype=stack.dtype).expand(stack.shape))
            shapes.enter_context(zeros)
        yield
    for wrapper in callable_experts(model):
        if hasattr(wrapper, "get_base_layer") and packed_stacks(experts := wrapper.get_base_layer()):
            wrap_forward(wrapper, _with_unpacked, experts)


def is_lasting(tensor: Tensor) -> bool:
    """Whether it is a weight that is in memory in any case."""
    from torch import nn

    return isinstance(tensor, nn.Parameter) and not hasattr(tensor, "is_unpacked")


def _with_unpacked(usual: Callable[..., Any], experts: nn.Module, *arguments: Any, **named: Any) -> Any:
    with _swapped(experts, lambda stack, bits: stack.unpack(bits)):
        return usual(*arguments, **named)


@contextmanager
def _swapped(experts: nn.Module, values: Callable[[PackedStack, Tensor], Tensor]) -> Iterator[None]:
    from torch import nn

    with ExitStack() as undoing:
        undoing.callback(setattr, experts, "packed_stacks", stacks := packed_stacks(experts))
        experts.packed_stacks = {}  # for the calls inside this one
        for name, stack in stacks.items():
            undoing.callback(setattr, experts, name, bits := getattr(experts, name))
            setattr(experts, name, weight := nn.Parameter(values(stack, bits.data), requires_grad=False))
            weight.is_unpacked = True
        yield
