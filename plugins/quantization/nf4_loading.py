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
    def __init__(self, dtype: torch.dtype, double_quant: bool, *, covers_experts: bool, defers: bool) -> None:
        options = {"bnb_4bit_compute_dtype": dtype, "bnb_4bit_use_double_quant": double_quant}
        super().__init__(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)
        self.quant_method, self.covers_experts, self.defers = _METHOD, covers_experts, defers


class Nf4Stack:
    def __init__(self, weight: Tensor, double_quant: bool) -> None:
        self.shape, self.dtype = weight.shape, weight.dtype
        pieces = weight.contiguous().split(max(1, _MOST_AT_ONCE // weight[0].numel()))
        bits, self.states = zip(
            *(quantize_4bit(piece, quant_type="nf4", compress_statistics=double_quant) for piece in pieces), strict=True
        )
        self._sizes, self._bits = [len(piece) for piece in bits], [_joined(bits)]

    def take_bits(self) -> Tensor:
        """They become the model's parameter, which a layout may move or shard."""
        return self._bits.pop()

    def unpack(self, bits: Tensor) -> Tensor:
        pieces = zip(bits.view(torch.uint8).view(-1, 1).split(self._sizes), self.states, strict=True)
        return _joined([dequantize_4bit(piece, state) for piece, state in pieces])


@register_quantizer(_METHOD)
class _Loader(Bnb4BitHfQuantizer):
    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        module, name = get_module_from_name(model, param_name)
        is_expert = name in packed_stacks(module) or is_stack(module, getattr(module, name))
        is_covered = is_expert and self.quantization_config.covers_experts
        return is_covered or super().param_needs_quantization(model, param_name, **options)

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self.quantization_config)

    def postprocess_model(self, model: Any, **options: Any) -> Any:
        model.quantization_method = self.quantization_config.quant_method = QuantizationMethod.BITS_AND_BYTES
        unpack_on_call(model)
        return super().postprocess_model(model, **options)


class _Quantize(ConversionOps):
    def __init__(self, config: Nf4Config) -> None:
        self._dtype, self._double_quant = config.bnb_4bit_compute_dtype, config.bnb_4bit_use_double_quant
        self._defers = config.defers

    def convert(self, weights: dict[str, Any], *, model: nn.Module, **_: Any) -> dict[str, Tensor]:
        quantized = {}
        for path, weight in weights.items():
            module, name = get_module_from_name(model, path)
            quantize = self._linear if isinstance(module, Linear4bit) else self._stack
            quantized[path] = quantize(module, name, weight[0] if isinstance(weight, list) else weight)
            module._is_hf_initialized = True
        return quantized

    def _linear(self, layer: Linear4bit, name: str, weight: Tensor) -> Tensor:
        if isinstance(weight, Params4bit):  # it is stored so
            layer.quant_state, weight.quant_state.dtype = weight.quant_state, self._dtype
            return weight
        waiting = Params4bit(weight.T if layer.source_cls is Conv1D else weight, **vars(layer.weight))
        return waiting if self._defers else waiting.to(weight.device)

    def _stack(self, experts: nn.Module, name: str, weight: Tensor) -> Tensor:
        """Never deferred: most files have each expert by itself, so the stack would be a copy in every rank."""
        device = PartialState().device if self._defers else weight.device
        stack = Nf4Stack(weight.to(device, self._dtype), self._double_quant)
        experts.packed_stacks = packed_stacks(experts) | {name: stack}
        return nn.Parameter(stack.take_bits().to(weight.device), requires_grad=False)


def _joined(pieces: Any) -> Tensor:
    return torch.cat(pieces) if pieces[1:] else pieces[0]
