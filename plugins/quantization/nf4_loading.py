"""transformers' NF4 loader, extended to a mixture's experts, to sharding, and to weights that are stored in 4 bits."""

from __future__ import annotations

from typing import Any

import torch
from accelerate import PartialState
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from bitsandbytes.nn import Linear4bit, Params4bit
from torch import Tensor, nn
from transformers import BitsAndBytesConfig
from transformers.core_model_loading import ConversionOps
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import register_quantizer
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.quantizers.quantizers_utils import get_module_from_name
from transformers.utils.quantization_config import QuantizationMethod

from recipes.models.experts import is_stack, packed_stacks, unpack_on_call

_METHOD = "tunewright_nf4"
_MOST_AT_ONCE = 2**30  # weights; bitsandbytes' kernels count them in 32 bits


class Nf4Config(BitsAndBytesConfig):
    """The settings of NF4, under a method name that makes transformers use the loader in this module."""

    def __init__(self, dtype: torch.dtype, double_quant: bool, *, covers_experts: bool, defers: bool) -> None:
        """With `defers`, a linear layer is quantized only when a parallel layout moves it to its device."""
        super().__init__(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=dtype,
            bnb_4bit_use_double_quant=double_quant,
        )
        self.quant_method = _METHOD
        self.covers_experts = covers_experts
        self.defers = defers


class Nf4Stack:
    """Quantizes a stack of experts' weights to NF4, and keeps the scales that are needed to unpack it again."""

    def __init__(self, weight: Tensor, double_quant: bool) -> None:
        """Quantize the stack, in pieces of whole experts if it is too large for one kernel."""
        self.shape = weight.shape
        self.dtype = weight.dtype
        self.states = []
        experts_at_once = max(1, _MOST_AT_ONCE // weight[0].numel())
        packed_pieces = []
        for piece in weight.contiguous().split(experts_at_once):
            bits, state = quantize_4bit(piece, quant_type="nf4", compress_statistics=double_quant)
            packed_pieces.append(bits)
            self.states.append(state)
        self._piece_bytes = [len(bits) for bits in packed_pieces]
        self._bits = _joined(packed_pieces)

    def take_bits(self) -> Tensor:
        """Return the packed weights, once, and let go of them.

        They become the model's parameter, which a layout may move or shard, so the stack must not keep a copy.
        """
        bits = self._bits
        del self._bits
        return bits

    def unpack(self, bits: Tensor) -> Tensor:
        """Return the dequantized stack, given the packed weights that came from `take_bits`."""
        pieces = bits.view(torch.uint8).view(-1, 1).split(self._piece_bytes)
        return _joined([dequantize_4bit(piece, state) for piece, state in zip(pieces, self.states, strict=True)])


@register_quantizer(_METHOD)
class _Loader(Bnb4BitHfQuantizer):
    """transformers' 4-bit quantizer, which also takes stacks of experts and leaves the work to `_Quantize`."""

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        """Return whether the parameter is a stack of experts to quantize, or one that transformers would quantize."""
        module, name = get_module_from_name(model, param_name)
        is_expert = name in packed_stacks(module) or is_stack(module, getattr(module, name))
        if is_expert and self.quantization_config.covers_experts:
            return True
        return super().param_needs_quantization(model, param_name, **options)

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self.quantization_config)

    def postprocess_model(self, model: Any, **options: Any) -> Any:
        """Mark the loaded model as an ordinary one of bitsandbytes, and make its experts unpack at each call."""
        model.quantization_method = QuantizationMethod.BITS_AND_BYTES
        self.quantization_config.quant_method = QuantizationMethod.BITS_AND_BYTES
        unpack_on_call(model)
        return super().postprocess_model(model, **options)


class _Quantize(ConversionOps):
    """The step of transformers' loading that turns each weight, as it is read, into a 4-bit parameter."""

    def __init__(self, config: Nf4Config) -> None:
        self._dtype = config.bnb_4bit_compute_dtype
        self._double_quant = config.bnb_4bit_use_double_quant
        self._defers = config.defers

    def convert(self, weights: dict[str, Any], *, model: nn.Module, **_: Any) -> dict[str, Tensor]:
        """Return the 4-bit parameter for each of these weights, by its path in the model."""
        quantized = {}
        for path, weight in weights.items():
            if isinstance(weight, list):
                weight = weight[0]
            module, name = get_module_from_name(model, path)
            if isinstance(module, Linear4bit):
                quantized[path] = self._quantize_linear(module, weight)
            else:
                quantized[path] = self._quantize_stack(module, name, weight)
            module._is_hf_initialized = True
        return quantized

    def _quantize_linear(self, layer: Linear4bit, weight: Tensor) -> Tensor:
        """Return a linear layer's 4-bit parameter. bitsandbytes quantizes it when it is first moved to a device."""
        if isinstance(weight, Params4bit):  # the model's files hold it in 4 bits already
            layer.quant_state = weight.quant_state
            weight.quant_state.dtype = self._dtype
            return weight

        if layer.source_cls is Conv1D:
            weight = weight.T
        parameter = Params4bit(weight, **vars(layer.weight))
        if self._defers:
            return parameter
        return parameter.to(weight.device)

    def _quantize_stack(self, experts: nn.Module, name: str, weight: Tensor) -> Tensor:
        """Return the packed parameter for a stack of experts, and note on their module how to unpack it.

        This is never deferred. Most files have each expert by itself, so the stack would be a copy in every rank.
        """
        device = PartialState().device if self._defers else weight.device
        stack = Nf4Stack(weight.to(device, self._dtype), self._double_quant)
        experts.packed_stacks = packed_stacks(experts) | {name: stack}
        return nn.Parameter(stack.take_bits().to(weight.device), requires_grad=False)


def _joined(pieces: list[Tensor]) -> Tensor:
    """Concatenate the pieces, without a copy if there is only one."""
    if len(pieces) == 1:
        return pieces[0]
    return torch.cat(pieces)
