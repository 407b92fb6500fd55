"""The experts of a mixture-of-experts model. A "stack" is one 3-D parameter with a weight of all a layer's experts.

A quantizer may pack a stack into fewer bits. While the experts are being called, a packed stack is replaced by an
ordinary parameter, so that the model's own grouped matmuls and PEFT's own adapter can compute with it.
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
    """How to unpack one stack. A module keeps it in `packed_stacks`, under the name of the parameter with the bits."""

    shape: torch.Size
    dtype: torch.dtype

    def unpack(self, bits: Tensor) -> Tensor:
        """Return the stack's values, of this `shape` and `dtype`, from its packed bits."""


def is_stack(module: nn.Module, weight: Tensor) -> bool:
    """Return whether `weight`, a parameter of `module`, holds the stacked weights of a layer's experts."""
    return type(module).__name__.endswith("Experts") and weight.ndim == 3


def stacks_of(model: nn.Module) -> dict[str, Tensor]:
    """Return the model's stacks of expert weights by their full names."""
    stacks = {}
    for path, module in model.named_modules():
        for name, weight in module.named_parameters(path, recurse=False):
            if is_stack(module, weight):
                stacks[name] = weight
    return stacks


def callable_experts(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the module that each layer calls to run its experts: the experts themselves, or the adapter around them."""
    for child in model.children():
        base = child
        if hasattr(child, "get_base_layer"):
            base = child.get_base_layer()
        if packed_stacks(base) or any(is_stack(base, weight) for weight in base.parameters(recurse=False)):
            yield child
        else:
            yield from callable_experts(child)


def dense_mlps(model: nn.Module) -> list[nn.Module]:
    """Return the model's MLPs that have no experts, and whose `forward` takes nothing but the hidden states."""
    mlps = []
    for name, module in model.named_modules():
        if not name.endswith((".mlp", ".feed_forward")):
            continue
        takes_one_input = len(inspect.signature(type(module).forward).parameters) == 2  # with `self`
        if takes_one_input and not any(callable_experts(module)):
            mlps.append(module)
    return mlps


def packed_stacks(module: nn.Module) -> dict[str, PackedStack]:
    """Return the module's own packed stacks by their parameters' names. Most modules have none."""
    return vars(module).get("packed_stacks", {})


def unpack_on_call(model: nn.Module) -> None:
    """Make each module that has packed stacks unpack them for the length of each of its calls."""
    for module in model.modules():
        if packed_stacks(module):
            wrap_forward(module, _call_with_unpacked_stacks, module)


@contextmanager
def adapting_packed_experts(model: nn.Module) -> Iterator[None]:
    """Let PEFT add an adapter, inside this context, to a model whose experts may be packed.

    PEFT sizes an adapter by its layer's weight, so inside the context each packed stack appears in its full shape.
    PEFT's wrapper also reads that weight before it calls the experts, so afterwards the wrapper is made to unpack too.
    """
    with ExitStack() as replacements:
        for module in model.modules():
            if packed_stacks(module):
                replacements.enter_context(_stacks_replaced(module, _zeros_of_full_shape))
        yield

    for wrapper in callable_experts(model):
        if not hasattr(wrapper, "get_base_layer"):
            continue
        experts = wrapper.get_base_layer()
        if packed_stacks(experts):
            wrap_forward(wrapper, _call_with_unpacked_stacks, experts)


def is_resident_weight(tensor: Tensor) -> bool:
    """Return whether the tensor is a weight that stays in memory anyway, unlike a stack unpacked for one call."""
    from torch import nn

    return isinstance(tensor, nn.Parameter) and not hasattr(tensor, "is_unpacked")


def _zeros_of_full_shape(stack: PackedStack, bits: Tensor) -> Tensor:
    """Return zeros with the unpacked stack's shape and type, in the memory of a single number."""
    return bits.new_zeros((), dtype=stack.dtype).expand(stack.shape)


def _call_with_unpacked_stacks(forward: Callable[..., Any], experts: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call `forward` while the packed stacks of `experts` are unpacked."""
    with _stacks_replaced(experts, lambda stack, bits: stack.unpack(bits)):
        return forward(*args, **kwargs)


@contextmanager
def _stacks_replaced(experts: nn.Module, values_of: Callable[[PackedStack, Tensor], Tensor]) -> Iterator[None]:
    """Inside the context, replace each packed parameter of `experts` by a frozen one with `values_of(stack, bits)`."""
    from torch import nn

    with ExitStack() as undo:
        stacks = packed_stacks(experts)
        undo.callback(setattr, experts, "packed_stacks", stacks)
        experts.packed_stacks = {}  # so that a call nested in this context does not unpack again

        for name, stack in stacks.items():
            bits = getattr(experts, name)
            undo.callback(setattr, experts, name, bits)
            weight = nn.Parameter(values_of(stack, bits.data), requires_grad=False)
            setattr(experts, name, weight)
            weight.is_unpacked = True
        yield
